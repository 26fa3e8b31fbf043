"""A reply says which weights it ran on."""

import shutil

import pytest

from slotwise.common.logs import log
from tests.support.client import lmi
from tests.support.local import until
from tests.support.s3 import archive

RECORDING = """
import pathlib, slotwise

@slotwise.on_finish
def bill(usage):
    pathlib.Path(__file__).with_name("billed").write_text(usage.adapter_version)
"""


async def version(service, name):
    return (await service.ask(lmi("x", adapter_id=name))).attributes.get("adapter_version")


async def test_the_same_files_have_one_version_under_any_name(local, tiny, tmp_path):
    (tmp_path / "store").mkdir()
    (tmp_path / "store" / "packed.tar.gz").write_bytes(archive(tiny.a))
    noted = shutil.copytree(tiny.a, tmp_path / "store" / "noted")
    (noted / "README.md").write_text("Trained on Tuesday")
    async with local(adapters={"a": tiny.a, "b": tiny.b}) as service:
        first, second = await version(service, "a"), await version(service, "b")
        assert first != second and await version(service, "") is None
        both = await service.ask({**lmi(["x", "y"]), "adapters": ["b", "a"]})
        assert both.attributes["adapter_version"] == f"{second},{first}"
    async with local(adapter_store=tmp_path / "store", adapter_store_refresh=0.05) as service:
        assert [await version(service, name) for name in ("packed", "noted")] == [first, first]


@pytest.mark.parametrize("file", ["adapter_config.json", "chat_template.jinja"])
async def test_another_config_or_template_is_another_version(local, tiny, tmp_path, file):
    changed = shutil.copytree(tiny.a, tmp_path / "changed")
    config = (tiny.a / "adapter_config.json").read_text().replace(": 11", ": 12")
    (changed / file).write_text(config if file.endswith("json") else "{{ messages }}")
    async with local(adapters={"a": tiny.a, "changed": changed}) as service:
        assert await version(service, "a") != await version(service, "changed")


async def test_a_request_that_outlives_a_replacement_names_the_old_version(
    local, tiny, monkeypatch
):
    facts = []
    monkeypatch.setattr(log, "info", lambda *_, extra=None: extra and facts.append(extra["facts"]))
    async with local(adapters={"a": tiny.a}, model_py=RECORDING) as service:
        billed, old = service.service.settings.model_dir / "billed", await version(service, "a")
        slow = lmi("x" * 60, 80, True, adapter_id="a", additional_information={"pause": 0.03})
        running = await service.begun(slow)
        await service.adapters.update("a", str(tiny.b))
        assert await version(service, "a") != old and not running.done()
        answer = await running
        assert answer.text.startswith("11:") and answer.attributes["adapter_version"] == old
        await until(lambda: billed.read_text() == old)
    assert facts[-1]["adapter_version"] == old
