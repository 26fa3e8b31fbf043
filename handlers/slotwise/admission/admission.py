"""The only way to a Request: nothing reaches an engine that was not checked here."""

import itertools
import re
import uuid
from collections import abc
from dataclasses import dataclass
from typing import Any

import orjson

from slotwise.adapters.checkpoint import is_head
from slotwise.admission import payloads
from slotwise.admission.call import Call
from slotwise.admission.generation_config import SAMPLING_DEFAULTS
from slotwise.admission.options import SEED, OptionReader
from slotwise.admission.token_rules import check_token_rules, spell_bad_words
from slotwise.common import limits, logs
from slotwise.common.checks import boolean, integer, list_of, number, one_of, phrase, wrong
from slotwise.common.context import RequestContext
from slotwise.common.errors import RequestError, show
from slotwise.common.tensors import Tensor
from slotwise.common.types import Json
from slotwise.protocol.engine import Adapter, EngineInfo, LogitsHook, RenderedChat, Sequence
from slotwise.settings.model import Settings
from slotwise.text.generation import Generation, TextRules
from slotwise.text.templates import TemplateRenderer
from slotwise.text.vocabulary import Vocabulary

_TRACEPARENT = re.compile(r"[0-9a-f]{2}-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}")
_CHAT_OVERHEAD = 1 << 16  # room for the JSON around the text that a template prints
_POSITIVE = integer(1)
_TRUNCATION = integer(-1)
_SIDE = one_of("left", "right")
_STOPS = list_of(phrase, limits.STOP_STRINGS)
_TIMEOUT = number(0, 1e9, above=True)


@dataclass(slots=True)
class _Prompt:
    text: str | None
    token_ids: list[int]
    embeds: Tensor | None = None


def _trace_headers(headers: dict[str, str]) -> dict[str, str] | None:
    """Keep a W3C trace context. The standard says to ignore a malformed one."""
    parent = headers.get("traceparent", "").strip()
    if not _TRACEPARENT.fullmatch(parent):
        return None
    state = headers.get("tracestate")
    return {"traceparent": parent, **({"tracestate": state[:512]} if state else {})}


