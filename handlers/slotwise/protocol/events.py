"""What a renderer sees of a sequence: its events, and the output that they add up to.

Each token gives a tuple of events. The tuple begins with the `Token` itself. Then comes what the
token added to the answer: text, reasoning or tool calls. The last tuple ends with `Finished`.

A stream renders each tuple as it comes. A whole reply renders the `Output` that the same events
were added to. The two differ only if the model breaks a tool call after the stream has begun to
send it: the stream then ends with an error, and the whole reply has that call as text.
"""

import enum
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

NO_TOKEN = -1
TopLogprobs = list[tuple[int, float]]  # the likeliest tokens at one position, best first
# Each token's logprob and rank at one position of the prompt.
RankedLogprobs = dict[int, tuple[float, int]]


class FinishReason(enum.Enum):
    """The values are the words in the log and the metrics."""

    LENGTH = "length"
    END_TOKEN = "eos_token"
    STOP = "stop_sequence"  # one of the caller's stop strings or stop tokens
    REPETITION = "repetition"
    POOLED = "pooled"  # it has a vector, and no tokens


@dataclass(slots=True)
class Token:
    """One generated token. Its id is NO_TOKEN if the engine ended on a step that had none."""

    id: int
    text: str  # before any parser; empty while part of a character or of a stop string is held
    logprob: float | None = None
    top: TopLogprobs | None = None


@dataclass(slots=True)
class TextDelta:
    text: str


@dataclass(slots=True)
class ReasoningDelta:
    text: str


@dataclass(slots=True)
class ToolCallStart:
    id: str | None  # only if the model wrote one
    name: str


@dataclass(slots=True)
class ToolArgumentsDelta:
    """More of the JSON text of the call that started last."""

    text: str


@dataclass(slots=True)
class Finished:
    reason: FinishReason
    matched: str | int | None = None  # the stop string or stop token


Event = Token | TextDelta | ReasoningDelta | ToolCallStart | ToolArgumentsDelta | Finished
Events = tuple[Event, ...]


class TokenText(Protocol):
    def piece(self, token: int) -> str:
        """Return the text of one token by itself."""

    def piece_bytes(self, token: int) -> bytes: ...

    def decode(self, ids: list[int], skip_special: bool = True) -> str: ...


@dataclass(slots=True)
class PromptFacts:
    """What is known of a sequence's prompt by its first token."""

    index: int  # among the job's prompts
    token_ids: list[int]  # empty for embeddings
    length: int
    given_text: str | None = None
    logprobs: list[RankedLogprobs | None] | None = None
    cached_tokens: int = 0


@dataclass(slots=True)
class ToolCall:
    id: str | None
    name: str
    arguments: str = ""


@dataclass(slots=True, eq=False)
class Output:
    """One sequence's events so far, added up."""

    index: int  # among the job's sequences
    prompt: PromptFacts
    vocabulary: TokenText
    seed: int | None = None
    is_parsed: bool = False  # without a parser, the text is just the tokens' pieces
    # One entry for each token. `tops` stays empty unless alternatives were asked for.
    ids: list[int] = field(default_factory=list)
    pieces: list[str] = field(default_factory=list)
    logprobs: list[float | None] = field(default_factory=list)
    tops: list[TopLogprobs] = field(default_factory=list)
    text_parts: list[str] = field(default_factory=list)
    reasoning_parts: list[str] = field(default_factory=list)
    tool_calls: list[ToolCall] = field(default_factory=list)
    vector: np.ndarray | None = None  # the answer to a PoolJob
    finished: Finished | None = None

    def blank(self) -> "Output":
        """Return an output of the same sequence that has had no events."""
        return Output(self.index, self.prompt, self.vocabulary, self.seed, self.is_parsed)

    def fold_text(self, token: Token) -> Events:
        """A quicker `fold` for a token that is not parsed and not the last. Return its events."""
        self.ids.append(token.id)
        self.pieces.append(token.text)
        self.logprobs.append(token.logprob)
        if token.top is not None:
            self.tops.append(token.top)
        return token, TextDelta(token.text)

    def fold(self, events: Events) -> None:
        for event in events:
            if type(event) is Token:
                if event.id == NO_TOKEN:
                    self._extend_last_piece(event.text)
                    continue
                self.ids.append(event.id)
                self.pieces.append(event.text)
                self.logprobs.append(event.logprob)
                if event.top is not None:
                    self.tops.append(event.top)
            elif type(event) is TextDelta:
                self.text_parts.append(event.text)
            elif type(event) is ReasoningDelta:
                self.reasoning_parts.append(event.text)
            elif type(event) is ToolCallStart:
                self.tool_calls.append(ToolCall(event.id, event.name))
            elif type(event) is ToolArgumentsDelta:
                self.tool_calls[-1].arguments += event.text
            elif type(event) is Finished:
                self.finished = event

    def _extend_last_piece(self, text: str) -> None:
        if self.pieces:
            self.pieces[-1] += text

    @property
    def text(self) -> str:
        return "".join(self.text_parts if self.is_parsed else self.pieces)

    @property
    def reasoning(self) -> str:
        return "".join(self.reasoning_parts)

    @property
    def mean_logprob(self) -> float:
        return sum(logprob or 0.0 for logprob in self.logprobs) / max(len(self.logprobs), 1)

    @property
    def prompt_text(self) -> str:
        if self.prompt.given_text is None:
            self.prompt.given_text = self.vocabulary.decode(self.prompt.token_ids)
        return self.prompt.given_text

    def scored_prompt(self) -> list[tuple[int, float | None, RankedLogprobs | None]]:
        """List the prompt's tokens, each with its logprob and alternatives if they are known."""
        tokens = self.prompt.token_ids
        positions = self.prompt.logprobs or [None] * len(tokens)
        return [
            (token, ranked[token][0] if ranked and token in ranked else None, ranked)
            for token, ranked in zip(tokens, positions, strict=False)
        ]
