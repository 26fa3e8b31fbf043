"""An adapter is applied whole or refused, whatever the family. The matrix tries all on vLLM."""

import importlib.util

import pytest

from tests.support.families import FAMILIES, check_family


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
async def test_on_torch(tmp_path, family):
    if family == "quantised" and not importlib.util.find_spec("compressed_tensors"):
        pytest.skip("compressed-tensors comes with vLLM, which is not installed")
    await check_family(tmp_path, "torch", family)


@pytest.mark.vllm
@pytest.mark.gpu_runner
@pytest.mark.long
async def test_on_vllm(tmp_path):
    await check_family(tmp_path, "vllm", "phi")
