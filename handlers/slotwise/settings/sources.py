"""Reads serving.properties exactly as Java does, and the environment as the LMI image does."""

import codecs
import contextlib
import re
from collections.abc import Mapping
from pathlib import Path

from slotwise.settings.findings import Entry, Findings

FILE_NAME = "serving.properties"

# The first variable that is set wins. OPTION_* variables come before all of these.
_TRANSLATED = {
    "DJL_ENTRY_POINT": "option.entryPoint",
    "HF_MODEL_ID": "option.model_id",
    "HF_REVISION": "option.revision",
    "HF_TASK": "option.task",
    "TENSOR_PARALLEL_DEGREE": "option.tensor_parallel_degree",
    "SM_NUM_GPUS": "option.tensor_parallel_degree",
    "PIPELINE_PARALLEL_DEGREE": "option.pipeline_parallel_degree",
    "HF_MODEL_QUANTIZE": "option.quantize",
    "HF_MODEL_TRUST_REMOTE_CODE": "option.trust_remote_code",
    "MAX_BATCH_SIZE": "option.max_rolling_batch_size",
    "MAX_BATCH_PREFILL_TOKENS": "option.max_rolling_batch_prefill_tokens",
    "SERVING_JOB_QUEUE_SIZE": "job_queue_size",
    "MAX_CONCURRENT_REQUESTS": "job_queue_size",
    "SERVING_BATCH_SIZE": "batch_size",
}
_UNTRANSLATED = ("MAX_INPUT_LENGTH", "MAX_INPUT_TOKENS", "MAX_TOTAL_TOKENS")
_LINE_END = re.compile(r"\r\n|\r|\n")


def _wide_encoding(data: bytes) -> str | None:
    if data.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "UTF-32"
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or b"\0" in data[:200]
    return "UTF-16" if wide else None


def read_file(path: Path, findings: Findings) -> dict[str, Entry]:
    # Imported here because DJL reads the file for a handler, and its image lacks this package.
    import javaproperties

    data = path.read_bytes()
    if encoding := _wide_encoding(data):
        findings.error(
            path.name, f"the file is {encoding}, which Java cannot read; save it as plain ASCII"
        )
        return {}
    marked = data.startswith(codecs.BOM_UTF8)
    entries: dict[str, Entry] = {}
    line = 1
    try:
        for element in javaproperties.parse(data.removeprefix(codecs.BOM_UTF8).decode("latin-1")):
            source = f"{path.name}:{line}"
            if isinstance(element, javaproperties.KeyValue):
                entry = Entry(element.key, element.value, source)
                if marked and line == 1:
                    marked = False
                    findings.error(
                        entry,
                        f"the file starts with a byte-order mark, so DJL would lose {entry.key}; "
                        "save it without one",
                    )
                _check_spelling(entry, element.source, findings)
                if (earlier := entries.get(entry.key)) and earlier.value != entry.value:
                    findings.warn(entry, f"{entry} replaces {earlier} ({earlier.source})")
                entries[entry.key] = entry
            line += len(_LINE_END.findall(element.source))
    except ValueError:
        findings.error(f"{path.name}:{line}", "Java refuses the whole file for a bad \\u escape")
    if marked:
        findings.warn(f"{path.name}:1", "the file starts with a byte-order mark; save it without")
    return entries


def _check_spelling(entry: Entry, written: str, findings: Findings) -> None:
    """Say where Java's reading is not what the author meant."""
    if not written.isascii():
        meant = written
        with contextlib.suppress(UnicodeError):
            meant = written.encode("latin-1").decode("utf-8")
        if meant != written:
            char = next(char for char in meant if not char.isascii())
            findings.error(
                entry,
                f"Java reads this file as ISO-8859-1, so it garbles U+{ord(char):04X} ({char}); "
                "remove it, or write it as a \\u escape",
            )
    if re.search(r"\\[^\r\nu\\:=#! tnrf]", written.replace("\\\\", "")):
        findings.warn(entry, f"Java drops a lone backslash in {entry.key}; write it twice")
    if re.search(r"\\(\r\n|\r|\n)\s*option\.", written):
        findings.error(entry, f"the backslash that ends {entry.key} swallows the next line")


