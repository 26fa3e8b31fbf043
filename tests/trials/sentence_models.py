"""The long search for a sentence-transformers model that is served with a wrong result."""

import os
import random
import time
from collections import Counter

import pytest

from tests.fuzz.sentence_models import search

MINUTES = float(os.environ.get("SLOTWISE_FUZZ_MINUTES") or 10)


@pytest.mark.timeout(0)
async def test_every_model_gives_the_librarys_result_or_is_refused(tmp_path, capsys):
    outcomes, end = Counter(), time.monotonic() + 60 * MINUTES
    while time.monotonic() < end:
        outcomes += await search(tmp_path, random.randrange(2**32), examples=100)
    with capsys.disabled():
        print(f"\nsentence-transformers models: {dict(outcomes)}")
    assert outcomes["served"] and outcomes["refused"]
