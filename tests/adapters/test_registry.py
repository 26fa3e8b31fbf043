"""Registering, replacing and choosing adapters while requests run."""

import asyncio
import json
import shutil

import pytest

from slotwise.common.errors import EngineDeadError, RequestError
from tests.support import models
from tests.support.client import lmi
from tests.support.local import serving, until
from tests.support.servers import write_model_dir

LONG = {"ignore_eos": True, "custom_data": {"pause": 0.002}}


async def test_one_unreadable_adapter_does_not_stop_the_load(tiny, tmp_path):
    huge = models.altered(tiny.b, tmp_path / "huge", lora_alpha=10**400)
    options = {"model_id": tiny.base, "llm_engine": "torch", "adapters": {"a": tiny.a, "b": huge}}
    folder = write_model_dir(tmp_path / "model", "rolling", **options)
    (folder / "adapters" / "loop").symlink_to("loop")  # not even root can read this
    async with serving(folder) as service:
        answers = [await service.ask(lmi("x", adapter_id=name)) for name in ("a", "b", "loop")]
        assert [answer.status for answer in answers] == [200, 424, 424]
        assert "lora_alpha" in answers[1].error
        with pytest.raises(RequestError, match=r'adapter "long" is unusable') as refusal:
            await service.adapters.register("long", "x" * 300)
        assert refusal.value.status == 400


@pytest.mark.parametrize("field", ["adapter", "adapters", "model"])
async def test_a_hooks_choice_wins_over_the_sagemaker_header(local, tiny, field):
    hook = f"import slotwise\n@slotwise.on_request\ndef f(b): return {{**b, '{field}': 'a'}}"
    header = {"X-Amzn-SageMaker-Adapter-Identifier": "b"}
    async with local(adapters={"a": tiny.a, "b": tiny.b}, model_py=hook) as service:
        assert (await service.ask({"inputs": "x"}, header)).text == "11:x"
        assert (await service.ask({"inputs": "x", field: "a"}, header)).text == "11:x"


async def test_choices(local, tiny):
    async with local(adapters={"a": tiny.a, "b": tiny.b}) as service:
        listed = await service.ask({"inputs": ["x", "y", "z"], "adapters": ["b", "", "a"]})
        assert [one["generated_text"] for one in listed.json] == ["22:x", "y", "11:z"]
        assert (
            await service.ask({"inputs": "x", "adapters": ["a"], "adapter": "a"})
        ).text == "11:x"
        for fields in (
            {"adapters": "a", "parameters": {"adapter_id": "b"}},
            {"adapters": "", "adapter": "b"},
            {"adapters": ["a", "b"]},
            {"lora_request": {"lora_path": str(tiny.c)}},
        ):
            assert (await service.ask({"inputs": "x", **fields})).status == 400


async def test_pins_never_take_every_slot(local, tiny):
    async with local(enable_lora="true", max_loras=2) as service:
        registry = service.adapters
        await registry.register("pinned", str(tiny.a), pin=True)
        with pytest.raises(RequestError, match="2 pins would take all 2 slots"):
            await registry.register("second", str(tiny.b), pin=True)
        with pytest.raises(RequestError, match="needs preload"):
            await registry.update("pinned", preload=False)
        await registry.register("lazy", str(tiny.b), preload=False)
        assert list(service.engine.adapters.values()) == [11]
        await registry.register("other", str(tiny.c))
        assert (await service.ask(lmi("x", adapter_id="lazy"))).text == "22:x"
        assert sorted(service.engine.adapters.values()) == [11, 22]
        await registry.update("pinned", pin=False)
        await service.ask(lmi("x", adapter_id="lazy"))
        await registry.update("other", pin=True)
        assert sorted(service.engine.adapters.values()) == [22, 33]


async def test_a_failed_replacement_keeps_the_old_weights_even_if_djl_has_said_yes(
    local, tiny, capsys
):
    async with local(adapters={"a": tiny.a}) as service:
        for answered in (False, True):
            with pytest.raises(RequestError, match=r"no adapter_config\.json"):
                await service.adapters.update("a", str(tiny.base), answered=answered)
            assert (await service.ask(lmi("x", adapter_id="a"))).text == "11:x"
        assert capsys.readouterr().out.count("its old weights go on serving") == 2
        assert service.metric("slotwise_adapters_refused_total") == 2
        await service.adapters.update("a", str(tiny.b))
        assert (await service.ask(lmi("x", adapter_id="a"))).text == "22:x"


async def test_running_requests_keep_their_weights_and_files(local, tiny, tmp_path):
    src = shutil.copytree(tiny.a, tmp_path / "src")
    async with local(enable_lora="true") as service:
        await service.adapters.register("t", str(src))
        old = await service.begun(lmi("x", 200, True, adapter_id="t", **LONG))
        shutil.copytree(tiny.b, src, dirs_exist_ok=True)
        await service.adapters.update("t")
        assert (await service.ask(lmi("x", adapter_id="t"))).text == "22:x"
        first, second = (request.adapter for request in service.engine.sequences)
        assert first.engine_id != second.engine_id and first.engine_name != second.engine_name
        assert json.loads((first.path / "adapter_config.json").read_text())["lora_alpha"] == 11
        assert (await old).text == "11:x" * 50
        await until(lambda: not first.path.exists())
        assert list(service.engine.adapters) == [second.engine_id]


