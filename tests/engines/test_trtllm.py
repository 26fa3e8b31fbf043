"""What is particular to TensorRT-LLM, against the double."""

import asyncio
import contextlib
import json
import logging

import pytest

from slotwise.common.errors import LoadError, RequestError
from slotwise.protocol.engine import Adapter
from slotwise.protocol.jobs import Constraint
from slotwise.settings import load
from tests.engines.conftest import sequence, start_engine, steps_of, tokens_of
from tests.support import models
from tests.support.client import lmi
from tests.support.local import serving, until
from tests.support.servers import write_model_dir

pytestmark = [pytest.mark.trtllm, pytest.mark.usefixtures("tensorrt_llm")]


VERSIONS = ["1.0.0", "1.1.0", "1.2.1", "1.3.0"]
CPP = {"sampler_type": "TRTLLMSampler"}
LONG = "A prompt that is long enough to fill two blocks of the prefix cache, and a bit more."
SHORT_CHAT = {"messages": [{"role": "user", "content": "Hi"}], "temperature": 0}


@pytest.fixture(autouse=True)
def version(tensorrt_llm, monkeypatch):
    """Choose the release that the double imitates. It is 1.2.1 until a test says otherwise."""

    def choose(number):
        monkeypatch.setattr(tensorrt_llm, "__version__", number)

    choose("1.2.1")
    return choose


@pytest.fixture
def small_parts(monkeypatch):
    monkeypatch.setattr("slotwise.engines.trtllm.reservations.FIRST_RESERVATION", 8)


@pytest.fixture
def served(tiny, tmp_path):
    @contextlib.asynccontextmanager
    async def open_(**options):
        engine = await start_engine(tmp_path, tiny.base, llm_engine="trtllm", **options)
        async with serving(tmp_path, engine) as local:
            yield local

    return open_


async def test_lmis_keys_become_constructor_arguments(served):
    options = {
        "max_rolling_batch_size": 7,
        "kv_cache_free_gpu_mem_fraction": 0.5,
        "enable_kv_cache_reuse": "FALSE",
        "max_attention_window": "[128]",
        "max_output_len": 300,
        "enable_overlap_scheduler": "false",
        "env_overrides": '{"A": "1"}',
        "enable_lora": "true",
        "max_lora_rank": 32,
    }
    async with served(**options) as local:
        args = local.engine.llm.args
    assert (args.max_batch_size, args.max_seq_len, args.env_overrides) == (7, 300, {"A": "1"})
    cache = args.kv_cache_config
    assert (cache.free_gpu_memory_fraction, cache.enable_block_reuse) == (0.5, False)
    assert cache.max_attention_window == [128] and args.disable_overlap_scheduler is True
    assert args.lora_config.max_lora_rank == 32 and local.engine.info.context_length == 300


@pytest.mark.parametrize("name", ["presence_penalty", "frequency_penalty"])
async def test_penalties_count_the_output_of_every_part_and_not_the_prompt(
    served, tiny, small_parts, name
):
    # A prompt with the model's own favourite tokens, which a penalty on the prompt would ban.
    prompt = models.ids_of("Hello") + models.reference(tiny.base, "Hello", 20)

    def penalise(ids, scores):
        counts = ids[0, len(prompt) :].bincount(minlength=scores.shape[1])
        return scores - 2.0 * (counts if name == "frequency_penalty" else counts > 0)

    expected = models.reference(tiny.base, prompt, 30, logits_processor=[penalise])
    async with served(**CPP, max_seq_len=len(prompt) + 30) as local:
        assert (await local.ask(lmi(prompt, 30, **{name: 2.0}))).ids == expected


async def test_penalties_are_refused_where_they_would_count_the_prompt(
    served, tensorrt_llm, monkeypatch
):
    monkeypatch.delitem(tensorrt_llm.SamplingParams.__annotations__, "prompt_ignore_length")
    async with served(**CPP) as local:
        for name in ("presence_penalty", "frequency_penalty"):
            answer = await local.ask(lmi("Hi", **{name: 0.5}))
            assert answer.status == 400 and name in answer.body.decode()


