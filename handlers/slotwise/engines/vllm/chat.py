"""Chats that need vLLM's own renderer: those with media, and those whose format is code."""

import asyncio
import threading
from dataclasses import replace
from typing import Any

from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionResponse
from vllm.entrypoints.openai.completion.protocol import CompletionResponse
from vllm.renderers.hf import resolve_chat_template
from vllm.utils.mistral import is_mistral_tokenizer

from slotwise.chat.printer import NO_TEMPLATE
from slotwise.common.errors import RequestError, UnrenderableError
from slotwise.engines.vllm import media
from slotwise.engines.vllm.parsers import as_request
from slotwise.protocol.chat import Conversation, PrintChat, ToolChoice
from slotwise.protocol.engine import RenderedChat
from slotwise.settings.model import Settings

_PRINTED = "{{ printed }}"


def response_object(body: Any) -> Any:
    kinds = {"chat.completion": ChatCompletionResponse, "text_completion": CompletionResponse}
    kind = kinds.get(body.get("object", "")) if isinstance(body, dict) else None
    return kind.model_validate(body) if kind else body


class ChatRenderer:
    def __init__(self, settings: Settings, renderer: Any, model_config: Any) -> None:
        self._settings, self._renderer, self._model_config = settings, renderer, model_config
        self._template = settings.read_chat_template()
        self._lock = threading.Lock()  # the renderer reconfigures its tokenizer on each call
        self._loop = asyncio.get_running_loop()

    @property
    def renders_every_chat(self) -> bool:
        """Say whether the model's format is code in vLLM, as Mistral's is, and not a template."""
        return type(self._renderer).__name__ != "HfRenderer"

    def found_template(self) -> str | None:
        """Return the processor's template or vLLM's fallback, where vLLM would use one."""
        if self.renders_every_chat:
            return None
        tokenizer = self._renderer.tokenizer
        found: str | None = resolve_chat_template(
            tokenizer, None, None, model_config=self._model_config
        )
        return found

    def __call__(self, chat: Conversation, print_chat: PrintChat) -> RenderedChat:
        try:
            if chat.template:  # an adapter's, which may have to run in the sandbox
                printed = replace(chat, template_kwargs={"printed": print_chat(chat)})
                return self._render(replace(printed, continue_final_message=False), _PRINTED)
            return self._render(chat, self._template)
        except RequestError:
            raise
        except Exception as error:
            if type(error).__name__ == "ChatTemplateResolutionError":
                raise RequestError(NO_TEMPLATE, param="messages") from None
            if chat.media and type(error).__name__ != "TemplateError":
                raise UnrenderableError(error, "vLLM's media processor") from None
            raise UnrenderableError(error) from None

    def _render_media(self, messages: list[Any], params: Any, tokenising: Any) -> Any:
        """Only the async call keeps media on vLLM's own thread for it, away from other chats.

        vLLM's shared cache assumes that whatever is rendered reaches the engine. A request may yet
        be refused, so that cache is skipped.
        """
        config = self._model_config.multimodal_config
        params = params.with_defaults(None, default_media_io_kwargs=config.media_io_kwargs)
        call = self._renderer.render_chat_async([messages], params, tokenising, skip_mm_cache=True)
        _, (prompt,) = asyncio.run_coroutine_threadsafe(call, self._loop).result()
        return prompt

    def _render(self, chat: Conversation, template: str | None) -> RenderedChat:
        request = as_request(replace(chat, tool_choice=ToolChoice.NONE), None, to_render=True)
        if mistral := is_mistral_tokenizer(self._renderer.tokenizer):
            from vllm.tokenizers import mistral as rules

            rules.maybe_serialize_tool_calls(request)
            rules.truncate_tool_call_ids(request)
            rules.validate_request_params(request)
        tools = None
        if request.tools and chat.prints_tools:
            tools = [tool.model_dump() for tool in request.tools]
        content_format = "openai" if chat.template else self._settings.chat_template_content_format
        params = request.build_chat_params(template, content_format).with_defaults(
            {"tools": tools, "tokenize": mistral or self._model_config.enable_prompt_embeds}
        )
        # Admission applies the length limit and any truncation, as for every other prompt.
        unlimited = type(request.build_tok_params(self._model_config))(
            max_total_tokens=None, add_special_tokens=request.add_special_tokens
        )
        if chat.media:
            messages = media.with_media(request.messages, chat, mistral)
            prompt = self._render_media(messages, params, unlimited)
        else:
            with self._lock:
                _, (prompt,) = self._renderer.render_chat([request.messages], params, unlimited)
        return RenderedChat(list(prompt["prompt_token_ids"]), media=prompt if chat.media else None)
