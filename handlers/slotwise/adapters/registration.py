"""One registration of an adapter's name, and the states that it passes through.

    VETTING ──> UNLOADED ──> LOADING ──> LOADED <──> DRAINING
       │         │    ^         │          │            │
       v         │    └─────────┼───── UNLOADING <──────┘
    FAILED <─────┼──────────────┘
       └──────> REMOVED

One that the engine failed to load goes from FAILED back to UNLOADED, to be tried again.

Invariants:

- A sequence starts only in LOADED, and an adapter is unloaded only when `running` is 0.
- Files are deleted only once the registration is retired and no request holds it.

Registering a name again makes a new registration and retires the old one. So a request that
holds the old one ends on the weights that it began with.
"""

import enum
import math
import time
from collections import abc
from dataclasses import dataclass
from pathlib import Path

from slotwise.adapters.files import CONFIG, WEIGHTS
from slotwise.adapters.sources import is_remote
from slotwise.common.errors import RequestError, show
from slotwise.common.types import Json
from slotwise.protocol.dialect import UserCode
from slotwise.protocol.engine import Adapter

RETRY_SECONDS = 1.0


class AdapterState(enum.Enum):
    VETTING = enum.auto()  # its files are being copied and checked
    UNLOADED = enum.auto()  # sound, but not in the engine
    LOADING = enum.auto()
    LOADED = enum.auto()
    DRAINING = enum.auto()  # loaded, but starts no sequence, so that another can take its place
    UNLOADING = enum.auto()
    FAILED = enum.auto()  # `failure` says why
    REMOVED = enum.auto()


_NEXT = {
    AdapterState.VETTING: (AdapterState.UNLOADED, AdapterState.FAILED),
    AdapterState.UNLOADED: (AdapterState.LOADING, AdapterState.REMOVED),
    AdapterState.LOADING: (AdapterState.LOADED, AdapterState.FAILED),
    AdapterState.LOADED: (AdapterState.DRAINING, AdapterState.UNLOADING),
    AdapterState.DRAINING: (AdapterState.LOADED, AdapterState.UNLOADING),
    AdapterState.UNLOADING: (AdapterState.UNLOADED,),
    AdapterState.FAILED: (AdapterState.UNLOADED, AdapterState.REMOVED),
    AdapterState.REMOVED: (),
}


@dataclass(eq=False, slots=True)
class Registration:
    name: str
    src: str
    pin: bool = False
    preload: bool = True
    fingerprint: str = ""
    roots: abc.Sequence[Path] | None = None  # the folders that its links may lead into
    from_store: bool = False
    version: str = ""  # known once it is copied. One that is set before then must be matched
    config: bytes = b""  # as it came, since an engine may rewrite the private copy's
    saved: Path | None = None  # its lasting copy; see `lasting.py`
    is_restored: bool = False  # from a live change before this process began
    state: AdapterState = AdapterState.VETTING
    adapter: Adapter | None = None  # set once it has a private copy
    size: int = 0  # of that copy, in bytes
    code: UserCode | None = None
    reason: str | None = None  # why it is FAILED
    failure: RequestError | None = None  # the same, as its callers get it
    retry_at: float = math.inf  # for a transient failure, on the monotonic clock
    has_loaded: bool = False
    # The registration that it replaced, which serves again if this one cannot be loaded.
    fallback: "Registration | None" = None
    warning: str | None = None
    refused_fingerprint: str | None = None  # of the last replacement that failed
    seen_fingerprint: str | None = None  # what the store had at the last refresh
    retired: bool = False  # its name is gone, or means a newer registration
    holds: int = 0  # requests that need its files
    waiting: int = 0  # sequences in the scheduler's queue
    running: int = 0  # sequences in the engine

    @property
    def is_fetched(self) -> bool:
        """Whether its files may be a tenant's own, which the operator has not looked at."""
        return self.from_store or is_remote(self.src)

    def again(self) -> "Registration":
        """Return a new registration of the same thing, to copy its files once more."""
        new = Registration(self.name, self.src, self.pin, self.preload, self.fingerprint)
        new.roots, new.from_store = self.roots, self.from_store
        if self.saved:
            new.version, new.saved, new.is_restored = self.version, self.saved, self.is_restored
        return new

    def has_lost_its_copy(self) -> bool:
        return self.state is AdapterState.UNLOADED and self.lacks_files()

    def lacks_files(self) -> bool:
        if self.adapter is None:
            return False
        folder = self.adapter.path
        return not ((folder / CONFIG).exists() and any((folder / n).exists() for n in WEIGHTS))

    def as_record(self) -> Json:
        """One that has a private copy is tried again after a restart, even if it failed to load."""
        keys = ("name", "src", "pin", "preload", "fingerprint")
        record = {key: getattr(self, key) for key in keys}
        record["version"] = self.version if self.adapter else ""
        copy_name = self.adapter.path.name if self.adapter else None
        verdict = self.reason if self.retry_at == math.inf else None
        return {**record, "copy": copy_name, "failure": verdict}

    def move_to(self, state: AdapterState) -> None:
        if state not in _NEXT[self.state]:
            raise RuntimeError(f"an adapter cannot go from {self.state.name} to {state.name}")
        self.state = state

    def fail(self, reason: str, is_transient: bool = False) -> RequestError:
        self.move_to(AdapterState.FAILED)
        self.reason = reason
        state, status = ("unavailable", 503) if is_transient else ("unusable", 424)
        self.failure = RequestError(
            f"adapter {show(self.name)} is {state}: {reason}", status, "adapter"
        )
        if is_transient:
            self.retry_at = time.monotonic() + RETRY_SECONDS
        return self.failure

    def forget_failure(self) -> None:
        self.move_to(AdapterState.UNLOADED)
        self.reason, self.failure, self.retry_at = None, None, math.inf
