"""Fails a request whose logits hold NaN, and keeps what it cached from later requests.

vLLM would return token 0 for such a request. `nan_runner.py` is the part inside its workers.
"""

import hashlib
import os
import secrets
from typing import Any

from slotwise.common.logs import log
from slotwise.engines.vllm import compat
from slotwise.protocol.engine import Sequence


def ask_vllm_to_count() -> None:
    os.environ["VLLM_COMPUTE_NANS_IN_LOGITS"] = "1"


async def guard_workers(llm: Any) -> None:
    if not compat.has_extension(llm) or llm.model_config.runner_type != "generate":
        return
    if not all(await llm.collective_rpc("slotwise_contain_nans")):
        log.warning(
            "this vLLM cannot zero this model's cache blocks, so a request whose numbers "
            "overflow may make later requests fail"
        )


def _mixed(secret: str, sequence: Sequence) -> str:
    return hashlib.sha256(ascii((secret, sequence.cache_salt)).encode()).hexdigest()


def _engine_id(sequence: Sequence) -> int | None:
    return sequence.adapter.engine_id if sequence.adapter else None


class CacheSalts:
    """Chooses the salt of each sequence's prefix cache.

    NaN at one token also reaches the earlier tokens of the same pass, and vLLM has cached those
    already. It cannot be told to drop them, so the adapter's later requests get a new salt.
    """

    def __init__(self) -> None:
        self._secrets: dict[int | None, str] = {}  # by adapter, once it has had NaN

    def shared(self, sequence: Sequence) -> str | None:
        secret = self._secrets.get(_engine_id(sequence))
        return _mixed(secret, sequence) if secret else sequence.cache_salt

    def private(self, sequence: Sequence) -> str:
        return _mixed(secrets.token_hex(), sequence)

    def abandon_cache(self, sequence: Sequence) -> None:
        self._secrets[_engine_id(sequence)] = secrets.token_hex()
