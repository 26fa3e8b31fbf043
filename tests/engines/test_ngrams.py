"""no_repeat_ngram_size bans what transformers bans, and does no more work in a longer text."""

import sys

import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import NoRepeatNGramLogitsProcessor

from slotwise.engines.torch.ngrams import Ngrams


@given(st.integers(1, 6), st.lists(st.integers(0, 2), min_size=1, max_size=40), st.integers(1, 40))
def test_the_banned_tokens_are_those_of_transformers(size, tokens, prompt_length):
    ngrams, theirs = Ngrams(size, tokens[:prompt_length]), NoRepeatNGramLogitsProcessor(size)
    for end in range(min(prompt_length, len(tokens)), len(tokens) + 1):
        scores = theirs(torch.tensor([tokens[:end]]), torch.zeros(1, 3))[0]
        assert set(ngrams.banned()) == {token for token in range(3) if scores[token].isinf()}
        if end < len(tokens):
            ngrams.add(tokens[end])


def lines_run_for_one_token(size, length):
    ngrams, events, earlier = Ngrams(size, [7] * length), [], sys.gettrace()

    def trace(frame, event, argument):
        events.append(event)
        return trace

    sys.settrace(trace)
    try:
        ngrams.add(7)
        banned = ngrams.banned()
    finally:
        sys.settrace(earlier)
    assert set(banned) == {7}
    return len(events)


def test_a_token_runs_no_more_lines_for_a_larger_size_and_a_longer_text():
    assert lines_run_for_one_token(1024, 8000) == lines_run_for_one_token(2, 8)
