"""Renders a chat through the model's Jinja template, for engines that do not do it themselves."""

import functools
import json
from typing import Any

from slotwise.common.errors import RequestError, UnrenderableError
from slotwise.common.types import Json
from slotwise.protocol.engine import RenderedChat
from slotwise.protocol.jobs import Constraint, Conversation
from slotwise.text.vocabulary import Vocabulary

NO_TEMPLATE = (
    "messages cannot be used: this model has no chat template. "
    "Set option.chat_template, or send a plain prompt"
)
_MARK = "qzzq"
_OWN_FIELDS = {"add_generation_prompt", "continue_final_message", "documents"}


def _call_for_template(call: Json) -> Json:
    """OpenAI sends a call's arguments as text, and templates expect an object. vLLM's rules."""
    function = call.get("function")
    if not isinstance(function, dict):
        return call
    arguments = function.get("arguments")
    try:
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):  # refusing it would fail every later turn of the chat
        arguments = None
    arguments = arguments if isinstance(arguments, dict) else {}
    return {**call, "function": {**function, "arguments": arguments}}


def _for_template(message: Json, as_parts: bool) -> Json:
    content = message["content"]
    if not isinstance(content, list):
        content = [] if content is None else [{"type": "text", "text": content}]
    is_text = all(part["type"] == "text" for part in content)
    if not as_parts or (message["role"] == "tool" and is_text):
        content = "\n".join(part["text"] for part in content if "text" in part)
    message = {**message, "content": content}
    if "tool_calls" in message:
        message["tool_calls"] = list(map(_call_for_template, message["tool_calls"]))
    return message


class TemplateRenderer:
    def __init__(
        self, tokenizer: Any, vocabulary: Vocabulary, template: str | None, content_format: str
    ) -> None:
        self._tokenizer, self._vocabulary = tokenizer, vocabulary
        self._template, self._content_format = template, content_format
        self._takes_parts = functools.lru_cache(64)(self._try_parts)

    def _try_parts(self, template: str | None) -> bool:
        """Say whether a template reads a list of parts, rather than printing or dropping it."""
        if self._content_format != "auto":
            return self._content_format == "openai"
        messages = [{"role": "user", "content": [{"type": "text", "text": _MARK}]}]
        try:
            text = self._tokenizer.apply_chat_template(
                messages, chat_template=template, tokenize=False
            )
        except Exception:  # templates raise whatever they like
            return False
        return _MARK in text and f"'{_MARK}'" not in text and f'"{_MARK}"}}' not in text

    def __call__(self, chat: Conversation, constraint: Constraint | None) -> RenderedChat:
        # The template has already written the start token.
        token_ids = self._vocabulary.encode(self.print(chat), special=chat.add_special_tokens)
        return RenderedChat(token_ids, constraint)

    def print(self, chat: Conversation) -> str:
        template = chat.template or self._template
        if not template and not getattr(self._tokenizer, "chat_template", None):
            raise RequestError(NO_TEMPLATE, param="messages")
        variables = dict(chat.template_kwargs)
        if name := min(variables.keys() & _OWN_FIELDS, default=None):
            message = f"chat_template_kwargs.{name} is refused; send {name} as a field of the chat"
            raise RequestError(message, param="chat_template_kwargs")
        if chat.reasoning_effort:
            variables["reasoning_effort"] = chat.reasoning_effort
            variables.setdefault("enable_thinking", chat.reasoning_effort != "none")
        as_parts = self._takes_parts(template)
        try:
            text = self._tokenizer.apply_chat_template(
                [_for_template(message.for_template(), as_parts) for message in chat.messages],
                chat_template=template,
                tools=chat.tools if chat.prints_tools else None,
                documents=chat.documents,
                add_generation_prompt=chat.add_generation_prompt,
                continue_final_message=chat.continue_final_message,
                tokenize=False,
                **variables,
            )
        except Exception as error:  # templates raise whatever they like
            raise UnrenderableError(error) from None
        return str(text)
