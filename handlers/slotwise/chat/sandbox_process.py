"""Renders chat templates that nobody has vetted. `sandbox.py` runs it as a script.

It reads `[template, variables]` on each line, and answers with `text`, `error` or `limit`.
Its Jinja offers what transformers' does. Importing that would take seconds, and often torch.
"""

import datetime
import functools
import json
import resource
import signal
import sys
from typing import Any, ClassVar, NoReturn

import jinja2
import jinja2.ext
import jinja2.sandbox

CPU_SECONDS = 2
MEMORY_BYTES = 1 << 30
_MAX_ADDED_CHARACTERS = 1 << 22  # beyond twice the size of the request


class _GenerationTag(jinja2.ext.Extension):
    """Marks the assistant's tokens for training, and changes nothing in the text."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


@functools.lru_cache(32)
def _compiled(source: str) -> jinja2.Template:
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    environment.globals["raise_exception"] = _raise_exception
    environment.globals["strftime_now"] = lambda pattern: datetime.datetime.now().strftime(pattern)
    return environment.from_string(source)


def _answer(line: str) -> dict[str, str]:
    source, variables = json.loads(line)
    try:
        text = _compiled(source).render(variables)
    except MemoryError:
        return {"limit": f"takes more than {MEMORY_BYTES >> 20} MiB"}
    except Exception as error:  # templates raise whatever they like
        return {"error": str(error)[:1000]}
    if len(text) > 2 * len(line) + _MAX_ADDED_CHARACTERS:
        return {"limit": f"adds more than {_MAX_ADDED_CHARACTERS} characters"}
    return {"text": text}


def main() -> None:
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))
    for line in sys.stdin:
        # SIGPROF ends the process by default, even inside native code.
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
        answer = _answer(line)
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    main()
