"""The engine as admission and the adapters see it: whichever one the supervisor has now."""

from collections.abc import Callable
from typing import Any

import numpy as np

from slotwise.common.types import Json
from slotwise.protocol.chat import Conversation
from slotwise.protocol.engine import (
    Adapter,
    BaseLayers,
    Engine,
    EngineInfo,
    RenderChat,
    RenderedChat,
    Sequence,
    Sink,
)
from slotwise.service.supervisor import Supervisor


class SupervisedEngine(Engine):
    def __init__(self, supervisor: Supervisor, info: EngineInfo) -> None:
        self.supervisor, self.info = supervisor, info

    @property
    def layers(self) -> BaseLayers | None:  # type: ignore[override]
        return self.supervisor.engine.layers

    @property
    def render_chat(self) -> RenderChat | None:  # type: ignore[override]
        return self.supervisor.engine.render_chat

    @property
    def add_parser(self) -> Callable[[Conversation, RenderedChat], None] | None:  # type: ignore[override]
        return self.supervisor.engine.add_parser

    def check(self, sequence: Sequence) -> None:
        self.supervisor.engine.check(sequence)

    def vet_adapter(self, adapter: Adapter) -> None:
        self.supervisor.engine.vet_adapter(adapter)

    def spell_bad_words(self, words: list[str]) -> list[list[int]] | None:
        return self.supervisor.engine.spell_bad_words(words)

    def response_object(self, reply: Json) -> Any:
        return self.supervisor.engine.response_object(reply)

    async def generate(self, sequence: Sequence, sink: Sink) -> None:
        await self.supervisor.engine.generate(sequence, sink)

    async def pool(self, sequence: Sequence) -> np.ndarray:
        return await self.supervisor.engine.pool(sequence)

    async def load_adapter(self, adapter: Adapter) -> None:
        await self.supervisor.load_adapter(adapter)

    async def unload_adapter(self, adapter: Adapter) -> None:
        await self.supervisor.unload_adapter(adapter)

    async def check_health(self) -> None:
        await self.supervisor.check_health()

    async def close(self) -> None:
        await self.supervisor.close()
