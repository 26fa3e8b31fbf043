"""Adapters that are fetched on their first request, through real boto3 from moto's S3."""

import asyncio
import shutil
import tarfile
import threading
import uuid

import pytest

from slotwise.common import s3
from tests.support import models
from tests.support.client import lmi
from tests.support.local import until
from tests.support.s3 import archive

HOOK = "import slotwise\n@slotwise.on_request\ndef f(body): return {**body, 'inputs': 'hooked'}"


@pytest.fixture
def prefix():
    return uuid.uuid4().hex


@pytest.fixture
def stored(local, bucket, prefix):
    return lambda **options: local(adapter_store=f"s3://{bucket.name}/{prefix}/", **options)


@pytest.fixture
def calls(monkeypatch):
    """List the key of each call to S3. A download waits while `calls.open` is clear."""

    class Calls(list):
        open = threading.Event()

    def download(bucket, item, target):
        made.append(item.key)
        made.open.wait(30)
        real_download(bucket, item, target)

    def list_objects(bucket, prefix, **options):
        made.append(prefix)
        return real_list(bucket, prefix, **options)

    made, real_download, real_list = Calls(), s3.download, s3.list_objects
    made.open.set()
    monkeypatch.setattr(s3, "download", download)
    monkeypatch.setattr(s3, "list_objects", list_objects)
    yield made
    made.open.set()


def ask(service, name):
    return service.ask(lmi("x", 20, adapter_id=name))


async def becomes(service, name, expected):
    for _ in range(1000):
        answer = await ask(service, name)
        if expected == (answer.text if answer.status == 200 else answer.status):
            return
        await asyncio.sleep(0.01)
    raise AssertionError(answer)


async def test_a_name_is_fetched_once_however_many_ask(stored, bucket, prefix, tiny, calls):
    bucket.put_folder(f"{prefix}/plain", tiny.a)
    bucket.put(f"{prefix}/plain/optimizer.pt", b"not needed")
    bucket.put(f"{prefix}/packed.tar.gz", archive(tiny.b))
    bucket.put(f"{prefix}/nested.tar.gz", archive(tiny.c, "./run-3/final/"))
    async with stored() as service:
        answers = await asyncio.gather(
            *(ask(service, n) for n in ["plain", "packed", "nested"] * 20)
        )
        chat = await service.ask({"model": "packed", "prompt": "x"})
    assert [answer.text for answer in answers] == ["11:x", "22:x", "33:x"] * 20
    assert chat.json["choices"][0]["text"] == "22:x"
    assert calls.count(f"{prefix}/plain/adapter_model.safetensors") == 1
    assert calls.count(f"{prefix}/packed.tar.gz") == 2  # one listing, one download
    assert not any("optimizer" in key for key in calls)


async def test_a_miss_is_a_404_that_is_remembered_briefly(stored, bucket, prefix, tiny, calls):
    async with stored() as service:
        assert [(await ask(service, "late")).status for _ in range(5)] == [404] * 5
        assert (await service.ask({"model": "late", "prompt": "x"})).status == 404
        assert len(calls) == 3  # for an alias, a folder and an archive
    async with stored(adapter_store_refresh=0.1) as service:
        assert (await ask(service, "late")).status == 404
        bucket.put_folder(f"{prefix}/late", tiny.a)
        await becomes(service, "late", "11:x")


async def test_a_name_never_leads_out_of_the_store(local, stored, tiny, tmp_path, calls):
    names = ["../secret", "..", ".", "a/../../secret", "/etc", "a/", "a\\b", "a\0"]
    async with stored() as service:
        assert {(await ask(service, name)).status for name in names} == {404}
    assert not calls
    shutil.copytree(tiny.a, tmp_path / "secret")
    shutil.copytree(tiny.b, tmp_path / "store" / "fine")
    (tmp_path / "store" / "link").symlink_to(tmp_path / "secret")
    (tmp_path / "store" / "packed.tar.gz").write_bytes(archive(tiny.c))
    async with local(adapter_store=tmp_path / "store") as service:
        assert {(await ask(service, name)).status for name in names} == {404}
        assert "leaves the allowed folders" in (await ask(service, "link")).error
        assert [(await ask(service, name)).text for name in ("fine", "packed")] == ["22:x", "33:x"]


