"""Reads the flags of vLLM's own server as settings. One that Slotwise cannot honour is an error."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import SecretStr

from slotwise.settings import keys, sources
from slotwise.settings.findings import Entry, Findings
from slotwise.settings.images import MOUNT
from slotwise.settings.mode import Decision
from slotwise.settings.model import Options, Settings
from slotwise.settings.resolve import Resolution, resolve

# vLLM's server applies these itself, in front of Slotwise or on the routes that stay its own.
_LEFT_TO_VLLM = frozenset(
    """host port uds config model_tag headless root_path middleware uvicorn_log_level
    disable_uvicorn_access_log disable_access_log_for_endpoints log_config_file log_error_stack
    max_log_len allow_credentials allowed_origins allowed_methods allowed_headers ssl_keyfile
    ssl_certfile ssl_ca_certs enable_ssl_refresh ssl_cert_reqs ssl_ciphers disable_fastapi_docs
    enable_offline_docs enable_request_id_headers h11_max_incomplete_event_size
    h11_max_header_count tool_parser_plugin enable_tokenizer_info_endpoint
    enable_flash_late_interaction enable_prompt_tokens_details fingerprint_mode
    fingerprint_value""".split()
)
_READ_APART = ("engine_flags", "lora_modules", "api_key", "api_server_count")
_REFUSED_ENGINE_FLAGS = (
    "default_mm_loras",
    "enable_elastic_ep",
    "max_num_queued_tokens",  # vLLM would count none of those in Slotwise's queue
    "skip_tokenizer_init",
    "tokens_only",
)
_RENAMED = {**keys.ALIASES, "shutdown_timeout": "drain_timeout"}
_VARIABLES = {
    "SAGEMAKER_ENABLE_STATEFUL_SESSIONS": "enable_stateful_sessions",
    "SAGEMAKER_SESSIONS_PATH": "sessions_path",
    "SAGEMAKER_SESSIONS_EXPIRATION": "sessions_expiration",
}
_VLLMS_DEFAULTS = {"llm_engine": "vllm", "tensor_parallel_degree": "1", "max_loras": "1"}
_CONTAINERS_HANDLERS = re.compile(rb"custom_(sagemaker_)?(ping|invocation)_handler")
_CONTAINERS_DECORATORS = b"container_standards.common.fastapi.middleware"
_RESOLVER_VARIABLES = ("VLLM_LORA_RESOLVER_CACHE_DIR", "VLLM_LORA_RESOLVER_HF_REPO_LIST")
NO_RESOLVERS = "a LoRA resolver would load adapters unvetted, for anyone; use option.adapter_store"
_USE_HOOKS = "Slotwise answers /ping and /invocations; use @slotwise.on_request and on_reply"


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def model_directory(flags: Mapping[str, Any], variables: Mapping[str, str]) -> Path:
    """A folder of weights may have a model.py of another kind, so it needs serving.properties."""
    if named := variables.get("SAGEMAKER_MODEL_PATH"):
        return Path(named).resolve()
    model = Path(flags.get("model", MOUNT))
    return model.resolve() if (model / sources.FILE_NAME).is_file() else Path(MOUNT)


def _default_name(flags: Mapping[str, Any], model_dir: Path) -> str:
    return str(flags.get("model") or model_dir)


def _text(name: str, value: Any) -> str | None:
    """Write a flag's value as an option's. None means that only vLLM's own object can hold it."""
    if name == "served_model_name":
        return ",".join(value)
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, str | int | float):
        return str(value)
    is_words = isinstance(value, list) and all(isinstance(item, str) for item in value)
    return json.dumps(value) if is_words or name in Options.model_fields else None


def _from_flags(flags: Mapping[str, Any], model_dir: Path, findings: Findings) -> list[Entry]:
    entries = []
    for flag, value in flags.items():
        name = _RENAMED.get(flag, flag)
        if flag in _LEFT_TO_VLLM or flag in _READ_APART:
            continue
        is_known = name in Options.model_fields or flag in flags["engine_flags"]
        if not is_known or flag in _REFUSED_ENGINE_FLAGS:
            findings.error(_flag(flag), "Slotwise cannot honour this flag; remove it")
            continue
        if name == "model_id" and Path(value).resolve() == model_dir:
            continue  # the container names that folder whenever it has anything in it
        if name == "hf_token" and value is True:
            continue  # the bare flag means the token that the hub's own client finds
        if name in ("model_id", "chat_template") and len(value) < 4096 and "{" not in value:
            value = str(Path(value).resolve()) if Path(value).exists() else value
        if (text := _text(name, value)) is not None:
            entries.append(Entry(f"option.{name}", text, _flag(flag)))
    return entries


def _comparable(entry: Entry) -> str:
    """Only a boolean may be in any letter case. Names and paths that differ so are different."""
    return entry.value.lower() if entry.value.lower() in ("true", "false") else entry.value


def _batch_size(found: list[Entry]) -> list[Entry]:
    """With no DJL to have slots, option.max_rolling_batch_size can only mean --max-num-seqs."""
    if any(entry.name == "max_num_seqs" for entry in found):
        return []
    return [
        Entry("option.max_num_seqs", entry.raw, f"{entry.key} in {entry.source}")
        for entry in found
        if entry.name == "max_rolling_batch_size"
    ]


