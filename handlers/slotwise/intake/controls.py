"""The bodies that ask for no inference: aborts, and the opening and closing of sessions."""

import time
from collections.abc import Callable

import orjson

from slotwise.common.checks import short_string
from slotwise.common.context import Caller
from slotwise.common.errors import RequestError, show
from slotwise.common.types import Json
from slotwise.intake.sessions import Sessions
from slotwise.protocol.dialect import Reply
from slotwise.scheduling.lobby import Seat
from slotwise.scheduling.pool import FairPool
from slotwise.settings.model import Settings
from slotwise.settings.tenants import BASE_TENANT
from slotwise.wire import headers

_NOT_INFERENCE = {"requestType", "request_id", "model"}
# Ends a caller's requests that have an id, and counts those requests and their sequences.
Abort = Callable[[Caller, str], tuple[int, int]]


class Controls:
    def __init__(self, settings: Settings, pool: FairPool, abort: Abort) -> None:
        self._may_abort, self._abort = settings.enable_abort, abort
        self._sessions, self._opening = Sessions(settings), pool.lane(2, 1)

    async def answer(
        self, body: Json, session: str | None, caller: Caller, seat: Seat
    ) -> Reply | None:
        """Return None for a body that asks for inference, once its session has been checked."""
        if body.get("abort") is not None:
            return self._aborted(body, caller)
        if "requestType" not in body or body.keys() - _NOT_INFERENCE:
            if session:
                self._sessions.check(session)
            return None
        if body["requestType"] == "NEW_SESSION":
            tenant = caller.tenant or BASE_TENANT
            seat.take(tenant)
            return _opened(*await self._opening.run(tenant, self._sessions.open, tenant))
        if body["requestType"] != "CLOSE":
            raise RequestError("requestType must be NEW_SESSION or CLOSE", param="requestType")
        if not session:
            raise RequestError(f"closing a session needs its id in the header {headers.SESSION}")
        self._sessions.close(session)
        closed = {"X-Amzn-SageMaker-Closed-Session-Id": session}
        return Reply(orjson.dumps({"result": f"Session {session} closed"}), closed)

    def _aborted(self, body: Json, caller: Caller) -> Reply:
        if not self._may_abort:
            raise RequestError("abort is refused: set option.enable_abort=true", 403, "abort")
        if others := sorted(body.keys() - {"abort", "request_id"}):
            raise RequestError(f"abort cannot be sent with {show(others[0])}", param="abort")
        requests, sequences = self._abort(caller, short_string("abort", body["abort"]))
        return Reply(orjson.dumps({"aborted": requests, "sequences": sequences}), {})


def _opened(session: str, expires: float) -> Reply:
    value = f"{session}; Expires={time.strftime('%Y-%m-%dT%H:%M:%SZ', time.gmtime(expires))}"
    # LMI writes the first name, and SageMaker's API has the second.
    named = {headers.SESSION: value, "X-Amzn-SageMaker-New-Session-Id": value}
    return Reply(orjson.dumps({"result": f"Session {session} created"}), named)
