"""Chats through vLLM's own renderer and parsers, so the prompt is the one `vllm serve` builds."""

import asyncio
import json
import threading
from typing import Any

from pydantic import ValidationError
from vllm.entrypoints.openai.chat_completion.protocol import (
    ChatCompletionRequest,
    ChatCompletionResponse,
)
from vllm.entrypoints.openai.completion.protocol import CompletionResponse
from vllm.parser import ParserManager
from vllm.utils.mistral import is_mistral_tokenizer

from slotwise.common import logs
from slotwise.common.errors import LoadError, RequestError, UnrenderableError
from slotwise.common.types import Json
from slotwise.engines.base import accepted
from slotwise.engines.vllm import compat, media
from slotwise.protocol.engine import ParsedCall, ParsedChat, RenderedChat
from slotwise.protocol.jobs import Constraint, Conversation
from slotwise.settings.model import Settings
from slotwise.text.templates import NO_TEMPLATE

_CONSTRAINT_KINDS = ("json", "json_object", "regex", "choice", "grammar", "structural_tag")
_NOTHING = ParsedChat("", "")


def response_object(body: Any) -> Any:
    kinds = {"chat.completion": ChatCompletionResponse, "text_completion": CompletionResponse}
    kind = kinds.get(body.get("object", "")) if isinstance(body, dict) else None
    return kind.model_validate(body) if kind else body


def parser_class(settings: Settings, model_config: Any, tokenizer: Any) -> Any:
    try:
        return ParserManager.get_parser(
            **accepted(
                ParserManager.get_parser,
                tool_parser_name=settings.tool_call_parser,
                reasoning_parser_name=settings.reasoning_parser
                if settings.enable_reasoning
                else None,
                enable_auto_tools=bool(settings.tool_call_parser),
                model_name=model_config.model,
                tokenizer=tokenizer,
            )
        )
    except Exception as error:
        raise LoadError(
            f"option.tool_call_parser or option.reasoning_parser cannot be used: "
            f"{error} {error.__cause__ or ''}"
        ) from error


class _Parser:
    def __init__(self, new_parser: Any, request: Any, prompt_ids: list[int]) -> None:
        self._new_parser, self._request, self._prompt_ids = new_parser, request, prompt_ids
        self._streaming = new_parser() if request.stream else None

    def feed(self, text: str, token_ids: list[int]) -> ParsedChat:
        if self._streaming is None:
            return _NOTHING
        parse = self._streaming.parse_delta
        try:
            delta = parse(text, token_ids, self._request, self._prompt_ids, finished=False)
        except Exception as error:  # the finished text is read afresh, so nothing is lost
            logs.about_request("vLLM's streaming parser failed", error)
            delta, self._streaming = None, None
        if delta is None:
            return _NOTHING
        if delta.tool_calls:
            self._streaming = None
        return ParsedChat(delta.reasoning or "", delta.content or "")

    def whole(self, text: str, token_ids: list[int]) -> ParsedChat:
        parse = self._new_parser().parse
        offered = accepted(parse, enable_auto_tools=True, model_output_token_ids=token_ids)
        reasoning, content, calls = parse(text, self._request, **offered)
        found = [ParsedCall(call.id, call.name, call.arguments) for call in calls or ()]
        return ParsedChat(reasoning or "", content or "", found)


