"""Reads a chat's messages and tools."""

from typing import Annotated, Any, ClassVar

from pydantic import (
    AliasChoices,
    AliasPath,
    BaseModel,
    ConfigDict,
    Discriminator,
    Field,
    StrictStr,
    Tag,
    ValidationError,
)

from slotwise.common import limits
from slotwise.common.checks import anything, boolean, mapping, short_string, wrong
from slotwise.common.errors import RequestError, show
from slotwise.common.types import Json
from slotwise.dialects import tools
from slotwise.dialects.fields import Fields
from slotwise.protocol.jobs import Conversation, MediaKind, MediaPart, Message, Part, TextPart

# Arguments of the call that applies a template, which a variable of the same name would replace.
_NOT_VARIABLES = {"chat_template", "tokenize", "messages", "conversation", "tools", "return_dict"}
_CONTENT = "a string or a list of parts"


class _TextPart(BaseModel):
    text: StrictStr


class _RefusalPart(BaseModel):
    text: StrictStr = Field(alias="refusal")


class _ThinkingPart(BaseModel):
    thinking: StrictStr


def _address(name: str) -> Any:
    return Field(validation_alias=AliasChoices(AliasPath(name, "url"), name))


# A part's other keys are dropped. One of them, vLLM's uuid, would stand in for the picture's hash.
class _ImagePart(BaseModel):
    kind: ClassVar[MediaKind] = "image"
    url: StrictStr = _address("image_url")


class _AudioPart(BaseModel):
    kind: ClassVar[MediaKind] = "audio"
    url: StrictStr = _address("audio_url")


class _VideoPart(BaseModel):
    kind: ClassVar[MediaKind] = "video"
    url: StrictStr = _address("video_url")


class _InlineAudioPart(BaseModel):
    kind: ClassVar[MediaKind] = "audio"
    data: StrictStr = Field(validation_alias=AliasPath("input_audio", "data"))
    format: StrictStr = Field(validation_alias=AliasPath("input_audio", "format"))

    @property
    def url(self) -> str:
        return f"data:audio/{self.format[:16]};base64,{self.data}"


_PART_TAGS = {
    **dict.fromkeys(("text", "input_text", "output_text"), "<text>"),
    **dict.fromkeys(("image_url", "input_image"), "<image>"),
    "refusal": "<refusal>",
    "thinking": "<thinking>",
    "audio_url": "<audio>",
    "input_audio": "<inline audio>",
    "video_url": "<video>",
}


def _kind_of_part(part: Any) -> str | None:
    if isinstance(part, str):
        return "<string>"
    kind = part.get("type") if isinstance(part, dict) else None
    return _PART_TAGS.get(kind) if isinstance(kind, str) else None


def _kind_of_content(content: Any) -> str | None:
    if isinstance(content, str):
        return "<string>"
    return "<parts>" if isinstance(content, list) else None


# Tags are in angle brackets, so that they can be left out of an error's location.
_Part = Annotated[
    Annotated[str, Tag("<string>")]
    | Annotated[_TextPart, Tag("<text>")]
    | Annotated[_RefusalPart, Tag("<refusal>")]
    | Annotated[_ThinkingPart, Tag("<thinking>")]
    | Annotated[_ImagePart, Tag("<image>")]
    | Annotated[_AudioPart, Tag("<audio>")]
    | Annotated[_InlineAudioPart, Tag("<inline audio>")]
    | Annotated[_VideoPart, Tag("<video>")],
    Discriminator(_kind_of_part, custom_error_type="part", custom_error_message=""),
]
_Content = Annotated[
    Annotated[str, Tag("<string>")] | Annotated[list[_Part], Tag("<parts>")],
    Discriminator(_kind_of_content, custom_error_type="content", custom_error_message=""),
]


class _Message(BaseModel):
    model_config = ConfigDict(extra="allow")  # a chat template may print any key

    role: StrictStr
    content: _Content | None = None


def _explain(where: str, error: ValidationError) -> RequestError:
    first = error.errors(include_url=False)[0]
    for step in first["loc"]:
        if isinstance(step, int):
            where += f"[{step}]"
        elif not step.startswith("<"):
            where += f".{step}"
    value = None if first["type"] == "missing" else first["input"]
    if first["type"] == "model_type":
        return RequestError(f"{where} must be an object with role and content", param="messages")
    if first["type"] == "content":
        return wrong(where, _CONTENT, value)
    if first["type"] != "part":
        return wrong(where, "a string", value)
    if not isinstance(value, dict):
        return wrong(where, "an object", value)
    return RequestError(
        f"{where} has the type {show(value.get('type'))}, which is refused: "
        "a part may be text, image_url, audio_url, input_audio or video_url",
        param="messages",
    )


