"""Reads LMI's and TGI's requests: `inputs` and `parameters`."""

import dataclasses

from slotwise.common.checks import boolean, flag_or, integer, one_of
from slotwise.common.errors import ErrorKind, RequestError
from slotwise.common.types import Json
from slotwise.dialects.base import Dialect, WireRequest
from slotwise.dialects.errors import flat_error
from slotwise.dialects.lmi import styles
from slotwise.dialects.lmi.reply import LmiRenderer, Wanted
from slotwise.dialects.lmi.styles import Style
from slotwise.dialects.prompts import read_counts, read_prompts
from slotwise.protocol.dialect import Parsed
from slotwise.protocol.engine import EngineInfo
from slotwise.protocol.jobs import Defaults, GenerateJob
from slotwise.settings.model import OUTPUT_FORMATS, Settings
from slotwise.wire.framing import Framing

# transformers' own arguments, which callers of dynamic batches send. Neither changes the text.
_HARMLESS = ("pad_token_id", "use_cache")
_TGI_ERRORS = {
    ErrorKind.INVALID: "validation",
    ErrorKind.TOO_LONG: "validation",
    ErrorKind.OVERLOADED: "overloaded",
}


class LmiDialect(Dialect):
    def __init__(self, settings: Settings, info: EngineInfo) -> None:
        super().__init__(settings, info)
        self._style = styles.style_of(settings.reply_style, info.generation_config)
        self._alternatives = integer(0, info.max_logprobs)

    def claims(self, body: Json, headers: dict[str, str]) -> bool:
        return body.get("inputs") is not None or "prompt_embeds" in body

    def parse(self, request: WireRequest) -> Parsed:
        style, forced = self._style, self.configured_format(for_chats=False)
        if request.raw.is_from_tgi_client:
            style = dataclasses.replace(style, samples=None, use_generation_config=False)
        framing = self.choose_framing(request, style.stream_kind, forced, style.ending)
        return self._parse(request, style, framing)

    def _parse(self, request: WireRequest, style: Style, framing: Framing) -> Parsed:
        fields = request.fields
        prompts, counts = read_prompts(fields, "inputs"), read_counts(fields, framing.streams)
        spellings = {"prompt": prompts.field, "sequences_per_prompt": counts.field}
        if "top_n_tokens" in fields:
            spellings["logprobs"] = "top_n_tokens"
        if "prompt_logprobs" not in fields:
            spellings["prompt_logprobs"] = "decoder_input_details"
        logprobs = fields.take("logprobs", flag_or(self._alternatives), False)
        top = fields.take("top_n_tokens", self._alternatives, 0)
        if not top and not isinstance(logprobs, bool):
            top = logprobs
        prefill = fields.take("decoder_input_details", boolean, False)
        prefill |= fields.take("prompt_logprobs", flag_or(self._alternatives), False) is not False
        wanted = Wanted(
            details=fields.take("details", boolean, style.details),
            prefill=prefill,
            top_tokens=top,
            full_text=fields.take("return_full_text", boolean, style.full_text),
            listed=prompts.listed,
            keep=counts.n or counts.sequences,
            rank=(counts.best_of or 1) > 1,
            indexed=counts.sequences * len(prompts.items) > 1,
            request_id=request.body_id,
        )
        fields.drop(_HARMLESS)
        # Logprobs cost the engine time, so it is asked for them only if the reply will show them.
        has_details = wanted.details or counts.sequences > 1
        max_tokens = None if "max_length" in fields else style.max_tokens
        job = GenerateJob(
            prompts.items,
            Defaults(max_tokens, style.samples, style.use_generation_config),
            sequences_per_prompt=counts.sequences,
            logprobs=top if framing.streams or has_details else None,
            prompt_logprobs=0 if prefill and has_details else None,
            spellings=spellings,
        )
        return job, LmiRenderer(style, framing, wanted)


class TgiDialect(LmiDialect):
    """The same schema on TGI's own routes, where the route says whether to stream."""

    routes = ("/generate", "/generate_stream")

    def claims(self, body: Json, headers: dict[str, str]) -> bool:
        return False

    def parse(self, request: WireRequest) -> Parsed:
        request.fields.take("stream", boolean)
        kind = request.fields.take("output_formatter", one_of(*OUTPUT_FORMATS))
        kind = kind or self.kind_of(request, request.raw.route == "/generate_stream", "sse")
        return self._parse(request, styles.TGI_ROUTE, self.frame(request, kind, b""))

    def error(self, error: RequestError) -> Json:
        return {**flat_error(error), "error_type": _TGI_ERRORS.get(error.kind, "generation")}
