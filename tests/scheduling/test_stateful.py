"""Any mix of good, bad, aborted and abandoned requests of several tenants, on the native host.

The model is two lists: the requests that wait in a hook, and those that the engine holds.
"""

import asyncio
import functools
import itertools
import json
import threading
from collections import Counter
from dataclasses import dataclass

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from tests.support import customers
from tests.support.asgi import Call, call, held
from tests.support.local import until

MAX_PENDING = 4
ADAPTERS = {"acme": "a", "blue": "b", "cyan": ""}
PREFIXES = {"acme": "11:", "blue": "22:", "cyan": ""}
TENANTS = st.sampled_from(sorted(ADAPTERS))
PADDING = st.sampled_from([0, 5000, 70_000])  # read on the loop, on the pool, and counted as bytes
FAULTS = [
    ({"adapter_id": "absent"}, 404),
    ({"top_p": 5}, 400),
    ({"inputs": "x" * 600}, 400),
    ({"guided_json": {"$ref": "elsewhere"}}, 400),
    ({"refuse": 429}, 429),
]
MODEL_PY = """
import slotwise
from tests.support.customers import bill, identify, state

@slotwise.on_request
def wait(body):
    if gate := state.gates.get(slotwise.current_request().id):
        state.inside.append(slotwise.current_request().id)
        gate.wait(30)
    if status := body.pop("refuse", None):
        raise slotwise.Refuse(status, "the hook says no")
    return body
"""


@dataclass(eq=False)
class Sent:
    id: str
    tenant: str
    call: Call
    count: int = 1  # of its sequences


def step(method):
    """Hypothesis runs on a thread, and hands each step to the service's event loop."""

    @functools.wraps(method)
    def on_loop(self, **arguments):
        asyncio.run_coroutine_threadsafe(method(self, **arguments), self.loop).result(30)

    return on_loop


