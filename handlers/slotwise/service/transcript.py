"""Turns one sequence's tokens into events: detokenising, stop strings and the chat's parser."""

from slotwise.admission.generation import Admitted
from slotwise.common.errors import RequestError
from slotwise.protocol.engine import EngineFinish, Step
from slotwise.protocol.events import (
    NO_TOKEN,
    Event,
    Events,
    Finished,
    FinishReason,
    Output,
    PromptFacts,
    TextDelta,
    Token,
)
from slotwise.text.detokenizer import Detokenizer
from slotwise.text.stops import StopStrings
from slotwise.text.vocabulary import Vocabulary


class Transcript:
    __slots__ = (
        "_detokenizer",
        "_eos_ids",
        "_include_stop",
        "_max_tokens",
        "_parser",
        "_reply_tokens",
        "_sequence",
        "_stops",
        "output",
    )

    def __init__(
        self, index: int, admitted: Admitted, vocabulary: Vocabulary, eos_ids: frozenset[int]
    ) -> None:
        self._sequence = sequence = admitted.sequence
        prompt = PromptFacts(
            admitted.prompt_index, sequence.token_ids, sequence.prompt_length, admitted.prompt_text
        )
        self._parser = admitted.new_parser() if admitted.new_parser else None
        self.output = Output(index, prompt, vocabulary, sequence.sampling.seed)
        self.output.is_parsed = self._parser is not None
        rules = admitted.rules
        self._include_stop, self._eos_ids = rules.include_stop, eos_ids
        self._detokenizer = Detokenizer(vocabulary, rules.skip_special)
        self._stops = StopStrings(rules.stop, rules.include_stop) if rules.stop else None
        self._max_tokens, self._reply_tokens = sequence.max_tokens, admitted.reply_tokens

    @property
    def awaited_call(self) -> str | None:
        return self._parser.awaited_call if self._parser else None

    def add_token(self, token_id: int, step: Step, position: int) -> Events:
        count = len(self.output.ids) + 1
        if count > self._reply_tokens:
            raise RequestError(
                f"the reply is too large: with this many sequences and logprobs, each sequence may "
                f"have {self._reply_tokens} tokens"
            )
        finish = step.finish
        if finish and position < len(step.token_ids) - 1:
            finish = None
        hidden = finish == "stop" and self._is_hidden_end(token_id)
        text = "" if hidden else self._detokenizer.step(token_id)
        if finish is None and count >= self._max_tokens:
            finish = "length"
        if finish:
            text += self._detokenizer.flush()
        token = Token(
            token_id,
            text,
            step.logprobs[position] if step.logprobs else None,
            step.top[position] if step.top else None,
        )
        if not (finish or self._stops or self._parser):
            return self.output.fold_text(token)
        return self._add(token, finish, may_stop=count > self._sequence.sampling.min_tokens)

    def add_bare_end(self, finish: EngineFinish) -> Events:
        return self._add(Token(NO_TOKEN, self._detokenizer.flush()), finish, may_stop=True)

    def _add(self, token: Token, finish: EngineFinish | None, may_stop: bool) -> Events:
        stops = self._stops if may_stop else None
        released: list[Event]
        if self._parser:
            self._parser.stops = stops
            released = self._parser.feed(token, bool(finish), finish in ("length", "repetition"))
            finish = "stop" if self._parser.has_ended else finish
        else:
            if stops:
                token.text = stops.feed(token.text)
                if stops.matched:
                    finish = "stop"
                elif finish:
                    token.text += stops.flush()  # it began like a stop string, but was not one
            if not finish:
                return self.output.fold_text(token)
            released = [TextDelta(token.text)]
        if finish:
            released.append(self._finished(token.id, finish))
        events = (token, *released)
        self.output.fold(events)
        return events

    def _is_hidden_end(self, token_id: int) -> bool:
        ends = token_id in self._eos_ids or token_id in self._sequence.sampling.stop_token_ids
        return ends and not self._include_stop

    def _finished(self, token_id: int, finish: EngineFinish) -> Finished:
        if self._stops and self._stops.matched:
            return Finished(FinishReason.STOP, self._stops.matched)
        if finish != "stop":
            return Finished(FinishReason(finish))
        adapter = self._sequence.adapter
        is_adapters_end = adapter and token_id in adapter.end_token_ids
        if token_id in self._sequence.sampling.stop_token_ids and not is_adapters_end:
            return Finished(FinishReason.STOP, token_id)
        return Finished(FinishReason.END_TOKEN)
