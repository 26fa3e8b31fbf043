"""Draws the arguments of peft's configs, and lets peft train and save an adapter with them."""

import dataclasses
import json
import types
import typing
import warnings

import peft
import torch
import transformers
from hypothesis import strategies as st

from tests.support import models

PROMPT = models.ids_of("Hello, adapter")
# Arguments that peft fills in itself.
_NOT_DRAWN = ("peft_type", "peft_version", "auto_mapping", "base_model_name_or_path")
# Whatever their values, an adapter that sets only these must be served on every engine.
ALWAYS_SERVED = frozenset(
    """r lora_alpha lora_dropout target_modules exclude_modules layers_to_transform layers_pattern
    use_rslora fan_in_fan_out inference_mode revision megatron_core qalora_group_size
    runtime_config eva_config corda_config astra_config lora_ga_config""".split()
)
_EDITED = """r lora_alpha use_rslora target_modules exclude_modules layers_to_transform rank_pattern
    alpha_pattern ensure_weight_tying fan_in_fan_out bias init_lora_weights""".split()


@dataclasses.dataclass
class Recipe:
    peft_type: str
    arguments: dict
    edits: dict  # made to adapter_config.json after it is saved
    seed: int


def _layers(model):
    kinds = (torch.nn.Linear, torch.nn.Embedding, transformers.pytorch_utils.Conv1D)
    return [name for name, module in model.named_modules() if isinstance(module, kinds)]


def _by_name(model):
    """Values for the arguments whose types do not say enough."""
    layers = _layers(model)
    ends = sorted({".".join(name.split(".")[-n:]) for name in layers for n in (1, 2)})
    name = st.sampled_from(ends) | st.sampled_from(layers)
    names = st.lists(name, min_size=1, max_size=4, unique=True)
    regex = st.sampled_from([r".*\.1\..*(proj|attn)", ".*_(proj|fc)", r".*mlp\.\w+_proj|lm_head"])
    pattern = name | regex | st.sampled_from([f"^{layer}" for layer in layers])
    alpha = st.sampled_from([1, 4, 16, 24, 2.5, 0, -8])
    return {
        "r": st.integers(1, 16),
        "lora_alpha": alpha,
        "lora_dropout": st.just(0.1),
        "target_modules": st.one_of(names, names, regex, st.sampled_from(["all-linear", None])),
        "exclude_modules": names | regex,
        "modules_to_save": st.lists(name | st.just("norm"), min_size=1, max_size=2, unique=True),
        "target_parameters": names.map(lambda some: [f"{one}.weight" for one in some]),
        "layers_to_transform": st.sampled_from([0, 1, [0], [1], [0, 1], []]),
        "layers_pattern": st.sampled_from(["layers", "h", ["h", "layers"], r"\w+"]),
        "rank_pattern": st.dictionaries(pattern, st.integers(1, 16), max_size=3),
        "alpha_pattern": st.dictionaries(pattern, alpha, max_size=3),
        "trainable_token_indices": st.just(PROMPT[1:3]),
        "alora_invocation_tokens": st.just(PROMPT[4:6]),
        "layer_replication": st.sampled_from([[(0, 2), (1, 2)], [(1, 2), (0, 1)]]),
        "megatron_config": st.just({"tensor_model_parallel_size": 1}),
        "use_bdlora": st.just(peft.BdLoraConfig(["proj"], [], nblocks=2, match_strict=False)),
    }


def _by_type(kind):
    origin, members = typing.get_origin(kind), typing.get_args(kind)
    if origin in (typing.Union, types.UnionType):
        return st.one_of([_by_type(one) for one in members if one not in (type(None), dict)])
    if origin is typing.Literal:
        return st.sampled_from([one.replace("[number of iters]", "2") for one in members])
    if dataclasses.is_dataclass(kind):
        return st.builds(lambda: kind())
    plain = {bool: st.booleans(), int: st.integers(1, 8), float: st.just(0.5), str: st.just("x")}
    if kind in plain:
        return plain[kind]
    if kind is peft.TaskType:
        return st.sampled_from(["CAUSAL_LM", "FEATURE_EXTRACTION"])
    raise NotImplementedError(f"LoraConfig has a new argument of type {kind}; add it to _by_name")


