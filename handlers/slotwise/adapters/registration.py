"""One registration of an adapter's name."""

from dataclasses import dataclass

from slotwise.protocol.engine import Adapter
from slotwise.protocol.usercode import UserCode


@dataclass(eq=False, slots=True)
class Registration:
    """Either `adapter` is set, or `failure` says why the name cannot be served."""

    name: str
    src: str
    pin: bool = False
    preload: bool = True
    adapter: Adapter | None = None
    failure: str | None = None
    warning: str | None = None
    fingerprint: str = ""
    code: UserCode | None = None
    holds: int = 0  # requests that need its files
    running: int = 0  # sequences that need it in the engine
    retired: bool = False
