"""Reads a request for Anthropic's Messages, or for the count of its tokens."""

from typing import Annotated, Literal

from pydantic import Field

from slotwise.common.checks import boolean, integer
from slotwise.common.errors import RequestError
from slotwise.common.types import Json
from slotwise.dialects.anthropic.messages import read_messages, read_tools
from slotwise.dialects.anthropic.reply import AnthropicRenderer, ReplyOptions, anthropic_error
from slotwise.dialects.base import Dialect, WireRequest
from slotwise.dialects.fields import Fields
from slotwise.dialects.openai.messages import read_template_variables
from slotwise.dialects.shapes import Nested, Shape
from slotwise.dialects.tokenize import TokensRenderer
from slotwise.dialects.tools import Effort, with_tool_choice
from slotwise.protocol.chat import Conversation, Role, ToolChoice
from slotwise.protocol.dialect import Parsed
from slotwise.protocol.jobs import Constraint, GenerateJob, TokenizeJob

_CHANGE_NOTHING = """anthropic_version anthropic_beta betas billing_policy cache_control diagnostics
    fallback_credit_token inference_geo metadata server_timeout_minutes service_tier speed
    user_profile_id workspace_id context_management""".split()
_STATELESS = "nothing is stored; send the whole conversation in messages"
_UNSUPPORTED = {
    **dict.fromkeys(("container", "mcp_servers"), "hosted tools are not supported"),
    **dict.fromkeys(("resumption", "thread"), _STATELESS),
    "compaction": "compaction is not supported",
    "fallbacks": "there is no other model to fall back to",
}
_MODES = {
    "auto": ToolChoice.AUTO,
    "none": ToolChoice.NONE,
    "any": ToolChoice.REQUIRED,
    "tool": ToolChoice.NAMED,
}
_SPELLINGS = {"prompt": "messages"}


class _ToolChoice(Shape):
    type: Literal["auto", "none", "any", "tool"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class _Thinking(Shape):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: Annotated[int, Field(ge=0)] | None = None
    display: str | None = None


class _Format(Shape):
    type: Literal["json_schema"]
    json_schema: Json = Field(alias="schema")


class _OutputConfig(Shape):
    inert = ("task_budget",)  # advice to Anthropic's own models, which bounds nothing

    effort: Effort | None = None
    format: _Format | None = None


_TOOL_CHOICE: Nested[_ToolChoice] = Nested(_ToolChoice)
_THINKING: Nested[_Thinking] = Nested(_Thinking)
_FORMAT: Nested[_Format] = Nested(_Format)
_OUTPUT_CONFIG: Nested[_OutputConfig] = Nested(_OutputConfig)


def _read_job(fields: Fields, thinking: _Thinking | None, streams: bool) -> GenerateJob:
    fields.drop(_CHANGE_NOTHING)
    fields.refuse(_UNSUPPORTED)
    (messages, effort), variables = read_messages(fields), read_template_variables(fields)
    if thinking:
        variables.setdefault("enable_thinking", thinking.type != "disabled")
    config = _OUTPUT_CONFIG.take(fields, "output_config") or _OutputConfig()
    choice = _TOOL_CHOICE.take(fields, "tool_choice") or _ToolChoice(type="auto")
    last = messages[-1]
    continues = last.role == Role.ASSISTANT and bool(last.text) and not last.calls
    chat = Conversation(
        messages,
        streams=streams,
        tools=read_tools(fields),
        parallel_tool_calls=not choice.disable_parallel_tool_use,
        add_generation_prompt=not continues,
        continue_final_message=continues,
        add_special_tokens=fields.take("add_special_tokens", boolean, False),
        reasoning_effort=effort or config.effort,
        reasoning_budget=thinking.budget_tokens if thinking else None,
        template_kwargs=variables,
    )
    job = GenerateJob([with_tool_choice(chat, _MODES[choice.type], choice.name)])
    job.spellings.update(_SPELLINGS)
    older = _FORMAT.take(fields, "output_format")
    if config.format and older and config.format != older:
        message = "output_config.format and output_format both constrain the output; send one"
        raise RequestError(message, param="output_format")
    if given := config.format or older:
        source = "output_config.format" if config.format else "output_format"
        job.constraint = Constraint("json", given.json_schema, source)
    return job


def _is_marked(body: Json, headers: dict[str, str]) -> bool:
    is_marked = "anthropic_version" in body or "anthropic-version" in headers
    return is_marked and body.get("messages") is not None


class AnthropicDialect(Dialect):
    routes = ("/v1/messages",)

    def claims(self, body: Json, headers: dict[str, str]) -> bool:
        return _is_marked(body, headers)

    def error(self, error: RequestError) -> Json:
        return anthropic_error(error)

    def parse(self, request: WireRequest) -> Parsed:
        fields, framing = request.fields, self.choose_framing(request, "sse")
        thinking = _THINKING.take(fields, "thinking")
        job = _read_job(fields, thinking, framing.streams)
        shows_thinking = not thinking or thinking.display != "omitted"
        job.spellings["max_tokens"] = fields.spelling("max_tokens")
        max_tokens = fields.take("max_tokens", integer(0))
        job.max_tokens = 1 if max_tokens == 0 else max_tokens
        options = ReplyOptions(self.info.context_length, shows_thinking, max_tokens == 0)
        return job, AnthropicRenderer(framing, request.body_id, request.model, options)


class CountTokensDialect(AnthropicDialect):
    routes = ("/v1/messages/count_tokens",)

    def claims(self, body: Json, headers: dict[str, str]) -> bool:
        """The SDK must send max_tokens to create a message, and cannot send it to count."""
        is_from_sdk = "anthropic-version" in headers and "anthropic_version" not in body
        return is_from_sdk and _is_marked(body, headers) and "max_tokens" not in Fields(body)

    def parse(self, request: WireRequest) -> Parsed:
        job = _read_job(request.fields, _THINKING.take(request.fields, "thinking"), False)
        renderer = TokensRenderer(lambda output: {"input_tokens": output.prompt.length})
        return TokenizeJob(job.prompts, spellings=job.spellings), renderer
