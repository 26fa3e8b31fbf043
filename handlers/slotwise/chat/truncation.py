"""Makes a conversation fit by dropping its oldest turns. Instructions and tools always stay."""

import bisect
from collections.abc import Callable
from dataclasses import replace

from slotwise.protocol.chat import Conversation, Role

_KEPT = (Role.SYSTEM, Role.DEVELOPER)


def _from(chat: Conversation, start: int, last_question: int) -> Conversation:
    kept = [
        message
        for index, message in enumerate(chat.messages)
        if index >= start or index == last_question or message.role in _KEPT
    ]
    return replace(chat, messages=kept)


def fitted(chat: Conversation, fits: Callable[[Conversation], bool]) -> Conversation:
    """Return the longest form that fits, or else the shortest.

    Whole turns go first. After that go the oldest steps of the last turn, each with its results.
    """
    if fits(chat):
        return chat
    roles = [message.role for message in chat.messages]
    starts = [index for index, role in enumerate(roles) if role == Role.USER]
    last_question = starts[-1] if starts else -1
    for index in range(last_question + 2, len(roles)):
        if roles[index] == Role.ASSISTANT and roles[index - 1] != Role.ASSISTANT:
            starts.append(index)
    if not starts:
        return chat
    first_that_fits = bisect.bisect_left(
        starts, True, key=lambda start: fits(_from(chat, start, last_question))
    )
    return _from(chat, starts[min(first_that_fits, len(starts) - 1)], last_question)
