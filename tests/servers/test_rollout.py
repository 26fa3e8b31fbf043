"""A fine-tune goes from peft's trainer into a store, out to 10% and 100%, and back, under load."""

import contextlib
import functools
import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import torch
import transformers

from tests.servers.conftest import new_server
from tests.support import models
from tests.support.client import lmi, post, together
from tests.support.servers import eventually

pytestmark = pytest.mark.slow

KEYS = [f"caller-{number}" for number in range(40)]
PROMPT, TOKENS = "Hello", 6
IN_CI = [("native", "async"), pytest.param("djl", "rolling", marks=pytest.mark.djl)]
OTHER_MODES = [
    pytest.param("djl", mode, marks=[pytest.mark.djl, pytest.mark.long])
    for mode in ("async", "dynamic")
]


@pytest.fixture(scope="module")
def trained(tiny, tmp_path_factory):
    torch.manual_seed(0)
    base = transformers.AutoModelForCausalLM.from_pretrained(tiny.base)
    model = peft.get_peft_model(base, peft.LoraConfig(target_modules="all-linear"))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    ids = torch.tensor([models.ids_of(f"{PROMPT} there")])
    for _ in range(40):
        model(input_ids=ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder := tmp_path_factory.mktemp("trained"))
    assert bytes(models.reference(tiny.base, PROMPT, TOKENS, folder)) == b" there"
    return folder


def ask(server, name, key="one"):
    return post(server, {**lmi(PROMPT, TOKENS, adapter_id=name), "request_id": key})


@contextlib.contextmanager
def under_load(server, answers):
    ended = threading.Event()

    def call(client):
        for number in range(20_000):
            if not ended.is_set():
                answers.append(ask(server, "support", f"{client}-{number}"))

    with ThreadPoolExecutor(3) as pool:
        clients = [pool.submit(call, client) for client in range(3)]
        try:
            yield
        finally:
            ended.set()
    for client in clients:
        client.result()


@pytest.mark.parametrize(("host", "mode"), IN_CI + OTHER_MODES)
def test_a_trained_adapter_is_rolled_out_and_back(tiny, trained, tmp_path, host, mode):
    store, answers = tmp_path / "store", []

    def roll(shares):
        (store / "draft").write_text(json.dumps(shares))
        (store / "draft").replace(store / "support.json")

    def targets():
        got = together([functools.partial(ask, server, "support", key) for key in KEYS])
        answers.extend(got)
        return [answer.attributes["adapter"] for answer in got]

    shutil.copytree(tiny.a, store / "v1")
    roll({"v1": 100})
    (tmp_path / "model" / "adapters").mkdir(parents=True)
    (tmp_path / "model" / "adapters" / "stable.json").write_text('{"v1": 1}')
    options = {"adapters": None, "adapter_store": store, "adapter_store_refresh": 0.2}
    with new_server(tiny, tmp_path / "model", host, mode, "torch", **options) as server:
        with under_load(server, answers):
            assert set(targets()) == {"v1"}
            shutil.copytree(trained, store / "v2")
            roll({"v1": 90, "v2": 10})
            eventually(lambda: "v2" in targets())
            assert 1 <= targets().count("v2") <= 10
            roll({"v2": 100})
            eventually(lambda: set(targets()) == {"v2"})
            roll({"v1": 100})
            eventually(lambda: set(targets()) == {"v1"})
        answers.append(ask(server, "stable"))
        expected = {
            ask(server, name).attributes["adapter_version"]: models.reference(
                tiny.base, PROMPT, TOKENS, folder
            )
            for name, folder in (("v1", tiny.a), ("v2", trained))
        }
        assert "unusable" not in server.log  # DJL registers the alias's file as an adapter
    assert len(expected) == 2
    assert all(answer.ids == expected[answer.attributes["adapter_version"]] for answer in answers)
