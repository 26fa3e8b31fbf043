"""Controls, logs and hooks."""

import asyncio
import json

import pytest

import slotwise
from slotwise.common import limits
from slotwise.common.errors import LoadError, RequestError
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


async def test_a_stalled_engine_fails_its_requests_and_its_health(local):
    async with local(stall_timeout=0.1) as service:
        await asyncio.sleep(0.3)  # idle is not stalled
        assert await service.service.watchdog.healthy()
        assert "option.stall_timeout" in (await service.ask(lmi("hi", **HANGS))).error
        assert not await service.service.watchdog.healthy()
        assert (await service.ask(lmi("hi"))).status == 503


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


HOOKS = """
import slotwise

@slotwise.on_request
def read(body):
    request = slotwise.current_request()
    tenant = {"gold": "a"}.get(body.pop("model", None))
    return {"inputs": body["q"] + request.additional_information.get("end", ""), "adapter": tenant,
            "stream": body.get("live"), "do_sample": False}

@slotwise.on_reply
def write(record):
    if "token" in record:
        return {"t": record["token"]["text"]} if record["token"]["text"] else None
    request = slotwise.current_request()
    return {"a": record["generated_text"], "by": request.adapter, "for": request.id}
"""


@pytest.mark.parametrize("mode", ["rolling", "async"])
async def test_hooks(local, tiny, mode):
    async with local(mode, model_py=HOOKS, adapters={"a": tiny.a}) as service:
        first = {"q": "hi", "model": "gold", "custom_data": {"end": "!"}, "request_id": "r"}
        whole, live, bad = await asyncio.gather(
            *map(service.ask, (first, {"q": "yo", "live": True}, {}))
        )
    assert whole.json == {"a": "11:hi!", "by": "a", "for": "r"}
    assert live.records == [{"t": "y"}, {"t": "o"}]
    assert bad.status == 400 and "read raised KeyError: 'q'" in bad.error
    with pytest.raises(RuntimeError, match="only inside"):
        slotwise.current_request()


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("def handle(inputs): ...", "defines handle.*on_request"),
        ("def predict_fn(data, model): ...", "defines predict_fn"),
        (
            "def f(token, first, last, details, text, id): ...\nf.is_output_formatter = True",
            r"takes \(output\)",
        ),
        ("import slotwise\n@slotwise.on_request\nasync def f(body): ...", "is async"),
        (
            "import slotwise\n@slotwise.logits_processor\ndef f(ids, logits): ...",
            "needs the torch engine",
        ),
        ("raise ValueError('oops')", "cannot be imported: ValueError: oops"),
    ],
)
async def test_a_form_that_cannot_be_honoured_stops_the_load(local, code, words):
    with pytest.raises(LoadError, match=words):
        async with local(model_py=code):
            pass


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


async def test_the_native_host_lets_go_of_a_reply_that_is_never_read(local, monkeypatch):
    from slotwise.hosts.asgi import invoke

    monkeypatch.setattr(invoke, "PATIENCE_SECONDS", 0.2)
    inbox, budget = asyncio.Queue(), invoke.Budget(10)
    inbox.put_nowait({"type": "http.request", "body": json.dumps(lmi("hi")).encode()})
    scope = {"headers": [], "query_string": b""}
    async with local() as service:
        route = invoke.Invoke(service.service, None, budget)
        stuck = asyncio.create_task(route(scope, inbox.get, lambda _: asyncio.Event().wait()))
        await until(lambda: budget.held)
        with pytest.raises(RequestError, match="too many bytes"):
            await route(scope, inbox.get, None)
        await asyncio.wait([stuck])
    assert stuck.cancelled() and budget.held == 0


async def test_a_silent_engine_that_is_still_working_is_not_declared_dead(local, capsys):
    async with local(stall_timeout=0.02) as service:
        service.engine.working = True
        _, answer = service.start(lmi("hi", custom_data={"hang_at": 0}))
        await until(lambda: "the engine is still working" in capsys.readouterr().out)
        assert await service.service.watchdog.healthy() and not answer.done()
        service.engine.working = False
        assert (await answer).status == 503
