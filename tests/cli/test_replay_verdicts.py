"""How `slotwise replay` judges one reply against another."""

import itertools
import json

import pytest

from slotwise.replay.compare import Comparison
from slotwise.replay.verdicts import Outcome
from slotwise.sending.replies import Reply

GREEDY = {"inputs": "a", "do_sample": False}
UNSTATED = {"inputs": "a"}
SAMPLED = {"inputs": "a", "temperature": 0.5}
CHAT = {"messages": [{"role": "user", "content": "Hi"}], "temperature": 0}


def reply(*records, status=200):
    return Reply(status, "\n".join(map(json.dumps, records)).encode())


def text(words, finish="length", **more):
    return reply({"generated_text": words, "details": {"finish_reason": finish, **more}})


def texts(*words):
    return reply([{"generated_text": one} for one in words])


def chat(content, **more):
    return reply({"id": str(more), "choices": [{"message": {"content": content}}], **more})


def usage(cached):
    return {"total_tokens": 9, "prompt_tokens_details": cached and {"cached_tokens": cached}}


def outcome(fields, old, *tries, against=None):
    """The target gives each of `tries` in turn, and then starts again."""
    target = itertools.cycle(tries)
    ask_against = against and (lambda _: against)
    comparison = Comparison(fields, old, next(target), lambda _: next(target), ask_against, 0.15)
    return comparison.verdict().outcome


CASES = {
    Outcome.SAME: [
        (GREEDY, text("x"), text("x", seed=1)),
        (SAMPLED, text("x"), text("x")),
        (GREEDY, *(reply({"answer": "x", "id": id_}) for id_ in "123")),
        (CHAT, chat("x", kv_transfer_params=None), chat("x")),
        (CHAT, chat("x", usage=usage(16)), chat("x", usage=usage(None))),
        (UNSTATED, reply([[0.6, 0.8]]), reply([[0.601, 0.799]])),
    ],
    Outcome.DIFFERENT: [
        (GREEDY, text("x"), text("y")),
        (GREEDY, text("x"), text("y"), text("z")),
        (UNSTATED, text("x"), Reply(200, text("y").body + b"\n")),
        (SAMPLED, text("x"), text("y")),
        (SAMPLED, texts("x", "y"), texts("1", "z"), texts("2", "z")),
        (UNSTATED, texts("x", "y"), texts("y", "x")),
        (UNSTATED, reply({"answer": "x"}), reply({"answer": "y"})),
        (UNSTATED, reply({"id": "cat"}), reply({"id": "dog"})),
        (UNSTATED, reply({"count": 1000}), reply({"count": 1001})),
        (UNSTATED, Reply(200, b"a  b"), Reply(200, b"a b")),
        (GREEDY, text("北\ufffd京"), text("完全不同")),
        ({**GREEDY, "max_tokens": 1}, text("xy"), text("x")),
        ({**GREEDY, "stop_sequences": ["!"]}, text("x!"), text("y")),
        (GREEDY, text("x"), text("x", "eos_token")),
        (GREEDY, text("x", "eos_token"), text("x", "stop_sequence")),
        (CHAT, chat("x", usage={"total_tokens": 1}), chat("x")),
        (CHAT, chat("x"), Reply(200, b"data: " + chat("x").body)),
        (GREEDY, text("x"), reply({"error": "no", "code": 400}, status=400)),
        (GREEDY, text("x"), reply({"token": {}}, {"error": "no", "code": 500})),
        (GREEDY, Reply(404, b"{}"), Reply(400, b"{}")),
        (UNSTATED, reply([[0.6, 0.8]]), reply([[0.8, 0.6]])),
        (UNSTATED, reply([[0.004, 0.001]]), reply([[0.001, 0.004]])),
    ],
    Outcome.FAILED: [
        (GREEDY, Reply(401, b"{}"), Reply(401, b"{}")),
        (GREEDY, Reply(500, b"{}"), Reply(500, b"{}")),
        (GREEDY, text("x"), Reply(0, b"refused")),
        (UNSTATED, text("x"), text("y"), Reply(503, b"{}")),
    ],
    Outcome.REFUSED: [
        (GREEDY, Reply(404, b"{}"), Reply(404, b"{}")),
        (GREEDY, reply({"error": "no", "code": 424}), Reply(400, b"{}")),
    ],
    Outcome.NOT_COMPARED: [
        (UNSTATED, text("x"), text("y"), text("z")),
        (SAMPLED, text("x"), text("y"), text("y"), text("y"), text("z")),
        (GREEDY, reply({"error": "no", "code": 424}), text("x")),
    ],
    Outcome.CORRECTED: [
        ({**GREEDY, "stop_sequences": ["!"]}, text("x!y"), text("x")),
        ({**GREEDY, "stop_sequences": ["!"]}, text("x", "eos_token"), text("x", "stop_sequence")),
        ({**GREEDY, "max_tokens": 1}, text("xy"), text("x"), text("xy")),
        (GREEDY, text("Z\ufffd\ufffdrich"), text("Zürich")),
    ],
}


@pytest.mark.parametrize(
    ("expected", "case"), [(expected, case) for expected in CASES for case in CASES[expected]]
)
def test_outcomes(expected, case):
    assert outcome(*case) is expected


def test_a_target_that_samples_differs_from_one_that_does_not():
    assert (
        outcome(UNSTATED, text("x"), text("y"), text("z"), against=text("x")) is Outcome.DIFFERENT
    )


def token(piece, logprob):
    return {"id": ord(piece), "text": piece, "log_prob": logprob}


def scored(second_best):
    tokens = [token("a", -0.43), token("b", -1.0)]
    return text("ab", tokens=tokens, top_tokens=[tokens[:1], [tokens[1], token(*second_best)]])


@pytest.mark.parametrize(
    ("second_best", "old_logprobs", "expected"),
    [
        (("c", -1.1), (-0.43, -1.0), Outcome.TIE),
        (("c", -1.3), (-0.43, -1.0), Outcome.DIFFERENT),
        (("d", -1.0), (-0.43, -1.0), Outcome.DIFFERENT),
        (("c", -1.1), (-0.85, -1.0), Outcome.DIFFERENT),
        (("c", -1.1), (-0.43, -0.1), Outcome.DIFFERENT),
    ],
)
def test_a_near_tie_needs_the_scores_of_both_sides_to_agree(second_best, old_logprobs, expected):
    old = text("acx", tokens=list(map(token, "ac", old_logprobs)))
    assert outcome(GREEDY, old, scored(second_best)) is expected
    assert outcome(GREEDY, text("acx"), text("ab"), scored(second_best), against=old) is expected
