"""Renders a chat through the model's Jinja template, for engines that do not do it themselves."""

import contextlib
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


def _for_template(message: Json, as_parts: bool) -> Json:
    content = message.get("content") or ""
    if as_parts and isinstance(content, str):
        content = [{"type": "text", "text": content}]
    elif not as_parts and isinstance(content, list):
        content = "\n".join(part["text"] for part in content if "text" in part)
    message = {**message, "content": content}
    for call in message.get("tool_calls") or ():
        # OpenAI sends a call's arguments as text; templates expect the object.
        with contextlib.suppress(TypeError, KeyError, ValueError):
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    return message


class TemplateRenderer:
    def __init__(
        self, tokenizer: Any, vocabulary: Vocabulary, template: str | None, content_format: str
    ) -> None:
        self._tokenizer, self._vocabulary = tokenizer, vocabulary
        self._template, self._as_parts = template, content_format == "openai"

    def __call__(self, chat: Conversation, constraint: Constraint | None) -> RenderedChat:
        # The template has already written the start token.
        token_ids = self._vocabulary.encode(self.print(chat), special=chat.add_special_tokens)
        return RenderedChat(token_ids, constraint)

    def print(self, chat: Conversation) -> str:
        if chat.tools or chat.tool_choice not in (None, "none", "auto"):
            raise RequestError("tools need the vllm engine and its parsers", param="tools")
        template = chat.template or self._template
        if not template and not getattr(self._tokenizer, "chat_template", None):
            raise RequestError(NO_TEMPLATE, param="messages")
        variables = dict(chat.template_kwargs)
        if chat.reasoning_effort:
            variables["reasoning_effort"] = chat.reasoning_effort
            variables.setdefault("enable_thinking", chat.reasoning_effort != "none")
        try:
            text = self._tokenizer.apply_chat_template(
                [
                    _for_template(message.for_template(), self._as_parts)
                    for message in chat.messages
                ],
                chat_template=template,
                documents=chat.documents,
                add_generation_prompt=chat.add_generation_prompt,
                continue_final_message=chat.continue_final_message,
                tokenize=False,
                **variables,
            )
        except Exception as error:  # templates raise whatever they like
            raise UnrenderableError(error) from None
        return str(text)
