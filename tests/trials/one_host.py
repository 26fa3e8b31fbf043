"""Pipeline parallelism on one host, which depends too much on vLLM's CPU build for every run.

pytest collects this file only when it is named, because its name does not start with test_.
"""

import pytest

from tests.support import models
from tests.support.client import lmi, post
from tests.support.servers import VLLM_ON_CPU, Server, write_model_dir

pytestmark = [pytest.mark.vllm, pytest.mark.slow]

TOKENS = 12
# A later pipeline stage gets its input buffer in the warm-up run, which vLLM's CPU worker skips
# unless it compiles the model. Tracing it once, with no code generation, is the cheapest way.
# With LoRA it never compiles, so these stages serve the base model alone.
WITH_WARM_UP = {"enforce_eager": "false", "compilation_config": '{"mode": 2, "backend": "eager"}'}
MAY_COMPILE = {"TORCH_COMPILE_DISABLE": "0"}


def test_two_pipeline_stages_give_the_reference_tokens(tiny, tmp_path):
    folder = write_model_dir(
        tmp_path,
        "async",
        model_id=tiny.base,
        pipeline_parallel_degree=2,
        **{**VLLM_ON_CPU, **WITH_WARM_UP},
    )
    with Server(folder, "native", env=MAY_COMPILE) as server:
        answer = post(server, lmi("Two stages", TOKENS))
        assert answer.ids == models.reference(tiny.base, "Two stages", TOKENS)
