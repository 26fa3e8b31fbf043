"""Hypothesis for checks that share a service, which must stay on its own event loop."""

import asyncio

import hypothesis

HANG_SECONDS = 60


async def for_all(strategy, check, examples):
    """Await `check(example)` for each example. Hypothesis drives it from another thread."""
    loop = asyncio.get_running_loop()

    @hypothesis.settings(max_examples=examples)
    @hypothesis.given(strategy)
    def run(example):
        asyncio.run_coroutine_threadsafe(check(example), loop).result(HANG_SECONDS)

    await asyncio.to_thread(run)
