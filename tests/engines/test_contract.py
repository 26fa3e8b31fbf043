"""What every engine must do, with transformers and peft as the reference."""

import asyncio
import itertools
import json

import pytest

from slotwise.adapters.files import BadAdapterError
from slotwise.adapters.vetting import vet
from slotwise.common.errors import RequestError
from slotwise.protocol.engine import Adapter
from slotwise.protocol.jobs import Constraint
from slotwise.settings import load
from tests.engines.conftest import endless, sequence, start_engine, steps_of, tokens_of
from tests.support import models, trtllm
from tests.support.local import serving
from tests.support.servers import VLLM_ON_CPU, write_model_dir

OPTIONS = {
    "torch": {"llm_engine": "torch"},
    "vllm": {**VLLM_ON_CPU, "max_loras": 2},
    "trtllm": {**trtllm.OPTIONS, "sampler_type": "TRTLLMSampler"},
}
_ids = itertools.count(1000)


@pytest.fixture(
    scope="module",
    params=[
        "torch",
        pytest.param("vllm", marks=[pytest.mark.vllm, pytest.mark.gpu_runner]),
        pytest.param("trtllm", marks=pytest.mark.trtllm),
    ],
)
async def engine(request, tiny, tmp_path_factory):
    if request.param == "trtllm":
        request.getfixturevalue("tensorrt_llm")
    options = {**OPTIONS[request.param], "enable_lora": "true"}
    made = await start_engine(tmp_path_factory.mktemp("e"), tiny.base, **options)
    yield made
    await made.close()


def held_by(engine):
    """Count the requests that the engine itself still knows."""
    if engine.info.name == "torch":
        return len(engine.batch)
    if engine.info.name == "vllm":
        return engine.llm.output_processor.get_num_unfinished_requests()
    return len(engine.llm._executor._results if trtllm.REAL else engine.llm._executor.active)


def adapter(path):
    number = next(_ids)
    return Adapter("name", f"adapter-{number}", number, path)


async def test_it_describes_its_model(engine):
    info = engine.info
    assert (info.context_length, info.vocab_size, info.hidden_size) == (512, 264, models.HIDDEN)
    assert info.eos_ids == {models.EOS, models.SECOND_EOS}
    await engine.check_health()


async def test_base_and_adapters_mix_in_one_batch(engine, tiny):
    a, b = adapter(tiny.a), adapter(tiny.b)
    await engine.load_adapter(a)
    await engine.load_adapter(b)  # on vLLM, that is every one of max_loras
    cases = [(f"Prompt {i}" + " long" * i, 6 + i, (None, a, b)[i % 3]) for i in range(9)]
    answers = await asyncio.gather(
        *(tokens_of(engine, sequence(p, n, adapter=w)) for p, n, w in cases)
    )
    assert answers == [models.reference(tiny.base, p, n, w and w.path) for p, n, w in cases]
    await engine.unload_adapter(a)
    await engine.unload_adapter(b)


async def test_an_adapter_that_it_cannot_compute_is_refused(engine, tiny, tmp_path):
    dora = models.altered(tiny.a, tmp_path / "d", use_dora=True)
    folder = write_model_dir(tmp_path / "m", model_id=tiny.base, **OPTIONS[engine.info.name])
    with pytest.raises(BadAdapterError, match="use_dora"):
        vet(dora, load.for_native_host(folder, {}), engine.layers)
    assert await tokens_of(engine, sequence("Hi")) == models.reference(tiny.base, "Hi", 8)


async def test_scores(engine, tiny):
    prompt = models.ids_of("Score me")
    steps = [
        s
        for s in await steps_of(engine, sequence(prompt, 5, logprobs=3, prompt_logprobs=0))
        if s.token_ids
    ]
    tokens = [token for step in steps for token in step.token_ids]
    expected = models.logprobs(tiny.base, prompt + tokens)
    after = expected[len(prompt) - 1 :]
    scores = [score for step in steps for score in step.logprobs]
    assert scores == pytest.approx([float(after[i, t]) for i, t in enumerate(tokens)], abs=2e-3)
    tops = [[token for token, _ in top] for step in steps for top in step.top]
    assert tops == after[:5].topk(3).indices.tolist()
    first, *rest = steps[0].prompt_logprobs
    assert first is None
    read = [ranked[token][0] for ranked, token in zip(rest, prompt[1:], strict=True)]
    assert read == pytest.approx(
        [float(expected[i, t]) for i, t in enumerate(prompt[1:])], abs=2e-3
    )