def gather(
    flags: Mapping[str, Any], variables: Mapping[str, str], model_dir: Path, findings: Findings
) -> dict[str, Entry]:
    """`flags` are those that differ from vLLM's defaults. No source wins over another."""
    file = model_dir / sources.FILE_NAME
    own_variables = {name: variables[name] for name in variables if name.startswith("OPTION_")}
    found = [
        *(sources.read_file(file, findings).values() if file.is_file() else ()),
        *sources.from_environment(own_variables, findings),
        *(
            Entry(f"option.{name}", variables[variable], f"environment {variable}")
            for variable, name in _VARIABLES.items()
            if variables.get(variable)
        ),
    ]
    from_flags = _from_flags(flags, model_dir, findings)
    as_text = {entry.name for entry in from_flags}
    for entry in found:
        if (
            entry.name in flags["engine_flags"]
            and _RENAMED.get(entry.name, entry.name) not in as_text
        ):
            findings.error(entry, f"{entry.key} is also given as {_flag(entry.name)}; keep one")
    entries: dict[str, Entry] = {}
    for entry in (*found, *_batch_size(found), *from_flags):
        first = entries.setdefault(entry.key, entry)
        if _comparable(first) != _comparable(entry):
            findings.error(entry, f"{entry} contradicts {first} ({first.source}); keep one")
    named = {_RENAMED.get(entry.name, entry.name) for entry in entries.values()}
    defaults = {**_VLLMS_DEFAULTS, "served_model_name": _default_name(flags, model_dir)}
    if flags.get("lora_modules"):
        defaults["enable_lora"] = "true"
    for name in defaults.keys() - named:
        entries[f"option.{name}"] = Entry(f"option.{name}", defaults[name], "vLLM's default")
    return entries


def _check_surroundings(
    flags: Mapping[str, Any], variables: Mapping[str, str], settings: Settings, findings: Findings
) -> None:
    if settings.engine != "vllm":
        findings.error(None, f"vLLM's server cannot run the {settings.engine} engine")
    if flags.get("api_server_count", 1) > 1:
        findings.error(None, "each API server would have its own limits; set --api-server-count=1")
    if variables.get("VLLM_USE_RUST_FRONTEND", "0") not in ("", "0"):
        findings.error("VLLM_USE_RUST_FRONTEND", "vLLM's Rust front end runs no plugin; unset it")
    for variable in ("CUSTOM_FASTAPI_INVOCATION_HANDLER", "CUSTOM_FASTAPI_PING_HANDLER"):
        if variables.get(variable):
            findings.error(variable, f"it would never be called: {_USE_HOOKS}")
    script = settings.model_dir / variables.get("CUSTOM_SCRIPT_FILENAME", "model.py")
    source = script.read_bytes() if script.is_file() else b""
    if handler := _CONTAINERS_HANDLERS.search(source):
        findings.error(script.name, f"{handler[0].decode()} would never be called: {_USE_HOOKS}")
    if script.name == "model.py" and _CONTAINERS_DECORATORS in source:
        findings.error(
            script.name,
            "the container's middleware decorators fail when Slotwise imports this file too; "
            "move them to another file, and name that in CUSTOM_SCRIPT_FILENAME",
        )
    for variable in filter(variables.get, _RESOLVER_VARIABLES):
        findings.error(variable, NO_RESOLVERS)


def _complete(
    flags: Mapping[str, Any], variables: Mapping[str, str], settings: Settings, findings: Findings
) -> Settings:
    """Add what no option can say."""
    adapters = {}
    for module in flags.get("lora_modules") or ():
        is_local = Path(module.path).exists() or module.path.startswith(("/", "."))
        adapters[module.name] = (
            str(Path(module.path).resolve()) if is_local else f"hf://{module.path}"
        )
    api_keys = [
        SecretStr(key) for key in flags.get("api_key") or [variables.get("VLLM_API_KEY")] if key
    ]
    if settings.api_key and api_keys and settings.api_key not in api_keys:
        findings.error("--api-key", "it contradicts option.api_key; keep one")
    names = flags.get("served_model_name", [])
    if not names and settings.served_model_name == _default_name(flags, settings.model_dir):
        names = [settings.served_model_name]
    return settings.changed(
        in_vllm_server=True,
        listed_names=names,
        listed_adapters=adapters,
        api_key=api_keys[0] if api_keys else settings.api_key,
        other_api_keys=api_keys[1:],
        # SageMaker puts an inference component's adapter there.
        adapter_roots=",".join(filter(None, (settings.adapter_roots, "/opt/ml/models"))),
    )


def resolved(
    entries: dict[str, Entry],
    flags: Mapping[str, Any],
    variables: Mapping[str, str],
    model_dir: Path,
    findings: Findings,
) -> Resolution:
    """Make settings of what `gather` returned. The load and `check` both call this."""
    decision = Decision(False, True, "vLLM's server has one mode")
    resolution = resolve(entries, decision, model_dir, findings, fallback="vllm")
    _check_surroundings(flags, variables, resolution.settings, findings)
    resolution.settings = _complete(flags, variables, resolution.settings, findings)
    return resolution
