"""What an engine or a missing file would refuse later. `check` and the load both ask here."""

import json
from collections.abc import Mapping

from slotwise.common.errors import LoadError
from slotwise.settings.engine_keys import package_folder
from slotwise.settings.findings import Entry, Findings
from slotwise.settings.model import Settings

_NEED_TEXT = "is refused: Slotwise makes the text itself, with the model's tokenizer"


def most_pictures(limit_mm_per_prompt: str | None) -> int | None:
    try:
        most = json.loads(limit_mm_per_prompt or "{}").get("image")
        return None if most is None else int(most["count"] if isinstance(most, dict) else most)
    except (ValueError, LookupError, TypeError, AttributeError):
        raise LoadError('option.limit_mm_per_prompt must have the form {"image": 4}') from None


def check_engine_keys(settings: Settings, given: Mapping[str, Entry], findings: Findings) -> None:
    arguments = settings.engine_args
    if settings.engine_flag("skip_tokenizer_init"):
        findings.error(given["skip_tokenizer_init"], f"option.skip_tokenizer_init {_NEED_TEXT}")
    if arguments.get("num_postprocess_workers", "0") != "0":
        entry = given["num_postprocess_workers"]
        findings.error(entry, f"option.num_postprocess_workers {_NEED_TEXT}")
    adapts_embedding = settings.enable_lora and "embed" in arguments.get("lora_target_modules", "")
    if adapts_embedding and settings.engine_flag("enable_prompt_embeds"):
        findings.error(
            given["lora_target_modules"],
            "vLLM cannot apply LoRA to the embedding with option.enable_prompt_embeds; "
            "remove it from option.lora_target_modules",
        )
    if settings.engine == "torch":
        try:
            most_pictures(arguments.get("limit_mm_per_prompt"))
        except LoadError as error:
            findings.error(given["limit_mm_per_prompt"], str(error))


def check_named_files(settings: Settings, given: Mapping[str, Entry], findings: Findings) -> None:
    readers = {
        "chat_template": settings.read_chat_template,
        "response_template": settings.read_response_template,
    }
    for name, read in readers.items():
        try:
            read()
        except LoadError as error:
            findings.error(given[name], str(error))
    file = settings.lmcache_config_file
    if file and settings.engine == "vllm" and not (settings.model_dir / file).is_file():
        entry = given["lmcache_config_file"]
        findings.error(entry, f"option.lmcache_config_file: {file} does not exist")


def check_parsers_are_installed(
    settings: Settings, given: Mapping[str, Entry], findings: Findings
) -> None:
    """Only the load asks this, since `check` may run on a machine that has no engine."""
    if settings.engine != "vllm" and settings.names_a_parser and not package_folder("vllm"):
        entry = given.get("tool_call_parser") or given["reasoning_parser"]
        findings.error(
            entry,
            f"{entry.key} needs the package vllm; install it, or use option.response_template",
        )


def missing_model(settings: Settings) -> str | None:
    names = ("config.json", "params.json")
    if settings.model_id or any((settings.model_dir / name).is_file() for name in names):
        return None
    return "the model directory has no config.json; set option.model_id"