async def test_an_archive_never_writes_outside_its_folder(stored, bucket, prefix, tiny, tmp_path):
    link = tarfile.TarInfo("chat_template.jinja")
    link.type, link.linkname = tarfile.SYMTYPE, "/etc/passwd"
    escapes = [tarfile.TarInfo(name) for name in ("../escaped", str(tmp_path / "escaped"))]
    extra = [(link, b""), *((member, b"x") for member in escapes)]
    bucket.put(f"{prefix}/sly.tar.gz", archive(tiny.a, extra=extra))
    async with stored() as service:
        assert (await ask(service, "sly")).text == "11:x"
        folder = service.adapters.entries["sly"].adapter.path
        assert [path.name for path in sorted(folder.parent.rglob("*")) if path.is_file()] == [
            "adapter_config.json",
            "adapter_model.safetensors",
            "registered.json",
        ]
    assert not (tmp_path / "escaped").exists()


async def test_what_is_too_large_or_unsound_is_refused_by_itself(
    stored, bucket, prefix, tiny, calls
):
    bomb = archive(tiny.a, extra=[(tarfile.TarInfo("zeros"), bytes(8 << 20))])
    bucket.put(f"{prefix}/bomb.tar.gz", bomb)
    bucket.put(f"{prefix}/cut.tar.gz", archive(tiny.a)[:2000])
    bucket.put(f"{prefix}/large/adapter_config.json", b"{}")
    bucket.put(f"{prefix}/large/adapter_model.safetensors", bytes(2 << 20))
    bucket.put(f"{prefix}/half/adapter_config.json", b"{}")
    bucket.put_folder(f"{prefix}/fine", tiny.a)
    reasons = {
        "bomb": "option.adapter_max_bytes",
        "cut": "not a sound .tar.gz",
        "large": "option.adapter_max_bytes",
        "half": "it has no adapter_model",
    }
    async with stored(adapter_max_bytes=1 << 20) as service:
        for name, reason in [*reasons.items()] * 2:
            answer = await ask(service, name)
            assert answer.status == 424 and reason in answer.error
        assert (await ask(service, "fine")).text == "11:x"
    assert calls.count(f"{prefix}/bomb.tar.gz") == 2
    assert f"{prefix}/large/adapter_model.safetensors" not in calls


async def test_a_changed_object_replaces_the_weights_without_stalling_them(
    stored, bucket, prefix, tiny, tmp_path, calls
):
    key = f"{prefix}/t.tar.gz"
    bucket.put(key, archive(tiny.a))
    async with stored(adapter_store_refresh=0.05) as service:
        assert (await ask(service, "t")).text == "11:x"
        old = service.adapters.entries["t"].adapter.path
        calls.open.clear()
        bucket.put(key, archive(tiny.b))
        await until(lambda: len(list(old.parent.iterdir())) == 3)  # the download has begun
        assert (await ask(service, "t")).text == "11:x"
        calls.open.set()
        await becomes(service, "t", "22:x")
        await until(lambda: not old.exists())

        bucket.put(key, archive(models.altered(tiny.c, tmp_path / "dora", use_dora=True)))
        await until(lambda: service.metric("slotwise_adapters_refused_total"))
        seen = len(calls)
        await until(lambda: len(calls) > seen + 6)
        assert service.metric("slotwise_adapters_refused_total") == 1
        assert (await ask(service, "t")).text == "22:x"

        bucket.delete(key)
        await becomes(service, "t", 404)


async def test_an_unreachable_store_is_a_503_and_cached_adapters_go_on(
    stored, bucket, prefix, tiny, monkeypatch, capsys
):
    def down(*_, **__):
        raise s3.S3Error("S3: it is down")

    for name in ("one", "two"):
        bucket.put_folder(f"{prefix}/{name}", tiny.a)
    async with stored(adapter_store_refresh=0.02) as service:
        await ask(service, "one")
        with monkeypatch.context() as patch:
            patch.setattr(s3, "list_objects", down)
            await until(lambda: "was not refreshed" in capsys.readouterr().out)
            assert [(await ask(service, name)).status for name in ("one", "two")] == [200, 503]
        assert (await ask(service, "two")).status == 200


