"""A closed loop of streaming clients, light enough to share two cores with what it measures."""

import asyncio
import json
import random
import time
from dataclasses import dataclass, field
from typing import Any

import uvloop

Json = dict[str, Any]
_WORDS = (
    "time year people way day thing world life hand part child eye place work week case".split()
)


def words(count: int, seed: int) -> str:
    return " ".join(random.Random(seed).choices(_WORDS, k=count))


@dataclass
class Seen:
    seconds: float = 0.0
    first_bytes: list[float] = field(default_factory=list)
    longest_gap: float = 0.0
    reads: int = 0
    replies: list[bytes] = field(default_factory=list)


class _Connection(asyncio.Protocol):
    """Keeps the bytes and reads none of them until the clock has stopped."""

    def __init__(self, seen: Seen) -> None:
        self._seen = seen

    def connection_made(self, transport: Any) -> None:
        self.transport = transport

    def send(self, request: bytes) -> "asyncio.Future[bytes]":
        self._parts: list[bytes] = []
        self._done: asyncio.Future[bytes] = asyncio.get_running_loop().create_future()
        self._remaining: int | None = None
        self._in_body, self._tail, self._last = False, b"", time.perf_counter()
        self.transport.write(request)
        return self._done

    def data_received(self, data: bytes) -> None:
        now = time.perf_counter()
        self._parts.append(data)
        self._seen.reads += 1
        if self._in_body:
            self._seen.longest_gap = max(self._seen.longest_gap, now - self._last)
        else:
            head, _, data = b"".join(self._parts).partition(b"\r\n\r\n")
            if not data:
                return
            self._in_body = True
            self._seen.first_bytes.append(now - self._last)
            if length := head.lower().partition(b"content-length:")[2]:
                self._remaining = int(length.split()[0])
        self._last, self._tail = now, (self._tail + data)[-7:]
        if self._remaining is not None:
            self._remaining -= len(data)
        if self._remaining == 0 or self._tail == b"\r\n0\r\n\r\n":
            self._done.set_result(b"".join(self._parts))

    def connection_lost(self, error: Exception | None) -> None:
        if not self._done.done():
            self._done.set_exception(ConnectionError("the server closed a connection"))


def request_bytes(body: Json | bytes, path: str = "/invocations") -> bytes:
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    head = f"POST {path} HTTP/1.1\r\nHost: bench\r\nContent-Type: application/json\r\n"
    return f"{head}Content-Length: {len(data)}\r\n\r\n".encode() + data


def drive(port: int, bodies: list[Json], streams: int, path: str = "/invocations") -> Seen:
    """Send every body, `streams` at a time, and fail unless each is answered 200."""
    seen, requests = Seen(), iter([request_bytes(body, path) for body in bodies])

    async def client() -> None:
        loop = asyncio.get_running_loop()
        _, connection = await loop.create_connection(lambda: _Connection(seen), "127.0.0.1", port)
        for request in requests:
            seen.replies.append(await connection.send(request))
        connection.transport.close()

    async def main() -> None:
        began = time.perf_counter()
        await asyncio.wait_for(
            asyncio.gather(*(client() for _ in range(min(streams, len(bodies))))), 900
        )
        seen.seconds = time.perf_counter() - began

    uvloop.run(main())
    for reply in seen.replies:
        if not reply.startswith(b"HTTP/1.1 200") or b'"error"' in reply:
            raise RuntimeError(f"a request failed: {reply[:200]!r} ... {reply[-300:]!r}")
    return seen
