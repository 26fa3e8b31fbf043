"""OpenAI's chat completions."""

import uuid
from collections.abc import Sequence
from dataclasses import dataclass

from slotwise.admission.call import Call
from slotwise.admission.fields import Fields
from slotwise.common.checks import boolean, integer
from slotwise.common.errors import RequestError
from slotwise.common.types import Json
from slotwise.dialects.constraints import read_constraint
from slotwise.dialects.framing import compact, finite
from slotwise.dialects.lmi import COUNT
from slotwise.dialects.openai.completions import read_prompt_logprobs
from slotwise.dialects.openai.messages import read_chat
from slotwise.dialects.openai.reply import Common, OpenAiReply
from slotwise.protocol.engine import Parsed
from slotwise.protocol.jobs import Conversation
from slotwise.text.generation import Generation

# While a tool call is held back, an empty delta this often keeps read timeouts from firing.
_KEEP_ALIVE_TOKENS = 16


@dataclass(slots=True)
class _Channel:
    """Reasoning or content as streamed so far, less trailing blanks that the whole may not have."""

    sent: str = ""
    blanks: str = ""

    def add(self, text: str) -> str:
        text = self.blanks + text
        released = text.rstrip()
        self.blanks = text[len(released) :]
        self.sent += released
        return released

    def rest_of(self, whole: str) -> str:
        if not self.sent:
            return whole
        sent, whole = self.sent.lstrip(), whole.lstrip()
        return whole[len(sent) :] if whole.startswith(sent) else ""


class ChatReply(OpenAiReply):
    """A tool call is always read from the finished text, so streaming cannot change it."""

    def __init__(
        self, common: Common, chat: Conversation, logprobs: bool, echo: bool, reasoning_key: str
    ) -> None:
        super().__init__(common, "chatcmpl", "chat.completion", "chat.completion.chunk")
        self._logprobs, self._reasoning_key = logprobs, reasoning_key
        self._show_reasoning = chat.include_reasoning
        self._most_calls = None if chat.parallel_tool_calls else 1
        self._named_tool = isinstance(chat.tool_choice, dict)
        self._echo = ""
        if echo and (last := chat.messages[-1])["role"] == "assistant":
            content = last["content"] or ""
            self._echo = (
                content if isinstance(content, str) else "".join(p["text"] for p in content)
            )
        self._plain = None if logprobs else self._template(b'{"index":%d,"delta":{"content":%b}')
        self._channels: dict[int, tuple[_Channel, _Channel]] = {}

    def _scores(self, one: Generation, start: int) -> Json | None:
        if not self._logprobs:
            return None

        def scored(token: int, logprob: float | None) -> Json:
            return {
                "token": self._shown(one, token),
                "logprob": finite(logprob),
                "bytes": list(one.vocabulary.piece(token).encode()),
            }

        content = [
            {
                **scored(one.ids[at], one.logprobs[at]),
                "top_logprobs": [
                    scored(*alternative) for alternative in (one.tops[at] if one.tops else ())
                ],
            }
            for at in range(start, len(one.ids))
        ]
        return {"content": content}

    def _message(self, parsed: Parsed) -> Json:
        message: Json = {"content": parsed.content} if parsed.content else {}
        if parsed.reasoning and self._show_reasoning:
            message[self._reasoning_key] = parsed.reasoning
        if parsed.calls:
            message["tool_calls"] = [
                {
                    **({"index": index} if self.streams else {}),
                    "id": call.id or f"call_{uuid.uuid4().hex[:24]}",
                    "type": "function",
                    "function": {"name": call.name, "arguments": call.arguments},
                }
                for index, call in enumerate(parsed.calls[: self._most_calls])
            ]
        return message

    def _delta(self, one: Generation) -> Json:
        if one.parser is None:
            return {"content": one.piece}
        reasoning, content = self._channels[one.index]
        if one.finish:
            whole = one.parser.whole(one.text, one.ids)
            rest = Parsed(reasoning.rest_of(whole.reasoning), content.rest_of(whole.content))
            return self._message(rest._replace(calls=whole.calls))
        new = one.parser.feed(one.piece, [one.token])
        return self._message(Parsed(reasoning.add(new.reasoning), content.add(new.content)))

    def _closing(self, one: Generation, message: Json) -> Json:
        # OpenAI reports a call to a tool that the request named as a plain stop.
        return self._ending(one, called="tool_calls" in message and not self._named_tool)

    def token(self, one: Generation) -> bytes:
        opening = b""
        if one.index not in self._channels:
            self._channels[one.index] = _Channel(), _Channel()
            role = {"role": "assistant", "content": self._echo}
            opening = self._chunk(
                one, {"delta": role, "logprobs": None, "finish_reason": None}, first=True
            )
        elif self._plain and not one.finish and one.parser is None:
            return self._record(self._plain % (one.index, compact(one.piece)))
        delta = self._delta(one)
        silent = not (delta or one.finish or self._logprobs or self._common.token_ids)
        if silent and len(one.ids) % _KEEP_ALIVE_TOKENS:
            return opening
        scores = self._scores(one, len(one.ids) - (one.token >= 0))
        choice = {"delta": delta, "logprobs": scores, **self._closing(one, delta)}
        return opening + self._chunk(one, choice)

    def _whole(self, generations: Sequence[Generation]) -> Json:
        choices = []
        for one in generations:
            parsed = one.parser.whole(one.text, one.ids) if one.parser else Parsed("", one.text)
            message = {
                "role": "assistant",
                "content": None if parsed.calls or parsed.reasoning else "",
                **self._message(parsed._replace(content=self._echo + parsed.content)),
            }
            choice = {"index": one.index, "message": message, "logprobs": self._scores(one, 0)}
            choices.append({**choice, **self._closing(one, message)})
        return {"choices": choices, **self._about_prompt(generations[0])}


def parse(fields: Fields, common: Common, max_logprobs: int, reasoning_key: str) -> Call:
    chat = read_chat(fields)
    chat.streams = common.framing.streams
    logprobs = fields.take("logprobs", boolean, False)
    top = fields.take("top_logprobs", integer(0, max_logprobs), 0)
    if top and not logprobs:
        raise RequestError("top_logprobs needs logprobs: true", param="top_logprobs")
    echo = fields.take("echo", boolean, False)
    return Call(
        fields,
        ChatReply(common, chat, logprobs, echo, reasoning_key),
        [],
        "messages",
        max_tokens=None,
        samples=True,
        use_generation_config=True,
        sequences=fields.take("n", COUNT, 1),
        logprobs=top if logprobs else None,
        prompt_logprobs=read_prompt_logprobs(fields, common, max_logprobs),
        chat=chat,
        constraint=read_constraint(fields),
    )
