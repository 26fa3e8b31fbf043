"""Embeddings and additional information, on the real engines."""

import base64
import functools
import io
import subprocess
import sys

import torch

from tests.servers.conftest import on
from tests.support import djl, models
from tests.support.client import lmi, post, together, wire_tensor

engines = on(
    "djl-rolling-torch",
    "native-async-torch",
    "djl-rolling-vllm",
    "native-async-vllm",
    gpu_runner="djl-rolling-vllm",
)


def embedded(value, **parameters):
    body = lmi(None, 12, **parameters)
    return {**body, "prompt_embeds": value}


def saved(tensor):
    buffer = io.BytesIO()
    torch.save(tensor, buffer)
    return base64.b64encode(buffer.getvalue()).decode()


@engines
def test_embeddings_give_the_tokens_of_their_text_and_bad_ones_fail_alone(server, tiny):
    text = "Embeddings from an earlier stage"
    rows = models.embeddings(tiny.base, text)
    poisoned = rows.clone()
    poisoned[3, 5] = float("nan")
    bodies = [
        lmi(text, 12),
        embedded(wire_tensor(rows)),
        embedded(saved(rows[None])),
        lmi(models.ids_of(text), 12),
        embedded(wire_tensor(rows), adapter_id="a"),
        embedded(wire_tensor(rows[:, :64])),
        embedded(wire_tensor(poisoned)),
    ]
    *same, adapted, narrow, nan = together([functools.partial(post, server, b) for b in bodies])
    assert [answer.ids for answer in same] == [models.reference(tiny.base, text, 12)] * 4
    assert adapted.ids == models.reference(tiny.base, text, 12, tiny.a)
    assert narrow.status == 400 and "64 wide" in narrow.error and "128" in narrow.error
    assert nan.status == 400 and "NaN" in nan.error
    completion = {"prompt": "", "prompt_embeds": saved(rows), "temperature": 0, "max_tokens": 12}
    choice = post(server, {**completion, "return_token_ids": True}).json["choices"][0]
    assert choice["token_ids"] == post(server, lmi(text, 12)).ids == same[0].ids


@engines
def test_a_logits_processor_sees_each_requests_own_information(server):
    texts = [f"I am request {index}" for index in range(16)]
    bodies = []
    for index, text in enumerate(texts):
        ids = [*text.encode(), models.EOS]
        force = wire_tensor(torch.tensor(ids)) if index % 2 else ids
        spelling = "custom_data" if index % 3 else "additional_information"
        bodies.append({**lmi("Who are you?", 40), spelling: {"force": force, "note": "x"}})
    answers = together([functools.partial(post, server, body) for body in bodies])
    assert [answer.text for answer in answers] == texts


@on("native-async-torch", "native-async-vllm")
def test_the_two_stage_example_runs(server, tiny):
    command = [sys.executable, djl.ROOT / "examples" / "two_stage.py", server.url, tiny.base]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "The same tokens: True" in output


@on("native-async-vllm")
def test_an_adapter_that_vllm_would_apply_only_in_part_is_refused(server, tiny):
    src = server.model_dir / "embedding"
    models.build_adapter(tiny.base, src, 1, target_modules=["embed_tokens", "q_proj"])
    refusal = server.http.post("/adapters", json={"name": "e", "src": str(src)})
    assert refusal.status_code == 400 and "embed_tokens" in refusal.json()["error"]
