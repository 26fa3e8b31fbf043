"""Reads a Responses request."""

import functools

from slotwise.admission.options import OptionChecker
from slotwise.common import limits
from slotwise.common.checks import boolean, list_of, mapping, one_of, string
from slotwise.common.errors import RequestError, show
from slotwise.common.types import Json
from slotwise.dialects.base import Dialect, WireRequest
from slotwise.dialects.constraints import read_response_format
from slotwise.dialects.errors import openai_error
from slotwise.dialects.openai.messages import read_reasoning_budget, read_template_variables
from slotwise.dialects.openai.shared import CHANGE_NOTHING, read_stream_options
from slotwise.dialects.responses import echo
from slotwise.dialects.responses.items import read_input
from slotwise.dialects.responses.reply import ResponsesRenderer
from slotwise.dialects.responses.tools import read_tools
from slotwise.dialects.shapes import Nested, Shape
from slotwise.dialects.tools import Effort, with_openai_choice
from slotwise.protocol.chat import Conversation, Message, Role
from slotwise.protocol.dialect import Parsed
from slotwise.protocol.jobs import Constraint, GenerateJob

_STATELESS = "nothing is stored; send the whole conversation in input"
_USE_CHAT = "logprobs come only with chat completions"
_UNSUPPORTED = {
    **dict.fromkeys(("previous_response_id", "conversation", "prompt"), _STATELESS),
    **dict.fromkeys(("background", "background_options"), "background runs are not supported"),
    "context_management": "compaction is not supported",
    "image": "replies are text",
    "moderation": "there is no moderation model",
    "top_logprobs": _USE_CHAT,
}
# max_tool_calls counts only hosted tools.
_CHANGE_NOTHING = (*CHANGE_NOTHING, "access_programs", "storage_routing", "max_tool_calls")
_CODEX_FIELDS = ("client_metadata",)
_INCLUDE = list_of(string, limits.LIST_OPTION_ITEMS)
_TRUNCATION = one_of("auto", "disabled")


def _text_format(name: str, text: Json) -> Constraint | None:
    if unknown := sorted(text.keys() - {"format", "verbosity"}):
        raise RequestError(f"{name} has the unknown key {show(unknown[0])}", param=name)
    if text.get("format") is None:
        return None
    name = f"{name}.format"
    spec = mapping(name, text["format"])
    if spec.get("type") == "json_schema":
        return Constraint("json", mapping(f"{name}.schema", spec.get("schema")), name)
    return read_response_format(name, spec)


class _Reasoning(Shape):
    # The whole reasoning is always returned, and these modes are those of OpenAI's own models.
    inert = ("summary", "generate_summary", "context", "mode")

    effort: Effort | None = None


_REASONING: Nested[_Reasoning] = Nested(_Reasoning)


class ResponsesDialect(Dialect):
    routes = ("/v1/responses",)

    @functools.cached_property
    def _options(self) -> OptionChecker:
        return OptionChecker(self.info)

    def claims(self, body: Json, headers: dict[str, str]) -> bool:
        return body.get("input") is not None and "encoding_format" not in body

    def error(self, error: RequestError) -> Json:
        return openai_error(error)

    def parse(self, request: WireRequest) -> Parsed:
        fields, framing = request.fields, self.choose_framing(request, "sse")
        fields.refuse(_UNSUPPORTED)
        if "message.output_text.logprobs" in fields.take("include", _INCLUDE, ()):
            raise RequestError(f"include is refused: {_USE_CHAT}", param="include")
        labels = echo.read_labels(fields)
        fields.drop((*_CHANGE_NOTHING, *_CODEX_FIELDS))
        read_stream_options(fields)  # usage is always reported
        instructions = fields.take("instructions", string)
        messages = read_input(fields)
        offered, echoed_tools = read_tools(fields)
        reasoning = _REASONING.take(fields, "reasoning") or _Reasoning()
        chat = Conversation(
            [Message(Role.SYSTEM, instructions), *messages] if instructions else messages,
            streams=framing.streams,
            tools=[each.tool for each in offered.values()],
            parallel_tool_calls=fields.take("parallel_tool_calls", boolean, True),
            add_special_tokens=fields.take("add_special_tokens", boolean, False),
            drops_old_turns=fields.take("truncation", _TRUNCATION) == "auto",
            reasoning_effort=reasoning.effort,
            reasoning_budget=read_reasoning_budget(fields),
            template_kwargs=read_template_variables(fields),
        )
        chat, choice = with_openai_choice(chat, fields)
        text = fields.take("text", mapping, {})
        job = GenerateJob(
            [chat],
            constraint=_text_format("text", text),
            spellings={"prompt": "input", "messages": "input"},
        )
        echoed = {
            "instructions": instructions,
            "parallel_tool_calls": chat.parallel_tool_calls,
            "tool_choice": echo.tool_choice(choice),
            "tools": echoed_tools,
            "truncation": "auto" if chat.drops_old_turns else "disabled",
            "text": echo.text_settings(text),
            "reasoning": {"effort": reasoning.effort, "summary": None},
            "model": request.model,
            **labels,
            **echo.FIXED,
        }
        sampling = functools.partial(echo.sampling, job, self._options)
        return job, ResponsesRenderer(framing, request.body_id, echoed, sampling, offered)
