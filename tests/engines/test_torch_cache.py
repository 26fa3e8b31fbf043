"""The torch engine's cache: its blocks, the prefixes that it keeps, and preemption."""

import asyncio
import math
import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from slotwise.engines.torch import attention
from slotwise.engines.torch.blocks import BLOCK, Blocks, next_key
from slotwise.engines.torch.cache import PagedCache, Ragged
from slotwise.protocol.engine import Adapter
from tests.engines.conftest import sequence, steps_of, tokens_of
from tests.engines.test_torch import running
from tests.support import models
from tests.support.client import wire_tensor
from tests.support.deployments import deploy

CPU = torch.device("cpu")
ACTIONS = st.lists(
    st.one_of(
        st.tuples(st.just("join"), st.integers(1, 90), st.integers(0, 2)),
        st.tuples(st.just("drop"), st.integers(0, 9), st.none()),
        st.tuples(st.just("decode"), st.sampled_from([1, 2, 20]), st.none()),
    ),
    max_size=25,
)


def keys_of(tokens):
    keys = [b""]
    for start in range(0, len(tokens) - BLOCK + 1, BLOCK):
        keys.append(next_key(keys[-1], tokens[start : start + BLOCK]))
    return keys[1:]


def check_a_pass(cache, rows, most_padding):
    """Store the tokens that each row lacks as its keys, and read back what each one may see."""
    counts = [len(tokens) - table.length for table, tokens in rows]
    mask, positions = cache.prepare([table for table, _ in rows], counts, CPU)
    expected = [
        tokens[: at + 1] for table, tokens in rows for at in range(table.length, len(tokens))
    ]
    new = torch.tensor([tokens[-1] for tokens in expected], dtype=torch.float32).view(-1, 1, 1, 1)
    keys, values = cache.for_model.update(new, -new, 0)
    groups = keys.groups() if isinstance(keys, Ragged) else [(cache.groups[0], keys, values)]
    seen = []
    for group, keys, values in groups:
        assert torch.equal(values, -keys)
        own = attention._group_mask(mask[:, None, None].bool(), group.rows, keys).flatten(0, 2) == 0
        keys = keys[:, 0, :, 0]
        if len(keys) == len(own):
            assert not keys[~own].any() and (~own).sum() <= most_padding
        seen += [line[kept].tolist() for line, kept in zip(keys.expand_as(own), own, strict=True)]
    assert seen == expected
    assert positions.tolist() == [[len(tokens) - 1] for tokens in expected]
    for table, tokens in rows:
        table.length = len(tokens)
        cache.blocks.publish(table, keys_of(tokens))


@settings(max_examples=150)
@given(ACTIONS, st.sampled_from([0, 30, math.inf]))
def test_each_row_sees_its_own_tokens_and_nothing_else(actions, most_padding):
    blocks, rows, chance = Blocks(4000, kept_tokens=128), [], random.Random(0)
    cache, empty = PagedCache(blocks, 1, most_padding), blocks.room
    for action, value, topic in actions:
        if action == "join":  # rows with one topic begin alike
            tokens = [1000 * topic + at + 1 for at in range(value)]
            table = blocks.open(blocks.find(keys_of(tokens[:-1])), value)
            rows.append((table, tokens))
            check_a_pass(cache, rows[-1:], most_padding)
        elif action == "drop" and rows:
            blocks.close(rows.pop(value % len(rows))[0])
        for _ in range(value if action == "decode" and rows else 0):
            rows.sort(key=lambda row: -len(row[1]))
            for table, tokens in rows:
                tokens.append(chance.randrange(1, 9999))
                blocks.extend(table, len(tokens))
            check_a_pass(cache, rows, most_padding)
        assert blocks.room == empty - len({block for table, _ in rows for block in table.blocks})


async def cached_and_tokens(engine, one):
    steps = [step for step in await steps_of(engine, one) if step.token_ids]
    return steps[0].cached_tokens, [step.token_ids[0] for step in steps]


