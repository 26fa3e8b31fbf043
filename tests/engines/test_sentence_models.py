"""Models that sentence-transformers saved, beside its own `encode` and `predict`."""

import asyncio

import numpy as np
import pytest
import torch
import transformers

from slotwise.common.errors import LoadError
from tests.support import models
from tests.support import sentence_models as built
from tests.support.deployments import OPTIONS, deploy
from tests.support.local import serving_for_real
from tests.support.servers import POOLING_ON_CPU, write_model_dir

pytestmark = pytest.mark.slow
VLLM_IN_LONG_TESTS = pytest.param("vllm", marks=[pytest.mark.vllm, pytest.mark.long])
TEXTS, LONG = ["One", "A MUCH longer text than that", "two words"], "It goes on and on. " * 9
QUERY = "Which?"
PAIRS = [(QUERY, text) for text in [*TEXTS, LONG]]
CLASSIFIER = transformers.AutoModelForSequenceClassification


def near(got, expected):
    np.testing.assert_allclose(got, expected, atol=1e-3, rtol=0)


def serve(folder, engine, model, task, **options):
    """Unlike `deploy`, this leaves the longest text to the model's files."""
    usual = {"llm_engine": "vllm", **POOLING_ON_CPU} if engine == "vllm" else OPTIONS[engine]
    write_model_dir(folder / "served", "async", model_id=model, task=task, **usual, **options)
    return serving_for_real(folder / "served")


def scores(answer):
    results = sorted(answer.json["results"], key=lambda result: result["index"])
    return [result["relevance_score"] for result in results]


def cross_encoder(folder, **arguments):
    from sentence_transformers import CrossEncoder

    return CrossEncoder(str(folder), device="cpu", local_files_only=True, **arguments)


@pytest.mark.parametrize("engine", ["torch", VLLM_IN_LONG_TESTS])
async def test_prompts_residual_layers_and_truncate_dim(tmp_path, engine):
    from sentence_transformers.sentence_transformer import modules

    base = built.bert(tmp_path / "base")
    layers = [
        modules.Pooling(64, ("mean", "cls"), include_prompt=False),
        modules.Dense(128, 32, use_residual=True),
        modules.Normalize(),
        modules.Dense(32, 32, activation_function=torch.nn.GELU(), use_residual=True),
        modules.LayerNorm(32),
        modules.Normalize(),
    ]
    prompts = {"query": "Ask: ", "document": "Text: ", "topic": "About "}
    model = built.embedder(
        base,
        tmp_path / "saved",
        layers,
        {"max_seq_length": 48},
        prompts=prompts,
        default_prompt_name="topic",
        truncate_dim=8,
    )
    texts = [*TEXTS, LONG]
    ids = model.tokenizer(texts)["input_ids"]
    cases = [
        ({}, model.encode(texts)),
        ({"prompt_name": "query"}, model.encode(texts, prompt_name="query")),
        ({"prompt_name": ""}, model.encode(texts, prompt="")),
        ({"prompt_name": "", "inputs": ids}, model.encode(texts, prompt="")),
        ({"input_type": "search_query"}, model.encode_query(texts)),
        ({"input_type": "document"}, model.encode_document(texts)),
        ({"normalize": True}, model.encode(texts, normalize_embeddings=True)),
        ({"dimensions": 12}, model.encode(texts, truncate_dim=12, normalize_embeddings=True)),
    ]
    bad = [
        ({"inputs": LONG}, "the limit is 48 tokens"),
        ({"inputs": ids[:1]}, "the model's prompt cannot be added"),
        ({"inputs": [[72, 105]], "prompt_name": ""}, "check_embedding_ctx_length=False"),
        ({"inputs": "a", "truncate": 8}, "truncate must be above the 8 tokens"),
    ]
    async with serve(tmp_path, engine, tmp_path / "saved", "embed") as local:
        answers = await asyncio.gather(
            *(local.ask({"inputs": texts, "truncate": True, **body}) for body, _ in cases)
        )
        for body, message in bad:
            answer = await local.ask(body)
            assert answer.status == 400 and message in answer.error
    for answer, (_, expected) in zip(answers, cases, strict=True):
        near(answer.json, expected)


@pytest.mark.parametrize("engine", ["torch", VLLM_IN_LONG_TESTS])
async def test_a_reranker_with_a_template_and_prompts(tmp_path, engine):
    base = built.llama(tmp_path / "base", CLASSIFIER, built.RERANKER_TEMPLATE, num_labels=1)
    arguments = {"prompts": {"web": "Web. ", "law": "Law. "}, "default_prompt_name": "web"}
    model = cross_encoder(base, max_length=64, activation_fn=torch.nn.Identity(), **arguments)
    model = built.save(model, tmp_path / "saved")
    body = {"query": QUERY, "documents": [*TEXTS, LONG]}
    async with serve(tmp_path, engine, tmp_path / "saved", "rerank") as local:
        usual, named, coheres, short, whole, not_cut, no_room = await asyncio.gather(
            local.ask({**body, "truncate": True}),
            local.ask({**body, "truncate": True, "prompt_name": "law"}),
            local.ask(body, route="/v2/rerank"),
            local.ask({**body, "max_tokens_per_doc": 5}),
            local.ask(body, route="/v1/rerank"),
            local.ask({**body, "truncate": False}, route="/v2/rerank"),
            local.ask({**body, "query": LONG}, route="/v2/rerank"),
        )
    near(scores(usual), model.predict(PAIRS))
    near(scores(named), model.predict(PAIRS, prompt_name="law"))
    near(scores(coheres), model.predict(PAIRS))
    near(scores(short), model.predict([(query, text[:5]) for query, text in PAIRS]))
    for answer in (whole, not_cut):
        assert answer.status == 400 and "documents[3]" in answer.error
    assert no_room.status == 400 and "no room for a document" in no_room.error


