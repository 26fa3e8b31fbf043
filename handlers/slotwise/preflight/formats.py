"""How the model's tool calls and reasoning will be read, as far as this machine can tell."""

from pathlib import Path

from slotwise.adapters.checkpoint import local_folder
from slotwise.chat.samples import may_show_a_format
from slotwise.common.errors import LoadError
from slotwise.settings.engine_keys import package_folder
from slotwise.settings.resolve import Resolution

_LATER = "tool calls and reasoning: their formats will be found at load"


def _templates_in(folder: Path) -> str:
    files = [folder / "tokenizer_config.json", *folder.glob("**/*.jinja")]
    return "".join(file.read_text(errors="replace") for file in files if file.is_file())


def check_formats(resolution: Resolution) -> list[str]:
    """Return what was found, and warn of a named parser that fails. It may import transformers."""
    settings, findings = resolution.settings, resolution.findings
    if findings.errors or settings.pools:
        return []
    folder = local_folder(settings.model, settings.revision)
    if folder is None:
        return [f"{_LATER}; the model is not on this machine"]
    if not may_show_a_format(settings.read_chat_template() or _templates_in(folder)):
        return []
    has_vllm = package_folder("vllm") is not None
    if settings.names_a_parser and not has_vllm:
        return ["tool calls and reasoning: the named parsers will be tried at load"]
    try:
        from slotwise.engines import formats
        from slotwise.engines.tokenizer import open_tokenizer

        found = formats.find(settings, open_tokenizer(folder))
    except LoadError as error:
        findings.warn(None, str(error))
        return []
    except Exception as error:  # transformers is missing, or raises whatever it likes
        return [f"{_LATER}; the tokenizer cannot be used here ({type(error).__name__})"]
    for warning in found.warnings:
        findings.warn(None, warning)
    if found.lines and settings.engine == "vllm" and not has_vllm:
        return [*found.lines, "vLLM is not installed here; at load, its parsers are tried first"]
    return list(found.lines)
