"""What is particular to TensorRT-LLM, against the double."""

import asyncio
import contextlib

import pytest

from slotwise.core.errors import EngineDeadError, LoadError, RequestError
from slotwise.core.types import Adapter
from slotwise.settings import load
from tests.engines.conftest import endless, request, start_engine, tokens_of
from tests.support import models
from tests.support.client import lmi
from tests.support.local import serving
from tests.support.servers import write_model_dir

pytestmark = [pytest.mark.trtllm, pytest.mark.usefixtures("tensorrt_llm")]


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


async def test_what_it_would_ignore_is_refused_with_the_setting(served, tiny):
    refusals = [
        ({"seed": 1, "do_sample": True}, "option.sampler_type=TRTLLMSampler"),
        ({"repetition_penalty": 1.2}, "option.sampler_type=TRTLLMSampler"),
        ({"bad_sequences": ["x"]}, "option.sampler_type=TRTLLMSampler"),
        ({"priority": 1}, "no request priorities"),
        ({"guided_regex": "a"}, "option.guided_decoding_backend"),
        ({"end_id": 3}, "not the caller's to set"),
    ]
    async with served() as local:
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
            await tokens_of(local.engine, request("Hi", adapter=Adapter("a", "a", 1, tiny.a)))


async def test_a_dead_executor_fails_the_requests_that_it_would_never_wake(served):
    async with served() as local:
        tasks = await asyncio.gather(endless(local.engine), endless(local.engine))
        local.engine.llm._executor.crash = True
        for task in tasks:
            with pytest.raises(EngineDeadError):
                await task
        assert not await local.service.watchdog.healthy()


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
