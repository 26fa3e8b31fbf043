"""One agent turn in each of the three chat APIs, and what a reply of each adds up to."""

import json
from typing import NamedTuple

import anthropic.types
import pydantic
from openai.types import responses
from openai.types.chat import ChatCompletion, ChatCompletionChunk

_CALLS = {"open": "<tool_call>", "close": "</tool_call>", "repeats": True, "content": "json"}
CALLS_TEMPLATE = {"start_anchor": "assistant:", "fields": {"tool_calls": _CALLS, "content": {}}}
FULL_TEMPLATE = {
    **CALLS_TEMPLATE,
    "fields": {"thinking": {"open": "<think>", "close": "</think>"}, **CALLS_TEMPLATE["fields"]},
}
SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Bern"]}},
    "required": ["city"],
    "additionalProperties": False,
}
QUESTION = [{"role": "user", "content": "Rain?"}]
BODIES = {
    "chat": {
        "messages": QUESTION,
        "tools": [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}],
    },
    "responses": {
        "input": QUESTION,
        "tools": [{"type": "function", "name": "weather", "parameters": SCHEMA}],
    },
    "anthropic": {"messages": QUESTION, "tools": [{"name": "weather", "input_schema": SCHEMA}]},
}
ROUTES = {"chat": "/v1/chat/completions", "responses": "/v1/responses", "anthropic": "/v1/messages"}
NAMED = {
    "chat": {"type": "function", "function": {"name": "weather"}},
    "responses": {"type": "function", "name": "weather"},
    "anthropic": {"type": "tool", "name": "weather"},
}
REQUIRED = {"chat": "required", "responses": "required", "anthropic": {"type": "any"}}
_RESPONSES_EVENT = pydantic.TypeAdapter(responses.ResponseStreamEvent)
_ANTHROPIC_EVENT = pydantic.TypeAdapter(anthropic.types.RawMessageStreamEvent)


def written(arguments, name="weather", **style):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments}, **style)}</tool_call>"


def tagged(arguments, name="weather"):
    """Write a call as Qwen3-Coder does."""
    values = "".join(f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in arguments.items())
    return f"<tool_call>\n<function={name}>\n{values}</function>\n</tool_call>"


class Turn(NamedTuple):
    reasoning: str
    text: str
    calls: list  # of (name, arguments)
    finish: str


def _chat(records, streamed):
    if not streamed:
        (choice,) = ChatCompletion.model_validate(records[0]).choices
        message = choice.message
        calls = [(call.function.name, call.function.arguments) for call in message.tool_calls or ()]
        reasoning = message.model_extra.get("reasoning", "")
        return Turn(reasoning, message.content or "", calls, choice.finish_reason)
    reasoning, text, calls = "", "", {}
    for record in records:
        (choice,) = ChatCompletionChunk.model_validate(record).choices
        reasoning += choice.delta.model_extra.get("reasoning", "")
        text += choice.delta.content or ""
        for call in choice.delta.tool_calls or ():
            assert bool(call.id) == bool(call.function.name) == (call.index not in calls)
            name, arguments = calls.get(call.index, (call.function.name, ""))
            calls[call.index] = (name, arguments + call.function.arguments)
    return Turn(reasoning, text, list(calls.values()), choice.finish_reason)


def _responses(records, streamed):
    events = list(map(_RESPONSES_EVENT.validate_python, records)) if streamed else []
    response = events[-1].response if streamed else responses.Response.model_validate(records[0])
    texts = [
        item.arguments if item.type == "function_call" else item.content[0].text
        for item in response.output
    ]
    if streamed:
        assert [event.sequence_number for event in events] == list(range(len(events)))
        deltas = [event for event in events if event.type.endswith(".delta")]
        for index, (item, text) in enumerate(zip(response.output, texts, strict=True)):
            own = [e.delta for e in deltas if (e.output_index, e.item_id) == (index, item.id)]
            assert "".join(own) == text
        assert [e.item for e in events if e.type == "response.output_item.done"] == response.output
    items = list(zip(response.output, texts, strict=True))
    reasoning = "".join(text for item, text in items if item.type == "reasoning")
    calls = [(item.name, text) for item, text in items if item.type == "function_call"]
    return Turn(reasoning, response.output_text, calls, response.status)


def _anthropic(records, streamed):
    from anthropic.lib.streaming._messages import accumulate_event

    if streamed:
        message, partial = None, {}
        for record in records:
            event = _ANTHROPIC_EVENT.validate_python(record)
            message = accumulate_event(event=event, current_snapshot=message, json_bufs=partial)
    else:
        message = anthropic.types.Message.model_validate(records[0])
    blocks = message.content
    return Turn(
        "".join(block.thinking for block in blocks if block.type == "thinking"),
        "".join(block.text for block in blocks if block.type == "text"),
        [(block.name, json.dumps(block.input)) for block in blocks if block.type == "tool_use"],
        message.stop_reason,
    )


def turn(api, answer):
    """Read a reply, whole or streamed, through the SDK's own types."""
    assert answer.status == 200, answer
    read = {"chat": _chat, "responses": _responses, "anthropic": _anthropic}[api]
    return read(answer.records, answer.streamed)
