"""An engine that dies is replaced, and its requests go on."""

import asyncio

import pytest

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


async def kill_once_begun(service):
    def has_begun():
        outputs = [output for each in service.service.exchanges for output in each.outputs]
        return outputs and all(len(output.ids) > 3 for output in outputs)

    await until(has_begun)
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
