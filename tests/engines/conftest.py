import asyncio
import sys
import uuid

import pytest

from slotwise import engines
from slotwise.common.context import RequestContext
from slotwise.protocol.engine import Sampling, Sequence
from slotwise.service.resuming import resumed
from slotwise.settings import load
from tests.support import models, trtllm
from tests.support.servers import write_model_dir


def sequence(prompt, count=8, options=(), **fields):
    """`options` are those of Sampling; the other keywords are the Sequence's."""
    ids = models.ids_of(prompt) if isinstance(prompt, str) else prompt
    key, options = uuid.uuid4().hex, dict(options)
    options.update(
        {n: fields.pop(n) for n in ("temperature", "seed", "bad_word_ids") if n in fields}
    )
    own = {name: options.pop(name) for name in list(options) if name not in Sampling.__slots__}
    sampling = Sampling(**options, engine_options=own)
    return Sequence(key, RequestContext(key), ids, count, sampling, **fields)


async def steps_of(engine, one):
    steps = []
    await engine.generate(one, steps.append)
    while steps[-1].yields:
        output = [token for step in steps for token in step.token_ids]
        await engine.generate(resumed(one, output), steps.append)
    return steps


async def endless(engine):
    """Start a long request, and return its task once it has a token."""
    begun = asyncio.Event()
    long = sequence("Hi", 500, options={"ignore_eos": True})
    task = asyncio.create_task(engine.generate(long, lambda _: begun.set()))
    task.add_done_callback(lambda _: begun.set())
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
