"""Reads the bodies that ask for no inference, and writes their replies."""

import time
from collections.abc import Iterable

import orjson

from slotwise.common.checks import short_string
from slotwise.common.errors import RequestError, show
from slotwise.common.types import Json
from slotwise.protocol.dialect import Reply
from slotwise.protocol.jobs import Abort, CloseSession, OpenSession
from slotwise.settings.model import Settings

SESSION_HEADER = "X-Amzn-SageMaker-Session-Id"
_NOT_INFERENCE = {"requestType", "request_id", "model"}


def read_control(
    body: Json, session: str | None, settings: Settings
) -> Abort | OpenSession | CloseSession | None:
    if body.get("abort") is not None:
        if not settings.enable_abort:
            raise RequestError("abort is refused: set option.enable_abort=true", 403, "abort")
        if others := sorted(body.keys() - {"abort", "request_id"}):
            raise RequestError(f"abort cannot be sent with {show(others[0])}", param="abort")
        return Abort(short_string("abort", body["abort"]))
    if "requestType" not in body or body.keys() - _NOT_INFERENCE:
        return None
    if body["requestType"] == "NEW_SESSION":
        return OpenSession()
    if body["requestType"] != "CLOSE":
        raise RequestError("requestType must be NEW_SESSION or CLOSE", param="requestType")
    if not session:
        raise RequestError(f"closing a session needs its id in the header {SESSION_HEADER}")
    return CloseSession()


class ControlReplies:
    def aborted(self, requests: int, sequences: int) -> Reply:
        return Reply(orjson.dumps({"aborted": requests, "sequences": sequences}), {})

    def session_opened(self, session: str, expires: float) -> Reply:
        value = f"{session}; Expires={time.strftime('%Y-%m-%dT%H:%M:%SZ', time.gmtime(expires))}"
        # LMI writes the first name, and SageMaker's API has the second.
        headers = {SESSION_HEADER: value, "X-Amzn-SageMaker-New-Session-Id": value}
        return Reply(orjson.dumps({"result": f"Session {session} created"}), headers)

    def session_closed(self, session: str) -> Reply:
        headers = {"X-Amzn-SageMaker-Closed-Session-Id": session}
        return Reply(orjson.dumps({"result": f"Session {session} closed"}), headers)

    def joined(self, replies: Iterable[bytes]) -> Reply:
        # Only a model.py's formatter can write several lines.
        lines = (b" ".join(reply.splitlines()) + b"\n" for reply in replies)
        return Reply(b"".join(lines), {"Content-Type": "application/jsonlines"})
