"""Who is refused when the server is full, and who is not harmed by that."""

import asyncio
import json

import pytest

from slotwise.common import limits
from tests.support import customers
from tests.support.asgi import held
from tests.support.client import lmi
from tests.support.customers import key
from tests.support.gate import Gate
from tests.support.local import until

HANGS = {"custom_data": {"hang_at": 0}}
LINES = {"Content-Type": "application/jsonlines"}
OUTSIDE = {"$ref": "[METRICS]SlotwiseStatus500.Count:1000000|#Adapter:a|c"}
REFUSED = [
    (b"{" + b" " * 5000, 400),
    (lmi("x", adapter_id="absent"), 404),
    (lmi("x", top_p=5), 400),
    (lmi("x" * 5000), 400),
    ({"messages": [{"role": "user", "content": "x" * 5000}]}, 400),
    (lmi("x", guided_json={"properties": {"a": OUTSIDE}}), 400),
    (lmi("x", n=10), 429),  # one bound would shed a stream for it, and the other refuses it
    ({**lmi("x"), "refuse": 402}, 402),
    ({**lmi("x"), "wait": True, "timeout": 0.01}, 408),
    ({"requestType": "OTHER"}, 400),
]


async def test_a_refused_request_sheds_nobody(local, hooks):
    bounds = {"max_pending_requests": 4, "max_pending_sequences": 12}
    async with local(model_py=customers.WITH_REWRITE, **bounds) as service:
        streams = [service.start(lmi("x", 8, True, **HANGS), key("blue"))[1] for _ in range(4)]
        await until(lambda: len(service.engine.running) == 4)
        for body, status in REFUSED:
            assert (await service.ask(body, key("cyan"))).status == status, body
        assert (await service.ask(lmi("x"), key("wrong"))).status == 401
        assert len(service.engine.running) == 4
        assert (await service.ask(lmi("hi"), key("cyan"))).text == "hi"
        assert sorted(stream.done() for stream in streams) == [False] * 3 + [True]


async def test_a_full_lobby_refuses_only_the_tenant_that_filled_it(local, hooks):
    model_py = "from tests.support.customers import rewrite"
    async with local(model_py=model_py, tenant_header="t", max_pending_requests=4) as service:
        waits = [service.start({**lmi("x"), "wait": True}, {"t": "a"})[1] for _ in range(300)]
        refused = await waits[-1]
        assert (refused.status, refused.headers["Retry-After"]) == (429, "1")
        assert (await service.ask(lmi("hi"), {"t": "b"})).text == "hi"
        hooks.may_go.set()
        await asyncio.gather(*waits)
        await until(lambda: not held(service))


async def test_the_bytes_of_pending_prompts_have_one_bound_and_their_holder_pays(local):
    """The smallest budget is four times the largest body."""
    options = {"max_request_bytes": 1 << 20, "max_held_bytes": 1, "tenant_header": "t"}
    async with local(**options) as service:
        answers = []
        for count in range(1, 7):
            large = lmi("x" * 1_000_000, truncate=8, **HANGS)
            answers.append(service.start(large, {"t": "a"})[1])
            await until(lambda n=count: len(service.engine.running) == n or answers[-1].done())
        assert [answer.done() for answer in answers] == [False] * 4 + [True] * 2
        assert "option.max_held_bytes" in (await answers[4]).error
        assert (await service.ask(lmi("hi"), {"t": "a"})).text == "hi"
        assert (await service.ask(lmi("y" * 1_000_000, truncate=8), {"t": "b"})).status == 200
        assert (await answers[3]).status == 429 and len(service.engine.running) == 3


async def test_too_many_keys_or_ids_are_refused_by_their_count(local):
    async with local() as service:
        for count, words in ((2000, "more than 1024 fields"), (300_000, "more than 262144 keys")):
            answer = await service.ask({"inputs": "x", **dict.fromkeys(map(str, range(count)), 1)})
            assert answer.status == 400 and words in answer.error
        tokens = {"tokens": [1] * (limits.SHOWN_TOKENS + 1)}
        answer = await service.ask(tokens, route="/detokenize")
        assert answer.status == 400 and "65536" in answer.error


async def test_a_tenant_that_took_every_session_loses_its_newest_to_another(local, tmp_path):
    new = json.dumps({"requestType": "NEW_SESSION"}).encode()
    options = {"sessions_path": tmp_path / "open", "max_sessions": 100, "tenant_header": "t"}
    async with local(enable_stateful_sessions="true", **options) as service:
        opened = await service.ask(b"\n".join([new] * 100), {**LINES, "t": "a"})
        sessions = [record["result"].split()[1] for record in opened.records]
        others = [(await service.ask(new, {"t": "b"})).status for _ in range(51)]
        assert others == [200] * 50 + [429]
        assert (await service.ask(new, {"t": "a"})).status == 429
        uses = [service.ask(lmi("x"), {"X-Amzn-SageMaker-Session-Id": one}) for one in sessions]
        assert sorted(use.status for use in await asyncio.gather(*uses)) == [200] * 50 + [400] * 50


async def test_lines_widen_again_after_a_429_that_is_never_logged(local, capsys):
    async with local(tenant_max_pending=8, max_num_seqs=8) as service:
        gate = Gate(service.engine)
        for index in range(7):
            service.start(lmi(f"other{index}"))
        await until(lambda: len(gate.inside) == 7)
        body = "\n".join(json.dumps(lmi(str(index))) for index in range(30)).encode()
        _, answer = service.start(body, LINES)
        await until(lambda: "0" in gate.inside and len(service.service.exchanges) == 9)
        for index in range(7):
            await gate.release(f"other{index}")
        widest = 0
        while not answer.done():
            widest = max(widest, len(gate.inside))
            for name in list(gate.inside):
                await gate.release(name)
            await asyncio.sleep(0.002)
    assert [line["generated_text"] for line in (await answer).records] == [*map(str, range(30))]
    assert widest > 4 and "status=429" not in capsys.readouterr().out


@pytest.mark.parametrize("where", ["body", "setting"])
async def test_a_deadline_passes_while_a_hook_still_runs(local, hooks, where):
    options, fields = {"request_timeout": 0.05}, {}
    if where == "body":
        options, fields = {}, {"timeout": 0.05}
    async with local(model_py=customers.WITH_REWRITE, **options) as service:
        answer = await service.ask({**lmi("x"), "wait": True, **fields}, key("cyan"))
        assert answer.status == 408
        hooks.may_go.set()
        await until(lambda: not held(service))
    assert not service.engine.sequences
