"""Aliases, on the scripted engine. An adapter's answers there begin with its lora_alpha."""

import asyncio
import json
import shutil
import uuid
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from slotwise.adapters.splits import Split
from tests.support.client import lmi
from tests.support.local import serving, until
from tests.support.servers import write_model_dir

KEYS = [f"caller-{number}" for number in range(200)]
TEXTS = {"v1": "11:x", "v2": "22:x", "": "x"}
ONLY_THE_ALIAS = """
import slotwise

@slotwise.on_caller
def identify(headers):
    return slotwise.Caller(adapters=["support"])
"""


@pytest.fixture
def store(tiny, tmp_path):
    for name, source in (("v1", tiny.a), ("v2", tiny.b)):
        shutil.copytree(source, tmp_path / "store" / name)
    return tmp_path / "store"


@pytest.fixture
def stored(local, store):
    return lambda **options: local(adapter_store=store, adapter_store_refresh=0.05, **options)


def write(folder, shares, name="support"):
    draft = folder / ".draft"
    draft.write_bytes(shares if isinstance(shares, bytes) else json.dumps(shares).encode())
    draft.replace(folder / f"{name}.json")


def ask(service, key="one", name="support"):
    return service.ask(lmi("x", 20, adapter_id=name), {"x-request-id": key})


async def texts(service, keys=KEYS[:40]):
    return [answer.text for answer in await asyncio.gather(*(ask(service, key) for key in keys))]


def share(service, adapter):
    return service.metric("slotwise_alias_share", alias="support", adapter=adapter)


def is_broken(service):
    return service.metric("slotwise_alias_broken", alias="support")


def test_callers_are_divided_by_the_shares():
    split = Split({"a": 70, "b": 20, "": 10})
    counts = Counter(split.pick("support", str(number)) for number in range(10_000))
    assert all(abs(counts[name] - 100 * share) < 150 for name, share in split.shares.items())


@given(st.lists(st.integers(1, 100), min_size=2, max_size=4), st.integers(1, 100))
def test_raising_a_share_moves_callers_only_to_that_target(shares, more):
    before = dict(zip("abcd", shares, strict=False))
    after = dict(reversed({**before, "a": before["a"] + more}.items()))
    for key in KEYS[:50]:
        assert Split(after).pick("support", key) in (Split(before).pick("support", key), "a")


async def test_instances_agree_and_the_reply_and_metrics_name_the_target(stored, store):
    write(store, {"v1": 2, "v2": 1, "": 1})
    async with stored() as one, stored() as other:
        answers = await asyncio.gather(*(ask(one, key) for key in KEYS[:40]))
        assert [answer.text for answer in answers] == await texts(other)
        counts = Counter(answer.attributes.get("adapter", "") for answer in answers)
        assert counts.keys() == TEXTS.keys()
        assert all(a.text == TEXTS[a.attributes.get("adapter", "")] for a in answers)
        for target, count in counts.items():
            labels = {"alias": "support", "adapter": target, "status": "200"}
            assert one.metric("slotwise_alias_requests_total", **labels) == count
        assert one.metric("slotwise_tenant_tokens_total", tenant="support")
        chat = await one.ask({"model": "support", "prompt": "x"})
        assert chat.json["model"] == chat.attributes.get("adapter", "lmi")


async def test_a_session_keeps_its_target_whatever_its_requests_ids(stored, store, tmp_path):
    write(store, {"v1": 1, "v2": 1})
    async with stored(sessions_path=tmp_path / "sessions") as service:
        opened = await service.ask({"requestType": "NEW_SESSION"})
        name = "X-Amzn-SageMaker-Session-Id"
        session = {name: opened.headers[name].partition(";")[0]}
        body = lmi("x", 20, adapter_id="support")
        assert len({(await service.ask(body, session)).text for _ in range(20)}) == 1


@pytest.mark.parametrize(
    ("broken", "words"),
    [
        (b"", "not JSON"),
        (b'{"v1": 10, "v2": 90,}', "not JSON"),
        (b'{"v2": 10, "v2": 90}', "twice"),
        (b'{"v2": NaN}', "from 0"),
        (b" " * 70_000, "larger"),
        ({"v2": "90%"}, "must be a number"),
        ({"v2": True}, "must be a number"),
        ({"v1": -1, "v2": 2}, "from 0"),
        ({"v2": 0}, "no target"),
        (["v2"], "shares"),
        ({"v2": 99, "missing": 1}, "not registered"),
        ({"v2": 99, "unsound": 1}, "unusable"),
        ({"v2": 99, "other": 1}, "itself an alias"),
        ({"v2": 99, "support": 1}, "not registered"),
    ],
    ids=lambda value: str(value)[:24],
)
async def test_a_bad_file_leaves_the_last_good_split(stored, store, run, broken, words):
    write(store, {"v1": 1})
    write(store, {"support": 1}, "other")
    (store / "unsound").mkdir()
    (store / "unsound" / "adapter_config.json").write_text("{}")
    async with stored() as service:
        assert await texts(service, ["one"]) == ["11:x"]
        write(store, broken)
        await until(lambda: is_broken(service))
        assert words in service.adapters.aliases["support"].problem
        assert set(await texts(service)) == {"11:x"}
        assert service.metric("slotwise_adapters_refused_total")
        if words != "unusable":  # check does not vet the store's adapters
            assert "support.json" in run("check", service.service.settings.model_dir).out
        write(store, b'\xef\xbb\xbf{"v2": 1, "gone": 0}\r\n')
        await until(lambda: share(service, "v2"))
        assert set(await texts(service)) == {"22:x"} and not is_broken(service)