async def test_a_prefix_is_shared_only_within_one_adapter_and_salt(tiny, tmp_path):
    first = random.Random(0).choices(range(256), k=40)
    second = first + models.reference(tiny.base, first, 12, min_new_tokens=12) + [7, 8, 9]
    # The last one is the name "a" registered again, with other weights.
    a, b = Adapter("a", "a1", 1, tiny.a), Adapter("a", "a2", 2, tiny.b)
    cases = [
        (first, {}, 0),
        (second, {}, 48),  # its own answer is a part of the prefix
        (second[:48], {}, 32),  # the last token is always computed
        ([1, *second[1:]], {}, 0),
        (second, {"cache_salt": "x"}, 0),
        (second, {"cache_salt": "x"}, 48),
        (second, {"adapter": a}, 0),
        (second, {"adapter": a}, 48),
        (second, {"adapter": b}, 0),
        (second, {"prompt_logprobs": 0}, 0),
    ]
    async with running(tmp_path, tiny.base) as engine:
        await asyncio.gather(engine.load_adapter(a), engine.load_adapter(b))
        for prompt, fields, cached in cases:
            path = fields["adapter"].path if "adapter" in fields else None
            expected = models.reference(tiny.base, prompt, 12, path, min_new_tokens=12)
            one = sequence(prompt, 12, {"min_tokens": 12}, **fields)
            assert await cached_and_tokens(engine, one) == (cached, expected)


@pytest.mark.parametrize(("caching", "details"), [("true", {"cached_tokens": 32}), ("false", None)])
async def test_usage_reports_cached_tokens(tiny, tmp_path, caching, details):
    body = {"prompt": list(range(40)), "max_tokens": 1}
    async with deploy(tmp_path, "torch", tiny.base, {}, enable_prefix_caching=caching) as local:
        await local.ask(body)
        usage = (await local.ask(body)).records[-1]["usage"]
    assert usage.get("prompt_tokens_details") == details


async def test_a_setting_lets_tenants_share_the_cache(tiny, tmp_path):
    body = {"prompt": list(range(40)), "max_tokens": 1}
    options = {"tenant_header": "tenant", "share_prefix_cache": "true"}
    async with deploy(tmp_path, "torch", tiny.base, {}, **options) as local:
        await local.ask(body, {"tenant": "red"})
        usage = (await local.ask(body, {"tenant": "blue"})).json["usage"]
    assert usage["prompt_tokens_details"] == {"cached_tokens": 32}


async def test_the_oldest_prefix_makes_way_and_the_cache_keeps_its_bound(tiny, tmp_path):
    prompts = [[topic] * 49 for topic in range(9)]
    async with running(tmp_path, tiny.base, max_batch_total_tokens=128) as engine:
        for prompt in prompts:
            await tokens_of(engine, sequence(prompt, 1))
        hits = [(await cached_and_tokens(engine, sequence(prompts[at], 1)))[0] for at in (8, 0)]
        assert engine.batch._blocks.slots == 128 + BLOCK  # and the block of zeros
    assert hits == [48, 0]


@pytest.mark.parametrize("caching", ["true", "false"])
async def test_rows_that_outgrow_the_cache_are_preempted_and_lose_nothing(tiny, tmp_path, caching):
    fixed = {"max_tokens": 100, "min_tokens": 100, "return_token_ids": True}
    greedy, seeded = {**fixed, "temperature": 0}, {**fixed, "temperature": 1, "seed": 3}
    embeds = wire_tensor(models.embeddings(tiny.base, "Three"))
    bodies = [
        {"prompt": "One", **greedy},
        {"prompt": "Two", "adapter": "a", **greedy},
        {"prompt": "", "prompt_embeds": embeds, **greedy},
        {"prompt": "Four", "prompt_logprobs": 0, **greedy},
        {"prompt": "Five", **seeded},
    ]
    options = {"max_batch_total_tokens": 192, "max_num_batched_tokens": 24}
    options["enable_prefix_caching"] = caching
    async with deploy(tmp_path, "torch", tiny.base, {"a": tiny.a}, **options) as local:
        model, sizes = local.engine.batch._model, []
        decode = model.decode
        model.decode = lambda cache, tables, tokens: (
            sizes.append((len(tables), BLOCK * len({b for t in tables for b in t.blocks})))
            or decode(cache, tables, tokens)
        )
        answers = await asyncio.gather(*map(local.ask, bodies), local.ask(bodies[-1]))
        alone = await local.ask(bodies[-1])
    *choices, alone = (answer.records[-1]["choices"][0] for answer in [*answers, alone])
    assert [choice["token_ids"] for choice in choices] == [
        *(
            models.reference(tiny.base, text, 100, path, min_new_tokens=100)
            for text, path in (("One", None), ("Two", tiny.a), ("Three", None), ("Four", None))
        ),
        *[alone["token_ids"]] * 2,
    ]
    assert len(choices[3]["prompt_logprobs"]) == len(models.ids_of("Four"))
    # Only one would run at a time if each reserved its whole length.
    assert max(rows for rows, _ in sizes) > 2 and max(tokens for _, tokens in sizes) <= 192


