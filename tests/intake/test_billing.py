"""`on_finish` is told of every request once, and a tenant's tokens a minute are bounded."""

import asyncio
import dataclasses
import json
import threading
import types

import pytest

from slotwise.scheduling import rates
from tests.support import customers
from tests.support.asgi import Call, call
from tests.support.client import lmi
from tests.support.customers import key
from tests.support.local import until


def named(request_id, customer="cyan"):
    return key(customer, **{"X-Request-Id": request_id})


def rows(hooks):
    """Leave out the version and the alias, which are tested with the adapters."""
    return [dataclasses.astuple(usage)[:7] for usage in hooks.ledger]


async def test_every_ending_is_billed_once(local, tiny, hooks):
    """The prompt "hello" is six tokens, with its start token."""
    options = {"adapters": {"a": tiny.a}, "enable_abort": "true"}
    hangs = lmi("hello", 9, True, custom_data={"hang_at": 2})
    async with local(model_py=customers.WITH_REWRITE, **options) as service:
        await call(service, lmi("hello", 4, adapter_id="a"), named("whole"))
        await call(service, {"prompt": "hello", "n": 3, "max_tokens": 2}, named("three"))
        await call(service, lmi("hello", 9, True, custom_data={"fail_at": 3}), named("failed"))
        await call(service, lmi("hello"), named("stranger", "wrong"))
        await call(service, b"{", named("broken"))
        await call(service, lmi("hello", adapter_id="absent"), named("absent"))
        await call(service, {**lmi("hello"), "wait": True, "timeout": 0.01}, named("late"))
        streams = [Call(service, hangs, named(name)) for name in ("left", "aborted", "shutdown")]
        await until(
            lambda: (
                sum(len(out.ids) for one in service.service.exchanges for out in one.outputs) == 6
            )
        )
        streams[0].leave()
        await streams[0].task
        await call(service, {"abort": "aborted"}, named("abort"))
        await streams[1].task
    assert sorted(rows(hooks)) == [
        ("abort", "cyan", None, 200, 0, 0, 0),
        ("aborted", "cyan", None, 499, 6, 0, 2),
        ("absent", "cyan", None, 404, 0, 0, 0),
        ("broken", "cyan", None, 400, 0, 0, 0),
        ("failed", "cyan", None, 500, 6, 0, 3),
        ("late", "cyan", None, 408, 0, 0, 0),
        ("left", "cyan", None, 499, 6, 0, 2),
        ("shutdown", "cyan", None, 503, 6, 0, 2),
        ("stranger", None, None, 401, 0, 0, 0),
        ("three", "cyan", None, 200, 6, 0, 6),
        ("whole", "cyan", "a", 200, 6, 0, 4),
    ]


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/generate_stream", {"inputs": "hello"}),
        ("/v1/completions", {"prompt": "hello"}),
        ("/v1/responses", {"input": "hello"}),
        ("/v1/messages", {"messages": [{"role": "user", "content": "hello"}], "max_tokens": 9}),
    ],
)
async def test_a_stream_whose_on_reply_starts_to_raise_is_billed(local, hooks, path, body):
    hook = (
        "\nimport slotwise\nleft = [1, 2, 3]\n@slotwise.on_reply\ndef f(r): return left.pop() and r"
    )
    async with local(model_py=customers.MODEL_PY + hook) as service:
        answer = await call(service, {**body, "stream": True}, named("r"), path)
    assert b"IndexError" in answer.body
    assert [usage.status for usage in hooks.ledger] == [500] and hooks.ledger[0].output_tokens


async def test_the_lines_of_a_body_are_billed_once_each_though_some_were_sent_again(local, hooks):
    body = b"\n".join([json.dumps(lmi("hello", 2)).encode()] * 20)
    async with local(model_py=customers.MODEL_PY, tenant_max_pending=2) as service:
        await service.ask(body, {**named("job"), "Content-Type": "application/jsonlines"})
    line, whole = ("job", "cyan", None, 200, 6, 0, 2), ("job", "cyan", None, 200, 0, 0, 0)
    assert rows(hooks) == [line] * 20 + [whole]


async def test_a_slow_on_finish_delays_no_reply(local, hooks):
    threads = set()
    hooks.after_billing = lambda: (threads.add(threading.current_thread()), hooks.may_go.wait(30))
    async with local(model_py=customers.MODEL_PY) as service:
        for index in range(5):
            assert (await service.ask(lmi("hi"), named(str(index)))).text == "hi"
        assert len(hooks.ledger) <= 1
        hooks.may_go.set()
    assert [usage.id for usage in hooks.ledger] == list("01234")
    assert threading.current_thread() not in threads


@pytest.mark.parametrize("kind", [ValueError, SystemExit, asyncio.CancelledError])
async def test_an_on_finish_that_raises_is_still_told_of_later_requests(local, hooks, kind):
    def fail():
        raise kind

    hooks.after_billing = fail
    async with local(model_py=customers.MODEL_PY) as service:
        for _ in range(3):
            assert (await service.ask(lmi("hi"), key("cyan"))).text == "hi"
    assert len(hooks.ledger) == 3


@pytest.fixture
def clock(monkeypatch):
    clock = types.SimpleNamespace(now=1000.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(rates, "time", clock)
    return clock


async def test_past_its_tokens_a_minute_a_tenant_is_told_when_to_return(local, hooks, clock):
    ninety = lmi("x" * 39, 50, ignore_eos=True)
    limits = {"tenant_tokens_per_minute": "blue=60, *=6000"}
    async with local(model_py=customers.MODEL_PY, **limits) as service:
        assert (await call(service, ninety, key("blue"))).status == 200
        for seconds, wait in ((0, "30"), (29, "1")):  # 30 tokens too many, at one a second
            clock.now += seconds
            refused = await call(service, ninety, key("blue"))
            assert (refused.status, refused.headers["Retry-After"]) == (429, wait)
            assert f"try again in {wait} s" in refused.error
            assert (await call(service, ninety, key("cyan"))).status == 200
        clock.now += 1
        assert (await call(service, ninety, key("blue"))).status == 200


async def test_a_request_that_the_engine_never_began_costs_no_tokens(local, hooks, clock):
    async with local(model_py=customers.MODEL_PY, tenant_tokens_per_minute=60) as service:
        for fields, status in (({"top_p": 5}, 400), ({"custom_data": {"fail_at": 0}}, 500)):
            assert (await service.ask(lmi("x" * 99, **fields), key("blue"))).status == status
        assert (await service.ask(lmi("hi"), key("blue"))).text == "hi"


@pytest.mark.parametrize(
    "path", ["/invocations", "/v1/completions", "/v1/messages", "/endpoints/e/invocations"]
)
@pytest.mark.parametrize("status", [429, 503, 400])
async def test_retry_after_comes_with_a_429_or_a_503_only(local, hooks, path, status):
    async with local(model_py=customers.WITH_REWRITE, legacy_error_status="true") as service:
        answer = await call(service, {"refuse": status}, key("cyan"), path)
    assert answer.headers.get("Retry-After") == (None if status == 400 else "1")


async def test_a_route_without_a_body_has_retry_after_too(local):
    hook = "import slotwise\n@slotwise.on_caller\ndef f(_): raise slotwise.Refuse(429, 'later')"
    async with local(model_py=hook) as service:
        answer = await call(service, path="/v1/models", method="GET")
    assert (answer.status, answer.headers["Retry-After"]) == (429, "1")
