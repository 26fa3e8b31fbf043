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

from slotwise.chat import rewrites
from slotwise.chat.schemas import DEFINITIONS
from slotwise.common.errors import RequestError, UnrenderableError, show
from slotwise.common.types import Json
from slotwise.protocol.chat import (
    Call,
    Conversation,
    Message,
    OwnTemplate,
    Part,
    PrintChat,
    Role,
    TextPart,
    Tool,
    ToolChoice,
)

_TOOLS, _CALLS, _TEXT_BESIDE_CALLS = "the tools", "a tool call", "the text beside a tool call"
_NAME, _DOCUMENTS, _LATE_SYSTEM = "a message's name", "documents", "a late system message"
_DEFINITIONS = "a tool whose schema has $defs"
_CACHED_SHAPES, _LARGEST_CACHED = 256, 4096
_KEPT_ROUNDS = 6  # at each end. A round is an assistant's message and what follows it


def _of_role(role: str) -> str:
    return f"a message with the role {show(role)}"


# In the order in which they are tried, each with the loss that it mends. A template that refuses
# a shape does not say why, so then each is tried in turn.
_REWRITES = (
    (_of_role(Role.SYSTEM), rewrites.one_leading_system_message),
    (_LATE_SYSTEM, rewrites.late_system_as_user),
    (_NAME, rewrites.names_as_text),
    (None, rewrites.turns_joined),
    (_CALLS, rewrites.calls_as_text),
    (_TEXT_BESIDE_CALLS, rewrites.text_apart_from_calls),
    (_of_role(Role.TOOL), rewrites.results_as_user_text),
    (_DOCUMENTS, rewrites.documents_as_text),
    (_TOOLS, rewrites.tools_as_text),
    (_DEFINITIONS, rewrites.definitions_inlined),
    (_of_role(Role.SYSTEM), rewrites.system_in_user_message),
)


class _MessageShape(NamedTuple):
    role: str
    is_list: bool
    texts: int
    calls: int
    has_name: bool


class _Shape(NamedTuple):
    messages: tuple[_MessageShape, ...]
    has_tools: bool
    has_definitions: bool
    document_keys: tuple[str, ...]
    add_generation_prompt: bool
    continue_final_message: bool
    variables: str
    template: OwnTemplate | None


def _message_shape(message: Message) -> _MessageShape:
    is_list, texts = False, int(bool(message.content))
    if isinstance(message.content, list):
        is_list = True
        texts = sum(isinstance(part, TextPart) and bool(part.text) for part in message.content)
    has_name = bool(message.name) and message.role != Role.TOOL
    return _MessageShape(message.role, is_list, min(texts, 2), len(message.calls), has_name)


def _abridged(shapes: list[_MessageShape]) -> tuple[_MessageShape, ...]:
    """Leave out the repeats in the middle of a long chat, so that each new turn is no new shape."""
    rounds: list[list[_MessageShape]] = [[]]
    for shape in shapes:
        if shape.role == Role.ASSISTANT:
            rounds.append([])
        rounds[-1].append(shape)
    if len(rounds) > 2 * _KEPT_ROUNDS:
        middle = dict.fromkeys(map(tuple, rounds[_KEPT_ROUNDS:-_KEPT_ROUNDS]))
        rounds[_KEPT_ROUNDS:-_KEPT_ROUNDS] = map(list, middle)
    return tuple(itertools.chain.from_iterable(rounds))


def _shape(chat: Conversation) -> _Shape:
    return _Shape(
        _abridged(list(map(_message_shape, chat.messages))),
        chat.may_call and chat.prints_tools,
        any((tool.parameters or {}).get(key) for tool in chat.tools for key in DEFINITIONS),
        tuple(dict.fromkeys(key for document in chat.documents for key in document)),
        chat.add_generation_prompt,
        chat.continue_final_message,
        json.dumps(chat.template_kwargs),
        chat.template,
    )


