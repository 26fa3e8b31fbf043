"""What the service knows of a model.py."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from slotwise.protocol.dialect import RawRequest
from slotwise.protocol.engine import LogitsHook


@dataclass(slots=True)
class UserCode:
    """What a model.py contributes, in the forms that the core calls."""

    rewrite: Callable[[RawRequest, Any], Any] | None = None
    reads_raw: bool = False  # `rewrite` reads the bytes itself, so they need not be JSON
    parse: Callable[..., Any] | None = None  # a dialect with its output changed
    logits_hook: LogitsHook | None = None
    lenient: bool = False

    def over(self, base: "UserCode") -> "UserCode":
        """Let an adapter's code replace the model's, one direction at a time."""
        reader = self if self.rewrite else base
        return UserCode(
            reader.rewrite,
            reader.reads_raw,
            self.parse or base.parse,
            self.logits_hook or base.logits_hook,
            self.lenient or base.lenient,
        )