@pytest.mark.parametrize("bound", ["adapter_store_max_adapters", "adapter_store_max_bytes"])
async def test_the_disk_is_bounded_and_an_adapter_in_use_stays(stored, bucket, prefix, tiny, bound):
    size = sum(
        (tiny.a / f"adapter_{n}").stat().st_size for n in ("config.json", "model.safetensors")
    )
    for index in range(8):
        bucket.put_folder(f"{prefix}/t{index}", tiny.a)
    async with stored(**{bound: 3 if bound.endswith("adapters") else 3 * size}) as service:
        await service.begun(lmi("x", 9, True, adapter_id="t0", custom_data={"hang_at": 1}))
        for index in range(1, 8):
            assert (await ask(service, f"t{index}")).text == "11:x"
        assert sorted(service.adapters.entries) == ["t0", "t6", "t7"]
        copies = service.adapters.entries["t0"].adapter.path.parent
        await until(lambda: sum(path.is_dir() for path in copies.iterdir()) == 3)


@pytest.mark.parametrize(
    ("allowed", "of_local", "of_fetched"),
    [
        ({}, "hooked", "x"),
        ({"adapter_code": "none"}, "x", "x"),
        ({"adapter_code": "all"}, "hooked", "hooked"),
    ],
)
async def test_whose_code_runs(
    stored, bucket, prefix, tiny, tmp_path, allowed, of_local, of_fetched
):
    coded = models.altered(tiny.a, tmp_path / "coded")
    (coded / "model.py").write_text(HOOK)
    bucket.put_folder(f"{prefix}/fetched", coded)
    async with stored(adapters={"local": coded}, **allowed) as service:
        for name, expected in (("local", of_local), ("fetched", of_fetched)):
            assert (await ask(service, name)).text == f"11:{expected}"
            warning = service.adapters.entries[name].warning or ""
            assert ("model.py is not run" in warning) == (expected == "x")


async def test_a_lost_private_copy_is_made_again(stored, bucket, prefix, tiny, tmp_path):
    bucket.put_folder(f"{prefix}/fetched", tiny.c)
    changed = shutil.copytree(tiny.a, tmp_path / "changed")
    async with stored(adapters={"a": tiny.a, "b": tiny.b}, max_loras=1) as service:
        await service.adapters.register("changed", str(changed))
        for name in ("fetched", "b"):
            await ask(service, name)
        shutil.copytree(tiny.b, changed, dirs_exist_ok=True)
        shutil.rmtree(service.adapters.entries["a"].adapter.path.parent)
        assert [(await ask(service, name)).text for name in ("a", "fetched")] == ["11:x", "33:x"]
        assert "its src has changed since" in (await ask(service, "changed")).error


async def test_an_adapter_that_fails_to_load_is_not_tried_for_each_request(
    local, tiny, tmp_path, capsys
):
    broken = models.altered(tiny.b, tmp_path / "broken", fails_to_load=True)
    async with local(adapters={"a": tiny.a}, max_loras=1) as service:
        await service.adapters.register("broken", str(broken), preload=False)
        for _ in range(3):
            assert [(await ask(service, name)).status for name in ("broken", "a")] == [424, 200]
    log = capsys.readouterr().out
    assert (log.count("adapter broken was not loaded"), log.count("adapter a loaded")) == (1, 2)


async def test_a_burst_of_new_names_does_not_overfill_the_disk(stored, bucket, prefix, tiny):
    for index in range(30):
        bucket.put(f"{prefix}/t{index}.tar.gz", archive(tiny.a))
    async with stored(adapter_store_max_adapters=3) as service:
        answers = await asyncio.gather(*(ask(service, f"t{index}") for index in range(30)))
        assert {answer.status for answer in answers} <= {200, 429}
        assert 3 <= len(service.adapters.entries) <= 3 + 4  # and the downloads at once
