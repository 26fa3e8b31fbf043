"""Pooling on tiny random models, beside sentence-transformers, transformers and peft."""

import asyncio
import json
import shutil

import numpy as np
import pytest
import torch
import transformers

from slotwise.common.errors import LoadError
from tests.support import models
from tests.support import sentence_models as built
from tests.support.deployments import ENGINES, ON_GPU_RUNNER, deploy
from tests.support.sentence_models import bert

pytestmark = pytest.mark.slow
VLLM_IN_LONG_TESTS = pytest.param("vllm", marks=[pytest.mark.vllm, pytest.mark.long])
TEXTS = ["One", "A MUCH longer text than that", "two words", "twenty-nine bytes of this text"]


def near(got, expected):
    np.testing.assert_allclose(got, expected, atol=1e-3, rtol=0)


def sentence_model(folder, mode, dense=False, lower_case=False, template=None):
    """Write the files in the form that most models on the hub have."""
    from safetensors.torch import save_file
    from sentence_transformers import SentenceTransformer

    def write(name, value):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(value))

    bert(folder, template=template)
    kinds = {"": "Transformer", "1_Pooling": "Pooling"}
    flags = {"pooling_mode_mean_tokens": False, **{f"pooling_mode_{m}": True for m in mode.split()}}
    write("1_Pooling/config.json", {"word_embedding_dimension": 64, **flags})
    write("sentence_bert_config.json", {"max_seq_length": 40, "do_lower_case": lower_case})
    if dense:
        kinds.update({"2_Dense": "Dense", "3_Normalize": "Normalize"})
        tanh = "torch.nn.modules.activation.Tanh"
        write(
            "2_Dense/config.json",
            {"in_features": 64, "out_features": 8, "activation_function": tanh},
        )
        weights = {"linear.weight": torch.randn(8, 64) / 6, "linear.bias": torch.randn(8)}
        save_file(weights, folder / "2_Dense" / "model.safetensors")
    modules = [
        {"idx": at, "name": str(at), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for at, (path, kind) in enumerate(kinds.items())
    ]
    write("modules.json", modules)
    return SentenceTransformer(str(folder), device="cpu")


@pytest.mark.parametrize(
    "files",
    [
        {"mode": "cls_token", "lower_case": True},
        {"mode": "mean_tokens", "dense": True},
        # Files of this age do not ask for the tokenizer's template.
        {"mode": "max_tokens cls_token lasttoken", "template": built.EMBEDDER_TEMPLATE},
        {"mode": "weightedmean_tokens mean_sqrt_len_tokens"},
    ],
    ids=lambda files: files["mode"],
)
async def test_embeddings_follow_the_models_files(tmp_path, files):
    texts = [*TEXTS, "x" * 50, "ΟΔΟΣ"]
    expected = sentence_model(tmp_path / "base", **files).encode(texts)
    async with deploy(tmp_path / "model", "torch", tmp_path / "base", {}, task="embed") as local:
        near((await local.ask({"inputs": texts, "truncate": True})).json, expected)
        assert "the limit is 40 tokens" in (await local.ask({"inputs": texts})).error


async def test_classification_equals_the_pipelines(tmp_path):
    auto, labels = transformers.AutoModelForSequenceClassification, dict(enumerate("abc"))
    base = bert(tmp_path / "base", auto, id2label=labels)
    expected = transformers.pipeline("text-classification", str(base), top_k=None)(TEXTS)
    async with deploy(tmp_path / "model", "torch", base, {}, task="classify") as local:
        lmi = await local.ask({"inputs": TEXTS})
        routed = await local.ask({"input": TEXTS}, route="/classify")
    for got, item, wanted in zip(lmi.json, routed.json["data"], expected, strict=True):
        assert [each["label"] for each in got] == [each["label"] for each in wanted]
        near([each["score"] for each in got], [each["score"] for each in wanted])
        assert item["label"] == wanted[0]["label"]
        near(max(item["probs"]), wanted[0]["score"])


@pytest.mark.parametrize(
    ("task", "message"),
    [
        ("classify", "no weights for classifier"),
        ("rerank", "a cross-encoder with one label"),
        ("text-generation", "set option.task=text-embedding"),
    ],
)
async def test_a_model_that_does_not_fit_the_task_stops_the_load(tmp_path, task, message):
    with pytest.raises(LoadError, match=message):
        async with deploy(tmp_path / "model", "torch", bert(tmp_path / "base"), {}, task=task):
            pass


@torch.no_grad()
def last_state(base, text, adapter):
    model = models.load(base, adapter)
    output = model(torch.tensor([models.ids_of(text)]), output_hidden_states=True)
    return torch.nn.functional.normalize(output.hidden_states[-1][0, -1], dim=0).numpy()


BAD = [
    ({"input": [[models.BOS, 9999, models.EOS]], "prompt_name": ""}, 400, "each token id in input"),
    ({"input": [[15339, 1917]], "prompt_name": ""}, 400, "check_embedding_ctx_length=False"),
    ({"input": "a", "prompt_name": "nothing"}, 400, "prompt_name must be one of"),
    ({"input": "a", "input_type": "image"}, 400, "input_type must be one of"),
    ({"input": []}, 400, "input has 0 items"),
    ({"input": ["a"] * 2049}, 400, "1 to 2048"),
    ({"input": ["a", 1.5]}, 400, "input[1] must be"),
    ({"input": "a", "dimensions": 9999}, 400, "at most the model's 128"),
    ({"input": "a", "temperature": 1}, 400, 'unknown parameter "temperature"'),
    ({"input": "a", "stream": True}, 400, "stream is refused"),
    ({"input": "a", "truncate": 1}, 400, "truncate must be above"),
    ({"input": "a", "model": "nobody"}, 404, "nobody"),
    ({"input": "a" * 99_000}, 400, "prompt is too long"),
    ({"messages": [{"role": "user", "content": "a"}]}, 400, "option.task=text-generation"),
    ({"query": "a", "documents": ["b"]}, 400, "option.task=rerank"),
]


@pytest.mark.parametrize("engine", ["torch", VLLM_IN_LONG_TESTS])
async def test_a_model_without_the_files_gives_its_last_state(tiny, tmp_path, engine):
    """Its tokenizer has a chat template, which LMI does not use for embeddings."""
    async with deploy(tmp_path, engine, tiny.base, {"a": tiny.a}, task="embed") as local:
        answer = await local.ask({"inputs": TEXTS[:2], "adapters": ["a", ""]})
    near(
        answer.json,
        [last_state(tiny.base, TEXTS[0], tiny.a), last_state(tiny.base, TEXTS[1], None)],
    )


def pools_only_the_last_token():
    import vllm

    return ON_GPU_RUNNER and vllm.__version_tuple__ < (0, 28)


@pytest.mark.parametrize("engine", ENGINES)
async def test_adapters_of_a_model_with_a_template_among_bad_requests(tiny, tmp_path, engine):
    """The files are in the newest form, whose pooling some releases of vLLM cannot read."""
    from sentence_transformers.sentence_transformer.modules import Dense, Normalize, Pooling

    base = built.save_tokenizer(
        shutil.copytree(tiny.base, tmp_path / "base"), built.EMBEDDER_TEMPLATE
    )
    dense = Dense(models.HIDDEN, 128, use_residual=True)
    model = built.embedder(
        base,
        tmp_path / "saved",
        [Pooling(models.HIDDEN, "mean"), dense, Normalize()],
        prompts={"query": "Find it", "topic": "About"},
        default_prompt_name="topic",
        truncate_dim=100,
    )
    for name in ("config.json", "model.safetensors"):  # so that its layers have the adapters' names
        shutil.copy(base / name, tmp_path / "saved")
    names, adapters = ["a", "", "b", "a"], {"a": tiny.a, "b": tiny.b}
    good = [
        {"inputs": TEXTS, "adapters": names},
        {"inputs": TEXTS, "model": "b", "input_type": "query"},
    ]
    deployment = deploy(tmp_path / "model", engine, tmp_path / "saved", adapters, task="embed")
    if engine == "vllm" and pools_only_the_last_token():
        with pytest.raises(LoadError, match="VLLM_USE_V2_MODEL_RUNNER"):
            await deployment.__aenter__()
        return
    async with deployment as local:
        mixed, of_b, *bad = await asyncio.gather(*map(local.ask, [*good, *(b[0] for b in BAD)]))
        tokens = local.metric("slotwise_prompt_tokens_total", adapter="b")

    def adapted(name):
        loaded = models.load(tiny.base, adapters.get(name))
        model[0].model = loaded.get_base_model().model if name else loaded.model
        return model

    near(mixed.json, [adapted(name).encode(text) for text, name in zip(TEXTS, names, strict=True)])
    near(of_b.json, adapted("b").encode_query(TEXTS))
    assert tokens == model.preprocess(TEXTS, prompt="Find it", task="query")["attention_mask"].sum()
    for answer, (_, status, message) in zip(bad, BAD, strict=True):
        assert answer.status == status and message in answer.error
