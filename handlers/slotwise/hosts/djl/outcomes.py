"""Tells `slotwise adapters` what became of a change, which DJL's async mode does not.

DJL answers 200 and records the new source before the handler has looked at it. So the command asks
afterwards, with a request to /invocations that has the header `HEADER`, which a customer of
`on_caller` may not send. Its body maps each adapter's name to a source. The reply maps the name to
the reason for which that source is not serving, or to null. A caller must know the source.
"""

import asyncio
import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field

import orjson

from slotwise.adapters.registry import Registry
from slotwise.common.checks import mapping
from slotwise.common.errors import RequestError

HEADER = "x-slotwise-adapter-outcomes"
_MAX_BODY_BYTES = 1 << 20


@dataclass
class Change:
    src: str
    refusal: str | None = None
    done: asyncio.Event = field(default_factory=asyncio.Event)


class Outcomes:
    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._last: dict[str, Change] = {}

    @contextlib.contextmanager
    def changing(self, name: str, src: str) -> Iterator[Change]:
        """Keep the last change to each name. A removal has no `src`, and is not kept."""
        change = self._last[name] = Change(src)
        try:
            yield change
        finally:
            change.done.set()
            if not src and self._last.get(name) is change:
                del self._last[name]

    async def _problem(self, name: str, src: object) -> str | None:
        change = self._last.get(name)
        if change and change.src == src:
            await change.done.wait()
            if change.refusal:
                return change.refusal
        entry = self._registry.entries.get(name)
        if entry is None or src not in (entry.src, change.src if change else entry.src):
            return "the worker does not serve this source"
        return entry.failure.message if entry.failure else None

    async def answer(self, body: bytes) -> bytes:
        if len(body) > _MAX_BODY_BYTES:
            raise RequestError(f"the body is larger than {_MAX_BODY_BYTES} bytes", 413)
        try:
            sources = mapping("the body", orjson.loads(body))
        except orjson.JSONDecodeError as error:
            raise RequestError(f"the JSON is broken: {error}") from None
        problems = {name: await self._problem(name, src) for name, src in sources.items()}
        return orjson.dumps({"adapter_outcomes": problems})
