"""Structured output on the torch engine, through llguidance."""

import functools
import json
import time
import weakref
from collections.abc import Collection
from typing import Any

import torch

from slotwise.chat.schemas import map_schemas
from slotwise.common.errors import RequestError
from slotwise.common.types import Json
from slotwise.engines.torch import escapes
from slotwise.engines.torch.transfer import upload
from slotwise.protocol.jobs import Constraint

# Every row waits for each mask. A mask may take this much CPU time on average, and a burst more.
_MASK_SECONDS, _MASK_BURST_SECONDS = 0.005, 1.0


def _without_trivial_rules(schema: Json) -> Json:
    """Zod says that a record's keys are strings, with a keyword that llguidance lacks."""
    if schema.get("propertyNames") == {"type": "string"}:
        del schema["propertyNames"]
    return schema


class Matcher:
    def __init__(self, matcher: Any, source: str, escape: escapes.OpenEscape | None = None) -> None:
        self._matcher, self._source, self._escape = matcher, source, escape
        self._seconds_left = _MASK_BURST_SECONDS

    def restrict(self, logits: torch.Tensor) -> None:
        began = time.thread_time()
        if self._escape and self._escape.missing:
            allowed = self._escape.allowed()
        else:
            bias = bytearray(self._matcher.compute_logit_bias())
            allowed = torch.frombuffer(bias, dtype=torch.uint8)
        self.check()
        self._seconds_left += _MASK_SECONDS - (time.thread_time() - began)
        self._seconds_left = min(self._seconds_left, _MASK_BURST_SECONDS)
        if self._seconds_left < 0:
            raise RequestError(
                f"{self._source} takes too long to check each token; make it less ambiguous",
                param=self._source,
            )
        logits.masked_fill_(
            upload(allowed[: len(logits)] == 0, logits.device, torch.bool), float("-inf")
        )

    def accept(self, token: int) -> bool:
        """Take a token, and say whether the output can go no further."""
        if self._escape:
            self._escape.consume(self._matcher, token)
        else:
            self._matcher.consume_token(token)
        self.check()
        return bool(self._matcher.is_stopped())

    def check(self) -> None:
        if self._matcher.is_error():
            reason = self._matcher.get_error()[:300]
            raise RequestError(f"{self._source} cannot be used: {reason}", param=self._source)


class ConstraintCompiler:
    def __init__(self, tokenizer: Any, vocab_size: int, eos_ids: Collection[int]) -> None:
        self._hf_tokenizer, self._eos_ids = tokenizer, sorted(eos_ids)
        self._vocab_size = max(vocab_size, len(tokenizer))
        self._compiled: weakref.WeakKeyDictionary[Constraint, Any] = weakref.WeakKeyDictionary()

    @functools.cached_property
    def _tokenizer(self) -> Any:
        import llguidance.hf

        return llguidance.hf.from_tokenizer(self._hf_tokenizer, self._vocab_size, self._eos_ids)

    @functools.cached_property
    def _digits(self) -> escapes.DigitTokens:
        return escapes.DigitTokens(self._tokenizer)

    def compile(self, constraint: Constraint) -> Matcher:
        """The first call for a constraint may take a while, so call it off the event loop."""
        if constraint not in self._compiled:
            is_json = constraint.kind in ("json", "json_object")
            has_stand_ins = is_json and escapes.needs_stand_ins(constraint.value)
            self._compiled[constraint] = (self._compile(constraint), has_stand_ins)
        matcher, has_stand_ins = self._compiled[constraint]
        escape = escapes.OpenEscape(self._digits) if has_stand_ins else None
        return Matcher(matcher.deep_copy(), constraint.source, escape)

    def _compile(self, constraint: Constraint) -> Any:
        from llguidance import LLMatcher, grammar_from

        for name in ("structural_tag", "disable_additional_properties"):
            if name == constraint.kind or name in constraint.options:
                message = f"{name} is refused: the torch engine does not support it"
                raise RequestError(message, param=constraint.source)
        try:
            if constraint.kind in ("json", "json_object"):
                schema = constraint.value if constraint.kind == "json" else {"type": "object"}
                schema = map_schemas(schema, _without_trivial_rules)
                style: Any = {
                    "whitespace_flexible": not constraint.options.get("disable_any_whitespace"),
                    **escapes.own_option(),
                }
                # Bounded, or a model that likes blanks would write nothing else.
                blanks = r"[ \n\t]{1,20}" if style["whitespace_flexible"] else None
                if pattern := constraint.options.get("whitespace_pattern", blanks):
                    style["whitespace_pattern"] = pattern
                grammar = LLMatcher.grammar_from_json_schema(json.dumps(schema), overrides=style)
            else:
                kind: Any = constraint.kind
                grammar = grammar_from(kind, constraint.value)
            matcher = LLMatcher(self._tokenizer, grammar, log_level=0)
        except ValueError as error:
            raise RequestError(
                f"{constraint.source} cannot be used: {error}", param=constraint.source
            ) from None
        Matcher(matcher, constraint.source).check()
        return matcher
