"""Long sequences that hold every place do not keep another tenant out."""

import asyncio

import pytest

from tests.support import models
from tests.support.client import lmi
from tests.support.deployments import deploy
from tests.support.local import until

LENGTH, PAUSES = 450, "slotwise_sequences_resumed_total"
OPTIONS = {"max_num_seqs": 4, "tenant_header": "team"}


def lengths(service):
    return [len(output.ids) for each in service.service.exchanges for output in each.outputs]


def longest(service):
    return max(lengths(service), default=0)


async def crowd(service, count=10, **fields):
    body = lmi("Hello", LENGTH, True, min_tokens=LENGTH, **fields)
    answers = [service.start(body, {"team": "a"})[1] for _ in range(count)]
    places = min(count, OPTIONS["max_num_seqs"])
    await until(lambda: sum(length > 2 for length in lengths(service)) >= places)
    return answers


@pytest.mark.parametrize(
    "engine", ["torch", pytest.param("vllm", marks=[pytest.mark.vllm, pytest.mark.long])]
)
async def test_a_quiet_tenant_is_served_first_and_the_paused_tokens_stay(tiny, tmp_path, engine):
    async with deploy(tmp_path, engine, tiny.base, {"a": tiny.a}, **OPTIONS) as service:
        long = await crowd(service, adapter_id="a")
        quiet = await service.ask(lmi("Hi", 4), {"team": "b"})
        assert not any(answer.done() for answer in long)
        answers = await asyncio.gather(*long)
        assert 1 <= service.metric(PAUSES, reason="pause") <= 2
    assert quiet.ids == models.reference(tiny.base, "Hi", 4)
    expected = models.reference(tiny.base, "Hello", LENGTH, tiny.a, min_new_tokens=LENGTH)
    assert [answer.ids for answer in answers] == [expected] * len(answers)


async def test_a_long_sequence_gives_up_the_only_adapter_slot(tiny, tmp_path):
    adapters = {"a": tiny.a, "b": tiny.b}
    async with deploy(tmp_path, "torch", tiny.base, adapters, **OPTIONS, max_loras=1) as service:
        (long,) = await crowd(service, 1, adapter_id="a")
        quiet = await service.ask(lmi("Hi", 4, adapter_id="b"), {"team": "b"})
        assert not long.done() and quiet.ids == models.reference(tiny.base, "Hi", 4, tiny.b)
        expected = models.reference(tiny.base, "Hello", LENGTH, tiny.a, min_new_tokens=LENGTH)
        assert (await long).ids == expected


@pytest.mark.parametrize("fields", [{"presence_penalty": 1}, {"do_sample": True, "seed": 1}])
async def test_a_sequence_whose_tokens_would_change_is_never_paused(tiny, tmp_path, fields):
    async with deploy(tmp_path, "torch", tiny.base, {}, **OPTIONS) as service:
        long = await crowd(service, 4, **fields)
        await asyncio.gather(service.ask(lmi("Hi", 4), {"team": "b"}), *long)
        assert not service.metric(PAUSES, reason="pause")


async def test_one_request_of_32_choices_does_not_keep_another_tenant_out(tiny, tmp_path):
    body = {"prompt": "Hello", "n": 32, "max_tokens": LENGTH, "ignore_eos": True, "temperature": 1}
    async with deploy(tmp_path, "torch", tiny.base, {}, **OPTIONS) as service:
        service.start(body, {"team": "a"})
        await until(lambda: longest(service) > 2)
        quiet = await service.ask(lmi("Hi", 1), {"team": "b"})
        assert longest(service) < LENGTH // 2
    assert quiet.ids == models.reference(tiny.base, "Hi", 1)
