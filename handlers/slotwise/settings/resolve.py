"""Turns entries into Settings, by the same rules for `slotwise check` and at load."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from slotwise.common.errors import LoadError, nearest
from slotwise.settings import keys, parallel, peft, refusals
from slotwise.settings.engine_keys import PACKAGES, engine_keys, package_folder, type_problem
from slotwise.settings.findings import Entry, Findings
from slotwise.settings.mode import Decision
from slotwise.settings.model import (
    OUTPUT_FORMATS,
    POOLING_TASKS,
    EngineName,
    Options,
    Settings,
    TorchOptions,
    find_adapters,
)
from slotwise.settings.sources import is_quoted

Model = TypeVar("Model", bound=BaseModel)

_OLD_BATCH_NAMES = ("lmi-dist", "scheduler", "deepspeed")
_BITSANDBYTES = {"load_in_8bit": "bitsandbytes8", "load_in_4bit": "bitsandbytes4"}
_QUANTIZATION_KEYS = ("quantize", "quantization")
_FREE_TEXT = ("chat_template", "api_key", "hf_token", "env")
_LMCACHE_KEYS = ("lmcache_config_file", "lmcache_auto_config")
_NEEDS_TORCH = "works only on the torch engine; remove it, or set option.llm_engine=torch"
_MISSPELT = 0.85  # difflib's similarity for about one wrong letter in seven
_POOLED_BATCH = 256  # a pooled sequence runs for one step and keeps no cache
_FRACTIONS = ("gpu_memory_utilization", "free_gpu_memory_fraction")


@dataclass
class Resolution:
    settings: Settings
    decision: Decision
    findings: Findings
    entries: Mapping[str, Entry]  # all of them, by the key as it was written
    given: dict[str, Entry]  # those that are read, by the name that is in effect


def first_installed() -> EngineName:
    return next((engine for engine in PACKAGES if package_folder(engine)), "torch")


def _value(entries: Mapping[str, Entry], name: str) -> str:
    entry = entries.get(f"option.{name}") or entries.get(name)
    return entry.value.lower() if entry else ""


def _shown(entry: Entry) -> str:
    """Return the key alone, since a misspelt key may hold a secret."""
    return entry.key[:60].encode("ascii", "backslashreplace").decode()


def _is_bitsandbytes(method: str) -> bool:
    return method.lower() in _BITSANDBYTES.values()


def choose_engine(entries: Mapping[str, Entry], fallback: EngineName) -> EngineName:
    batch = _value(entries, "rolling_batch").partition(" ")[0]
    for wanted in (_value(entries, "llm_engine"), "vllm" if batch in _OLD_BATCH_NAMES else batch):
        for engine in PACKAGES:
            if wanted == engine:
                return engine
    # Only transformers quantises like this while loading.
    if any(_is_bitsandbytes(_value(entries, key)) for key in _QUANTIZATION_KEYS) or any(
        _value(entries, key) == "true" for key in _BITSANDBYTES
    ):
        return "torch"
    return fallback


class _Resolver:
    def __init__(
        self, engine: EngineName, findings: Findings, from_djl: bool, has_model_py: bool
    ) -> None:
        self.engine, self.findings, self.from_djl = engine, findings, from_djl
        self.has_model_py = has_model_py
        self.engine_keys = engine_keys(engine)
        self.aliases = {**keys.ALIASES, **(keys.TRTLLM_ALIASES if engine == "trtllm" else {})}
        self.known = {*Options.model_fields, *self.engine_keys, *self.aliases, *keys.JAVA}
        self.given: dict[str, Entry] = {}

    def sort(self, entry: Entry) -> None:
        """Keep an entry that a setting or the engine reads; say why any other has no effect."""
        name = self.aliases.get(entry.name, entry.name)
        if name in _BITSANDBYTES:
            self.read_old_quantization(entry, _BITSANDBYTES[name])
        elif name == "quantization" and self.engine != "torch" and _is_bitsandbytes(entry.value):
            self.findings.error(entry, f"{entry} {_NEEDS_TORCH}")
        elif name in Options.model_fields or name in self.engine_keys:
            if entry.key == entry.name and not self.from_djl:
                effect = "DJL does not see it" if name in keys.JAVA_READS else "it works"
                self.findings.warn(entry, f"{entry.key} lacks option. in front ({effect}); add it")
            if self.is_clean(entry):
                self.keep(name, entry)
        elif name in keys.JAVA:
            self.is_clean(entry)
        elif entry.value and (reason := self.why_refused(name)):
            self.findings.error(entry, f"{_shown(entry)} is refused: {reason}")
        else:
            self.findings.warn(entry, self.why_unused(entry, name))

    def read_old_quantization(self, entry: Entry, method: str) -> None:
        if entry.value.lower() not in ("true", "false", ""):
            self.findings.error(entry, f"{entry}: it must be true or false")
        elif entry.value.lower() == "true" and self.engine != "torch":
            self.findings.error(entry, f"{entry} {_NEEDS_TORCH}")
        elif entry.value.lower() == "true":
            self.findings.warn(entry, f"{entry.key} is old; it is read as option.quantize={method}")
            self.keep("quantization", Entry(entry.key, method, entry.source))

    def why_refused(self, name: str) -> str | None:
        """Judge a key that this engine does not read. Serving without it may change the answers."""
        if (name, self.engine) == ("quantization", "trtllm"):
            return keys.BUILD_TIME
        owner = next((engine for engine in PACKAGES if name in engine_keys(engine)), None)
        if owner and name not in keys.TUNING:
            return f"it is for {owner}, and the engine is {self.engine}; remove it"
        if owner or name in keys.DEAD or name in keys.REFUSED:
            return keys.REFUSED.get(name)
        # Any other key may be one that a newer DJL adds or that a model.py reads.
        meant = nearest(name.rpartition(".")[2], self.known, cutoff=_MISSPELT)
        if meant and not (self.has_model_py or meant in keys.TUNING or meant in keys.JAVA):
            return f"it is unknown; did you mean option.{meant}?"
        return None

    def is_clean(self, entry: Entry) -> bool:
        value = entry.value
        if not value and entry.name in ("api_key", "admin_key"):
            self.findings.warn(entry, f"{entry.key} is empty, which means no key")
        if (entry.name in _FREE_TEXT and not is_quoted(value)) or value[:1] in ("{", "["):
            return True
        if re.search(r"\s(#|//|;)", value):
            self.findings.error(
                entry, f"{entry}: the comment is part of the value; move it to a line of its own"
            )
        elif is_quoted(value):
            self.findings.error(entry, f"{entry}: the quotes are part of the value; remove them")
        else:
            return bool(value)
        return False

    def keep(self, name: str, entry: Entry) -> None:
        other = self.given.setdefault(name, entry)
        if other.value.lower() == entry.value.lower():
            return
        if name.endswith("_parallel_degree") and self.from_djl:
            # DJL fills in the degree even when it is unset, so the other spelling is the user's.
            self.given[name] = entry if entry.name != name else other
        else:
            self.findings.error(entry, f"{entry} contradicts {other} ({other.source}); keep one")

    def why_unused(self, entry: Entry, name: str) -> str:
        key = _shown(entry)
        if "\xef\xbb\xbf" in entry.key:
            return f"{key} has no effect: serving.properties starts with a byte-order mark"
        if re.fullmatch(r"[A-Z]+(_[A-Z\d]+)+", entry.key):
            return (
                f"{key} has no effect in this file: it is an environment variable; "
                f"set it on the container, such as with slotwise deploy --env {key}=VALUE"
            )
        if name in keys.DEAD:
            return f"{key} has no effect: {keys.DEAD[name]}"
        for engine in PACKAGES:
            if name in engine_keys(engine):
                return f"{key} has no effect on the {self.engine} engine; it is for {engine}"
        match = nearest(name.rpartition(".")[2], self.known, cutoff=0.75)
        if match is None:
            return f"{key} is unknown and has no effect"
        prefix = "" if match in keys.JAVA_BARE else "option."
        return f"{key} is unknown and has no effect; did you mean {prefix}{match}?"

    def validate(self, model: type[Model]) -> Model:
        """Build the model, leaving out and reporting each value that it refuses."""
        values = {n: entry.value for n, entry in self.given.items() if n in model.model_fields}
        try:
            return model.model_validate(values)
        except ValidationError as error:
            for name, problem in {str(e["loc"][0]): e["msg"] for e in error.errors()}.items():
                entry = self.given.pop(name)
                del values[name]
                self.findings.error(entry, f"{entry}: {problem.replace('Input should', 'it must')}")
        return model.model_validate(values)

    def engine_arguments(self) -> dict[str, str]:
        if self.engine == "torch":
            self.validate(TorchOptions)
        arguments = {}
        for name, entry in self.given.items():
            if name in Options.model_fields:
                continue
            value = entry.value
            if name == "limit_mm_per_prompt" and re.fullmatch(r"\w+=\d+(,\w+=\d+)*", value):
                value = json.dumps({k: int(n) for k, n in re.findall(r"(\w+)=(\d+)", value)})
            if expected := type_problem(self.engine, self.engine_keys[name], value):
                self.findings.error(entry, f"{entry}: it must be {expected}")
            elif name in _FRACTIONS and value != "None" and not 0 < float(value) <= 1:
                self.findings.error(entry, f"{entry}: it must be above 0 and at most 1")
            arguments[name] = value
        return arguments


def _check_together(resolution: Resolution) -> None:
    settings, decision, given = resolution.settings, resolution.decision, resolution.given
    findings = resolution.findings
    if decision.rolling and decision.asynchronous:
        findings.error(
            resolution.entries.get("option.async_mode"),
            f"option.rolling_batch={decision.batch_name} and option.async_mode=true cannot work "
            "together; remove option.async_mode, or set option.rolling_batch=disable",
        )
    if settings.max_cpu_loras and settings.max_cpu_loras < settings.max_loras:
        findings.error(
            given["max_cpu_loras"],
            f"{given['max_cpu_loras']} is below option.max_loras={settings.max_loras}",
        )
    if settings.output_formatter in ("3p", "3p_stream", "none"):
        entry = given["output_formatter"]
        advice = "" if entry.value == "none" else "; set option.bedrock_compat=true in its place"
        findings.error(entry, f"{entry} is not supported{advice}")
    if settings.mode != "rolling":
        built_in = settings.output_formatter in OUTPUT_FORMATS
        for name, is_set in (("tgi_compat", settings.tgi_compat), ("output_formatter", built_in)):
            if is_set:
                findings.warn(
                    given[name],
                    f"{given[name]} has no effect in {settings.mode} mode, as in LMI; "
                    f"set option.rolling_batch={settings.engine}, or see option.stream_format",
                )
    if settings.engine != "vllm":
        for name in _LMCACHE_KEYS:
            if name in given:
                findings.warn(given[name], f"{given[name].key} has no effect without vLLM")
    if settings.lmcache_auto_config and (
        settings.lmcache_config_file or settings.engine_flag("enable_expert_parallel")
    ):
        findings.error(
            given["lmcache_auto_config"],
            f"{given['lmcache_auto_config']} cannot be used with option.lmcache_config_file or "
            "option.enable_expert_parallel",
        )
    if settings.engine == "torch" and settings.pipeline_parallel_degree > 1:
        entry = given["pipeline_parallel_degree"]
        findings.error(entry, f"{entry} is refused: the torch engine has no pipeline stages")


def _check_task(resolution: Resolution) -> None:
    settings, given, findings = resolution.settings, resolution.given, resolution.findings
    if not settings.pools:
        for name, values in (("runner", ["pooling"]), ("convert", ["embed", "classify"])):
            if name in given and given[name].value in values:
                findings.error(given[name], f"{given[name]} needs {POOLING_TASKS}")
        return
    if settings.engine == "trtllm":
        findings.error(given["task"], f"{given['task']} needs the vllm or the torch engine")
    if "max_rolling_batch_size" not in given and not settings.max_num_seqs:
        resolution.settings = settings.changed(max_num_seqs=_POOLED_BATCH)


def _check_hosts(resolution: Resolution) -> None:
    """Find at once what vLLM reports late, or waits on until its rendezvous times out."""
    settings, given, findings = resolution.settings, resolution.given, resolution.findings
    layout = parallel.layout_of(settings)
    rank = given.get("node_rank")
    if rank and rank.value.isdecimal() and int(rank.value) >= layout.hosts:
        findings.error(rank, f"{rank} must be below option.nnodes, which is {layout.hosts}")
    if layout.hosts == 1:
        return
    nodes = given["nnodes"]
    if "master_addr" not in given:
        findings.warn(nodes, f"{nodes} needs option.master_addr, the address of node 0")
    if settings.enable_lora:
        findings.warn(
            nodes,
            "every node reads adapters from node 0's TMPDIR; "
            "make that a folder which all of them mount at the same path",
        )


def resolve(
    entries: Mapping[str, Entry],
    decision: Decision,
    model_dir: Path,
    findings: Findings,
    *,
    fallback: EngineName,
    from_djl: bool = False,
) -> Resolution:
    """`fallback` is the engine to use if none is named. DJL strips `option.` from what it sends."""
    has_model_py = (model_dir / "model.py").is_file()
    resolver = _Resolver(choose_engine(entries, fallback), findings, from_djl, has_model_py)
    for entry in entries.values():
        resolver.sort(entry)
    options = resolver.validate(Options)
    settings = Settings(
        **dict(options),
        mode=decision.mode,
        engine=resolver.engine,
        model_dir=model_dir,
        engine_args=resolver.engine_arguments(),
        properties={entry.name: entry.value for entry in entries.values()},
    )
    given = resolver.given
    if "max_rolling_batch_size" not in given and decision.batch_name in ("vllm", "trtllm"):
        settings = settings.changed(max_rolling_batch_size=256)
    if "enable_lora" not in given and (settings.adapter_store or find_adapters(model_dir)):
        settings = settings.changed(enable_lora=True)
    try:
        settings = peft.serve_on_its_base(settings, Path(settings.model))
    except LoadError as error:
        findings.error(given.get("model_id"), str(error))
    resolution = Resolution(settings, decision, findings, entries, given)
    _check_together(resolution)
    _check_task(resolution)
    _check_hosts(resolution)
    refusals.check_engine_keys(resolution.settings, given, findings)
    return resolution
