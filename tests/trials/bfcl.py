"""The calls that Slotwise returns, beside the same model's raw text, on a sample of BFCL."""

import json
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support import servers

pytestmark = pytest.mark.timeout(3600)

MODEL = "ibm-granite/granite-4.0-350m"
MAX_TOKENS = 256
BATCH = 10


def run_bfcl(folder, *arguments, given=None):
    python = Path(os.environ["SLOTWISE_BFCL"], "bin", "python")
    command = [python, Path(__file__).with_name("bfcl_suite.py"), *arguments]
    # A handler makes a client, which needs a key, though it only decodes here.
    environment = {"BFCL_PROJECT_ROOT": str(folder), "OPENAI_API_KEY": "made-up-key"}
    printed = subprocess.check_output(command, input=json.dumps(given).encode(), env=environment)
    return json.loads(printed)


def served_calls(folder, chats):
    """Return each chat's calls, in the form that BFCL's OpenAI handler decodes."""
    options = {"model_id": MODEL, "llm_engine": "torch", "dtype": "fp32", "max_model_len": 2048}
    servers.write_model_dir(folder, "async", **options)

    def ask(chat):
        body = {**chat, "temperature": 0, "max_tokens": MAX_TOKENS}
        reply = server.http.post("/v1/chat/completions", json=body, timeout=None)
        assert reply.status_code == 200, reply.text
        calls = reply.json()["choices"][0]["message"].get("tool_calls") or []
        return [{call["function"]["name"]: call["function"]["arguments"]} for call in calls]

    with servers.Server(folder, "native") as server, ThreadPoolExecutor(len(chats)) as pool:
        return dict(zip(chats, pool.map(ask, chats.values()), strict=True))


def raw_texts(chats):
    tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    prompts = {
        name: tokenizer.apply_chat_template(
            chat["messages"], tools=chat["tools"], add_generation_prompt=True, tokenize=False
        )
        for name, chat in chats.items()
    }
    # Parallel calls are long, so a batch of one kind and of like prompts wastes the least.
    order = sorted(prompts, key=lambda name: ("parallel" in name, len(prompts[name])))
    texts = {}
    for start in range(0, len(order), BATCH):
        names = order[start : start + BATCH]
        batch = [prompts[name] for name in names]
        inputs = tokenizer(batch, padding=True, add_special_tokens=False, return_tensors="pt")
        made = model.generate(**inputs, do_sample=False, max_new_tokens=MAX_TOKENS)
        new = made[:, inputs.input_ids.shape[1] :]
        texts.update(zip(names, tokenizer.batch_decode(new), strict=True))
    return texts


def test_served_calls_score_as_well_as_the_raw_text(tmp_path):
    chats = run_bfcl(tmp_path, "sample")
    answers = {"raw": raw_texts(chats)}
    (tmp_path / "raw.json").write_text(json.dumps(answers["raw"], indent=1))
    answers["served"] = served_calls(tmp_path / "model", chats)
    verdicts = run_bfcl(tmp_path, "score", MODEL, given=answers)
    served, raw = verdicts["served"], verdicts["raw"]
    for name in chats:
        if served[name] != raw[name]:
            print(f"{name} differs\n  {served[name]}\n  {raw[name]}\n  {answers['raw'][name]!r}")
    right = {source: sum(v["right"] for v in verdicts[source].values()) for source in verdicts}
    print(f"Right, of {len(chats)} cases: {right}")
    assert right["served"] >= right["raw"] > 0
