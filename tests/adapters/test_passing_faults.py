"""A fault that may pass is never kept as a verdict, and working weights are never lost to one."""

import asyncio
import contextlib
import errno
import shutil
from unittest import mock

import pytest

from slotwise.common.errors import RequestError
from tests.support import models
from tests.support.client import lmi
from tests.support.local import until

FAILS_TO_LOAD = {"auto_mapping": {"fails_to_load": True}}


def full_disk():
    return mock.patch("shutil.copyfile", side_effect=OSError(errno.ENOSPC, "No space left"))


async def answers(service, name, text):
    for _ in range(500):
        answer = await service.ask(lmi("x", adapter_id=name))
        if answer.status == 200 and answer.text == text:
            return True
        await asyncio.sleep(0.02)
    return False


@pytest.fixture
def store(tiny, tmp_path):
    shutil.copytree(tiny.a, tmp_path / "store" / "one")
    return tmp_path / "store"


async def test_a_full_disk_delays_the_stores_adapters(local, tiny, store):
    async with local(adapter_store=store, adapter_store_refresh=0.05) as service:
        assert await answers(service, "one", "11:x")
        with full_disk() as copying:
            shutil.copytree(tiny.b, store / "one", dirs_exist_ok=True, copy_function=copy_bytes)
            await until(lambda: copying.called)
            shutil.copytree(tiny.c, store / "two", copy_function=copy_bytes)
            assert (await service.ask(lmi("x", adapter_id="two"))).status == 503
            assert (await service.ask(lmi("x", adapter_id="one"))).text == "11:x"
        assert await answers(service, "one", "22:x") and await answers(service, "two", "33:x")


def copy_bytes(source, target):
    with open(source, "rb") as reader, open(target, "wb") as writer:
        writer.write(reader.read())


async def test_a_registration_that_djl_has_answered_is_tried_again(local, tiny):
    async with local(enable_lora="true") as service:
        with full_disk(), contextlib.suppress(RequestError):
            await service.adapters.register("a", str(tiny.a), answered=True)
        assert (await service.ask(lmi("x", adapter_id="a"))).status == 503
        assert await answers(service, "a", "11:x")


async def test_a_lost_store_keeps_its_cached_adapters(local, store):
    async with local(adapter_store=store, adapter_store_refresh=0.02) as service:
        assert await answers(service, "one", "11:x")
        store.rename(store.with_name("gone"))
        await asyncio.sleep(0.2)
        assert (await service.ask(lmi("x", adapter_id="one"))).text == "11:x"
        assert (await service.ask(lmi("x", adapter_id="two"))).status == 503


async def test_a_new_config_is_not_served_with_the_old_weights(local, tiny, store):
    async with local(adapter_store=store, adapter_store_refresh=1) as service:
        await asyncio.sleep(1.1)
        shutil.copy(tiny.b / "adapter_config.json", store / "one")
        answer = await service.ask(lmi("x", adapter_id="one"))
        assert answer.status == 503 and "being written" in answer.error


async def test_a_stores_replacement_that_fails_to_load_leaves_the_old_weights(local, tiny, store):
    async with local(adapter_store=store, adapter_store_refresh=0.02) as service:
        assert await answers(service, "one", "11:x")
        bad = models.altered(tiny.b, store.parent / "bad", **FAILS_TO_LOAD)
        shutil.copytree(bad, store / "one", dirs_exist_ok=True)
        await until(lambda: service.adapters.entries["one"].warning)
        assert (await service.ask(lmi("x", adapter_id="one"))).text == "11:x"


async def test_a_replacement_that_fails_at_its_first_use_gives_way(local, tiny, tmp_path):
    bad = models.altered(tiny.b, tmp_path / "bad", **FAILS_TO_LOAD)
    async with local(adapters={"a": tiny.a}) as service:
        await service.adapters.update("a", str(bad), preload=False)
        assert (await service.ask(lmi("x", adapter_id="a"))).status == 503
        assert (await service.ask(lmi("x", adapter_id="a"))).text == "11:x"
