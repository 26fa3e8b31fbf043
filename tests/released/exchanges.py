"""Sends the requests of recorded exchanges, in order, and masks what varies in the replies.

An exchange has a `name`, its recorded `reply`, and these optional keys:

- `json`, or `bytes` written as Latin-1 text, is the body.
- `route` is the method and the path, by default POST /invocations, and `headers` are sent too.
- `next` sends the following requests without waiting for this one's end: "at once", or
  "after a record".
- `interleaved` says that the stream mixes sequences, whose turns depend on the engine's timing.
- `wording` is the only part of the error message that is pinned.
- `status_only` leaves the headers and the body unpinned.
"""

import itertools
import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor

UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
CREATED = re.compile(r'("created": ?)\d{10}\b')
INDEX = re.compile(r'"index": ?(\d+)')
OF_TRANSPORT = ("connection", "content-length", "date", "server", "transfer-encoding")


def by_sequence(body):
    """Sort a stream's records by their index. Those that close the stream stay where they are."""
    records = re.findall(r"[^\n]+\n*|\n+", body)
    indexed = list(itertools.takewhile(INDEX.search, records))
    indexed.sort(key=lambda record: int(INDEX.search(record)[1]))
    return "".join(indexed + records[len(indexed) :])


def send(server, exchange, begun):
    model_dir = str(server.model_dir.resolve())
    method, path = exchange.get("route", "POST /invocations").split()
    content = exchange.get("bytes", "").encode("latin-1")
    if "json" in exchange:
        content = json.dumps(exchange["json"], ensure_ascii=False).encode()
    headers = {"Content-Type": "application/json"} if content else {}
    headers.update(exchange.get("headers", {}))
    headers = {name: value for name, value in headers.items() if value is not None}
    path, data = path.replace("<model>", model_dir), b""
    try:
        with server.http.stream(method, path, content=content, headers=headers, timeout=30) as got:
            for part in got.iter_bytes():
                data += part
                begun.set()
    finally:
        begun.set()
    if exchange.get("status_only"):
        return {"status": got.status_code}

    def mask(text):
        # The reply's own id gets a mask of its own, so that it must be the same wherever it is.
        own = got.headers.get("x-request-id")
        text = UUID.sub(lambda found: "<id>" if found[0] == own else "<uuid>", text)
        return CREATED.sub(r"\g<1>0", text.replace(model_dir, "<model>"))

    body = mask(data.decode())
    return {
        "status": got.status_code,
        "headers": {k: mask(v) for k, v in sorted(got.headers.items()) if k not in OF_TRANSPORT},
        "body": by_sequence(body) if exchange.get("interleaved") else body,
    }


def play(server, exchanges):
    """Return the reply to each exchange."""
    replies = []
    with ThreadPoolExecutor(4) as pool:
        for exchange in exchanges:
            begun = threading.Event()
            replies.append(pool.submit(send, server, exchange, begun))
            if "next" not in exchange:
                replies[-1].result()
            elif exchange["next"] == "after a record":
                begun.wait()
    return [reply.result() for reply in replies]
