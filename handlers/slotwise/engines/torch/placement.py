"""Which devices the torch engine's model goes to, and how much cache they have room for."""

import importlib.util
from collections.abc import Mapping
from typing import Any

import torch
import transformers

from slotwise.common import machine
from slotwise.common.errors import LoadError
from slotwise.common.logs import log
from slotwise.settings.model import Settings, TorchOptions


def _device(options: TorchOptions) -> str:
    has_gpu = torch.cuda.is_available()
    if options.device == "auto":
        return "cuda" if has_gpu else "cpu"
    if options.device.startswith("cuda") and not has_gpu:
        raise LoadError(f"option.device={options.device}, but torch sees no GPU")
    return options.device


def _device_map(settings: Settings, options: TorchOptions, config: Any, device: str) -> Any:
    """Return None to load on the CPU and move the model afterwards."""
    several_gpus = (settings.tensor_parallel_degree or 1) > 1
    if several_gpus and device == "cpu":
        log.warning("option.tensor_parallel_degree has no effect on the torch engine's CPU")
    # A device that the operator named wins over the degree, which DJL fills in by itself.
    spread = several_gpus and device == "cuda"
    quantised = options.quantization or getattr(config, "quantization_config", None)
    has_accelerate = importlib.util.find_spec("accelerate") is not None
    if (options.device_map or spread or quantised) and not has_accelerate:
        raise LoadError(
            "the torch engine needs the package accelerate for several GPUs, quantised weights "
            "and option.device_map; install it, or set option.tensor_parallel_degree=1"
        )
    if options.device_map:
        return options.device_map
    if spread or options.quantization:
        return "auto"
    if quantised or (device != "cpu" and has_accelerate):
        return {"": device}
    return None


def load_arguments(
    settings: Settings, options: TorchOptions, config: Any
) -> tuple[str, dict[str, Any]]:
    """Return the device, and the arguments for `from_pretrained`."""
    device = _device(options)
    dtype: str = settings.dtype
    if dtype == "auto" and device == "cpu":
        dtype = "float32"
    arguments: dict[str, Any] = {"dtype": getattr(torch, dtype, dtype)}
    if device_map := _device_map(settings, options, config, device):
        arguments["device_map"] = device_map
    if options.quantization:
        bits = {f"load_in_{options.quantization[-1]}bit": True}
        arguments["quantization_config"] = transformers.BitsAndBytesConfig(**bits)
    if options.attn_implementation:
        arguments["attn_implementation"] = options.attn_implementation
    return device, arguments


def cached_tokens_that_fit(bytes_per_token: Mapping[torch.device, int]) -> int:
    """Each device holds the cache of its own layers, so the tightest one sets the bound."""

    def room(device: torch.device) -> int:
        if device.type == "cuda":
            return torch.cuda.mem_get_info(device)[0] // 2
        memory = machine.memory_bytes()
        return min(memory // 5, (memory - machine.resident_bytes()) // 2)

    return min(room(device) // size for device, size in bytes_per_token.items())
