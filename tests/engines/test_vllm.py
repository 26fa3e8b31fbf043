"""vLLM's arguments, renderers and parsers, and speculation."""

import asyncio
import os
import shutil
from pathlib import Path

import pytest

from slotwise.common.errors import LoadError, RequestError
from slotwise.protocol.chat import Call, Conversation, Message, Tool
from slotwise.settings import load
from tests.engines.conftest import sequence, steps_of
from tests.support import models, overflowing, sentence_models
from tests.support.client import lmi
from tests.support.deployments import ON_GPU_RUNNER, deploy
from tests.support.servers import VLLM_ON_CPU, write_model_dir

pytestmark = pytest.mark.vllm

TOOL = {"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}
HELLO = [{"role": "user", "content": "Hello"}]


def configured(folder, model, mode="async", **options):
    from slotwise.engines.vllm.arguments import engine_arguments

    write_model_dir(folder, mode, model_id=model, **{**VLLM_ON_CPU, **options})
    settings = load.for_native_host(folder, {})
    return settings, engine_arguments(settings)


def chat_renderer(folder, model, **options):
    from vllm.renderers import renderer_from_config

    from slotwise.engines.vllm.chat import ChatRenderer

    settings, arguments = configured(folder, model, **options)
    config = arguments.create_engine_config()
    renderer = renderer_from_config(config)
    return ChatRenderer(settings, renderer, config.model_config), renderer.tokenizer


def vllm_parsers(folder, model, **options):
    from slotwise.engines.vllm.parsers import Parsers

    settings, arguments = configured(folder, model, **options)
    tokenizer = models.byte_tokenizer()
    return Parsers(settings, tokenizer, arguments.create_model_config()).add, tokenizer


def test_the_pooling_mode_is_passed_on_since_older_releases_do_not_find_it(tmp_path):
    from sentence_transformers.sentence_transformer.modules import Pooling

    base = sentence_models.bert(tmp_path / "base")
    sentence_models.embedder(base, tmp_path / "saved", [Pooling(64, "mean")])
    _, arguments = configured(tmp_path / "served", tmp_path / "saved", task="text-embedding")
    assert arguments.pooler_config.seq_pooling_type == "MEAN"


def test_every_kind_of_argument_passes_through(tiny, tmp_path, monkeypatch):
    (tmp_path / "lmcache.yaml").write_text("chunk_size: 256\n")
    monkeypatch.setenv("LMCACHE_CONFIG_FILE", "")
    _, arguments = configured(
        tmp_path,
        tiny.base,
        max_rolling_batch_size=9,
        pipeline_parallel_size=2,
        enable_prefix_caching="FALSE",
        disable_log_stats="True",
        max_model_len="1K",
        quantize="awq",
        cpu_offload_gb_per_gpu=1.5,
        hf_overrides='{"rms_norm_eps": 0.001}',
        ignore_patterns="a.bin b.bin",
        kv_transfer_config='{"kv_connector":"LMCacheConnectorV1", "kv_role":"kv_both"}',
        lmcache_config_file="lmcache.yaml",
    )
    assert (arguments.max_num_seqs, arguments.max_model_len, arguments.dtype) == (
        9,
        1024,
        "float32",
    )
    assert (arguments.tensor_parallel_size, arguments.pipeline_parallel_size) == (1, 2)
    assert (arguments.enable_prefix_caching, arguments.disable_log_stats) == (False, True)
    assert (arguments.quantization, arguments.cpu_offload_gb) == ("awq", 1.5)
    assert arguments.hf_overrides == {"rms_norm_eps": 0.001}
    assert arguments.ignore_patterns == ["a.bin", "b.bin"]
    assert arguments.kv_transfer_config.kv_connector == "LMCacheConnectorV1"
    assert Path(os.environ["LMCACHE_CONFIG_FILE"]) == tmp_path / "lmcache.yaml"
    with pytest.raises(LoadError, match=r"option\.scheduling_policy"):
        configured(tmp_path, tiny.base, scheduling_policy="random")


def test_an_unset_degree_is_every_gpu(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 8)
    options = {"tensor_parallel_degree": "max", "pipeline_parallel_degree": 2}
    assert configured(tmp_path, tiny.base, **options)[1].tensor_parallel_size == 4


def test_adapters_are_sharded_on_the_releases_that_need_it(tiny, tmp_path, monkeypatch):
    def sharded(minor, degree=2, **options):
        monkeypatch.setattr("vllm.__version_tuple__", (0, minor, 0))
        options.update(enable_lora="true", tensor_parallel_degree=degree)
        return configured(tmp_path, tiny.base, **options)[1].fully_sharded_loras

    assert [sharded(minor) for minor in (23, 24, 25)] == [True, True, False]
    assert not sharded(24, degree=1) and not sharded(25, fully_sharded_loras="false")
    with pytest.raises(LoadError, match=r"option\.fully_sharded_loras=false"):
        sharded(24, fully_sharded_loras="false")


def test_a_release_newer_than_any_tried_is_named_at_load(monkeypatch):
    from slotwise.engines.vllm import compat

    warnings = []
    monkeypatch.setattr(compat.log, "warning", lambda text, *_: warnings.append(text))
    for newer in (0, 1):
        monkeypatch.setattr("vllm.__version_tuple__", (0, compat.NEWEST_TRIED[1] + newer, 0))
        compat.warn_if_untried()
        assert len(warnings) == newer


async def test_mistrals_own_tokenizer_renders_its_chats(tiny, tmp_path):
    import mistral_common
    from mistral_common.protocol.instruct.request import ChatCompletionRequest
    from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

    from slotwise.text.detokenizer import Detokenizer
    from slotwise.text.vocabulary import Vocabulary

    model = tmp_path / "model"
    model.mkdir()
    shutil.copy(tiny.base / "config.json", model)
    shutil.copy(
        Path(mistral_common.__file__).parent / "data" / "tekken_240911.json", model / "tekken.json"
    )
    render, tokenizer = chat_renderer(tmp_path, model, tokenizer_mode="mistral")
    messages = [{"role": "system", "content": "Be brief."}, *HELLO]
    theirs = MistralTokenizer.from_file(model / "tekken.json")
    expected = theirs.encode_chat_completion(ChatCompletionRequest.from_openai(messages)).tokens
    assert (
        render(Conversation([Message(**message) for message in messages]), None).token_ids
        == expected
    )
    vocabulary, text = Vocabulary(tokenizer), " Grüße 日本語 🙂!"
    call = Call("123456789", "f", "{}")
    turns = [Message("user", "Hi"), Message("assistant", None, (call,))]
    chat = Conversation(
        [*turns, Message("tool", "Sun", call_id="123456789")], tools=[Tool("f", "F", {})]
    )
    assert "Sun" in vocabulary.decode(render(chat, None).token_ids)
    stream = Detokenizer(vocabulary, True)
    assert "".join(map(stream.step, vocabulary.encode(text))) == text


async def test_chats_that_cannot_be_rendered_are_refused_by_name(tiny, tmp_path):
    bare = shutil.copytree(tiny.base, tmp_path / "bare", ignore=shutil.ignore_patterns("*.jinja"))
    render, _ = chat_renderer(tmp_path, bare)
    with pytest.raises(RequestError, match="no chat template"):
        render(Conversation([Message("user", "Hello")]), None)
    with pytest.raises(LoadError, match="tool_call_parser"):
        vllm_parsers(tmp_path, tiny.base, tool_call_parser="nonesuch")


async def check_an_overflow_beside_drafts(local, folder):
    """vLLM counts NaN by rows of logits, and a neighbour with drafts has several rows."""
    prompt, allowed = "AB" * 9, [65]
    async with overflowing.registered(local, folder, overflowing.at_one_token):
        neighbour = await local.begun(lmi(prompt, 60, True, allowed_token_ids=allowed))
        body = lmi(f"Hi{overflowing.TOKEN}", 1, adapter_id="overflowing")
        overflowing.assert_failed(await local.ask(body))
        assert (await neighbour).ids == allowed * 60


@pytest.mark.gpu_runner
@pytest.mark.long
async def test_speculation_carries_several_tokens_in_a_step_beside_an_adapter(tiny, tmp_path):
    from slotwise.engines.vllm import compat

    config = '{"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 2}'
    prompt, allowed = "AB" * 9, [65, 66]
    adapters = {"a": tiny.a}
    only_the_best = {"do_sample": True, "temperature": 1.5, "top_k": 1}
    options = {"speculative_config": config, "max_num_batched_tokens": 64}
    if compat.EMBEDDING_LORA_IS_OPT_IN:  # the adapter that overflows needs it
        options["enable_lora_embedding_modules"] = "true"
    async with deploy(tmp_path, "vllm", tiny.base, adapters, **options) as local:
        steps, adapted, sampled = await asyncio.gather(
            steps_of(local.engine, sequence(prompt, 24, options={"allowed_token_ids": allowed})),
            local.ask(lmi(prompt, 24, adapter_id="a", allowed_token_ids=allowed)),
            # On a CPU, such a row made V1 judge every row's drafts with a random temperature.
            local.ask(lmi(prompt, 24, allowed_token_ids=allowed, **only_the_best)),
        )
        # Prefilled in three steps, which killed V1 on a CPU, and then from the prefix cache.
        seeded = lmi("AB" * 66, 3, do_sample=True, temperature=2, seed=5, ignore_eos=True)
        chunked, cached = await local.ask(seeded), await local.ask(seeded)
        refused = await local.ask(lmi(prompt, logprob_token_ids=[0]))
        short = await local.ask(lmi([65], 4))
        await check_an_overflow_beside_drafts(local, tmp_path / "overflowing")
    if ON_GPU_RUNNER:
        assert short.ids == models.reference(tiny.base, [65], 4)
    else:
        assert short.status == 400 and "only one token" in short.error
    assert refused.status == 400 and "option.speculative_config" in refused.error
    of_base, of_adapter = (
        models.reference(tiny.base, prompt, 24, path, prefix_allowed_tokens_fn=lambda *_: allowed)
        for path in (None, tiny.a)
    )
    assert [token for step in steps for token in step.token_ids] == of_base
    assert (adapted.ids, sampled.ids) == (of_adapter, of_base)
    assert len(chunked.ids) == 3 and chunked.ids == cached.ids
    assert max(len(step.token_ids) for step in steps) > 1
    assert "logit_bias" not in local.engine.info.options
