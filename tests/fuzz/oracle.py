"""Checks that a served request had the effect that it asked for, by transformers and peft.

The model is run once over the prompt and the answer. Each token of the answer must then be one
that the options allow at its position, so sampled answers can be checked as well as greedy ones.
"""

from collections import Counter

import pytest
import torch

from tests.fuzz.requests import CHOICES
from tests.support import models
from tests.support.deployments import ON_GPU_RUNNER, ROUNDING

ENDS = {models.EOS, models.SECOND_EOS}
TOKENIZER = models.byte_tokenizer()
NEVER = float("-inf")
CONSTRAINTS = ("guided_choice", "guided_regex", "guided_json", "structured_outputs")


def _number(body, name, default):
    return float(body.get(name, default))


def _listed(body, name):
    value = body.get(name, [])
    return value if isinstance(value, list) else [value]


def _tokens(body, name):
    return [int(token) for token in _listed(body, name)]


def _flag(body, name):
    return body.get(name) in (True, 1)


def _is_constrained(body):
    return any(name in body for name in CONSTRAINTS)


def _banned(body, prompt, before):
    banned = set()
    # A constraint that is complete ends the sequence, whatever min_tokens says.
    if len(before) < _number(body, "min_tokens", 0) and not _is_constrained(body):
        banned |= set(_tokens(body, "stop_token_ids"))
        banned |= set() if _flag(body, "ignore_eos") else ENDS
    for word in _listed(body, "bad_words"):
        if ids := TOKENIZER.encode(word.lstrip(), add_special_tokens=False):
            *start, last = ids
            if not start or before[-len(start) :] == start:
                banned.add(last)
    if size := int(_number(body, "no_repeat_ngram_size", 0)):
        seen = prompt + before
        grams = [seen[at : at + size] for at in range(len(seen) - size + 1)]
        banned |= {gram[-1] for gram in grams if gram[:-1] == seen[len(seen) - size + 1 :]}
    return banned


def _adjusted(body, logits, prompt, before):
    logits = logits.clone().double()
    for token, bias in body.get("logit_bias", {}).items():
        logits[int(token)] += bias
    seen, penalty = list({*prompt, *before}), _number(body, "repetition_penalty", 1)
    logits[seen] = torch.where(logits[seen] > 0, logits[seen] / penalty, logits[seen] * penalty)
    for token, count in Counter(before).items():
        logits[token] -= _number(body, "presence_penalty", 0)
        logits[token] -= _number(body, "frequency_penalty", 0) * count
    if allowed := _tokens(body, "allowed_token_ids"):
        kept = logits[allowed]
        logits.fill_(NEVER)[allowed] = kept
    logits[list(_banned(body, prompt, before))] = NEVER
    return logits


def _check_choice(body, logits, token):
    assert logits[token] > NEVER, f"the banned token {token} was chosen"
    if _is_constrained(body):
        return
    # An engine may also ban the end tokens, or a bad word after a blank, where this does not.
    if _number(body, "min_tokens", 0):
        logits[list(ENDS - {token})] = NEVER
    if _listed(body, "bad_words") and token != ord(" "):
        logits[ord(" ")] = NEVER
    slack = ROUNDING * max(1, float(logits.max().abs()) / 20)
    slack *= max(1, 1 / _number(body, "repetition_penalty", 1) / 20)
    better = logits > logits[token] + slack
    temperature = _number(body, "temperature", 1)
    if temperature == 0:
        assert not better.any(), f"{token} was chosen over {int(logits.argmax())}"
        return
    chances = (logits / max(temperature, 0.01)).softmax(0)
    if (top_k := _number(body, "top_k", 0)) > 0:
        assert better.sum() < top_k, "top_k had no effect"
    assert chances[better].sum() <= _number(body, "top_p", 1) + ROUNDING, "top_p had no effect"
    if better.any():
        floor = _number(body, "min_p", 0) * chances.max()
        assert chances[token] >= floor * 0.9, "min_p had no effect"


def _check_ending(body, tokens, choice, room):
    stops = set(_tokens(body, "stop_token_ids"))
    if _is_constrained(body) or not _flag(body, "ignore_eos"):
        stops |= ENDS
    most = min(body["max_tokens"], room)
    assert 0 < len(tokens) <= most and not stops & set(tokens[:-1])
    may_end_early = ("stop", "repetition_detection", "trace_decode_token_ids", *CONSTRAINTS)
    if len(tokens) < most and not any(name in body for name in may_end_early):
        assert tokens[-1] in stops, "it ended for no reason"
    if body.get("guided_choice") == CHOICES:
        said = bytes(token for token in tokens if token not in stops | ENDS and token < 256)
        assert any(word.encode().startswith(said) for word in CHOICES) or stops - ENDS
    if not _flag(body, "echo") and not _number(body, "min_tokens", 0):
        assert not any(stop in choice["text"] for stop in _listed(body, "stop"))


def _check_scores(body, logprobs, prompt, tokens, choice):
    expected = [float(logprobs[at, token]) for at, token in enumerate((prompt + tokens)[1:])]
    if scores := choice["token_logprobs"]:
        wanted = [None, *expected] if _flag(body, "echo") else expected[len(prompt) - 1 :]
        assert scores == pytest.approx(wanted, abs=ROUNDING)
    assert scores or body.get("logprobs", False) is False, "logprobs had no effect"
    if "prompt_logprobs" in body:
        positions = zip(choice["prompt_logprobs"][1:], prompt[1:], strict=True)
        scores = [position[str(token)]["logprob"] for position, token in positions]
        assert scores == pytest.approx(expected[: len(prompt) - 1], abs=ROUNDING)


def _choices(answer):
    """Fold a stream or a whole reply into one record for each choice."""
    folded = {}
    for record in answer.records:
        for choice in record["choices"]:
            empty = {"text": "", "token_ids": [], "token_logprobs": []}
            whole = folded.setdefault(choice["index"], empty)
            whole["text"] += choice["text"]
            whole["token_ids"] += choice.get("token_ids") or []
            whole["token_logprobs"] += (choice["logprobs"] or {}).get("token_logprobs", [])
            whole["prompt_logprobs"] = choice.get("prompt_logprobs")
    return list(folded.values())


def check(local, prompt, body, answer):
    model = models.load(local.base, local.sources.get(body.get("adapter")))
    choices = _choices(answer)
    assert len(choices) == body.get("n", 1)
    for choice in choices:
        tokens = choice["token_ids"]
        _check_ending(body, tokens, choice, local.engine.info.context_length - len(prompt))
        with torch.no_grad():
            rows = model.get_input_embeddings()(torch.tensor(prompt + tokens))
            if "prompt_embeds" in body:  # an adapter on the embedding cannot change these
                plain = models.load(local.base).get_input_embeddings()
                rows[: len(prompt)] = plain(torch.tensor(prompt))
            logits = model(inputs_embeds=rows[None]).logits[0]
        # vLLM scores a token after a constraint has masked the others.
        if not (_is_constrained(body) and local.engine.info.name == "vllm"):
            _check_scores(body, logits.log_softmax(1), prompt, tokens, choice)
        if trace := _tokens(body, "trace_decode_token_ids"):
            assert tokens == trace[: len(tokens)], "trace_decode_token_ids had no effect"
            continue
        known = prompt
        if "prompt_embeds" in body:  # runner V2 stands token 0 in for each embedding
            known = [0] if ON_GPU_RUNNER and local.engine.info.name == "vllm" else []
        for at, token in enumerate(tokens):
            adjusted = _adjusted(body, logits[len(prompt) - 1 + at], known, tokens[:at])
            _check_choice(body, adjusted, token)
