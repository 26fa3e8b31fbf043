import argparse
import os
import tempfile
from pathlib import Path

from tests.support import djl

os.environ.update(djl.NO_CALLS_HOME)
# vLLM's core then runs the model itself, as on one GPU, and no process spins while it waits.
os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"

from benchmarks import (
    costs,
    embeddings,
    fairness,
    growth,
    handler_cost,
    on_torch,
    on_vllm,
    torch_cases,
)

# Each with its default number of rounds.
BENCHMARKS = {
    "handler": (handler_cost.run, 3),
    "growth": (growth.run, 3),
    "costs": (costs.run, 5),
    "djl": (on_vllm.under_djl, 3),
    "native": (on_vllm.native, 7),
    "chats": (on_vllm.chats, 5),
    "torch": (on_torch.run, 3),
    "torch_cases": (torch_cases.run, 5),
    "embeddings": (embeddings.run, 7),
    "fairness": (fairness.run, 21),
}

parser = argparse.ArgumentParser(prog="make bench")
parser.add_argument("only", nargs="?", choices=BENCHMARKS)
parser.add_argument("--rounds", type=int)
arguments = parser.parse_args()
for name, (run, rounds) in BENCHMARKS.items():
    if arguments.only in (None, name):
        with tempfile.TemporaryDirectory() as folder:
            run(Path(folder), arguments.rounds or rounds)
