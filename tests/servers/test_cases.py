"""Inputs that break other handlers, with real text: SmolLM2 in fp32 and a 512-token context."""

import contextlib
import json

import pytest

from tests.support import models
from tests.support.client import post, running, together
from tests.support.servers import Server, write_model_dir

pytestmark = pytest.mark.slow

PROMPT, ANSWER = "The capital of France is", " Paris. Paris is the largest city in"


def P(stream=False, inputs=PROMPT, **parameters):
    fixed = {"max_new_tokens": 8, "do_sample": False}
    return {"inputs": inputs, "parameters": {**fixed, **parameters}, "stream": stream}


@pytest.fixture(
    scope="module",
    params=[pytest.param(("djl", "rolling"), marks=pytest.mark.djl), ("native", None)],
    ids=["djl-rolling", "native"],
)
def smol(request, tmp_path_factory):
    from huggingface_hub import snapshot_download

    host, mode = request.param
    folder = write_model_dir(
        tmp_path_factory.mktemp("smol"),
        mode,
        model_id=snapshot_download(
            models.SMOL, allow_patterns=["*.json", "*.safetensors", "*.txt"]
        ),
        llm_engine="torch",
        dtype="fp32",
        max_model_len=512,
    )
    with Server(folder, host) as server:
        yield server


def pieces(answer):
    return [token["text"] for token in answer.tokens]


FORM = {"Content-Type": "application/x-www-form-urlencoded"}
BAD = [
    (P(do_sample=True, temperature=-1), None, ["temperature", "[0, ", "-1"]),
    (P(top_p=5), None, ["top_p", "(0, 1]", "5"]),
    (P(max_new_tokens="abc"), None, ["max_new_tokens", "integer"]),
    (P(seed="x"), None, ["seed", "integer"]),
    (P(inputs="hello " * 700), None, ["701", "512"]),
    (b'{"inputs": ', None, ["JSON is broken", "column 12"]),
    (b'{"inputs": "\\ud800"}', None, ["JSON is broken"]),
    (b"", None, ["Content-Type: application/json"]),
    (json.dumps(P()).encode(), FORM, ["Content-Type: application/json"]),
]


def test_a_bad_request_fails_alone(smol):
    bodies = [P(True, text, max_new_tokens=30) for text in (PROMPT, "One two three", "Once upon a")]
    alone = [post(smol, body).text for body in bodies]
    with contextlib.ExitStack() as stack:
        streams = [stack.enter_context(running(smol, body)) for body in bodies]
        answers = together([lambda case=case: post(smol, *case[:2]) for case in BAD])
        assert [read()[-1]["generated_text"] for read in streams] == alone
    for answer, (_, _, words) in zip(answers, BAD, strict=True):
        assert answer.status == 400 and b"\n" not in answer.body
        assert all(word in answer.error for word in words), answer
    assert post(smol, P()).text == ANSWER


def test_parameters_work_or_are_refused(smol):
    typo = post(smol, P(temprature=0.5))
    assert typo.status == 400 and 'did you mean "temperature"' in typo.error
    assert post(smol, P(max_new_tokens=None, max_tokens=2)).text == " Paris."
    assert post(smol, {**P(), "stop": ["."]}).text == " Paris"
    whole = post(smol, {**P(), "stream": "false"})
    assert not whole.streamed and whole.json == {"generated_text": ANSWER}
    assert post(smol, b"\xef\xbb\xbf" + json.dumps(P()).encode()).body == whole.body
    second = post(smol, P(inputs="One two three")).text
    both = post(smol, P(inputs=[PROMPT, "One two three"])).json
    assert both == [{"generated_text": ANSWER}, {"generated_text": second}] and second != ANSWER


def test_stop_strings(smol):
    stopped = post(smol, P(stop_sequences=[" is"], details=True))
    assert stopped.text == " Paris. Paris"
    assert stopped.final["details"]["finish_reason"] == "stop_sequence"
    held = post(smol, P(True, stop=["is the larg"]))
    assert pieces(held) == [" Par", "is.", " Par", "is ", "", ""]  # each "is" might have begun it


def test_characters_split_over_tokens(smol):
    answer = post(smol, P(True, "日本語、" * 5, max_new_tokens=14))
    assert "".join(pieces(answer)) == answer.text == "日本語、日本語、"
    assert len(answer.records) == 14


@pytest.mark.parametrize("stream", [False, True])
def test_details_count_the_tokens(smol, stream):
    answer = post(smol, P(stream, details=True))
    details, first = answer.final["details"], answer.tokens[0]
    assert (details["finish_reason"], details["generated_tokens"]) == ("length", 8)
    # As DJL's own handler reported it on vLLM.
    assert (first["id"], first["text"]) == (7042, " Paris")
    assert first.get("log_prob", first.get("logprob")) == pytest.approx(-0.7564751, abs=1e-3)


def test_two_requests_may_share_an_id(smol):
    same = {"X-Request-Id": "same"}
    other = post(smol, P(inputs="One two three")).text
    answers = together(
        [lambda t=t: post(smol, P(inputs=t), same) for t in (PROMPT, "One two three")]
    )
    assert [answer.text for answer in answers] == [ANSWER, other]
    assert [answer.headers["x-request-id"] for answer in answers] == ["same", "same"]


def test_a_chat_carries_its_request_id(smol):
    question = [{"role": "user", "content": "What is the capital of France?"}]
    body = {"messages": question, "temperature": 0, "max_tokens": 30, "request_id": "order-17"}
    reply = post(smol, body).json
    assert "order-17" in reply["id"]
    assert "Paris" in reply["choices"][0]["message"]["content"]
    assert reply["choices"][0]["finish_reason"] == "stop"


def test_an_id_cannot_start_a_header_a_line_or_an_attribute(smol):
    evil = "x\r\nSet-Cookie: a=b;adapter=gold [METRICS]"
    answer = post(smol, {**P(), "request_id": evil})
    assert answer.json == {"generated_text": ANSWER, "request_id": evil}
    assert "set-cookie" not in answer.headers and list(answer.attributes) == ["request_id"]
    post(smol, P())
    assert "id=x%0D%0ASet-Cookie:%20a%3Db%3Badapter%3Dgold" in smol.log
    assert "Set-Cookie: a" not in smol.log


def test_an_unknown_adapter_is_never_the_base_model(smol):
    answer = post(smol, P(), {"x-amzn-sagemaker-adapter-identifier": "nope"})
    assert answer.status == 404 and "nope" in answer.error
