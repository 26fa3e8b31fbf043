"""Files that an earlier release wrote, or that users wrote for it, still open.

The model directory's files are those of commit 40a91a6, and the others those of 1dc74d7.
"""

import json
import os
import shutil
import sys
import tarfile
import time

import pytest

from tests.servers.conftest import new_server
from tests.support import models
from tests.support.client import lmi, post
from tests.support.servers import Server

PROPERTIES = """\
engine=Python
option.entryPoint=slotwise.handler
option.rolling_batch=vllm
option.model=org/model
option.dtype=bf16
option.quantize=awq
option.tensor_parallel_size=2
option.max_rolling_batch_size=64
option.max_rolling_batch_prefill_tokens=512
option.enable_lora=true
option.max_loras=2
option.served_model_name=x,y
option.output_formatter=sse
option.request_timeout=1.5
option.gpu_memory_utilization=0.8
"""
SETTINGS = {
    "model_id": "org/model",
    "dtype": "bfloat16",
    "quantization": "awq",
    "tensor_parallel_degree": 2,
    "max_rolling_batch_size": 64,
    "max_num_batched_tokens": "512",
    "enable_lora": True,
    "max_loras": 2,
    "served_model_name": "x,y",
    "output_formatter": "sse",
    "request_timeout": 1.5,
    "gpu_memory_utilization": "0.8",
}
STALE = 'raise SystemExit("the stale copy of the package was imported")\n'
PACKAGED = {
    "serving.properties": """\
engine=Python
option.entryPoint=slotwise.handler
option.rolling_batch=torch
option.dtype=fp32
option.enable_lora=true
""",
    "prompts.py": 'TEMPLATE = "Q: {}"\n',
    "model.py": """\
import slotwise
from prompts import TEMPLATE


@slotwise.on_request
def read(body):
    parameters = {"max_new_tokens": 8, "details": True}
    parameters["additional_information"] = {"avoid": body.get("avoid", [])}
    return {"inputs": TEMPLATE.format(body["question"]), "parameters": parameters}


@slotwise.logits_processor
def avoid(generated_ids, logits):
    logits[slotwise.current_request().additional_information["avoid"]] = float("-inf")
    return logits


@slotwise.on_reply
def write(record):
    ids = [token["id"] for token in record["details"]["tokens"]]
    return {"ids": ids, "adapter": slotwise.current_request().adapter}
""",
    "slotwise/__init__.py": STALE,
    "slotwise/handler.py": STALE,
    "slotwise/core/admission.py": STALE,
}
REPLAY_OUTPUT = (
    r'{"source": "in.jsonl:1", "status": 200, "captureData": {"endpointInput": '
    r'{"observedContentType": "application/json", "mode": "INPUT", "data": "{\"inputs\": \"Hi\", '
    r'\"do_sample\": false}", "encoding": "JSON"}, "endpointOutput": {"observedContentType": '
    r'"application/json", "mode": "OUTPUT", "data": "{\"generated_text\": \"Hi\"}\n", '
    r'"encoding": "JSON"}}}'
    "\n"
)


@pytest.fixture
def unpacked(tiny, tmp_path):
    folder = shutil.copytree(tiny.base, tmp_path / "unpacked")
    shutil.copytree(tiny.a, folder / "adapters" / "a")
    for name, text in PACKAGED.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def test_serving_properties(run, tmp_path):
    (tmp_path / "serving.properties").write_text(PROPERTIES)
    report = json.loads(run("check", "--json", tmp_path / "serving.properties").out)
    assert (report["ok"], report["mode"], report["engine"]) == (True, "rolling", "vllm")
    assert {name: report["settings"][f"option.{name}"]["value"] for name in SETTINGS} == SETTINGS


@pytest.mark.slow
def test_a_packaged_directory_serves_with_its_model_py(run, tiny, unpacked):
    assert run("check", unpacked).code == 0
    question, base = {"question": "Hello"}, models.reference(tiny.base, "Q: Hello", 8)
    with Server(unpacked, "native") as server:
        adapted = post(server, {**question, "adapters": "a"}).json
        avoiding = post(server, {**question, "avoid": base[:1]}).json
    assert adapted == {"ids": models.reference(tiny.base, "Q: Hello", 8, tiny.a), "adapter": "a"}
    assert avoiding["ids"] == models.reference(tiny.base, "Q: Hello", 8, suppress_tokens=base[:1])


@pytest.mark.slow
def test_packaging_it_again_replaces_only_the_package(run, unpacked, tmp_path):
    archive, python = tmp_path / "model.tar.gz", "{}.{}".format(*sys.version_info)
    assert run("package", unpacked, "-o", archive, "--python", python).code == 0
    with tarfile.open(archive) as packed:
        files = {one.name: packed.extractfile(one).read() for one in packed if one.isfile()}
    for name in ("model.py", "prompts.py", "adapters/a/adapter_model.safetensors"):
        assert files[name] == (unpacked / name).read_bytes()
    assert "slotwise/handler.py" in files and STALE.encode() not in files.values()


def test_replays_output(run, tiny, tmp_path):
    (tmp_path / "out.jsonl").write_text(REPLAY_OUTPUT)
    with new_server(tiny, tmp_path / "model", "native", "async", "scripted") as server:
        assert run("replay", tmp_path / "out.jsonl", server.url).code == 0
        (tmp_path / "out.jsonl").write_text(REPLAY_OUTPUT.replace(r"\"Hi\"}", r"\"Ho\"}"))
        assert run("replay", tmp_path / "out.jsonl", server.url).code == 1


async def test_a_session_record(local, tmp_path):
    """A record is an empty file, whose modification time is the session's expiry."""
    session, expiry = "0f8fad5b-d9cb-469f-a165-70867728950e", time.time() + 600
    record = tmp_path / "sessions" / f"{session}.session"
    record.parent.mkdir()
    record.touch()
    os.utime(record, (expiry, expiry))
    async with local(sessions_path=record.parent) as service:
        answer = await service.ask(lmi("Hi"), {"X-Amzn-SageMaker-Session-Id": session})
    assert answer.text == "Hi"
