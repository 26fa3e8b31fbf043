"""Logits processors that make a model say the token ids in its request's `force`."""

import os

MODEL_PY = """
import slotwise

@slotwise.logits_processor
def force(generated, logits):
    wanted = slotwise.current_request().additional_information.get("force", ())
    if len(generated) < len(wanted):
        logits[int(wanted[len(generated)])] = 1e4
    return logits
"""
# Each time that its sequence enters the engine, it prefers the next of `parts`.
IN_PARTS = """
import slotwise

@slotwise.logits_processor
def follow(generated, logits):
    data = slotwise.current_request().additional_information
    if not generated:
        data["part"] = data.get("part", -1) + 1
    wanted = [*data["parts"][data["part"]].encode(), 257]
    logits[wanted[min(len(generated), len(wanted) - 1)]] += 1000
    return logits
"""
# vLLM's two model runners have different interfaces for a processor.
_CLASS = "ForceOnGpuRunner" if os.environ.get("VLLM_USE_V2_MODEL_RUNNER") == "1" else "Force"
FOR_VLLM = f"tests.support.forcing_vllm:{_CLASS}"
