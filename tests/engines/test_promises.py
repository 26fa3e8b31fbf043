"""Requests and adapters that once killed an engine, or got another's weights, on real engines."""

import asyncio
import json
from unittest import mock

import numpy as np
import pytest
from prometheus_client import REGISTRY, Histogram

from slotwise.common.errors import RequestError
from tests.fuzz.peft_search import search_adapters
from tests.fuzz.search import search
from tests.support import models, overflowing
from tests.support.client import lmi
from tests.support.costly import CRASHING, SLOW
from tests.support.deployments import ENGINES, ON_GPU_RUNNER, ROUNDING, deploy
from tests.support.local import until


@pytest.fixture(scope="module", params=ENGINES)
async def deployed(request, wide, tmp_path_factory):
    folder = tmp_path_factory.mktemp("deployed")
    options = {"enable_abort": "true", "tenant_header": "tenant"}
    async with deploy(folder, request.param, wide.base, wide.adapters, **options) as local:
        yield local


async def beside_a_neighbour(local, body):
    neighbour = await local.begun(lmi("Neighbour", 10, True, adapter_id="a"))
    answer = await local.ask(body)
    assert (await neighbour).ids == models.reference(
        local.base, "Neighbour", 10, local.sources["a"]
    )
    return answer


def has_fixed_tables(local):
    return local.engine.info.name == "vllm" and ON_GPU_RUNNER


@pytest.mark.parametrize(
    ("options", "limit"),
    [
        ({"min_tokens": 2, "stop_token_ids": list(range(300, 497))}, 128),
        ({"min_tokens": 2, "stop_token_ids": list(range(300, 427))}, 128),  # and two end tokens
        ({"allowed_token_ids": [index % 256 for index in range(1497)]}, 1024),
        ({"bad_words": [f"w{index}" for index in range(129)]}, 128),
        ({"bad_words": ["x" * 600, "y" * 600]}, 1024),
    ],
)
async def test_what_overflows_a_samplers_table_is_refused_or_served(deployed, options, limit):
    answer = await beside_a_neighbour(deployed, lmi("Hi", 3, **options))
    if has_fixed_tables(deployed) or answer.status != 200:  # V1 has some of these limits too
        limit = deployed.engine.info.limits.items.get(list(options)[-1], limit)
        assert answer.status == 400 and f" is {limit}" in answer.error
        assert list(options)[-1] in answer.error
    else:
        assert len(answer.ids) == 3


@pytest.mark.parametrize(
    "options",
    [
        {"min_tokens": 2, "stop_token_ids": list(range(300, 426))},
        {"stop_token_ids": list(range(300, 426))},
        {"allowed_token_ids": list(range(256)) * 4},
        {"logit_bias": dict.fromkeys(range(1024), 1)},
    ],
)
async def test_what_just_fits_is_served(deployed, options):
    assert (await beside_a_neighbour(deployed, lmi("Hi", 3, **options))).ids


async def test_stop_tokens_that_overflow_only_with_the_end_tokens_hang_nothing(deployed):
    answer = await beside_a_neighbour(deployed, lmi("Hi", 3, stop_token_ids=list(range(300, 428))))
    assert answer.status == 200 or "the engine's limit is 126" in answer.error


@pytest.mark.parametrize("adapter", ["", "b", "head"])
async def test_a_prompt_is_scored_beside_adapters(deployed, adapter):
    prompt = models.ids_of("Score this prompt")
    body = {"prompt": prompt, "max_tokens": 1, "echo": True, "logprobs": 1, "adapter": adapter}
    head = await deployed.begun(lmi("Head", 10, True, adapter_id="head"))
    answer = await beside_a_neighbour(deployed, body)
    assert (await head).ids == models.reference(deployed.base, "Head", 10, deployed.sources["head"])
    info = deployed.engine.info
    if info.name == "vllm" and (adapter == "head" or "prompt_logprobs" in info.refusals):
        assert answer.status == 400 and "lm_head" in answer.error
        return
    expected = models.logprobs(deployed.base, prompt, deployed.sources.get(adapter))
    scores = answer.json["choices"][0]["logprobs"]["token_logprobs"][1:-1]
    wanted = [float(expected[at, token]) for at, token in enumerate(prompt[1:])]
    assert scores == pytest.approx(wanted, abs=2e-3)


