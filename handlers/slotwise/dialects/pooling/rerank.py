"""Reranking, in the shape that vLLM and Cohere share."""

from typing import Any

import numpy as np

from slotwise.common.checks import boolean, integer, string
from slotwise.common.errors import RequestError
from slotwise.common.types import Json
from slotwise.dialects.base import Dialect, WireRequest
from slotwise.dialects.errors import openai_error
from slotwise.dialects.pooling import shared
from slotwise.protocol.dialect import Parsed
from slotwise.protocol.jobs import Pair, PoolJob

_COHERE_ROUTE, _COHERE_DOCUMENT_TOKENS = "/v2/rerank", 4096


def _document(index: int, item: Any) -> str:
    if isinstance(item, dict):
        return string(f"documents[{index}].text", item.get("text"))
    return string(f"documents[{index}]", item)


class RerankDialect(Dialect):
    routes = ("/v1/rerank", _COHERE_ROUTE, "/rerank")
    tasks = ("rerank",)

    def claims(self, body: Json, headers: dict[str, str]) -> bool:
        return "query" in body and "documents" in body

    def error(self, error: RequestError) -> Json:
        return openai_error(error)

    def parse(self, request: WireRequest) -> Parsed:
        fields, head = request.fields, shared.head(request, "rerank")
        query = fields.take("query", string)
        if query is None:
            raise RequestError("query is missing", param="query")
        documents = [_document(*item) for item in enumerate(shared.read_list(fields, "documents"))]
        top = fields.take("top_n", integer(0)) or len(documents)
        with_documents = fields.take("return_documents", boolean, True)

        def write(vectors: list[np.ndarray], tokens: int) -> Json:
            results = []
            for index in sorted(range(len(vectors)), key=lambda at: -vectors[at][0])[:top]:
                results.append({"index": index, "relevance_score": vectors[index][0]})
                if with_documents:
                    results[-1]["document"] = {"text": documents[index]}
            return {**head, "results": results, "usage": shared.usage(tokens)}

        job = PoolJob([Pair(query, text) for text in documents], spellings={"prompt": "documents"})
        # Cohere's API cuts long documents by itself, so its clients have no `truncate` to send.
        usual = _COHERE_DOCUMENT_TOKENS if request.raw.route == _COHERE_ROUTE else None
        job.max_document_tokens = fields.take("max_tokens_per_doc", integer(0, 2**31), usual)
        if job.max_document_tokens:
            job.truncate_to = -1
        return job, shared.PoolRenderer(self, request, write)
