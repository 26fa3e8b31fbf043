"""vLLM's tool and reasoning parsers. They need only a tokenizer, so any engine can use them."""

import json
from typing import Any

from pydantic import ValidationError
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.parser import ParserManager

from slotwise.common import logs
from slotwise.common.errors import LoadError, RequestError
from slotwise.common.types import Json
from slotwise.engines.base import accepted
from slotwise.engines.vllm import compat, media
from slotwise.protocol.engine import ParsedCall, ParsedChat, RenderedChat
from slotwise.protocol.jobs import Constraint, Conversation
from slotwise.settings.model import Settings

_CONSTRAINT_KINDS = ("json", "json_object", "regex", "choice", "grammar", "structural_tag")
_NOTHING = ParsedChat("", "")


class _Parser:
    def __init__(self, new_parser: Any, request: Any, prompt_ids: list[int]) -> None:
        self._new_parser, self._request, self._prompt_ids = new_parser, request, prompt_ids
        self._streaming = new_parser() if request.stream else None
        self._call_index: int | None = None

    def feed(self, text: str, token_ids: list[int], is_last: bool) -> ParsedChat:
        if self._streaming is None:
            return _NOTHING
        parse = self._streaming.parse_delta
        try:
            delta = parse(text, token_ids, self._request, self._prompt_ids, finished=is_last)
        except Exception as error:  # the finished text is read afresh, so nothing is lost
            logs.about_request("vLLM's streaming parser failed", error)
            delta, self._streaming = None, None
        if delta is None:
            return _NOTHING
        return ParsedChat(delta.reasoning or "", delta.content or "", self._calls(delta))

    def _calls(self, delta: Any) -> list[ParsedCall]:
        calls = []
        for call in delta.tool_calls or ():
            if call.function is None:
                continue
            is_new = call.index != self._call_index
            if is_new and not call.function.name:  # such a call is left to the last parse
                self._streaming = None
                break
            self._call_index, name = call.index, call.function.name if is_new else ""
            calls.append(ParsedCall(call.id, name, call.function.arguments or ""))
        return calls

    def whole(self, text: str, token_ids: list[int]) -> ParsedChat:
        parse = self._new_parser().parse
        offered = accepted(parse, enable_auto_tools=True, model_output_token_ids=token_ids)
        reasoning, content, calls = parse(text, self._request, **offered)
        found = [ParsedCall(call.id, call.name, call.arguments) for call in calls or ()]
        return ParsedChat(reasoning or "", content or "", found)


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

    def request(self, chat: Conversation, constraint: Constraint | None) -> Any:
        """Restate a chat as vLLM's renderer and parsers take it."""
        choice: str | Json = chat.tool_choice if self._finds_calls else "none"
        if choice == "named":
            choice = {"type": "function", "function": {"name": chat.named_tool}}
        fields = {
            "messages": [media.without_media(message.for_template()) for message in chat.messages],
            "tools": chat.tools,
            "tool_choice": choice if chat.tools else None,
            "parallel_tool_calls": chat.parallel_tool_calls,
            "add_generation_prompt": chat.add_generation_prompt,
            "continue_final_message": chat.continue_final_message,
            "add_special_tokens": chat.add_special_tokens,
            "reasoning_effort": chat.reasoning_effort,
            "documents": chat.documents,
            "chat_template_kwargs": chat.template_kwargs or None,
            "structured_outputs": constraint and {constraint.kind: constraint.value},
            "stream": chat.streams or chat.streams_calls,
        }
        try:
            return ChatCompletionRequest(**{k: v for k, v in fields.items() if v is not None})
        except ValidationError as error:
            first = error.errors()[0]  # without its input, which is the prompt
            where = ".".join(str(part) for part in first["loc"][:3])
            raise RequestError(f"{where or 'tools'}: {first['msg']}", param=where or None) from None

    def add(self, request: Any, variables: Json, rendered: RenderedChat) -> None:
        always = getattr(self._class, "always_adjust_request", False) is True
        if not self._class or not (request.tools or always or self._class.reasoning_parser_cls):
            return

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
        if (added := request.structured_outputs) and added is not before:
            kind = next(kind for kind in _CONSTRAINT_KINDS if getattr(added, kind) is not None)
            value = getattr(added, kind)
            value = json.loads(value) if kind == "json" and isinstance(value, str) else value
            rendered.constraint = Constraint(kind, value, "tools")
        rendered.keep_special_tokens = not request.skip_special_tokens
        rendered.new_parser = lambda: _Parser(new_parser, request, rendered.token_ids)
        rendered.finds_calls = self._finds_calls
        if compat.parser_wrote_the_grammar(request):
            rendered.hints["reasoning_ended"] = True
        elif self._class.reasoning_parser_cls:
            # A constraint on the answer must wait until the model has finished reasoning.
            rendered.hints["reasoning_ended"] = parser.is_reasoning_end(rendered.token_ids)
            rendered.hints["reasoning_parser_kwargs"] = {"chat_template_kwargs": variables}

    def add_for_other_engine(self, chat: Conversation, rendered: RenderedChat) -> None:
        request = self.request(chat, None)
        self.add(request, request.build_chat_params(None, "auto").chat_template_kwargs, rendered)
        rendered.constraint = None  # the parser's own, for strict tools, is in vLLM's format
