"""A slow step before the engine holds up no other tenant, and ends when its caller leaves."""

import asyncio
import threading
import types

import numpy as np
import pytest
import transformers
from PIL import Image

from slotwise.adapters import store
from slotwise.admission import pictures, pooled_tokens
from slotwise.common import s3
from slotwise.dialects.lmi.reply import LmiRenderer
from slotwise.intake import bodies
from slotwise.protocol.engine import PoolingInfo, RenderedChat
from tests.adapters.test_store import becomes
from tests.support import models
from tests.support.asgi import Call, held
from tests.support.client import lmi
from tests.support.local import until
from tests.support.pictures import chat, hosting
from tests.support.s3 import archive
from tests.support.scripted import ScriptedEngine

A, B = {"t": "a"}, {"t": "b"}


@pytest.fixture
def slowed(monkeypatch):
    """Return a function that makes a step wait for `go`, if `is_slow` accepts its arguments."""
    go = threading.Event()

    def slow_down(owner, name, is_slow=lambda *_: True):
        real, step = getattr(owner, name), types.SimpleNamespace(go=go, calls=0)

        def wait(*arguments, **options):
            if is_slow(*arguments):
                step.calls += 1
                go.wait(30)
            return real(*arguments, **options)

        monkeypatch.setattr(owner, name, wait)
        return step

    yield slow_down
    go.set()


@pytest.fixture
def engine(tiny):
    """It sees pictures, and its prompt is a chat's text."""
    made = ScriptedEngine(tiny.base)
    made.render_chat = lambda talk, _: RenderedChat([*talk.messages[-1].text.encode()])
    return made


def talk(text):
    return {"messages": [{"role": "user", "content": text}], "max_tokens": 2}


async def leave(service, calls, step):
    """Let the callers go, then the step, and return how often the step was begun in all."""
    for each in calls:
        each.leave()
    await asyncio.gather(*(each.task for each in calls))
    step.go.set()
    await until(lambda: not held(service))
    return step.calls


@pytest.mark.parametrize("stage", ["decoding", "the template", "pictures"])
async def test_a_flood_at_one_stage_holds_up_no_other_tenant(local, engine, slowed, stage):
    flooding, quiet = talk("x" * 300_000), talk("y" * 300_000)
    if stage == "decoding":
        step = slowed(bodies, "decode", lambda raw: b"xxx" in raw.body)
    elif stage == "the template":
        tokenizer = engine.info.tokenizer
        step = slowed(tokenizer, "apply_chat_template", lambda messages: "xxx" in str(messages))
        flooding = talk("x" * 600)
    else:
        step = slowed(pictures, "_upright_rgb", lambda image: image.width == 999)
        flooding, quiet = (chat(Image.new("1", (width, 999))) for width in (999, 998))
    async with local(engine=engine, tenant_header="t") as service:
        flood = [Call(service, flooding, A) for _ in range(16)]
        await until(lambda: step.calls and service.service.lobby.requests.total == 16)
        assert (await service.ask(talk("hi"), B)).status == 200
        assert (await service.ask(quiet, B)).status == (200 if stage == "pictures" else 400)
        assert not any(each.status for each in flood)
        assert await leave(service, flood, step) <= 8


async def test_embedding_requests_stop_being_tokenised_when_their_callers_leave(
    local, tiny, slowed
):
    async def pool(sequence):
        return np.ones(4, np.float32)

    engine = ScriptedEngine(tiny.base, transformers.AutoTokenizer.from_pretrained(tiny.base))
    engine.pool = pool
    engine.amend(pooling=PoolingInfo("normalize", True))
    step = slowed(pooled_tokens.JobTokenizer, "encode", lambda _, texts: len(texts) > 1)
    body = {"input": ["x" * 400] * 2000, "truncate": True}
    async with local(engine=engine, task="text-embedding") as service:
        flood = [Call(service, body, path="/v1/embeddings") for _ in range(4)]
        await until(lambda: step.calls)
        small = await service.ask({"input": "hi"}, route="/v1/embeddings")
        assert small.json["data"][0]["embedding"] == [0.5] * 4
        assert await leave(service, flood, step) <= 4  # at most the first piece of each


async def test_a_narrow_picture_is_refused_before_it_is_decoded(local, engine, slowed):
    step = slowed(pictures, "_upright_rgb")
    async with local(engine=engine) as service:
        answer = await service.ask(chat(Image.new("1", (2, 20_000))))
    assert answer.status == 400 and "too narrow" in answer.error and not step.calls


