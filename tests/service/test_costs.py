"""One request must not cost everybody: its work is bounded, and stuck threads are noticed."""

import asyncio
import json
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from slotwise.common import limits
from slotwise.common.errors import RequestError
from slotwise.wire import value_count
from tests.support import models
from tests.support.client import lmi
from tests.support.local import until


@pytest.mark.parametrize(
    ("item", "words"), [(b"[],", "lists and objects"), (b"0,", "more than 1200000 values")]
)
async def test_a_body_of_too_many_values_is_refused_before_they_are_built(local, item, words):
    body = b'{"inputs":"a","x":[' + item * ((63 << 20) // len(item)) + b"0]}"
    async with local() as service:
        tracemalloc.start()
        answer = await service.ask(body)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert answer.status == 400 and words in answer.error and peak < 32 << 20


JSON = st.recursive(
    st.text('"\\[{,:a', max_size=6) | st.integers(0, 9),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text('"\\[', max_size=3), inner),
)


def containers(value):
    if not isinstance(value, list | dict):
        return 0
    return 1 + sum(map(containers, value.values() if isinstance(value, dict) else value))


@given(JSON, st.integers(1, 8))
def test_brackets_inside_strings_are_not_counted(value, most):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(limits, "JSON_CONTAINERS", most)
        patch.setattr(value_count, "_CHUNK_BYTES", 7)
        try:
            refused = value_count.check_json(json.dumps(value).encode())
        except RequestError:
            refused = True
    assert bool(refused) == (containers(value) > most)


async def test_a_reply_has_a_bound(local, monkeypatch):
    async with local() as service:
        answer = await service.ask({"prompt": "x" * 499, "n": 128, "prompt_logprobs": 20})
        assert answer.status == 400 and "1344000 logprobs" in answer.error
        assert not service.engine.sequences
        monkeypatch.setattr(limits, "OUTPUT_LOGPROBS", 600)
        body = {"prompt": "x", "n": 2, "logprobs": 2, "ignore_eos": True}
        assert (await service.ask({**body, "max_tokens": 100})).status == 200
        assert "may have 100 tokens" in (await service.ask({**body, "max_tokens": 101})).error


async def test_a_long_key_is_not_copied_for_each_of_its_children(local, monkeypatch):
    from slotwise.wire import tensors as payloads

    names, join = [], payloads._name
    monkeypatch.setattr(payloads, "_name", lambda path: names.append(join(path)) or names[-1])
    children = dict.fromkeys(map(str, range(50_000)), 1)
    async with local() as service:
        assert (await service.ask(lmi("hi", custom_data={"k" * 2**20: children}))).text == "hi"
        assert not names
        answer = await service.ask(lmi("hi", custom_data={"k" * 2**20: {"x": 2**63}}))
    assert answer.status == 400 and len(names[0]) < 100


WAITS = """
import os, time, slotwise

@slotwise.on_request
def wait(body):
    while os.path.exists(body["inputs"]):
        time.sleep(0.01)
    return body
"""


async def test_an_adapters_stuck_hook_fails_only_that_adapter(local, tiny, tmp_path):
    slow, flag = models.altered(tiny.a, tmp_path / "slow"), tmp_path / "flag"
    (slow / "model.py").write_text(WAITS)
    flag.touch()
    chat = {"messages": [{"role": "user", "content": "hi"}]}
    try:
        async with local(adapters={"slow": slow}, stall_timeout=0.2) as service:
            stuck = [service.start(lmi(str(flag), adapter_id="slow"))[1] for _ in range(6)]
            assert (await service.ask(chat)).status == 200
            stuck = await asyncio.gather(*stuck)
            for _ in range(3):  # so that the watchdog has looked since the timeout passed
                stuck.append(await service.ask(lmi("x", adapter_id="slow")))
            for answer in stuck:
                assert answer.status == 503 and "hook did not return" in answer.error
            assert (await service.ask(chat)).status == 200
            assert not service.service.supervisor.failure
    finally:
        flag.unlink()


async def test_the_models_own_stuck_hook_turns_health_off(local, tmp_path):
    flag = tmp_path / "flag"
    flag.touch()
    try:
        async with local(model_py=WAITS, stall_timeout=0.05) as service:
            await asyncio.gather(*(service.ask(lmi(str(flag))) for _ in range(16)))
            await until(lambda: service.service.supervisor.failure)
            assert "request hook has been busy" in service.service.supervisor.failure.message
    finally:
        flag.unlink()
