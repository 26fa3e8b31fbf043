"""The forcing processor as vLLM's worker loads it. A tensor arrives as its caller sent it."""

import base64
import os

import numpy as np


def _wanted(params):
    wanted = (params.extra_args or {}).get("force") or []
    if isinstance(wanted, dict):
        return np.frombuffer(base64.b64decode(wanted["data"]), wanted["dtype"]).tolist()
    return wanted


if os.environ.get("VLLM_USE_V2_MODEL_RUNNER") == "1":
    from vllm.v1.worker.gpu.sample.logits_processor.interface import LogitsProcessor

    class ForceOnGpuRunner(LogitsProcessor):
        def __init__(self, vllm_config, req_states):
            self._states, self._wanted = req_states, {}

        def add_request(self, req_idx, sampling_params):
            self._wanted[req_idx] = _wanted(sampling_params)
            return bool(self._wanted[req_idx])

        def apply(self, logits, ctx):
            for row, slot in enumerate(ctx.expanded_idx_mapping.tolist()):
                generated = int(ctx.pos[row]) + 1 - int(self._states.prompt_len.np[slot])
                wanted = self._wanted.get(slot, ())
                if 0 <= generated < len(wanted):
                    logits[row, int(wanted[generated])] += 1e4
            return logits

else:
    from vllm.v1.sample.logits_processor import AdapterLogitsProcessor

    class Force(AdapterLogitsProcessor):
        def is_argmax_invariant(self):
            return False

        def new_req_logits_processor(self, params):
            wanted = _wanted(params)

            def force(generated, logits):
                if len(generated) < len(wanted):
                    logits[int(wanted[len(generated)])] += (
                        1e4  # what a constraint has masked stays so
                    )
                return logits

            return force if wanted else None
