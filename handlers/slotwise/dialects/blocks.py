"""Renders a reply that is a list of blocks: reasoning, text and tool calls, in their order.

One block is open at a time. A whole reply is made of the same blocks as its stream would be.
"""

import uuid
from abc import ABC, abstractmethod
from collections import abc
from dataclasses import dataclass, field
from typing import Literal

from slotwise.common.errors import RequestError
from slotwise.common.types import Json
from slotwise.protocol.events import (
    Events,
    Output,
    ReasoningDelta,
    TextDelta,
    ToolArgumentsDelta,
    ToolCallStart,
)
from slotwise.wire.framing import Framing, compact, spaced


@dataclass(slots=True)
class Block:
    kind: Literal["reasoning", "text", "call"]
    index: int
    call: ToolCallStart | None = None
    key: str = field(default_factory=lambda: uuid.uuid4().hex[:24])  # to make its ids from
    parts: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.parts)


class BlockRenderer(ABC):
    """Each method that returns a list gives a stream's events, which are named by their `type`."""

    wants_every_token = True

    def __init__(self, framing: Framing) -> None:
        self._framing, self.content_type = framing, framing.content_type
        self.streams = framing.streams
        self.blocks: list[Block] = []
        self._has_begun = self.has_ended = False

    @abstractmethod
    def began(self, output: Output) -> list[Json]: ...

    @abstractmethod
    def opened(self, block: Block) -> list[Json]: ...

    @abstractmethod
    def grew(self, block: Block, text: str) -> list[Json]: ...

    @abstractmethod
    def closed(self, block: Block, output: Output) -> list[Json]: ...

    @abstractmethod
    def ended(self, output: Output) -> list[Json]: ...

    @abstractmethod
    def failed(self, error: RequestError) -> list[Json]: ...

    @abstractmethod
    def whole(self, output: Output) -> Json: ...

    def encode(self, event: Json) -> bytes:
        return compact(event)

    def _write(self, events: list[Json]) -> bytes:
        framing = self._framing
        return b"".join(framing.named(e["type"], framing.record(self.encode(e))) for e in events)

    def _open(self, block: Block, output: Output) -> list[Json]:
        news = self.closed(self.blocks[-1], output) if self.blocks else []
        self.blocks.append(block)
        return news + self.opened(block)

    def record(self, output: Output, events: Events) -> bytes:
        news = [] if self._has_begun else self.began(output)
        self._has_begun = True
        for event in events:
            if type(event) is ToolCallStart:
                news += self._open(Block("call", len(self.blocks), event), output)
            elif isinstance(event, TextDelta | ReasoningDelta | ToolArgumentsDelta) and event.text:
                if type(event) is not ToolArgumentsDelta:
                    block_kind: Literal["reasoning", "text"]
                    block_kind = "text" if type(event) is TextDelta else "reasoning"
                    if not self.blocks or self.blocks[-1].kind != block_kind:
                        news += self._open(Block(block_kind, len(self.blocks)), output)
                self.blocks[-1].parts.append(event.text)
                if self.streams:
                    news += self.grew(self.blocks[-1], event.text)
        return self._write(news) if self.streams else b""

    def end(self, outputs: abc.Sequence[Output]) -> bytes:
        (output,), self.has_ended = outputs, True
        if not self.streams:
            # Not `compact`, since a call's arguments may hold an integer of any size.
            return self._framing.whole(spaced(self.whole(output)))
        news = self.closed(self.blocks[-1], output) if self.blocks else []
        return self._write(news + self.ended(output))

    def error(self, error: RequestError) -> bytes:
        framing, events = self._framing, self.failed(error)
        return b"".join(framing.named(e["type"], framing.error(self.encode(e))) for e in events)
