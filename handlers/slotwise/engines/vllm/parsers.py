"""vLLM's tool and reasoning parsers. They need only a tokenizer, so any engine can use them."""

import json
from dataclasses import replace
from typing import Any

from pydantic import ValidationError
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.parser import ParserManager

from slotwise.chat.printer import arguments_object
from slotwise.chat.schemas import for_parser
from slotwise.common.errors import LoadError, RequestError
from slotwise.common.types import Json
from slotwise.engines.base import accepted
from slotwise.engines.vllm import compat, media
from slotwise.engines.vllm.parser_stream import ParserStream
from slotwise.protocol.chat import Conversation, ToolChoice
from slotwise.protocol.engine import RenderedChat
from slotwise.protocol.jobs import Constraint
from slotwise.settings.model import Settings

_CONSTRAINT_KINDS = ("json", "json_object", "regex", "choice", "grammar", "structural_tag")


def as_request(chat: Conversation, constraint: Constraint | None, to_render: bool = False) -> Any:
    """Restate a chat as vLLM takes it. Validating messages is slow, and parsers do not need it."""
    choice: str | Json = str(chat.tool_choice)
    if chat.tool_choice is ToolChoice.NAMED:
        choice = {"type": "function", "function": {"name": chat.named_tool}}
    messages = [media.without_media(message.for_template()) for message in chat.messages]
    for call in (call for message in messages for call in message.get("tool_calls", ())):
        call.setdefault("id", "")
        if to_render:
            function = call["function"]
            function["arguments"] = json.dumps(arguments_object(function["arguments"]))
    tools = [tool.for_template() if to_render else for_parser(tool) for tool in chat.tools]
    fields = {
        "messages": messages if to_render else [{"role": "user", "content": ""}],
        "tools": tools or None,
        "tool_choice": choice if chat.tools else None,
        "parallel_tool_calls": chat.parallel_tool_calls,
        "add_generation_prompt": chat.add_generation_prompt,
        "continue_final_message": chat.continue_final_message,
        "add_special_tokens": chat.add_special_tokens,
        "reasoning_effort": chat.reasoning_effort,
        "documents": list(chat.documents) or None if to_render else None,
        "chat_template_kwargs": chat.template_kwargs or None,
        "structured_outputs": constraint and {constraint.kind: constraint.value},
        "stream": True,
    }
    try:
        request = ChatCompletionRequest(**{k: v for k, v in fields.items() if v is not None})
    except ValidationError as error:
        first = error.errors()[0]  # without its input, which is the prompt
        where = ".".join(str(part) for part in first["loc"][:3])
        raise RequestError(f"{where or 'tools'}: {first['msg']}", param=where or None) from None
    if not to_render:
        request.messages = messages
    return request


class Parsers:
    """Those that the settings name. `model_config` is None unless the engine is vLLM."""

    def __init__(self, settings: Settings, tokenizer: Any, model_config: Any = None) -> None:
        self._tokenizer, self._model_config = tokenizer, model_config
        self._finds_calls = bool(settings.tool_call_parser)
        reasoning = settings.reasoning_parser if settings.enable_reasoning else None
        arguments = accepted(
            ParserManager.get_parser,
            tool_parser_name=settings.tool_call_parser,
            reasoning_parser_name=reasoning,
            enable_auto_tools=self._finds_calls,
            model_name=settings.model,
            tokenizer=tokenizer,
        )
        try:
            self._class = ParserManager.get_parser(**arguments)
        except Exception as error:
            raise LoadError(
                f"option.tool_call_parser or option.reasoning_parser cannot be used: "
                f"{error} {error.__cause__ or ''}"
            ) from error

    def add(self, chat: Conversation, rendered: RenderedChat) -> None:
        always = getattr(self._class, "always_adjust_request", False) is True
        if not self._class or not (chat.tools or always or self._class.reasoning_parser_cls):
            return
        choice = chat.tool_choice if self._finds_calls else ToolChoice.NONE
        request = as_request(replace(chat, tool_choice=choice), rendered.constraint)
        variables = request.build_chat_params(None, "auto").chat_template_kwargs

        def new_parser() -> Any:
            parser = self._class(
                self._tokenizer,
                request.tools,
                model_config=self._model_config,
                chat_template_kwargs=variables,
            )
            compat.give_prompt_to_parser(parser, rendered.token_ids)
            return parser

        parser = new_parser()
        before = request.structured_outputs
        request = parser.adjust_request(request=request)
        rendered.keep_special_tokens = not request.skip_special_tokens
        rendered.new_parser = lambda: ParserStream(new_parser, request, rendered.token_ids)
        rendered.finds_calls = self._finds_calls
        if reasoning := getattr(parser, "reasoning_parser", None):
            markers = (
                getattr(reasoning, name, None) for name in ("reasoning_end_str", "end_token")
            )
            rendered.reasoning_end = next(filter(None, markers), "")
        if self._model_config is None:
            return  # the parser's constraints are in a format that only vLLM applies
        if (added := request.structured_outputs) and added is not before:
            kind = next(kind for kind in _CONSTRAINT_KINDS if getattr(added, kind) is not None)
            value = getattr(added, kind)
            value = json.loads(value) if kind == "json" and isinstance(value, str) else value
            rendered.constraint = Constraint(kind, value, "tools")
        if compat.parser_wrote_the_grammar(request):
            rendered.hints["reasoning_ended"] = True
        elif self._class.reasoning_parser_cls:
            # A constraint on the answer must wait until the model has finished reasoning.
            rendered.hints["reasoning_ended"] = parser.is_reasoning_end(rendered.token_ids)
            rendered.hints["reasoning_parser_kwargs"] = {"chat_template_kwargs": variables}


class FoundParsers:
    """Adds the parsers that were found at load to the named ones, only for chats that need them.

    vLLM's core was started without a found reasoning parser, so its constraints would not wait for
    the reasoning's end. That parser is therefore never used together with one.
    """

    def __init__(
        self,
        settings: Settings,
        tokenizer: Any,
        model_config: Any,
        tool: str | None,
        reasoning: str | None,
    ) -> None:
        self._named = Parsers(settings, tokenizer, model_config)
        if tool:
            settings = settings.changed(tool_call_parser=tool)
        self._with_calls = Parsers(settings, tokenizer, model_config)
        self._with_reasoning = None
        if reasoning:
            settings = settings.changed(reasoning_parser=reasoning)
            self._with_reasoning = Parsers(settings, tokenizer)

    def add(self, chat: Conversation, rendered: RenderedChat) -> None:
        if self._with_reasoning and not (rendered.constraint or chat.must_call):
            self._with_reasoning.add(chat, rendered)
        elif chat.may_call and not chat.must_call:
            self._with_calls.add(chat, rendered)
        else:
            self._named.add(chat, rendered)
