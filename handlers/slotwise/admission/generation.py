"""Checks a GenerateJob against the limits, and builds its sequences.

Errors here name a field as `GenerateJob` does. The service changes that to the caller's spelling.
"""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import orjson

from slotwise.admission.guidance import Guidance, guidance_for
from slotwise.admission.identities import Identities
from slotwise.admission.options import OptionChecker
from slotwise.admission.prompts import PreparedPrompt, PromptPreparer
from slotwise.admission.token_rules import check_token_rules, spell_bad_words
from slotwise.chat.call_check import call_rules
from slotwise.chat.parsing import ParserDriver
from slotwise.common import limits
from slotwise.common.checks import integer, wrong
from slotwise.common.errors import RequestError
from slotwise.common.turns import give_way
from slotwise.common.types import Json
from slotwise.protocol.chat import Conversation
from slotwise.protocol.dialect import Request
from slotwise.protocol.engine import (
    SHARED_OPTIONS,
    Adapter,
    Engine,
    Sampling,
    Sequence,
)
from slotwise.protocol.events import Output, PromptFacts
from slotwise.protocol.jobs import (
    Constraint,
    Embeds,
    GenerateJob,
    Prompt,
    Text,
    TextRules,
    TokenizeJob,
)
from slotwise.settings.model import Settings
from slotwise.text.vocabulary import Vocabulary

# vLLM hands these keys of extra_args to its cache connectors, which trust them.
_RESERVED_EXTRA_ARGS = ("kv_transfer_params", "ec_transfer_params")
_POSITIVE = integer(1)
_PENALTY = "repetition_penalty"


@dataclass(slots=True)
class Admitted:
    """A sequence for the engine, and what turns its tokens into events."""

    sequence: Sequence
    prompt_index: int
    prompt_text: str | None
    rules: TextRules
    new_parser: Callable[[], ParserDriver] | None
    reply_tokens: int  # its share of what one reply may hold
    guidance: Guidance | None
    call_rules: Mapping[str, Constraint]  # what a call must fit, by its tool's name

    @property
    def to_check(self) -> Sequence:
        """Return the sequence with its constraint, even if that begins only later."""
        if self.guidance and self.guidance.late:
            return dataclasses.replace(self.sequence, constraint=self.guidance.late.constraint)
        return self.sequence