class Traffic(RuleBasedStateMachine):
    def __init__(self, service, loop):
        super().__init__()
        self.service, self.loop, self.numbers = service, loop, itertools.count()
        self.hooks = customers.reset()
        self.hooks.gates = {}
        self.in_hook, self.admitted, self.statuses = [], [], {}
        self.may_end, self.inside = {}, Counter()
        service.engine.generate = self.generate

    async def generate(self, sequence, sink):
        engine, name = self.service.engine, sequence.context.id
        self.inside[name] += 1
        await self.may_end.setdefault(name, asyncio.Event()).wait()
        await type(engine).generate(engine, sequence, sink)

    def send(self, tenant, fields=(), padding=0, waits=False):
        name = f"r{next(self.numbers)}"
        if waits:
            self.hooks.gates[name] = threading.Event()
        body = {"inputs": name, "adapter_id": ADAPTERS.get(tenant), "details": True, **dict(fields)}
        data = json.dumps(body).encode() + b" " * padding
        headers = customers.key(tenant, **{"X-Request-Id": name})
        return Sent(name, tenant, Call(self.service, data, headers), body.get("n", 1))

    async def ends(self, sent, status):
        answer = await sent.call.answer()
        self.statuses[sent.id] = status
        if status != 499:
            assert answer.status == status, answer
        return answer

    async def arrives(self, sent):
        """In a full server, the largest holder loses its newest request, or this one goes."""
        holds = Counter(other.tenant for other in self.admitted)
        is_full = len(self.admitted) == MAX_PENDING
        if is_full and max(holds.values()) <= holds[sent.tenant] + 1:
            assert (await self.ends(sent, 429)).headers["Retry-After"] == "1"
            return
        await until(lambda: self.inside[sent.id] == sent.count)
        if is_full:
            await until(lambda: any(other.call.task.done() for other in self.admitted))
            (victim,) = (other for other in self.admitted if other.call.task.done())
            own = [other for other in self.admitted if other.tenant == victim.tenant]
            assert victim is own[-1] and len(own) == max(holds.values())
            self.admitted.remove(victim)
            await self.ends(victim, 429)
        self.admitted.append(sent)

    @rule(tenant=TENANTS, padding=PADDING, kind=st.sampled_from([{}, {"stream": True}, {"n": 3}]))
    @step
    async def good(self, tenant, padding, kind):
        await self.arrives(self.send(tenant, kind, padding))

    @rule(tenant=TENANTS, padding=PADDING, fault=st.sampled_from(FAULTS))
    @step
    async def bad(self, tenant, padding, fault):
        sent = self.send(tenant, fault[0], padding)
        answer = await sent.call.answer()
        is_full = len(self.admitted) == MAX_PENDING  # which may be noticed first
        assert answer.status == fault[1] or (is_full and answer.status == 429)
        self.statuses[sent.id] = answer.status

    @rule()
    @step
    async def stranger(self):
        await self.ends(self.send("wrong"), 401)

    @precondition(lambda self: len(self.in_hook) < 3)  # a tenant has four of the hook's threads
    @rule(tenant=TENANTS, padding=PADDING)
    @step
    async def slow(self, tenant, padding):
        sent = self.send(tenant, padding=padding, waits=True)
        await until(lambda: sent.id in self.hooks.inside)
        self.in_hook.append(sent)

    @precondition(lambda self: self.in_hook)
    @rule()
    @step
    async def hook_returns(self):
        sent = self.in_hook.pop(0)
        self.hooks.gates[sent.id].set()
        await self.arrives(sent)

    def take(self, index):
        live = self.in_hook + self.admitted
        return live[index % len(live)]

    async def is_gone(self, sent):
        await self.ends(sent, 499)
        (self.in_hook if sent in self.in_hook else self.admitted).remove(sent)
        if sent.id in self.hooks.gates:
            self.hooks.gates[sent.id].set()

    @precondition(lambda self: self.in_hook or self.admitted)
    @rule(index=st.integers(0, 6))
    @step
    async def abandon(self, index):
        sent = self.take(index)
        sent.call.leave()
        await self.is_gone(sent)

    @precondition(lambda self: self.in_hook or self.admitted)
    @rule(index=st.integers(0, 6), tenant=TENANTS)
    @step
    async def abort(self, index, tenant):
        sent, name = self.take(index), f"r{next(self.numbers)}"
        headers = customers.key(tenant, **{"X-Request-Id": name})
        answer = await call(self.service, {"abort": sent.id}, headers)
        self.statuses[name] = 200
        assert answer.json["aborted"] == (tenant == sent.tenant)
        if tenant == sent.tenant:
            await self.is_gone(sent)

    async def finish(self, sent):
        self.admitted.remove(sent)
        self.may_end[sent.id].set()
        assert (await self.ends(sent, 200)).text == PREFIXES[sent.tenant] + sent.id

    @precondition(lambda self: self.admitted)
    @rule(index=st.integers(0, 3))
    @step
    async def engine_answers(self, index):
        await self.finish(self.admitted[index % len(self.admitted)])

    @invariant()
    @step
    async def nobody_else_has_ended(self):
        live, service = self.in_hook + self.admitted, self.service.service
        assert not any(sent.call.task.done() for sent in live)
        assert {one.id for one in service.exchanges} == {sent.id for sent in live}
        assert service.lobby.requests.total == len(self.in_hook)
        assert len(service.pending) == len(self.admitted)
        assert service.pending.budgets["sequences"].total == sum(s.count for s in self.admitted)

    @step
    async def teardown(self):
        for sent in list(self.in_hook):
            sent.call.leave()
            await self.is_gone(sent)
        for sent in list(self.admitted):
            await self.finish(sent)
        await until(lambda: not held(self.service) and len(self.hooks.ledger) >= len(self.statuses))
        told = [(usage.id, usage.status) for usage in self.hooks.ledger]
        assert sorted(told) == sorted(self.statuses.items())


async def test_each_request_ends_once_and_alone_and_every_budget_returns_to_zero(local, tiny):
    options = {"adapters": {"a": tiny.a, "b": tiny.b}, "max_pending_requests": MAX_PENDING}
    loop = asyncio.get_running_loop()
    async with local(model_py=MODEL_PY, enable_abort="true", **options) as service:
        await asyncio.to_thread(
            run_state_machine_as_test,
            lambda: Traffic(service, loop),
            settings=settings(max_examples=20, stateful_step_count=30),
        )
