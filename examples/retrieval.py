"""Answers a question from documents: embed them, search, rerank, and then generate.

Start three servers, and give their addresses in this order:

    slotwise serve properties/embeddings --port 8081
    slotwise serve properties/rerank --port 8082
    slotwise serve properties/cpu --port 8080
    python examples/retrieval.py http://127.0.0.1:8081 http://127.0.0.1:8082 http://127.0.0.1:8080

Every call goes to /invocations, so the same bodies work under DJL and on SageMaker.
"""

import sys
from typing import Any

import httpx
import numpy as np

QUESTION = "How many days does a refund take?"
DOCUMENTS = [
    "Orders ship within two working days.",
    "Refunds are paid within 14 days of a return.",
    "Gift cards cannot be refunded.",
    "Our shop in Bergen opens at nine.",
    "Members collect one point for each euro.",
]


def invoke(url: str, body: dict[str, Any]) -> Any:
    response = httpx.post(f"{url}/invocations", json=body, timeout=120)
    response.raise_for_status()
    return response.json()


def main(embedder: str, reranker: str, generator: str) -> None:
    question, *documents = invoke(embedder, {"inputs": [QUESTION, *DOCUMENTS]})
    similarity = np.array(documents) @ question  # the vectors have length 1
    nearest = [DOCUMENTS[index] for index in np.argsort(-similarity)[:3]]

    ranked = invoke(reranker, {"query": QUESTION, "documents": nearest, "top_n": 1})
    source = nearest[ranked["results"][0]["index"]]
    print(f"Source: {source}")

    messages = [{"role": "user", "content": f"{source}\n\n{QUESTION}"}]
    reply = invoke(generator, {"messages": messages, "max_tokens": 24, "temperature": 0})
    print(f"Answer: {reply['choices'][0]['message']['content']}")


if __name__ == "__main__":
    main(*sys.argv[1:])
