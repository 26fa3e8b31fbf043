"""OpenAI's chat completions."""

import uuid
from collections import abc

from slotwise.common.checks import boolean, integer
from slotwise.common.errors import RequestError
from slotwise.common.types import Json
from slotwise.dialects.base import WireRequest
from slotwise.dialects.openai.messages import read_conversation
from slotwise.dialects.openai.shared import OpenAiDialect, OpenAiRenderer, ReplyOptions, position_of
from slotwise.dialects.prompts import COUNT
from slotwise.protocol.chat import Message, TextPart
from slotwise.protocol.dialect import Parsed
from slotwise.protocol.events import (
    Events,
    Output,
    ReasoningDelta,
    TextDelta,
    Token,
    ToolArgumentsDelta,
    ToolCall,
    ToolCallStart,
)
from slotwise.protocol.jobs import GenerateJob
from slotwise.wire.framing import compact, finite

# While a tool call is held back, an empty delta this often keeps read timeouts from firing.
_KEEP_ALIVE_TOKENS = 16
_UNSUPPORTED = {"moderation": "there is no moderation model"}


def _call(call: ToolCall) -> Json:
    return {
        "id": call.id or f"call_{uuid.uuid4().hex[:24]}",
        "type": "function",
        "function": {"name": call.name, "arguments": call.arguments},
    }


def _call_deltas(output: Output, events: Events) -> list[Json]:
    """A call that starts in these events comes with as much of its arguments as they have."""
    deltas: list[Json] = []
    index = len(output.tool_calls) - sum(type(event) is ToolCallStart for event in events) - 1
    for event in events:
        if type(event) is ToolCallStart:
            index += 1
            deltas.append({"index": index, **_call(ToolCall(event.id, event.name))})
        elif type(event) is ToolArgumentsDelta:
            if not deltas:
                deltas.append({"index": index, "function": {"arguments": ""}})
            deltas[-1]["function"]["arguments"] += event.text
    return deltas


class ChatRenderer(OpenAiRenderer):
    def __init__(
        self,
        options: ReplyOptions,
        logprobs: bool,
        echoed: str,
        reasoning_key: str | None,  # None leaves the reasoning out
        names_its_tool: bool,
    ) -> None:
        super().__init__(options, "chatcmpl", "chat.completion", "chat.completion.chunk")
        self._has_logprobs, self._echoed = logprobs, echoed
        self._reasoning_key, self._names_its_tool = reasoning_key, names_its_tool
        choice = b'{"index":%d,"delta":{"content":%b}'
        self._template = None if logprobs else self._make_template(choice)
        self._opened: set[int] = set()

    def _logprobs(self, output: Output, start: int) -> Json | None:
        if not self._has_logprobs:
            return None

        def scored(token: int, logprob: float | None) -> Json:
            return {
                "token": self._shown(output, token),
                "logprob": finite(logprob),
                "bytes": list(output.vocabulary.piece_bytes(token)),
            }

        content = []
        for at in range(start, len(output.ids)):
            top = [scored(*other) for other in output.tops[at]] if output.tops else []
            content.append({**scored(output.ids[at], output.logprobs[at]), "top_logprobs": top})
        return {"content": content, "refusal": None}

    def _closing(self, output: Output, start: int) -> Json:
        # OpenAI reports a call to a tool that the request named as a plain stop.
        return self._ending(output, start, bool(output.tool_calls) and not self._names_its_tool)

    def _delta(self, output: Output, events: Events) -> Json:
        delta: Json = {}
        for event in events:
            if type(event) is TextDelta:
                delta["content"] = delta.get("content", "") + event.text
        for event in events:
            if type(event) is ReasoningDelta and self._reasoning_key:
                delta[self._reasoning_key] = delta.get(self._reasoning_key, "") + event.text
        if output.tool_calls and (calls := _call_deltas(output, events)):
            delta["tool_calls"] = calls
        return delta

    def record(self, output: Output, events: Events) -> bytes:
        opening = b""
        if output.index not in self._opened:
            self._opened.add(output.index)
            role = {"role": "assistant", "content": self._echoed}
            choice = {"delta": role, "logprobs": None, "finish_reason": None}
            opening = self._chunk(output, choice, first=True)
        elif self._template and len(events) == 2 and type(events[1]) is TextDelta:
            return self._frame(self._template % (output.index, compact(events[1].text)))
        delta = self._delta(output, events)
        has_news = delta or output.finished or self._has_logprobs or self._options.token_ids
        if not has_news and len(output.ids) % _KEEP_ALIVE_TOKENS:
            return opening
        assert type(events[0]) is Token
        start = position_of(events[0], output)
        choice = {"delta": delta, "logprobs": self._logprobs(output, start)}
        return opening + self._chunk(output, {**choice, **self._closing(output, start)})

    def _message(self, output: Output) -> Json:
        content, reasoning = self._echoed + output.text, output.reasoning
        message: Json = {"role": "assistant", "content": content, "refusal": None}
        if not content and (output.tool_calls or reasoning):
            message["content"] = None
        if reasoning and self._reasoning_key:
            message[self._reasoning_key] = reasoning
        if output.tool_calls:
            message["tool_calls"] = list(map(_call, output.tool_calls))
        return message

    def _whole(self, outputs: abc.Sequence[Output]) -> Json:
        choices = [
            {
                "index": output.index,
                "message": self._message(output),
                "logprobs": self._logprobs(output, 0),
                **self._closing(output, 0),
            }
            for output in outputs
        ]
        return {"choices": choices, **self._about_prompt(outputs[0])}


def _text_to_continue(message: Message) -> str:
    if message.role != "assistant" or message.content is None:
        return ""
    if isinstance(message.content, str):
        return message.content
    return "".join(part.text for part in message.content if isinstance(part, TextPart))


class ChatDialect(OpenAiDialect):
    routes = ("/v1/chat/completions",)

    def claims(self, body: Json, headers: dict[str, str]) -> bool:
        return body.get("messages") is not None

    def parse(self, request: WireRequest) -> Parsed:
        fields = request.fields
        options = self.read_reply_options(request, self.configured_format(for_chats=True))
        chat = read_conversation(fields, options.framing.streams)
        fields.refuse(_UNSUPPORTED)
        if "web_search_options" in fields:  # an empty object turns it on
            message = "web_search_options is refused: hosted tools are not supported"
            raise RequestError(message, param="web_search_options")
        fields.take("details", boolean)  # LMI's clients send it in every request
        logprobs = fields.take("logprobs", boolean, False)
        top = fields.take("top_logprobs", integer(0, self.info.max_logprobs), 0)
        if top and not logprobs:
            raise RequestError("top_logprobs needs logprobs: true", param="top_logprobs")
        echoed = _text_to_continue(chat.messages[-1]) if fields.take("echo", boolean) else ""
        reasoning_key = None
        if fields.take("include_reasoning", boolean, True):
            is_rolling = self.settings.reply_style in ("rolling", "tgi")
            reasoning_key = "reasoning_content" if is_rolling else "reasoning"
        job = GenerateJob(
            [chat],
            sequences_per_prompt=fields.take("n", COUNT, 1),
            logprobs=top if logprobs else None,
            prompt_logprobs=options.prompt_logprobs,
            spellings={
                "prompt": "messages",
                "sequences_per_prompt": "n",
                "logprobs": "top_logprobs",
            },
        )
        names_its_tool = chat.named_tool is not None
        return job, ChatRenderer(options, logprobs, echoed, reasoning_key, names_its_tool)
