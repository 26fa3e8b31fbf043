"""Runs the engine tests on a GPU, on whichever real engines are installed: `make test-gpu`."""

import importlib.util
import os
import subprocess
import sys

import torch

TESTS = [
    "tests/engines/test_contract.py",
    "tests/engines/test_promises.py",
    "tests/engines/test_families.py",
    "tests/engines/test_torch.py",
    "tests/trials/fuzz.py",
]


def main(arguments: list[str]) -> int:
    if not torch.cuda.is_available():
        sys.exit("torch sees no GPU here. On a CPU, run make test.")
    # vLLM's LoRA kernels do not take float32.
    variables = {"SLOTWISE_VLLM_DTYPE": "fp16", "SLOTWISE_FUZZ_MINUTES": "4"}
    # The tests' models have too few heads to be split over every GPU.
    variables["CUDA_VISIBLE_DEVICES"] = "0"
    marks = ["not (vllm or trtllm)"]
    if importlib.util.find_spec("vllm"):
        marks.append("vllm")
    if importlib.util.find_spec("tensorrt_llm"):
        marks.append("trtllm")
        variables["SLOTWISE_REAL_TRTLLM"] = "1"
    # A process for each engine, so that one has given the GPU back before the next starts.
    statuses = [
        subprocess.call(
            [sys.executable, "-m", "pytest", *TESTS, "-m", mark, *arguments],
            env={**variables, **os.environ},
        )
        for mark in marks
    ]
    return max(statuses)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