def _stand_in(shape: _Shape) -> tuple[Conversation, dict[str, str]]:
    """Return the conversation, and what each of its markers stands for, in their order."""
    markers: dict[str, str] = {}

    def marker(meaning: str) -> str:
        markers[word := f"qz{len(markers)}zq"] = meaning
        return word

    # Some templates insist on ids of nine characters, and on a result for each call in its order.
    call_ids, result_ids = ((f"{number:09}" for number in itertools.count()) for _ in range(2))
    messages, has_begun = [], False
    for role, is_list, texts, calls, has_name in shape.messages:
        meaning = _TEXT_BESIDE_CALLS if calls else _of_role(role)
        if role == Role.SYSTEM and has_begun:
            meaning = _LATE_SYSTEM
        has_begun = has_begun or role != Role.SYSTEM
        name = marker(_NAME) if has_name else None
        words = [marker(meaning) for _ in range(texts)]
        parts: list[Part] = [TextPart(word) for word in words]
        made = [
            Call(next(call_ids), "call", json.dumps({"key": marker(_CALLS)})) for _ in range(calls)
        ]
        content = parts if is_list and parts else "".join(words)
        call_id = next(result_ids) if role == Role.TOOL else None
        messages.append(Message(role, content, tuple(made), call_id, name))
    tools = []
    if shape.has_tools:
        properties: Json = {(key := marker(_TOOLS)): {"type": "string", "description": "A key"}}
        parameters: Json = {"type": "object", "properties": properties, "required": [key]}
        if shape.has_definitions:
            properties["other"] = {"$ref": "#/$defs/Other"}
            parameters["$defs"] = {"Other": {"type": "string", "description": marker(_DEFINITIONS)}}
        tools.append(Tool(marker(_TOOLS), marker(_TOOLS), parameters))
    document = {key: marker(_DOCUMENTS) for key in shape.document_keys}
    chat = Conversation(
        messages,
        tools=tools,
        tool_choice=ToolChoice.NONE,
        add_generation_prompt=shape.add_generation_prompt,
        continue_final_message=shape.continue_final_message,
        documents=[document] if document else [],
        template_kwargs=json.loads(shape.variables),
        template=shape.template,
    )
    return chat, markers


class TemplateProbe:
    def __init__(self, print_chat: PrintChat) -> None:
        self._print = print_chat
        self._cached_probe = functools.lru_cache(_CACHED_SHAPES)(self._probe)

    def _probe(self, shape: _Shape) -> list[str] | None:
        """List what the template drops or moves. None means that it refuses this shape."""
        chat, markers = _stand_in(shape)
        try:
            prompt = self._print(chat).lower()
        except UnrenderableError:
            return None
        found = {match[0]: match.start() for match in re.finditer(r"qz\d+zq", prompt)}
        lost, furthest = [], 0
        for word, meaning in markers.items():
            # Some templates gather every system message at the start.
            if word not in found or (meaning == _LATE_SYSTEM and found[word] < furthest):
                lost.append(meaning)
            elif meaning != _of_role(Role.SYSTEM):
                furthest = max(furthest, found[word])
        return list(dict.fromkeys(lost))

    def _lost(self, chat: Conversation) -> list[str] | None:
        shape = _shape(chat)
        names = (*shape.document_keys, *(message.role for message in shape.messages))
        size = len(shape.variables) + sum(map(len, names))
        return (self._cached_probe if size <= _LARGEST_CACHED else self._probe)(shape)

    def _renders(self, chat: Conversation) -> bool:
        try:
            self._print(chat)
        except UnrenderableError:
            return False
        return True

    def printable(self, chat: Conversation) -> Conversation:
        """Return the conversation in a form of which the template prints everything."""
        rewritten, lost = chat, self._lost(chat)
        if lost == []:
            return chat
        if lost is None and self._renders(chat):  # the template needs more than a stand-in has
            return chat
        known_loss = lost
        # One rewrite can call for an earlier one, as when it leaves two users' turns side by side.
        for loss, rewrite in _REWRITES * 2:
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
