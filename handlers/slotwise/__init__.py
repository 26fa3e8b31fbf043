"""Slotwise: a handler for DJL Serving, and a server for the same model directory.

The names below are the whole public Python interface, for use in a model.py.
"""

import os
import sys

from slotwise.common.context import Caller, RequestContext, Usage, current_request
from slotwise.common.errors import Refuse
from slotwise.usercode.marks import logits_processor, on_caller, on_finish, on_reply, on_request

__all__ = [
    "Caller",
    "Refuse",
    "RequestContext",
    "Usage",
    "current_request",
    "logits_processor",
    "on_caller",
    "on_finish",
    "on_reply",
    "on_request",
]
__version__ = "0.1.0"

# `slotwise package` puts here what an image lacks. Last on the path, it shadows nothing.
_vendored = os.path.join(os.path.dirname(__file__), "_vendor")
if os.path.isdir(_vendored):
    sys.path.append(_vendored)
