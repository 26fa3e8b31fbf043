"""Checks an adapter's files before an engine sees them: a bad one can kill the engine."""

import json
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from slotwise.core import torch_file
from slotwise.core.adapters.layout import Layout, layout_of
from slotwise.core.tensors import STORAGE, Tensor

CONFIG = "adapter_config.json"
WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
LORA_KEY = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_(embedding_)?([AB])(?:\.weight)?")

_DTYPES = {"F16": "float16", "BF16": "bfloat16", "F32": "float32", "F64": "float64"}


class BadAdapterError(Exception):
    """The message is the reason, fit to show to a caller."""


def weights_file(folder: Path) -> Path:
    for name in WEIGHTS:
        if (folder / name).is_file():
            return folder / name
    raise BadAdapterError(f"it has no {' or '.join(WEIGHTS)}")


def read_config(folder: Path) -> dict[str, Any]:
    try:
        config = json.loads((folder / CONFIG).read_bytes())
    except OSError:
        raise BadAdapterError(f"it has no {CONFIG}") from None
    except (ValueError, RecursionError) as error:
        raise BadAdapterError(f"its {CONFIG} is not JSON: {error}") from None
    if not isinstance(config, dict):
        raise BadAdapterError(f"its {CONFIG} is not a JSON object")
    return config


def _safetensors(path: Path) -> Iterator[tuple[str, Tensor]]:
    # By hand, because the library cannot give bfloat16 to numpy.
    size = path.stat().st_size
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        if not 0 < length <= size - 8:
            raise ValueError("its header is damaged")
        header = json.loads(file.read(length))
    header.pop("__metadata__", None)
    data = np.memmap(path, "u1", "r")[8 + length :]
    if max((entry["data_offsets"][1] for entry in header.values()), default=0) != data.size:
        raise ValueError("its length is not what its header says")
    for key, entry in header.items():
        if dtype := _DTYPES.get(entry["dtype"]):
            start, end = entry["data_offsets"]
            yield key, Tensor(data[start:end].view(STORAGE[dtype]).reshape(entry["shape"]), dtype)
        else:  # a type that cannot be read here still has a shape to check
            yield key, Tensor(np.broadcast_to(np.int32(0), entry["shape"]), "int32")


def _read_tensors(path: Path) -> dict[str, Tensor] | None:
    """Return None for torch's format from before version 1.6, which is left to the engine."""
    try:
        if path.suffix == ".safetensors":
            return dict(_safetensors(path))
        with path.open("rb") as file:
            if not zipfile.is_zipfile(file):
                file.seek(0)
                if file.read(6) == b"\x80\x02\x8a\x0a\x6c\xfc":
                    return None
            saved = torch_file.load(file, 16 * path.stat().st_size, most_script_bytes=64 << 20)
        if not all(isinstance(k, str) and isinstance(t, Tensor) for k, t in saved.items()):
            raise ValueError("it holds more than named tensors")
        return dict(saved)
    except (OSError, ValueError, KeyError, TypeError, AttributeError, IndexError) as error:
        raise BadAdapterError(f"{path.name} cannot be read: {error}") from None


def tensor_names(folder: Path) -> list[str]:
    return list(_read_tensors(weights_file(folder)) or ())


def _check_config(config: dict[str, Any], max_rank: int) -> None:
    kind = config.get("peft_type") or "LORA"
    if kind != "LORA":
        raise BadAdapterError(f"its peft_type is {kind}, not LORA")
    rank, alpha = config.get("r"), config.get("lora_alpha")
    if type(rank) is not int or rank < 1:
        raise BadAdapterError(f"its {CONFIG} has no positive rank r")
    if type(alpha) not in (int, float) or not np.isfinite(float(alpha or 0)):
        raise BadAdapterError(f"its {CONFIG} has no finite lora_alpha")
    _check_rank(rank, max_rank)


def _check_rank(rank: int, max_rank: int) -> None:
    if rank > max_rank:
        raise BadAdapterError(f"its rank {rank} is above option.max_lora_rank={max_rank}")


def _check_shape(module: str, a: Tensor, b: Tensor, layout: Layout) -> None:
    place = layout.locate(module)
    if place and place[0] >= layout.blocks:
        raise BadAdapterError(f"it has {module}, but the model has {layout.blocks} layers")
    expected = layout.shapes.get(place[1]) if place else None
    if expected and (a.shape[-1], b.shape[0]) != expected:
        raise BadAdapterError(
            f"its {module} maps {a.shape[-1]} to {b.shape[0]} features, "
            f"but the model's maps {expected[0]} to {expected[1]}"
        )


def check_adapter(
    folder: Path, model_config: dict[str, Any], max_rank: int, *, values: bool = True
) -> None:
    """Raise BadAdapterError unless the adapter can be served. `values` reads every number."""
    config = read_config(folder)
    _check_config(config, max_rank)
    tensors = _read_tensors(weights_file(folder))
    if tensors is None:
        return
    pairs: dict[str, dict[str, Tensor]] = {}
    for key, tensor in tensors.items():
        if values and not tensor.is_finite():
            raise BadAdapterError(f"its {key} holds NaN or infinity")
        if match := LORA_KEY.fullmatch(key):
            pairs.setdefault(match[1], {})[match[3]] = tensor
    layout = layout_of(model_config)
    if not any(layout is None or layout.may_have(module) for module in pairs):
        example = f", such as {next(iter(tensors))}" if tensors else ""
        raise BadAdapterError(
            f"0 of its {len(tensors)} tensors{example} match a layer of the model"
        )
    for module, pair in pairs.items():
        if len(pair) != 2:
            raise BadAdapterError(f"its {module} has only one of lora_A and lora_B")
        a, b = pair["A"], pair["B"]
        if "experts" in module or len(a.shape) != 2 or len(b.shape) != 2:
            continue  # experts may be stacked, in ways that differ between engines
        if a.shape[0] != b.shape[1]:
            raise BadAdapterError(f"its {module} has ranks {a.shape[0]} and {b.shape[1]}")
        _check_rank(a.shape[0], max_rank)
        if a.shape[0] != config["r"] and not config.get("rank_pattern"):
            raise BadAdapterError(f"its {module} has rank {a.shape[0]}, but r is {config['r']}")
        if layout:
            _check_shape(module, a, b, layout)


def find_adapters(model_dir: Path) -> list[Path]:
    folder = model_dir / "adapters"
    entries = sorted(folder.iterdir()) if folder.is_dir() else []
    return [entry for entry in entries if entry.is_dir() and not entry.name.startswith(".")]
