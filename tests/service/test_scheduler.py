"""The scheduler with the adapter registry: the order of starts, and any order of changes."""

import asyncio

from hypothesis import strategies as st

from slotwise.adapters.registration import AdapterState
from tests.support.client import lmi
from tests.support.gate import Gate
from tests.support.local import until
from tests.support.properties import for_all


async def test_sequences_start_in_the_order_of_arrival_as_places_come_free(local, tiny):
    async with local(max_num_seqs=1, adapters={"a": tiny.a}, tenant_header="T") as service:
        gate = Gate(service.engine)
        adapters = ["", "a", "a", "", "a"]
        answers = [
            service.start(lmi(f"s{i}", adapter_id=a), {"T": "one"})[1]
            for i, a in enumerate(adapters)
        ]
        await until(lambda: len(gate.inside) == 2)  # the batch, and one spare
        for finished in range(5):
            assert gate.order == [f"s{index}" for index in range(min(finished + 2, 5))]
            await gate.release(f"s{finished}")
            await until(lambda left=4 - finished: len(gate.inside) == min(left, 2))
        assert [(await answer).status for answer in answers] == [200] * 5


async def test_an_urgent_sequence_does_not_wait_behind_less_urgent_ones(local):
    async with local(max_num_seqs=1) as service:
        gate = Gate(service.engine)
        for name, priority in (("a", 0), ("b", 0), ("late", 5), ("c", 0), ("urgent", -1)):
            service.start(lmi(name, priority=priority))
        await until(lambda: "urgent" in gate.inside)
        for name in ("urgent", "a", "b"):
            await gate.release(name)
        await until(lambda: len(gate.order) == 5)
        assert gate.order == ["a", "b", "urgent", "c", "late"]


async def test_a_sequence_that_waits_for_its_adapter_holds_up_no_other(local, tiny):
    async with local(adapters={"a": tiny.a, "b": tiny.b}, max_loras=1) as service:
        gate = Gate(service.engine)
        for name, adapter in (("first", "a"), ("cold", "b"), ("base", "")):
            service.start(lmi(name, adapter_id=adapter))
        await until(lambda: len(gate.inside) == 2)
        assert gate.order == ["first", "base"]
        assert service.adapters.entries["b"].state is AdapterState.UNLOADED
        await gate.release("first")
        await until(lambda: "cold" in gate.inside)
        assert service.adapters.entries["a"].state is AdapterState.UNLOADED


NAMES = st.sampled_from(["t0", "t1", "t2", "t3"])
ACTIONS = st.lists(
    st.one_of(
        st.tuples(st.just("ask"), NAMES | st.just(""), st.integers(1, 3)),
        st.tuples(st.just("ask"), NAMES, st.just(1)),
        st.tuples(st.just("ask and leave"), NAMES, st.floats(1e-4, 0.01)),
        st.tuples(st.just("put"), NAMES, st.sampled_from([11, 22, 33])),
        st.tuples(st.just("put"), NAMES, st.sampled_from([11, 22, 33])),
        st.tuples(st.just("remove"), NAMES, st.none()),
        st.tuples(st.just("pause"), st.none(), st.floats(0, 0.004)),
    ),
    min_size=10,
    max_size=60,
)


async def test_any_order_of_changes_and_requests_gives_the_right_weights(local, tiny):
    sources, statuses = {11: tiny.a, 22: tiny.b, 33: tiny.c}, set()

    async def play(actions):
        registry, weights, asked = service.adapters, {}, []
        for action, name, value in actions:
            if action == "put":
                change = registry.update if name in weights else registry.register
                await change(name, str(sources[value]))
                weights[name] = value
            elif action == "remove" and weights.pop(name, None):
                await registry.unregister(name)
            elif action == "pause":
                await asyncio.sleep(value)
            elif action != "remove":
                fields = {"n": value} if action == "ask" else {"timeout": value}
                body = lmi("x", 4, adapter_id=name, custom_data={"pause": 0.001}, **fields)
                expected = f"{weights[name]}:x" if name in weights else None if name else "x"
                asked.append((service.start(body)[1], expected, action == "ask and leave"))
                await asyncio.sleep(0)
        for future, expected, impatient in asked:
            answer = await future
            statuses.add(answer.status)
            if not (impatient and answer.status == 408):
                assert answer.text == expected if expected else answer.status == 404
        copies = [entry.adapter.path for entry in registry.entries.values()]
        for name in weights:
            await registry.unregister(name)
        await until(lambda: not service.engine.adapters and not any(c.exists() for c in copies))
        assert not registry.residency.resident and not service.engine.running

    async with local(enable_lora="true", max_loras=2, max_num_seqs=3) as service:
        await for_all(ACTIONS, play, examples=60)
        assert service.engine.most_adapters == 2 and 1 < service.engine.most_running <= 5
    assert statuses == {200, 404, 408}
