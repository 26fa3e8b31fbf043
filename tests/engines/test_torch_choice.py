"""Sampling a whole batch on the torch engine."""

import itertools
from unittest import mock

import pytest
import torch
import transformers
from torch.overrides import TorchFunctionMode

from slotwise import current_request
from slotwise.engines.torch.batch import Batch
from slotwise.engines.torch.choice import Chooser
from slotwise.engines.torch.model import Model
from slotwise.engines.torch.row import Row
from slotwise.engines.torch.sampling import Sampler
from slotwise.protocol.engine import Adapter
from slotwise.settings import load
from slotwise.settings.model import TorchOptions
from tests.engines.conftest import sequence
from tests.support.servers import write_model_dir

WARPERS = {
    "min_p": transformers.MinPLogitsWarper,
    "top_k": transformers.TopKLogitsWarper,
    "top_p": transformers.TopPLogitsWarper,
    "typical_p": transformers.TypicalLogitsWarper,
}
CUT_OFFS = [
    {},
    {"top_k": 5},
    {"top_k": 40, "top_p": 0.9},
    {"top_p": 0.6},
    {"min_p": 0.05, "top_k": 100},
    {"typical_p": 0.5},
]


def sampler(options=(), **fields):
    return Sampler(sequence("x", 99, options=options, **fields), (), None)


def test_a_seeded_row_gets_the_tokens_of_multinomial_whatever_is_beside_it():
    cases = list(enumerate(itertools.product(CUT_OFFS, (0.7, 1.3))))
    rows = [sampler(options, temperature=heat, seed=seed) for seed, (options, heat) in cases]
    generators = [torch.Generator().manual_seed(seed) for seed, _ in cases]
    source, chooser = torch.Generator().manual_seed(0), Chooser()
    for _ in range(30):
        logits = 2 * torch.randn(len(rows) + 2, 1000, generator=source)
        steps = chooser.choose([*rows, sampler(temperature=1), sampler()], logits.clone())
        for row, (options, heat) in cases:
            scores = logits[row : row + 1] / heat
            for name, value in options.items():
                scores = WARPERS[name](value)(None, scores)
            expected = torch.multinomial(scores[0].softmax(0), 1, generator=generators[row])
            assert steps[row].token_ids == (int(expected),)
        assert steps[-1].token_ids == (int(logits[-1].argmax()),)


def test_rows_without_a_seed_follow_the_distribution():
    chances = torch.tensor([0.5, 0.3, 0.15, 0.05])
    steps = Chooser().choose([sampler(temperature=1)] * 20_000, chances.log().repeat(20_000, 1))
    counts = torch.tensor([step.token_ids[0] for step in steps]).bincount()
    assert (counts / 20_000).tolist() == pytest.approx(chances.tolist(), abs=0.025)  # 7 sigma


def test_a_row_that_cannot_be_sampled_fails_alone():
    def broken(*_):
        raise ValueError("a bug")

    rows = [
        sampler({"top_p": 0.5}, temperature=1),
        sampler({"allowed_token_ids": [0], "bad_words": ["x"]}, bad_word_ids=[[0]], temperature=1),
        sampler(logits_hook=broken),
        sampler({"top_p": 0.5}, temperature=1, logprobs=1),
    ]
    logits = torch.tensor([[float("nan"), 0.0], *[[0.0, 9.0]] * 3])
    *failures, step = Chooser().choose(rows, logits)
    for failure, words in zip(failures, ("not finite", "no token", "a bug"), strict=True):
        assert words in str(failure)
    best = float(torch.tensor([0.0, 9.0]).log_softmax(0)[1])
    assert (step.token_ids, step.logprobs, step.top) == ((1,), (best,), ([(1, best)],))


def test_a_request_is_current_only_while_its_logits_processor_runs():
    seen = []

    def hook(*_):
        seen.append(current_request().id)
        if seen[-1] == "bad":
            raise ValueError("a bug")

    rows = []
    for name in ("good", "bad"):
        one = sequence("x", logits_hook=hook)
        one.context.id = name
        rows.append(Sampler(one, (), None))
    Chooser().choose(rows, torch.zeros(2, 4))
    assert seen == ["good", "bad"]
    with pytest.raises(RuntimeError, match="only inside"):
        current_request()


class Waits(TorchFunctionMode):
    """Lists the calls that would wait for a GPU: they read a value, or copy in a blocking way."""

    READS = frozenset(
        "item tolist cpu numpy __bool__ __int__ __float__ __index__ nonzero multinomial "
        "masked_select unique equal new_tensor".split()
    )

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_function__(self, function, types, arguments=(), named=None):
        name, named = function.__name__, named or {}
        waits = name in self.READS or (name in ("tensor", "as_tensor") and "device" in named)
        if name in ("__getitem__", "__setitem__"):
            index = arguments[1] if isinstance(arguments[1], tuple) else [arguments[1]]
            waits = any(type(i) is list or getattr(i, "dtype", 0) == torch.bool for i in index)
        if waits:
            self.calls.append(name)
        return function(*arguments, **named)


def test_a_decoding_step_waits_for_the_device_once(tiny, tmp_path):
    folder = write_model_dir(tmp_path, "async", model_id=tiny.base, llm_engine="torch")
    model = Model(load.for_native_host(folder, {}), TorchOptions())
    batch = Batch(model, model.new_cache(None, 32), 32, 512)
    adapters = [None, Adapter("a", "a", 1, tiny.a), Adapter("b", "b", 2, tiny.b)]
    for adapter in adapters[1:]:
        batch.lora.add(adapter.engine_id, batch.lora.read(adapter))
    adjusting = [
        {"repetition_penalty": 1.2, "presence_penalty": 1, "frequency_penalty": 1},
        {"logit_bias": {65: 2.0}, "allowed_token_ids": [65, 66], "no_repeat_ngram_size": 3},
    ]
    with torch.inference_mode():
        for index, options in zip(range(32), itertools.cycle(CUT_OFFS + adjusting)):
            one = sequence(
                [65] * (index + 1 if index else 300),
                options={**options, "min_tokens": 8},
                temperature=index % 3,
                seed=index if index % 2 else None,
                logprobs=index % 5 or None,
                adapter=adapters[index % 3],
            )
            batch.add(Row(one, Sampler(one, (), None), mock.Mock(), None))
        batch.prefill()
        batch.decode()
        batch.prefill()  # so the step that is watched has short prompts too
        batch.take_outbox()
        with Waits() as waits:
            batch.decode()
    assert [len(step.token_ids) for _, step in batch.take_outbox()] == [1] * 32
    assert waits.calls == ["tolist"]
