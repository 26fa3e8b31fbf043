"""Holds sequences inside an engine, so that a test decides when each ends."""

import asyncio

from tests.support.local import until


class Gate:
    """Lets each sequence into the engine and holds it there, until it is released by its prompt."""

    def __init__(self, engine):
        self.inside, self.order, self._generate = {}, [], engine.generate
        engine.generate = self._hold

    async def _hold(self, sequence, sink):
        name = bytes(sequence.token_ids[1:]).decode()
        self.order.append(name)
        self.inside[name] = asyncio.Event()
        try:
            await self.inside[name].wait()
            await self._generate(sequence, sink)
        finally:
            del self.inside[name]

    async def release(self, name):
        self.inside[name].set()
        await until(lambda: name not in self.inside)
