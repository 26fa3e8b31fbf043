"""No tenant starves another, in the queue or when the server is full."""

import asyncio
from collections import Counter

import prometheus_client
import pytest

from slotwise.common.errors import LoadError, RequestError
from tests.support.client import lmi
from tests.support.gate import Gate
from tests.support.local import until
from tests.support.scripted import ScriptedEngine

BY_HEADER = {"tenant_header": "X-Tenant"}


def of(tenant):
    return {"X-Tenant": tenant}


def waiting(service, tenant):
    return service.metric("slotwise_tenant_waiting_sequences", tenant=tenant)


@pytest.mark.parametrize("flood", [[{}] * 48, [{"n": 64}]])
async def test_a_quiet_tenant_goes_ahead_of_a_flood(local, tiny, flood):
    async with local(max_num_seqs=8, adapters={"a": tiny.a, "b": tiny.b}) as service:
        for fields in flood:
            service.start(lmi("long", adapter_id="a", custom_data={"hang_at": 1}, **fields))
        await until(lambda: waiting(service, "a") in (38, 54))
        assert (await service.ask(lmi("hi", adapter_id="b"))).text == "22:hi"
        *flooding, quiet = service.engine.sequences
        assert len(flooding) == 10  # the batch, and a quarter more for the engine to queue
        assert quiet.queue_position < min(queued.queue_position for queued in flooding[8:])
        assert service.metric("slotwise_tenant_running_sequences", tenant="a") == 10
        assert service.metric("slotwise_tenant_tokens_total", tenant="b") == 3 + 6


async def test_a_tenant_alone_queues_a_whole_batch_where_others_can_pass_it(local, tiny):
    engine = ScriptedEngine(tiny.base)
    engine.amend(orders_its_queue=True)
    hanging = lmi("long", custom_data={"hang_at": 1})
    async with local(engine=engine, max_num_seqs=8, **BY_HEADER) as service:
        for _ in range(30):
            service.start(hanging, of("a"))
        await until(lambda: waiting(service, "a") == 14)
        assert (await service.ask(lmi("hi"), of("b"))).status == 200
        *flooding, quiet = engine.sequences
        assert len(flooding) == 16
        assert quiet.queue_position < min(queued.queue_position for queued in flooding[8:])


async def tokens_while_both_wait(service, bodies):
    """Flood from two tenants, and count each one's tokens up to when either has none waiting."""
    answers = [
        service.start(body, of(name))[1] for name, body in bodies.items() for _ in range(300)
    ]
    await asyncio.gather(*answers)
    tokens, left = Counter(), Counter(dict.fromkeys(bodies, 300))
    for sequence in service.engine.sequences:
        if not all(left.values()):
            break
        left[sequence.context.tenant] -= 1
        tokens[sequence.context.tenant] += sequence.prompt_length + sequence.max_tokens
    return tokens


@pytest.mark.parametrize(("weights", "ratio"), [("*=1", 1), ("a=3", 3), ("a=1, *=2", 0.5)])
async def test_greedy_tenants_get_tokens_by_weight_whatever_their_lengths(local, weights, ratio):
    bodies = {"a": lmi("x" * 30, 10, ignore_eos=True), "b": lmi("x", 18, ignore_eos=True)}
    async with local(max_num_seqs=4, tenant_weights=weights, **BY_HEADER) as service:
        tokens = await tokens_while_both_wait(service, bodies)
    assert tokens["a"] / tokens["b"] == pytest.approx(ratio, rel=0.1)


async def test_time_spent_idle_earns_no_credit(local):
    body = lmi("x", 10, ignore_eos=True)
    async with local(max_num_seqs=4, **BY_HEADER) as service:
        await service.ask(body, of("b"))
        await asyncio.gather(*(service.ask(body, of("a")) for _ in range(200)))
        service.engine.sequences.clear()
        tokens = await tokens_while_both_wait(service, {"b": body, "a": body})
    assert tokens["a"] / tokens["b"] == pytest.approx(1, rel=0.1)


async def test_a_tenant_at_its_cap_leaves_the_places_to_others(local):
    caps = {"tenant_max_running": "a=2", "tenant_max_pending": "a=5, *=50"}
    async with local(max_num_seqs=8, **caps, **BY_HEADER) as service:
        gate = Gate(service.engine)
        answers = [service.start(lmi(f"a{i}"), of("a"))[1] for i in range(6)]
        for index in range(4):
            service.start(lmi(f"b{index}"), of("b"))
        await until(lambda: len(gate.inside) == 6)
        assert sorted(gate.inside) == ["a0", "a1", "b0", "b1", "b2", "b3"]
        assert (await answers[5]).status == 429 and "tenant_max_pending" in (await answers[5]).error
        await gate.release("a0")
        await until(lambda: "a2" in gate.inside)
        never = await service.ask(lmi("x", n=51), of("b"))
    assert never.status == 400 and "option.tenant_max_pending is 50" in never.error


