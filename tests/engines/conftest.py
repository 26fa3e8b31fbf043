import asyncio
import sys
import uuid

import pytest

from slotwise import engines
from slotwise.common.context import RequestContext
from slotwise.protocol.engine import Sequence
from slotwise.settings import load
from tests.support import models, trtllm
from tests.support.servers import write_model_dir


def request(prompt, count=8, **fields):
    ids = models.ids_of(prompt) if isinstance(prompt, str) else prompt
    key = uuid.uuid4().hex
    return Sequence(key, RequestContext(key), ids, count, **fields)


async def steps_of(engine, one):
    steps = []
    await engine.generate(one, steps.append)
    return steps


async def endless(engine):
    """Start a long request, and return its task once it has a token."""
    begun = asyncio.Event()
    long = request("Hi", 500, options={"ignore_eos": True})
    task = asyncio.create_task(engine.generate(long, lambda _: begun.set()))
    await begun.wait()
    return task


async def tokens_of(engine, one):
    return [token for step in await steps_of(engine, one) for token in step.token_ids]


async def start_engine(folder, model, **options):
    model_dir = write_model_dir(folder, "rolling", model_id=model, **options)
    return await engines.load(load.for_native_host(model_dir, {}))


@pytest.fixture(scope="module")
def tensorrt_llm():
    """Put the double on the path, unless the real package is under test."""
    with pytest.MonkeyPatch.context() as patch:
        if not trtllm.REAL:
            patch.syspath_prepend(trtllm.DOUBLE)
        import tensorrt_llm

        yield tensorrt_llm
    for name in [
        name for name in sys.modules if name.startswith(("tensorrt_llm", "slotwise.engines.trtllm"))
    ]:
        if not trtllm.REAL:
            del sys.modules[name]
