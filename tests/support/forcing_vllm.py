"""The forcing processor as vLLM's worker loads it. A tensor arrives as its caller sent it."""

import base64

import numpy as np
from vllm.v1.sample.logits_processor import AdapterLogitsProcessor


class Force(AdapterLogitsProcessor):
    def is_argmax_invariant(self):
        return False

    def new_req_logits_processor(self, params):
        wanted = (params.extra_args or {}).get("force")
        if isinstance(wanted, dict):
            wanted = np.frombuffer(base64.b64decode(wanted["data"]), wanted["dtype"]).tolist()

        def force(generated, logits):
            if len(generated) < len(wanted):
                logits[int(wanted[len(generated)])] = 1e4
            return logits

        return force if wanted else None
