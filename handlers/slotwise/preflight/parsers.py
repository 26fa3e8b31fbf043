"""Whether the parsers that the settings name are in vLLM's registries."""

from slotwise.common.errors import nearest
from slotwise.settings.engine_keys import PARSER_REGISTRIES, parser_names
from slotwise.settings.resolve import Resolution


def check_parsers(resolution: Resolution) -> None:
    settings, findings = resolution.settings, resolution.findings
    may_register_one = (
        "reasoning_parser_plugin" in settings.engine_args
        or (settings.model_dir / "model.py").is_file()
    )
    for option in PARSER_REGISTRIES:
        entry = resolution.given.get(option)
        if entry is None or (option == "reasoning_parser" and not settings.enable_reasoning):
            continue
        if settings.engine == "trtllm":
            findings.warn(entry, f"{entry.key} stops the load unless the image has vLLM too")
        names, is_installed = parser_names(option)
        if entry.value in names:
            continue
        match = nearest(entry.value, names)
        advice = f"did you mean {match}?" if match else f"it has {', '.join(names)}"
        # The generated list is one release's, and the image may have another.
        report = findings.error if is_installed and not may_register_one else findings.warn
        report(entry, f"{entry}: vLLM has no such parser; {advice}")
