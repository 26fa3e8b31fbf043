"""Reads an adapter's files, and any safetensors file, without torch."""

import json
import re
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from slotwise.common import torch_file
from slotwise.common.tensors import STORAGE, Tensor

CONFIG = "adapter_config.json"
WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
# Where transformers saves a chat template. The first file that has one wins.
TEMPLATE_FILES = ("chat_template.jinja", "chat_template.json", "tokenizer_config.json")
# The other files that say how text is tokenised and where a reply ends.
TOKEN_FILES = (
    "tokenizer.json",
    "added_tokens.json",
    "special_tokens_map.json",
    "generation_config.json",
)
MERGE_COMMAND = "slotwise adapters merge ADAPTER --output FOLDER"
# Its groups are the layer's name, "embedding_" for an embedding layer, and A or B.
LORA_KEY = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_(embedding_)?([AB])(?:\.weight)?")
# The dtype of a tensor whose values numpy cannot hold, such as float8. Only its shape is real.
OPAQUE = "opaque"

_MOST_CONFIG_BYTES = 8 << 20  # parsing holds the GIL
_DTYPES = {"F16": "float16", "BF16": "bfloat16", "F32": "float32", "F64": "float64"}


class BadAdapterError(Exception):
    """The message is the reason, fit to show to a caller."""


class UnavailableError(BadAdapterError):
    """A transient fault. It is not in the adapter's files, so the adapter is tried again."""


class NeedsMergeError(BadAdapterError):
    """The adapter cannot share a batch with others, but peft can merge it into its base."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"{reason}; make it a model of its own with `{MERGE_COMMAND}`")
        self.reason = reason


def weights_file(folder: Path) -> Path:
    for name in WEIGHTS:
        if (folder / name).is_file():
            return folder / name
    raise BadAdapterError(f"it has no {' or '.join(WEIGHTS)}")


def read_config(folder: Path) -> dict[str, Any]:
    if not (folder / CONFIG).exists():
        raise BadAdapterError(f"it has no {CONFIG}")
    return read_json(folder, CONFIG)


def map_safetensors(path: Path) -> dict[str, Tensor]:
    """Return a file's tensors, mapped from disk so that only the values in use are read.

    The library validates the file. It cannot hand bfloat16 to numpy, so the mapping is done here.
    """
    with safe_open(path, "numpy"), path.open("rb") as file:
        header_size = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(header_size))
    header.pop("__metadata__", None)
    data = np.memmap(path, "u1", "r")[8 + header_size :]
    tensors = {}
    for key, entry in header.items():
        if dtype := _DTYPES.get(entry["dtype"]):
            start, end = entry["data_offsets"]
            values = data[start:end].view(STORAGE[dtype]).reshape(entry["shape"])
            tensors[key] = Tensor(values, dtype)
        else:
            tensors[key] = Tensor(np.broadcast_to(np.int32(0), entry["shape"]), OPAQUE)
    return tensors


def read_tensors(folder: Path) -> dict[str, Tensor]:
    path = weights_file(folder)
    try:
        if path.suffix == ".safetensors":
            return map_safetensors(path)
        if not zipfile.is_zipfile(path):
            raise ValueError("it is not in the format of torch 1.6 or later; save it again")
        with path.open("rb") as file:
            saved = torch_file.load(file, 16 * path.stat().st_size, most_script_bytes=64 << 20)
        named = isinstance(saved, dict) and all(isinstance(key, str) for key in saved)
        if not named or not all(isinstance(tensor, Tensor) for tensor in saved.values()):
            raise ValueError("it holds more than named tensors")
        return dict(saved)
    except (OSError, ValueError, SafetensorError) as error:
        raise BadAdapterError(f"{path.name} cannot be read: {error}") from None


def lora_layers(folder: Path) -> set[str]:
    """Name the layers that an adapter has LoRA weights for."""
    return {match[1] for key in read_tensors(folder) if (match := LORA_KEY.fullmatch(key))}


def read_json(folder: Path, name: str) -> dict[str, Any]:
    """Return an empty object if there is no such file."""
    try:
        if (folder / name).stat().st_size > _MOST_CONFIG_BYTES:
            raise BadAdapterError(f"its {name} is larger than {_MOST_CONFIG_BYTES >> 20} MiB")
        value = json.loads((folder / name).read_bytes())
    except FileNotFoundError:
        return {}
    except (ValueError, RecursionError) as error:
        raise BadAdapterError(f"its {name} is not JSON: {error}") from None
    if not isinstance(value, dict):
        raise BadAdapterError(f"its {name} is not a JSON object")
    return value


def read_chat_template(folder: Path) -> Any:
    """Return the chat template saved in a folder: a text, a list of named ones, or None."""
    jinja, *others = TEMPLATE_FILES
    if (folder / jinja).is_file():
        try:
            return (folder / jinja).read_text(encoding="utf-8-sig")
        except UnicodeError as error:
            raise BadAdapterError(f"its {jinja} is not UTF-8: {error}") from None
    templates = (read_json(folder, name).get("chat_template") for name in others)
    return next(filter(None, templates), None)
