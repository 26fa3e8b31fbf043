"""Model families with adapters that peft saved, and the check that each is applied whole."""

import asyncio
import re

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from slotwise.common.errors import RequestError
from slotwise.preflight.inspection import inspect
from tests.support import models
from tests.support.client import lmi
from tests.support.deployments import deploy

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
MLP = ["gate_proj", "up_proj", "down_proj"]
# For each: what differs in its config, and the layers that its adapter changes.
FAMILIES = {
    "phi": (
        {"num_key_value_heads": 4, "intermediate_size": 512},
        ["q_proj", "v_proj", "dense", "fc1", "fc2"],
    ),
    "phi3": ({}, ["qkv_proj", "o_proj", "gate_up_proj", "down_proj"]),
    "granite": ({}, ATTENTION + MLP),
    "qwen3": ({"tie_word_embeddings": True}, ATTENTION + MLP),
    "mixtral": ({"num_local_experts": 4}, ATTENTION),
    "gemma3": ({}, r".*language_model.*\.(q_proj|v_proj|down_proj)"),
    "quantised": ({}, ATTENTION + MLP),
}
# vLLM's CPU build has no LoRA kernel for experts, and no 4-bit kernel for float32.
ON_VLLM = {
    "mixtral": {"lora_target_modules": " ".join([*ATTENTION, "qkv_proj"])},
    "quantised": {"dtype": "bf16"},
}


def _multimodal(folder):
    text = transformers.AutoConfig.from_pretrained(
        models.build(folder / "text", "gemma3_text", vocab_size=272, initializer_range=0.05)
    )
    vision = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
    vision.update(num_attention_heads=2, image_size=28, patch_size=14)
    tokens = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"}
    tokens["image_token"] = "<image_soft_token>"
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        folder / "text", extra_special_tokens=tokens
    )
    tokenizer.add_tokens(["\n" * count for count in (1, 2, 3, 4)])  # vLLM looks these up
    config = transformers.Gemma3Config(
        text_config=text.to_dict(),
        vision_config=vision,
        mm_tokens_per_image=4,
        **{f"{name}_index": getattr(tokenizer, f"{name}_id") for name in tokens},
    )
    model = transformers.AutoModelForCausalLM.from_config(config)
    model.generation_config.eos_token_id = [models.EOS, models.SECOND_EOS]
    model.save_pretrained(folder / "base")
    # The published checkpoints have this level, which transformers no longer writes.
    file = folder / "base" / "model.safetensors"
    nested = {
        re.sub(r"^vision_tower\.(vision_model\.)?", "vision_tower.vision_model.", key): one.clone()
        for key, one in load_file(file).items()
    }
    save_file(nested, file, {"format": "pt"})
    images = transformers.Gemma3ImageProcessor(size={"height": 28, "width": 28})
    transformers.Gemma3Processor(images, tokenizer, image_seq_length=4).save_pretrained(
        folder / "base"
    )
    return folder / "base"


def _quantised(folder):
    """Return a checkpoint with 4-bit weights, and the same values as an ordinary checkpoint."""
    base, plain = models.build(folder / "base"), models.build(folder / "plain")
    packed, rounded = {}, load_file(base / "model.safetensors")
    for key, weight in dict(rounded).items():
        if "_proj" not in key:
            packed[key] = weight.clone()
            continue
        groups = weight.unflatten(1, (-1, 128))
        scale = (groups.abs().amax(2, keepdim=True) / 7).bfloat16().float()
        levels = (groups / scale).round()
        rounded[key] = (levels * scale).flatten(1)
        nibbles = (levels.flatten(1).long() + 8).unflatten(1, (-1, 8)) << torch.arange(0, 32, 4)
        packed[f"{key}_packed"] = nibbles.sum(2).to(torch.int32)
        packed[f"{key}_scale"] = scale[..., 0].contiguous()
        packed[f"{key}_shape"] = torch.tensor(weight.shape)
    save_file(packed, base / "model.safetensors", {"format": "pt"})
    save_file(rounded, plain / "model.safetensors", {"format": "pt"})
    weights = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 128}
    group = {"targets": ["Linear"], "weights": {**weights, "symmetric": True}}
    config = transformers.AutoConfig.from_pretrained(base)
    config.quantization_config = {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "quantization_status": "compressed",
        "config_groups": {"all": group},
        "ignore": ["lm_head"],
    }
    config.save_pretrained(base)
    return base, plain


def _misname_one_layer(tensors):
    layer = max(tensors).rpartition(".lora_")[0]
    return {key.replace(layer, layer + "_x"): tensor for key, tensor in tensors.items()}


def _errors_of_check(model_dir):
    findings = inspect(model_dir, None, {}).findings.errors
    return [str(finding) for finding in findings if "adapters/" in str(finding)]


def _scores(base, tokens, adapter):
    prompt = models.ids_of("Hello")
    logprobs = models.logprobs(base, prompt + tokens, adapter)[len(prompt) - 1 :]
    return [float(logprobs[at, token]) for at, token in enumerate(tokens)]


async def check_family(folder, engine, family):
    changes, targets = FAMILIES[family]
    if family == "quantised":
        base, plain = _quantised(folder)
    elif family == "gemma3":
        base = plain = _multimodal(folder)
    else:
        base = plain = models.build(folder / "base", family, **changes)
    sound = models.build_adapter(plain, folder / "sound", 5, target_modules=targets)
    misnamed = models.altered(sound, folder / "misnamed", _misname_one_layer)
    adapters = {"sound": sound, "misnamed": misnamed}
    options = ON_VLLM.get(family, {}) if engine == "vllm" else {}
    async with deploy(folder / "dir", engine, base, adapters, **options) as local:
        bodies = [lmi("Hello", 8, top_n_tokens=5, adapter_id=name) for name in ("", *adapters)]
        of_base, of_sound, refused = await asyncio.gather(*map(local.ask, bodies))
        with pytest.raises(RequestError, match="_x is not a layer"):
            await local.adapters.register("again", str(misnamed))
    assert refused.status == 424 and "_x is not a layer" in refused.error
    (error,) = _errors_of_check(folder / "dir")
    assert "adapters/misnamed" in error and "_x is not a layer" in error
    # A quantised model may run in bfloat16, so its scores are only near the reference's.
    tolerance = 0.5 if family == "quantised" else 2e-3
    for answer, adapter, other in ((of_base, None, sound), (of_sound, sound, None)):
        scores = [token["logprob"] for token in answer.tokens]
        assert scores == pytest.approx(_scores(plain, answer.ids, adapter), abs=tolerance)
        assert scores != pytest.approx(_scores(plain, answer.ids, other), abs=tolerance)
        assert family == "quantised" or answer.ids == models.reference(plain, "Hello", 8, adapter)
