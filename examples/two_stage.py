"""A first stage computes embeddings; the endpoint generates from them.

Usage: python examples/two_stage.py [URL [MODEL]]
"""

import base64
import sys
from typing import Any

import httpx
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

URL = sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:8080"
MODEL = sys.argv[2] if len(sys.argv) > 2 else "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "The capital of France is"


def first_stage(text: str) -> dict[str, Any]:
    """Look the tokens up. A real first stage would be a speech or vision encoder."""
    ids = AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt").input_ids[0]
    table = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).get_input_embeddings()
    rows = table(ids).detach().numpy()
    data = base64.b64encode(rows.tobytes()).decode()
    return {"data": data, "shape": list(rows.shape), "dtype": "float32"}


def second_stage(prompt: dict[str, Any]) -> dict[str, Any]:
    body = {
        **prompt,
        "additional_information": {"speaker": "narrator"},
        "parameters": {"max_new_tokens": 8, "do_sample": False, "details": True},
    }
    reply: dict[str, Any] = httpx.post(f"{URL}/invocations", json=body, timeout=60).json()
    if "error" in reply:
        sys.exit(reply["error"])
    return reply


if __name__ == "__main__":
    replies = [
        second_stage({"prompt_embeds": first_stage(PROMPT)}),
        second_stage({"inputs": PROMPT}),
    ]
    embedded, typed = ([token["id"] for token in one["details"]["tokens"]] for one in replies)
    print(f"From embeddings: {replies[0]['generated_text']!a}")
    print(f"The same tokens: {embedded == typed}")