def _message(where: str, value: Any) -> Message:
    try:
        read = _Message.model_validate(value)
    except ValidationError as error:
        raise _explain(where, error) from None
    if read.content is None and read.role != "assistant":
        raise wrong(f"{where}.content", _CONTENT, None)
    extra = {key: item for key, item in (read.model_extra or {}).items() if item is not None}
    if calls := tools.OBJECTS(f"{where}.tool_calls", extra.pop("tool_calls", [])):
        extra["tool_calls"] = list(map(_in_vllms_order, calls))
    if isinstance(reasoning := extra.get("reasoning", extra.get("reasoning_content")), str):
        extra.update(tools.replayed_reasoning(reasoning))
    if not isinstance(read.content, list):
        # OpenAI puts a refusal beside the content, where no template looks.
        refusal = extra.get("refusal") if isinstance(extra.get("refusal"), str) else None
        return Message(read.role, read.content or refusal or read.content, extra)
    parts, thoughts = [], []
    for index, part in enumerate(read.content):
        if isinstance(part, _ThinkingPart) and read.role == "assistant":
            thoughts.append(part.thinking)
        else:
            parts.append(_part(f"{where}.content[{index}]", part))
    return Message(read.role, parts, {**extra, **tools.replayed_reasoning("\n".join(thoughts))})


def _in_vllms_order(call: Json) -> Json:
    """Some templates print a call as JSON, so the order of its keys is a part of the prompt."""
    function = call.get("function")
    if not isinstance(function, dict) or not {"id", "type"} <= call.keys():
        return call
    arguments: Any = function.get("arguments") or ""
    replayed = tools.replayed_call(call["id"], function.get("name", ""), arguments)
    return {**replayed, "type": call["type"]}


def _part(where: str, part: Any) -> Part:
    if isinstance(part, str):
        return TextPart(part)
    if isinstance(part, _ThinkingPart):
        return TextPart(part.thinking)
    if isinstance(part, _TextPart | _RefusalPart):
        return TextPart(part.text)
    return MediaPart(part.kind, part.url, where)


def _messages(name: str, value: Any) -> list[Message]:
    if not isinstance(value, list) or not 0 < len(value) <= limits.MESSAGES:
        raise RequestError(f"{name} must be a list of 1 to {limits.MESSAGES} messages", param=name)
    return [_message(f"{name}[{index}]", item) for index, item in enumerate(value)]


def _tool(where: str, tool: Json) -> Json:
    where = f"{where}.function"
    return tools.function_tool(where, mapping(where, tool.get("function")))


_TOOLS = tools.tools_reader("function", _tool)


def read_template_variables(fields: Fields) -> Json:
    variables: Json = fields.take("chat_template_kwargs", mapping, {})
    if reserved := sorted(variables.keys() & _NOT_VARIABLES):
        raise RequestError(
            f"chat_template_kwargs.{reserved[0]} is not the caller's to set",
            param="chat_template_kwargs",
        )
    return variables


def read_conversation(fields: Fields) -> Conversation:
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
    variables = read_template_variables(fields)
    continues = fields.take("continue_final_message", boolean, False)
    chat = Conversation(
        messages=fields.take("messages", _messages),
        tools=fields.take("tools", _TOOLS),
        parallel_tool_calls=fields.take("parallel_tool_calls", boolean, True),
        add_generation_prompt=fields.take("add_generation_prompt", boolean, not continues),
        continue_final_message=continues,
        add_special_tokens=fields.take("add_special_tokens", boolean, False),
        reasoning_effort=fields.take("reasoning_effort", short_string),
        documents=fields.take("documents", tools.OBJECTS),
        template_kwargs=variables,
    )
    if chat.messages is None:
        raise RequestError("messages is missing", param="messages")
    if continues and chat.add_generation_prompt:
        raise RequestError("continue_final_message and add_generation_prompt cannot both be true")
    tools.read_openai_choice(chat, fields.take("tool_choice", anything, "auto"))
    return chat
