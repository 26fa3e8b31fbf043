"""Chooses how a model's tool calls and reasoning are read, by trying candidates on samples."""

import contextlib
import functools
import logging
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from slotwise.chat.derived_templates import call_fields, derived_template
from slotwise.chat.printer import TemplatePrinter
from slotwise.chat.response_templates import ResponseTemplate
from slotwise.chat.round_trip import AddParser, reads_back
from slotwise.chat.samples import Sample, Samples, may_show_a_format
from slotwise.common.errors import LoadError
from slotwise.common.logs import log
from slotwise.common.types import Json
from slotwise.protocol.chat import Conversation, Tool
from slotwise.protocol.engine import Engine
from slotwise.settings.engine_keys import package_folder
from slotwise.settings.model import Settings
from slotwise.text.vocabulary import Vocabulary

# vLLM's parsers, by a text that their format has. Importing all of them would take seconds.
_TOOL_PARSERS = {
    "<function=": ("qwen3_coder", "qwen3_xml", "seed_oss"),
    "<arg_key>": ("glm47", "glm45", "poolside_v1"),
    "<tool_call>": ("hermes",),
    "<|tool_call>": ("gemma4",),
    "<|tool_call|>": ("granite",),
    "<|tool_call_start|>": ("lfm2",),
    "<|tool_call_begin|>": ("kimi_k2",),
    "<minimax:tool_call>": ("minimax_m2",),
    "<function_calls>": ("olmo3",),
    "<tool_calls>": ("jamba", "hunyuan_a13b"),
    "[TOOL_CALLS]": ("mistral",),
    "DSML": ("deepseek_v41", "deepseek_v4", "deepseek_v32"),
    "tool▁call▁begin": ("deepseek_v31", "deepseek_v3"),
    '"parameters"': ("llama3_json",),
    "(city=": ("pythonic", "llama4_pythonic"),
}
_REASONING_PARSERS = {
    "</think>": ("qwen3", "deepseek_r1", "deepseek_v3", "glm45", "olmo3"),
    "<channel|>": ("gemma4",),
    "[/THINK]": ("mistral",),
    "</seed:think>": ("seed_oss",),
}
_DERIVED = "a response template derived from the chat template"


@dataclass(frozen=True, slots=True)
class Formats:
    """What was found, beyond what the settings name."""

    tool_call_parser: str | None = None
    reasoning_parser: str | None = None
    template: Json = field(default_factory=dict)
    lines: tuple[str, ...] = ()  # for the operator
    warnings: tuple[str, ...] = ()

    @property
    def reads_calls(self) -> bool:
        return bool(self.tool_call_parser or "tool_calls" in self.template.get("fields", ()))

    @property
    def reads_reasoning(self) -> bool:
        return bool(self.reasoning_parser or "thinking" in self.template.get("fields", ()))


@contextlib.contextmanager
def _quiet_vllm() -> Iterator[None]:
    """A parser logs errors when it is given another's format."""
    logger = logging.getLogger("vllm")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        logger.setLevel(level)


def _candidates(table: dict[str, tuple[str, ...]], text: str) -> list[str]:
    return [name for marker, names in table.items() if marker in text for name in names]