@pytest.mark.parametrize("bound", ["max_pending_requests", "max_pending_sequences"])
async def test_overload_sheds_the_tenant_that_holds_the_most(local, tiny, capsys, bound):
    hangs = lmi("x", adapter_id="a", custom_data={"hang_at": 0})
    async with local(max_num_seqs=4, adapters={"a": tiny.a, "b": tiny.b}, **{bound: 8}) as service:
        flood = [service.start(hangs)[1] for _ in range(9)]
        assert (await flood[8]).status == 429
        assert (await service.ask(lmi("hi", adapter_id="b"))).text == "22:hi"
        assert [answer.done() for answer in flood] == [False] * 7 + [True] * 2
        assert f"option.{bound}" in (await flood[7]).error
    refusals = [line for line in capsys.readouterr().out.splitlines() if "status=429" in line]
    assert len(refusals) == 2 and all(" tenant=a " in line for line in refusals)


async def test_made_up_adapter_names_push_nobody_out(local, tiny):
    async with local(adapters={"a": tiny.a}, max_pending_requests=4) as service:
        hangs = lmi("x", adapter_id="a", custom_data={"hang_at": 0})
        held = [service.start(hangs)[1] for _ in range(4)]
        await until(lambda: len(service.engine.running) == 4)
        made_up = [service.ask(lmi("x", adapter_id=f"fake{index}")) for index in range(50)]
        assert {answer.status for answer in await asyncio.gather(*made_up)} == {404}
        assert len(service.engine.running) == 4 and not any(answer.done() for answer in held)


async def test_priority_orders_only_a_tenants_own_requests(local):
    async with local(max_num_seqs=1, **BY_HEADER) as service:
        gate = Gate(service.engine)
        for name, priority in (("a0", -9), ("a1", -9), ("a2", -1), ("a3", -2)):
            service.start(lmi(name, priority=priority), of("a"))
        await until(lambda: waiting(service, "a") == 2)
        service.start(lmi("b"), of("b"))
        await until(lambda: "b" in gate.inside or waiting(service, "b"))
        for released in range(5):
            await until(lambda count=released: len(gate.order) > count)
            await gate.release(gate.order[released])
        assert gate.order[2:] == ["b", "a3", "a2"]
        assert {sequence.priority for sequence in service.engine.sequences} == {0}


async def test_a_hook_may_name_the_tenant(local):
    hook = (
        "import slotwise\n@slotwise.on_request\ndef f(body):\n"
        "    slotwise.current_request().tenant = body.pop('team')\n    return body"
    )
    async with local(model_py=hook, **BY_HEADER) as service:
        await service.ask({**lmi("hi"), "team": "red"}, of("blue"))
        assert service.metric("slotwise_tenant_tokens_total", tenant="red") == 6


async def test_without_fair_scheduling_the_engine_gets_everything_at_once(local):
    async with local(max_num_seqs=2, fair_scheduling="false") as service:
        service.start(lmi("x", n=30, custom_data={"hang_at": 0}))
        await until(lambda: len(service.engine.running) == 30)
        positions = [sequence.queue_position for sequence in service.engine.sequences]
    assert positions == list(range(30))


async def test_the_metrics_series_are_bounded(local, tiny):
    def lines():
        return prometheus_client.generate_latest(service.service.recorder.registry).count(b"\n")

    async with local(enable_lora="true", **BY_HEADER) as service:
        sizes = []
        for index in range(500):
            await service.adapters.register(f"t{index}", str(tiny.a))
            await service.ask(lmi("x", adapter_id=f"t{index}"), of(f"t{index}"))
            await service.adapters.unregister(f"t{index}")
            sizes += [lines()] if index in (150, 499) else []
        assert sizes[0] == sizes[1] < 500
        assert service.metric("slotwise_tenant_tokens_total", tenant="(other)") == 400 * 7


async def test_thousands_of_abandoned_sequences_leave_nothing_behind(local):
    body = lmi(["x"] * 8, n=128, custom_data={"hang_at": 0})
    async with local(max_num_seqs=8) as service:
        answers = [service.start(body)[1] for _ in range(28)]
        await until(lambda: service.engine.running and answers[-1].done())
        assert (await answers[-1]).status == 429  # past the 16,384 sequences that may be pending
        await until(lambda: waiting(service, "(base)") == 16384 - 10)
        service.service.stop_all(RequestError("the client closed the connection", 499))
        await asyncio.gather(*answers)
        assert (await service.ask(lmi("hi"))).text == "hi"
        assert len(service.engine.sequences) == 11 and not waiting(service, "(base)")


async def test_a_wrong_weight_stops_the_load(local):
    with pytest.raises(LoadError, match=r"option\.tenant_weights.*gold=0 is not NAME=NUMBER"):
        async with local(tenant_weights="gold=0"):
            pass
