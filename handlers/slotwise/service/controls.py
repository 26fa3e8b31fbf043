"""Answers the requests that need no engine: aborts, sessions, and bodies of several lines."""

from slotwise.common.errors import RequestError
from slotwise.protocol.dialect import Control, Lines, Reply
from slotwise.protocol.jobs import Abort, OpenSession
from slotwise.service.lines import LineRunner, Submit
from slotwise.service.live import CLOSED, LiveRequest
from slotwise.service.pending import Pending
from slotwise.service.sessions import Sessions
from slotwise.service.workers import Pool
from slotwise.settings.model import Settings


class Controls:
    def __init__(self, settings: Settings, pending: Pending, threads: Pool, submit: Submit) -> None:
        self._pending, self._threads, self._submit = pending, threads, submit
        self.sessions = Sessions(settings)
        self._lines_at_once = 2 * settings.batch_size

    async def answer(self, live: LiveRequest, control: Control) -> Reply:
        if isinstance(control, Abort):
            return self._abort(live, control)
        if isinstance(control, Lines):
            self._pending.count(live)
            replies = await LineRunner(self._submit, control.requests, self._lines_at_once).run()
            return await self._threads.run(live.reader.joined, replies)
        if isinstance(control, OpenSession):
            self._pending.count(live)
            return live.reader.session_opened(*await self._threads.run(self.sessions.open))
        assert live.envelope.session
        self.sessions.close(live.envelope.session)
        return live.reader.session_closed(live.envelope.session)

    def _abort(self, live: LiveRequest, abort: Abort) -> Reply:
        error = RequestError("the request was aborted by its id", CLOSED)
        requests = sequences = 0
        for other in self._pending:
            named = abort.target in (other.envelope.id, other.envelope.alias)
            if named and other is not live and other.stop(error):
                requests += 1
                sequences += sum(not output.finished for output in other.outputs)
        return live.reader.aborted(requests, sequences)
