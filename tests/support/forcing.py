"""Logits processors that make a model say the token ids in its request's `force`."""

MODEL_PY = """
import slotwise

@slotwise.logits_processor
def force(generated, logits):
    wanted = slotwise.current_request().additional_information.get("force", ())
    if len(generated) < len(wanted):
        logits[int(wanted[len(generated)])] = 1e4
    return logits
"""
FOR_VLLM = "tests.support.forcing_vllm:Force"
