"""Reads what can be compared in a reply, whatever its schema and framing."""

import base64
import contextlib
import functools
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from slotwise.sagemaker.records import error_of, records

NO_ANSWER = 0  # the status of a request that got no reply
# The keys of these objects are data, such as a token's text.
_KEYED_BY_DATA = ("top_logprobs", "prompt_logprobs", "input")
_TEXT_KEYS = {"generated_text", "generation", "content", "text", "reasoning", "reasoning_content"}
_TEXT_KEYS |= {"thinking", "name", "arguments", "partial_json", "delta", "label"}
# These repeat a text, or hold what is not the answer.
_NOT_TEXT = {
    "details",
    "token",
    "top_tokens",
    "logprobs",
    "prompt_logprobs",
    "tools",
    "tool_choice",
}
_NOT_TEXT |= {"response", "item", "part"}
_NOT_WORDS = re.compile(r"(?i)(id|time|timestamp|_at|created|reason|model)$|\.token")
_NOT_SCORES = {"created", "usage", "index", "meta"}


class Token(NamedTuple):
    id: int | None
    text: str
    logprob: float | None
    top: list[tuple[str, float]]


def _leaves(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each value that has no parts, with a path such as .choices[].text."""
    if isinstance(value, list):
        for item in value:
            yield from _leaves(item, f"{path}[]")
    elif isinstance(value, dict) and not path.removesuffix("[]").endswith(_KEYED_BY_DATA):
        for key, item in value.items():
            yield from _leaves(item, f"{path}.{key}")
    elif value is not None:
        yield path, value


def _kind(value: Any) -> str:
    kinds = {bool: "boolean", int: "number", float: "number", str: "string"}
    return kinds.get(type(value), "object")


def _text(value: Any) -> str:
    if isinstance(value, dict) and str(value.get("type")).endswith(".done"):
        return ""
    parts = []
    for path, leaf in _leaves(value):
        keys = path.replace("[]", "").split(".")
        if keys[-1] == "input":  # of Anthropic's tool call
            parts.append(json.dumps(leaf, sort_keys=True))
        elif isinstance(leaf, str) and keys[-1] in _TEXT_KEYS and _NOT_TEXT.isdisjoint(keys):
            parts.append(leaf)
    return "".join(parts)


def _logprob(token: Any) -> Any:
    return token.get("logprob", token.get("log_prob"))


def _tokens_in(record: Any) -> list[Token]:
    record = record[0] if isinstance(record, list) else record
    if "choices" not in record:
        details = record.get("details") or {}
        tokens = [record["token"]] if "token" in record else details.get("tokens", [])
        tops = details.get("top_tokens") or [[]] * len(tokens)
        return [
            Token(t["id"], t["text"], _logprob(t), [(o["text"], _logprob(o)) for o in top])
            for t, top in zip(tokens, tops, strict=False)
        ]
    scores = record["choices"][0]["logprobs"]
    if "content" in scores:
        return [
            Token(
                None,
                t["token"],
                t["logprob"],
                [(o["token"], o["logprob"]) for o in t["top_logprobs"]],
            )
            for t in scores["content"]
        ]
    columns = zip(scores["tokens"], scores["token_logprobs"], scores["top_logprobs"], strict=True)
    return [Token(None, text, logprob, [*(top or {}).items()]) for text, logprob, top in columns]


@dataclass
class Reply:
    http_status: int
    body: bytes
    seconds: float = 0.0
    first_seconds: float = 0.0  # to the first byte

    @functools.cached_property
    def records(self) -> list[Any]:
        try:
            return [json.loads(self.body)]  # one value, which may have several lines
        except ValueError:
            return list(records([self.body]))

    @property
    def error(self) -> str | None:
        described = error_of(self.records[-1]) if self.records else None
        if self.http_status != 200:
            return described or self.body.decode(errors="replace") or "it gave no reason"
        return described

    @property
    def status(self) -> int:
        """A capture has no status, and a stream that fails has already sent its 200."""
        if self.http_status != 200 or not self.error:
            return self.http_status
        last = self.records[-1]
        code = (last["error"] if isinstance(last.get("error"), dict) else last).get("code")
        return code if isinstance(code, int) and code != 200 else 500

    @property
    def framing(self) -> str:
        if self.body.lstrip().startswith((b"data:", b"event:")):
            return "server-sent events"
        is_record = (
            self.records and isinstance(self.records[0], dict) and "token" in self.records[0]
        )
        return "JSON lines" if is_record or len(self.records) > 1 else "one JSON value"

    @functools.cached_property
    def shape(self) -> set[tuple[str, str]]:
        return {(path, _kind(leaf)) for record in self.records for path, leaf in _leaves(record)}

    @functools.cached_property
    def texts(self) -> list[str]:
        """Return each answer's text, with its reasoning and its tool calls."""
        texts: dict[str, str] = {}
        for record in self.records:
            answers = record.get("choices", [record]) if isinstance(record, dict) else record
            for position, answer in enumerate(answers if isinstance(answers, list) else [answers]):
                is_indexed = isinstance(answer, dict) and "type" not in answer
                index = f"{answer.get('index', position) if is_indexed else position!s:>6}"
                texts[index] = texts.get(index, "") + (
                    answer if isinstance(answer, str) else _text(answer)
                )
        return [texts[index] for index in sorted(texts)] if any(texts.values()) else []

    @property
    def words(self) -> set[tuple[str, str]]:
        """Return the strings of a reply in a model.py's own schema, each joined over its path."""
        words: dict[str, str] = {}
        for path, value in _leaves(self.records):
            if isinstance(value, str) and not _NOT_WORDS.search(path):
                words[path] = words.get(path, "") + value
        return set(words.items())

    @property
    def finishes(self) -> list[str]:
        leaves = (leaf for record in self.records for leaf in _leaves(record))
        return sorted(str(value) for path, value in leaves if path.endswith(".finish_reason"))

    @functools.cached_property
    def tokens(self) -> list[Token]:
        """Return the first answer's scored tokens, as far as the reply shows them."""
        tokens: list[Token] = []
        for record in self.records:
            with contextlib.suppress(LookupError, TypeError, AttributeError, ValueError):
                tokens += _tokens_in(record)
        return tokens

    @property
    def scores(self) -> list[float]:
        """Return the numbers of a reply that embeds, ranks or classifies."""
        scores: list[float] = []
        for path, value in _leaves(self.records):
            if path.endswith(".embedding") and isinstance(value, str):
                with contextlib.suppress(ValueError):
                    scores += np.frombuffer(base64.b64decode(value), "<f4").tolist()
            elif _kind(value) == "number" and _NOT_SCORES.isdisjoint(path.split(".")):
                scores.append(value)
        return scores
