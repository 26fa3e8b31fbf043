"""A model.py that knows its customers by a header, and whose hooks a test can steer."""

import threading
import types

import slotwise

MODEL_PY = "from tests.support.customers import bill, identify"
WITH_REWRITE = MODEL_PY + ", rewrite"
CALLERS = {
    "acme": slotwise.Caller("acme", ["a"]),
    "blue": slotwise.Caller("blue", ["", "b"]),
    "cyan": slotwise.Caller("cyan"),
    "nameless": slotwise.Caller(adapters=["", "a"]),
    "operator": slotwise.Caller(),
}
state = types.SimpleNamespace()


def reset():
    state.ledger, state.inside, state.may_go = [], [], threading.Event()
    state.after_billing = lambda: None
    return state


def key(name, **headers):
    return {"X-Customer-Key": name, **headers}


@slotwise.on_caller
def identify(headers):
    if headers.get("x-CUSTOMER-key") not in CALLERS:
        raise slotwise.Refuse(401, "unknown key")
    return CALLERS[headers["X-Customer-Key"]]


@slotwise.on_request
def rewrite(body):
    if body.pop("wait", False):
        state.inside.append(slotwise.current_request().id)
        state.may_go.wait(30)
    if status := body.pop("refuse", None):
        raise slotwise.Refuse(status, "the hook says no")
    return {**body.pop("then", {}), **body}


@slotwise.on_finish
def bill(usage):
    state.ledger.append(usage)
    state.after_billing()


reset()
