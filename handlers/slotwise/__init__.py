"""Slotwise: a handler for DJL Serving, and a server for the same model directory.

The names below are the whole public Python interface, for use in a model.py.
"""

import os
import sys

from slotwise.common.context import RequestContext, current_request
from slotwise.usercode.marks import logits_processor, on_reply, on_request

__all__ = ["RequestContext", "current_request", "logits_processor", "on_reply", "on_request"]
__version__ = "0.1.0"

# `slotwise package` puts here what an LMI image lacks. Last on the path, it shadows nothing.
_vendored = os.path.join(os.path.dirname(__file__), "_vendor")
if os.path.isdir(_vendored):
    sys.path.append(_vendored)