async def test_what_it_would_ignore_is_refused_with_the_setting(served, tiny):
    refusals = [
        ({"seed": 1, "do_sample": True}, "option.sampler_type=TRTLLMSampler"),
        ({"repetition_penalty": 1.2}, "option.sampler_type=TRTLLMSampler"),
        ({"bad_sequences": ["x"]}, "option.sampler_type=TRTLLMSampler"),
        ({"priority": 1}, "no request priorities"),
        ({"guided_regex": "a"}, "option.guided_decoding_backend"),
        ({"end_id": 3}, "not the caller's to set"),
    ]
    async with served(fair_scheduling="false") as local:  # or the scheduler applies priorities
        for parameters, words in refusals:
            answer = await local.ask(lmi("Hi", **parameters))
            assert (
                answer.status == 400
                and next(iter(parameters)) in answer.error
                and words in answer.error
            )
        assert "prompt_embeds is refused" in (await local.ask({"prompt_embeds": "AAAA"})).error
        harmless = await local.ask(lmi("Hi", seed=1, repetition_penalty=1.0, top_k=-1))
        assert harmless.ids == models.reference(tiny.base, "Hi", 8)


async def test_the_tensorrt_back_end_sends_no_end_token_and_no_scores(served, tiny):
    async with served(backend="tensorrt", enable_lora="true") as local:
        assert local.engine.llm.args.build_config.lora_config and local.engine.llm.args.enable_lora
        answer = await local.ask(lmi("Hi", 8, True, repetition_penalty=1.5))
        assert answer.ids == models.reference(tiny.base, "Hi", 8, repetition_penalty=1.5)
        assert answer.tokens[0]["log_prob"] is None
        ended = await local.ask(lmi("Hi", 8, True, logit_bias={"257": 100}))
        assert (ended.text, ended.final["details"]["finish_reason"]) == ("", "eos_token")


async def test_an_adapter_is_never_sent_without_lora_config(served, tiny):
    async with served() as local:
        with pytest.raises(RequestError, match="no lora_config"):
            await tokens_of(local.engine, sequence("Hi", adapter=Adapter("a", "a", 1, tiny.a)))


@pytest.mark.parametrize("options", [{}, {"max_num_tokens": 4}, {"backend": "tensorrt"}])
async def test_replies_outlive_a_dead_executor_even_past_one_prefill(served, tiny, options):
    async with served(**options) as local:
        bodies = [lmi("Hi", 60, streams) for streams in (True, False)]
        answers = [local.start(body)[1] for body in bodies]
        await until(lambda: local.service.supervisor.progress.steps > 10)
        local.engine.llm._executor.crash = True
        for answer in answers:
            assert (await answer).ids == models.reference(tiny.base, "Hi", 60)
        assert local.metric("slotwise_engine_restarts_total") == 1


@pytest.mark.usefixtures("small_parts")
async def test_a_seeded_stream_in_parts_is_replayed_exactly(served):
    body = lmi("Hi", 61, True, do_sample=True, temperature=5.0, seed=1, ignore_eos=True)
    async with served(**CPP, max_seq_len=64) as local:
        unbroken, progress = await local.ask(body), local.service.supervisor.progress
        _, answer = local.start(body)
        await until(lambda: progress.steps > 61 + 20)
        local.engine.llm._executor.crash = True
        assert (await answer).ids == unbroken.ids
        assert local.metric("slotwise_engine_restarts_total") == 1


async def test_an_argument_of_the_other_back_end_stops_the_load(tiny, tmp_path):
    with pytest.raises(LoadError, match="sampler_type"):
        await start_engine(
            tmp_path, tiny.base, llm_engine="trtllm", backend="tensorrt", sampler_type="auto"
        )


