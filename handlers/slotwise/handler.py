"""DJL's entry point: `option.entryPoint=slotwise.handler`.

In async mode DJL awaits what these return, and they return coroutines.
"""

import functools
from typing import Any

from slotwise import app
from slotwise.hosts.djl.worker import Worker
from slotwise.settings import load

__all__ = ["handle", "register_adapter", "unregister_adapter", "update_adapter"]

_worker = Worker(load.from_djl, functools.partial(app.start, is_restarted=True))


def handle(inputs: Any) -> Any:
    return _worker.handle(inputs)


def register_adapter(inputs: Any) -> Any:
    return _worker.change_adapter("register", inputs)


def update_adapter(inputs: Any) -> Any:
    return _worker.change_adapter("update", inputs)


def unregister_adapter(inputs: Any) -> Any:
    return _worker.change_adapter("unregister", inputs)
