"""OpenAI's schemas, read back through the OpenAI SDK's own models."""

import dataclasses

import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from slotwise.protocol.chat import Conversation, Message, TextPart
from tests.support import models
from tests.support.conversations import preparer

HI = [{"role": "user", "content": [{"type": "text", "text": "hi"}]}]


@pytest.mark.parametrize("mode", ["rolling", "async", "dynamic"])
async def test_a_whole_chat(local, mode):
    body = {
        "messages": HI,
        "n": 2,
        "logprobs": True,
        "top_logprobs": 2,
        "store": False,
        "metadata": {},
    }
    async with local(mode) as service:
        reply = ChatCompletion.model_validate((await service.ask(body)).json)
        assert service.engine.sequences[0].max_tokens == 510
    assert [(c.index, c.message.content, c.finish_reason) for c in reply.choices] == [
        (0, "hi", "stop"),
        (1, "hi", "stop"),
    ]
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.model) == (2, 6, "lmi")
    first = reply.choices[0].logprobs.content[0]
    assert (first.token, first.bytes, [top.token for top in first.top_logprobs]) == (
        "h",
        [104],
        ["h", "i"],
    )


@pytest.mark.parametrize(
    ("mode", "ending"), [("rolling", b"}\n\ndata: [DONE]\n\n"), ("async", b"}\n")]
)
async def test_a_streamed_chat(local, mode, ending):
    body = {
        "messages": HI,
        "stream": True,
        "max_tokens": 2,
        "stream_options": {"include_usage": True},
    }
    async with local(mode) as service:
        answer = await service.ask({**body, "request_id": "100%s"})
        failed = await service.ask({**body, "custom_data": {"fail_at": 1}})
    *chunks, last = map(ChatCompletionChunk.model_validate, answer.records)
    assert answer.body.endswith(ending) and {chunk.id for chunk in chunks} == {"chatcmpl-100%s"}
    seen = [
        (c.choices[0].delta.role, c.choices[0].delta.content, c.choices[0].finish_reason)
        for c in chunks
    ]
    assert seen == [("assistant", "", None), (None, "h", None), (None, "i", "length")]
    assert (last.choices, last.usage.total_tokens) == ([], 4)
    assert failed.records[-1]["error"]["message"] == "the script says fail"


async def test_completions(local):
    async with local("async") as service:
        listed = await service.ask({"prompt": ["ab", "cde"], "n": 2, "stop": "e"})
        echoed = await service.ask({"prompt": "ab", "echo": True, "logprobs": 1, "max_tokens": 1})
        assert service.engine.sequences[0].max_tokens == 16
    reply = Completion.model_validate(listed.json)
    assert [(c.index, c.text) for c in reply.choices] == list(enumerate(["ab", "ab", "cd", "cd"]))
    assert reply.usage.prompt_tokens == 7 and listed.json["choices"][2]["stop_reason"] == "e"
    choice = echoed.json["choices"][0]
    assert choice["text"] == "aba" and choice["logprobs"]["tokens"] == ["<s>", "a", "b", "a"]
    assert choice["logprobs"]["token_logprobs"] == [None, -1.5, -1.5, -0.5]


async def test_what_model_selects(local, tiny):
    async def outcome(service, model, **more):
        answer = await service.ask({"messages": HI, "model": model, **more})
        return answer.json["model"] if answer.status == 200 else answer.status

    async with local("async") as service:
        assert await outcome(service, "my-endpoint") == "lmi"
    async with local(
        "async", adapters={"a": tiny.a, "b": tiny.b}, served_model_name="base, old"
    ) as service:
        names = ["", "dummy", "base", "old", "a", "lmi", "my-endpoint"]
        assert [await outcome(service, name) for name in names] == ["base"] * 4 + ["a", 404, 404]
        assert await outcome(service, "my-endpoint", adapters="b") == "b"
        assert await outcome(service, "a", adapters="b") == 400


@pytest.mark.parametrize(
    ("fields", "kind", "value"),
    [
        ({"response_format": {"type": "json_object"}}, "json_object", True),
        ({"response_format": {"type": "json_object", "value": {"a": 1}}}, "json", {"a": 1}),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"a": 1}}}},
            "json",
            {"a": 1},
        ),
        ({"grammar": {"type": "json", "value": '{"a": 1}'}}, "json", {"a": 1}),
        ({"response_format": {"type": "json_object", "schema": {"a": 1}}}, "json", {"a": 1}),
        ({"grammar": {"type": "regex", "value": "a+"}}, "regex", "a+"),
        ({"structured_outputs": {"choice": ["a", "b"], "json": None}}, "choice", ["a", "b"]),
        ({"guided_grammar": 'root ::= "a"'}, "grammar", 'root ::= "a"'),
    ],
)
async def test_every_spelling_of_a_constraint(local, fields, kind, value):
    async with local() as service:
        for body in ({"messages": HI, **fields}, {"inputs": "hi", "parameters": fields}):
            await service.ask(body)
        assert [(r.constraint.kind, r.constraint.value) for r in service.engine.sequences] == [
            (kind, value)
        ] * 2


def test_templates_get_one_start_token_and_their_variables():
    chat = Conversation([Message("user", [TextPart("hi")])], template_kwargs={"greeting": "robot"})
    assert preparer(None).render(chat).token_ids == models.ids_of("user: hi\nrobot:")


async def test_best_of_is_refused_where_a_score_is_missing(local):
    async with local("async") as service:
        generate = service.engine.generate

        def without_scores(sequence, sink):
            return generate(sequence, lambda step: sink(dataclasses.replace(step, logprobs=None)))

        service.engine.generate = without_scores
        answer = await service.ask({"prompt": "ab", "best_of": 2})
    assert answer.status == 400 and "best_of is refused" in answer.error