def test_several_mpi_ranks_are_refused_with_the_edit(tmp_path, monkeypatch):
    monkeypatch.setenv("OMPI_COMM_WORLD_SIZE", "4")
    with pytest.raises(
        LoadError, match=r"4 handlers.*option.rolling_batch=slotwise.*option.backend=pytorch"
    ):
        load.from_djl(
            {"model_dir": str(write_model_dir(tmp_path)), "rolling_batch": "trtllm"}, False
        )


@pytest.mark.parametrize("number", ["0.21.0", "1.4.0rc1", "2.0.0"])
async def test_a_version_outside_the_range_is_refused(served, version, number):
    version(number)
    with pytest.raises(LoadError, match=rf"{number} is not supported.*1\.0 to 1\.3"):
        async with served():
            pass


@pytest.mark.parametrize(
    ("number", "sampler"),
    [
        ("1.0.0", "TRTLLMSampler"),
        ("1.1.0", "TorchSampler"),
        ("1.3.0rc5", "TorchSampler"),
        ("1.3.0", "TorchSampler"),
    ],
)
async def test_each_version_serves_and_logs_its_paths(
    version, tiny, tmp_path, monkeypatch, number, sampler
):
    version(number)
    lines = []
    monkeypatch.setattr(
        logging.getLogger("slotwise"), "info", lambda *_, extra: lines.append(extra["facts"])
    )
    options = {"llm_engine": "trtllm", "use_cuda_graph": "false", "moe_backend": "CUTLASS"}
    engine = await start_engine(tmp_path, tiny.base, **options)
    tokens = await tokens_of(engine, sequence("Hi"))
    await engine.close()
    assert tokens == models.reference(tiny.base, "Hi", 8)
    assert [facts["sampler"] for facts in lines] == [sampler]
    assert ("seed" in engine.info.options) == (number in ("1.0.0", "1.3.0"))


@pytest.mark.parametrize("options", [{}, CPP])
async def test_1_3_applies_penalties_with_its_one_sampler(served, version, tiny, options):
    version("1.3.0")
    async with served(**options) as local:
        answer = await local.ask(lmi("Hello", 40, repetition_penalty=2.0))
    assert answer.ids == models.reference(tiny.base, "Hello", 40, repetition_penalty=2.0)


async def test_1_3_has_no_tensorrt_back_end(served, version):
    version("1.3.0")
    with pytest.raises(LoadError, match=r"option\.backend=pytorch"):
        async with served(backend="tensorrt"):
            pass


@pytest.mark.parametrize(
    ("number", "options"),
    [("1.0.0", {}), ("1.2.1", CPP), ("1.2.1", {"backend": "tensorrt"}), ("1.3.0", {})],
)
async def test_unseeded_samples_differ(served, version, number, options):
    version(number)
    sampled = sequence("Hi", 16, temperature=5.0, options={"ignore_eos": True})
    async with served(**options) as local:
        answers = [tuple(await tokens_of(local.engine, sampled)) for _ in range(3)]
    assert len(set(answers)) == 3


@pytest.mark.parametrize("number", ["1.2.1", "1.3.0"])
async def test_every_prompt_token_is_scored_even_after_a_cache_hit(served, version, tiny, number):
    version(number)
    prompt = models.ids_of(LONG * 2)
    expected = models.logprobs(tiny.base, prompt)
    async with served() as local:
        await tokens_of(local.engine, sequence(prompt, 1))
        for _ in range(2):
            step = (await steps_of(local.engine, sequence(prompt, 1, prompt_logprobs=2)))[0]
            first, *rest = step.prompt_logprobs
            assert first is None and step.cached_tokens
            for row, ranked, token in zip(expected[:-1], rest, prompt[1:], strict=True):
                assert set(ranked) == {token, *row.topk(2).indices.tolist()}
                assert ranked[token][0] == pytest.approx(float(row[token]), abs=2e-3)
                assert ranked[token][1] == int((row > row[token]).sum()) + 1


