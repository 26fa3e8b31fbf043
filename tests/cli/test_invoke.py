"""`slotwise invoke`, against the native host and, through real boto3, a SageMaker stand-in."""

import json
import struct
import threading
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from slotwise.cli.invoke import read_extras
from slotwise.common.errors import LoadError
from tests.servers.conftest import new_server
from tests.support.client import post


def event(payload):
    """Frame one PayloadPart in AWS's event stream encoding."""
    fields = {b":event-type": b"PayloadPart", b":message-type": b"event"}
    headers = b"".join(
        bytes([len(k)]) + k + struct.pack(">bh", 7, len(v)) + v for k, v in fields.items()
    )
    prelude = struct.pack(">II", 16 + len(headers) + len(payload), len(headers))
    message = prelude + struct.pack(">I", zlib.crc32(prelude)) + headers + payload
    return message + struct.pack(">I", zlib.crc32(message))


@pytest.fixture(scope="module")
def container(tiny, tmp_path_factory):
    with new_server(
        tiny, tmp_path_factory.mktemp("model"), "native", "rolling", "scripted"
    ) as server:
        yield server


@pytest.fixture(params=["url", "endpoint"])
def target(request, container, monkeypatch):
    class SageMaker(BaseHTTPRequestHandler):
        def do_POST(self):
            kept = {
                k: v
                for k, v in self.headers.items()
                if k.lower() == "x-amzn-sagemaker-inference-id"
            }
            answer = post(container, self.rfile.read(int(self.headers["Content-Length"])), kept)
            body = answer.body
            if answer.status != 200:
                body = json.dumps(
                    {"OriginalStatusCode": answer.status, "OriginalMessage": body.decode()}
                ).encode()
            elif self.path == "/endpoints/demo/invocations-response-stream":
                body = b"".join(event(body[at : at + 2]) for at in range(0, len(body), 2))
            self.send_response(200 if answer.status == 200 else 424)
            self.send_header("Content-Length", str(len(body)))
            if answer.status != 200:
                self.send_header("x-amzn-ErrorType", "ModelError")
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), SageMaker) as stand_in:
        threading.Thread(target=stand_in.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{stand_in.server_port}")
        for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
            monkeypatch.setenv(name, "test")
        monkeypatch.setenv("AWS_DEFAULT_REGION", "us-east-1")
        yield container.url if request.param == "url" else "demo"
        stand_in.shutdown()


@pytest.mark.parametrize("flags", [[], ["--no-stream"], ["--chat"]])
def test_it_prints_the_text_however_the_parts_are_split(run, target, container, flags):
    done = run("invoke", target, "日本語 🙂", "--adapter", "a", "--request-id", "order-17", *flags)
    assert (done.code, done.out) == (0, "11:日本語 🙂\n")
    assert "id=order-17 adapter=a" in container.log


def test_extras_take_effect_and_refusals_are_shown(run, target):
    extras = ["--extra-inputs", "ignore_eos:true", "--extra-inputs", "max_new_tokens:5"]
    assert run("invoke", target, "ab", *extras).out == "ababa\n"
    refused = run("invoke", target, "ab", "--extra-inputs", "temprature:1")
    assert refused.code == 1 and '400: unknown parameter "temprature"' in refused.err
    broken = run("invoke", target, "abcd", "--extra-inputs", 'custom_data:{"fail_at": 2}')
    assert (broken.code, broken.out) == (1, "ab\n") and "the script says fail" in broken.err


def test_extras_are_typed():
    pairs = ["a:TRUE", "b:-1", "c:-0.5", "d:1e-3", "e:007", 'f:["x:y"]', "g:http://h", 'h:"1"']
    expected = {
        "a": True,
        "b": -1,
        "c": -0.5,
        "d": 0.001,
        "e": "007",
        "f": ["x:y"],
        "g": "http://h",
        "h": "1",
    }
    assert read_extras(pairs) == expected
    for bad in (["a"], ["a:"], [":1"], ["a:1", "a:1"], ["a:[1"]):
        with pytest.raises(LoadError, match="--extra-inputs"):
            read_extras(bad)
