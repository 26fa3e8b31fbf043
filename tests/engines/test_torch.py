"""The torch engine's own batch loop, against transformers' `generate`."""

import asyncio
import contextlib
import json
import random
import shutil

import pytest
import torch

from slotwise.common.errors import EngineDeadError, LoadError, RequestError
from slotwise.engines.torch import placement
from slotwise.engines.torch.choice import Chooser
from slotwise.engines.torch.sampling import Sampler
from slotwise.protocol.engine import Adapter
from slotwise.settings import load
from slotwise.settings.model import TorchOptions
from tests.engines.conftest import endless, sequence, start_engine, tokens_of
from tests.support import models
from tests.support.client import lmi
from tests.support.deployments import deploy
from tests.support.local import serving, until
from tests.support.servers import write_model_dir

FAMILIES = {
    "llama": {},
    "gpt2": {},
    "mistral": {"sliding_window": 8},
    "gemma2": {"sliding_window": 6, "query_pre_attn_scalar": 32, "tie_word_embeddings": False},
    "qwen2": {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1},
}


@contextlib.asynccontextmanager
async def running(folder, model, **options):
    engine = await start_engine(folder / "dir", model, llm_engine="torch", **options)
    try:
        yield engine
    finally:
        await engine.close()


@pytest.mark.parametrize("family", FAMILIES)
async def test_staggered_arrivals_and_exits_equal_generate(tmp_path, family):
    base, chance = models.build(tmp_path / "m", family, **FAMILIES[family]), random.Random(family)
    cases = [
        (
            chance.choices(range(256), k=chance.randrange(1, 70)),
            chance.randrange(1, 90),
            chance.random() < 0.2,
        )
        for _ in range(14)
    ]
    answers = [[] for _ in cases]

    async def run(index, prompt, count, leaves):
        # Each joins once the one before has made a little progress, so rows differ in age.
        await until(lambda: not index or len(answers[index - 1]) >= min(index % 4, 1))

        def sink(step):
            answers[index] += step.token_ids
            return leaves and len(answers[index]) == 3

        await engine.generate(sequence(prompt, count), sink)

    async with running(tmp_path, base, max_num_seqs=6, max_num_batched_tokens=16) as engine:
        await asyncio.gather(*(run(index, *case) for index, case in enumerate(cases)))
    for answer, (prompt, count, leaves) in zip(answers, cases, strict=True):
        assert answer == models.reference(base, prompt, min(count, 3) if leaves else count)


@pytest.mark.parametrize(
    ("family", "changes", "words"),
    [
        (
            "phi3",
            {
                "original_max_position_embeddings": 64,
                "rope_parameters": {
                    "rope_type": "longrope",
                    "short_factor": [1.0] * 16,
                    "long_factor": [2.0] * 16,
                },
            },
            "longrope RoPE.*option.max_model_len=64",
        ),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "dynamic RoPE"),
        ("mamba", {}, "cannot batch mamba"),
    ],
)
async def test_what_the_loop_would_get_wrong_is_refused_by_name(tmp_path, family, changes, words):
    base = models.build(tmp_path / "m", family, **changes)
    options = {"max_model_len": 1024} if family == "llama" else {}
    with pytest.raises(LoadError, match=words):
        await start_engine(tmp_path / "dir", base, llm_engine="torch", **options)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {"use_rslora": True, "binary": True}),
        ("llama", {"rank_pattern": {"v_proj": 4}, "alpha_pattern": {"q_proj": 40}}),
        ("llama", {"target_modules": ["embed_tokens", "lm_head", "up_proj"]}),
        ("gpt2", {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True}),
    ],
)
async def test_kinds_of_adapter_equal_peft(tmp_path, family, changes):
    base = models.build(tmp_path / "m", family)
    path = models.build_adapter(base, tmp_path / "a", 5, **changes)
    adapter = Adapter("a", "a", 1, path)
    async with running(tmp_path, base) as engine:
        await engine.load_adapter(adapter)
        both = [tokens_of(engine, sequence("Hello", 12, adapter=one)) for one in (adapter, None)]
        answers = await asyncio.gather(*both)
    assert answers == [models.reference(base, "Hello", 12, one) for one in (path, None)]
    assert answers[0] != answers[1]


