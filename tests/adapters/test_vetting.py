"""Which adapters' files are refused, and with what reason."""

import json
import shutil

import pytest
import torch

from slotwise.adapters.checkpoint import Checkpoint
from slotwise.adapters.files import BadAdapterError
from slotwise.adapters.vetting import vet
from slotwise.settings import load
from tests.support import models
from tests.support.servers import write_model_dir

KEY = "base_model.model.model.layers.0.self_attn.q_proj.lora_A.weight"


def check_adapter(folder, base, engine="vllm"):
    model_dir = write_model_dir(folder.parent / "dir", model_id=base, llm_engine=engine)
    return vet(folder, load.for_native_host(model_dir, {}), Checkpoint.open(str(base), None))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (
            {"tensors": lambda t: {**t, KEY: torch.zeros(8, 64)}},
            "maps 64 to 128 features, but the model's maps 128 to 128",
        ),
        ({"tensors": lambda t: {**t, KEY: torch.full((8, 128), torch.nan).bfloat16()}}, "NaN"),
        (
            {"tensors": lambda t: {k: v for k, v in t.items() if k != KEY}},
            "only one of lora_A and lora_B",
        ),
        (
            {"tensors": lambda t: {k.replace(".1.", ".7."): v for k, v in t.items()}},
            "the model has 2 layers",
        ),
        (
            {"tensors": lambda t: {k.replace("_proj", "_x"): v for k, v in t.items()}},
            "0 of its 16 tensors",
        ),
        ({"r": 4}, "has rank 8, but r is 4"),
        ({"r": 17}, "rank 17 is above option.max_lora_rank=16"),
        ({"peft_type": "IA3"}, "not LORA"),
        ({"lora_alpha": None}, "lora_alpha"),
        ({"lora_alpha": 10**400}, "lora_alpha"),
        ({"init_lora_weights": "pissa_niter_4"}, "changes the base"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"tensors": lambda t: {**t, "model.norm.weight": torch.ones(128)}}, "not a LoRA weight"),
    ],
)
def test_bad_adapters_are_refused_with_the_numbers(tiny, tmp_path, change, words):
    with pytest.raises(BadAdapterError, match=words):
        check_adapter(models.altered(tiny.a, tmp_path / "x", **change), tiny.base)


@pytest.mark.parametrize("keep", [0, 5, 100, -10])
def test_a_cut_file_is_refused(tiny, tmp_path, keep):
    file = models.altered(tiny.a, tmp_path / "x") / "adapter_model.safetensors"
    file.write_bytes(file.read_bytes()[:keep])
    with pytest.raises(BadAdapterError, match="cannot be read"):
        check_adapter(file.parent, tiny.base)


def test_good_adapters_are_never_refused(tiny, tmp_path):
    from safetensors.torch import load_file, save_file

    def experts(tensors):
        stacked = "base_model.model.model.layers.0.mlp.experts.lora_{}.weight"
        return {stacked.format("A"): torch.zeros(64, 128), stacked.format("B"): torch.zeros(99, 64)}

    def rewritten(name, rename=None, **changes):
        folder = shutil.copytree(tiny.base, tmp_path / name)
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps({**config, **changes}))
        if rename:
            weights = load_file(folder / "model.safetensors")
            save_file(dict(map(rename, weights.items())), folder / "model.safetensors")
        return folder

    def as_gptq(item):
        key, tensor = item
        if "_proj" not in key:
            return key, tensor.clone()
        rows, columns = tensor.shape
        return key.replace("weight", "qweight"), torch.zeros(columns // 8, rows, dtype=torch.int32)

    gptq = rewritten("gptq", as_gptq, quantization_config={"quant_method": "gptq", "bits": 4})
    mixtral = models.build(tmp_path / "mixtral", "mixtral", num_local_experts=2)
    accepted = [
        (models.build_adapter(tiny.base, tmp_path / "bin", 1, binary=True), tiny.base, 8),
        (models.altered(tiny.a, tmp_path / "one"), gptq, 8),
        (models.altered(tiny.a, tmp_path / "two"), rewritten("new", model_type="next_year"), 8),
        (models.altered(tiny.a, tmp_path / "moe", experts), mixtral, 1),
    ]
    for adapter, base, layers in accepted:
        assert len(check_adapter(adapter, base)) == layers
    assert (tmp_path / "bin" / "adapter_model.bin").is_file()
