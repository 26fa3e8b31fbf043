"""Sends generated requests to a real engine, beside a stream whose tokens are known."""

import asyncio
import json
import traceback
from collections import Counter
from unittest import mock

import hypothesis
from hypothesis import strategies as st

from tests.fuzz import oracle
from tests.fuzz.requests import requests
from tests.fuzz.seeding import seeded
from tests.support import models
from tests.support.client import lmi
from tests.support.well_typed import assert_well_typed

HANG_SECONDS = 180
NEIGHBOUR = "The neighbour"
NEIGHBOUR_TOKENS = 8


async def _try(local, batch, statuses):
    adapter = next(iter(local.sources), "")
    neighbour = await local.begun(lmi(NEIGHBOUR, NEIGHBOUR_TOKENS, True, adapter_id=adapter))
    answers = await asyncio.gather(*(local.ask(body) for _, body in batch))
    expected = models.reference(local.base, NEIGHBOUR, NEIGHBOUR_TOKENS, local.sources.get(adapter))
    assert "error" not in (await neighbour).records[-1], "the neighbour failed"
    assert (await neighbour).ids == expected, "the neighbour changed"
    for (prompt, body), answer in zip(batch, answers, strict=True):
        status = answer.status
        if status == 200 and "error" in answer.records[-1]:
            status = answer.records[-1]["error"]["code"]
        statuses[status] += 1
        assert status in (200, 400), answer
        if status == 200:
            oracle.check(local, prompt, body, answer)


async def search(local, seed, examples):
    """Run one seeded search, and return how many requests got each status."""
    loop, statuses, generate = asyncio.get_running_loop(), Counter(), local.engine.generate

    def checked(sequence, sink):
        assert_well_typed(sequence, local.engine.info)
        return generate(sequence, sink)

    @seeded(seed, examples)
    @hypothesis.given(st.lists(requests(local), min_size=1, max_size=6))
    def run(batch):
        try:
            attempt = asyncio.run_coroutine_threadsafe(_try(local, batch, statuses), loop)
            attempt.result(HANG_SECONDS)
        except BaseException as error:
            failures.append((error, batch))
            raise

    failures = []
    with mock.patch.object(local.engine, "generate", checked):
        try:
            await asyncio.to_thread(run)
        except BaseException:
            if not failures:
                raise
    if failures:  # the first, since Hypothesis runs a failing case again
        error, batch = failures[0]
        shown = "\n".join(_briefly(body) for _, body in batch)
        place = traceback.extract_tb(error.__traceback__)[-1]
        where = f"{place.name}, line {place.lineno}"
        raise AssertionError(f"seed {seed}: {error!r} in {where}, with:\n{shown}") from None
    return statuses


def _briefly(body):
    def cut(value):
        text = json.dumps(value)
        return text if len(text) < 80 else f"{text[:40]}... ({len(value)} items)"

    return ", ".join(f"{name}={cut(value)}" for name, value in body.items())
