"""A caller's view of a server."""

import base64
import contextlib
import json
import time
from concurrent.futures import ThreadPoolExecutor

import httpx

ATTRIBUTES = "X-Amzn-SageMaker-Custom-Attributes"


def parse_lines(lines):
    texts = [line.removeprefix("data: ") for line in lines if line and line[:7] != "event: "]
    return [json.loads(text) for text in texts if text != "[DONE]"]


class Answer:
    def __init__(self, response):
        self.status, self.headers, self.body = (
            response.status_code,
            response.headers,
            response.content,
        )

    def __repr__(self):
        return f"<{self.status} {self.body[:600]!r}>"

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def streamed(self):
        return self.headers["content-type"].startswith(
            ("application/jsonlines", "text/event-stream")
        )

    @property
    def records(self):
        return parse_lines(self.body.decode().splitlines())

    @property
    def final(self):
        """Return the whole LMI answer, or a stream's last record."""
        assert self.status == 200, self
        last = self.records[-1]
        return last[0] if isinstance(last, list) else last

    @property
    def text(self):
        return self.final["generated_text"]

    @property
    def tokens(self):
        assert self.status == 200, self
        if self.streamed:
            return [record["token"] for record in self.records]
        return self.final["details"]["tokens"]

    @property
    def ids(self):
        return [token["id"] for token in self.tokens]

    @property
    def error(self):
        error = self.records[-1]["error"]
        return error["message"] if isinstance(error, dict) else error

    @property
    def attributes(self):
        return dict(item.split("=") for item in self.headers[ATTRIBUTES].split(";"))


def post(server, body, headers=None, path="/invocations"):
    content = body if isinstance(body, bytes) else json.dumps(body).encode()
    headers = httpx.Headers({"Content-Type": "application/json", **(headers or {})})
    return Answer(server.http.post(path, content=content, headers=headers))


def lmi(prompt, count=8, stream=False, **parameters):
    fixed = {"max_new_tokens": count, "do_sample": False, "details": True}
    return {"inputs": prompt, "parameters": {**fixed, **parameters}, "stream": stream}


def together(calls, stagger=0.0):
    """Run the functions at once, starting each `stagger` seconds after the last."""
    with ThreadPoolExecutor(len(calls)) as pool:
        futures = []
        for call in calls:
            futures.append(pool.submit(call))
            time.sleep(stagger)
        return [future.result() for future in futures]


@contextlib.contextmanager
def running(server, body, headers=None):
    """Start a stream and wait for its first record. Yields a function that reads them all."""
    with server.http.stream("POST", "/invocations", json=body, headers=headers) as response:
        assert response.status_code == 200, response.read()
        lines = response.iter_lines()
        first = next(lines)
        yield lambda: parse_lines([first, *lines])


def wire_tensor(tensor):
    import torch

    data = tensor.contiguous().view(torch.uint8).numpy().tobytes()
    dtype = str(tensor.dtype).removeprefix("torch.")
    return {"data": base64.b64encode(data).decode(), "shape": list(tensor.shape), "dtype": dtype}
