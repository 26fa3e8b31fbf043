"""Applies LMI's rolling formatters, which are written against djl_python's own classes."""

import copy
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

from slotwise.common.context import current_request
from slotwise.common.errors import RequestError
from slotwise.common.types import Json
from slotwise.dialects.lmi.reply import LmiRenderer, finish_reason
from slotwise.dialects.prompts import best_first
from slotwise.dialects.registry import DialectRegistry
from slotwise.protocol.dialect import Parsed, RawRequest, Renderer
from slotwise.protocol.engine import EngineInfo
from slotwise.protocol.events import Events, Output, Token
from slotwise.protocol.jobs import GenerateJob
from slotwise.settings.model import Settings
from slotwise.usercode import djl_classes
from slotwise.usercode.discovery import Function
from slotwise.usercode.guard import guarded
from slotwise.usercode.wrappers import Parse, as_wire_values


def _adapter_name(adapter: Any) -> Any:
    return adapter.get_property("name") if hasattr(adapter, "get_property") else adapter


def rewriter(
    function: Function, settings: Settings, info: EngineInfo, adapters: Callable[[], list[str]]
) -> Callable[[RawRequest, Any], Any]:
    """The formatter reads DJL's Input and returns a TextInput, which replaces all parsing."""
    formatter = guarded(function, 400)
    offered = {
        "configs": settings,
        "tokenizer": info.tokenizer,
        "model_config": SimpleNamespace(**info.model_config),
        "is_rolling_batch": settings.mode == "rolling",
        "is_mistral_tokenizer": type(info.tokenizer).__name__ == "MistralTokenizer",
        **dict.fromkeys(("peft_config", "rolling_batch", "image_placeholder_token")),
    }

    def rewrite(raw: RawRequest, _: Any) -> Json:
        registry = {name: djl_classes.new_input({"name": name}, b"") for name in adapters()}
        headers = {**raw.headers, "requestId": current_request().id}
        result = formatter(
            djl_classes.new_input(headers, raw.body), adapter_registry=registry, **offered
        )
        if not hasattr(result, "input_text"):
            kind = type(result).__name__
            raise RequestError(
                f"model.py's input formatter must return a TextInput, not {kind}", 500
            )
        chosen = result.adapters
        return as_wire_values(
            {
                "inputs": result.input_text,
                "parameters": {**(result.parameters or {}), **(result.server_parameters or {})},
                "adapters": (
                    [_adapter_name(adapter) for adapter in chosen]
                    if isinstance(chosen, list)
                    else _adapter_name(chosen)
                ),
            }
        )

    return rewrite


class _FormattingRenderer:
    """Keeps a TextGenerationOutput as DJL's own handler does, and asks the formatter for text."""

    wants_every_token = True

    def __init__(self, inner: Renderer, formatter: Function, request: Any) -> None:
        self._inner, self._formatter = inner, formatter
        self.content_type, self.streams = inner.content_type, inner.streams
        self._state = djl_classes.request_io().TextGenerationOutput(request.request_id, request)
        self._parts: list[bytes] = []
        # With several sequences the formatter is asked once, when the best is known.
        self._several = None
        if isinstance(inner, LmiRenderer) and inner.wanted.indexed:
            self._several = inner.wanted

    def _add(self, output: Output, token: Token) -> None:
        classes, state, piece = djl_classes.request_io(), self._state, output.vocabulary.piece
        if not state.prompt_tokens_details:
            state.input.input_text = output.prompt_text
            state.prompt_tokens_details = [
                classes.Token(token_id, piece(token_id), logprob)
                for token_id, logprob, _ in output.scored_prompt()
            ]
        newest = classes.Token(token.id, token.text, token.logprob)
        state.set_next_token(newest, output.index, bool(output.finished), finish_reason(output))
        sequence = state.sequences[output.index]
        sequence.cumulative_log_prob += token.logprob or 0.0
        if output.tops:
            top = [classes.Token(other, piece(other), score) for other, score in output.tops[-1]]
            sequence.set_next_top_tokens(top)

    def _format(self) -> bytes:
        text = self._formatter(self._state)
        if not isinstance(text, str | None):
            kind = type(text).__name__
            raise RequestError(f"model.py's output formatter must return a str, not {kind}", 500)
        return (text or "").encode()

    def record(self, output: Output, events: Events) -> bytes:
        assert type(events[0]) is Token
        self._add(output, events[0])
        if self._several:
            return b""
        self._state.finished = bool(output.finished)
        if self.streams:
            return self._format()
        self._parts.append(self._format())
        return b""

    def end(self, outputs: Sequence[Output]) -> bytes:
        if not self._several:
            return b"".join(self._parts)
        best, *others = best_first(outputs, self._several.keep, self._several.rank)[0]
        self._state.best_sequence_index = best.index
        self._state.other_sequences_indices = [other.index for other in others]
        self._state.finished = True
        return self._format()

    def error(self, error: RequestError) -> bytes:
        return self._inner.error(error)


def with_formatter(
    dialects: DialectRegistry, function: Function, settings: Settings, info: EngineInfo
) -> Parse:
    formatter = guarded(function, 500)

    def parse(raw: RawRequest, body: Json, lenient: bool) -> Parsed:
        nested = body.get("parameters")
        parameters = copy.deepcopy(nested) if isinstance(nested, dict) else {}
        job, renderer = dialects.parse(raw, body, lenient)
        if type(job) is not GenerateJob:
            return job, renderer
        several = job.sequences_per_prompt > 1 and not isinstance(renderer, LmiRenderer)
        if len(job.prompts) > 1 or several:
            raise RequestError(
                "model.py's output formatter takes one prompt, and n only with inputs", param="n"
            )
        context = current_request()
        request = djl_classes.request_io().TextInput(
            request_id=context.id,
            client_request_id=context.id,
            parameters={**parameters, "stream": renderer.streams},
            tgi_compat=settings.tgi_compat,
            tokenizer=info.tokenizer,
        )
        job.logprobs = job.logprobs or 0
        return job, _FormattingRenderer(renderer, formatter, request)

    return parse
