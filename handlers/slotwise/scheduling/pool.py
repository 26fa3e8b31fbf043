"""The fair pool: threads for every slow step that would hold up the event loop.

Work waits in a lane. Work for the CPU has a lane for each order of size, so a small request never
waits behind a large one, even of its own tenant. Work that blocks, such as a hook, has a lane of
its own. In each lane the tenant that has used the least time goes next.

Invariants:

- A tenant never has all of a lane's turns, so another tenant that arrives alone starts at once.
- Work that is cancelled while it waits never runs. Work that has begun stops at its next call of
  `give_way`, and keeps its turn until then.
- Large work shares the GIL with everything else, so it rests while a small request is new. It
  never rests for longer than it has worked, so small requests cannot starve it.
"""

import asyncio
import bisect
import contextlib
import contextvars
import functools
import queue
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar, cast

from slotwise.common import machine
from slotwise.common.turns import BETWEEN_PIECES, LARGE_WORK

T = TypeVar("T")

INLINE_BYTES = 4096  # work on a smaller body costs less than handing it to a thread
_SIZES = (1 << 17, 1 << 20, 1 << 23)  # in bytes or pixels: where each lane ends
_TURN_SECONDS = 0.05
_NEW_SECONDS = 0.25  # how long a small request counts as new, and so the longest rest


class _Abandoned(BaseException):
    """Ends work whose caller has left, past any `except Exception` of a library's."""


@dataclass(eq=False, slots=True)
class _Task:
    tenant: str
    call: "Callable[[_Task], Any]"
    result: "asyncio.Future[Any]"
    request: int  # the id of the task that waits for it
    began: float = 0.0  # its current turn
    piece_began: float = 0.0
    resume: threading.Event | None = None  # set while its thread waits for another turn


@dataclass(slots=True)
class _Share:
    seconds: float
    unrested: float = 0.0  # seconds of work since its last rest
    running: int = 0
    waiting: deque[_Task] = field(default_factory=deque)


class _Rests:
    """Decides when large work rests. Threads race on `unrested`, which is only an estimate."""

    def __init__(self) -> None:
        self.newest: tuple[asyncio.Task[Any], float] | None = None  # a small request, and its start

    def _is_wanted(self) -> bool:
        newest = self.newest
        return bool(newest and not newest[0].done() and time.monotonic() - newest[1] < _NEW_SECONDS)

    def after(self, seconds: float, request: int, share: _Share) -> None:
        """Count a piece of a request's work, and rest if that is due."""
        if self.newest and id(self.newest[0]) == request:  # a small file may have many pixels
            return
        share.unrested = min(share.unrested + seconds, _NEW_SECONDS)
        if share.unrested > _TURN_SECONDS:
            while share.unrested > 0 and self._is_wanted():
                time.sleep(0.005)
                share.unrested -= 0.005


