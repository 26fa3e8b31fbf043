"""Live changes outlast the native host's process."""

import json
import shutil

import pytest

from slotwise.adapters.lasting import LastingChanges
from slotwise.common.errors import LoadError, RequestError
from tests.support.client import lmi
from tests.support.local import serving
from tests.support.servers import write_model_dir


@pytest.fixture
def folder(tiny, tmp_path):
    options = {"model_id": tiny.base, "llm_engine": "torch"}
    return write_model_dir(tmp_path / "model", "async", adapters={"own": tiny.a}, **options)


@pytest.fixture
def start(folder):
    return lambda: serving(folder, lasting=LastingChanges(folder))


async def answers(service, *names):
    got = [await service.ask(lmi("x", adapter_id=name)) for name in names]
    return [answer.text if answer.status == 200 else answer.status for answer in got]


def overwrite(folder, source):
    shutil.copytree(source, folder, dirs_exist_ok=True)


async def test_each_kind_of_change_lasts_without_its_source(start, tiny, tmp_path):
    staged = shutil.copytree(tiny.b, tmp_path / "staged")
    async with start() as service:
        await service.adapters.update("own", str(staged))
        await service.adapters.register("new", str(tiny.c))
        await service.adapters.update("new", pin=True)
        await service.adapters.register("brief", str(tiny.c))
        await service.adapters.unregister("brief")
        version = service.adapters.entries["own"].version
    shutil.rmtree(staged)
    async with start() as service:
        assert await answers(service, "own", "new", "brief") == ["22:x", "33:x", 404]
        assert service.adapters.entries["own"].version == version
        assert service.adapters.entries["new"].pin
        await service.adapters.unregister("own")
    async with start() as service:
        assert await answers(service, "own", "new") == [404, "33:x"]


async def test_a_refused_update_is_not_kept(start, tiny, tmp_path):
    staged = shutil.copytree(tiny.b, tmp_path / "staged")
    async with start() as service:
        await service.adapters.update("own", str(staged))
        (staged / "adapter_model.safetensors").write_bytes(b"half")
        with pytest.raises(RequestError):
            await service.adapters.update("own")
    async with start() as service:
        assert await answers(service, "own") == ["22:x"]


async def test_lost_weights_fail_by_name_and_no_others_answer(start, folder, tiny, tmp_path):
    staged = shutil.copytree(tiny.b, tmp_path / "staged")
    async with start() as service:
        await service.adapters.update("own", str(staged))
    (copy,) = (LastingChanges(folder).folder / "copies").iterdir()
    overwrite(copy, tiny.a)
    async with start() as service:
        assert await answers(service, "own") == ["22:x"]  # its source still has that version
    overwrite(staged, tiny.c)
    async with start() as service:
        failed = await service.ask(lmi("x", adapter_id="own"))
        assert failed.status == 424 and "own" in failed.error and "is lost" in failed.error
        await service.adapters.update("own")
    async with start() as service:
        assert await answers(service, "own") == ["33:x"]


@pytest.mark.parametrize("is_removed", [False, True])
async def test_newer_files_in_the_model_directory_end_a_change(start, folder, tiny, is_removed):
    async with start() as service:
        await service.adapters.update("own", str(tiny.b))
        if is_removed:
            await service.adapters.unregister("own")
    overwrite(folder / "adapters" / "own", tiny.a)  # deployed again, and the same
    async with start() as service:
        assert await answers(service, "own") == [404 if is_removed else "22:x"]
    overwrite(folder / "adapters" / "own", tiny.c)
    async with start() as service:
        assert await answers(service, "own") == ["33:x"]


async def test_a_client_may_repeat_its_registrations_after_a_restart(start, tiny):
    for _ in range(2):
        async with start() as service:
            await service.adapters.register("new", str(tiny.b))
            with pytest.raises(RequestError, match="already registered"):
                await service.adapters.register("new", str(tiny.b))


async def test_a_change_that_cannot_be_saved_is_not_made(start, tiny, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "file"))
    async with start() as service:
        registry = service.adapters
        for change in (
            registry.update("own", str(tiny.b)),
            registry.update("own", pin=True),
            registry.register("new", str(tiny.b)),
            registry.unregister("own"),
        ):
            with pytest.raises(RequestError, match="XDG_STATE_HOME") as refusal:
                await change
            assert refusal.value.status == 503
        assert await answers(service, "own", "new") == ["11:x", 404]


@pytest.mark.parametrize("content", ["", "[]", '{"format": 2}', '{"format": 1, "changes": 3}'])
async def test_an_unreadable_record_stops_the_start_until_it_is_forgotten(
    start, folder, tiny, run, content
):
    async with start() as service:
        await service.adapters.update("own", str(tiny.b))
    (LastingChanges(folder).folder / "changes.json").write_text(content)
    with pytest.raises(LoadError, match="adapters forget"):
        async with start():
            pass
    assert run("adapters", "forget", folder).code == 0
    async with start() as service:
        assert await answers(service, "own") == ["11:x"]


async def test_a_record_of_format_1_opens(start, folder, tiny):
    async with serving(folder) as service:
        version = service.adapters.entries["own"].version
    state = LastingChanges(folder).folder
    shutil.copytree(tiny.a, state / "copies" / "0a")
    saved = {"src": "/gone", "pin": False, "preload": True, "fingerprint": "", "folder": "0a"}
    changes = {
        "kept": {"adapter": {**saved, "version": version}, "own_version": None},
        "own": {"adapter": None, "own_version": version},
    }
    record = {"format": 1, "model_dir": str(folder), "changes": changes}
    (state / "changes.json").write_text(json.dumps(record))
    async with start() as service:
        assert await answers(service, "kept", "own") == ["11:x", 404]


@pytest.mark.parametrize("name", ["adapter_config.json", "adapter_model.safetensors"])
async def test_a_half_copied_model_directory_ends_no_change(start, folder, tiny, name):
    async with start() as service:
        await service.adapters.update("own", str(tiny.b))
    file = folder / "adapters" / "own" / name
    file.write_bytes(file.read_bytes()[:100])
    async with start() as service:
        assert await answers(service, "own") == ["22:x"]


async def test_an_update_saves_the_weights_after_tmpdir_was_cleaned(start, folder):
    async with start() as service:
        (service.adapters.entries["own"].adapter.path / "adapter_model.safetensors").unlink()
        await service.adapters.update("own", pin=True)
    (folder / "adapters" / "own" / "adapter_model.safetensors").unlink()
    async with start() as service:
        assert await answers(service, "own") == ["11:x"]


async def test_changes_that_cannot_serve_without_lora_are_named(start, folder, tiny, capsys):
    async with start() as service:
        await service.adapters.register("new", str(tiny.b))
    shutil.rmtree(folder / "adapters")
    async with start():
        assert "the live adapters new are not served" in "".join(capsys.readouterr())
