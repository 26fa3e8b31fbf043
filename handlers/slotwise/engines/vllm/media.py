"""Gives vLLM's renderer a chat's media, which Slotwise has already fetched."""

import base64
import io
import re
from typing import Any

from slotwise.common.types import Json
from slotwise.protocol.chat import Conversation, MediaPart


def _as_address(kind: str, content_type: str, data: bytes) -> Json:
    # Any other type could select one of vLLM's readers for tensors or for lists of frames.
    if not re.fullmatch(rf"{kind}/(?!jpeg)[\w.+-]+", content_type):
        content_type = f"{kind}/unknown"
    url = f"data:{content_type};base64,{base64.b64encode(data).decode()}"
    return {"type": f"{kind}_url", f"{kind}_url": {"url": url}}


def _for_vllm(part: MediaPart, is_mistral: bool) -> Json:
    if part.kind != "image":
        return _as_address(part.kind, part.content_type, part.data)
    if not is_mistral:
        return {"type": "image_pil", "image_pil": part.image}
    file = io.BytesIO()  # Mistral's tokenizer reads the parts itself, and knows only addresses
    part.image.save(file, "PNG", compress_level=1)
    return _as_address("image", "image/png", file.getvalue())


def with_media(messages: list[Any], chat: Conversation, is_mistral: bool) -> list[Any]:
    """Put the media back into messages from which it was left out for validation."""
    restored = []
    for validated, message in zip(messages, chat.messages, strict=True):
        if any(isinstance(part, MediaPart) for part in message.parts):
            content = [
                _for_vllm(part, is_mistral)
                if isinstance(part, MediaPart)
                else {"type": "text", "text": part.text}
                for part in message.parts
            ]
            validated = {**validated, "content": content}
        restored.append(validated)
    return restored


def without_media(message: Json) -> Json:
    if isinstance(message["content"], list):
        return {**message, "content": [p for p in message["content"] if p["type"] == "text"]}
    return message
