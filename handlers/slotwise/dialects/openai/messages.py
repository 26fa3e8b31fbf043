"""Reads a chat's messages and tools."""

import json
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AliasChoices, AliasPath, BaseModel, ConfigDict, Field

from slotwise.common.checks import anything, boolean, integer, is_empty, mapping, short_string
from slotwise.common.errors import RequestError
from slotwise.common.types import Json
from slotwise.dialects.fields import Fields
from slotwise.dialects.shapes import ByType, Nested, Shape
from slotwise.dialects.tools import FEW, MANY, OBJECTS, Function, with_openai_choice
from slotwise.protocol.chat import (
    Call,
    Conversation,
    MediaKind,
    MediaPart,
    Message,
    Part,
    Role,
    TextPart,
)

# Arguments of the call that applies a template, which a variable of the same name would replace.
_NOT_VARIABLES = {"chat_template", "tokenize", "messages", "conversation", "tools", "return_dict"}
# What SDKs and gateways add to a reply's message. Clients send it back with the history.
_INERT_IN_MESSAGES = frozenset(
    """annotations cache_control id index parsed prompt_cache_breakpoint provider_specific_fields
    reasoning_details status thinking_blocks type""".split()
)


class _Text(Shape):
    types = ("text", "input_text", "output_text", "refusal")
    inert = ("annotations", "citations", "logprobs", "id", "index")

    text: str = Field(validation_alias=AliasChoices("text", "refusal"))


class _Thinking(Shape):
    types = ("thinking",)
    inert = ("signature", "closed")

    thinking: str


class _Media(Shape):
    # vLLM's `uuid` would stand in for the picture's hash, so another caller could be given it.
    inert = ("uuid", "detail", "image_url", "audio_url", "video_url", "input_audio")
    kind: ClassVar[MediaKind]


def _url_in(name: str) -> Any:
    return Field(validation_alias=AliasChoices(AliasPath(name, "url"), name))


class _Image(_Media):
    types = ("image_url", "input_image")
    kind = MediaKind.IMAGE

    url: str = _url_in("image_url")


class _Audio(_Media):
    types = ("audio_url",)
    kind = MediaKind.AUDIO

    url: str = _url_in("audio_url")


class _Video(_Media):
    types = ("video_url",)
    kind = MediaKind.VIDEO

    url: str = _url_in("video_url")


class _InlineAudio(_Media):
    types = ("input_audio",)
    kind = MediaKind.AUDIO

    data: str = Field(validation_alias=AliasPath("input_audio", "data"))
    format: str = Field(validation_alias=AliasPath("input_audio", "format"))

    @property
    def url(self) -> str:
        return f"data:audio/{self.format[:16]};base64,{self.data}"


_Part = Annotated[str | _Text | _Thinking | _Image | _Audio | _Video | _InlineAudio, ByType()]


class _Invocation(Shape):
    inert = ("parsed_arguments",)

    name: str
    arguments: Any = None


class _Call(Shape):
    inert = ("index", "provider_specific_fields", "extra_content")

    type: Literal["function"] | None = None
    id: str | None = None
    function: _Invocation

    def call(self) -> Call:
        arguments = self.function.arguments
        if not isinstance(arguments, str):  # transformers' own format has an object here
            arguments = "" if arguments is None else json.dumps(arguments, ensure_ascii=False)
        return Call(self.id, self.function.name, arguments)


class _Message(BaseModel):
    model_config = ConfigDict(extra="allow")  # a chat template may print any key

    role: str
    content: Annotated[str | list[_Part], ByType()] | None = None
    name: str | None = None
    refusal: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: Annotated[list[_Call], FEW] | None = None
    tool_call_id: str | None = None

    def message(self, index: int) -> Message:
        thoughts = list(dict.fromkeys(filter(None, (self.reasoning, self.reasoning_content))))
        content: str | list[Part] | None
        if isinstance(self.content, list):
            content = []
            for position, part in enumerate(self.content):
                if isinstance(part, _Thinking) and self.role == Role.ASSISTANT:
                    thoughts.append(part.thinking)
                else:
                    content.append(_part(f"messages[{index}].content[{position}]", part))
            if self.refusal:
                content.append(TextPart(self.refusal))
        elif self.refusal:  # OpenAI puts it beside the content, where no template looks
            content = "\n".join(filter(None, (self.content, self.refusal)))
        elif self.content is None and self.role != Role.ASSISTANT:
            where = f"messages[{index}].content"
            raise RequestError(f"{where} is missing", param=where)
        else:
            content = self.content
        extra = {
            key: value
            for key, value in (self.__pydantic_extra__ or {}).items()
            if key not in _INERT_IN_MESSAGES and not is_empty(value)
        }
        calls = tuple(call.call() for call in self.tool_calls) if self.tool_calls else ()
        reasoning = "\n".join(thoughts)
        return Message(self.role, content, calls, self.tool_call_id, self.name, reasoning, extra)


