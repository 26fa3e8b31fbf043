"""A stand-in for TensorRT-LLM 1.2.1, written from its documented signatures and behaviour.

It generates with transformers, and keeps the quirks that a caller must survive. It is evidence
that Slotwise follows the documentation, not that it runs on a GPU.
"""

from tensorrt_llm.llmapi import LLM, SamplingParams

__all__ = ["LLM", "SamplingParams"]
__version__ = "1.2.1"
