"""Makes sure that a chat template prints every message, tool and tool call of a conversation.

Templates skip what they do not know, without an error. So a stand-in for the conversation is
rendered first. It has the same shape, and a marker in place of each text. If a marker is missing
from the prompt, the conversation is rewritten (see `rewrites.py`), or else refused.
"""

import functools
import itertools
import json
import re
from typing import NamedTuple

from slotwise.common import limits
from slotwise.common.errors import RequestError, show
from slotwise.common.types import Json
from slotwise.protocol.engine import ChatRenderer
from slotwise.protocol.jobs import Conversation, Message, Part, TextPart
from slotwise.text import rewrites
from slotwise.text.vocabulary import Vocabulary

_TOOLS, _CALLS, _TEXT_BESIDE_CALLS = "the tools", "a tool call", "the text beside a tool call"
_REMEMBERED, _LARGEST_REMEMBERED = 256, 4096


def _of_role(role: str) -> str:
    return f"a message with the role {show(role)}"


# In the order in which they are tried, each with the loss that it mends.
_REWRITES = (
    (_of_role("system"), rewrites.one_system_message),
    (_CALLS, rewrites.calls_as_text),
    (_TEXT_BESIDE_CALLS, rewrites.text_apart_from_calls),
    (_of_role("tool"), rewrites.results_as_user_text),
    (_TOOLS, rewrites.tools_as_text),
    (_of_role("system"), rewrites.system_in_user_message),
)


class _MessageShape(NamedTuple):
    role: str
    is_list: bool
    texts: int
    calls: int


class _Shape(NamedTuple):
    messages: tuple[_MessageShape, ...]
    has_tools: bool
    add_generation_prompt: bool
    continue_final_message: bool
    variables: str
    template: str | None


def _shape(chat: Conversation) -> _Shape:
    messages = []
    for message in chat.messages:
        texts = sum(isinstance(part, TextPart) and bool(part.text) for part in message.parts)
        calls = len(message.extra.get("tool_calls", ()))
        is_list = isinstance(message.content, list)
        messages.append(_MessageShape(message.role, is_list, min(texts, 2), calls))
    return _Shape(
        tuple(messages),
        chat.may_call and chat.prints_tools,
        chat.add_generation_prompt,
        chat.continue_final_message,
        json.dumps(chat.template_kwargs),
        chat.template,
    )


def _stand_in(shape: _Shape) -> tuple[Conversation, dict[str, str]]:
    """Return the conversation, and what each of its markers stands for."""
    markers: dict[str, str] = {}

    def marker(meaning: str) -> str:
        markers[word := f"qz{len(markers)}zq"] = meaning
        return word

    # Some templates insist on ids of nine characters, and on a result for each call in its order.
    call_ids, result_ids = ((f"{number:09}" for number in itertools.count()) for _ in range(2))
    messages = []
    for role, is_list, texts, calls in shape.messages:
        words = [marker(_TEXT_BESIDE_CALLS if calls else _of_role(role)) for _ in range(texts)]
        extra: Json = {"tool_call_id": next(result_ids)} if role == "tool" else {}
        for _ in range(calls):
            function = {"name": "call", "arguments": json.dumps({"key": marker(_CALLS)})}
            call = {"id": next(call_ids), "type": "function", "function": function}
            extra.setdefault("tool_calls", []).append(call)
        parts: list[Part] = [TextPart(word) for word in words]
        messages.append(Message(role, parts if is_list and parts else "".join(words), extra))
    chat = Conversation(
        messages,
        tool_choice="none",
        add_generation_prompt=shape.add_generation_prompt,
        continue_final_message=shape.continue_final_message,
        template_kwargs=json.loads(shape.variables),
        template=shape.template,
    )
    if shape.has_tools:
        properties = {"key": {"type": "string", "description": "A key"}}
        parameters = {"type": "object", "properties": properties, "required": ["key"]}
        function = {"name": marker(_TOOLS), "description": "A tool"}
        chat.tools = [{"type": "function", "function": {**function, "parameters": parameters}}]
    return chat, markers


class TemplateProbe:
    def __init__(self, render: ChatRenderer, vocabulary: Vocabulary, source: str) -> None:
        """`source` is the text of the template that chats have unless they bring their own."""
        self._render, self._vocabulary, self._source = render, vocabulary, source
        self._remembered = functools.lru_cache(_REMEMBERED)(self._probe)

    def _probe(self, shape: _Shape) -> list[str] | None:
        """List what the template drops. None means that it refuses this shape."""
        chat, markers = _stand_in(shape)
        try:
            prompt = self._vocabulary.decode(self._render(chat, None).token_ids, False)
        except RequestError:
            return None
        found = set(re.findall(r"qz\d+zq", prompt.lower()))
        return list(dict.fromkeys(markers[word] for word in markers if word not in found))

    def _lost(self, chat: Conversation) -> list[str] | None:
        shape = _shape(chat)
        size = len(shape.variables) + sum(len(message.role) for message in shape.messages)
        return (self._remembered if size <= _LARGEST_REMEMBERED else self._probe)(shape)

    def _renders(self, chat: Conversation) -> bool:
        try:
            self._render(chat, None)
        except RequestError:
            return False
        return True

    def printable(self, chat: Conversation) -> Conversation:
        """Return the conversation in a form of which the template prints everything."""
        has_developer = any(message.role == "developer" for message in chat.messages)
        if has_developer and not re.search(r"['\"]developer['\"]", chat.template or self._source):
            chat = rewrites.developer_as_system(chat)
        if sum(len(m.extra.get("tool_calls", ())) for m in chat.messages) > limits.MESSAGES:
            raise RequestError(f"messages has over {limits.MESSAGES} tool calls", param="messages")
        rewritten, lost = chat, self._lost(chat)
        if lost is None and self._renders(chat):  # the template needs more than a stand-in has
            return chat
        known_loss = lost
        for loss, rewrite in _REWRITES:
            if lost is None or loss in lost:
                rewritten = rewrite(rewritten)
                lost = self._lost(rewritten)
                known_loss = lost or known_loss
        if lost == []:
            return rewritten
        if not known_loss:  # rendering the conversation itself will give the template's reason
            return chat
        message = f"messages has {known_loss[0]}, which the chat template would leave out"
        raise RequestError(message, param="messages")
