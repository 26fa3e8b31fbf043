"""Tries a way of reading replies on samples, token by token, as a request would use it."""

import json
from collections.abc import Callable, Iterable

from slotwise.chat.parsing import ParserDriver
from slotwise.chat.samples import Sample
from slotwise.protocol.chat import Conversation
from slotwise.protocol.engine import RenderedChat
from slotwise.protocol.events import (
    NO_TOKEN,
    Event,
    ReasoningDelta,
    TextDelta,
    Token,
    ToolArgumentsDelta,
    ToolCallStart,
)
from slotwise.text.vocabulary import Vocabulary

AddParser = Callable[[Conversation, RenderedChat], None]


def _events(add_parser: AddParser, sample: Sample, vocabulary: Vocabulary) -> list[Event]:
    rendered = RenderedChat(vocabulary.encode(sample.prompt, special=False))
    add_parser(sample.chat, rendered)
    if rendered.new_parser is None:
        return [TextDelta(sample.reply)]
    driver = ParserDriver(sample.chat, rendered.new_parser(), vocabulary.anchor)
    events = []
    for token in vocabulary.encode(sample.reply, special=False):
        text = vocabulary.after(vocabulary.anchor, [token], not rendered.keep_special_tokens)
        events += driver.feed(Token(token, text))
    end_ids = vocabulary.encode(sample.end, special=False) or [NO_TOKEN]
    return events + driver.feed(Token(end_ids[0], ""), is_last=True)


def _is_read_back(sample: Sample, events: list[Event]) -> bool:
    reasoning = "".join(event.text for event in events if isinstance(event, ReasoningDelta))
    text = "".join(event.text for event in events if isinstance(event, TextDelta))
    names, arguments = [], []
    for event in events:
        if isinstance(event, ToolCallStart):
            names.append(event.name)
            arguments.append("")
        elif isinstance(event, ToolArgumentsDelta):
            arguments[-1] += event.text
    return (
        (reasoning.strip(), text.strip()) == (sample.reasoning, sample.text)
        and names == [call.name for call in sample.calls]
        and list(map(json.loads, arguments)) == [json.loads(c.arguments) for c in sample.calls]
    )


def reads_back(add_parser: AddParser, samples: Iterable[Sample], vocabulary: Vocabulary) -> bool:
    try:
        return all(_is_read_back(one, _events(add_parser, one, vocabulary)) for one in samples)
    except Exception:  # a parser of another format raises whatever it likes
        return False
