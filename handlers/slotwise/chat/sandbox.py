"""Runs a fetched adapter's chat template in another process, under limits on time and memory.

Jinja's own sandbox keeps a template from files and from Python, but not from looping for ever.
transformers still does everything around the template: it is given a stand-in, whose one
expression sends the variables to `sandbox_process.py` and prints what comes back.
"""

import json
import signal
from pathlib import Path
from typing import Any

import jinja2

from slotwise.chat.sandbox_process import CPU_SECONDS
from slotwise.common.child import Child, ChildLostError
from slotwise.common.errors import RequestError
from slotwise.common.spares import Spares
from slotwise.common.types import Json

_SCRIPT = Path(__file__).with_name("sandbox_process.py")
_WAIT_SECONDS = 30  # the process limits its own CPU time, so this is only for one that is frozen
# transformers looks in a template's text for the field that it is asked to continue.
_STAND_IN = "{{ render_elsewhere() }}{# content #}"


class TemplateSandbox:
    """Any thread may use it. It keeps as many processes as were ever busy at once."""

    def __init__(self) -> None:
        self._children = Spares(lambda: Child(_SCRIPT))

    def stand_in(self, source: str, variables: Json) -> tuple[str, Json]:
        """Return the template and the variables to give transformers in place of these."""

        @jinja2.pass_context
        def render_elsewhere(context: Any) -> str:
            known = context.get_all().items()
            return self._render(source, {name: one for name, one in known if not callable(one)})

        return _STAND_IN, {**variables, "render_elsewhere": render_elsewhere}

    def _render(self, source: str, variables: Json) -> str:
        line = json.dumps([source, variables], default=str).encode()
        try:
            with self._children.borrow() as child:
                answer = json.loads(child.ask(line, _WAIT_SECONDS))
        except ChildLostError as error:
            if error.exit_code != -signal.SIGPROF:
                message = f"the process that runs chat templates failed: {error}"
                raise RequestError(message, 503) from None
            answer = {"limit": f"takes more than {CPU_SECONDS} s"}
        if "limit" in answer:
            raise RequestError(f"the adapter's chat template {answer['limit']}", 424, "adapter")
        if "error" in answer:
            raise jinja2.TemplateError(answer["error"])
        return str(answer["text"])

    def close(self) -> None:
        for child in self._children.drain():
            child.close()
