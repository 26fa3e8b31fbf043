"""An option.model_id that is a PEFT folder."""

import pytest

from slotwise.common.errors import LoadError, RequestError
from tests.support import models
from tests.support.client import lmi
from tests.support.deployments import deploy


@pytest.mark.slow
async def test_every_request_gets_pefts_tokens(tiny, tmp_path):
    adapter = models.build_adapter(tiny.base, tmp_path / "peft", 7, r=32)
    expected = models.reference(tiny.base, "Hi", 8, adapter)
    assert expected != models.reference(tiny.base, "Hi", 8)
    async with deploy(tmp_path / "model", "torch", adapter, {}) as local:
        with pytest.raises(RequestError):
            await local.adapters.unregister("lmi")
        for choice in ({}, {"model": "my-endpoint"}, {"adapter_id": ""}):
            assert (await local.ask(lmi("Hi", **choice))).ids == expected
        assert (await local.ask(lmi("Hi", adapter_id="other"))).status == 404


@pytest.mark.parametrize(
    ("config", "options", "message"),
    [
        ({"use_dora": True}, {}, "unusable.*no lora_magnitude_vector"),
        ({"base_model_name_or_path": None}, {}, "does not name its base"),
        ({}, {"enable_lora": "true"}, "other adapters cannot be served"),
    ],
)
async def test_the_base_model_never_answers_in_its_place(
    local, tiny, tmp_path, config, options, message
):
    adapter = models.altered(tiny.a, tmp_path / "peft", **config)
    with pytest.raises(LoadError, match=message):
        async with local(model_id=adapter, **options):
            pass
