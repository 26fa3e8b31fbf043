"""Reads a Responses request."""

from typing import Any

from slotwise.common import limits
from slotwise.common.checks import anything, boolean, list_of, mapping, one_of, short_string, string
from slotwise.common.errors import RequestError, show
from slotwise.common.types import Json
from slotwise.dialects import tools
from slotwise.dialects.base import Dialect, WireRequest
from slotwise.dialects.constraints import read_response_format
from slotwise.dialects.fields import Fields
from slotwise.dialects.openai.messages import read_template_variables
from slotwise.dialects.openai.shared import CHANGE_NOTHING, read_stream_options
from slotwise.dialects.responses.items import read_input
from slotwise.dialects.responses.reply import ResponsesRenderer, responses_error
from slotwise.protocol.dialect import Parsed
from slotwise.protocol.jobs import Constraint, Conversation, GenerateJob, Message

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
_ROOM_FOR_A_REPLY = 4096  # tokens that truncation leaves, without max_output_tokens
_TOOLS = tools.tools_reader("function", tools.function_tool)
_INCLUDE = list_of(string, limits.LIST_OPTION_ITEMS)
_TRUNCATION = one_of("auto", "disabled")


def _text_format(name: str, value: Any) -> Constraint | None:
    text = mapping(name, value)
    if unknown := sorted(text.keys() - {"format", "verbosity"}):
        raise RequestError(f"{name} has the unknown key {show(unknown[0])}", param=name)
    if text.get("format") is None:
        return None
    name = f"{name}.format"
    spec = mapping(name, text["format"])
    if spec.get("type") == "json_schema":
        return Constraint("json", mapping(f"{name}.schema", spec.get("schema")), name)
    return read_response_format(name, spec)


def _effort(name: str, value: Any) -> str | None:
    """The other keys ask for a summary or a mode of OpenAI's models, and change nothing here."""
    effort = mapping(name, value).get("effort")
    return None if effort is None else short_string(f"{name}.effort", effort)


def _read_conversation(fields: Fields, instructions: str | None) -> Conversation:
    messages = fields.take("input", read_input)
    if not messages:
        raise RequestError("input is missing or empty", param="input")
    return Conversation(
        [Message("system", instructions), *messages] if instructions else messages,
        tools=fields.take("tools", _TOOLS),
        parallel_tool_calls=fields.take("parallel_tool_calls", boolean, True),
        reasoning_effort=fields.take("reasoning", _effort),
        template_kwargs=read_template_variables(fields),
    )


class ResponsesDialect(Dialect):
    routes = ("/v1/responses",)

    def claims(self, body: Json, headers: dict[str, str]) -> bool:
        return body.get("input") is not None and "encoding_format" not in body

    def error(self, error: RequestError) -> Json:
        return responses_error(error)

    def parse(self, request: WireRequest) -> Parsed:
        fields, framing = request.fields, self.choose_framing(request, "sse")
        fields.refuse(_UNSUPPORTED)
        if "message.output_text.logprobs" in fields.take("include", _INCLUDE, ()):
            raise RequestError(f"include is refused: {_USE_CHAT}", param="include")
        fields.drop((*_CHANGE_NOTHING, *_CODEX_FIELDS))
        read_stream_options(fields)  # usage is always reported
        instructions = fields.take("instructions", string)
        chat = _read_conversation(fields, instructions)
        choice = fields.take("tool_choice", anything, "auto")
        tools.read_openai_choice(chat, choice)
        chat.streams, chat.streams_calls = framing.streams, True
        job = GenerateJob(
            [chat],
            constraint=fields.take("text", _text_format),
            spellings={"prompt": "input", "messages": "input"},
        )
        # A picture's tokens cannot be cut, so such a prompt has to fit as it is.
        if fields.take("truncation", _TRUNCATION) == "auto" and not chat.media:
            context = self.info.context_length
            most = context - min(_ROOM_FOR_A_REPLY, context // 4)
            job.truncate_to = -1 if "max_tokens" in fields else most
        echoed = {
            "instructions": instructions,
            "parallel_tool_calls": chat.parallel_tool_calls,
            "tool_choice": choice,
            "tools": [{"type": "function", **tool["function"]} for tool in chat.tools or ()],
        }
        return job, ResponsesRenderer(framing, request.body_id, request.model, echoed)
