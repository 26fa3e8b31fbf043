"""The plugin beside plain `vllm serve`, each started with the same command."""

import contextlib
import json
import re
from pathlib import Path

import numpy as np
import pytest

from tests.support import models, vllm_traffic
from tests.support.client import ATTRIBUTES, post
from tests.support.plugin import plugin_server
from tests.support.servers import all_ready, vllm_serve

pytestmark = [pytest.mark.vllm, pytest.mark.long]

CLIP = Path(__file__).parents[1] / "support" / "hello.wav"  # spoken by eSpeak NG
TRANSCRIPTIONS = "/v1/audio/transcriptions"
TEMPLATE = (
    "{{ greeting }}{{ tools | tojson if tools }}"
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}"
    "{% for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}{% endfor %}"
    "{{ '[go]' if add_generation_prompt }}"
)


@contextlib.contextmanager
def plain_and_plugged(model, folder, *flags):
    variables = {"VLLM_PLUGINS": "slotwise", "SAGEMAKER_MODEL_PATH": str(folder)}
    servers = [vllm_serve(model, folder, *flags, env=env) for env in (None, variables)]
    with all_ready(servers):
        yield servers


@pytest.fixture(scope="module")
def pair(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("pair")
    (folder / "chat.jinja").write_text(TEMPLATE)
    (folder / "stamping.py").write_text(
        "async def stamp(request, call_next):\n"
        "    reply = await call_next(request)\n"
        "    reply.headers['x-stamp'] = 'seen'\n"
        "    return reply\n"
    )
    config = {
        "served-model-name": ["base", "second"],
        "chat-template": str(folder / "chat.jinja"),
        "enable-auto-tool-choice": True,
        "tool-call-parser": "hermes",
        "enable-lora": True,
        "max-loras": 3,
        "max-num-seqs": 8,
    }
    (folder / "flags.yaml").write_text(json.dumps(config))
    flags = ["--config", str(folder / "flags.yaml"), "--lora-modules", f"a={tiny.a}", f"b={tiny.b}"]
    flags += ["--middleware", "stamping.stamp", "--root-path", "/p"]
    # On a CPU, plain vLLM dies of a seeded request whose prompt takes more than one step.
    flags += ["--max_num_batched_tokens", "4096"]
    with plain_and_plugged(tiny.base, folder, *flags) as servers:
        yield servers


def is_listed(body):
    """Say whether the migration page gives a reason for the replies to this body to differ."""
    return (
        body.get("model") in ("a", "b", "other")  # /invocations of vLLM ignores it
        or body.get("add_generation_prompt") is False  # the reply's role
        or ("structured_outputs" in body and "messages" in body)  # the second end token
    )


def line_numbers(report):
    spans = re.findall(r"(\d+)(?:-(\d+))?", " ".join(re.findall(r"\.jsonl:(.*)", report)))
    return {n for first, last in spans for n in range(int(first), int(last or first) + 1)}


def test_vllms_traffic_replays(pair, run, tmp_path):
    plain, plugged = pair
    requests = tmp_path / "requests.jsonl"
    bodies = vllm_traffic.ANSWERED + vllm_traffic.REFUSED
    requests.write_text("\n".join(map(json.dumps, bodies)))
    replay = run("replay", requests, plugged.url, "--against", plain.url)
    differing = line_numbers(replay.out.partition("Refused by both")[0])
    assert differing <= {n for n, body in enumerate(bodies, 1) if is_listed(body)}, replay.out
    same = re.search(r"The same:\s+(\d+)", replay.out)
    assert int(same[1]) >= 100, replay.out


def test_the_differences_are_those_that_the_migration_page_lists(pair):
    plain, plugged = pair
    for body in filter(is_listed, vllm_traffic.ANSWERED):
        if not body.get("stream"):
            path = "/v1/completions" if "prompt" in body else "/v1/chat/completions"
            theirs = post(plain, body, path=path).json["choices"][0]
            ours = post(plugged, body).json["choices"][0]
            assert ours["finish_reason"] == theirs["finish_reason"]
            assert ours.get("text") == theirs.get("text")
            assert ours.get("message", {}).get("content") == theirs.get("message", {}).get(
                "content"
            )


def test_the_template_the_root_path_and_middleware_keep_their_meaning(pair):
    chat = {"messages": [{"role": "user", "content": "Hi"}]}
    for server in pair:
        for path in ("/tokenize", "/p/tokenize"):
            answer = post(server, chat, path=path)
            assert bytes(answer.json["tokens"]) == b"[user]Hi[go]"
            assert answer.headers["x-stamp"] == "seen"
        assert server.http.get("/ping").status_code == 200
    assert "slotwise_" in pair[1].http.get("/metrics").text


def test_whisper_transcribes_through_invocations(tmp_path):
    form = {"files": {"file": CLIP.read_bytes()}, "data": {"language": "en", "temperature": "0"}}
    flags = ["--max_model_len", "448", "--max_num_batched_tokens", "2048", "--max-num-seqs", "2"]
    flags += ["--kv_cache_memory_bytes", str(256 << 20)]
    with plain_and_plugged("openai/whisper-tiny", tmp_path, *flags) as (plain, plugged):
        expected = plain.http.post(TRANSCRIPTIONS, **form).json()
        assert "how are you" in expected["text"].lower()
        routed = {ATTRIBUTES: f"route={TRANSCRIPTIONS}"}
        assert plugged.http.post("/invocations", headers=routed, **form).json() == expected
        assert plugged.http.post(TRANSCRIPTIONS, **form).json() == expected
        broken = plugged.http.post("/invocations", headers=routed, files={"file": b"not a clip"})
        assert broken.status_code == 400
        text = post(plugged, {"prompt": "Hi"})
        assert text.status == 404 and f"route={TRANSCRIPTIONS}" in text.error


def test_an_embedding_model_needs_no_option(tmp_path):
    from sentence_transformers import SentenceTransformer

    texts = ["Oslo is the capital of Norway.", "Hi"]
    with plugin_server(models.MINILM, tmp_path) as server:
        for path in ("/v1/embeddings", "/invocations"):
            answer = post(server, {"input": texts}, path=path)
            assert answer.status == 200 and "x-request-id" in answer.headers, answer
            vectors = [item["embedding"] for item in answer.json["data"]]
            expected = SentenceTransformer(models.MINILM, device="cpu").encode(texts)
            np.testing.assert_allclose(vectors, expected, atol=1e-3)
