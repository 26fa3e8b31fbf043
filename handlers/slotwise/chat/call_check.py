"""Checks a finished tool call against its strict tool's schema, or its custom tool's grammar.

The caller wrote the rule, and one regex or one nest of references can take for ever. So the check
runs in another process, under limits on time and memory.
"""

import json
from collections.abc import Callable
from pathlib import Path

from slotwise.chat.calls import free_text
from slotwise.chat.forced_calls import arguments_schema
from slotwise.common.child import Child, ChildLostError
from slotwise.common.spares import Spares
from slotwise.protocol.chat import Conversation
from slotwise.protocol.jobs import Constraint

_SCRIPT = Path(__file__).with_name("call_check_process.py")
_WAIT_SECONDS = 15  # the process limits its own CPU time, so this is only for one that is frozen


def call_rules(chat: Conversation) -> dict[str, Constraint]:
    """Return what the calls of each tool must fit, for the tools that ask for that."""
    rules = {}
    for tool in chat.tools if chat.may_call else ():
        if tool.grammar:
            kind = "regex" if tool.grammar.syntax == "regex" else "grammar"
            rules[tool.name] = Constraint(kind, tool.grammar.definition, "tools")
        elif tool.strict:
            rules[tool.name] = Constraint("json", arguments_schema(tool), "tools")
    return rules


class CallChecker:
    """Any thread may use it. It keeps as many processes as were ever busy at once."""

    def __init__(self, encode_text: Callable[[str], list[int]]) -> None:
        self._encode_text = encode_text
        self._children = Spares(lambda: Child(_SCRIPT))

    def problem(self, rule: Constraint, arguments: str) -> str | None:
        """Say what is wrong with the arguments: "" if they fit, and None if that is not known."""
        line = json.dumps([rule.kind, rule.value, arguments]).encode()
        try:
            with self._children.borrow() as child:
                answer = json.loads(child.ask(line, _WAIT_SECONDS))
        except ChildLostError:
            return None
        return answer if isinstance(answer, str) else None

    def cue(self, name: str, rule: Constraint, arguments: str) -> list[int]:
        """Return the tokens after which the model is to write the arguments again.

        Without its first attempt in view, a model may write another call's arguments. Inside its
        own format it would also escape a grammar's text, and would not end it with an end token.
        """
        form = "schema" if rule.kind == "json" else "grammar"
        wrong = arguments if rule.kind == "json" else free_text(arguments)
        return self._encode_text(
            f"\n\nThe input of {name} must follow its {form}.\n\n"
            f"Wrong input:\n{wrong}\n\nCorrected input:\n"
        )

    def close(self) -> None:
        for child in self._children.drain():
            child.close()
