"""Real embedding and reranking models, beside sentence-transformers."""

import functools
import subprocess
import sys

import numpy as np
import openai
import pytest

from tests.servers.conftest import deployment
from tests.support import djl, models
from tests.support.client import post, together
from tests.support.servers import POOLING_ON_CPU, Server, all_ready, write_model_dir

TEXTS = [
    "Oslo is the capital of Norway.",
    "Hi",
    "The fjords were carved by glaciers over many thousands of years. " * 9,
    "Zwölf BOXKÄMPFER jagen Viktor",
    "A recipe for bread needs flour, water, salt and yeast, and a good deal of patience.",
    "",
]
LONG, QUERY = "Norway has a long coast. " * 200, "What is the capital of Norway?"
WHERE = [
    deployment("native", "async", "torch", long=True),
    deployment("djl", "async", "torch"),
    deployment("native", "async", "vllm", long=True),
]


def near(got, expected):
    np.testing.assert_allclose(got, expected, atol=1e-3, rtol=0)


def serve(folder, where, task, model):
    host, mode, engine = where
    options = {"llm_engine": engine, **(POOLING_ON_CPU if engine == "vllm" else {})}
    return Server(write_model_dir(folder, mode, task=task, model_id=model, **options), host)


@pytest.mark.parametrize("where", WHERE)
def test_embeddings(tmp_path, where):
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(models.MINILM, device="cpu")
    expected, token_ids = model.encode([*TEXTS, LONG]), model.tokenizer(TEXTS)["input_ids"]
    with serve(tmp_path, where, "text-embedding", models.MINILM) as server:
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)
        if server.host == "djl":  # it has no such route, and /invocations takes any path below it
            client = client.with_options(base_url=f"{server.url}/invocations")
        embed = functools.partial(client.embeddings.create, model="lmi")
        sdk, by_ids, lmi, one, too_long, foreign = together(
            [
                lambda: embed(input=TEXTS),
                lambda: embed(input=token_ids, encoding_format="float"),
                lambda: post(server, {"inputs": [*TEXTS, LONG], "truncate": True}),
                lambda: post(server, {"inputs": TEXTS[0]}),
                lambda: post(server, {"inputs": ["Hi", LONG]}),
                lambda: post(server, {"input": [[15339, 1917]]}),  # tiktoken's "hello world"
            ]
        )
        short = embed(input=TEXTS[0], dimensions=32).data[0].embedding
    for reply in (sdk, by_ids):
        near([item.embedding for item in reply.data], expected[:-1])
        assert [item.index for item in reply.data] == list(range(len(TEXTS)))
        assert reply.usage.prompt_tokens == sum(map(len, token_ids))
    near(lmi.json, expected)
    near(one.json, expected[:1])
    near(short, expected[0, :32] / np.linalg.norm(expected[0, :32]))
    assert too_long.status == 400 and "inputs[1] is 1202 tokens long" in too_long.error
    assert foreign.status == 400 and "check_embedding_ctx_length=False" in foreign.error


@pytest.mark.parametrize(
    "where",
    [deployment("native", "async", "torch"), deployment("djl", "rolling", "vllm", long=True)],
)
def test_reranking(tmp_path, where):
    from sentence_transformers import CrossEncoder

    documents = [*TEXTS[:-1], LONG]
    expected = CrossEncoder(models.RERANKER, device="cpu").predict([(QUERY, d) for d in documents])
    path = "/v1/rerank" if where[0] == "native" else "/invocations"
    body = {"query": QUERY, "documents": documents, "truncate": True}
    pairs = [{"key": QUERY, "value": document} for document in documents[:-1]]
    with serve(tmp_path, where, "rerank", models.RERANKER) as server:
        ranked, top, lmi, too_long = together(
            [
                lambda: post(server, body, path=path),
                lambda: post(server, {**body, "top_n": 2, "use_activation": True}, path=path),
                lambda: post(server, {"inputs": pairs}),
                lambda: post(server, {**body, "truncate": False}, path=path),
            ]
        )
    order = np.argsort(-expected)
    assert [result["index"] for result in ranked.json["results"]] == list(order)
    near([result["relevance_score"] for result in ranked.json["results"]], expected[order])
    chances = 1 / (1 + np.exp(-expected[order][:2]))
    near([result["relevance_score"] for result in top.json["results"]], chances)
    assert top.json["results"][0]["document"] == {"text": TEXTS[0]}
    near(lmi.json, expected[:-1, None])
    assert too_long.status == 400 and "documents[5]" in too_long.error


@pytest.mark.slow
@pytest.mark.long
def test_the_retrieval_example():
    command = [sys.executable, djl.ROOT / "examples" / "retrieval.py"]
    profiles = [djl.ROOT / "properties" / name for name in ("embeddings", "rerank", "cpu")]
    env = {"OPTION_LLM_ENGINE": "torch"}
    servers = [Server(profile, "native", env=env) for profile in profiles]
    with all_ready(servers):
        result = subprocess.run(
            [*command, *(s.url for s in servers)], capture_output=True, text=True
        )
    assert result.returncode == 0, result.stderr
    source, answer = result.stdout.splitlines()[:2]
    assert source == "Source: Refunds are paid within 14 days of a return."
    assert "14" in answer
