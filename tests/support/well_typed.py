"""What may reach an engine: the types and ranges of vLLM's and OpenAI's references."""

import math

INT64 = range(-(2**63), 2**63)


def _number(value, low, high):
    return type(value) is float and math.isfinite(value) and low <= value <= high


def _integer(value, low=INT64.start, high=INT64.stop - 1):
    return type(value) is int and low <= value <= high


def _rules(vocab_size):
    def tokens(value):
        return type(value) is list and all(_integer(one, 0, vocab_size - 1) for one in value)

    return {
        "token_ids": tokens,
        "stop_token_ids": tokens,
        "logprob_token_ids": lambda v: type(v) is list and all(map(_integer, v)),
        "trace_decode_token_ids": lambda v: type(v) is list and all(map(_integer, v)),
        "allowed_token_ids": lambda v: v and tokens(v),
        "max_tokens": lambda v: _integer(v, 1),
        "min_tokens": lambda v: _integer(v, 0),
        "temperature": lambda v: _number(v, 0, 1000),
        "top_p": lambda v: _number(v, 0, 1) and v > 0,
        "typical_p": lambda v: _number(v, 0, 1) and v > 0,
        "min_p": lambda v: _number(v, 0, 1),
        "top_k": lambda v: _integer(v, 0, vocab_size),
        "repetition_penalty": lambda v: _number(v, 0, 1000) and v > 0,
        "presence_penalty": lambda v: _number(v, -2, 2),
        "frequency_penalty": lambda v: _number(v, -2, 2),
        "no_repeat_ngram_size": lambda v: _integer(v, 0),
        "seed": lambda v: _integer(v, 0),
        "logprobs": lambda v: _integer(v, 0, vocab_size),
        "prompt_logprobs": lambda v: _integer(v, 0, vocab_size),
        "priority": _integer,
        "novelty": _integer,
        "thinking_token_budget": _integer,
        "ignore_eos": lambda v: type(v) is bool,
        "watermarking": lambda v: type(v) is bool,
        "skip_reading_prefix_cache": lambda v: type(v) is bool,
        "cache_salt": lambda v: type(v) is str and v,
        "bad_words": lambda v: type(v) is list and all(type(w) is str and w for w in v),
        "logit_bias": lambda v: tokens(list(v)) and all(_number(b, -100, 100) for b in v.values()),
        "repetition_detection": lambda v: all(map(_integer, vars(v).values())),
        "extra_args": lambda v: type(v) is dict,
    }


def assert_well_typed(sequence, info):
    rules, sampling = _rules(info.vocab_size), sequence.sampling
    values = {name: getattr(sequence, name) for name in rules if hasattr(sequence, name)}
    values.update(temperature=sampling.temperature, seed=sampling.seed, **sampling.requested())
    assert sampling.requested().keys() <= info.options.keys()
    for name, value in values.items():
        assert name in rules, f"add a rule for the engine's new option {name}"
        assert value is None or rules[name](value), f"{name}={value!r} reached the engine"
    assert 0 < sequence.prompt_length <= info.context_length - sequence.max_tokens