async def test_options_equal_generate(tiny, tmp_path):
    plain = models.reference(tiny.base, "Hello", 60, min_new_tokens=60)
    word = next(chr(token) for token in plain if 33 <= token < 127)
    cases = [
        ({"no_repeat_ngram_size": 1}, {"no_repeat_ngram_size": 1}),
        ({"no_repeat_ngram_size": 2}, {"no_repeat_ngram_size": 2}),
        ({"bad_words": [word]}, {"bad_words_ids": [[ord(word)]]}),
        ({"logit_bias": {65: 4.0}}, {"sequence_bias": [[[65], 4.0]]}),
        ({"allowed_token_ids": [65, 66]}, {"prefix_allowed_tokens_fn": lambda *_: [65, 66]}),
    ]
    async with running(tmp_path, tiny.base) as engine:
        for ours, theirs in cases:
            spelt = [[ord(word)]] if "bad_words" in ours else []
            options = {**ours, "min_tokens": 60}
            tokens = await tokens_of(
                engine, sequence("Hello", 60, options=options, bad_word_ids=spelt)
            )
            assert (
                tokens
                == models.reference(tiny.base, "Hello", 60, min_new_tokens=60, **theirs)
                != plain
            )


@pytest.mark.parametrize(
    ("name", "value"), [("top_k", 5), ("top_p", 0.6), ("min_p", 0.2), ("typical_p", 0.5)]
)
def test_cut_offs_keep_the_tokens_that_transformers_keeps(name, value):
    import transformers

    warper = getattr(
        transformers,
        {"top_k": "TopK", "top_p": "TopP", "min_p": "MinP", "typical_p": "Typical"}[name]
        + "LogitsWarper",
    )
    logits = torch.randn(30, generator=torch.Generator().manual_seed(0))
    kept = warper(value)(None, logits[None] / 0.9)[0].isfinite().nonzero().flatten().tolist()
    sampler = Sampler(sequence("x", temperature=0.9, seed=1, options={name: value}), (), None)
    steps = Chooser().choose([sampler] * 1500, logits.repeat(1500, 1))
    assert {step.token_ids[0] for step in steps} == set(kept)


def test_presence_and_frequency_penalties_count_the_output_only():
    options = {"presence_penalty": 0.5, "frequency_penalty": 1.0}
    sampler = Sampler(sequence([0, 0, 0], 9, options=options), (), None)
    for _ in range(4):
        Chooser().choose([sampler], torch.tensor([[3.0, 1.0, 0.0]]))
    assert sampler.generated == [
        0,
        0,
        1,
        0,
    ]  # token 0 scores 3, 1.5, 0.5, 0.5; token 1: 1, then -0.5


async def test_it_admits_by_priority_and_within_its_token_bound(tiny, tmp_path):
    order = []

    async def run(name, priority):
        await tokens_of(engine, sequence("Hi", 60, priority=priority, options={"ignore_eos": True}))
        order.append(name)

    async with running(tmp_path, tiny.base, max_batch_total_tokens=16) as engine:
        blocker = await endless(engine)
        tasks = [
            asyncio.create_task(run(*case)) for case in (("low", 5), ("usual", 0), ("high", -5))
        ]
        await until(lambda: len(engine.batch) == 4)
        blocker.cancel()
        await asyncio.gather(*tasks)
    assert order == ["high", "usual", "low"]


async def test_hundreds_of_adapters_stay_within_max_cpu_loras(tiny, tmp_path):
    sources = [tiny.a, tiny.b, tiny.c]
    expected = [models.reference(tiny.base, "Hi", 3, source) for source in sources]
    options = {"enable_lora": "true", "max_loras": 2, "max_cpu_loras": 3, "llm_engine": "torch"}
    folder = write_model_dir(tmp_path / "served", "async", model_id=tiny.base, **options)
    engine = await start_engine(tmp_path / "dir", tiny.base, llm_engine="torch")
    add, sizes = engine.batch.lora.add, []
    engine.batch.lora.add = lambda *args: (add(*args), sizes.append(len(engine.batch.lora.loaded)))
    async with serving(folder, engine) as local:
        for index in range(200):
            await local.adapters.register(f"t{index}", str(sources[index % 3]), preload=index < 9)
        answers = await asyncio.gather(
            *(local.ask(lmi("Hi", 3, adapter_id=f"t{i}")) for i in range(200))
        )
    assert [answer.ids for answer in answers] == [expected[index % 3] for index in range(200)]
    assert max(sizes) == 3


