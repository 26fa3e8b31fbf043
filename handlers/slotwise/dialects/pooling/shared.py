"""What the schemas of a PoolJob have in common."""

from collections import abc
from collections.abc import Callable
from typing import Any

import numpy as np
import orjson

from slotwise.common import limits
from slotwise.common.checks import anything, boolean, flag_or, integer, string, wrong
from slotwise.common.context import current_request
from slotwise.common.errors import RequestError
from slotwise.common.types import Json
from slotwise.dialects.base import Dialect, WireRequest
from slotwise.dialects.fields import Fields
from slotwise.dialects.options import SIDE, TIMEOUT
from slotwise.protocol.events import Events, Output
from slotwise.protocol.jobs import Pair, PoolJob, Text, Tokens
from slotwise.wire.tensors import read_information

_TRUNCATION = flag_or(integer(-1))
Write = Callable[[list[np.ndarray], int], Any]  # takes the vectors in order, and the prompt tokens


class PoolRenderer:
    content_type = "application/json"
    streams = wants_every_token = False

    def __init__(self, dialect: Dialect, request: WireRequest, write: Write, ending: bytes = b""):
        self._framing, self._write = dialect.frame(request, "json", ending), write

    def record(self, output: Output, events: Events) -> bytes:
        return b""

    def end(self, outputs: abc.Sequence[Output]) -> bytes:
        ordered = sorted(outputs, key=lambda output: output.index)
        vectors = [output.vector for output in ordered if output.vector is not None]
        body = self._write(vectors, sum(output.prompt.length for output in outputs))
        return self._framing.whole(orjson.dumps(body, option=orjson.OPT_SERIALIZE_NUMPY))

    def error(self, error: RequestError) -> bytes:
        return b""


def head(request: WireRequest, prefix: str) -> Json:
    return {"id": f"{prefix}-{request.body_id or current_request().id}", "model": request.model}


def usage(tokens: int) -> Json:
    return {"prompt_tokens": tokens, "total_tokens": tokens}


def read_list(fields: Fields, name: str) -> list[Any]:
    """Take a field that holds one prompt, or a list of them."""
    value = fields.take(name, anything)
    if value is None:
        raise RequestError(f"{name} is missing", param=name)
    if not isinstance(value, list) or (value and type(value[0]) is int):
        return [value]
    if not 0 < len(value) <= limits.POOLED_PROMPTS:
        raise RequestError(
            f"{name} has {len(value)} items; it must have 1 to {limits.POOLED_PROMPTS}", param=name
        )
    return value


def read_pair(item: Any) -> Pair | None:
    """Read DJL's {"key", "value"}, transformers' {"text", "text_pair"}, or a list of two texts."""
    if isinstance(item, dict):
        for names in (("key", "value"), ("text", "text_pair")):
            if item.keys() == set(names):
                item = [item[name] for name in names]
                break
    if isinstance(item, list) and len(item) == 2 and all(isinstance(text, str) for text in item):
        return Pair(*item)
    return None


def read_texts(fields: Fields, name: str, pairs: bool = False) -> PoolJob:
    prompts: list[Text | Tokens | Pair] = []
    for index, item in enumerate(read_list(fields, name)):
        if isinstance(item, str):
            prompts.append(Text(item))
        elif pairs and (pair := read_pair(item)):
            prompts.append(pair)
        elif isinstance(item, list):
            prompts.append(Tokens(item))
        else:
            raise wrong(f"{name}[{index}]", "a string or a list of token ids", item)
    return PoolJob(prompts, spellings={"prompt": name})


def read_pooling_fields(fields: Fields, job: PoolJob) -> None:
    """Read the fields that every schema of a PoolJob shares."""
    job.spellings["truncate_to"] = fields.spelling("truncate_prompt_tokens")
    truncation = fields.take("truncate_prompt_tokens", _TRUNCATION)
    if isinstance(truncation, bool):
        job.truncate_to = -1 if truncation else None
    elif truncation is not None:
        job.truncate_to = truncation
    if side := fields.take("truncation_side", SIDE):
        job.truncate_keeps_start = side != "left"
    job.prompt_name = fields.take("prompt_name", string)
    job.add_special_tokens = fields.take("add_special_tokens", boolean, True)
    job.activates = fields.take("use_activation", boolean, job.activates)
    job.timeout = fields.take("timeout", TIMEOUT)
    for name in ("priority", "cache_salt"):
        if name in fields:
            job.options[name] = fields.take(name, anything)
    if information := fields.take("additional_information", read_information):
        current_request().additional_information = information[1]
    if fields.take("stream", boolean):
        raise RequestError("stream is refused: this reply comes whole", param="stream")
    fields.drop(["user"])


def read_embedding_fields(fields: Fields, job: PoolJob) -> None:
    job.dimensions = fields.take("dimensions", integer(1))
    job.input_type = fields.take("input_type", string)
    job.activates = fields.take("normalize", boolean)