class ChatRenderer:
    def __init__(self, settings: Settings, renderer: Any, model_config: Any) -> None:
        self._settings, self._renderer, self._model_config = settings, renderer, model_config
        self._template = settings.read_chat_template()
        self._parser_class = parser_class(settings, model_config, renderer.tokenizer)
        self._lock = threading.Lock()  # the renderer reconfigures its tokenizer on each call
        self._loop = asyncio.get_running_loop()

    def _check(self, chat: Conversation) -> None:
        if self._model_config.hf_config.model_type == "gpt_oss":
            raise RequestError(
                "messages is refused: GPT-OSS chats need the Harmony format, which is not "
                "supported; send a rendered prompt",
                param="messages",
            )
        if chat.tools and chat.tool_choice != "none":
            if not self._settings.tool_call_parser:
                raise RequestError("tools need option.tool_call_parser", param="tools")
            if chat.tool_choice in (None, "auto") and not self._settings.enable_auto_tool_choice:
                raise RequestError(
                    "tool_choice auto needs option.enable_auto_tool_choice=true",
                    param="tool_choice",
                )

    def _request(self, chat: Conversation, constraint: Constraint | None) -> Any:
        fields = {
            "messages": [media.without_media(message.for_template()) for message in chat.messages],
            "tools": chat.tools,
            "tool_choice": chat.tool_choice,
            "parallel_tool_calls": chat.parallel_tool_calls,
            "add_generation_prompt": chat.add_generation_prompt,
            "continue_final_message": chat.continue_final_message,
            "add_special_tokens": chat.add_special_tokens,
            "reasoning_effort": chat.reasoning_effort,
            "documents": chat.documents,
            "chat_template_kwargs": chat.template_kwargs or None,
            "structured_outputs": constraint and {constraint.kind: constraint.value},
            "stream": chat.streams,
        }
        return ChatCompletionRequest(**{k: v for k, v in fields.items() if v is not None})

    def __call__(self, chat: Conversation, constraint: Constraint | None) -> RenderedChat:
        self._check(chat)
        try:
            return self._render(chat, self._request(chat, constraint), constraint)
        except ValidationError as error:
            first = error.errors()[0]  # without its input, which is the prompt
            where = ".".join(str(part) for part in first["loc"][:3])
            raise RequestError(f"{where or 'tools'}: {first['msg']}", param=where or None) from None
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

    def _render(
        self, chat: Conversation, request: Any, constraint: Constraint | None
    ) -> RenderedChat:
        tokenizer, template = self._renderer.tokenizer, chat.template or self._template
        if mistral := is_mistral_tokenizer(tokenizer):
            from vllm.tokenizers import mistral as rules

            rules.maybe_serialize_tool_calls(request)
            rules.truncate_tool_call_ids(request)
            rules.validate_request_params(request)
        tools = [tool.model_dump() for tool in request.tools] if request.tools else None
        content_format = self._settings.chat_template_content_format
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
        rendered = RenderedChat(list(prompt["prompt_token_ids"]), constraint)
        rendered.media = prompt if chat.media else None
        always = getattr(self._parser_class, "always_adjust_request", False) is True
        if self._parser_class and (tools or always or self._parser_class.reasoning_parser_cls):
            self._add_parser(rendered, request, params.chat_template_kwargs)
        return rendered

    def _add_parser(self, rendered: RenderedChat, request: Any, variables: Json) -> None:
        def new_parser() -> Any:
            parser = self._parser_class(
                self._renderer.tokenizer,
                request.tools,
                model_config=self._model_config,
                chat_template_kwargs=variables,
            )
            compat.give_prompt_to_parser(parser, rendered.token_ids)
            return parser

        parser = new_parser()
        before = request.structured_outputs
        request = parser.adjust_request(request=request)
        if (added := request.structured_outputs) and added is not before:
            kind = next(kind for kind in _CONSTRAINT_KINDS if getattr(added, kind) is not None)
            value = getattr(added, kind)
            value = json.loads(value) if kind == "json" and isinstance(value, str) else value
            rendered.constraint = Constraint(kind, value, "tools")
        rendered.keep_special_tokens = not request.skip_special_tokens
        rendered.new_parser = lambda: _Parser(new_parser, request, rendered.token_ids)
        if compat.parser_wrote_the_grammar(request):
            rendered.hints["reasoning_ended"] = True
        elif self._parser_class.reasoning_parser_cls:
            # A constraint on the answer must wait until the model has finished reasoning.
            rendered.hints["reasoning_ended"] = parser.is_reasoning_end(rendered.token_ids)
            rendered.hints["reasoning_parser_kwargs"] = {"chat_template_kwargs": variables}
