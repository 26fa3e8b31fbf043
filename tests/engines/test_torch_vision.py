import asyncio
from unittest import mock

import pytest

from slotwise.engines.torch import vision
from tests.support import pictures
from tests.support.deployments import deploy
from tests.support.pictures import chat, draw, ids

pytestmark = pytest.mark.slow
RED, BLUE = draw("red"), draw("blue", "rectangle")


async def test_pictures_text_and_adapters_share_a_batch(tmp_path):
    base = pictures.build(tmp_path / "base", "llava")
    adapter = pictures.build_adapter(base, tmp_path / "a")
    cases = [(name, shown) for name in ("", "a") for shown in ([RED], [BLUE], [BLUE, RED], [])]
    references = {"": pictures.load(base), "a": pictures.load(base, adapter)}
    expected = [pictures.reference(references[name], base, *shown) for name, shown in cases]
    assert len(set(map(tuple, expected))) > 4
    options = {"max_num_batched_tokens": 7, "limit_mm_per_prompt": "image=2"}
    async with deploy(tmp_path / "model", "torch", base, {"a": adapter}, **options) as local:
        bad = [chat(b"broken"), chat(RED, RED, RED)]
        good = [chat(*shown, adapter_id=name, stream=bool(name)) for name, shown in cases]
        answers = await asyncio.gather(*map(local.ask, bad + good))
    assert [answer.status for answer in answers[:2]] == [400] * 2
    assert "option.limit_mm_per_prompt" in answers[1].error
    assert list(map(ids, answers[2:])) == expected


async def test_a_model_whose_pictures_attend_both_ways_serves_only_text(tmp_path):
    base = pictures.build(tmp_path / "base", "gemma3")
    async with deploy(tmp_path / "model", "torch", base, {}) as local:
        refused, served = await asyncio.gather(local.ask(chat(RED)), local.ask(chat()))
    assert refused.status == 400 and "images are refused: gemma3" in refused.error
    assert ids(served) == pictures.reference(pictures.load(base), base)


async def test_the_prefix_cache_tells_pictures_apart(tmp_path):
    base = pictures.build(tmp_path / "base", "llava")
    text, reference = "Describe it at some length, and leave nothing out.", pictures.load(base)
    shown = [RED, BLUE, RED]
    async with deploy(tmp_path / "model", "torch", base, {}) as local:
        with mock.patch.object(vision, "embed", wraps=vision.embed) as embed:
            answers = [await local.ask(chat(picture, text=text)) for picture in shown]
    assert list(map(ids, answers)) == [
        pictures.reference(reference, base, picture, text=text) for picture in shown
    ]
    usages = [answer.records[-1]["usage"] for answer in answers]
    assert ["prompt_tokens_details" in usage for usage in usages] == [False, False, True]
    assert embed.call_count == 2
