"""What a quiet tenant waits while another floods one stage of the way in or out.

The server is the native host on the torch engine, with a two-layer LLaVA of a 32k context. Its
only settings name the tenants' header and a store.
"""

import contextlib
import http.client
import itertools
import json
import shutil
import socket
import statistics
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL import Image

from benchmarks.load import Json, words
from benchmarks.results import publish, spread
from tests.support import pictures
from tests.support.client import post
from tests.support.servers import Server, write_model_dir

TIMES_ALONE, SECONDS_MORE = 3, 0.25  # the bound is the larger of these two
CONTEXT = 32_768
# For each stage: the flood's head start, and then the time over which the quiet requests come.
HEAD_START_SECONDS, FLOOD_SECONDS = 1.0, 7.0
PATIENCE_SECONDS = 10.0  # a quiet request that waits longer has failed
_TENANT_HEADER = "X-Tenant"
# Verdicts on constraints, chats' shapes and adapters' names are remembered, so each must be new.
_NEW = itertools.count()


@dataclass(frozen=True)
class Stage:
    quiet: Callable[[], Json]  # a small request that needs the same stage
    flood: Callable[[], bytes]
    status: int  # that the flood gets if it reaches the stage
    clients: int = 16
    read_rate: int | None = None  # in bytes a second


def _encoded(body: Json) -> bytes:
    return json.dumps(body).encode()


def _repeated(body: Json) -> Callable[[], bytes]:
    data = _encoded(body)
    return lambda: data


def _prompt(text: str = "Hello", **fields: Any) -> Json:
    return {"prompt": text, "max_tokens": 1, **fields}


def _chat(text: str, turns: int = 1, **fields: Any) -> Json:
    return {"messages": [{"role": "user", "content": text}] * turns, "max_tokens": 1, **fields}


def _echo(size: int, copies: int) -> Json:
    return _prompt("x" * size, echo=True, n=copies, truncate=2)


def _long_array() -> bytes:
    sizes = {"minItems": 50_000, "maxItems": 100_000 + next(_NEW)}
    schema = {"type": "array", "items": {"type": "integer"}, **sizes}
    return _encoded(_prompt(guided_json=schema, n=16))


def _stages(stored: Iterator[str]) -> dict[str, Stage]:
    """`stored` names the adapters in the store that no request has used yet."""
    # Just within the limit. Its unknown field is refused only once the body has been decoded.
    values = _prompt(unknown=[[0.5] * 15] * 79_000)
    large_picture = Image.new("RGB", (5000, 5000), "red")
    return {
        "decoding": Stage(lambda: _echo(8000, 1), _repeated(values), 400),
        "templates": Stage(
            lambda: _chat(f"Hello {next(_NEW)}"),
            _repeated(_chat("a", 10_000, truncate_prompt_tokens=8)),
            200,
        ),
        "tokenising": Stage(
            lambda: _chat(words(1000, next(_NEW)), truncate_prompt_tokens=8),
            _repeated(_chat(words(500_000, 0), truncate_prompt_tokens=8)),
            200,
        ),
        "pictures": Stage(
            lambda: pictures.chat(pictures.draw("blue", size=(640, 480)), count=1),
            _repeated(pictures.chat(large_picture, count=1)),
            200,
            clients=12,
        ),
        "constraints": Stage(lambda: _prompt(guided_regex=f"[a-z]+{next(_NEW)}"), _long_array, 200),
        "the store": Stage(
            lambda: _prompt(adapter_id=next(stored)),
            lambda: _encoded(_prompt(adapter_id=f"none{next(_NEW)}")),
            404,
            clients=64,
        ),
        "large replies": Stage(
            lambda: _echo(100_000, 1), _repeated(_echo(16 << 20, 4)), 200, clients=4
        ),
        "slow readers": Stage(
            lambda: _echo(100_000, 1),
            _repeated(_echo(1 << 20, 60)),
            200,
            clients=18,
            read_rate=100_000,
        ),
    }


def _send(connection: http.client.HTTPConnection, tenant: str, body: bytes) -> Any:
    headers = {"Content-Type": "application/json", _TENANT_HEADER: tenant}
    connection.request("POST", "/invocations", body, headers)
    return connection.getresponse()


def _time_quiet(server: Server, stage: Stage) -> tuple[float, bool]:
    """Return the milliseconds of one quiet request, and whether it was served."""
    body = _encoded(stage.quiet())
    connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=PATIENCE_SECONDS)
    began, is_served = time.perf_counter(), False
    with contextlib.closing(connection), contextlib.suppress(TimeoutError):
        response = _send(connection, "quiet", body)
        response.read()
        is_served = response.status == 200
    return 1000 * (time.perf_counter() - began), is_served


