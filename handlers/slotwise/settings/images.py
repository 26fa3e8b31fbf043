"""Tells AWS's two kinds of image apart: LMI runs DJL, and the other runs vLLM's own server."""

import re
from collections.abc import Mapping

PLUGINS, PLUGIN = "VLLM_PLUGINS", "slotwise"
FLAG_PREFIX = "SM_VLLM_"
MOUNT = "/opt/ml/model"  # where SageMaker puts the model data, in either image


def is_stock_lmi(image: str) -> bool:
    return bool(re.search(r"(^|/)(djl-inference|deepjavalibrary/djl-serving)[:@]", image))


def is_stock_vllm(image: str) -> bool:
    return bool(re.search(r"(^|/)vllm[:@]", image))


def is_stock(image: str) -> bool:
    """Say whether it is one of AWS's own images, which do not have Slotwise in them."""
    return is_stock_lmi(image) or is_stock_vllm(image)


def names_plugin(variables: Mapping[str, str]) -> bool:
    return PLUGIN in variables.get(PLUGINS, "").split(",")


def runs_vllm(image: str | None, variables: Mapping[str, str]) -> bool:
    """`image` is a URI, or the word lmi or vllm. Where it does not tell, the variables do."""
    image = image or ""
    if image == "lmi" or is_stock_lmi(image):
        return False
    if image == "vllm" or is_stock_vllm(image):
        return True
    has_flags = any(name.startswith(FLAG_PREFIX) and variables[name] for name in variables)
    return names_plugin(variables) or (has_flags and not variables.get("OPTION_ENTRYPOINT"))
