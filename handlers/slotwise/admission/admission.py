"""Checks a job against the limits and the engine, and builds its sequences.

Errors here name a field as `GenerateJob` does. The service changes that to the caller's spelling.
"""

import dataclasses
import itertools
import uuid
from dataclasses import dataclass

import orjson

from slotwise.adapters.checkpoint import is_head
from slotwise.admission.options import OptionChecker
from slotwise.admission.pooling import PoolAdmission
from slotwise.admission.prompts import PreparedPrompt, PromptPreparer
from slotwise.admission.token_rules import check_token_rules, spell_bad_words
from slotwise.chat.parsing import ParserDriver
from slotwise.common import limits, logs
from slotwise.common.checks import integer, wrong
from slotwise.common.context import RequestContext
from slotwise.common.errors import RequestError, show
from slotwise.common.types import Json
from slotwise.protocol.chat import Conversation
from slotwise.protocol.engine import (
    SHARED_OPTIONS,
    Adapter,
    EngineInfo,
    LogitsHook,
    Sampling,
    Sequence,
)
from slotwise.protocol.events import Output, PromptFacts
from slotwise.protocol.jobs import (
    Constraint,
    Embeds,
    Envelope,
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


@dataclass(slots=True)
class Admitted:
    """A sequence for the engine, and what turns its tokens into events."""

    sequence: Sequence
    prompt_index: int
    prompt_text: str | None
    rules: TextRules
    parser: ParserDriver | None
    most_tokens: int  # its share of what one reply may hold


class Admission:
    """`admit` may run on several threads at once."""

    def __init__(self, info: EngineInfo, settings: Settings) -> None:
        self._info = info
        self.vocabulary = Vocabulary(info.tokenizer)
        self._options = OptionChecker(info)
        self._prompts = PromptPreparer(info, settings, self.vocabulary)
        self._key_prefix, self._keys = uuid.uuid4().hex[:6], itertools.count()
        self.pooling = PoolAdmission(info, self._new_key)

    def _new_key(self, context: RequestContext) -> str:
        return f"{logs.label(context.id)}-{self._key_prefix}{next(self._keys):x}"

    def admit(
        self,
        job: GenerateJob,
        envelope: Envelope,
        context: RequestContext,
        adapters: list[Adapter | None],
        logits_hook: LogitsHook | None,
    ) -> list[Admitted]:
        """`adapters` has one entry, or one for each prompt. The cheap checks come first."""
        self._check_counts(job)
        options = self._options.check_job(job)
        self._check_features(job, adapters)
        self._check_penalty_on_embeds(job, options)
        _check_repeated_work(job, options)
        priority, cache_salt = options.pop("priority", 0), options.pop("cache_salt", None)
        if job.constraint and job.constraint.kind != "structural_tag":
            # The end token then means that the constraint is complete, and vLLM would go past it.
            options.pop("ignore_eos", None)
        sampling = self._sampling(options)
        most_tokens = _most_tokens(job)
        admitted = []
        for index, given in enumerate(job.prompts):
            adapter = adapters[index % len(adapters)]
            prompt = self._prompts.prepare(job, given, adapter)
            constraint = prompt.chat.constraint if prompt.chat else job.constraint
            if constraint and constraint is not job.constraint:
                sampling = self._with_tool_constraint(job, constraint, sampling)
            if prompt.length == 1 and (reason := self._info.limits.one_token_prompts):
                raise RequestError(f"prompt has only one token: {reason}", param="prompt")
            max_tokens = self._max_tokens(job, prompt.length, sampling.min_tokens)
            with_ends = self._with_adapters_ends(sampling, adapter)
            if len(adapters) > 1:
                context = dataclasses.replace(context, adapter=adapter.name if adapter else None)
            for choice in range(job.sequences_per_prompt):
                sequence = Sequence(
                    key=self._new_key(context),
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
                    cache_salt=cache_salt or None,
                    trace_headers=envelope.trace_context,
                    extra_args=job.extra_args,
                    logits_hook=logits_hook,
                    hints=prompt.chat.hints if prompt.chat else {},
                    media=prompt.chat.media if prompt.chat else None,
                )
                rules, parser = self._text_rules(job, prompt), self._parser(given, prompt)
                admitted.append(Admitted(sequence, index, prompt.text, rules, parser, most_tokens))
        _check_prompt_logprobs(job, admitted)
        return admitted

    def _text_rules(self, job: GenerateJob, prompt: PreparedPrompt) -> TextRules:
        rules, config = job.rules, self._info.generation_config
        if "stop_strings" in config and job.defaults.use_generation_config:
            rules = dataclasses.replace(rules, stop=[*rules.stop, *config["stop_strings"]])
        if prompt.chat and prompt.chat.keep_special_tokens:
            rules = dataclasses.replace(rules, skip_special=False)
        return rules

    def _parser(self, given: Prompt, prompt: PreparedPrompt) -> ParserDriver | None:
        if not (isinstance(given, Conversation) and prompt.chat and prompt.chat.new_parser):
            return None
        return ParserDriver(given, prompt.chat.new_parser(), self.vocabulary.anchor)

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

    def _check_features(self, job: GenerateJob, adapters: list[Adapter | None]) -> None:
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
        reason = self._info.limits.head_adapter_prompt_logprobs
        for adapter in adapters:
            if reason and adapter and any(map(is_head, adapter.layers)):
                raise RequestError(
                    f"prompt_logprobs is refused for the adapter {show(adapter.name)}: {reason}",
                    param="prompt_logprobs",
                )

    def _check_penalty_on_embeds(self, job: GenerateJob, options: Json) -> None:
        """A penalty that only the model's generation config asks for is left out."""
        reason, name = self._info.limits.embeds_repetition_penalty, "repetition_penalty"
        if not reason or not any(isinstance(prompt, Embeds) for prompt in job.prompts):
            return
        if options.pop(name, 1) != 1 and name in job.options:
            message = f"{name} is refused with {job.spelling('prompt')}: {reason}"
            raise RequestError(message, param=name)

    def _with_tool_constraint(
        self, job: GenerateJob, constraint: Constraint, sampling: Sampling
    ) -> Sampling:
        """Apply to a constraint that comes from the tools what applies to the caller's own."""
        self._options.require("structured_outputs", constraint.source)
        _check_repeated_work(dataclasses.replace(job, constraint=constraint), {})
        if constraint.kind == "structural_tag":
            return sampling
        return dataclasses.replace(sampling, ignore_eos=False)

    def _with_adapters_ends(self, sampling: Sampling, adapter: Adapter | None) -> Sampling:
        """An engine knows only the base model's end tokens, so an adapter's are stop tokens."""
        if adapter is None or not adapter.end_token_ids or sampling.ignore_eos:
            return sampling
        stops = sorted({*sampling.stop_token_ids, *adapter.end_token_ids})
        sampling = dataclasses.replace(sampling, stop_token_ids=stops)
        check_token_rules(sampling, self._info)
        return sampling

    def _sampling(self, options: Json) -> Sampling:
        names = ("temperature", "seed", *SHARED_OPTIONS)
        shared = {name: options.pop(name) for name in names if name in options}
        if words := shared.get("bad_words"):
            shared["bad_word_ids"] = spell_bad_words(words, self._info, self.vocabulary)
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


def _most_tokens(job: GenerateJob) -> int:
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