@contextlib.contextmanager
def _flooding(server: Server, stage: Stage) -> Iterator[list[int]]:
    """Keep a request open for each client. Yields a list of the statuses that they have had."""
    statuses: list[int] = []
    ended = threading.Event()

    def client(connection: http.client.HTTPConnection) -> None:
        while not ended.is_set():
            try:
                response = _send(connection, "loud", stage.flood())
                statuses.append(response.status)
                while not ended.is_set() and response.read(stage.read_rate or 1 << 20):
                    ended.wait(1 if stage.read_rate else 0)
            except (OSError, http.client.HTTPException):  # the server may drop a slow reader
                connection.close()

    connections = [
        http.client.HTTPConnection("127.0.0.1", server.port, timeout=30)
        for _ in range(stage.clients)
    ]
    threads = [threading.Thread(target=client, args=[one]) for one in connections]
    for thread in threads:
        thread.start()
    try:
        yield statuses
    finally:
        ended.set()
        for connection, thread in zip(connections, threads, strict=True):
            while thread.is_alive():
                if open_socket := connection.sock:
                    with contextlib.suppress(OSError):
                        open_socket.shutdown(socket.SHUT_RDWR)
                thread.join(0.05)
            connection.close()


def _wait_until_idle(server: Server) -> None:
    """Let the last flood's work end, or it would lengthen the time alone and so the bound."""
    for _ in range(40):
        if server.process.cpu_percent(0.25) < 10:
            return
    raise RuntimeError("the server is still working 10 s after its callers left")


def _measure(server: Server, stage: Stage, rounds: int) -> dict[str, Any]:
    answer = post(server, stage.flood(), {_TENANT_HEADER: "loud"})
    if answer.status != stage.status:
        raise RuntimeError(f"the flood's request does not reach its stage: {answer}")
    _wait_until_idle(server)
    _time_quiet(server, stage)  # to warm up
    alone = [_time_quiet(server, stage) for _ in range(rounds)]
    if not all(is_served for _, is_served in alone):
        raise RuntimeError("the quiet request failed even alone")
    flooded = []
    with _flooding(server, stage) as statuses:
        time.sleep(HEAD_START_SECONDS)
        began = time.monotonic()
        for number in range(rounds):
            time.sleep(max(began + FLOOD_SECONDS * number / rounds - time.monotonic(), 0))
            flooded.append(_time_quiet(server, stage))
            if time.monotonic() > began + FLOOD_SECONDS:
                break
    usual = statistics.median(time_ms for time_ms, _ in alone)
    bound = max(TIMES_ALONE * usual, usual + 1000 * SECONDS_MORE)
    times = [time_ms for time_ms, _ in flooded]
    failed = sum(not is_served for _, is_served in flooded)
    return {
        "alone_ms": spread([time_ms for time_ms, _ in alone]),
        "flooded_ms": spread(times),
        "bound_ms": bound,
        "quiet_requests": len(times),
        "quiet_failures": failed,
        "median_is_within": not failed and statistics.median(times) <= bound,
        "worst_is_within": not failed and max(times) <= bound,
        "flood_statuses": dict(Counter(statuses)),
        "ratio": {**spread([time_ms / bound for time_ms in times]), "to": "its bound"},
    }


def _describe(name: str, row: dict[str, Any]) -> str:
    alone, flooded = row["alone_ms"], row["flooded_ms"]
    verdict = "within"
    if row["quiet_failures"]:
        verdict = f"MISSED, {row['quiet_failures']} failed"
    elif not row["median_is_within"]:
        verdict = "MISSED"
    elif not row["worst_is_within"]:
        verdict = "MISSED by the worst"
    return (
        f"{name:<14} alone {alone['median']:4.0f} ms (worst {alone['high']:4.0f})  "
        f"flooded {flooded['median']:5.0f} ms (worst {flooded['high']:5.0f})  "
        f"bound {row['bound_ms']:4.0f} ms  {verdict}; the flood got {row['flood_statuses']}"
    )


def _build_model(folder: Path) -> Path:
    model: Path = pictures.build(folder, "llava")
    config = json.loads((model / "config.json").read_text())
    config["text_config"]["max_position_embeddings"] = CONTEXT
    (model / "config.json").write_text(json.dumps(config))
    return model


def run(folder: Path, rounds: int) -> None:
    model, store = _build_model(folder / "base"), folder / "store"
    # Written before the server starts, since the store waits for new files to stand still.
    adapter = pictures.build_adapter(model, folder / "adapter")
    stored = [shutil.copytree(adapter, store / f"real{n}").name for n in range(2 * rounds + 1)]
    options = {"llm_engine": "torch", "tenant_header": _TENANT_HEADER, "adapter_store": store}
    model_dir = write_model_dir(folder / "model", "async", model_id=model, **options)
    rows = {}
    with Server(model_dir, "native") as server:
        for name, stage in _stages(iter(stored)).items():
            rows[name] = _measure(server, stage, rounds)
            print(_describe(name, rows[name]), flush=True)
    title = "A quiet tenant's time under a flood, over its bound (below 1 is within it)"
    publish("isolation", title, rows, rounds)
