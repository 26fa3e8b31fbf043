"""OpenAI's embeddings, and the classification that vLLM models on them."""

import base64
import time

import numpy as np

from slotwise.common.checks import one_of
from slotwise.common.errors import RequestError
from slotwise.common.types import Json
from slotwise.dialects.base import Dialect, WireRequest
from slotwise.dialects.errors import openai_error
from slotwise.dialects.pooling import shared
from slotwise.protocol.dialect import Parsed

_ENCODING = one_of("float", "base64")


class _InputDialect(Dialect):
    def claims(self, body: Json, headers: dict[str, str]) -> bool:
        return body.get("input") is not None

    def error(self, error: RequestError) -> Json:
        return openai_error(error)


def _listing(head: Json, data: list[Json], tokens: int) -> Json:
    made = {"object": "list", "created": int(time.time())}
    return {**head, **made, "data": data, "usage": shared.usage(tokens)}


class EmbeddingsDialect(_InputDialect):
    routes = ("/v1/embeddings",)
    tasks = ("embed",)

    def parse(self, request: WireRequest) -> Parsed:
        job, head = shared.read_texts(request.fields, "input"), shared.head(request, "embd")
        shared.read_embedding_fields(request.fields, job)
        as_base64 = request.fields.take("encoding_format", _ENCODING) == "base64"

        def shown(vector: np.ndarray) -> np.ndarray | str:
            return (
                base64.b64encode(vector.astype("<f4").tobytes()).decode() if as_base64 else vector
            )

        def write(vectors: list[np.ndarray], tokens: int) -> Json:
            data = [
                {"object": "embedding", "index": index, "embedding": shown(vector)}
                for index, vector in enumerate(vectors)
            ]
            return _listing(head, data, tokens)

        return job, shared.PoolRenderer(self, request, write)


class ClassifyDialect(_InputDialect):
    routes = ("/classify",)
    tasks = ("classify",)

    def parse(self, request: WireRequest) -> Parsed:
        job = shared.read_texts(request.fields, "input", pairs=True)
        head = shared.head(request, "classify")
        assert self.info.pooling
        labels = self.info.pooling.labels

        def write(vectors: list[np.ndarray], tokens: int) -> Json:
            data = [
                {
                    "index": index,
                    "label": labels[int(scores.argmax())],
                    "probs": scores,
                    "num_classes": len(scores),
                }
                for index, scores in enumerate(vectors)
            ]
            return _listing(head, data, tokens)

        return job, shared.PoolRenderer(self, request, write)
