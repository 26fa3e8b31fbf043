"""What a front end costs on real vLLM, beside its peers and beside bare AsyncLLM."""

import functools
import itertools
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from benchmarks import vllm_servers
from benchmarks.load import Json, drive, words
from benchmarks.results import Figures, Rounds, alternate, cpu_seconds, publish, ratio, summarise
from benchmarks.vllm_servers import STREAMS
from tests.support import djl
from tests.support.servers import Server, all_ready

REQUESTS, TOKENS_OUT = 128, 96
PROMPTS = [f"{seed:03} {words(56, seed)}" for seed in range(REQUESTS)]
# The peers' way to share a write between steps. Slotwise's writes carry at most this many here.
STREAM_INTERVAL = 3
# DJL's Java takes about this many loads to be compiled, and until then costs twice as much.
WARM_UPS = {"djl": 4}
_FIXED = {"temperature": 0, "ignore_eos": True}
_CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
_TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": _CITY}}]
_COST = "front_us_per_token"
_SEEDS = itertools.count(REQUESTS)


class Load(NamedTuple):
    path: str
    bodies: list[Json] | Callable[[], list[Json]]  # a function makes new ones for each round
    tokens: int = TOKENS_OUT  # in each reply
    streams: int = STREAMS


def completions(**more: object) -> Load:
    fixed = {"max_tokens": TOKENS_OUT, "stream": True, **_FIXED, **more}
    return Load("/v1/completions", [{"prompt": prompt, **fixed} for prompt in PROMPTS])


def lmi() -> Load:
    """An LMI stream always carries each token's logprob."""
    fixed = {"parameters": {"max_new_tokens": TOKENS_OUT, **_FIXED}, "stream": True}
    return Load("/invocations", [{"inputs": prompt, **fixed} for prompt in PROMPTS])


def short_chats(**more: object) -> Load:
    fixed = {"max_tokens": TOKENS_OUT, "stream": True, **_FIXED, **more}
    chats = [{"messages": [{"role": "user", "content": prompt}], **fixed} for prompt in PROMPTS]
    return Load("/v1/chat/completions", chats)


def _chat(turns: list[str]) -> Json:
    roles = itertools.cycle(("user", "assistant"))
    messages = [{"role": role, "content": text} for role, text in zip(roles, turns, strict=False)]
    return {"messages": messages, "max_tokens": 8, "stream": True, **_FIXED}


def _new_turns(count: int, length: int) -> list[str]:
    return [words(length, next(_SEEDS)) for _ in range(count)]


def unseen_chats() -> Load:
    """Nineteen turns, 2,000 tokens in all. No server is ever sent the same turn twice."""

    def bodies() -> list[Json]:
        return [_chat(_new_turns(19, 100)) for _ in range(REQUESTS)]

    return Load("/v1/chat/completions", bodies, tokens=8)


def growing_chats() -> Load:
    """Four agents each send their history 32 times, as it grows from 4,000 tokens to 8,000."""

    def bodies() -> list[Json]:
        chats = [_new_turns(19, 205) + _new_turns(62, 60) for _ in range(4)]
        return [_chat(turns[: 19 + 2 * sent]) for sent in range(32) for turns in chats]

    return Load("/v1/chat/completions", bodies, tokens=8, streams=4)


def _run(server: Server, load: Load) -> Figures:
    if "benchmarks.bare_vllm" in server.process.cmdline():
        job = {"prompts": PROMPTS, "lengths": [load.tokens] * REQUESTS, "streams": STREAMS}
        job["logprobs"] = 0 if load.path == "/invocations" else None
        return dict(server.http.post("/load", json=job).json())
    path = "/invocations" if server.host == "djl" else load.path
    bodies = load.bodies() if callable(load.bodies) else load.bodies
    seen = drive(server.port, bodies, load.streams, path)
    return {
        "tokens_per_second": REQUESTS * load.tokens / seen.seconds,
        "ttft_ms": statistics.median(seen.first_bytes) * 1000,
        "tokens_a_read": REQUESTS * load.tokens / seen.reads,
    }


def measure(server: Server, load: Load) -> Figures:
    groups = vllm_servers.processes(server)
    before = {name: sum(map(cpu_seconds, group)) for name, group in groups.items()}
    figures = _run(server, load)
    for name, group in groups.items():
        used = sum(map(cpu_seconds, group)) - before[name]
        figures[f"{name}_us_per_token"] = used / (REQUESTS * load.tokens) * 1e6
    figures["requests_per_front_second"] = 1e6 / (figures[_COST] * load.tokens)
    return figures


def _race(cases: dict[str, tuple[Server, Load]], rounds: int) -> Rounds:
    servers = dict.fromkeys(server for server, _ in cases.values())
    with all_ready(servers):
        for server in servers:
            loads = [load for owner, load in cases.values() if owner is server]
            count = max(WARM_UPS.get(server.host, 1), len({load.path for load in loads}))
            for load in itertools.islice(itertools.cycle(loads), count):
                _run(server, load)
        contenders: dict[str, Callable[[], Figures]] = {
            name: functools.partial(measure, *case) for name, case in cases.items()
        }
        return alternate(contenders, rounds)


