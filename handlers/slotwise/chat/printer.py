"""Prints a chat through a Jinja template, with the same result on every engine."""

import functools
import re
from typing import Any

import pydantic_core

from slotwise.chat.sandbox import TemplateSandbox
from slotwise.common.errors import RequestError, UnrenderableError
from slotwise.common.types import Json
from slotwise.protocol.chat import Conversation, Message, Role

NO_TEMPLATE = (
    "messages cannot be used: this model has no chat template. "
    "Set option.chat_template, or send a plain prompt"
)
_MARK = "qzzq"


@functools.lru_cache(64)
def words_in(source: str) -> frozenset[str]:
    """List a template's words. It cannot read a variable or a key whose name is not among them."""
    return frozenset(re.findall(r"\w+", source))


def arguments_object(text: str) -> Json:
    """Templates expect an object. Refusing other text would fail every later turn of the chat."""
    try:
        value = pydantic_core.from_json(text)
    except ValueError:
        value = text.strip()
    if isinstance(value, dict):
        return value
    return {} if value in ("", None, []) else {"arguments": value}


def _for_template(message: Message, as_parts: bool) -> Json:
    printed = message.for_template()
    content = printed["content"]
    if not as_parts:
        printed["content"] = message.text
    elif not isinstance(content, list):
        if message.role == Role.TOOL:
            printed["content"] = message.text
        else:
            printed["content"] = [] if content is None else [{"type": "text", "text": content}]
    elif message.role == Role.TOOL and all(part["type"] == "text" for part in content):
        printed["content"] = message.text
    for call in printed.get("tool_calls", ()):
        call["function"]["arguments"] = arguments_object(call["function"]["arguments"])
    return printed


class TemplatePrinter:
    """`given` is option.chat_template, and `found` is one that the engine found with the model."""

    def __init__(
        self, tokenizer: Any, given: str | None, found: str | None, content_format: str
    ) -> None:
        self._tokenizer, self._given, self._found = tokenizer, given, found
        self._content_format = content_format
        self._takes_parts = functools.lru_cache(64)(self._try_parts)
        self._sandbox = TemplateSandbox()

    def close(self) -> None:
        self._sandbox.close()

    def source(self, chat: Conversation) -> str:
        """Return the template that applies to a chat, or an empty string if there is none."""
        if chat.template and chat.template.source:
            return chat.template.source
        own = getattr(self._tokenizer, "chat_template", None)
        if isinstance(own, dict):  # transformers' named templates
            usual = "tool_use" if chat.tools and "tool_use" in own else "default"
            if self._given in own:
                return str(own[self._given])
            own = own.get(usual)
        # A processor's template often lacks tools, so vLLM prefers the tokenizer's for them.
        found = (own or self._found) if chat.tools and not chat.media else (self._found or own)
        return self._given or found or ""

    def _apply(self, source: str, is_trusted: bool, messages: list[Json], **more: Any) -> str:
        if not is_trusted:
            source, more = self._sandbox.stand_in(source, more)
        apply = self._tokenizer.apply_chat_template
        return str(apply(messages, chat_template=source, tokenize=False, **more))

    def _try_parts(self, source: str, is_trusted: bool, role: str) -> bool:
        """Say whether a template reads a role's list of parts, and does not print or drop it."""
        if self._content_format != "auto":
            return self._content_format == "openai"
        messages = [{"role": role, "content": [{"type": "text", "text": _MARK}]}]
        if role != Role.USER:
            messages.append({"role": "user", "content": [{"type": "text", "text": "?"}]})
        try:
            text = self._apply(source, is_trusted, messages)
        except RequestError:
            raise
        except Exception:  # templates raise whatever they like
            return False
        return _MARK in text and f"'{_MARK}'" not in text and f'"{_MARK}"}}' not in text

    def __call__(self, chat: Conversation) -> str:
        source = self.source(chat)
        if not source:
            raise RequestError(NO_TEMPLATE, param="messages")
        is_trusted = chat.template is None or chat.template.is_trusted
        as_parts = bool(chat.media) or self._takes_parts(source, is_trusted, "user")
        messages = []
        for message in chat.messages:
            takes_parts = as_parts
            if as_parts and message.role in (Role.SYSTEM, Role.DEVELOPER) and not chat.media:
                takes_parts = self._takes_parts(source, is_trusted, str(message.role))
            messages.append(_for_template(message, takes_parts))
        tools = [tool.for_template() for tool in chat.tools] if chat.prints_tools else []
        special_tokens = dict(chat.template.special_tokens) if chat.template else {}
        try:
            return self._apply(
                source,
                is_trusted,
                messages,
                tools=tools or None,
                documents=list(chat.documents) or None,
                add_generation_prompt=chat.add_generation_prompt,
                continue_final_message=chat.continue_final_message,
                **{**special_tokens, **chat.template_variables},
            )
        except RequestError:
            raise
        except Exception as error:  # templates raise whatever they like
            raise UnrenderableError(error) from None
