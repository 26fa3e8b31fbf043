"""An engine that dies is replaced, and its requests go on."""

import asyncio
import gc
import json
import shutil
import threading
import types
import weakref

import pytest

from slotwise.adapters.files import UnavailableError
from slotwise.common.errors import LoadError
from slotwise.service import supervisor
from tests.support import models
from tests.support.client import lmi
from tests.support.deployments import deploy
from tests.support.local import until

RESTARTS = "slotwise_engine_restarts_total"
TEXT = "The quick brown fox jumps over the lazy dog"


def slowly(stream=True, count=60, **fields):
    return lmi(TEXT, count, stream, custom_data={"pause": 0.002}, **fields)


@pytest.fixture(autouse=True)
def quick_restarts(monkeypatch):
    monkeypatch.setattr(supervisor, "START_PAUSES", (0, 0.01))


def lengths(service):
    return [len(output.ids) for each in service.service.exchanges for output in each.outputs]


async def kill_once_begun(service, tokens=3):
    await until(lambda: min(lengths(service), default=0) > tokens)
    service.engine.dead = True


async def test_no_token_is_lost_or_sent_twice(local, tiny):
    bodies = [
        slowly(),
        slowly(adapter_id="a"),
        slowly(False, stop=["lazy"]),
        slowly(presence_penalty=1),
        slowly(False, guided_regex=".*", do_sample=True),
        slowly(do_sample=True, seed=3),
    ]
    async with local(adapters={"a": tiny.a}) as service:
        unbroken = await asyncio.gather(*map(service.ask, bodies))
        answers = [service.start(body)[1] for body in bodies]
        await kill_once_begun(service)
        await until(lambda: service.service.supervisor.is_restarting or service.metric(RESTARTS))
        late = await service.ask(lmi("hi", adapter_id="a"))
        assert [(await each).body for each in answers] == [each.body for each in unbroken]
        assert late.text == "11:hi" and service.metric(RESTARTS) == 1
        assert service.metric("slotwise_sequences_resumed_total", reason="restart") == len(bodies)


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("state", [{}, {"presence_penalty": 1}])
async def test_scores_stops_choices_and_usage_are_those_of_an_unbroken_run(local, stream, state):
    def records(answer):
        assert answer.status == 200
        return sorted(json.dumps({**one, "id": 0, "created": 0}) for one in answer.records)

    shared = {"prompt": f"{TEXT} Grüße € end", "max_tokens": 99, "temperature": 0, **state}
    shared.update(stream=stream, custom_data={"pause": 0.002})
    if stream:
        shared["stream_options"] = {"include_usage": True}
    options = [
        {"echo": True, "logprobs": 2},
        {"stop": ["quick brown fox jumps over the lazy"]},
        {"min_tokens": 30, "stop": ["fox", "end"]},
        {"n": 3},
    ]
    bodies = [{**shared, **fields} for fields in options]
    async with local("async", stall_timeout=0.2) as service:
        unbroken = await asyncio.gather(*map(service.ask, bodies))
        answers = [service.start(body)[1] for body in bodies]
        await kill_once_begun(service, 8)
        assert [records(await each) for each in answers] == list(map(records, unbroken))
        assert service.metric(RESTARTS) == 1


@pytest.mark.parametrize("route", ["/v1/responses", "/v1/messages"])
async def test_a_whole_reply_that_starts_again_has_its_text_once(local, route):
    field = "input" if "responses" in route else "messages"
    body = {field: [{"role": "user", "content": TEXT}], "frequency_penalty": 1, "max_tokens": 99}
    async with local("async") as service:
        _, answer = service.start({**body, "custom_data": {"pause": 0.002}}, route=route)
        await kill_once_begun(service)
        assert f'"{TEXT}"'.encode() in (await answer).body


async def test_a_sampled_stream_with_state_ends_with_a_503_that_says_so(local):
    async with local() as service:
        _, answer = service.start(slowly(do_sample=True, frequency_penalty=1))
        await kill_once_begun(service)
        last = (await answer).records[-1]
    assert last["code"] == 503 and "frequency penalty cannot be resumed" in last["error"]


@pytest.mark.parametrize("fault", [{"die_at": 0}, {"die_at": 30}, {"hang_at": 30}])
@pytest.mark.parametrize("position", [0, 7, 15])
async def test_the_request_that_kills_the_engine_fails_alone(local, capsys, fault, position):
    killer = lmi("a secret prompt", 200, ignore_eos=True, custom_data=fault)
    bodies = [slowly(count=200, ignore_eos=True)] * 15
    bodies.insert(position, killer)
    async with local(stall_timeout=0.1) as service:
        answers = list(await asyncio.gather(*map(service.ask, bodies)))
        restarts = service.metric(RESTARTS)
        assert answers.pop(position).status == (await service.ask(killer)).status == 500
        assert {answer.text for answer in answers} == {(TEXT * 5)[:200]}
        assert restarts == service.metric(RESTARTS) <= 5
    log = capsys.readouterr().out
    assert "kills the engine sequences=1 prompt_tokens=16" in log and "secret" not in log


async def test_two_killers_at_once_both_fail_alone(local):
    killers = [lmi("x", 99, ignore_eos=True, custom_data={"die_at": at}) for at in (0, 30)]
    async with local(stall_timeout=0.1) as service:
        answers = await asyncio.gather(*map(service.ask, [*killers, *[slowly(False)] * 14]))
    assert [answer.status for answer in answers[:2]] == [500, 500]
    assert {answer.text for answer in answers[2:]} == {TEXT}


