"""Puts each tool result beside its call. Most templates print no ids, so only the order tells."""

from collections import abc
from dataclasses import dataclass, field

from slotwise.chat.rewrites import joined
from slotwise.common.errors import RequestError, show
from slotwise.protocol.chat import Call, Message, Role


@dataclass(slots=True)
class _Asked:
    call: Call
    results: list[Message] = field(default_factory=list)


@dataclass(slots=True)
class _Turn:
    """Neighbouring messages of the assistant with the calls in them, or one other message."""

    messages: list[Message] = field(default_factory=list)
    asked: list[_Asked] = field(default_factory=list)

    def with_results(self) -> list[Message]:
        answered = [bool(each.results) for each in self.asked]
        if answered != sorted(answered, reverse=True):
            call = self.asked[answered.index(False)].call
            raise RequestError(
                f"messages has no result for the call {show(call.id or call.name)}, so the model "
                "would take a later call's result for it",
                param="messages",
            )
        return self.messages + [joined(each.results, "\n") for each in self.asked if each.results]


def results_beside_calls(messages: abc.Sequence[Message]) -> abc.Sequence[Message]:
    if not any(message.calls for message in messages):
        return messages
    turns: list[_Turn] = []
    # Some models number their calls anew in each turn, so an id means its latest turn's calls.
    by_id: dict[str | None, list[_Asked]] = {}
    unanswered: dict[int, _Asked] = {}  # of the latest turn that has calls
    previous_role = ""
    for message in messages:
        if message.role == Role.TOOL and (asked := _call_of(message, by_id, unanswered)):
            asked.results.append(message)
            unanswered.pop(id(asked), None)
        else:
            if not message.role == previous_role == Role.ASSISTANT:
                turns.append(_Turn())
            turn = turns[-1]
            turn.messages.append(message)
            if message.calls and not turn.asked:
                unanswered = {}
            for call in message.calls:
                asked = _Asked(call)
                turn.asked.append(asked)
                namesakes = by_id.get(call.id, [])
                is_same_turn = bool(namesakes) and id(namesakes[-1]) in unanswered
                by_id[call.id] = namesakes if is_same_turn else []
                by_id[call.id].append(asked)
                unanswered[id(asked)] = asked
        previous_role = message.role
    return [message for turn in turns for message in turn.with_results()]


def _call_of(
    result: Message, by_id: dict[str | None, list[_Asked]], unanswered: dict[int, _Asked]
) -> _Asked | None:
    """Find the call that a result answers. One whose call was cut from the history has none."""
    if result.call_id and (namesakes := by_id.get(result.call_id)):
        return namesakes.pop(0) if len(namesakes) > 1 else namesakes[0]
    waiting = unanswered.values()
    first = next(iter(waiting), None)
    if first is None:
        return None
    if result.call_id and first.call.id:
        raise RequestError(
            f"messages has a result for the call {show(result.call_id)}, but no call has that id",
            param="messages",
        )
    if result.name and result.name != first.call.name:
        return next((each for each in waiting if each.call.name == result.name), first)
    return first
