"""A stand-in for TensorRT-LLM 1.0 to 1.3, written from its published signatures and behaviour.

It generates with transformers, and keeps the faults that a caller must survive. It is evidence
that Slotwise follows the documentation, not that it runs on a GPU. It imitates the release in
`__version__`, which SLOTWISE_TRTLLM_VERSION sets.
"""

import os

from tensorrt_llm.llmapi import LLM, SamplingParams

__all__ = ["LLM", "SamplingParams"]
__version__ = os.environ.get("SLOTWISE_TRTLLM_VERSION", "1.3.0")