async def test_a_long_stream_is_cleared_as_soon_as_a_short_one(local):
    async with local(stall_timeout=0.1) as service:
        service.start(slowly(count=460, ignore_eos=True))
        await until(lambda: max(lengths(service), default=0) > 200)
        assert (await service.ask(lmi("x", custom_data={"die_at": 0}))).status == 500
        assert max(lengths(service)) < 300


async def test_a_request_that_gets_further_each_time_is_not_blamed(local):
    async with local(stall_timeout=0.1) as service:
        _, answer = service.start(slowly(False, 300, ignore_eos=True))
        for deaths, tokens in enumerate((120, 140, 240), 1):
            await kill_once_begun(service, tokens)
            await until(lambda deaths=deaths: service.metric(RESTARTS) == deaths)
        assert (await answer).text == (TEXT * 7)[:300]


async def test_an_adapter_that_the_new_engine_cannot_load_fails_alone_and_once(local, tiny):
    async with local(adapters={"a": tiny.a, "b": tiny.b}, stall_timeout=0.1) as service:
        lost, kept = (service.start(slowly(False, adapter_id=name))[1] for name in "ab")
        shutil.rmtree(service.adapters.entries["a"].adapter.path)
        await kill_once_begun(service)
        assert (await lost).status == 503 and (await kept).text == f"22:{TEXT}"
        assert (await service.ask(lmi("hi", adapter_id="a"))).text == "11:hi"


async def test_deadlines_and_adapter_changes_go_on_during_a_restart(local, tiny):
    async with local(adapters={"a": tiny.a}, stall_timeout=0.1) as service:
        may_start = asyncio.Event()
        service.engine.close = may_start.wait
        _, running = service.start(slowly(adapter_id="a"))
        await kill_once_begun(service)
        await until(lambda: service.service.supervisor.is_restarting)
        update = asyncio.create_task(service.adapters.update("a", str(tiny.b)))
        assert (await service.ask(lmi("x", timeout=0.05))).status == 408
        may_start.set()
        await update
        assert (await running).text == f"11:{TEXT}"
        assert (await service.ask(lmi("hi", adapter_id="a"))).text == "22:hi"


async def test_an_adapter_whose_loading_never_ends_fails_alone(local, tiny):
    async with local(enable_lora="true", stall_timeout=0.05) as service:
        await service.adapters.register("a", str(tiny.a), preload=False)
        service.engine.load_adapter = lambda _: asyncio.Event().wait()
        answer = await service.ask(lmi("x", adapter_id="a"))
        assert answer.status == 424 and "stops the engine" in answer.error
        assert (await service.ask(lmi("hi"))).text == "hi"


async def test_an_engine_that_cannot_start_again_fails_everything_with_503(local):
    def refuse():
        raise LoadError("no memory")

    async with local(stall_timeout=0.1) as service:
        _, answer = service.start(slowly(False))
        service.engine.revived = refuse
        await kill_once_begun(service)
        answers = [await answer, await service.ask(lmi("hi"))]
    assert all(each.status == 503 and "no memory" in each.error for each in answers)
    assert all(each.headers["Retry-After"] for each in answers)


async def test_the_torch_engine_is_replaced_with_its_adapters(tiny, tmp_path):
    def crash():
        raise MemoryError("the test says so")

    asked = [({}, None), ({"adapter_id": "a"}, tiny.a)]
    async with deploy(tmp_path, "torch", tiny.base, {"a": tiny.a}) as service:
        bodies = [lmi("Hello", 200, True, min_tokens=200, **fields) for fields, _ in asked]
        answers = [await service.begun(body) for body in bodies]
        service.engine._commands.put(crash)
        answers = await asyncio.gather(*answers)
        assert service.metric("slotwise_sequences_resumed_total", reason="restart")
    for answer, (_, adapter) in zip(answers, asked, strict=True):
        assert answer.ids == models.reference(tiny.base, "Hello", 200, adapter, min_new_tokens=200)


async def test_a_dead_torch_engine_frees_its_model_with_requests_in_its_queue(tiny, tmp_path):
    may_crash = threading.Event()

    def crash():
        may_crash.wait()
        raise MemoryError("the test says so")

    async with deploy(tmp_path, "torch", tiny.base, {}) as service:
        old, batch = service.engine, weakref.ref(service.engine.batch)
        old._commands.put(crash)
        _, answer = service.start(lmi("Hi"))
        await until(lambda: service.service.supervisor.running)
        may_crash.set()
        assert (await answer).status == 200
    gc.collect()
    assert batch() is None  # though `old` lives, as it does while the next engine loads


@pytest.mark.vllm
async def test_vetting_stops_waiting_for_a_core_that_has_died():
    from slotwise.engines.vllm.lora import LoadedLayers

    llm = types.SimpleNamespace(errored=False)

    async def die_without_an_answer(*_, **__):
        llm.errored = True
        await asyncio.Event().wait()

    llm.collective_rpc = die_without_an_answer
    with pytest.raises(UnavailableError):
        await asyncio.to_thread(LoadedLayers(None, llm).sizes, ["q_proj"])
