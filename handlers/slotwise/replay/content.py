"""Reduces a reply to what must not change: everything but what is known to vary.

A stream is first added up, because where its records begin and end is not part of the answer.
"""

import base64
import json
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from slotwise.common.types import Json
from slotwise.sending.replies import Reply

STREAMED_TEXT = "token.text"  # the key for the text of all the token records of an LMI stream
# Whether these are there, and their values, depend on the server's prefix cache.
CACHE_KEYS = ("cached_tokens", "prompt_tokens_details", "cache_read_input_tokens")
_VARY_ANYWHERE = {"request_id", "created", "created_at", "completed_at", "timestamp", *CACHE_KEYS}
_DURATION = re.compile(r"latency|.*_ms")
# In a model.py's own schema, these keys may hold the answer.
_VARY_IN_KNOWN_SCHEMAS = {
    *("id", "call_id", "item_id", "object", "model", "system_fingerprint", "sequence_number"),
    *("usage", "metering", "generated_tokens", "seed", "top_tokens", "prompt_logprobs"),
}
_SENT_WHOLE = ("role", "type", "id", "finish_reason", "stop_reason")  # in a choice's chunks
_MALFORMED = (LookupError, TypeError, AttributeError, ValueError, OverflowError)


class Token(NamedTuple):
    id: int | None
    text: str
    logprob: float | None
    top: list[tuple[str, float]]


class Tokens(tuple[Token, ...]):
    """An answer's scored tokens. They are kept under the key `logprobs`, in every schema."""


def _token(id_: int | None, text: str, logprob: Any, top: Iterable[tuple[str, Any]]) -> Token:
    if not isinstance(text, str):
        raise TypeError("a token's text is not a string")
    alternatives = [(str(other), float(score)) for other, score in top if score is not None]
    return Token(id_, text, None if logprob is None else float(logprob), alternatives)


def _lmi_tokens(tokens: list[Json], tops: list[list[Json]] | None) -> Tokens:
    def logprob(token: Json) -> Any:
        return token.get("logprob", token.get("log_prob"))

    alternatives = [[(one["text"], logprob(one)) for one in top] for top in tops or ()]
    alternatives += [[]] * (len(tokens) - len(alternatives))
    return Tokens(
        _token(token.get("id"), token["text"], logprob(token), top)
        for token, top in zip(tokens, alternatives, strict=False)
    )


def _openai_tokens(scores: Any) -> Tokens:
    if isinstance(scores, list):  # DJL's rolling handler wraps those of each chunk in a list
        return Tokens(token for part in scores for token in _openai_tokens(part))
    tokens = []
    if "tokens" in scores:
        tops = scores.get("top_logprobs") or [None] * len(scores["tokens"])
        for text, logprob, top in zip(
            scores["tokens"], scores["token_logprobs"], tops, strict=True
        ):
            tokens.append(_token(None, text, logprob, (top or {}).items()))
    for one in scores.get("content") or ():
        top = [(other["token"], other["logprob"]) for other in one.get("top_logprobs") or ()]
        tokens.append(_token(None, one["token"], one["logprob"], top))
    return Tokens(tokens)


def _has_known_schema(value: Json) -> bool:
    return (
        "generated_text" in value
        or "choices" in value
        or "metering" in value
        or value.get("object") in ("list", "response")
        or ("usage" in value and ("results" in value or "content" in value or "data" in value))
    )


def _canonical(arguments: Any) -> str:
    """A call's arguments become one string, so that no key in them is taken for one that varies."""
    try:
        value = json.loads(arguments) if isinstance(arguments, str) else arguments
    except ValueError:
        return str(arguments)
    return json.dumps(value, sort_keys=True, ensure_ascii=False)


def _in_one_form(value: Json) -> Json:
    """Rewrite an object of a known schema, so that equal answers have equal values."""
    value = dict(value)
    if "arguments" in value:
        value["arguments"] = _canonical(value["arguments"])
    if value.get("type") == "tool_use":
        value["input"] = _canonical(value["input"])
    thoughts = value.get("reasoning_content")
    if thoughts and value.get("reasoning") in (None, thoughts):
        value["reasoning"] = value.pop("reasoning_content")
    if isinstance(value.get("embedding"), str):
        value["embedding"] = np.frombuffer(base64.b64decode(value["embedding"]), "<f4").tolist()
    if "index" in value and value.get("logprobs"):
        value["logprobs"] = _openai_tokens(value["logprobs"])
    if isinstance(value.get("details"), dict):
        value.update(value.pop("details"))
    if isinstance(value.get("tokens"), list):
        value["logprobs"] = _lmi_tokens(value.pop("tokens"), value.get("top_tokens"))
    if value.get("prefill"):
        value["prefill"] = _lmi_tokens(value["prefill"], None)
    return value