async def test_options_that_leave_no_token_are_refused(deployed):
    for options in (
        {"allowed_token_ids": [models.EOS], "min_tokens": 3},
        {"allowed_token_ids": [65], "bad_words": ["A"]},
        {"allowed_token_ids": [65], "bad_words": ["AA"]},  # known only at the second token
    ):
        answer = await beside_a_neighbour(deployed, lmi("Hi", 4, **options))
        assert answer.status == 400 and "no token to choose" in answer.error


async def test_ignore_eos_does_not_carry_a_sequence_past_its_constraint(deployed):
    answer = await deployed.ask(lmi("Hi", 12, guided_choice=["yes", "no"], ignore_eos=True))
    assert answer.text in ("yes", "no")


async def test_the_generation_configs_top_k_of_minus_one_is_no_limit(deployed):
    body = {"prompt": "Hi", "max_tokens": 1, "n": 12, "temperature": 2, "return_token_ids": True}
    choices = (await deployed.ask({**body, "seed": 1})).json["choices"]
    assert len({choice["token_ids"][0] for choice in choices}) > 1


def _nested(key):
    return key.replace("model.model.layers", "model.model.language_model.layers")


def _changed_head(tensors):
    tensors["base_model.model.lm_head.base_layer.weight"][65] += 1
    return tensors


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda tensors: {_nested(key): one for key, one in tensors.items()}, "language_model"),
        (_changed_head, "replaces a base weight"),
    ],
)
async def test_an_adapter_that_would_apply_in_part_is_refused(deployed, tmp_path, change, words):
    folder = models.altered(deployed.sources["head"], tmp_path / "part", change)
    with pytest.raises(RequestError, match=words):
        await deployed.adapters.register("part", str(folder))
    assert (await deployed.ask(lmi("Hi", adapter_id="part"))).status == 404


async def test_adapters_on_the_embedding_and_head_equal_peft_in_a_mixed_batch(deployed):
    names = ["a", "head", "", "head"]
    answers = await asyncio.gather(*(deployed.ask(lmi("Hello", adapter_id=name)) for name in names))
    sources = [deployed.sources.get(name) for name in names]
    expected = [models.reference(deployed.base, "Hello", 8, source) for source in sources]
    assert [answer.ids for answer in answers] == expected


async def test_a_request_that_names_a_token_outside_the_model_reaches_no_engine(deployed):
    answer = await beside_a_neighbour(deployed, json.dumps(lmi([65, 2048])).encode())
    assert answer.status == 400 and "2047" in answer.error


def vllm_counts():
    names = (
        "vllm:generation_tokens_total",
        "vllm:request_generation_tokens_sum",
        "vllm:inter_token_latency_seconds_count",
    )
    samples = [sample for family in REGISTRY.collect() for sample in family.samples]
    return np.array([sum(s.value for s in samples if s.name == name) for name in names])


def latency_samples(registry):
    names = ("vllm:inter_token_latency_seconds_bucket", "vllm:inter_token_latency_seconds_sum")
    samples = [sample for family in registry.collect() for sample in family.samples]
    return {sample.labels.get("le"): sample.value for sample in samples if sample.name in names}


async def check_latency_histogram(deployed):
    """vLLM's must equal one that observes every token by itself."""
    before = latency_samples(REGISTRY)
    bounds = [float(bound) for bound in before if bound]
    expected = Histogram("vllm:inter_token_latency_seconds", "", buckets=bounds, registry=None)

    def record(scheduler, totals, **named):
        for seconds in totals.inter_token_latencies_iter if totals else ():
            expected.observe(seconds)

    manager = deployed.engine.llm.logger_manager
    loggers = [*manager.stat_loggers, mock.Mock(record=record)]
    with mock.patch.object(manager, "stat_loggers", loggers):
        await asyncio.gather(*(deployed.ask(lmi("Count", 8, min_tokens=8)) for _ in range(4)))
    added = {bound: value - before[bound] for bound, value in latency_samples(REGISTRY).items()}
    assert added["+Inf"] == 4 * 7
    assert added == pytest.approx(latency_samples(expected))