class _Search:
    def __init__(self, settings: Settings, tokenizer: Any, samples: Samples) -> None:
        self._settings, self._tokenizer, self._samples = settings, tokenizer, samples
        self._calls = samples.calls
        self._thoughts = samples.thoughts if settings.enable_reasoning else []
        self._named_reasoning = settings.reasoning_parser if settings.enable_reasoning else None

    @functools.cached_property
    def _vocabulary(self) -> Vocabulary:
        return Vocabulary(self._tokenizer)

    def _fits(self, add_parser: AddParser, samples: list[Sample]) -> bool:
        return reads_back(add_parser, samples, self._vocabulary)

    def _template_fits(self, template: Json, samples: list[Sample]) -> bool:
        reader = ResponseTemplate(self._settings, self._tokenizer, self._vocabulary, template)
        return self._fits(reader.add_parser, samples)

    def _parsers_fit(self, tool: str | None, reasoning: str | None, samples: list[Sample]) -> bool:
        names = {"tool_call_parser": tool, "reasoning_parser": reasoning}
        try:
            from slotwise.engines.vllm.parsers import Parsers

            with _quiet_vllm():
                parsers = Parsers(self._settings.changed(**names), self._tokenizer)
                return self._fits(parsers.add, [one for one in samples if tool or not one.calls])
        except (LoadError, ImportError):
            return False

    def _derive(self) -> Formats:
        guesses = call_fields(self._calls[0].reply) if self._calls else []
        fitting = (g for g in guesses if self._template_fits(derived_template(g), self._calls))
        calls = next(fitting, None)
        whole = derived_template(calls, self._samples.opening, self._samples.closing)
        thoughts = [one for one in self._thoughts if calls or not one.calls]
        if thoughts and self._template_fits(whole, thoughts):
            return Formats(template=whole)
        return Formats(template=derived_template(calls) if calls else {})

    def _among_parsers(self) -> Formats:
        if not package_folder("vllm"):
            return Formats()
        tool = reasoning = None
        if self._calls:
            names = _candidates(_TOOL_PARSERS, self._calls[0].reply)
            tool = next((n for n in names if self._parsers_fit(n, None, self._calls)), None)
        if self._thoughts and not self._named_reasoning:
            names = _candidates(_REASONING_PARSERS, self._samples.closing)
            reasoning = next((n for n in names if self._parsers_fit(tool, n, self._thoughts)), None)
        return Formats(tool, reasoning)

    def _read_by(self, found: Formats) -> tuple[bool, bool]:
        return found.reads_calls, found.reads_reasoning

    def _best(self) -> Formats:
        """One reader takes the whole reply. Off vLLM, its parsers come last: it is slow to load."""
        ways = [self._among_parsers, self._derive]
        if self._settings.engine != "vllm":
            ways.reverse()
        first = ways[0]()
        if self._read_by(first) == (bool(self._calls), bool(self._thoughts)):
            return first
        return max(first, ways[1](), key=self._read_by)

    def _failing_parsers(self) -> Iterator[str]:
        tool, reasoning = self._settings.tool_call_parser, self._named_reasoning
        if tool and self._calls and not self._parsers_fit(tool, None, self._calls):
            yield f"option.tool_call_parser={tool} does not read back a call"
        thoughts = [one for one in self._thoughts if one.reasoning]
        # A named parser may rightly expect the model to reason always, or only when it is told to.
        fits = (self._parsers_fit(None, reasoning, [one]) for one in thoughts if not one.calls)
        if reasoning and thoughts and not any(fits):
            yield f"option.reasoning_parser={reasoning} does not read back a thought"

    def _failing_template(self) -> Iterator[str]:
        if self._calls and not self._template_fits({}, self._calls):
            yield "the response template does not read back a call"
        thoughts = [one for one in self._thoughts if one.reasoning and not one.calls]
        if self._settings.response_template and not self._template_fits({}, thoughts):
            yield "the response template does not read back a thought"

    def _lines(self, found: Formats) -> Iterator[str]:
        for what, samples, option, is_read in (
            ("tool calls", self._calls, "tool_call_parser", found.reads_calls),
            ("reasoning", self._thoughts, "reasoning_parser", found.reads_reasoning),
        ):
            if name := getattr(found, option):
                yield f"{what}: read by vLLM's parser {name}"
            elif is_read:
                yield f"{what}: read by {_DERIVED}"
            elif samples and not getattr(self._settings, option):
                yield f"{what}: no format fits; set option.{option} or option.response_template"

    def run(self) -> Formats:
        settings, found = self._settings, Formats()
        failures = list(self._failing_parsers())
        own_template = getattr(self._tokenizer, "response_template", None)
        # Nothing is added to a named tool parser, so that replies equal those of `vllm serve`.
        if not settings.tool_call_parser and (settings.response_template or own_template):
            failures += self._failing_template()
        elif not settings.tool_call_parser:
            found = self._among_parsers() if self._named_reasoning else self._best()
            found = replace(found, lines=tuple(self._lines(found)))
        warnings = (f"{failure} as the chat template writes it" for failure in failures)
        return replace(found, warnings=tuple(warnings))


def find(settings: Settings, tokenizer: Any, engines_template: str | None = None) -> Formats:
    printer = TemplatePrinter(
        tokenizer,
        settings.read_chat_template(),
        engines_template,
        settings.chat_template_content_format,
    )
    with contextlib.closing(printer):
        if not may_show_a_format(printer.source(Conversation([], tools=[Tool("any")]))):
            return Formats()
        samples = Samples(printer, settings.default_chat_template_kwargs)
    return _Search(settings, tokenizer, samples).run()


def equip(settings: Settings, engine: Engine, model_config: Any = None) -> None:
    """Give the engine what was found. `model_config` is vLLM's, if that is the engine."""
    info = engine.info
    if settings.pools or info.renders_every_chat:
        return
    found = find(settings, info.tokenizer, info.chat_template)
    for line in found.lines:
        log.info("%s", line)
    for warning in found.warnings:
        log.warning("%s", warning)
    engine.info = replace(info, response_template=found.template)
    if found.tool_call_parser or found.reasoning_parser:
        from slotwise.engines.vllm.parsers import FoundParsers

        names = found.tool_call_parser, found.reasoning_parser
        with _quiet_vllm():
            engine.add_parser = FoundParsers(settings, info.tokenizer, model_config, *names).add
