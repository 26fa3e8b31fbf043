"""The native host's routes, called without a server."""

import asyncio

from slotwise.hosts.asgi import invoke
from tests.support.asgi import Call, call, held
from tests.support.client import lmi
from tests.support.local import until

# The smallest budget is four times the largest body, so it has room for four of these replies.
SMALL_BUDGET = {"max_request_bytes": 1 << 20, "max_held_bytes": 1, "tenant_header": "tenant"}
MEGABYTE_REPLY = {"prompt": "x" * 250_000, "echo": True, "n": 4, "truncate": 2, "max_tokens": 1}


async def test_a_reply_that_is_never_read_is_let_go(local, monkeypatch):
    async with local() as service:
        stuck = Call(service, MEGABYTE_REPLY).unread()
        await until(lambda: service.service.exchanges)
        monkeypatch.setattr(invoke, "IDLE_SECONDS", 0.05)
        await stuck.task
        assert stuck.status == 200 and stuck.was_cut_off and not held(service)


async def test_the_tenant_that_reads_slowly_pays_for_a_full_budget(local):
    async with local(**SMALL_BUDGET) as service:
        slow = []
        for _ in range(5):
            slow.append(Call(service, MEGABYTE_REPLY, {"tenant": "a"}).unread())
            await until(lambda: slow[-1].status)
        assert [each.status for each in slow] == [200] * 4 + [429]
        other = await call(service, MEGABYTE_REPLY, {"tenant": "b"})
        assert [len(choice["text"]) for choice in other.json["choices"]] == [250_001] * 4
        assert [each.was_cut_off for each in slow[:4]] == [False] * 3 + [True]
        for each in (*slow[:3], slow[4]):
            await each.answer()
        assert not held(service)


async def test_the_unread_part_of_a_stream_that_failed_is_counted_too(local):
    hook = "import slotwise\n@slotwise.on_reply\ndef pad(record): return {'pad': 'x' * 100_000}"
    body = lmi("x" * 20, 20, True, custom_data={"fail_at": 15})
    async with local(model_py=hook, **SMALL_BUDGET) as service:
        slow = []
        for _ in range(8):
            slow.append(Call(service, body, {"tenant": "a"}).unread())
            await until(lambda: slow[-1].status and not service.service.exchanges)
        await asyncio.sleep(0)
        assert [each.was_cut_off for each in slow] == [False] * 2 + [True] * 6
        for each in slow[:2]:
            assert "the script says" in (await each.answer()).error
        assert not held(service)