@pytest.mark.parametrize("engine", ["torch", VLLM_IN_LONG_TESTS])
async def test_a_language_model_reranks_by_yes_and_no(tmp_path, engine):
    """It has none of the library's files, and option.chat_template replaces its own template."""
    base = built.llama(
        tmp_path / "base", transformers.AutoModelForCausalLM, models.TEMPLATE, vocab_size=266
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    tokenizer.add_tokens(["yes", "no"])
    tokenizer.save_pretrained(base)
    model = cross_encoder(base, processor_kwargs={"chat_template": built.PARTS_TEMPLATE})
    (tmp_path / "own.jinja").write_text(built.PARTS_TEMPLATE)
    async with serve(
        tmp_path, engine, base, "rerank", chat_template=tmp_path / "own.jinja"
    ) as local:
        answer = await local.ask({"inputs": PAIRS, "use_activation": False})
    near(answer.json, model.predict(PAIRS, activation_fn=torch.nn.Identity())[:, None])


async def test_a_reranker_without_the_files_uses_its_tokenizers_template(tmp_path):
    base = built.llama(tmp_path / "base", CLASSIFIER, built.RERANKER_TEMPLATE, num_labels=1)
    async with serve(tmp_path, "torch", base, "rerank") as local:
        near((await local.ask({"inputs": PAIRS})).json, cross_encoder(base).predict(PAIRS)[:, None])


async def test_a_template_that_drops_the_query_stops_the_load_until_it_is_replaced(tmp_path):
    for_chats = "{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}"
    base = built.llama(tmp_path / "base", CLASSIFIER, for_chats, num_labels=1)
    with pytest.raises(LoadError, match=r"the role query; set option\.chat_template"):
        async with serve(tmp_path, "torch", base, "rerank"):
            pass
    joins = "{% for m in messages %}{{ m.content }}{% endfor %}"  # as the docs advise
    model = cross_encoder(base, processor_kwargs={"chat_template": joins})
    async with serve(tmp_path / "mended", "torch", base, "rerank", chat_template=joins) as local:
        near((await local.ask({"inputs": PAIRS})).json, model.predict(PAIRS)[:, None])


async def test_an_embedder_takes_option_chat_template(tmp_path):
    from sentence_transformers.sentence_transformer.modules import Pooling

    base = built.bert(tmp_path / "base", template=built.EMBEDDER_TEMPLATE)
    model = built.embedder(base, tmp_path / "with", [Pooling(64)])
    built.embedder(built.save_tokenizer(base, is_bert=True), tmp_path / "saved", [Pooling(64)])
    template = tmp_path / "with" / "chat_template.jinja"
    async with serve(
        tmp_path, "torch", tmp_path / "saved", "embed", chat_template=template
    ) as local:
        near((await local.ask({"inputs": TEXTS})).json, model.encode(TEXTS))


async def test_an_adapter_that_the_library_saved_follows_its_own_files_or_is_refused(tmp_path):
    import peft
    from sentence_transformers.sentence_transformer.modules import Dense, Pooling

    base, tuned = tmp_path / "saved", tmp_path / "tuned"
    built.embedder(built.bert(tmp_path / "base"), base, [Pooling(64, "cls")])
    arguments = {"prompts": {"query": "Ask: "}, "default_prompt_name": "query"}
    model = built.embedder(base, tmp_path / "draft", [Pooling(64), Dense(64, 8)], **arguments)
    model[0].model.name_or_path = str(base)
    model.add_adapter(peft.LoraConfig(target_modules=["query", "value"], init_lora_weights=False))
    model.max_seq_length = 40
    model.save(str(tuned), create_model_card=False)
    built.change_json(tuned / "adapter_config.json", base_model_name_or_path=str(base))
    async with serve(tmp_path, "torch", tuned, "embed") as local:
        answer = await local.ask({"inputs": [*TEXTS, LONG], "truncate": True})
    near(answer.json, model.encode([*TEXTS, LONG]))
    async with deploy(tmp_path / "beside", "torch", base, {"a": tuned}, task="embed") as local:
        answer = await local.ask({"inputs": TEXTS, "model": "a"})
    assert answer.status == 424 and "its own modules.json" in answer.error


async def test_an_adapter_with_another_template_is_refused(tiny, tmp_path):
    adapter = models.altered(tiny.a, tmp_path / "a")
    (adapter / "chat_template.jinja").write_text(built.PARTS_TEMPLATE)
    base = built.llama(tmp_path / "base", CLASSIFIER, built.RERANKER_TEMPLATE, num_labels=1)
    async with deploy(tmp_path / "served", "torch", base, {"a": adapter}, task="rerank") as local:
        answer = await local.ask({"inputs": PAIRS, "model": "a"})
    assert answer.status == 424 and "its chat template is not the model's" in answer.error


async def test_the_encoder_turns_cudnn_attention_off(tmp_path):
    torch.backends.cuda.enable_cudnn_sdp(True)
    async with serve(tmp_path, "torch", built.bert(tmp_path / "base"), "embed"):
        assert not torch.backends.cuda.cudnn_sdp_enabled()