def lora_arguments(model):
    """Return a strategy for each argument of the installed LoraConfig."""
    known, hints = _by_name(model), typing.get_type_hints(peft.LoraConfig)
    names = [one.name for one in dataclasses.fields(peft.LoraConfig) if one.init]
    values = {
        name: known[name] if name in known else _by_type(hints[name])
        for name in names
        if name not in _NOT_DRAWN
    }
    values["init_lora_weights"] |= st.just("lora_ga")  # its type leaves this one out
    return values


@st.composite
def recipes(draw, values):
    def some(names, most):
        chosen = draw(st.lists(st.sampled_from(sorted(names)), max_size=most, unique=True))
        return {name: draw(values[name]) for name in chosen}

    seed = draw(st.integers(0, 1000))
    arguments = {"target_modules": draw(values["target_modules"])}
    kind = draw(st.sampled_from(["plain", "any", "any", "any", "init", "edited", "other"]))
    if kind == "other":
        others = sorted(one.value for one in peft.PEFT_TYPE_TO_CONFIG_MAPPING if one != "LORA")
        return Recipe(draw(st.sampled_from(others)), arguments, {}, seed)
    arguments |= some(set(_EDITED) - {"init_lora_weights"}, 3)
    if kind == "any":
        arguments |= some(values, 3)
    if kind == "init":
        arguments["init_lora_weights"] = draw(values["init_lora_weights"])
    if "layers_pattern" in arguments:
        arguments["layers_to_transform"] = draw(values["layers_to_transform"])
    edits = some(_EDITED, 2) if kind == "edited" else {}
    if edits.get("init_lora_weights") is False:
        del edits["init_lora_weights"]  # peft would give random weights to a newly targeted layer
    return Recipe("LORA", arguments, edits, seed)


def _config(recipe):
    kind = peft.PEFT_TYPE_TO_CONFIG_MAPPING[recipe.peft_type]
    if recipe.peft_type == "LORA":
        return kind(**recipe.arguments)
    needed = {"task_type": "CAUSAL_LM", "num_virtual_tokens": 2, "total_step": 10}
    fields = {one.name for one in dataclasses.fields(kind)}
    return kind(**{k: v for k, v in {**needed, **recipe.arguments}.items() if k in fields})


def _calibrate(model, config):
    """These inits first look at some data."""
    from peft.tuners.lora import astra, corda, loraga

    ids = torch.randint(256, (1, 400))
    init = getattr(config, "init_lora_weights", None)
    if init == "corda":
        corda.preprocess_corda(model, config, run_model=lambda: model(ids))
    elif init == "astra":
        astra.preprocess_astra(model, config, run_model=lambda: model(ids))
    elif init == "lora_ga":
        config.lora_ga_config = config.lora_ga_config or peft.LoraGAConfig()
        loraga.preprocess_loraga(model, config, lambda: model(ids, labels=ids).loss.backward())


def _fresh(base):
    return transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)


def save(recipe, base, folder):
    """Return the model that the saved adapter stands for, or None if peft rejects the recipe.

    That is the model as it was trained, or as peft loads it if the config was then edited.
    """
    torch.manual_seed(recipe.seed)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            model, config = _fresh(base), _config(recipe)
            _calibrate(model, config)
            model = peft.get_peft_model(model, config)
            for name, weight in model.named_parameters():
                if weight.requires_grad or ".lora_" in name:
                    weight.data.add_(torch.randn_like(weight), alpha=0.05)
            model.save_pretrained(folder, safe_serialization=recipe.seed % 5 != 1)
            if recipe.edits:
                file = folder / "adapter_config.json"
                file.write_text(json.dumps({**json.loads(file.read_text()), **recipe.edits}))
                model = peft.PeftModel.from_pretrained(_fresh(base), folder)
    except Exception:  # peft raises many kinds, for arguments that do not go together
        return None
    return model.eval()