async def test_a_deadline_passes_during_a_download(local, engine):
    with hosting({"/slow": None}) as host:
        options = {"allowed_media_domains": "127.0.0.1", "media_fetch_timeout": 600}
        async with local(engine=engine, **options) as service:
            assert (await service.ask(chat(f"{host.url}/slow", timeout=0.05))).status == 408


async def test_a_large_whole_reply_is_written_while_others_are_served(local, slowed):
    step = slowed(LmiRenderer, "end", lambda _, outputs: len(outputs) == 4)
    async with local() as service:
        _, large = service.start(lmi("x" * 100_000, truncate=8, return_full_text=True, n=4))
        await until(lambda: step.calls)
        assert (await service.ask(lmi("hi"))).text == "hi" and not large.done()
        step.go.set()
        assert (await large).text.startswith("x" * 100_000)


async def test_only_one_sequence_of_a_request_makes_the_engine_compile_its_constraint(local):
    async with local() as service:
        generate, check, compiled, checked = service.engine.generate, service.engine.check, [], []

        async def compile_first(sequence, sink):
            if not compiled:
                await asyncio.sleep(0.02)
                compiled.append(sequence)
            await generate(sequence, sink)

        service.engine.generate = compile_first
        service.engine.check = lambda sequence: (checked.append(sequence), check(sequence))
        answer = await service.ask({"prompt": "x", "n": 16, "guided_json": {"type": "array"}})
    assert len(answer.json["choices"]) == 16 and len(compiled) == len(checked) == 1


async def test_the_look_ups_of_callers_that_have_left_are_dropped(local, tiny, tmp_path, slowed):
    models.altered(tiny.a, tmp_path / "store" / "real")
    step = slowed(store.AdapterStore, "_find", lambda _, name: name != "real")
    options = {"adapter_store": tmp_path / "store", "adapter_store_refresh": 0.05}
    async with local(tenant_header="t", **options) as service:
        flood = [Call(service, lmi("x", adapter_id=f"fake{index}"), A) for index in range(200)]
        await until(lambda: step.calls and service.service.lobby.requests.total == 200)
        assert (await service.ask(lmi("x", adapter_id="real"), B)).text == "11:x"
        await leave(service, flood, step)
        assert (await service.ask(lmi("x", adapter_id="another"), A)).status == 404
    assert step.calls <= 9  # those that had begun, and the last


async def test_stuck_downloads_hold_up_no_other_fetch_or_refresh(local, bucket, tiny, slowed):
    for name in ("changed", "deleted", "slow"):
        bucket.put(f"stuck/{name}.tar.gz", archive(tiny.a))
    store_url = f"s3://{bucket.name}/stuck/"
    async with local(adapter_store=store_url, adapter_store_refresh=0.05) as service:
        for name in ("changed", "deleted", "slow"):
            await becomes(service, name, "11:x")
        step = slowed(s3, "download", lambda _, item, __: "slow" in item.key)
        for name in ("slow", "slow0", "slow1", "slow2", "slow3"):
            bucket.put(f"stuck/{name}.tar.gz", archive(tiny.b))
            service.start(lmi("x", adapter_id=name))
        await until(lambda: step.calls == 5)
        bucket.delete("stuck/deleted.tar.gz")
        for name in ("changed", "new"):
            bucket.put(f"stuck/{name}.tar.gz", archive(tiny.c))
        for name, expected in {"deleted": 404, "changed": "33:x", "new": "33:x"}.items():
            await becomes(service, name, expected)
        step.go.set()
        await becomes(service, "slow", "22:x")


def test_a_download_that_trickles_is_given_up(monkeypatch, tmp_path):
    """The first bytes of a megabyte arrive, with a hundred seconds for each."""
    import boto3

    seconds = iter(range(0, 10**6, 100))
    monkeypatch.setattr(s3, "time", types.SimpleNamespace(monotonic=lambda: next(seconds)))
    with hosting({"/bucket/key": b"x" * 3}) as host:
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        client = boto3.Session("testing", "testing").client("s3", "x", endpoint_url=host.url)
        monkeypatch.setattr(s3, "_client", lambda: client)
        with pytest.raises(s3.S3Error, match="too slowly"):
            s3.download("bucket", s3.S3Object("key", 1 << 20, "tag", 0), tmp_path / "file")