async def test_without_a_salt_a_cache_hit_refuses_prompt_scores(served, version):
    version("1.0.0")
    built = {"backend": "tensorrt", "build_config": '{"gather_context_logits": true}'}
    body = lmi(LONG, 1, decoder_input_details=True)
    async with served(**built) as local:
        assert (await local.ask(body)).status == 200
        again = await local.ask(body)
        assert again.status == 400 and "option.enable_block_reuse=false" in again.error
    async with served(**built, enable_block_reuse="false") as local:
        assert [(await local.ask(body)).status for _ in range(2)] == [200, 200]


async def test_prompt_scores_that_need_too_much_memory_are_refused(served, monkeypatch):
    monkeypatch.setattr("slotwise.engines.trtllm.prompt_scores.MAX_LOGITS_BYTES", 264 * 4 * 10)
    async with served() as local:
        answer = await local.ask(lmi(LONG, 1, decoder_input_details=True))
    assert answer.status == 400 and "the limit is 10 tokens" in answer.error


@pytest.mark.usefixtures("small_parts")
async def test_chats_without_max_tokens_share_the_cache(served):
    async with served() as local:
        executor = local.engine.llm._executor
        executor.capacity = 600  # room for one whole context
        chat = {**SHORT_CHAT, "stream": True, "ignore_eos": True}
        answers = [await local.begun(chat) for _ in range(3)]
        assert not any(answer.done() for answer in answers)
        assert executor.most_at_once > 1
        local.service.stop_all(RequestError("the client closed the connection", 499))
        await asyncio.gather(*answers)


@pytest.mark.usefixtures("small_parts")
@pytest.mark.parametrize("options", [{}, {"max_num_tokens": 20}])
async def test_a_reply_in_parts_is_the_same_reply(served, tiny, options):
    prompt = models.ids_of("Hi")
    count = 48 - len(prompt)
    async with served(max_seq_len=48, **options) as local:
        parts = await local.ask(lmi(prompt, count, ignore_eos=True))
        whole = await local.ask(lmi(prompt, count - 1, ignore_eos=True))
    assert len(parts.ids) == count and parts.ids[:-1] == whole.ids
    assert parts.final["details"]["finish_reason"] == "length"
    scores = [token["log_prob"] for token in parts.tokens[:-1]]
    assert scores == pytest.approx([token["log_prob"] for token in whole.tokens], abs=2e-3)


@pytest.mark.usefixtures("small_parts")
@pytest.mark.parametrize("number", VERSIONS)
async def test_a_cache_smaller_than_the_context_ends_a_reply_and_not_the_engine(
    served, version, number
):
    version(number)
    prompt = models.ids_of("Hi")
    async with served(max_num_tokens=16) as local:
        local.engine.llm._executor.capacity = 40
        answer = await local.ask(lmi(prompt, 512 - len(prompt), ignore_eos=True))
        assert not local.metric("slotwise_engine_restarts_total")
    assert len(answer.ids) == 40 - len(prompt)
    assert answer.final["details"]["finish_reason"] == "length"


async def test_the_context_is_no_longer_than_a_sized_cache(served):
    async with served(max_tokens_in_paged_kv_cache=128) as local:
        assert local.engine.info.context_length == 128


async def test_a_prompt_longer_than_one_prefill_names_the_settings(served):
    async with served(max_num_tokens=16) as local:
        answer = await local.ask(lmi(LONG, 1))
        assert answer.status == 400 and "option.enable_chunked_prefill=true" in answer.error
    async with served(max_num_tokens=16, enable_chunked_prefill="true") as local:
        assert (await local.ask(lmi(LONG, 1))).status == 200


