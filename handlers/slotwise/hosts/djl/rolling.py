"""DJL's rolling batch: one call a step, with one item for each slot, matched by position.

Java sends no id with a running slot, so `_slots[i]` must be Java's slot i. A slot is added when
Java sends its request, and removed when its item is marked as the last. If the counts ever differ,
every running slot is failed, because an answer could otherwise go to the wrong caller.

When no engine can be started, the worker must exit so that Java starts another. Java notices
an exit only during a call, and never answers the slots of that call. So:

1. Every request gets its error. One slot, `_last_slot`, gets it without being marked as the last.
2. Java calls again with that slot alone, whose client has already been answered.
3. The worker exits during that call.
"""

import asyncio
import threading
from collections.abc import Callable
from typing import Any

from slotwise.common.errors import CLOSED, RequestError
from slotwise.common.logs import log
from slotwise.hosts.djl import compat, unpack, wire
from slotwise.protocol.dialect import RawRequest
from slotwise.service.buffer import ReplyBuffer
from slotwise.service.exchange import Exchange
from slotwise.service.service import Service

# Java can bring a new request only between calls, so a call that has nothing to say still returns:
# soon while a slot is free, and now and then when none is.
_WAIT_WITH_ROOM, _WAIT_WHEN_FULL = 0.02, 1.0
# Requests come in bursts, so a call that brought one waits only this long for each slot.
_WAIT_A_SLOT = 0.0002


class _Slot:
    __slots__ = ("buffer", "exchange", "opened")

    def __init__(self, buffer: ReplyBuffer) -> None:
        self.buffer = buffer
        self.exchange: Exchange | None = None
        self.opened = False  # Java has had the headers


class RollingHost:
    """`step` runs on DJL's thread. The requests run on `loop`, in another."""

    def __init__(
        self, service: Service, loop: asyncio.AbstractEventLoop, die: Callable[[], None]
    ) -> None:
        self._service, self._loop, self._die = service, loop, die
        self._capacity = service.settings.max_rolling_batch_size
        self._slots: list[_Slot] = []
        self._ready = threading.Event()
        self._waking = False
        self._closing = 0
        self._last_slot: _Slot | None = None
        self._last_slot_failed = False  # its client has had the error

    def _notify(self, _: ReplyBuffer) -> None:
        # This runs after the rest of the engine's step, so DJL's thread wakes once for all slots.
        if not self._waking:
            self._waking = True
            self._loop.call_soon(self._wake)

    def _wake(self) -> None:
        self._waking = False
        self._ready.set()

    def _start(self, arrivals: list[tuple[_Slot, RawRequest]]) -> None:
        for slot, raw in arrivals:
            slot.exchange = self._service.submit(raw, slot.buffer)

    def _stop(self, slots: list[_Slot]) -> None:
        for slot in slots:
            if slot.exchange:
                slot.exchange.stop(RequestError("DJL dropped the batch", CLOSED))

    def _reset(self) -> None:
        self._loop.call_soon_threadsafe(self._stop, self._slots)
        self._slots, self._last_slot, self._last_slot_failed = [], None, False

    def step(self, inputs: Any) -> Any:
        if not unpack.is_batch(inputs):
            return wire.plain({}, [], 400, "this call bypassed the rolling batch")
        if inputs.properties.get("reset_rollingbatch"):
            self._reset()
        size, running = int(inputs.properties["batch_size"]), len(self._slots)
        wait = _WAIT_WITH_ROOM
        if size != running or len(inputs.content.keys) != running:
            self._admit(inputs, size)
            wait = min(wait, size * _WAIT_A_SLOT)
        elif self._last_slot_failed and size == 1:
            self._die()
        self._ready.wait(wait if size < self._capacity or self._closing else _WAIT_WHEN_FULL)
        self._ready.clear()
        return self._collect()

    def _admit(self, inputs: Any, size: int) -> None:
        # A running slot is one empty item. A new one has its seed as well, and comes after them.
        running = size - (len(inputs.content.keys) - size)
        if running != len(self._slots):
            # Positions can no longer be trusted, and no answer may go to the wrong one.
            log.error("DJL has %d running slots, not %d; failing them", running, len(self._slots))
            self._reset()
            for _ in range(running):
                self._slots.append(lost := _Slot(ReplyBuffer(lambda _: self._ready.set())))
                lost.buffer.refuse(RequestError("the request's slot was lost", 500))
        new = unpack.members(inputs, skip=running)
        arrivals = [(_Slot(ReplyBuffer(self._notify)), new[at]) for at in range(running, size)]
        self._slots += [slot for slot, _ in arrivals]
        self._loop.call_soon_threadsafe(self._start, arrivals)

    def _collect(self) -> Any:
        headers: dict[str, str] = {}
        items, staying, closing = [], [], 0
        next_item, nothing = wire.next_item, wire.NOTHING
        dead = self._service.supervisor.failure
        if dead and not self._last_slot:
            # Prefer a slot that has sent nothing, since Java appends an error to a stream.
            self._last_slot = min(
                self._slots, key=lambda slot: (slot.buffer.written > 0, slot.buffer.whole)
            )
        for position, slot in enumerate(self._slots):
            buffer = slot.buffer
            if not (buffer.chunks or buffer.done):
                items.append(nothing)
                staying.append(slot)
                continue
            is_first = not slot.opened
            if is_first:
                slot.opened = True
                for name, value in buffer.headers.items():
                    headers[f"batch_{position}_{name}"] = value
            if slot is self._last_slot and dead:
                item, last = self._item_for_last_slot(slot, dead), False
            else:
                item, last = next_item(buffer, is_first)
            items.append(item)
            if not last:
                staying.append(slot)
                if buffer.done and buffer.chunks:
                    self._ready.set()
                elif buffer.done:
                    closing += 1
        self._slots, self._closing = staying, closing
        # An empty last item goes out with the next step, unless there will be none.
        if closing and closing == len(staying):
            self._ready.set()
        return compat.messages([(headers, items)])

    def _item_for_last_slot(self, slot: _Slot, dead: RequestError) -> bytes:
        if slot.buffer.chunks:
            return wire.piece(slot.buffer.take(wire.MOST_BYTES)[0], False)
        if self._last_slot_failed:
            return wire.NOTHING
        self._last_slot_failed = True
        return wire.failure(slot.buffer.error or dead, last=False)