async def test_a_busy_tenant_cannot_keep_another_out(local, tiny):
    async with local(adapters={"a": tiny.a, "b": tiny.b}, max_loras=1) as service:
        served = asyncio.Event()

        async def busy(count):
            for _ in range(300):
                await service.ask(lmi("x", count, adapter_id="a", **LONG))
                if served.is_set():
                    return True

        tasks = [asyncio.create_task(busy(count)) for count in (3, 5, 7)]
        await until(lambda: service.engine.running)
        assert (await service.ask(lmi("x", adapter_id="b"))).text == "22:x"
        served.set()
        assert all(await asyncio.gather(*tasks))


async def test_a_variant_is_refused_even_when_there_is_no_room_to_load_it(local, tiny, tmp_path):
    async with local(adapters={"a": tiny.a}, max_loras=1) as service:
        busy = await service.begun(lmi("x", 50, True, adapter_id="a", **LONG))
        with pytest.raises(RequestError, match="use_dora"):
            await service.adapters.update(
                "a", str(models.altered(tiny.b, tmp_path / "d", use_dora=True))
            )
        assert (await service.ask(lmi("x", adapter_id="a"))).text == "11:x"
        await busy
        late = models.altered(tiny.b, tmp_path / "late", fails_to_load=True)
        await service.adapters.register("late", str(late), preload=False)
        assert (await service.ask(lmi("x", adapter_id="late"))).status == 424


async def test_one_endless_stream_stalls_neither_a_newcomer_nor_its_own_tenant(local, tiny):
    async with local(adapters={"a": tiny.a, "b": tiny.b, "c": tiny.c}, max_loras=2) as service:
        await service.begun(lmi("x", 9, True, adapter_id="a", custom_data={"hang_at": 1}))
        served = asyncio.Event()

        async def busy(count):
            while not served.is_set():
                await service.ask(lmi("x", count, adapter_id="b", **LONG))

        tasks = [asyncio.create_task(busy(count)) for count in (11, 17, 29)]
        await until(lambda: len(service.engine.running) == 4)
        answers = await asyncio.gather(*(service.ask(lmi("x", adapter_id=name)) for name in "ca"))
        served.set()
        await asyncio.gather(*tasks)
    assert [answer.text for answer in answers] == ["33:x", "11:x"]


async def test_each_adapter_runs_its_own_code(local, tiny, tmp_path):
    hook = "import slotwise, helper\n@slotwise.on_request\ndef f(b): return {'inputs': helper.WORD}"
    adapters = {name: shutil.copytree(tiny.a, tmp_path / name) for name in ("one", "two")}
    for name, folder in adapters.items():
        (folder / "model.py").write_text(hook)
        (folder / "helper.py").write_text(f"WORD = {name!r}")
    router = "import slotwise\n@slotwise.on_request\ndef f(b): return {**b, 'adapter': 'two'}"
    async with local(adapters=adapters, model_py=router) as service:
        answers = [
            await service.ask({"inputs": "x", "adapter": name}) for name in ("one", "two", None)
        ]
    assert [answer.text for answer in answers] == ["11:one", "11:two", "11:two"]


async def test_a_hook_does_not_let_a_mixed_request_skip_an_adapters_code(local, tiny, tmp_path):
    hook = "import slotwise\n@slotwise.on_request\ndef f(body): return body"
    own = models.altered(tiny.a, tmp_path / "own")
    (own / "model.py").write_text(hook)
    async with local(adapters={"a": own, "b": tiny.b}, model_py=hook) as service:
        answer = await service.ask({"inputs": ["x", "y"], "adapters": ["a", "b"]})
    assert answer.status == 400 and "its own model.py" in answer.error


async def test_an_engines_death_during_a_load_is_not_held_against_the_adapter(local, tiny):
    async def die_once(_):
        del service.engine.load_adapter
        raise EngineDeadError("it crashed")

    async with local(adapters={"a": tiny.a}) as service:
        service.engine.load_adapter = die_once
        await service.adapters.update("a", str(tiny.b), answered=True)
        assert (await service.ask({"inputs": "x", "adapter": "a"})).text == "22:x"


async def test_an_update_from_a_half_written_folder_is_refused(local, tiny, tmp_path):
    src = shutil.copytree(tiny.a, tmp_path / "src")
    async with local(enable_lora="true") as service:
        await service.adapters.register("a", str(src))
        (src / "adapter_model.safetensors").unlink()
        with pytest.raises(RequestError, match="it has no adapter_model"):
            await service.adapters.update("a")
        shutil.rmtree(src)
        await service.adapters.update("a", pin=True)
        assert (await service.ask(lmi("x", adapter_id="a"))).text == "11:x"