async def test_a_spoilt_cuda_context_turns_health_off(tiny, tmp_path, monkeypatch):
    def fault(*_):
        raise RuntimeError("CUDA error: device-side assert triggered")

    async with running(tmp_path, tiny.base) as engine:
        model = engine.batch._model
        with monkeypatch.context() as patch:  # running out of memory leaves the device usable
            patch.setattr(model, "decode", fault)
            with pytest.raises(RequestError, match="the engine failed"):
                await tokens_of(engine, sequence("Hi"))
        await engine.check_health()

        stream = await endless(engine)
        monkeypatch.setattr("torch.cuda.synchronize", fault)
        model._cache_bytes[torch.device("cuda:0")] = 1
        monkeypatch.setattr(model, "decode", fault)
        with pytest.raises(EngineDeadError, match="CUDA error"):
            await stream
        with pytest.raises(EngineDeadError):
            await engine.check_health()


def test_the_tightest_gpu_bounds_the_cache(monkeypatch):
    free = {0: 8 << 30, 1: 1 << 30}
    monkeypatch.setattr("torch.cuda.mem_get_info", lambda device: (free[device.index], 0))
    per_token = {torch.device("cuda:0"): 1024, torch.device("cuda:1"): 2048}
    assert placement.cached_tokens_that_fit(per_token) == (1 << 29) // 2048


@pytest.mark.parametrize(
    ("options", "device_map"),
    [
        ({"tensor_parallel_degree": 1}, {"": "cuda"}),
        ({"tensor_parallel_degree": 4}, "auto"),
        ({"tensor_parallel_degree": 4, "device": "cuda:2"}, {"": "cuda:2"}),
        ({"tensor_parallel_degree": 4, "device": "cpu"}, None),
    ],
)
def test_where_the_weights_go(tiny, tmp_path, monkeypatch, options, device_map):
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    write_model_dir(tmp_path, "async", model_id=tiny.base, llm_engine="torch", **options)
    settings = load.for_native_host(tmp_path, {})
    own = TorchOptions.model_validate(settings.engine_args)
    assert placement.load_arguments(settings, own, None)[1].get("device_map") == device_map


async def test_a_generation_config_is_applied(tiny, tmp_path):
    base = shutil.copytree(tiny.base, tmp_path / "base")
    plain = models.reference(tiny.base, "Hello", 40, min_new_tokens=40)
    written = {"no_repeat_ngram_size": 1, "suppress_tokens": plain[:1], "min_new_tokens": 40}
    ends = {"eos_token_id": [models.EOS, models.SECOND_EOS]}
    (base / "generation_config.json").write_text(json.dumps(written | ends))
    async with deploy(tmp_path / "dir", "torch", base, {}) as local:
        answer = await local.ask(lmi("Hello", 40))
    assert answer.ids == models.reference(tiny.base, "Hello", 40, **written) != plain


@pytest.mark.parametrize("written", [{"top_p": 7}, {"num_beams": 4}, {"epsilon_cutoff": 0.1}])
async def test_a_generation_config_that_is_not_applied_stops_the_load(tiny, tmp_path, written):
    base = shutil.copytree(tiny.base, tmp_path / "base")
    (base / "generation_config.json").write_text(json.dumps(written))
    with pytest.raises(LoadError, match=f"generation_config.json's {next(iter(written))} is ref"):
        async with deploy(tmp_path / "dir", "torch", base, {}):
            pass
    async with deploy(tmp_path / "other", "torch", base, {}, generation_config="vllm") as local:
        assert (await local.ask(lmi("Hello", 4))).ids == models.reference(tiny.base, "Hello", 4)


async def test_a_token_that_only_the_tokenizer_has_is_refused(tmp_path):
    base = models.build(tmp_path / "base", vocab_size=260)
    async with deploy(tmp_path / "dir", "torch", base, {}) as local:
        answer = await local.ask(lmi("<unused>"))
    assert answer.status == 400 and "the model lacks" in answer.error


async def test_a_logits_processor_that_raises_fails_alone(tiny, tmp_path):
    code = (
        "import slotwise\n@slotwise.logits_processor\ndef f(ids, logits):\n"
        "    return logits if slotwise.current_request().id != 'bad' or len(ids) < 2 else 1 / 0\n"
    )
    folder = write_model_dir(
        tmp_path / "served", "async", model_id=tiny.base, llm_engine="torch", model_py=code
    )
    engine = await start_engine(tmp_path / "dir", tiny.base, llm_engine="torch")
    async with serving(folder, engine) as local:
        bad, good = await asyncio.gather(
            *(local.ask({**lmi("Hi"), "request_id": i}) for i in ("bad", "good"))
        )
    assert bad.status == 500 and "ZeroDivisionError" in bad.error
    assert good.ids == models.reference(tiny.base, "Hi", 8)
