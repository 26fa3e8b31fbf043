"""Tries constraints in processes that may crash. It is run as a script, by `constraint_guard.py`.

It reads one JSON object a line, and answers each with one line: empty, why the constraint is
refused, or "?". Each is tried in a forked child with caps on time, memory and stack. The child
compiles it with the libraries that the engine would use, on a vocabulary of single bytes, and then
follows it for a while, because an ambiguous grammar gets slower with every token.

A constraint that a library merely rejects passes here. The engine gives the better message.
"""

import contextlib
import importlib
import json
import os
import random
import resource
import signal
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

COMPILE_SECONDS = 5  # of CPU time
MEMORY_BYTES = 512 << 20
WALK_BYTES, WALK_SECONDS = 1000, 0.5
# A quarter of what an engine's threads have, so that whatever would overflow theirs does so here.
_STACK_BYTES = 2 << 20
_END = 256  # the end token, after the 256 bytes
_TOO_SLOW = 3  # the child's exit code

# Returns the tokens that may come next, and takes one of them.
_Walker = tuple[Callable[[], list[int]], Callable[[int], object]]


class _ByteTokenizer:
    eos_token_id, bos_token_id, special_token_ids = _END, None, (_END,)
    tokens = (*(bytes([byte]) for byte in range(_END)), b"<end>")

    def __call__(self, text: str | bytes) -> list[int]:
        return list(text.encode() if isinstance(text, str) else text)


def _with_llguidance(kind: str, value: Any, whitespace: str | None) -> _Walker:
    import llguidance

    tokenizer = llguidance.LLTokenizer(llguidance.TokenizerWrapper(_ByteTokenizer()))
    if kind == "json":
        style: Any = {"whitespace_pattern": whitespace} if whitespace else None
        grammar = llguidance.LLMatcher.grammar_from_json_schema(json.dumps(value), overrides=style)
    else:
        grammar = llguidance.grammar_from(kind, value)
    matcher = llguidance.LLMatcher(tokenizer, grammar, log_level=0)

    def allowed() -> list[int]:
        if matcher.is_stopped():
            return []
        return [token for token, bias in enumerate(matcher.compute_logit_bias()[:_END]) if bias]

    return allowed, matcher.consume_token


def _with_xgrammar(kind: str, value: Any, whitespace: str | None) -> _Walker:
    import xgrammar

    vocabulary = xgrammar.TokenizerInfo(list(_ByteTokenizer.tokens), stop_token_ids=[_END])
    compiler = xgrammar.GrammarCompiler(vocabulary, max_threads=1)
    if kind == "json":
        compiled = compiler.compile_json_schema(json.dumps(value))
    elif kind == "choice":
        compiled = compiler.compile_grammar("root ::= " + " | ".join(map(json.dumps, value)))
    elif kind == "grammar" and "::=" not in value:
        compiled = compiler.compile_lark(value)
    else:
        compiled = getattr(compiler, f"compile_{kind}")(value)
    matcher, mask = xgrammar.GrammarMatcher(compiled), xgrammar.allocate_token_bitmask(1, _END + 1)

    def allowed() -> list[int]:
        matcher.fill_next_token_bitmask(mask)
        words = mask[0].tolist()
        return [token for token in range(_END) if words[token // 32] >> token % 32 & 1]

    return allowed, matcher.accept_token


_LIBRARIES = {"llguidance": _with_llguidance, "xgrammar": _with_xgrammar}


def _try(libraries: list[str], constraint: dict[str, Any]) -> None:
    for library in libraries:
        with contextlib.suppress(Exception):
            allowed, accept = _LIBRARIES[library](**constraint)
            choices, end = random.Random(0), time.process_time() + WALK_SECONDS
            for _ in range(WALK_BYTES):
                if not (tokens := allowed()):
                    break
                accept(choices.choice(tokens))
                if time.process_time() > end:
                    os._exit(_TOO_SLOW)


def _run_child(libraries: list[str], constraint: dict[str, Any]) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_CPU, (COMPILE_SECONDS, COMPILE_SECONDS + 1))
    signal.alarm(6 * COMPILE_SECONDS)  # for a child that waits without using the CPU
    with contextlib.suppress(OSError), open("/proc/self/statm") as sizes:
        data_bytes = int(sizes.read().split()[5]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_DATA, (data_bytes + MEMORY_BYTES,) * 2)
    threading.stack_size(_STACK_BYTES)
    thread = threading.Thread(target=_try, args=(libraries, constraint))
    thread.start()
    thread.join()


def _verdict(libraries: list[str], line: str) -> str:
    child = os.fork()
    if not child:
        try:
            _run_child(libraries, json.loads(line))
        finally:
            os._exit(0)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if code == _TOO_SLOW:
        return "it takes too long to check each token; make it less ambiguous"
    if -code in (signal.SIGKILL, signal.SIGTERM, signal.SIGALRM):
        return "?"  # something else ended it, or starved it
    if -code == signal.SIGXCPU:
        return f"it takes more than {COMPILE_SECONDS} s to compile"
    if code:
        return f"it is nested too deeply, or takes more than {MEMORY_BYTES >> 20} MiB to compile"
    return ""


def main(wanted: list[str]) -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # what a library prints must not pass for an answer
    libraries = []
    for name in wanted:
        with contextlib.suppress(ImportError):
            importlib.import_module(name)
            libraries.append(name)
    for line in sys.stdin:
        print(_verdict(libraries, line), file=answers, flush=True)


if __name__ == "__main__":
    del sys.path[0]  # this folder, whose modules must not hide a library's
    main(sys.argv[1:])
