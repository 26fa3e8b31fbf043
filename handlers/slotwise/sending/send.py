"""Sends requests, several at a time, on threads.

Unlike an executor's, a ThreadPool's threads are daemons, so Ctrl-C does not wait for slow replies.
"""

import collections
import queue
import time
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.pool import AsyncResult, ThreadPool
from typing import TypeVar

from slotwise.common.errors import LoadError
from slotwise.sagemaker.client import Client, RefusedError, Request
from slotwise.sending.replies import NO_ANSWER, Reply
from slotwise.settings.findings import masked

_AHEAD = 4  # times the concurrency, so that one slow reply does not stop the others
Item = TypeVar("Item")
Done = TypeVar("Done")


def send(client: Client, request: Request) -> Reply:
    """Return the whole reply. A refusal, or the lack of an answer, is a reply too."""
    began, first, parts = time.perf_counter(), 0.0, []
    try:
        for part in client.send(request):
            first = first or time.perf_counter() - began
            parts.append(part)
    except RefusedError as error:
        return Reply(error.status, error.body, retry_after=error.retry_after)
    except LoadError as error:
        return Reply(NO_ANSWER, masked("", error).encode())
    return Reply(200, b"".join(parts), time.perf_counter() - began, first)


def in_order(
    work: Callable[[Item], Done], items: Iterable[Item], concurrency: int
) -> Iterator[Done]:
    """Map `work` over `items` on threads, reading only a few items ahead."""
    pending: collections.deque[AsyncResult[Done]] = collections.deque()
    with ThreadPool(concurrency) as pool:
        for item in items:
            pending.append(pool.apply_async(work, (item,)))
            if len(pending) >= _AHEAD * concurrency:
                yield pending.popleft().get()
        while pending:
            yield pending.popleft().get()


def as_completed(
    work: Callable[[Item], Done], items: Iterable[Item], concurrency: int
) -> Iterator[Done]:
    """Map `work` over `items` on threads. At most `concurrency` are begun and not yet yielded."""
    finished: queue.SimpleQueue[Done | BaseException] = queue.SimpleQueue()

    def take() -> Done:
        result = finished.get()
        if isinstance(result, BaseException):
            raise result
        return result

    running = 0
    with ThreadPool(concurrency) as pool:
        for item in items:
            pool.apply_async(work, (item,), callback=finished.put, error_callback=finished.put)
            running += 1
            if running == concurrency:
                yield take()
                running -= 1
        for _ in range(running):
            yield take()
