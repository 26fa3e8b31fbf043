"""Chooses between the TensorRT-LLM double and, with SLOTWISE_REAL_TRTLLM=1, the real thing."""

import os

from tests.support.djl import ROOT

REAL = bool(os.environ.get("SLOTWISE_REAL_TRTLLM"))
DOUBLE = ROOT / "tests" / "trtllm_double"
VARIABLES = {} if REAL else {"PYTHONPATH": f"{ROOT}{os.pathsep}{DOUBLE}"}
OPTIONS = {
    "llm_engine": "trtllm",
    "backend": "pytorch",
    "dtype": os.environ.get("SLOTWISE_TRTLLM_DTYPE", "fp32"),
    "tensor_parallel_degree": 1,
    "max_seq_len": 512,
    "kv_cache_free_gpu_mem_fraction": 0.1,
    "guided_decoding_backend": "xgrammar",
}