async def test_every_token_is_scored_and_counted_with_or_without_the_shortcut(deployed):
    adapter, prompt = deployed.sources["a"], models.ids_of("Count")
    tokens = models.reference(deployed.base, prompt, 6, adapter, min_new_tokens=6)
    expected = models.logprobs(deployed.base, prompt + tokens[:-1], adapter)[-6:].topk(2)

    async def check():
        body = lmi("Count", 6, True, adapter_id="a", min_tokens=6, top_n_tokens=2)
        tops = [record["top_tokens"] for record in (await deployed.ask(body)).records]
        assert [[token["id"] for token in top] for top in tops] == expected.indices.tolist()
        scores = [token["logprob"] for top in tops for token in top]
        assert scores == pytest.approx(expected.values.flatten().tolist(), abs=ROUNDING)

    await check()
    if deployed.engine.info.name != "vllm":
        return
    from slotwise.engines.vllm import compat

    shortcut = deployed.engine.shortcut
    for is_on in (shortcut.is_on, False):  # off is how a release that was not tried runs
        before = vllm_counts()
        with (
            mock.patch.object(shortcut, "is_on", is_on),
            mock.patch.object(compat, "_scored", wraps=compat._scored) as scored,
        ):
            await check()
        assert (vllm_counts() - before).tolist() == [6, 6, 5]
        assert bool(scored.call_count) == is_on and not shortcut._followed
    await check_latency_histogram(deployed)


async def test_a_short_seeded_search_finds_nothing(deployed):
    statuses = await search(deployed, seed=0, examples=20 if ON_GPU_RUNNER else 60)
    assert statuses[200] > 10 and statuses[400]


async def test_adapters_that_peft_saves_equal_peft_or_are_refused_by_name(deployed):
    outcomes = await search_adapters(deployed, seed=0, examples=10 if ON_GPU_RUNNER else 25)
    assert outcomes["served"] and outcomes["refused"]


async def test_a_pattern_that_would_freeze_the_engine_is_refused(deployed, tmp_path):
    folder = models.altered(deployed.sources["a"], tmp_path / "x", alpha_pattern={"(.*)*x": 8})
    with pytest.raises(RequestError, match="alpha_pattern"):
        await deployed.adapters.register("endless", str(folder))


async def test_an_adapters_own_template_and_end_token_apply(deployed, tmp_path):
    folder = models.altered(deployed.sources["a"], tmp_path / "own")
    expected = models.reference(deployed.base, list(b"Own Hello"), 8, folder)
    end = expected[4]
    (folder / "chat_template.jinja").write_text("Own {{ messages[0].content }}")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": end}))
    await deployed.adapters.register("own", str(folder))
    options = {"model": "own", "temperature": 0, "max_tokens": 8, "return_token_ids": True}
    answer = await deployed.ask({"messages": [{"role": "user", "content": "Hello"}], **options})
    await deployed.adapters.unregister("own")
    (choice,) = answer.json["choices"]
    assert choice["token_ids"] == expected[: expected.index(end) + 1]
    assert choice["finish_reason"] == "stop"


async def test_rank_and_alpha_patterns_are_applied_or_refused(deployed, tmp_path):
    patterns = {"rank_pattern": {"v_proj": 4}, "alpha_pattern": {r".*\.1\..*_proj": 40}}
    folder = models.build_adapter(deployed.base, tmp_path / "x", 5, **patterns)
    try:
        await deployed.adapters.register("patterned", str(folder))
    except RequestError as error:
        assert "this vLLM ignores its rank_pattern" in error.message  # as older releases do
        return
    answer = await deployed.ask(lmi("Hello", adapter_id="patterned"))
    await deployed.adapters.unregister("patterned")
    assert answer.ids == models.reference(deployed.base, "Hello", 8, folder)


async def test_a_request_that_overflows_fails_alone_and_spoils_no_cache(deployed, tmp_path):
    shared = "A system prompt that fills whole blocks of the cache. " * 3
    async with overflowing.registered(deployed, tmp_path, overflowing.at_one_token) as folder:
        for count in (1, 4):
            body = lmi(f"{shared}{overflowing.TOKEN}", count, adapter_id="overflowing")
            overflowing.assert_failed(await beside_a_neighbour(deployed, body))
            # These take the blocks that it freed, and those that it would have cached.
            others = [("Hi", ""), ("Hello", "a"), (shared, "overflowing")]
            sources = {**deployed.sources, "overflowing": folder}
            for prompt, name in others:
                answer = await deployed.ask(lmi(prompt, 3, adapter_id=name))
                assert answer.ids == models.reference(deployed.base, prompt, 3, sources.get(name))