@pytest.mark.parametrize("end", [models.EOS, models.SECOND_EOS])
async def test_either_end_token_stops_it(engine, end):
    eager = {"logit_bias": {end: 100.0}}
    steps = await steps_of(engine, sequence("Hi", options=eager))
    assert [t for step in steps for t in step.token_ids] == [end] and steps[-1].finish == "stop"
    late = await tokens_of(engine, sequence("Hi", options={**eager, "min_tokens": 3}))
    assert len(late) == 4 and late[-1] == end
    steps = await steps_of(engine, sequence("Hi", 4, options={**eager, "ignore_eos": True}))
    assert [t for step in steps for t in step.token_ids] == [end] * 4 and steps[
        -1
    ].finish == "length"


@pytest.mark.parametrize("ignore_eos", [False, True])
async def test_stop_tokens(engine, tiny, ignore_eos):
    expected = models.reference(tiny.base, "Hi", 8)
    options = {"stop_token_ids": [expected[3]], "ignore_eos": ignore_eos}
    tokens = await tokens_of(engine, sequence("Hi", options=options))
    assert tokens == expected[: expected.index(expected[3]) + 1]
    assert options["stop_token_ids"] == [expected[3]]


async def test_seeds_and_penalties(engine, tiny):
    def sampled(seed):
        return tokens_of(
            engine, sequence("Hi", 12, temperature=1.0, seed=seed, options={"ignore_eos": True})
        )

    alone = await sampled(5)
    same, other, _ = await asyncio.gather(
        sampled(5), sampled(6), tokens_of(engine, sequence("Other"))
    )
    assert alone == same != other
    narrow = sequence("Hi", temperature=1.0, options={"top_k": 1})
    assert await tokens_of(engine, narrow) == models.reference(tiny.base, "Hi", 8)
    penalised = await tokens_of(engine, sequence("Hello", 40, options={"repetition_penalty": 2.0}))
    assert penalised == models.reference(tiny.base, "Hello", 40, repetition_penalty=2.0)
    assert penalised != models.reference(tiny.base, "Hello", 40)


async def test_guides_and_a_bad_one_fails_alone(engine, tiny):
    async def said(kind, value):
        tokens = await tokens_of(
            engine, sequence("Hi", 60, constraint=Constraint(kind, value, "the_field"))
        )
        return bytes(token for token in tokens if token < 256).decode()

    assert await said("choice", ["a.b", "c+d"]) in ("a.b", "c+d")
    assert json.loads(await said("json", {"enum": [12, "x"]})) in (12, "x")
    bad, good = await asyncio.gather(
        said("regex", "("), tokens_of(engine, sequence("Hi")), return_exceptions=True
    )
    assert isinstance(bad, RequestError) and bad.status == 400
    assert good == models.reference(tiny.base, "Hi", 8)


async def test_cancelling_aborts_it(engine):
    task = await endless(engine)
    assert held_by(engine) == 1
    task.cancel()
    await asyncio.wait([task])
    # A neighbour that starts later and is shorter would otherwise finish while it still runs.
    await tokens_of(engine, sequence("Hi", 5))
    assert held_by(engine) == 0


@pytest.mark.parametrize("enough", [1, 4])
async def test_a_sink_that_has_had_enough_gets_no_more(engine, tiny, enough):
    tokens, calls_after = [], []

    def sink(step):
        (calls_after if len(tokens) >= enough else tokens).extend(step.token_ids)
        return len(tokens) >= enough

    await engine.generate(sequence("Hi", 500, options={"ignore_eos": True}), sink)
    assert await tokens_of(engine, sequence("Hi")) == models.reference(tiny.base, "Hi", 8)
    assert tokens[:enough] == models.reference(tiny.base, "Hi", enough)
    assert not calls_after and held_by(engine) == 0


async def test_no_trace_after_an_abort_a_deadline_or_a_disconnect(
    engine, tiny, tmp_path, monkeypatch
):
    monkeypatch.setattr(engine, "close", lambda: asyncio.sleep(0))
    folder = write_model_dir(
        tmp_path, "async", model_id=tiny.base, llm_engine="torch", enable_abort="true"
    )
    body = {"inputs": "Hi", "stream": True, "max_tokens": 500, "ignore_eos": True, "n": 3}
    async with serving(folder, engine) as local:
        answer = await local.begun({**body, "request_id": "x"})
        assert (await local.ask({"abort": "x"})).json == {"aborted": 1, "sequences": 3}
        assert (await answer).records[-1]["code"] == 499
        assert (await local.ask({**body, "stream": False, "timeout": 0.02})).status == 408
        answer = await local.begun(body)
        local.service.stop_all(RequestError("the client closed the connection", 499))
        await answer
        await tokens_of(engine, sequence("Hi", 5))
        assert held_by(engine) == local.service.supervisor.running == 0
