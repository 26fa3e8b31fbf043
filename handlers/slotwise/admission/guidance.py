"""What a chat asks of its reply in mid-generation: a reasoning budget, and later constraints."""

from collections.abc import Mapping
from dataclasses import dataclass

from slotwise.chat.forced_calls import arguments_schema
from slotwise.common.errors import RequestError
from slotwise.protocol.chat import Conversation
from slotwise.protocol.engine import LateConstraint, RenderedChat
from slotwise.protocol.jobs import Constraint
from slotwise.text.vocabulary import Vocabulary


@dataclass(frozen=True, slots=True)
class Guidance:
    """`service/steering.py` applies it."""

    reasoning_budget: int | None
    reasoning_end_ids: list[int]
    strict_tools: Mapping[str, Constraint]
    late: LateConstraint | None


def guidance_for(
    chat: Conversation, rendered: RenderedChat, vocabulary: Vocabulary
) -> Guidance | None:
    # Where no parser finds reasoning, the reply has none to bound.
    budget = None if rendered.reasoning_end is None else chat.reasoning_budget
    if budget is not None and not rendered.reasoning_end:
        raise RequestError("a reasoning budget is refused: the parser names no closing marker")
    strict = {}
    if chat.may_call and not rendered.constraint:  # the engine's own covers the calls
        for tool in chat.tools:
            if tool.strict:
                strict[tool.name] = Constraint("json", arguments_schema(tool), "tools")
    if budget is None and not strict and not rendered.late_constraint:
        return None
    end_ids = vocabulary.encode(rendered.reasoning_end or "", special=False)
    return Guidance(budget, end_ids, strict, rendered.late_constraint)
