"""Applies LMI's rolling formatters, which are written against djl_python's own djl_classes."""

import copy
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

from slotwise.admission.call import Call, Reply
from slotwise.common.context import current_request
from slotwise.common.errors import RequestError
from slotwise.common.types import Json
from slotwise.dialects.lmi import LmiReply, best_first
from slotwise.dialects.router import Router
from slotwise.protocol.dialect import RawRequest
from slotwise.protocol.engine import EngineInfo
from slotwise.settings.model import Settings
from slotwise.text.generation import Generation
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
                    [_adapter_name(one) for one in chosen]
                    if isinstance(chosen, list)
                    else _adapter_name(chosen)
                ),
            }
        )

    return rewrite


class _FormattedReply:
    """Keeps a TextGenerationOutput as DJL's own handler does, and asks the formatter for text."""

    def __init__(self, inner: Reply, formatter: Function, request: Any) -> None:
        self._inner, self._formatter = inner, formatter
        self.content_type, self.streams = inner.content_type, inner.streams
        self._output = djl_classes.request_io().TextGenerationOutput(request.request_id, request)
        self._said: list[bytes] = []

    def _add(self, one: Generation, at: int) -> None:
        io, output, piece = djl_classes.request_io(), self._output, one.vocabulary.piece
        if not output.prompt_tokens_details:
            output.input.input_text = one.prompt_text
            output.prompt_tokens_details = [
                io.Token(token, piece(token), score) for token, score, _ in one.scored_prompt()
            ]
        token = io.Token(one.token, one.piece, one.logprob)
        output.set_next_token(token, at, bool(one.finish), one.finish)
        sequence = output.sequences[at]
        sequence.cumulative_log_prob += one.logprob or 0.0
        if one.tops:
            sequence.set_next_top_tokens([io.Token(t, piece(t), s) for t, s in one.tops[-1]])

    def _ask(self) -> bytes:
        text = self._formatter(self._output)
        if not isinstance(text, str | None):
            kind = type(text).__name__
            raise RequestError(f"model.py's output formatter must return a str, not {kind}", 500)
        return (text or "").encode()

    def _is_several(self) -> bool:
        return isinstance(self._inner, LmiReply) and self._inner.wanted.indexed

    def token(self, one: Generation) -> bytes:
        self._add(one, one.index)
        if self._is_several():
            return b""  # which sequence is best is known only at the end
        self._output.finished = bool(one.finish)
        if self._inner.streams:
            return self._ask()
        self._said.append(self._ask())
        return b""

    def end(self, generations: Sequence[Generation]) -> bytes:
        if not self._is_several():
            return b"".join(self._said)
        assert isinstance(self._inner, LmiReply)
        wanted, output = self._inner.wanted, self._output
        best, *others = best_first(generations, wanted.keep, wanted.rank)[0]
        output.best_sequence_index = best.index
        output.other_sequences_indices = [one.index for one in others]
        output.finished = True
        return self._ask()

    def error(self, error: RequestError) -> bytes:
        return self._inner.error(error)


def with_formatter(
    router: Router, function: Function, settings: Settings, info: EngineInfo
) -> Parse:
    formatter = guarded(function, 500)

    def parse(raw: RawRequest, body: Json, model: str) -> Call:
        nested = body.get("parameters")
        parameters = copy.deepcopy(nested) if isinstance(nested, dict) else {}
        call = router.parse(raw, body, model)
        several = call.sequences > 1 and not isinstance(call.reply, LmiReply)
        if len(call.prompts) > 1 or several:
            raise RequestError(
                "model.py's output formatter takes one prompt, and n only with inputs", param="n"
            )
        context = current_request()
        request = djl_classes.request_io().TextInput(
            request_id=context.id,
            client_request_id=context.id,
            parameters={**parameters, "stream": call.reply.streams},
            tgi_compat=settings.tgi_compat,
            tokenizer=info.tokenizer,
        )
        call.logprobs, call.every_token = call.logprobs or 0, True
        call.reply = _FormattedReply(call.reply, formatter, request)
        return call

    return parse
