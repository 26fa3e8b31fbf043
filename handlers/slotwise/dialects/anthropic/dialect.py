"""Reads a request for Anthropic's Messages, or for the count of its tokens."""

import functools

from slotwise.common.checks import boolean, mapping, one_of, short_string
from slotwise.common.errors import RequestError, show
from slotwise.common.types import Json
from slotwise.dialects import tools
from slotwise.dialects.anthropic.messages import read_messages, read_system
from slotwise.dialects.anthropic.reply import AnthropicRenderer, anthropic_error
from slotwise.dialects.base import Dialect, WireRequest
from slotwise.dialects.fields import Fields
from slotwise.dialects.openai.messages import read_template_variables
from slotwise.dialects.tokenize import TokensRenderer
from slotwise.protocol.dialect import Parsed
from slotwise.protocol.jobs import Constraint, Conversation, GenerateJob, TokenizeJob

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
_TOOLS = tools.tools_reader(
    "custom", functools.partial(tools.function_tool, schema_key="input_schema")
)
_MODES = {"auto": "auto", "none": "none", "any": "required", "tool": "named"}
_MODE, _THINKING = one_of(*_MODES), one_of("enabled", "adaptive", "between_tools", "disabled")
_SPELLINGS = {"prompt": "messages"}


def _format(name: str, spec: Json | None) -> Constraint | None:
    if spec is None:
        return None
    one_of("json_schema")(f"{name}.type", mapping(name, spec).get("type"))
    return Constraint("json", mapping(f"{name}.schema", mapping(name, spec).get("schema")), name)


def _read_output_config(fields: Fields, chat: Conversation) -> Constraint | None:
    config = fields.take("output_config", mapping, {})
    if unknown := sorted(config.keys() - {"effort", "format"}):
        message = f"output_config has {show(unknown[0])}, which is not supported"
        raise RequestError(message, param="output_config")
    if config.get("effort") is not None:
        chat.reasoning_effort = short_string("output_config.effort", config["effort"])
    older: Constraint | None = fields.take("output_format", _format)
    return _format("output_config.format", config.get("format")) or older


def _read_conversation(fields: Fields, thinking: Json) -> Conversation:
    fields.drop(_CHANGE_NOTHING)
    fields.refuse(_UNSUPPORTED)
    messages = fields.take("messages", read_messages)
    if not messages:
        raise RequestError("messages is missing or empty", param="messages")
    chat = Conversation([*fields.take("system", read_system, ()), *messages])
    chat.tools, chat.template_kwargs = fields.take("tools", _TOOLS), read_template_variables(fields)
    if messages[-1].role == "assistant" and messages[-1].text:  # the reply goes on from its text
        chat.add_generation_prompt, chat.continue_final_message = False, True
    if choice := fields.take("tool_choice", mapping):
        mode = _MODES[_MODE("tool_choice.type", choice.get("type"))]
        tools.choose_tool(chat, mode, choice.get("name"))
        key = "disable_parallel_tool_use"
        chat.parallel_tool_calls = not boolean(f"tool_choice.{key}", choice.get(key) or False)
    if thinking:
        is_on = _THINKING("thinking.type", thinking.get("type")) != "disabled"
        chat.template_kwargs.setdefault("enable_thinking", is_on)
    return chat


class AnthropicDialect(Dialect):
    routes = ("/v1/messages",)

    def claims(self, body: Json, headers: dict[str, str]) -> bool:
        is_marked = "anthropic_version" in body or "anthropic-version" in headers
        return is_marked and body.get("messages") is not None

    def error(self, error: RequestError) -> Json:
        return anthropic_error(error)

    def parse(self, request: WireRequest) -> Parsed:
        fields, framing = request.fields, self.choose_framing(request, "sse")
        thinking = fields.take("thinking", mapping, {})
        chat = _read_conversation(fields, thinking)
        chat.streams, chat.streams_calls = framing.streams, True
        constraint = _read_output_config(fields, chat)
        job = GenerateJob([chat], constraint=constraint, spellings=dict(_SPELLINGS))
        shows_thinking = thinking.get("display") != "omitted"
        return job, AnthropicRenderer(framing, request.body_id, request.model, shows_thinking)


class CountTokensDialect(AnthropicDialect):
    routes = ("/v1/messages/count_tokens",)

    def claims(self, body: Json, headers: dict[str, str]) -> bool:
        return False

    def parse(self, request: WireRequest) -> Parsed:
        chat = _read_conversation(request.fields, request.fields.take("thinking", mapping, {}))
        _read_output_config(request.fields, chat)
        renderer = TokensRenderer(lambda output: {"input_tokens": output.prompt.length})
        return TokenizeJob([chat], spellings=dict(_SPELLINGS)), renderer
