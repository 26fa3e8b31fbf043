"""An option.model_id that has to be merged, on real engines and hosts."""

import json
import os
import subprocess
from pathlib import Path

import pytest
import torch

from slotwise.engines.download import fetch_model
from slotwise.settings import load
from tests.support import models, sentence_models, tuned
from tests.support.client import lmi, post
from tests.support.deployments import deploy
from tests.support.local import until
from tests.support.plugin import plugin_server
from tests.support.servers import Server, eventually, write_model_dir

ON_VLLM = [pytest.mark.vllm, pytest.mark.long]
on_both_engines = pytest.mark.parametrize(
    "engine", [pytest.param("torch", marks=pytest.mark.slow), pytest.param("vllm", marks=ON_VLLM)]
)
HI = models.ids_of("Hi")


def chat(**fields):
    messages = [{"role": "user", "content": "Hi"}]
    return {"messages": messages, "max_tokens": 8, "return_token_ids": True, **fields}


def assert_scores(answer, model, ids):
    assert answer.status == 200, answer
    (row,) = answer.json["data"]
    expected = tuned.logits(model, ids).softmax(-1)
    torch.testing.assert_close(torch.tensor(row["probs"]), expected, atol=1e-3, rtol=0)
    assert row["label"] == tuned.LABELS[expected.argmax()]


def merged_folders(folder):
    return list(folder.glob("slotwise-*/*/merged"))


@on_both_engines
async def test_dora_gives_pefts_tokens(tiny, dora, tmp_path, merges, engine):
    expected = tuned.greedy(dora.peft, HI)
    assert expected != models.reference(tiny.base, "Hi", 8)
    async with deploy(tmp_path / "model", engine, dora.folder, {}) as local:
        for choice in ({}, {"model": "my-endpoint"}, {"adapter_id": ""}):
            assert (await local.ask(lmi("Hi", **choice))).ids == expected
        assert (await local.ask(lmi("Hi", adapter_id="other"))).status == 404
        assert (await local.ask(chat())).json["model"] == "lmi"


@on_both_engines
async def test_added_tokens_give_pefts_tokens(tiny, tmp_path, merges, engine):
    model = tuned.added_tokens(tiny.base, folder := tmp_path / "adapter")
    prompt = [models.BOS, tuned.NEW_TOKENS["<order>"], *b"Hi"]
    expected = tuned.greedy(model, prompt)
    penalty = {"repetition_penalty": 0.2, "eos_token_id": 7}
    (folder / "generation_config.json").write_text(json.dumps(penalty))
    async with deploy(tmp_path / "model", engine, folder, {}) as local:
        assert (await local.ask(lmi("<order>Hi", repetition_penalty=1.0))).ids == expected
        reply = (await local.ask(chat(temperature=0, repetition_penalty=1.0))).json
        assert reply["choices"][0]["token_ids"] == expected
        model.base_model.model.generation_config.repetition_penalty = 0.2
        reply = (await local.ask(chat(temperature=0))).json
        assert reply["choices"][0]["token_ids"] == tuned.greedy(model, prompt) != expected
        for end in (tuned.NEW_TOKENS["<done>"], 7, models.SECOND_EOS):
            forced = chat(temperature=0, repetition_penalty=1.0, logit_bias={str(end): 100})
            (choice,) = (await local.ask(forced)).json["choices"]
            assert (choice["token_ids"], choice["finish_reason"]) == ([end], "stop")


@on_both_engines
async def test_a_classifiers_head_gives_pefts_scores(tiny, tmp_path, merges, engine):
    model = tuned.classifier(tiny.base, folder := tmp_path / "adapter")
    async with deploy(tmp_path / "model", engine, folder, {}, task="classify") as local:
        for text in ("Hi", "What a day"):
            answer = await local.ask({"input": text}, route="/classify")
            assert_scores(answer, model, models.ids_of(text))


