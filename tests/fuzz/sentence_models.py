"""Searches for a sentence-transformers model that is served with another result than its own.

Models are built from the library's constructor arguments and saved by it. The torch engine must
then give the library's result, or refuse to load with a message that names the cause.
"""

import asyncio
import functools
import inspect
import json
import tempfile
from collections import Counter
from pathlib import Path

import hypothesis
import numpy as np
import torch
import transformers
from hypothesis import strategies as st
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.base.modules import Dense, Normalize, Transformer
from sentence_transformers.cross_encoder.modules import LogitScore
from sentence_transformers.sentence_transformer.modules import (
    CNN,
    LSTM,
    Dropout,
    LayerNorm,
    Pooling,
)

from slotwise.common.errors import LoadError
from tests.fuzz.seeding import seeded
from tests.support import sentence_models as built
from tests.support.deployments import deploy

_TEMPLATES = [None, built.EMBEDDER_TEMPLATE, built.PARTS_TEMPLATE, built.RERANKER_TEMPLATE]
_AUTO = {
    "feature-extraction": transformers.AutoModel,
    "sequence-classification": transformers.AutoModelForSequenceClassification,
    "text-generation": transformers.AutoModelForCausalLM,
}
_FEATURES = ["sentence_embedding", "token_embeddings", "other"]
_MODE = st.sampled_from(Pooling.POOLING_MODES)
_ACTIVATIONS = ["Identity", "Tanh", "Sigmoid", "ReLU", "GELU", "SiLU", "PReLU", "Softsign"]
_PROMPTS = {"query": "Ask: ", "document": "", "passage": "P </s>", "Other": "é "}

# For each constructor argument, values that Slotwise should apply or find harmless.
COMMON = {
    "max_seq_length": st.integers(48, 90),
    "do_lower_case": st.booleans(),
    "unpad_inputs": st.booleans(),
    "processing_kwargs": st.just({"chat_template": {"add_generation_prompt": True}}),
    "processor_kwargs": st.sampled_from(
        [{"truncation_side": "left"}, {"padding_side": "left"}, {"model_max_length": 56}]
    ),
    "config_kwargs": st.sampled_from([{"pad_token_id": None}, {"hidden_act": "relu"}]),
    "pooling_mode": _MODE | st.lists(_MODE, min_size=1, max_size=3),
    "include_prompt": st.booleans(),
    "bias": st.booleans(),
    "use_residual": st.booleans(),
    "activation_function": st.sampled_from(_ACTIVATIONS),
    "activation_fn": st.sampled_from(_ACTIVATIONS[:4]),
    "dropout": st.just(0.5),
    "false_token_id": st.integers(0, 263),
    "prompts": st.sets(st.sampled_from(sorted(_PROMPTS)), min_size=1).map(
        lambda names: {name: _PROMPTS[name] for name in sorted({*names, "query"})}
    ),
    "default_prompt_name": st.sampled_from(["query", "query", "document"]),
    "truncate_dim": st.sampled_from([4, 20, 1000]),
    "similarity_fn_name": st.sampled_from(["dot", "euclidean"]),
}
# Values that are drawn less often, because most lead to a refusal.
RARE = {
    "transformer_task": st.sampled_from([*_AUTO, "fill-mask"]),
    "modality_config": st.sampled_from(
        [
            {"text": {"method": "forward", "method_output_name": output}}
            for output in ("last_hidden_state", "logits", ["hidden_states", 1])
        ]
    ),
    "module_input_name": st.sampled_from(_FEATURES),
    "module_output_name": st.sampled_from(_FEATURES),
    "processing_kwargs": st.sampled_from(
        [
            {"text": {"max_length": 9}},
            {"text": {"add_special_tokens": False}},
            {"common": {"padding_side": "left"}},
            {"chat_template": {"restore_suffix": False}},
            {"chat_template": {"task": "query"}},
        ]
    ),
    "query_length": st.just(12),
    "document_length": st.just(12),
    "query_expansion": st.just({"strategy": "fixed", "length": 12}),
    "config_kwargs": st.just({"is_causal": False}),
    "keep_in_fp32_modules": st.just(["0.model.score"]),
}
# The search sets these itself, or they say where and how to load and leave nothing in the files.
NOT_DRAWN = {
    *"model_name_or_path modules embedding_dimension in_features out_features dimension".split(),
    *"true_token_id init_weight init_bias num_labels max_length tokenizer_name_or_path".split(),
    *"device cache_folder trust_remote_code revision local_files_only token use_auth_token".split(),
    *"model_kwargs use_kernels kernel_config model_card_data backend".split(),
}
_LAYERS = [Dense, Normalize, LayerNorm, Dropout]
CLASSES = [SentenceTransformer, CrossEncoder, Transformer, Pooling, LogitScore, *_LAYERS]


def parameters(kind):
    return [name for name in inspect.signature(kind.__init__).parameters if name != "self"]


@st.composite
def _arguments(draw, kind):
    chosen = {}
    for name in parameters(kind):
        if name in COMMON and draw(st.booleans()):
            chosen[name] = draw(COMMON[name])
        if name in RARE and draw(st.integers(0, 39)) == 20:
            chosen[name] = draw(RARE[name])
    if "prompts" not in chosen:
        chosen.pop("default_prompt_name", None)
    return chosen


