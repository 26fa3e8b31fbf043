"""Calls into user code, so that whatever it does fails one request and nothing else."""

import copy
import inspect
from collections.abc import Callable
from typing import Any

from slotwise.common import logs
from slotwise.common.errors import Refuse, RequestError, describe


def guarded(function: Callable[..., Any], status: int) -> Callable[..., Any]:
    """Wrap `function`, which is given only the keyword arguments that it accepts."""
    parameters = inspect.signature(function).parameters
    takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    name = getattr(function, "__name__", "a function")

    def call(*arguments: Any, **offered: Any) -> Any:
        if offered and not takes_all:
            offered = {key: value for key, value in offered.items() if key in parameters}
        try:
            return function(*arguments, **offered)
        except Refuse as refusal:
            raise copy.copy(refusal) from None  # a hook may raise one object for every request
        except (Exception, SystemExit) as error:
            logs.about_request(f"model.py's {name} raised", error)
            raise RequestError(f"model.py's {name} raised {describe(error)}", status) from None

    return call
