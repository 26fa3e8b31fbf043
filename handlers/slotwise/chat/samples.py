"""Made-up replies as the model would write them, which its own chat template shows."""

import json
import re
from dataclasses import dataclass, replace

from slotwise.common.errors import RequestError
from slotwise.common.types import Json
from slotwise.protocol.chat import Call, Conversation, Message, PrintChat, Role, Tool

TAG = r"(?:<[^<>\n]+>|\[/?[A-Z_]+\])"
_QUESTION, _THOUGHT, _ANSWER = "Will it rain on the fjord?", "Let me ponder that.", "It may well."
NAME = "get_forecast"
# In alphabetical order, since some templates sort them.
ARGUMENTS: Json = {"city": "Old Bergen", "codes": ["wet", "dry"], "days": 73}
_PROPERTIES = {
    "city": {"type": "string", "description": "Where"},
    "codes": {"type": "array", "items": {"type": "string"}, "description": "What"},
    "days": {"type": "integer", "description": "How long"},
}
_TOOLS = (
    Tool(NAME, "Forecasts", {"type": "object", "properties": _PROPERTIES, "required": ["city"]}),
)
# Some templates insist on ids of nine characters.
_CALLS = (
    Call("000000001", NAME, json.dumps(ARGUMENTS)),
    Call("000000002", NAME, json.dumps({"city": "Oslo"})),
)
_THINKS = {"enable_thinking": True, "thinking": True}
_DOES_NOT_THINK = dict.fromkeys(_THINKS, False)


@dataclass(frozen=True, slots=True)
class Sample:
    chat: Conversation
    prompt: str
    reply: str
    end: str  # what closes the model's turn
    reasoning: str = ""
    text: str = ""
    calls: tuple[Call, ...] = ()


def may_show_a_format(source: str) -> bool:
    """Say from a template's source alone whether rendering samples could be of any use."""
    if "<|channel|>" in source:  # Harmony, which no parser or response template reads
        return False
    return bool(re.search(TAG, source) and re.search("tool_calls|think|reasoning", source))


class Samples:
    """`calls` is empty if the template prints no calls, and `thoughts` if it shows no reasoning."""

    def __init__(self, print_chat: PrintChat, variables: Json) -> None:
        self._print_chat = print_chat
        self._plain = Conversation([Message(Role.USER, _QUESTION)], template_kwargs=variables)
        self._with_tools = replace(self._plain, tools=_TOOLS)
        answer = Message(Role.ASSISTANT, _ANSWER)
        self._end = self._turn(self._plain, answer).partition(_ANSWER)[2].strip()
        # What stands before and after a thought, with its blanks.
        self.opening, self.closing = self._reasoning_markers()
        self.calls = [one for count in (1, 2) if (one := self._calling(_CALLS[:count]))]
        self.thoughts = self._thoughts() if self.closing else []

    def _print(self, chat: Conversation) -> str:
        try:
            return self._print_chat(chat)
        except RequestError:
            return ""

    def _turn(self, chat: Conversation, message: Message | None = None) -> str:
        """Return what follows the question: the message, or else the generation prompt."""
        if message:
            chat = replace(chat, messages=[*chat.messages, message], add_generation_prompt=False)
        return self._print(chat).partition(_QUESTION)[2]

    def _reasoning_markers(self) -> tuple[str, str]:
        chat = _with_variables(self._with_tools, _THINKS)
        thought = Message(Role.ASSISTANT, _ANSWER, reasoning=_THOUGHT, extra={"thinking": _THOUGHT})
        # Some templates keep a thought only beside a call.
        for message in (thought, replace(thought, content="", calls=_CALLS[:1])):
            before, _, after = self._turn(chat, message).partition(_THOUGHT)
            opening = re.search(rf"{TAG}\w*\s*\Z", before)
            following = "" if message.calls else re.escape(_ANSWER)
            closing = re.match(rf"\s*{TAG}\s*(?={following})", after)
            if opening and closing:
                return opening[0], closing[0]
            if after:
                return "", ""
        # Others drop every thought, but open one in the prompt.
        opening = re.search(r"<think>\s*\Z", self._turn(chat))
        return (opening[0], "</think>") if opening else ("", "")

    def _opens_a_thought(self, prompt: str) -> bool:
        return bool(self.opening) and prompt.rstrip().endswith(self.opening.strip())

    def _without_markers(self, text: str) -> str:
        for marker in (self.opening, self.closing):
            text = text.replace(marker.strip(), "")
        return text.strip()

    def _calling(self, calls: tuple[Call, ...]) -> Sample | None:
        chat = self._with_tools
        header = self._without_markers(self._turn(chat))
        turn = self._without_markers(self._turn(chat, Message(Role.ASSISTANT, "", calls)))
        if not turn.startswith(header) or turn.count(NAME) < len(calls):
            return None
        reply, end = turn.removeprefix(header), self._end
        if not reply.endswith(end) and (other_end := re.search(rf"{TAG}\Z", reply)):
            end = other_end[0]
        prompt = self._print(chat)
        if self._opens_a_thought(prompt):
            prompt += self.closing
        return Sample(chat, prompt, reply.removesuffix(end).strip(), end, calls=calls)

    def _after_a_thought(self, sample: Sample) -> Sample:
        prompt = self._print(sample.chat)
        opening = "" if self._opens_a_thought(prompt) else self.opening
        reply = opening + _THOUGHT + self.closing + sample.reply
        return replace(sample, prompt=prompt, reply=reply, reasoning=_THOUGHT)

    def _thoughts(self) -> list[Sample]:
        """Unless the prompt opens or closes a thought, a model may think or answer at once."""
        samples = []
        for variables in ({}, _THINKS, _DOES_NOT_THINK):
            chat = _with_variables(self._plain, variables)
            answer = Sample(chat, self._print(chat), _ANSWER, self._end, text=_ANSWER)
            is_open = self._opens_a_thought(answer.prompt)
            if not is_open:
                samples.append(answer)
            is_closed = answer.prompt.rstrip().endswith(self.closing.strip())
            if is_open or not (is_closed or variables is _DOES_NOT_THINK):
                samples.append(self._after_a_thought(answer))
        for call in self.calls[:1]:
            thinking = replace(call, chat=_with_variables(call.chat, _THINKS))
            samples.append(self._after_a_thought(thinking))
        return samples


def _with_variables(chat: Conversation, variables: Json) -> Conversation:
    return replace(chat, template_kwargs={**chat.template_kwargs, **variables})