@pytest.mark.slow
async def test_an_embedder_keeps_its_own_modules(tmp_path, merges):
    from sentence_transformers.sentence_transformer.modules import Dense, Pooling

    base, folder = sentence_models.bert(tmp_path / "base"), tmp_path / "adapter"
    model = sentence_models.embedder(base, tmp_path / "draft", [Pooling(64), Dense(64, 8)])
    model.add_adapter(tuned.lora(target_modules=["value"], use_dora=True, init_lora_weights=False))
    model.save(str(folder), create_model_card=False)
    sentence_models.change_json(folder / "adapter_config.json", base_model_name_or_path=str(base))
    async with deploy(tmp_path / "model", "torch", folder, {}, task="embed") as local:
        answer = await local.ask({"inputs": ["Hi"]})
    expected = model.encode(["Hi"], convert_to_tensor=True)
    torch.testing.assert_close(torch.tensor(answer.json), expected, atol=1e-4, rtol=0)
    assert len(merges) == 1


async def test_a_restarted_engine_gets_the_same_merged_model(dora, local, merges, scratch):
    async with local(model_id=dora.folder) as service:
        service.engine.dead = True
        await service.ask(lmi("Hi"))
        await until(lambda: service.metric("slotwise_engine_restarts_total"))
        assert (await service.ask(lmi("Hi"))).status == 200
        assert merged_folders(scratch) == [Path(service.service.settings.model)]
    assert len(merges) == 1


def test_a_restarted_worker_finds_the_merged_model_until_the_adapter_changes(
    dora, tmp_path, merges, scratch
):
    folder = models.altered(dora.folder, tmp_path / "adapter")
    model_dir = write_model_dir(tmp_path / "model", model_id=folder, llm_engine="torch")

    def start():
        return fetch_model(load.for_native_host(model_dir, {}), os.getppid()).model

    first = start()
    assert start() == first and len(merges) == 1
    sentence_models.change_json(folder / "adapter_config.json", lora_alpha=17)
    assert start() != first and len(merges) == 2


def test_the_next_start_deletes_the_model_of_a_killed_server(tiny, dora, tmp_path, merges, scratch):
    def start(model, owner):
        model_dir = write_model_dir(tmp_path / "model", model_id=model, llm_engine="torch")
        return Path(fetch_model(load.for_native_host(model_dir, {}), owner).model)

    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as server:
        merged = start(dora.folder, server.pid)
        start(tiny.base, None)
        assert merged.exists()
        server.kill()
    start(tiny.base, None)
    assert not merged.exists()


@pytest.mark.long
@pytest.mark.djl
def test_djl_merges_once_for_a_worker_and_its_successor(dora, tmp_path):
    options = {"model_id": dora.folder, "llm_engine": "torch"}
    expected = tuned.greedy(dora.peft, HI)
    with Server(write_model_dir(tmp_path, "rolling", **options), "djl") as server:
        assert post(server, lmi("Hi")).ids == expected
        (merged,) = merged_folders(server.scratch)
        made_at, first = merged.stat().st_mtime_ns, server.worker()
        first.kill()
        eventually(lambda: (answer := post(server, lmi("Hi"))).status == 200 and answer, 200, 1)
        assert server.worker().pid != first.pid and post(server, lmi("Hi")).ids == expected
        assert merged_folders(server.scratch) == [merged] and merged.stat().st_mtime_ns == made_at


@pytest.mark.long
def test_the_native_host_deletes_the_merged_model_when_it_stops(dora, tmp_path):
    model_dir = write_model_dir(tmp_path, model_id=dora.folder, llm_engine="torch")
    with Server(model_dir, "native") as server:
        assert post(server, lmi("Hi")).ids == tuned.greedy(dora.peft, HI)
        assert merged_folders(server.scratch) and not server.family()
        server.process.terminate()
        server.process.wait(60)
        assert not merged_folders(server.scratch)


@pytest.mark.long
@pytest.mark.vllm
def test_vllms_server_merges_a_classifier_once_and_keeps_its_name(tiny, tmp_path):
    model = tuned.classifier(tiny.base, folder := tmp_path / "adapter")
    with plugin_server(folder, tmp_path / "model") as server:
        assert [one["id"] for one in server.http.get("/v1/models").json()["data"]] == [str(folder)]
        assert_scores(post(server, {"input": "Hi"}, path="/classify"), model, HI)
        assert server.log.count("merge: saving") == 1
        server.process.terminate()
        server.process.wait(60)
        assert not merged_folders(server.scratch)
