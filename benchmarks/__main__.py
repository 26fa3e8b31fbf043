import argparse
import functools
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
    isolation,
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
    "plugin": (on_vllm.plugin, 7),
    "chats": (on_vllm.chats, 5),
    "torch": (on_torch.run, 3),
    "torch_cases": (torch_cases.run, 5),
    "embeddings": (embeddings.run, 7),
    "fairness": (fairness.run, 21),
    "isolation": (isolation.run, 21),
    "pausing": (fairness.pausing, 5),
}

parser = argparse.ArgumentParser(prog="make bench")
what = parser.add_mutually_exclusive_group()
what.add_argument("only", nargs="?", choices=BENCHMARKS)
what.add_argument("--against", type=Path, help="compare this tree with another checkout")
parser.add_argument("--rounds", type=int)
arguments = parser.parse_args()
if arguments.against:
    chosen = [(functools.partial(on_vllm.against, arguments.against), 15)]
elif arguments.only:
    chosen = [BENCHMARKS[arguments.only]]
else:
    chosen = list(BENCHMARKS.values())
for run, rounds in chosen:
    with tempfile.TemporaryDirectory() as folder:
        run(Path(folder), arguments.rounds or rounds)
