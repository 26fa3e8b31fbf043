"""Rewrites the generated files. With --check, fails if docs/reference/settings.md is stale.

--engine-keys refreshes the list of argument names from the engines that are installed.
"""

import json
import sys
from importlib import metadata
from pathlib import Path

from pydantic import BaseModel

from slotwise.settings import engine_keys, keys
from slotwise.settings.model import Options, TorchOptions

PAGE = Path(__file__).parent.parent / "docs" / "reference" / "settings.md"
MARKER = "<!-- The rest of this page is written by `make docs` from the settings models. -->\n"


def table(model: type[BaseModel]) -> str:
    rows = ["| Key | Default | Meaning |", "|---|---|---|"]
    for name, field in model.model_fields.items():
        default = "" if field.default is None else f"`{json.dumps(field.default).strip(chr(34))}`"
        rows.append(f"| `option.{name}` | {default} | {field.description} |")
    return "\n".join(rows)


def grouped(heading: str, pairs: dict[str, str]) -> str:
    groups: dict[str, list[str]] = {}
    for name, meaning in pairs.items():
        groups.setdefault(meaning, []).append(f"`{name}`")
    rows = [f"| {', '.join(names)} | {meaning} |" for meaning, names in groups.items()]
    return "\n".join([f"| Key | {heading} |", "|---|---|", *rows])


def reference() -> str:
    def spellings(aliases: dict[str, str]) -> str:
        return grouped("Read as", {name: f"`{target}`" for name, target in aliases.items()})

    sections = {
        "Options for every engine": table(Options),
        "Options for the torch engine": table(TorchOptions),
        "Other spellings": spellings(keys.ALIASES),
        "Other spellings on TensorRT-LLM": spellings(keys.TRTLLM_ALIASES),
        "Dead keys, which warn": grouped("What to do", keys.DEAD),
        "Refused keys": grouped("What to do", keys.REFUSED),
    }
    return "".join(f"\n## {title}\n\n{body}\n" for title, body in sections.items())


def refresh_engine_keys() -> None:
    listed = json.loads(engine_keys.GENERATED.read_text())
    for engine in ("vllm", "trtllm"):
        if folder := engine_keys.package_folder(engine):
            distribution = metadata.packages_distributions()[folder.name][0]
            found = engine_keys.scan(engine, folder)
            listed[engine] = {"version": metadata.version(distribution), "keys": found}
            for option in engine_keys.PARSER_REGISTRIES if engine == "vllm" else ():
                listed[engine][option] = engine_keys.scan_parsers(option, folder)
    engine_keys.GENERATED.write_text(json.dumps(listed, indent=1, sort_keys=True) + "\n")


def main() -> None:
    if "--engine-keys" in sys.argv:
        return refresh_engine_keys()
    page = PAGE.read_text()
    fresh = page[: page.index(MARKER)] + MARKER + reference()
    if "--check" not in sys.argv:
        PAGE.write_text(fresh)
    elif page != fresh:
        sys.exit("docs/reference/settings.md is stale; run make docs")


if __name__ == "__main__":
    main()