def _part(where: str, part: _Part) -> Part:
    if isinstance(part, str):
        return TextPart(part)
    if isinstance(part, _Thinking):
        return TextPart(part.thinking)
    if isinstance(part, _Text):
        return TextPart(part.text)
    return MediaPart(part.kind, part.url, where)


class _Tool(Shape):
    types = ("function", None)

    function: Function


_MESSAGES: Nested[list[_Message]] = Nested(Annotated[list[_Message], MANY])
_TOOLS: Nested[list[_Tool]] = Nested(Annotated[list[Annotated[_Tool, ByType()]], FEW])


def read_template_variables(fields: Fields) -> Json:
    variables: Json = fields.take("chat_template_kwargs", mapping, {})
    if reserved := sorted(variables.keys() & _NOT_VARIABLES):
        raise RequestError(
            f"chat_template_kwargs.{reserved[0]} is not the caller's to set",
            param="chat_template_kwargs",
        )
    for name in ("add_generation_prompt", "continue_final_message", "documents"):
        if name in variables:
            message = f"chat_template_kwargs.{name} is refused; send {name} beside messages"
            raise RequestError(message, param="chat_template_kwargs")
    return variables


def read_reasoning_budget(fields: Fields) -> int | None:
    """This is vLLM's field, where -1 means no bound."""
    budget: int = fields.take("thinking_token_budget", integer(-1), -1)
    return None if budget < 0 else budget


def _refuse_unsupported(fields: Fields) -> None:
    if "chat_template" in fields:
        raise RequestError(
            "chat_template is refused in a request; set option.chat_template", param="chat_template"
        )
    for name in ("functions", "function_call"):
        if name in fields:
            raise RequestError(f"{name} is refused; send tools and tool_choice", param=name)
    for name in ("mm_processor_kwargs", "media_io_kwargs"):  # they can multiply memory use
        if name in fields:
            raise RequestError(f"{name} is refused in a request; set option.{name}", param=name)
    if fields.take("modalities", anything, ["text"]) != ["text"] or "audio" in fields:
        raise RequestError("modalities and audio are refused: replies are text", param="modalities")


def read_conversation(fields: Fields, streams: bool = False) -> Conversation:
    _refuse_unsupported(fields)
    messages = _MESSAGES.take(fields, "messages", may_be_text=True)
    if not messages:
        raise RequestError("messages is missing or empty", param="messages")
    continues = fields.take("continue_final_message", boolean, False)
    chat = Conversation(
        messages=[message.message(index) for index, message in enumerate(messages)],
        streams=streams,
        tools=[tool.function.tool() for tool in _TOOLS.take(fields, "tools") or ()],
        parallel_tool_calls=fields.take("parallel_tool_calls", boolean, True),
        add_generation_prompt=fields.take("add_generation_prompt", boolean, not continues),
        continue_final_message=continues,
        add_special_tokens=fields.take("add_special_tokens", boolean, False),
        reasoning_effort=fields.take("reasoning_effort", short_string),
        reasoning_budget=read_reasoning_budget(fields),
        documents=OBJECTS.take(fields, "documents") or (),
        template_kwargs=read_template_variables(fields),
    )
    if continues and chat.add_generation_prompt:
        raise RequestError("continue_final_message and add_generation_prompt cannot both be true")
    if continues and chat.messages[-1].calls:
        message = "continue_final_message would drop the final message's tool_calls"
        raise RequestError(message, param="continue_final_message")
    return with_openai_choice(chat, fields)[0]
