"""One registration of an adapter's name, and the states that it passes through.

    VETTING ──> UNLOADED ──> LOADING ──> LOADED <──> DRAINING
       │         │    ^         │          │            │
       v         │    └─────────┼───── UNLOADING <──────┘
    FAILED <─────┼──────────────┘
       └──────> REMOVED

Invariants:

- A sequence starts only in LOADED, and an adapter is unloaded only when `running` is 0.
- Files are deleted only once the registration is retired and no request holds it.

Registering a name again makes a new registration and retires the old one. So a request that
holds the old one ends on the weights that it began with.
"""

import enum
from collections import abc
from dataclasses import dataclass
from pathlib import Path

from slotwise.adapters.files import CONFIG, WEIGHTS
from slotwise.adapters.sources import is_remote
from slotwise.common.errors import RequestError, show
from slotwise.common.types import Json
from slotwise.protocol.dialect import UserCode
from slotwise.protocol.engine import Adapter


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
    AdapterState.FAILED: (AdapterState.REMOVED,),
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
    state: AdapterState = AdapterState.VETTING
    adapter: Adapter | None = None  # set once it has a private copy
    bytes: int = 0  # of that copy
    code: UserCode | None = None
    reason: str | None = None  # why it is FAILED
    failure: RequestError | None = None  # the same, as its callers get it
    warning: str | None = None
    refused_fingerprint: str | None = None  # of the last replacement that failed
    retired: bool = False  # its name is gone, or means a newer registration
    holds: int = 0  # requests that need its files
    waiting: int = 0  # sequences in the scheduler's queue
    running: int = 0  # sequences in the engine

    @property
    def is_fetched(self) -> bool:
        """Whether its files may be a tenant's own, which the operator has not looked at."""
        return self.from_store or is_remote(self.src)

    def has_lost_its_copy(self) -> bool:
        if self.state is not AdapterState.UNLOADED or self.adapter is None:
            return False
        folder = self.adapter.path
        return not ((folder / CONFIG).exists() and any((folder / n).exists() for n in WEIGHTS))

    def as_record(self) -> Json:
        """One that has a private copy is tried again after a restart, even if it failed to load."""
        record = {
            key: getattr(self, key) for key in ("name", "src", "pin", "preload", "fingerprint")
        }
        copy_name = self.adapter.path.name if self.adapter else None
        return {**record, "copy": copy_name, "failure": self.reason}

    def move_to(self, state: AdapterState) -> None:
        if state not in _NEXT[self.state]:
            raise RuntimeError(f"an adapter cannot go from {self.state.name} to {state.name}")
        self.state = state

    def fail(self, reason: str) -> RequestError:
        self.move_to(AdapterState.FAILED)
        self.reason = reason
        self.failure = RequestError(
            f"adapter {show(self.name)} is unusable: {reason}", 424, "adapter"
        )
        return self.failure