@pytest.mark.parametrize("end", [models.EOS, models.SECOND_EOS])
@pytest.mark.parametrize("options", [{}, CPP])
async def test_min_tokens_counts_the_output_and_holds_back_every_end(served, options, end):
    eager = lmi(LONG, logit_bias={str(end): 100}, min_tokens=3)
    async with served(**options) as local:
        tokens = (await local.ask(eager)).ids
    assert len(tokens) == 4 and tokens.index(end) == 3


async def test_min_tokens_that_cannot_be_kept_is_refused(served):
    constrained = sequence(
        "Hi", constraint=Constraint("regex", "a+", "regex"), options={"min_tokens": 3}
    )
    async with served(guided_decoding_backend="xgrammar") as local:
        with pytest.raises(RequestError, match=r"min_tokens.*option\.sampler_type=TRTLLMSampler"):
            await tokens_of(local.engine, constrained)
    async with served(backend="tensorrt") as local:
        answer = await local.ask(lmi("Hi", min_tokens=3, logit_bias={str(models.SECOND_EOS): 100}))
    assert answer.status == 400 and "min_tokens was not reached" in answer.error


async def test_trtllm_sampler_is_not_asked_for_top_tokens(served, tiny):
    async with served(**CPP) as local:
        for parameters in ({"top_n_tokens": 3}, {"top_n_tokens": 1, "do_sample": True}):
            answer = await local.ask(lmi("Hi", **parameters))
            assert answer.status == 400 and "remove option.sampler_type" in answer.error
        steps = await steps_of(local.engine, sequence("Hi", 1, logprobs=1))
    best = models.logprobs(tiny.base, models.ids_of("Hi"))[-1].max(-1)
    assert steps[0].top == [[(int(best.indices), pytest.approx(float(best.values), abs=2e-3))]]


@pytest.mark.parametrize(
    ("number", "draft", "refused"),
    [
        ("1.2.1", {"decoding_type": "MTP"}, {"repetition_penalty", "temperature"}),
        (
            "1.2.1",
            {"decoding_type": "MTP", "allow_advanced_sampling": True},
            {"repetition_penalty"},
        ),
        ("1.2.1", {"decoding_type": "Eagle", "eagle3_one_model": False}, {"repetition_penalty"}),
        ("1.2.1", {"decoding_type": "NGram"}, set()),
        ("1.3.0", {"decoding_type": "MTP"}, set()),
    ],
)
async def test_what_a_speculative_sampler_ignores_is_refused(
    served, version, number, draft, refused
):
    version(number)
    async with served(**CPP, speculative_config=json.dumps(draft)) as local:
        assert (await local.ask(lmi("Hi"))).status == 200
        for name in ("repetition_penalty", "temperature"):
            answer = await local.ask(lmi("Hi", do_sample=name == "temperature", **{name: 1.5}))
            assert answer.status == (400 if name in refused else 200)
            if name in refused:
                assert name in answer.error and "option.speculative_config" in answer.error


async def test_logit_bias_on_1_0_needs_a_build_that_survives_it(
    served, version, tensorrt_llm, tmp_path, monkeypatch
):
    version("1.0.0")
    async with served() as local:
        answer = await local.ask(lmi("Hi", logit_bias={"65": 5}))
        assert answer.status == 400 and "logit_bias is refused" in answer.error
        await local.engine.check_health()
    source = tmp_path / "package" / "_torch" / "pyexecutor" / "llm_request.py"
    source.parent.mkdir(parents=True)
    source.write_text("_py_embedding_bias_1d = None")
    monkeypatch.setattr(tensorrt_llm, "__file__", str(tmp_path / "package" / "__init__.py"))
    async with served() as local:
        assert "logit_bias" in local.engine.info.options


async def test_values_that_the_cpp_sampler_asserts_on_never_reach_it(served):
    async with served(**CPP) as local:
        assert (await local.ask(lmi("Hi", no_repeat_ngram_size=0))).status == 200
        answer = await local.ask(lmi("Hi", top_p_decay=2))
        assert answer.status == 400 and "top_p_decay" in answer.error
        await local.engine.check_health()
