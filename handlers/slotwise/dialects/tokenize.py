"""`/tokenize` and `/detokenize`, in vLLM's shapes."""

from collections import abc
from collections.abc import Callable

from slotwise.common import limits
from slotwise.common.checks import anything, boolean, string, wrong
from slotwise.common.errors import RequestError
from slotwise.common.types import Json
from slotwise.dialects.base import Dialect, WireRequest
from slotwise.dialects.errors import openai_error
from slotwise.dialects.openai.messages import read_conversation
from slotwise.protocol.dialect import Parsed
from slotwise.protocol.events import Events, Output
from slotwise.protocol.jobs import Text, TokenizeJob, Tokens
from slotwise.wire.framing import JSON, compact


class TokensRenderer:
    """Writes the answer to a TokenizeJob, from an output that has only its prompt."""

    content_type = JSON
    streams = wants_every_token = False

    def __init__(self, write: Callable[[Output], Json]) -> None:
        self._write = write

    def record(self, output: Output, events: Events) -> bytes:
        return b""

    def end(self, outputs: abc.Sequence[Output]) -> bytes:
        return compact(self._write(outputs[0]))

    def error(self, error: RequestError) -> bytes:
        return b""


class _RouteOnly(Dialect):
    def claims(self, body: Json, headers: dict[str, str]) -> bool:
        return False

    def error(self, error: RequestError) -> Json:
        return openai_error(error)


class TokenizeDialect(_RouteOnly):
    routes = ("/tokenize",)

    def parse(self, request: WireRequest) -> Parsed:
        fields = request.fields
        if "messages" in fields:
            job = TokenizeJob([read_conversation(fields)], spellings={"prompt": "messages"})
        else:
            job = TokenizeJob([Text(string("prompt", fields.take("prompt", anything)))])
            job.add_special_tokens = fields.take("add_special_tokens", boolean, True)
        with_texts = fields.take("return_token_strs", boolean, False)

        def write(output: Output) -> Json:
            ids = output.prompt.token_ids
            texts = list(map(output.vocabulary.piece, ids)) if with_texts else None
            sizes = {"count": len(ids), "max_model_len": self.info.context_length}
            return {**sizes, "tokens": ids, "token_strs": texts}

        return job, TokensRenderer(write)


class DetokenizeDialect(_RouteOnly):
    routes = ("/detokenize",)

    def parse(self, request: WireRequest) -> Parsed:
        ids = request.fields.take("tokens", anything)
        if not isinstance(ids, list):
            raise wrong("tokens", "a list of token ids", ids)
        if len(ids) > (most := max(self.info.context_length, limits.SHOWN_TOKENS)):
            raise RequestError(f"tokens has {len(ids)} ids; the limit is {most}", param="tokens")
        renderer = TokensRenderer(
            lambda output: {"prompt": output.vocabulary.decode(ids, skip_special=False)}
        )
        return TokenizeJob([Tokens(ids)], spellings={"prompt": "tokens"}), renderer