async def test_a_split_is_taken_once_its_missing_target_arrives(stored, store, tiny):
    write(store, {"v1": 1})
    async with stored() as service:
        await ask(service)
        write(store, {"v3": 1})
        await until(lambda: is_broken(service))
        shutil.copytree(tiny.c, store / "v3")
        await until(lambda: share(service, "v3"))
        assert await texts(service, ["one"]) == ["33:x"]
        (store / "support.json").unlink()
        await until(lambda: not service.adapters.aliases)
        assert (await ask(service)).status == 404


async def test_with_no_good_split_only_the_missing_targets_callers_fail(stored, store):
    write(store, {"v1": 1, "missing": 1})
    write(store, b"{", "garbled")
    async with stored() as service:
        answers = await asyncio.gather(*(ask(service, key) for key in KEYS[:20]))
        failed = [answer for answer in answers if answer.status != 200]
        assert {answer.text for answer in answers if answer not in failed} == {"11:x"}
        assert failed and all(a.status == 424 and "missing" in a.error for a in failed)
        assert "not JSON" in (await ask(service, name="garbled")).error


async def test_an_adapter_in_use_becomes_an_alias_and_a_stray_file_leaves_it_serving(stored, store):
    write(store, {"epochs": 3}, "v2")
    async with stored() as service:
        assert (await ask(service, name="v2")).text == "22:x"
        assert (await ask(service, name="v1")).text == "11:x"
        write(store, {"v1": 1, "": 1}, "v1")
        await until(lambda: "v1" in service.adapters.aliases)
        assert {(await ask(service, key, "v1")).text for key in KEYS[:20]} == {"11:x", "x"}


async def test_a_caller_who_may_use_an_alias_reaches_its_targets_only_by_it(stored, store):
    write(store, {"v1": 1, "": 1})
    async with stored(model_py=ONLY_THE_ALIAS) as service:
        assert set(await texts(service)) == {"11:x", "x"}
        assert [(await ask(service, name=name)).status for name in ("v1", "")] == [404, 403]


async def test_an_alias_in_s3(local, bucket, tiny, run):
    prefix = uuid.uuid4().hex
    bucket.put_folder(f"{prefix}/v1", tiny.a)
    bucket.put(f"{prefix}/support.json", b'{"v1": 1}')
    store = f"s3://{bucket.name}/{prefix}/"
    async with local(adapter_store=store, adapter_store_refresh=0.1) as service:
        assert await texts(service, ["one"]) == ["11:x"]
        bucket.put(f"{prefix}/support.json", b'{"": 1}')
        await until(lambda: share(service, ""))
        assert await texts(service, ["one"]) == ["x"]
        bucket.put(f"{prefix}/support.json", b'{"v9": 1}')
        checked = run("check", "--s3", service.service.settings.model_dir)
        assert checked.code == 1 and "v9" in checked.out


async def test_an_alias_beside_the_model_directorys_adapters(tiny, tmp_path, run):
    options = {"model_id": tiny.base, "llm_engine": "torch", "adapter_store_refresh": 0.05}
    folder = write_model_dir(tmp_path, "async", adapters={"v1": tiny.a, "v2": tiny.b}, **options)
    write(folder / "adapters", {"v1": 1})
    assert "support.json" not in run("check", folder).out
    async with serving(folder) as service:
        answer = await service.ask({"model": "support", "prompt": "x"})
        assert answer.json["choices"][0]["text"] == "11:x"
        write(folder / "adapters", {"v2": 1})
        await until(lambda: share(service, "v2"))
        assert await texts(service, ["one"]) == ["22:x"]


@pytest.mark.parametrize("content", [{"v2": 1}, {"trained_by": "Ana"}])
async def test_a_target_that_gets_a_file_of_its_own_goes_on_serving(stored, store, content):
    write(store, {"v1": 1})
    async with stored() as service:
        assert await texts(service, ["one"]) == ["11:x"]
        write(store, content, "v1")
        await until(lambda: "v1" in service.adapters.aliases)
        assert await texts(service, ["one"]) == ["11:x"]
        await until(lambda: is_broken(service))
        (store / "v1.json").unlink()
        await until(lambda: not is_broken(service))
