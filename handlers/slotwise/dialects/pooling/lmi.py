"""LMI's `inputs`, for a model that embeds, classifies or reranks. The reply is always a list."""

from typing import Any

import numpy as np

from slotwise.common.checks import wrong
from slotwise.common.types import Json
from slotwise.dialects.base import Dialect, WireRequest
from slotwise.dialects.fields import Fields
from slotwise.dialects.pooling import shared
from slotwise.protocol.dialect import Parsed
from slotwise.protocol.jobs import PoolJob


def _read_pairs(fields: Fields) -> PoolJob:
    job = PoolJob([], spellings={"prompt": "inputs"})
    for index, item in enumerate(shared.read_list(fields, "inputs")):
        pair = shared.read_pair(item)
        if pair is None:
            raise wrong(f"inputs[{index}]", '{"key": QUERY, "value": DOCUMENT}', item)
        job.prompts.append(pair)
    return job


class LmiPoolingDialect(Dialect):
    tasks = ("embed", "classify", "rerank")

    def claims(self, body: Json, headers: dict[str, str]) -> bool:
        return body.get("inputs") is not None

    def parse(self, request: WireRequest) -> Parsed:
        task, fields = self.settings.task, request.fields
        if task == "rerank":
            job = _read_pairs(fields)
        else:
            job = shared.read_texts(fields, "inputs", pairs=task == "classify")
        if task == "embed":
            shared.read_embedding_fields(fields, job)
        return job, shared.PoolRenderer(self, request, self._write, b"\n")

    def _write(self, vectors: list[np.ndarray], tokens: int) -> Any:
        if self.settings.task != "classify":
            return vectors
        assert self.info.pooling
        labels = self.info.pooling.labels
        return [
            [
                {"label": labels[at], "score": scores[at]}
                for at in np.argsort(-scores, kind="stable")
            ]
            for scores in vectors
        ]
