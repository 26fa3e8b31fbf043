"""The main job on the real components: every good request equals transformers + peft run alone."""

import functools
import random

import pytest

from tests.servers.conftest import new_server, on
from tests.support import models
from tests.support.client import lmi, post, together

BAD = [
    ({"temperature": -1, "do_sample": True}, 400, "temperature"),
    ({"max_new_tokens": 2.5}, 400, "max_new_tokens"),
    ({"seed": "x"}, 400, "seed"),
    ({"adapter_id": "nope"}, 404, "nope"),
    ({"logit_bias": {"99999": 1}}, 400, "logit_bias"),
]
SELECTORS = [
    lambda name: ({}, {"x-amzn-sagemaker-adapter-identifier": name}),
    lambda name: ({"adapters": name}, {}),
    lambda name: ({"adapter": name}, {}),
    lambda name: ({"adapter_id": name}, {}),
    lambda name: ({"lora_request": {"lora_name": name, "lora_path": "/nowhere"}}, {}),
]


@on(
    "djl-rolling-torch",
    "djl-async-torch",
    "native-async-torch",
    "djl-rolling-vllm",
    "djl-async-vllm",
    "native-async-vllm",
    "djl-rolling-trtllm",
    gpu_runner="djl-rolling-vllm",
)
def test_32_staggered_requests_each_get_their_own_answer(server, tiny):
    chance = random.Random(3)
    calls, expected = [], []
    for index in range(32):
        prompt = f"Request {index} " + "word " * chance.randrange(30)
        adapter, count = (None, "a", "b")[index % 3], chance.randrange(4, 60)
        body, headers = (
            lmi(prompt, count, stream=index % 2 == 0),
            {"X-Request-Id": f"id-{index % 7}"},
        )
        if index % 6 == 3:
            change, *failure = BAD[index // 6]
            body["parameters"].update(change)
            expected.append(tuple(failure))
        else:
            fields, more = chance.choice(SELECTORS)(adapter) if adapter else ({}, {})
            body, headers = {**body, **fields}, {**headers, **more}
            path = getattr(tiny, adapter) if adapter else None
            expected.append(models.reference(tiny.base, prompt, count, path))
        calls.append(functools.partial(post, server, body, headers))

    for index, answer in enumerate(together(calls, stagger=0.005)):
        assert (
            answer.headers["x-request-id"] == answer.attributes["request_id"] == f"id-{index % 7}"
        )
        if isinstance(expected[index], tuple):
            status, word = expected[index]
            assert answer.status == status and word in answer.error
        else:
            assert answer.ids == expected[index], index
            assert answer.streamed == (index % 2 == 0)
            assert answer.attributes.get("adapter") == (None, "a", "b")[index % 3]


def test_the_references_tell_the_adapters_apart(tiny):
    answers = [
        models.reference(tiny.base, "Hello", 8, path) for path in (None, tiny.a, tiny.b, tiny.c)
    ]
    assert len(set(map(tuple, answers))) == 4


@pytest.mark.djl
@pytest.mark.slow
def test_each_member_of_a_dynamic_batch_gets_its_own_whole_answer(tiny, tmp_path):
    batching = {"batch_size": 5, "max_batch_delay": 5000}
    bodies = [
        lmi("First", 5, stream=True),
        {**lmi("Second one", 9), "adapters": "a"},
        lmi("Third", 7, repetition_penalty=1.8),
        {**lmi("Fourth", 3, top_p=5), "request_id": "the-bad-one"},
        lmi("Fifth", 12, return_full_text=False),
    ]
    with new_server(tiny, tmp_path, "djl", "dynamic", "torch", bare=batching) as server:
        answers = together([functools.partial(post, server, body) for body in bodies])
        assert "stream is ignored and the reply is whole" in server.log
    assert [answer.status for answer in answers] == [200] * 5
    assert not any("X-Amzn-SageMaker-Custom-Attributes" in answer.headers for answer in answers)
    assert not answers[0].streamed and answers[0].text.startswith("First")
    assert answers[0].ids == models.reference(tiny.base, "First", 5)
    assert answers[1].ids == models.reference(tiny.base, "Second one", 9, tiny.a)
    assert answers[2].ids == models.reference(tiny.base, "Third", 7, repetition_penalty=1.8)
    assert answers[3].json == {
        "error": "top_p must be in (0, 1], got 5",
        "code": 400,
        "request_id": "the-bad-one",
    }
    assert answers[4].ids == models.reference(tiny.base, "Fifth", 12)
    assert not answers[4].text.startswith("Fifth")


@pytest.mark.vllm
@pytest.mark.long
def test_vllm_serves_with_tensor_parallelism(tiny, tmp_path):
    with new_server(
        tiny, tmp_path, "native", "rolling", "vllm", tensor_parallel_degree=2
    ) as server:
        assert sum("Worker" in " ".join(process.cmdline()) for process in server.family()) == 2
        assert post(server, lmi("Hello", 16)).ids == models.reference(tiny.base, "Hello", 16)
        answer = post(server, lmi("Hello", 16, adapter_id="b"))
        assert answer.ids == models.reference(tiny.base, "Hello", 16, tiny.b)