@st.composite
def _recipes(draw):
    task = draw(st.sampled_from([*_AUTO, "feature-extraction"]))
    embeds = task == "feature-extraction"
    kinds = {"text-generation": [LogitScore], "sequence-classification": []}.get(task)
    if embeds:
        kinds = [Pooling, *draw(st.lists(st.sampled_from([Dense, *_LAYERS]), max_size=3))]
        if draw(st.integers(0, 9)) == 5:
            extra = draw(st.sampled_from([Pooling, CNN, LSTM, *_LAYERS]))
            kinds.insert(draw(st.integers(0, len(kinds))), extra)
    model = SentenceTransformer if embeds else CrossEncoder
    # Few letters, so that no text is a URL or a file's name, which the library would open.
    text = st.text("abAB éΣ", min_size=1, max_size=12) | st.sampled_from(["Long " * 30, "a</s>"])
    return {
        "task": task,
        "family": "llama"
        if task == "text-generation"
        else draw(st.sampled_from(["bert", "llama"])),
        "template": draw(st.sampled_from([None, *_TEMPLATES])),
        "transformer": draw(_arguments(Transformer)),
        "modules": [(kind, draw(_arguments(kind))) for kind in kinds],
        "out_features": draw(st.sampled_from([None, 24])),
        "model": (model, draw(_arguments(model))),
        "texts": draw(st.lists(text, min_size=2, max_size=4)),
        "request": draw(
            st.sampled_from(
                [{}, {}, {"prompt_name": "query"}]
                + [{"input_type": "query"}, {"input_type": "document"}] * embeds
            )
        ),
    }


@functools.cache
def _base(folder, family, task, template):
    place = Path(tempfile.mkdtemp(dir=folder))
    return getattr(built, family)(place, _AUTO[task], template, num_labels=1)


def _instances(arguments):
    """Copy the arguments, which the library may change, and make each activation."""
    named = {"activation_function", "activation_fn"} & arguments.keys()
    copied = json.loads(json.dumps(arguments))
    return copied | {name: getattr(torch.nn, arguments[name])() for name in named}


def _build(recipe, bases, folder):
    base = _base(bases, recipe["family"], recipe["task"], recipe["template"])
    arguments = {"transformer_task": recipe["task"], **_instances(recipe["transformer"])}
    if "modality_config" in arguments:
        usual = "token_embeddings" if recipe["task"] == "feature-extraction" else "scores"
        arguments.setdefault("module_output_name", usual)
    modules = [Transformer(str(base), **arguments)]
    width = modules[0].get_embedding_dimension()
    for kind, arguments in recipe["modules"]:
        required = {
            Dense: [width, recipe["out_features"] or width],
            LogitScore: [65],
            LSTM: [width, 8],
            Normalize: [],
            Dropout: [],
        }.get(kind, [width])
        modules.append(kind(*required, **_instances(arguments)))
        width = getattr(modules[-1], "get_embedding_dimension", lambda same=width: same)()
        for weight in modules[-1].parameters():
            weight.data.normal_(std=0.2)
    kind, arguments = recipe["model"]
    return built.save(kind(modules=modules, device="cpu", **_instances(arguments)), folder)


def _expect(model, recipe):
    """Return a request's body and the library's answer to it.

    The library takes one text at a time, since padding on the left changes its answer.
    """
    texts, request = recipe["texts"], recipe["request"]
    options = {"batch_size": 1, "prompt_name": request.get("prompt_name")}
    if isinstance(model, CrossEncoder):
        pairs = [[texts[0][:8], text] for text in texts]
        return {"inputs": pairs, **request}, model.predict(pairs, **options)[:, None]
    method = f"encode_{request['input_type']}" if "input_type" in request else "encode"
    return {"inputs": texts, **request}, getattr(model, method)(texts, **options)


async def _ask(folder, task, body):
    async with deploy(folder / "served", "torch", folder / "saved", {}, task=task) as local:
        return await local.ask({**body, "truncate": True})


def _names(recipe):
    """List what a refusal may name: an argument that was drawn, or a module out of its place."""
    kinds = [kind for kind, _ in recipe["modules"]]
    arguments = [recipe["transformer"], recipe["model"][1], *(a for _, a in recipe["modules"])]
    names = [name for each in arguments for name in each if name in RARE or "activation" in name]
    if kinds and kinds != [LogitScore] and (kinds[0] is not Pooling or {*kinds[1:]} - {*_LAYERS}):
        names += [kind.__name__ for kind in kinds]
    if recipe["template"] == built.RERANKER_TEMPLATE and recipe["model"][0] is SentenceTransformer:
        names.append("leaves out a message with the role user")
    return names


def _try(recipe, bases, loop):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        torch.manual_seed(1)
        try:
            body, expected = _expect(_build(recipe, bases, folder / "saved"), recipe)
        except Exception:
            return "invalid"  # the library cannot build it or run it
        task = "embed" if recipe["model"][0] is SentenceTransformer else "rerank"
        try:
            answer = asyncio.run_coroutine_threadsafe(_ask(folder, task, body), loop).result()
        except LoadError as error:
            assert any(name in str(error) for name in _names(recipe)), error
            return "refused"
    if answer.status == 400 and ("no room" in answer.error or "the model adds" in answer.error):
        return "no room"  # the library would have cut the whole text away
    assert answer.status == 200, answer
    np.testing.assert_allclose(answer.json, expected, atol=1e-3, rtol=1e-3)
    return "served"


async def search(bases, seed, examples):
    """Run one seeded search, and count its outcomes. `bases` is a folder for it to keep."""
    loop, outcomes = asyncio.get_running_loop(), Counter()

    @seeded(seed, examples)
    @hypothesis.given(_recipes())
    def run(recipe):
        outcomes[_try(recipe, bases, loop)] += 1

    await asyncio.to_thread(run)
    return outcomes