class GenerationAdmission:
    """`admit` may run on several threads at once."""

    def __init__(
        self, engine: Engine, settings: Settings, vocabulary: Vocabulary, identities: Identities
    ) -> None:
        self._engine, self._info, self.vocabulary = engine, engine.info, vocabulary
        self._options, self._identities = OptionChecker(engine.info), identities
        self._prompts = PromptPreparer(engine, settings, vocabulary)
        self.encode_text = self._prompts.encode_text

    def admit(self, request: Request, job: GenerateJob) -> list[Admitted]:
        """The cheap checks come first."""
        adapters, context = request.adapters, request.context
        self._check_counts(job)
        options = self._options.check_job(job)
        self._check_features(job)
        if (
            any(isinstance(prompt, Embeds) for prompt in job.prompts)
            and _PENALTY not in job.options
        ):
            options.pop(_PENALTY, None)  # the model's default is meant for a prompt of tokens
        _check_repeated_work(job, options)
        priority = options.pop("priority", 0)
        cache_salt = self._identities.cache_salt(context, options.pop("cache_salt", None))
        if job.constraint and job.constraint.kind != "structural_tag":
            # The end token then means that the constraint is complete, and vLLM would go past it.
            options.pop("ignore_eos", None)
        sampling = self._sampling(options)
        reply_tokens = _reply_tokens(job)
        admitted = []
        for index, given in enumerate(job.prompts):
            adapter = adapters[index % len(adapters)]
            give_way()
            prompt = self._prompts.prepare(job, given, adapter)
            constraint = prompt.chat.constraint if prompt.chat else job.constraint
            guidance, calls = self._guidance(given, prompt), self._call_rules(given)
            applied = guidance.late.constraint if guidance and guidance.late else constraint
            if applied and applied is not job.constraint:
                sampling = self._with_tool_constraint(job, applied, sampling)
            max_tokens = self._max_tokens(job, prompt.length, sampling.min_tokens)
            with_ends = self._with_own_ends(sampling, adapter, prompt)
            if len(adapters) > 1:
                context = dataclasses.replace(context, adapter=adapter.name if adapter else None)
            rules, parser = self._text_rules(job, prompt), self._parser(given, prompt)
            for choice in range(job.sequences_per_prompt):
                sequence = Sequence(
                    key=self._identities.new_key(context),
                    context=context,
                    token_ids=prompt.token_ids,
                    max_tokens=max_tokens,
                    sampling=_with_own_seed(with_ends, choice),
                    logprobs=job.logprobs,
                    prompt_logprobs=job.prompt_logprobs,
                    embeds=prompt.embeds,
                    constraint=constraint,
                    adapter=adapter,
                    priority=priority,
                    cache_salt=cache_salt,
                    trace_headers=request.trace_context,
                    extra_args=job.extra_args,
                    logits_hook=request.logits_hook,
                    hints=prompt.chat.hints if prompt.chat else {},
                    media=prompt.chat.media if prompt.chat else None,
                )
                admitted.append(
                    Admitted(
                        sequence, index, prompt.text, rules, parser, reply_tokens, guidance, calls
                    )
                )
        _check_prompt_logprobs(job, admitted)
        return admitted

    def _text_rules(self, job: GenerateJob, prompt: PreparedPrompt) -> TextRules:
        rules, config = job.rules, self._info.generation_config
        if "stop_strings" in config and job.defaults.use_generation_config:
            rules = dataclasses.replace(rules, stop=[*rules.stop, *config["stop_strings"]])
        if prompt.chat and prompt.chat.keep_special_tokens:
            rules = dataclasses.replace(rules, skip_special=False)
        return rules

    def _guidance(self, given: Prompt, prompt: PreparedPrompt) -> Guidance | None:
        if not (isinstance(given, Conversation) and prompt.chat):
            return None
        return guidance_for(given, prompt.chat, self.vocabulary)

    def _call_rules(self, given: Prompt) -> dict[str, Constraint]:
        rules = call_rules(given) if isinstance(given, Conversation) else {}
        if rules:
            self._options.require("structured_outputs", "tools")
        return rules

    def _parser(self, given: Prompt, prompt: PreparedPrompt) -> Callable[[], ParserDriver] | None:
        if not (isinstance(given, Conversation) and prompt.chat and prompt.chat.new_parser):
            return None
        new_parser, chat = prompt.chat.new_parser, dataclasses.replace(given, messages=())
        return lambda: ParserDriver(chat, new_parser(), self.vocabulary.anchor)

    def close(self) -> None:
        self._prompts.close()

    def tokenize(self, job: TokenizeJob, adapter: Adapter | None) -> Output:
        ids = self._prompts.tokenize(job, job.prompts[0], adapter).token_ids
        return Output(0, PromptFacts(0, ids, len(ids)), self.vocabulary)

    def _check_counts(self, job: GenerateJob) -> None:
        prompts, each = len(job.prompts), job.sequences_per_prompt
        if prompts * _POSITIVE("sequences_per_prompt", each) > limits.SEQUENCES:
            raise RequestError(
                f"{prompts} prompts times sequences_per_prompt={each} is more than "
                f"the limit of {limits.SEQUENCES} sequences",
                param="sequences_per_prompt",
            )
        alternatives = integer(0, self._info.max_logprobs)
        for name, count in (("logprobs", job.logprobs), ("prompt_logprobs", job.prompt_logprobs)):
            if count is not None:
                alternatives(name, count)

    def _check_features(self, job: GenerateJob) -> None:
        embeds = any(isinstance(prompt, Embeds) for prompt in job.prompts)
        if embeds:
            self._options.require("prompt_embeds", "prompt")
        if job.constraint:
            self._options.require("structured_outputs", job.constraint.source)
        for key in _RESERVED_EXTRA_ARGS:
            if key in (job.extra_args or ()):
                raise RequestError(
                    f"extra_args.{key} is not the caller's to set", param="extra_args"
                )
        if job.prompt_logprobs is None:
            return
        self._options.require("prompt_logprobs")
        if embeds:
            message = f"prompt_logprobs cannot be used with {job.spelling('prompt')}"
            raise RequestError(message, param="prompt_logprobs")

    def _with_tool_constraint(
        self, job: GenerateJob, constraint: Constraint, sampling: Sampling
    ) -> Sampling:
        """Apply to a constraint that comes from the tools what applies to the caller's own."""
        self._options.require("structured_outputs", constraint.source)
        _check_repeated_work(dataclasses.replace(job, constraint=constraint), {})
        if constraint.kind == "structural_tag":
            return sampling
        return dataclasses.replace(sampling, ignore_eos=False)

    def _with_own_ends(
        self, sampling: Sampling, adapter: Adapter | None, prompt: PreparedPrompt
    ) -> Sampling:
        """An engine knows only the base model's end tokens, so any others are stop tokens."""
        ends = adapter.end_token_ids if adapter else frozenset()
        if prompt.chat:
            ends |= prompt.chat.stop_token_ids - self._info.eos_ids
        if not ends or sampling.ignore_eos:
            return sampling
        stops = sorted({*sampling.stop_token_ids, *ends})
        sampling = dataclasses.replace(sampling, stop_token_ids=stops)
        check_token_rules(sampling, self._info)
        return sampling

    def _sampling(self, options: Json) -> Sampling:
        names = ("temperature", "seed", *SHARED_OPTIONS)
        shared = {name: options.pop(name) for name in names if name in options}
        if words := shared.get("bad_words"):
            shared["bad_word_ids"] = spell_bad_words(words, self._engine, self.vocabulary)
        sampling = Sampling(**shared, engine_options=options)
        check_token_rules(sampling, self._info)
        return sampling

    def _max_tokens(self, job: GenerateJob, prompt_length: int, min_tokens: int) -> int:
        """Work out how many tokens may follow a prompt."""
        asked = job.max_tokens
        if job.max_total_tokens is not None:
            room = job.max_total_tokens - prompt_length
            if room < 1:
                expected = f"above the prompt's {prompt_length} tokens"
                raise wrong("max_total_tokens", expected, job.max_total_tokens)
            asked = min(asked or room, room)
        room = self._info.context_length - prompt_length
        most: int = min(_POSITIVE("max_tokens", asked or job.defaults.max_tokens or room), room)
        if min_tokens > most:
            raise wrong("min_tokens", f"at most {job.spelling('max_tokens')} ({most})", min_tokens)
        return most


