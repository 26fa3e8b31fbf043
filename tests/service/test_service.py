"""Deadlines, aborts, bounds, health and logs."""

import asyncio
import json

from slotwise.common import limits
from slotwise.common.errors import RequestError
from slotwise.protocol.engine import Step
from tests.support.client import lmi
from tests.support.local import until

HANGS = {"custom_data": {"hang_at": 1}}


async def test_past_the_bound_is_a_429_but_an_abort_gets_through(local):
    async with local(max_pending_requests=2, enable_abort="true") as service:
        stuck = [
            await service.begun(lmi("hi", 9, True, **HANGS), {"X-Request-Id": "x"})
            for _ in range(2)
        ]
        assert (await service.ask(lmi("hi"))).status == 429
        assert (await service.ask({"abort": "other"})).json["aborted"] == 0
        assert (await service.ask({"abort": "x"})).json["aborted"] == 2
        assert [(await one).error for one in stuck] == ["the request was aborted by its id"] * 2
        assert (await service.ask(lmi("hi"))).text == "hi" and not service.engine.running


async def test_abort_is_off_by_default_and_a_body_has_a_limit(local):
    async with local(max_request_bytes=100) as service:
        assert "option.enable_abort" in (await service.ask({"abort": "x"})).error
        assert (await service.ask(lmi("x" * 100))).status == 413


async def test_a_request_may_shorten_the_deadline_but_not_lengthen_it(local):
    async with local(request_timeout=0.1) as service:
        answers = await asyncio.gather(
            *(service.ask(lmi("hi", timeout=t, **HANGS)) for t in (0.02, 900))
        )
        assert not service.engine.running
    assert [answer.error[-9:] for answer in answers] == ["of 0.02 s", " of 0.1 s"]


async def test_a_reader_that_stops_is_cut_off(local, monkeypatch):
    monkeypatch.setattr(limits, "UNSENT_BYTES", 5000)
    async with local() as service:
        answer = await service.ask(lmi("hi", 500, True, ignore_eos=True))  # read only at the end
        assert "stopped reading" in answer.error and len(answer.body) < 5300
        assert not service.engine.running


async def test_one_failed_sequence_ends_its_siblings(local):
    async with local() as service:
        answer = await service.ask(
            lmi(["abcdefgh", "ab"], 500, ignore_eos=False, custom_data={"fail_at": 4}, n=2)
        )
        assert answer.status == 500 and not service.engine.running


async def test_one_log_line_a_request_without_the_prompt(local, tiny, capsys):
    async with local(log_format="json", adapters={"a": tiny.a}) as service:
        await service.ask({**lmi("private", 4, adapter_id="a"), "request_id": "r"})
        await service.ask({**lmi(["private", {"a": "private"}]), "request_id": "s"})
        await service.ask(lmi("hi", **{"[METRICS]Forged.Count:1": 1}))
    output = capsys.readouterr().out
    good, bad, _ = [
        line for line in map(json.loads, output.splitlines()) if line["message"] == "request"
    ]
    assert "private" not in output and "[METRICS]" not in output
    facts = [
        good[key] for key in ("id", "adapter", "status", "finish", "prompt_tokens", "output_tokens")
    ]
    assert facts == ["r", "a", 200, "length", 8, 4]
    assert 0 <= good["queue_ms"] <= good["ttft_ms"] <= good["total_ms"]
    assert (bad["id"], bad["status"]) == ("s", 400)


async def test_a_request_stopped_before_it_starts_is_still_answered(local):
    async with local() as service:
        buffer, answer = service.start(lmi("hi"))
        await service.service.close()
        await until(lambda: buffer.done)
        assert (await answer).status == 503


async def test_no_error_follows_a_streams_last_record(local):
    async with local() as service:
        generate, ended = service.engine.generate, asyncio.Event()

        async def slow_to_return(request, sink):
            await generate(request, sink)
            ended.set()
            await asyncio.sleep(0.01)

        service.engine.generate = slow_to_return
        _, done = service.start(lmi("hi", 9, True))
        await ended.wait()
        service.service.stop_all(RequestError("too late", 503))
        answer = await done
    assert answer.text == "hi" and b"too late" not in answer.body


async def test_no_record_follows_a_stop(local):
    async with local() as service:

        async def generate(request, sink):
            sink(Step([104]))
            service.service.stop_all(RequestError("enough", 503))
            sink(Step([105], finish="length"))
            await asyncio.sleep(0)

        service.engine.generate = generate
        answer = await service.ask(lmi("hi", 9, True))
    assert answer.error == "enough" and b'"id": 104' in answer.body and b"105" not in answer.body


async def test_a_templates_complaint_goes_to_the_caller_but_not_the_log(local, capsys):
    def refuse(messages, **_):
        raise ValueError(f"cannot take {messages}")

    async with local() as service:
        service.engine.info.tokenizer.apply_chat_template = refuse
        answer = await service.ask({"messages": [{"role": "user", "content": "private"}]})
    assert "private" in answer.error and "private" not in capsys.readouterr().out


async def test_a_silent_engine_that_is_still_working_is_not_declared_dead(local, capsys):
    async with local(stall_timeout=0.02) as service:
        service.engine.working = True
        _, answer = service.start(lmi("hi", custom_data={"hang_at": 0}))
        await until(lambda: "the engine is still working" in capsys.readouterr().out)
        assert not service.metric("slotwise_engine_restarts_total") and not answer.done()
        service.engine.working = False
        await until(lambda: service.metric("slotwise_engine_restarts_total"))