def native(folder: Path, rounds: int) -> None:
    model = vllm_servers.build_model(folder / "model")
    start = functools.partial(vllm_servers.handler, model=model, host="native", mode="async")
    ours = start(folder / "shared", llm_engine="vllm")
    unshared = start(folder / "unshared", llm_engine="vllm", max_stream_delay=0)
    python = vllm_servers.own_front_end(folder, model)
    rust = vllm_servers.own_front_end(folder, model, rust=True)
    cases = {
        "vllm serve": (python, completions()),
        "vllm serve, stream_interval": (python, completions(stream_interval=STREAM_INTERVAL)),
        "Rust front end": (rust, completions()),
        "Rust front end, stream_interval": (rust, completions(stream_interval=STREAM_INTERVAL)),
        "Slotwise": (ours, completions()),
        "Slotwise, LMI with logprobs": (ours, lmi()),
        "Slotwise, a write a step": (unshared, completions()),
        "Bare AsyncLLM": (vllm_servers.bare(folder, model), completions()),
    }
    results = _race(cases, rounds)
    rows = summarise(results, _COST, dict.fromkeys(cases, "vllm serve"))
    for name, row in rows.items():
        row["speed_over_bare"] = ratio(results, name, "Bare AsyncLLM", "tokens_per_second")
    more = {
        "logprobs_over_none": ratio(results, "Slotwise, LMI with logprobs", "Slotwise", _COST),
        "over_rust": ratio(results, "Slotwise", "Rust front end", _COST),
    }
    title = "Front-end CPU time a token, over vllm serve's (lower is better)"
    publish("native", title, rows, rounds, **more)


def plugin(folder: Path, rounds: int) -> None:
    model = vllm_servers.build_model(folder / "model")
    cases = {
        "vllm serve": (vllm_servers.own_front_end(folder, model), completions()),
        "Slotwise as vLLM's plugin": (vllm_servers.plugin(folder, model), completions()),
    }
    rows = summarise(_race(cases, rounds), _COST, dict.fromkeys(cases, "vllm serve"))
    title = "Front-end CPU time a token, over vllm serve's (lower is better)"
    publish("plugin", title, rows, rounds)


def against(checkout: Path, folder: Path, rounds: int) -> None:
    """Print this tree's front-end CPU time a token over another checkout's, and save nothing."""
    model = vllm_servers.build_model(folder / "model")
    servers = {
        "this tree": vllm_servers.from_checkout(folder / "this", model, djl.ROOT),
        "the other": vllm_servers.from_checkout(folder / "other", model, checkout),
    }
    loads = {"completions": completions(), "chats": short_chats(), "LMI": lmi()}
    cases = {f"{who}, {kind}": (servers[who], loads[kind]) for kind in loads for who in servers}
    results = _race(cases, rounds)
    for kind in loads:
        names = [f"{who}, {kind}" for who in servers]
        own, other = (statistics.median(one[_COST] for one in results[name]) for name in names)
        over = ratio(results, *names, _COST)
        print(
            f"{kind:<12} {own:.0f} µs a token against {other:.0f}: "
            f"{over['median']:.2f} ({over['low']:.2f} to {over['high']:.2f}) x {checkout}"
        )


def chats(folder: Path, rounds: int) -> None:
    model = vllm_servers.build_model(folder / "model")
    flags = ("--enable-auto-tool-choice", "--tool-call-parser", "hermes")
    options = {"llm_engine": "vllm", "enable_auto_tool_choice": True, "tool_call_parser": "hermes"}
    servers = {
        "vllm serve": vllm_servers.own_front_end(folder, model, *flags),
        "Rust front end": vllm_servers.own_front_end(folder, model, *flags, rust=True),
        "Slotwise": vllm_servers.handler(folder / "ours", model, "native", "async", **options),
    }
    loads = {
        "a growing chat": growing_chats(),
        "unseen long chats": unseen_chats(),
        "chats": short_chats(),
        "chats with a tool parser": short_chats(tools=_TOOLS, tool_choice="auto"),
    }
    pairs = [(f"{who}, {kind}", who, kind) for kind in loads for who in servers]
    results = _race({name: (servers[who], loads[kind]) for name, who, kind in pairs}, rounds)
    rows = summarise(results, _COST, {name: f"vllm serve, {kind}" for name, _, kind in pairs})
    publish("chats", "Front-end CPU time, over vllm serve's (lower is better)", rows, rounds)


def under_djl(folder: Path, rounds: int) -> None:
    model = vllm_servers.build_model(folder / "model")
    loads = {"OpenAI": completions(), "LMI": lmi()}
    ours = {"llm_engine": "vllm"}
    upstream = {"entryPoint": "tests.support.upstream", "rolling_batch": "vllm"}
    handlers = {
        "Slotwise native": ("native", "async", ours),
        "Slotwise rolling": ("djl", "rolling", ours),
        "Slotwise async": ("djl", "async", ours),
        "DJL's rolling handler": ("djl", "rolling", upstream),
        "DJL's async handler": ("djl", "async", {"entryPoint": "benchmarks.upstream_async"}),
    }
    servers = {"Bare AsyncLLM": vllm_servers.bare(folder, model)}
    for number, (who, (host, mode, options)) in enumerate(handlers.items()):
        servers[who] = vllm_servers.handler(folder / str(number), model, host, mode, **options)
    # DJL's rolling handler has no completions, and its async one serves LMI through them.
    left_out = {("DJL's rolling handler", "OpenAI"), ("DJL's async handler", "LMI")}
    pairs = [(who, kind) for kind in loads for who in servers if (who, kind) not in left_out]
    results = _race({f"{who}, {kind}": (servers[who], loads[kind]) for who, kind in pairs}, rounds)
    baselines = {f"{who}, {kind}": f"Bare AsyncLLM, {kind}" for who, kind in pairs}
    rows = summarise(results, "tokens_per_second", baselines)
    for who, kind in pairs:
        name = f"{who}, {kind}"
        rows[name]["front_over_native"] = ratio(results, name, f"Slotwise native, {kind}", _COST)
    publish("djl", "Under DJL: tokens a second over bare AsyncLLM", rows, rounds)
