"""Whether a model can start on an instance type and an image."""

import re
from pathlib import Path
from typing import NamedTuple

from slotwise.preflight import weights
from slotwise.settings import images, parallel
from slotwise.settings.resolve import Resolution

OLDEST_LMI, NEWEST_LMI = 27, 31
OLDEST_VLLM = 32  # the minor number, for vLLM's own server
_GIB = 1 << 30
_USUAL_SIZES = {"xlarge": 1, "2xlarge": 1, "4xlarge": 1, "8xlarge": 1, "16xlarge": 1}
_USUAL_SIZES.update({"12xlarge": 4, "24xlarge": 4, "48xlarge": 8})
# For each family: a GPU's memory in GiB, as its maker states it, and the GPUs of each size.
_FAMILIES = {
    "g4dn": (16, _USUAL_SIZES),
    "g5": (24, _USUAL_SIZES),
    "g6": (24, _USUAL_SIZES),
    "g6e": (48, _USUAL_SIZES),
    "g7e": (96, {**_USUAL_SIZES, "12xlarge": 2}),
    "p3": (16, {"2xlarge": 1, "8xlarge": 4, "16xlarge": 8}),
    "p4d": (40, {"24xlarge": 8}),
    "p4de": (80, {"24xlarge": 8}),
    "p5": (80, {"4xlarge": 1, "48xlarge": 8}),
    "p5e": (141, {"48xlarge": 8}),
    "p5en": (141, {"48xlarge": 8}),
    "p6-b200": (180, {"48xlarge": 8}),
}
_LEAVE_ROOM = ("quantization", "cpu_offload_gb", "device_map")  # with these, less must fit


class Gpus(NamedTuple):
    number: int
    gibibytes: int  # of each


def gpus_of(instance_type: str) -> Gpus | None:
    """Return None for a type that is not known."""
    family, _, size = instance_type.removeprefix("ml.").partition(".")
    if re.match(r"[cmrt]\d", family):
        return Gpus(0, 0)
    memory, counts = _FAMILIES.get(family, (0, {}))
    return Gpus(counts[size], memory) if size in counts else None


def lmi_release(image: str) -> int | None:
    """Tags before LMI 15 have the same form, such as 0.31.0-lmi13.0.0-cu124."""
    match = re.search(r":.*-lmi(\d+)\.", image)
    return int(match[1]) if match else None


def _check_vllm_image(resolution: Resolution, image: str) -> None:
    findings, match = resolution.findings, re.search(r":0\.(\d+)\.[^/]*$", image)
    if not (match and images.is_stock_vllm(image)):
        findings.warn("--image", f"its vLLM must be 0.{OLDEST_VLLM} or later; that was not checked")
    elif int(match[1]) < OLDEST_VLLM:
        findings.error("--image", f"vLLM 0.{match[1]} is too old; use 0.{OLDEST_VLLM} or later")
    if images.is_stock_vllm(image) and re.search(r":.*-ec2", image):
        findings.error("--image", "this build is for EC2; use the tag that has sagemaker in it")


def check_image(resolution: Resolution, image: str) -> None:
    if resolution.settings.in_vllm_server:
        return _check_vllm_image(resolution, image)
    findings, release = resolution.findings, lmi_release(image)
    if images.is_stock(image) and re.search(r":.*(neuron|deepspeed|tensorrtllm0\.)", image):
        findings.error("--image", f"Slotwise cannot run in it; use LMI {OLDEST_LMI} or later")
    elif release and release < OLDEST_LMI:
        findings.error("--image", f"LMI {release} is too old; use {OLDEST_LMI} or later")
    elif release is None or release > NEWEST_LMI:
        findings.warn("--image", "its tag is not one that Slotwise knows, so it was not checked")


def _check_memory(resolution: Resolution, gpus: Gpus, used: int) -> None:
    settings, folder = resolution.settings, Path(resolution.settings.model)
    config = weights.read_config(folder)
    if not config or settings.engine_args.keys() & _LEAVE_ROOM:
        return
    size = weights.weight_bytes(folder)
    if config.get("dtype", config.get("torch_dtype")) == "float32" and settings.dtype != "float32":
        size //= 2
    if size > used * gpus.gibibytes * _GIB:
        resolution.findings.error(
            "--instance-type",
            f"the weights take {size / _GIB:.0f} GiB, and one copy of the model gets {used} x "
            f"{gpus.gibibytes} GiB of GPU memory; use more or larger GPUs, or quantised weights",
        )


def check_instance(
    resolution: Resolution, instance_type: str, image: str, granted: int | None
) -> None:
    """`granted` is the number of GPUs that an inference component asks for."""
    settings, findings, source = resolution.settings, resolution.findings, "--instance-type"
    if instance_type.startswith(("ml.inf", "ml.trn")):
        return findings.error(
            source, f"{instance_type} has Neuron devices, which are not supported"
        )
    gpus = gpus_of(instance_type)
    if gpus is None:
        return findings.warn(source, f"the GPUs of {instance_type} are not known, so not checked")
    if not gpus.number:
        if settings.engine != "torch":
            report = findings.error if lmi_release(image) else findings.warn
            report(source, f"{instance_type} has no GPU, which {settings.engine} needs")
        return
    if granted and granted > gpus.number:
        return findings.error("--gpus", f"{instance_type} has only {gpus.number}")
    layout, number = parallel.layout_of(settings), granted or gpus.number
    if problem := parallel.too_few_gpus(layout, number):
        return findings.error(source, f"on {instance_type}, {problem}")
    if findings.errors or not layout.on_one_host:
        return
    degree = layout.tensor_degree(number)
    if uneven := weights.uneven_heads(weights.read_config(Path(settings.model)), settings, degree):
        findings.error(source, uneven)
    _check_memory(resolution, gpus, degree * layout.pipeline)