class Admission:
    def __init__(self, info: EngineInfo, settings: Settings) -> None:
        self._info = info
        self._warn_unknown = settings.unknown_parameters == "warn"
        self.vocabulary = Vocabulary(info.tokenizer)
        self._options = OptionReader(info)
        self._check_temperature = number(0, info.limits.temperature)
        self._render_chat = info.render_chat or TemplateRenderer(
            info.tokenizer,
            self.vocabulary,
            settings.read_chat_template(),
            as_parts=settings.chat_template_content_format == "openai",
        )
        self._key_prefix, self._keys = uuid.uuid4().hex[:6], itertools.count()

    def admit(
        self,
        call: Call,
        headers: dict[str, str],
        context: RequestContext,
        adapters: abc.Sequence[Adapter | None],
        logits_hook: LogitsHook | None,
    ) -> tuple[list[Generation], float | None]:
        """Return the request's sequences and its own timeout. The cheap checks come first."""
        fields = call.fields
        count = len(call.prompts) or 1
        self._check_counts(call, count, len(adapters))
        max_name, min_name = fields.spelling("max_tokens"), fields.spelling("min_tokens")
        max_tokens = fields.take("max_tokens", _POSITIVE)
        max_length = fields.take("max_length", _POSITIVE)
        temperature = self._temperature(call)
        rules = TextRules(
            fields.take("stop", _STOPS, ()),
            fields.take("include_stop_str_in_output", boolean, False),
            fields.take("skip_special_tokens", boolean, True),
        )
        add_special = fields.take("add_special_tokens", boolean, True)
        truncate = fields.take("truncate_prompt_tokens", _TRUNCATION)
        keep_start = fields.take("truncation_side", _SIDE) == "right"
        timeout = fields.take("timeout", _TIMEOUT)
        sent = None
        if information := fields.take("additional_information", payloads.read_information):
            sent, context.additional_information = information
        spelt = {name: fields.spelling(name) for name in fields.names()}
        options = self._read_options(call, temperature)
        seed, priority = options.pop("seed", -1), options.pop("priority", 0)
        cache_salt = options.pop("cache_salt", None) or None
        self._check_features(call, adapters)
        self._refuse_unknown(call)
        _check_repeated_work(call, options)
        bad_word_ids = []
        if words := options.get("bad_words"):
            bad_word_ids = spell_bad_words(words, self._info, self.vocabulary)
        check_token_rules(options, bad_word_ids, self._info, spelt)

        if call.chat:
            call.chat.template = adapters[0].chat_template if adapters[0] else None
            parts = [
                call.chat.messages,
                call.chat.tools,
                call.chat.documents,
                call.chat.template_kwargs,
            ]
            self._check_size("messages", len(orjson.dumps(parts)) - _CHAT_OVERHEAD)
            chat = self._render_chat(call.chat, call.constraint)
            prompts = [_Prompt(None, chat.token_ids)]
            rules.skip_special &= not chat.keep_special_tokens
        else:
            chat = RenderedChat([], call.constraint)
            prompts = [
                self._prompt(call, one, add_special, truncate, keep_start) for one in call.prompts
            ]

        generations: list[Generation] = []
        for number_, prompt in enumerate(prompts):
            if truncate is not None:
                self._truncate(prompt, truncate, keep_start, max_tokens or call.max_tokens)
            self._check_token_ids(call.prompt_field, prompt.token_ids)
            length = prompt.embeds.shape[0] if prompt.embeds else len(prompt.token_ids)
            budget = self._budget(call, length, max_tokens, max_length)
            if options.get("min_tokens", 0) > budget:
                raise wrong(min_name, f"at most {max_name} ({budget})", options["min_tokens"])
            adapter = adapters[number_ % len(adapters)]
            own = context
            if len(adapters) > 1:
                name = adapter.name if adapter else None
                own = RequestContext(context.id, name, context.additional_information)
            for choice in range(call.sequences):
                sequence = Sequence(
                    key=f"{logs.label(context.id)}-{self._key_prefix}{next(self._keys):x}",
                    context=own,
                    token_ids=prompt.token_ids,
                    embeds=prompt.embeds,
                    max_tokens=budget,
                    temperature=temperature,
                    seed=None if seed == -1 else (seed + choice) % 2**63,
                    logprobs=call.logprobs,
                    prompt_logprobs=call.prompt_logprobs,
                    options=options,
                    bad_word_ids=bad_word_ids,
                    constraint=chat.constraint,
                    adapter=adapter,
                    priority=priority,
                    cache_salt=cache_salt,
                    trace_headers=_trace_headers(headers),
                    extra_args=sent,
                    logits_hook=logits_hook,
                    hints=chat.hints,
                )
                parser = chat.new_parser() if chat.new_parser else None
                index = len(generations)
                generations.append(
                    Generation(
                        index, number_, prompt.text, sequence, rules, self.vocabulary, parser
                    )
                )
        return generations, timeout

    def _check_counts(self, call: Call, prompts: int, adapters: int) -> None:
        if prompts * call.sequences > limits.SEQUENCES:
            raise RequestError(
                f"{prompts} prompts times n={call.sequences} is more than "
                f"the limit of {limits.SEQUENCES} sequences",
                param="n",
            )
        if adapters not in (1, prompts):
            raise RequestError(
                f"adapters has {adapters} names for {prompts} prompts; send one, or one for each",
                param="adapters",
            )

    def _temperature(self, call: Call) -> float:
        given: float | None = call.fields.take("temperature", self._check_temperature)
        samples = call.fields.take("do_sample", boolean, call.samples)
        if samples is False or (samples is None and given is None):
            return 0.0
        if given is None:
            config = self._info.generation_config if call.use_generation_config else {}
            return float(config.get("temperature", 1.0))
        return given

    def _read_options(self, call: Call, temperature: float) -> Json:
        info = self._info
        if not temperature and "seed" not in info.options:
            call.fields.take("seed", SEED)  # greedy decoding is repeatable on any engine
        options = self._options.read(call.fields)
        if call.use_generation_config:
            for name in SAMPLING_DEFAULTS:
                if name in info.generation_config and name in info.options:
                    options.setdefault(name, info.generation_config[name])
        return options

    def _check_features(self, call: Call, adapters: abc.Sequence[Adapter | None]) -> None:
        embeds = call.prompt_field == "prompt_embeds"
        if embeds:
            self._options.require("prompt_embeds")
        if call.constraint:
            self._options.require("structured_outputs", call.constraint.source)
        if call.prompt_logprobs is not None:
            name = "prompt_logprobs (or decoder_input_details)"
            self._options.require("prompt_logprobs", name)
            if embeds:
                raise RequestError(f"{name} cannot be used with prompt_embeds")
            if reason := self._info.limits.head_adapter_prompt_logprobs:
                for adapter in filter(None, adapters):
                    if any(map(is_head, adapter.layers)):
                        raise RequestError(
                            f"{name} is refused for the adapter {show(adapter.name)}: {reason}",
                            param="prompt_logprobs",
                        )

    def _check_token_ids(self, name: str, token_ids: list[int]) -> None:
        """A tokenizer may have more tokens than its model, and those crash a GPU."""
        highest = max(token_ids, default=0)
        if highest >= self._info.vocab_size:
            piece = show(self.vocabulary.piece(highest))
            raise RequestError(f"{name} has the token {piece}, which the model lacks", param=name)

    def _refuse_unknown(self, call: Call) -> None:
        if names := call.fields.names():
            error = call.fields.unknown(names[0], self._options.honoured)
            if not (self._warn_unknown or call.lenient):
                raise error
            others = f" (and {', '.join(names[1:6])[:200]})" if names[1:] else ""
            logs.about_request(f"ignored: {error.message}{others}")

    def _check_size(self, name: str, characters: int) -> None:
        """Refuse text that cannot fit, without the seconds that tokenising it would take."""
        context = self._info.context_length
        if characters > context * self.vocabulary.longest_token:
            raise RequestError(
                f"{name} is {characters} characters long, far past the limit of {context} tokens",
                param=name,
            )

    def _prompt(
        self, call: Call, value: Any, add_special: bool, truncate: int | None, keep_start: bool
    ) -> _Prompt:
        name = call.prompt_field
        if name == "prompt_embeds":
            if truncate is not None:
                raise RequestError("truncate cannot be used with prompt_embeds", param="truncate")
            return _Prompt("", [], payloads.read_embeds(value, self._info))
        if isinstance(value, str):
            text = value
            if truncate is not None:  # tokenise only as much as could be kept
                context = self._info.context_length
                tokens = min(truncate + 8, context) if truncate > 0 else context
                most = tokens * self.vocabulary.longest_token
                text = value[:most] if keep_start else value[-most:]
            self._check_size(name, len(text))
            return _Prompt(value, self.vocabulary.encode(text, special=add_special))
        size = self._info.vocab_size
        for token in value:
            if type(token) is not int or not 0 <= token < size:
                raise wrong(f"each token id in {name}", f"an integer in [0, {size - 1}]", token)
        return _Prompt(None, value)

    def _truncate(self, prompt: _Prompt, keep: int, keep_start: bool, reserve: int | None) -> None:
        if keep == 0:
            raise wrong("truncate_prompt_tokens", "at least 1, or -1 for what fits", keep)
        if keep == -1:
            keep = max(self._info.context_length - (reserve or 1), 1)
        prompt.token_ids = prompt.token_ids[:keep] if keep_start else prompt.token_ids[-keep:]

    def _budget(self, call: Call, length: int, asked: int | None, max_length: int | None) -> int:
        """Work out how many tokens may follow a prompt of `length`."""
        name, context = call.prompt_field, self._info.context_length
        if not length:
            raise RequestError(f"{name} has no tokens", param=name)
        if length >= context:
            raise RequestError(
                f"{name} is {length} tokens long; the limit is {context}, output included",
                param=name,
            )
        if max_length is not None:
            if max_length <= length:
                raise wrong("max_length", f"above the prompt's {length} tokens", max_length)
            asked = min(asked or max_length, max_length - length)
        return min(asked or call.max_tokens or context, context - length)


def _check_repeated_work(call: Call, options: Json) -> None:
    def size(prompt: Any) -> int:
        data = prompt.get("data") if isinstance(prompt, dict) else prompt
        return len(data) if isinstance(data, str) else 0

    sequences = call.sequences * (len(call.prompts) or 1)
    words = sum(map(len, options.get("bad_words", ())))
    loads = [
        ("bad_words", words * sequences, limits.BAD_WORD_CHARACTERS),
        (call.prompt_field, sum(map(size, call.prompts)) * call.sequences, limits.PROMPT_BYTES),
    ]
    if call.constraint:
        constraint_bytes = len(orjson.dumps(call.constraint.value))
        loads.append(
            (call.constraint.source, constraint_bytes * sequences, limits.CONSTRAINT_BYTES)
        )
    for name, load, most in loads:
        if load > most:
            raise RequestError(
                f"{name} is too large: its size times the sequences is {load}; the limit is {most}",
                param=name,
            )