def _cleaned(value: Any, is_known: bool = False) -> Any:
    if isinstance(value, list):
        return [_cleaned(item, is_known) for item in value]
    if not isinstance(value, dict):
        return value
    is_known = is_known or _has_known_schema(value)
    varying = _VARY_ANYWHERE | _VARY_IN_KNOWN_SCHEMAS if is_known else _VARY_ANYWHERE
    return {
        key: _cleaned(item, is_known)
        for key, item in (_in_one_form(value) if is_known else value).items()
        if key not in varying and not (_DURATION.fullmatch(key) and isinstance(item, int | float))
    }


def _add_chunk(whole: Json, chunk: Json) -> None:
    """Add part of an OpenAI choice to what came before it."""
    for key, part in chunk.items():
        if part is None:
            continue
        if isinstance(part, dict):
            _add_chunk(whole.setdefault("message" if key == "delta" else key, {}), part)
        elif key == "tool_calls":
            calls = whole.setdefault(key, [])
            for call in part:
                if not any(one["index"] == call["index"] for one in calls):
                    calls.append({"index": call["index"]})
                _add_chunk(next(one for one in calls if one["index"] == call["index"]), call)
        elif isinstance(part, str | list) and key in whole and key not in _SENT_WHOLE:
            whole[key] = whole[key] + part
        else:
            whole[key] = part


def _add_up_choices(records: list[Json]) -> Json:
    whole: Json = {}
    choices: dict[int, Json] = {}
    for record in records:
        whole.update(record)
        for choice in record["choices"]:
            _add_chunk(choices.setdefault(choice.get("index", 0), {}), choice)
    return {**whole, "choices": [choices[index] for index in sorted(choices)]}


def _add_up_tokens(records: list[Json]) -> list[Json]:
    by_index: dict[int, list[Json]] = {}
    for record in records:
        by_index.setdefault(record.get("index", 0), []).append(record)
    answers = []
    for _, own in sorted(by_index.items()):
        answer = {key: item for one in own for key, item in one.items() if item is not None}
        del answer["token"]
        tokens = _lmi_tokens([record["token"] for record in own], None)
        answer = _cleaned(answer, is_known=True)
        text = "".join(token.text for token in tokens)
        answers.append({**answer, STREAMED_TEXT: text, "logprobs": tokens})
    return answers


def _add_up_events(records: list[Json]) -> Json:
    """Keep every event of Responses or Messages in its order, and join each run of deltas."""
    events: list[Json] = []
    for record in records:
        event = _cleaned(record, is_known=True)
        if event["type"] == "ping":
            continue
        last = events[-1] if events else {}
        if "delta" not in event or {**event, "delta": None} != {**last, "delta": None}:
            events.append(event)
        elif isinstance(event["delta"], str):
            last["delta"] += event["delta"]
        else:
            _add_chunk(last["delta"], event["delta"])
    return {"events": events}


def _gathered(parts: list[Any]) -> Any:
    """Add up the records of a formatter's own stream: each place's strings are joined."""
    parts = [part for part in parts if part is not None]
    if all(isinstance(part, str) for part in parts):
        return "".join(parts)
    if all(isinstance(part, dict) for part in parts):
        keys = dict.fromkeys(key for part in parts for key in part)
        return {key: _gathered([part.get(key) for part in parts]) for key in keys}
    if all(isinstance(part, list) and len(part) == len(parts[0]) for part in parts):
        return [_gathered(list(column)) for column in zip(*parts, strict=True)]
    return parts


def _read(reply: Reply) -> Any:
    records = reply.records
    if reply.framing in ("one JSON value", "plain text"):
        (whole,) = records
        is_one_answer = isinstance(whole, dict) and "generated_text" in whole
        return _cleaned([whole] if is_one_answer else whole)
    if records and all(isinstance(record, dict) for record in records):
        if all(isinstance(record.get("token"), dict) for record in records):
            return _add_up_tokens(records)
        if all("choices" in record for record in records):
            return _cleaned(_add_up_choices(records))
        if records[0].get("type") in ("message_start", "response.created"):
            return _add_up_events(records)
    return _gathered(_cleaned(records))


def content_of(reply: Reply) -> Any:
    """LMI's replies become a list of answers, whether they came as one, a list or a stream."""
    try:
        return _read(reply)
    except _MALFORMED:  # it only resembles a known schema, so all of it is compared
        return reply.records


def only_answer(content: Any) -> tuple[str, Tokens] | None:
    """Return the text and tokens of a reply that has one answer, with no reasoning or call."""
    try:
        (answer,) = content["choices"] if isinstance(content, dict) else content
        message = answer.get("message") or {}
        if message.get("reasoning") or message.get("tool_calls") or "best_of_sequences" in answer:
            return None
        text = answer.get("generated_text", answer.get("text", message.get("content")))
    except _MALFORMED:
        return None
    tokens = answer.get("logprobs")
    if not isinstance(text, str):
        return None
    return text, tokens if isinstance(tokens, Tokens) else Tokens()
