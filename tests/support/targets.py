"""For the commands that send files: captured lines, and a server that a function answers for."""

import base64
import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def as_bytes(value):
    return value if isinstance(value, bytes) else json.dumps(value).encode()


def captured(body, reply, encoding="JSON", content_type="application/json", **more):
    """Write a line as shown in SageMaker's guide to data capture."""

    def side(value):
        data = as_bytes(value)
        text = base64.b64encode(data).decode() if encoding == "BASE64" else data.decode()
        return {"observedContentType": content_type, "data": text, "encoding": encoding}

    sides = {"endpointInput": side(body), "endpointOutput": side(reply)}
    record = {"captureData": sides, "eventMetadata": {"eventId": "1"}, "eventVersion": "0"}
    return json.dumps({**record, **more})


def write_lines(file, lines):
    file.write_bytes(
        b"".join(as_bytes(x.encode() if isinstance(x, str) else x) + b"\n" for x in lines)
    )
    return file


def read_lines(file):
    return [json.loads(line) for line in file.read_bytes().splitlines()]


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.seen.append((self.path, body))
        answer = self.server.answer(body)
        if answer is None:
            return
        status, value, headers = answer if isinstance(answer, tuple) else (200, answer, {})
        data = as_bytes(value)
        with contextlib.suppress(ConnectionError):
            self.send_response(status)
            for name, text in {**headers, "Content-Length": len(data)}.items():
                self.send_header(name, text)
            self.end_headers()
            self.wfile.write(data)

    def log_message(self, *_):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 64


@contextlib.contextmanager
def answering(answer):
    """`answer(body)` returns a reply, or (status, reply, headers), or None to hang up."""
    with _Server(("127.0.0.1", 0), _Handler) as server:
        server.answer, server.seen = answer, []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def as_sagemaker(monkeypatch, url):
    monkeypatch.setenv("AWS_ENDPOINT_URL", url)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_DEFAULT_REGION"):
        monkeypatch.setenv(name, "test")