@pytest.mark.parametrize(
    ("family", "changes", "options", "splits"),
    [
        ("llama", {}, {}, True),
        (
            "qwen2",
            {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1},
            {},
            True,
        ),
        ("llama", {}, {"attn_implementation": "eager"}, False),
        ("gptj", {"rotary_dim": 16}, {}, None),  # older releases give it attention code of its own
    ],
)
async def test_short_rows_beside_a_long_one(tmp_path, family, changes, options, splits):
    base, chance = models.build(tmp_path / "m", family, **changes), random.Random(0)
    prompts = [chance.choices(range(256), k=length) for length in (400, 3, 20, 130, 9)]
    async with running(tmp_path, base, max_num_batched_tokens=512, **options) as engine:
        cache, groups = engine.batch._cache, set()

        def run(prompt):
            one = sequence(prompt, 20, options={"min_tokens": 20})
            tokens = []

            def sink(step):
                tokens.extend(step.token_ids)
                groups.add(len(cache.groups))

            return tokens, engine.generate(one, sink)

        answers, work = zip(*map(run, prompts), strict=True)
        await asyncio.gather(*work)
    assert list(answers) == [models.reference(base, p, 20, min_new_tokens=20) for p in prompts]
    assert splits in (None, max(groups) > 1)


async def test_a_prompt_for_which_memory_runs_out_fails_alone(tiny, tmp_path, monkeypatch):
    def new_empty(tensor, slots, *rest):
        if slots > 300:
            raise torch.OutOfMemoryError("out of memory")
        return torch.empty(slots, *rest, dtype=tensor.dtype)

    async with running(tmp_path, tiny.base) as engine:
        monkeypatch.setattr(torch.Tensor, "new_empty", new_empty)
        short = [sequence("Hi", 60, {"min_tokens": 60}) for _ in range(2)]
        before, long, after = await asyncio.gather(
            *(tokens_of(engine, one) for one in (short[0], sequence([7] * 400), short[1])),
            return_exceptions=True,
        )
    assert "out of memory" in str(long)
    assert before == after == models.reference(tiny.base, "Hi", 60, min_new_tokens=60)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
async def test_rows_that_share_a_prefix_are_not_all_copied_at_once(tiny, tmp_path, attention):
    prompt, copied = [7] * 97, []
    options = {"max_batch_total_tokens": 400, "attn_implementation": attention}
    async with running(tmp_path, tiny.base, **options) as engine:
        cache = engine.batch._cache
        prepare = cache.prepare

        def noting(*arguments):
            prepared = prepare(*arguments)
            copied.extend(group.slots.numel() for group in cache.groups)
            return prepared

        cache.prepare = noting
        ones = [sequence(prompt, 12, {"min_tokens": 12}) for _ in range(8)]
        answers = await asyncio.gather(*(tokens_of(engine, one) for one in ones))
    assert answers == [models.reference(tiny.base, prompt, 12, min_new_tokens=12)] * 8
    assert 2 * len(prompt) < max(copied) <= 400 + BLOCK