async def test_a_prefix_that_overflows_for_one_request_serves_another_at_once(deployed, tmp_path):
    shared = "Both requests arrive together, and begin with these words. " * 3
    async with overflowing.registered(deployed, tmp_path, overflowing.at_one_token) as folder:
        prompts = (f"{shared}{overflowing.TOKEN}", shared)
        bodies = [lmi(prompt, 3, adapter_id="overflowing") for prompt in prompts]
        spoilt, sound = await asyncio.gather(*map(deployed.ask, bodies))
    overflowing.assert_failed(spoilt)
    assert sound.ids == models.reference(deployed.base, shared, 3, folder)


async def test_an_overflow_after_the_first_token_fails_the_request(deployed, tmp_path):
    async with overflowing.registered(deployed, tmp_path, overflowing.at_one_token):
        body = lmi("Hi", 8, adapter_id="overflowing", guided_choice=[f"ab{overflowing.TOKEN}cd"])
        overflowing.assert_failed(await beside_a_neighbour(deployed, body))


async def test_infinite_logits_fail_the_request(deployed, tmp_path):
    async with overflowing.registered(deployed, tmp_path, overflowing.at_the_head):
        body = lmi("Hi", 2, adapter_id="overflowing")
        overflowing.assert_failed(await beside_a_neighbour(deployed, body))


@pytest.mark.parametrize("fields", CRASHING + SLOW, ids=range(5))
async def test_a_constraint_that_would_crash_or_slow_the_engine_fails_alone(deployed, fields):
    answer = await beside_a_neighbour(deployed, lmi("Hi", 300, **fields))
    assert answer.status == 400 and answer.error.startswith(f"{next(iter(fields))} is refused: it")


async def test_a_tenant_hits_its_own_cached_prompt_and_nobody_elses(deployed):
    async def hits(tenant=None, **fields):
        body = {"prompt": "a private prompt " * 18, "max_tokens": 1, **fields}
        answer = await deployed.ask(body, {"tenant": tenant} if tenant else {})
        details = answer.json["usage"].get("prompt_tokens_details") or {}
        return bool(details.get("cached_tokens"))

    assert [await hits("red"), await hits("red")] == [False, True]
    assert not await hits("blue")
    assert not await hits()
    assert not await hits(cache_salt="red")
    assert not await hits("green", cache_salt="red")
    assert [await hits("red", model="a"), await hits("blue", model="a")] == [False, False]
    assert await hits("red", model="a")


async def test_a_large_ordinary_schema_is_served(deployed):
    address = {"type": "object", "properties": {"city": {"type": "string", "maxLength": 40}}}
    fields = {f"field{index}": {"$ref": "#/$defs/address"} for index in range(200)}
    schema = {"$defs": {"address": address}, "properties": fields, "required": list(fields)}
    answer = await deployed.ask(lmi("Hi", 3, guided_json={**schema, "type": "object"}))
    assert answer.text.startswith("{")


async def test_a_quiet_tenant_gets_the_engines_next_free_slot(deployed):
    """The engine queues the flood's spare sequences itself, and must put the quiet one first."""
    started, batch = [], deployed.engine.info.batch_size or deployed.service.settings.batch_size
    generate = deployed.engine.generate

    async def noting_starts(sequence, sink):
        def note(step):
            if step.token_ids and sequence not in started:
                started.append(sequence)
            return sink(step)

        await generate(sequence, note)

    with mock.patch.object(deployed.engine, "generate", noting_starts):
        long = lmi("Flood", 500, True, ignore_eos=True, adapter_id="a")
        flood = [deployed.start({**long, "request_id": f"f{i}"})[1] for i in range(3 * batch)]
        await until(lambda: len(started) == batch)
        _, quiet = deployed.start(lmi("Quiet", 2, adapter_id="b"))
        await until(lambda: deployed.metric("slotwise_tenant_running_sequences", tenant="b"))
        await asyncio.sleep(0.5)  # for it to reach the engine's own queue
        await deployed.ask({"abort": started[0].context.id})
        assert (await quiet).ids == models.reference(
            deployed.base, "Quiet", 2, deployed.sources["b"]
        )
        assert started[batch].context.adapter == "b"
        deployed.service.stop_all(RequestError("the test is over", 499))
        await asyncio.gather(*flood)