def _with_own_seed(sampling: Sampling, choice: int) -> Sampling:
    if sampling.seed is None:
        return sampling
    return dataclasses.replace(sampling, seed=(sampling.seed + choice) % 2**63)


def _reply_tokens(job: GenerateJob) -> int:
    """It is checked as tokens come, since most replies are far shorter than max_tokens allows."""
    total = limits.OUTPUT_TOKENS
    if job.logprobs:
        total = limits.OUTPUT_LOGPROBS // (1 + job.logprobs)
    return total // job.sequences


def _check_prompt_logprobs(job: GenerateJob, admitted: list[Admitted]) -> None:
    if job.prompt_logprobs is not None:
        count = sum(each.sequence.prompt_length for each in admitted) * (1 + job.prompt_logprobs)
        if count > limits.PROMPT_LOGPROBS:
            raise RequestError(
                f"prompt_logprobs asks for {count} logprobs over all the sequences; "
                f"the limit is {limits.PROMPT_LOGPROBS}",
                param="prompt_logprobs",
            )


def _size(prompt: Prompt) -> int:
    if isinstance(prompt, Embeds):
        return prompt.tensor.array.nbytes
    return len(prompt.text) if isinstance(prompt, Text) else 0


def _check_repeated_work(job: GenerateJob, options: Json) -> None:
    """An engine repeats some work for each sequence, so a size times the sequences is bounded."""
    words = sum(map(len, options.get("bad_words", ())))
    loads = [
        ("bad_words", words * job.sequences, limits.BAD_WORD_CHARACTERS),
        ("prompt", sum(map(_size, job.prompts)) * job.sequences_per_prompt, limits.PROMPT_BYTES),
    ]
    if job.constraint:
        size = len(orjson.dumps(job.constraint.value))
        loads.append((job.constraint.source, size * job.sequences, limits.CONSTRAINT_BYTES))
    for name, load, most in loads:
        if load > most:
            raise RequestError(
                f"{name} is too large: its size times the sequences is {load}; the limit is {most}",
                param=name,
            )
