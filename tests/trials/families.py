"""Every family on vLLM, which takes most of a minute to start each."""

import pytest

from tests.support.families import FAMILIES, check_family


@pytest.mark.vllm
@pytest.mark.parametrize("family", FAMILIES)
async def test_an_adapter_is_applied_whole_or_refused(tmp_path, family):
    await check_family(tmp_path, "vllm", family)
