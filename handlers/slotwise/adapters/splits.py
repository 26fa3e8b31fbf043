"""An alias's file, which divides its callers among adapters, and the choice of one of them."""

import hashlib
import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from slotwise.adapters.files import BadAdapterError
from slotwise.common.errors import show

SUFFIX = ".json"
MAX_BYTES = 1 << 16
_MAX_TARGETS = 64
_MAX_SHARE = 1e15
_EXAMPLE = '{"support-v1": 90, "support-v2": 10}'


class NoSharesError(BadAdapterError):
    """The file is sound JSON of another kind, so it may never have been meant as an alias."""


@dataclass(frozen=True, slots=True)
class Split:
    shares: Mapping[str, float]  # each above 0. "" is the base model

    def pick(self, alias: str, key: str) -> str:
        """Choose by weighted rendezvous hashing, which needs no state and no order of targets.

        Each target draws a number from the key alone. So a larger share only ever gains callers.
        """

        def score(target: str) -> float:
            digest = hashlib.sha256(ascii((alias, key, target)).encode()).digest()
            uniform = (int.from_bytes(digest[:6], "big") + 0.5) / (1 << 48)
            return -math.log(uniform) / self.shares[target]

        return min(self.shares, key=score)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for name, value in pairs:
        if name in result:
            raise BadAdapterError(f"its file names {show(name)} twice")
        result[name] = value
    return result


def parse_split(data: bytes) -> Split:
    if len(data) > MAX_BYTES:
        raise NoSharesError(f"its file is larger than {MAX_BYTES} bytes")
    try:
        shares = json.loads(data, object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        raise BadAdapterError(f"its file is not JSON: {error}") from None
    if not isinstance(shares, dict) or len(shares) > _MAX_TARGETS:
        raise NoSharesError(f"its file must give up to {_MAX_TARGETS} shares, as in {_EXAMPLE}")
    for name, share in shares.items():
        if type(share) not in (int, float):
            raise NoSharesError(f"the share of {show(name)} must be a number, as in {_EXAMPLE}")
        if not 0 <= share <= _MAX_SHARE:
            raise BadAdapterError(f"the share of {show(name)} must be from 0 to {_MAX_SHARE:g}")
    if not any(shares.values()):
        raise BadAdapterError("no target has a share above 0")
    return Split({name: share for name, share in shares.items() if share})


def read_file(path: Path) -> bytes | None:
    """Read no more than shows that it is too large. Return None if there is no such file."""
    if not path.is_file():
        return None
    with path.open("rb") as file:
        return file.read(MAX_BYTES + 1)


@dataclass(eq=False, slots=True)
class Alias:
    name: str
    from_store: bool
    data: bytes | None = None  # its file, as last read
    split: Split | None = None  # the one that serves
    is_proven: bool = False  # every target of `split` has been seen to be usable
    problem: str | None = None