class Lane:
    """Use it on the event loop. `width` tasks run at once, and `tenant_width` of one tenant's."""

    def __init__(
        self, threads: "_Threads", width: int, tenant_width: int, rests: _Rests | None = None
    ) -> None:
        self._rests = rests
        self._threads, self._width, self._tenant_width = threads, width, tenant_width
        self._loop = asyncio.get_running_loop()
        self._shares: dict[str, _Share] = {}  # of the tenants that have work here
        self._running: set[_Task] = set()
        # The requests that have had large work here. Their next step goes before others' first.
        self._served: weakref.WeakSet[asyncio.Task[Any]] = weakref.WeakSet()
        self._is_contested = False  # a tenant waits only because the lane is full
        self._moved_at = 0.0

    def __len__(self) -> int:
        return sum(share.running + len(share.waiting) for share in self._shares.values())

    async def run(self, tenant: str, function: Callable[..., T], *arguments: Any) -> T:
        in_context: Callable[..., Any] = contextvars.copy_context().run
        call = functools.partial(in_context, self._call, function, arguments)
        task = _Task(tenant, call, self._loop.create_future(), id(asyncio.current_task()))
        if tenant not in self._shares:  # time spent idle earns no credit
            least = min((share.seconds for share in self._shares.values()), default=0.0)
            self._shares[tenant] = _Share(least)
        share = self._shares[tenant]
        if self._rests and self._has_served_before():
            share.waiting.appendleft(task)  # or every waiting body would be held decoded at once
        else:
            share.waiting.append(task)
        self._dispatch()
        try:
            value, error = await task.result
        except asyncio.CancelledError:
            if not task.began and task in share.waiting:
                share.waiting.remove(task)
                self._forget_if_idle(tenant)
            raise
        if error:
            raise error
        return cast(T, value)

    def _has_served_before(self) -> bool:
        request = asyncio.current_task()
        assert request
        is_known = request in self._served
        self._served.add(request)
        return is_known

    def is_stuck(self, seconds: float) -> bool:
        """Say whether a tenant's turns are all taken, and none has begun or ended for so long."""
        is_full = len(self._running) >= self._tenant_width
        return is_full and time.monotonic() - self._moved_at > seconds

    def _forget_if_idle(self, tenant: str) -> None:
        share = self._shares[tenant]
        if not (share.running or share.waiting):
            del self._shares[tenant]

    def _dispatch(self) -> None:
        while True:
            shares = self._shares.values()
            ready = [s for s in shares if s.waiting and s.running < self._tenant_width]
            self._is_contested = bool(ready)
            if not ready or len(self._running) >= self._width:
                return
            share = min(ready, key=lambda share: (share.running, share.seconds))
            task = share.waiting.popleft()
            share.running += 1
            self._running.add(task)
            task.began = self._moved_at = time.monotonic()
            if task.resume:
                task.resume.set()
            else:
                self._threads.start(functools.partial(self._work, task))

    def _end_turn(self, task: _Task) -> None:
        share, self._moved_at = self._shares[task.tenant], time.monotonic()
        share.seconds += self._moved_at - task.began
        share.running -= 1
        self._running.remove(task)

    def _wait_again(self, task: _Task) -> None:
        self._end_turn(task)
        self._shares[task.tenant].waiting.appendleft(task)
        self._dispatch()

    def _finish(self, task: _Task, value: Any, error: BaseException | None) -> None:
        self._end_turn(task)
        self._forget_if_idle(task.tenant)
        if not task.result.done():
            # Not `set_exception`: the future would keep the traceback, and so the whole body.
            task.result.set_result((value, error))
        self._dispatch()

    # The methods below run on the pool's threads.

    def _work(self, task: _Task) -> None:
        value: Any = None
        error: BaseException | None = None
        try:
            value = task.call(task)
        except BaseException as raised:
            error = raised
            # A coroutine cannot raise StopIteration, and the others would end a task or the loop.
            if isinstance(raised, StopIteration) or not isinstance(raised, Exception):
                error = RuntimeError(repr(raised))
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._finish, task, value, error)

    def _call(self, function: Callable[..., T], arguments: tuple[Any, ...], task: _Task) -> T:
        BETWEEN_PIECES.set(functools.partial(self._between_pieces, task))
        task.piece_began = time.monotonic()
        if self._rests:
            LARGE_WORK.add(task)
        try:
            return function(*arguments)
        finally:
            BETWEEN_PIECES.set(None)  # it makes a cycle with the task, which holds the whole body
            LARGE_WORK.discard(task)
            self._rest(task)

    def _rest(self, task: _Task) -> None:
        if self._rests:
            seconds = time.monotonic() - task.piece_began
            self._rests.after(seconds, task.request, self._shares[task.tenant])
            task.piece_began = time.monotonic()

    def _between_pieces(self, task: _Task) -> None:
        self._rest(task)
        is_due = self._is_contested and time.monotonic() - task.began > _TURN_SECONDS
        if is_due and not task.result.cancelled():
            task.resume = threading.Event()
            self._loop.call_soon_threadsafe(self._wait_again, task)
            task.resume.wait()
            task.piece_began = time.monotonic()
        if task.result.cancelled():
            raise _Abandoned


class _Threads:
    """Starts a thread whenever none is idle. They are daemons, since a hook may never return."""

    def __init__(self) -> None:
        self._calls: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._idle, self._count = threading.Semaphore(0), 0

    def start(self, call: Callable[[], None]) -> None:
        self._calls.put(call)
        if not self._idle.acquire(blocking=False):
            self._count += 1
            threading.Thread(target=self._serve, name="slotwise-pool", daemon=True).start()

    def _serve(self) -> None:
        while call := self._calls.get():
            call()
            del call  # or its request would stay in memory while this thread waits
            self._idle.release()

    def close(self) -> None:
        for _ in range(self._count):
            self._calls.put(None)


class FairPool:
    def __init__(self) -> None:
        self._threads = _Threads()
        half = min(max(int(machine.cores()) // 2, 1), 8)  # the engine needs the other cores
        self._rests = _Rests()
        large = [Lane(self._threads, half + 1, half, self._rests) for _ in _SIZES]
        self._by_size = [self.lane(8, 4), *large]

    def note_request(self, task: "asyncio.Task[Any]", size: int) -> None:
        """Let large work rest while this request is new, if it is small."""
        if size <= _SIZES[0]:
            self._rests.newest = (task, time.monotonic())

    def lane(self, width: int, tenant_width: int) -> Lane:
        return Lane(self._threads, width, tenant_width)

    def sized(self, size: int) -> Lane:
        """Return the lane for work on this many bytes or pixels."""
        return self._by_size[bisect.bisect_left(_SIZES, size)]

    def close(self) -> None:
        self._threads.close()