def is_quoted(value: str) -> bool:
    return len(value) > 1 and value[0] == value[-1] and value[0] in "\"'"


def _check_variable(name: str, value: str, source: str, findings: Findings) -> None:
    """Say where a shell would read the line differently. A setting is checked as a setting."""
    if name.startswith("OPTION_") or name in _TRANSLATED:
        return
    if is_quoted(value.strip()):
        findings.error(source, f"the quotes are part of the value of {name}; remove them")
    elif re.search(r"\s#", value):
        findings.warn(source, f"what follows # is part of the value of {name}, and no comment")
    elif value != value.strip():
        findings.warn(source, f"the blanks around the value of {name} are part of it")


def read_env_file(path: Path, findings: Findings) -> dict[str, str]:
    """Read NAME=value lines as `docker run --env-file` does: quotes are part of a value."""
    data = path.read_bytes()
    if encoding := _wide_encoding(data):
        findings.error(path.name, f"the file is {encoding}; save it as UTF-8")
        return {}
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        findings.error(path.name, f"byte {error.start} is not UTF-8; save the file as UTF-8")
        return {}
    variables: dict[str, str] = {}
    for number, line in enumerate(_LINE_END.split(text), 1):
        name, equals, value = line.lstrip().partition("=")
        source = f"{path.name}:{number}"
        if not (name or equals) or name.startswith("#"):
            continue
        if not equals or not re.fullmatch(r"[\w.]+", name):
            findings.error(source, "Docker needs NAME=value, with no blanks in NAME")
        if equals and name:
            name = name.split()[-1]
            _check_variable(name, value, source, findings)
            if variables.get(name, value) != value:
                findings.warn(source, f"{name} is set twice, and this line wins")
            variables[name] = value
    return variables


def from_environment(variables: Mapping[str, str], findings: Findings) -> list[Entry]:
    """List the settings that the variables make, the strongest first."""
    found = []

    def add(variable: str, key: str, value: str | None = None) -> None:
        if variables.get(variable):
            found.append(Entry(key, value or variables[variable], f"environment {variable}"))

    for variable in sorted(variables):
        if variable.startswith("OPTION_"):
            name = variable.removeprefix("OPTION_")
            name = name.lower() if re.fullmatch(r"[A-Z_\d]+", name) else name
            special = {"entrypoint": "option.entryPoint", "engine": "engine"}
            add(variable, special.get(name, f"option.{name}"))
    for variable, key in _TRANSLATED.items():
        add(variable, key)
    graphs = variables.get("ENABLE_CUDA_GRAPHS") == "true"
    add("ENABLE_CUDA_GRAPHS", "option.enforce_eager", "false" if graphs else "true")
    on_trtllm = variables.get("SERVING_FEATURES") == "trtllm"
    fraction = "kv_cache_free_gpu_mem_fraction" if on_trtllm else "gpu_memory_utilization"
    add("CUDA_MEMORY_FRACTION", f"option.{fraction}")
    for variable in _UNTRANSLATED:
        if variables.get(variable):
            findings.warn(
                f"environment {variable}", f"LMI ignores TGI's {variable}; set OPTION_MAX_MODEL_LEN"
            )
    return found


def gather(file: Path | None, variables: Mapping[str, str], findings: Findings) -> dict[str, Entry]:
    """Merge both sources. The file wins."""
    entries = read_file(file, findings) if file else {}
    for entry in from_environment(variables, findings):
        winner = entries.setdefault(entry.key, entry)
        if winner.value != entry.value:
            findings.warn(winner, f"{winner} wins over {entry} ({entry.source})")
    return entries
