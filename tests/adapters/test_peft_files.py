"""What an adapter's config and folders may hold: only what is applied, or is known to be safe."""

import io
import shutil
import tarfile

import pytest

from slotwise.adapters.files import BadAdapterError
from slotwise.adapters.vetting import other_base_warning, vet
from slotwise.common.errors import RequestError
from slotwise.settings import load
from tests.adapters.test_vetting import check_adapter
from tests.support import models
from tests.support.client import lmi
from tests.support.servers import write_model_dir

ENGINES = ["torch", "vllm", "trtllm"]
ENDLESS = "(.*)*x"


def settings_for(folder, base, **options):
    options = {"llm_engine": "torch", **options}
    return load.for_native_host(write_model_dir(folder, model_id=base, **options), {})


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(
    "change",
    [
        {"use_next_years_variant": True},
        {"next_years_rank": 0},
        {"init_lora_weights": "next_year"},
        {"init_lora_weights": "astra"},
        {"init_lora_weights": "lora_ga"},
        {"use_dora": True},
        {"arrow_config": {}},
        {"use_rslora": "false"},
        {"target_modules": ["q_proj"]},  # PEFT would ignore the other layers' weights
        {"exclude_modules": ["v_proj"]},
        {"layers_to_transform": [0]},
        {"alpha_pattern": {"(": 8}},
    ],
    ids=str,
)
def test_a_key_that_is_not_applied_is_refused_by_name(tiny, tmp_path, change, engine):
    with pytest.raises(BadAdapterError, match=next(iter(change))):
        check_adapter(models.altered(tiny.a, tmp_path / "x", **change), tiny.base, engine)


@pytest.mark.parametrize("unset", [None, False, [], {}])
def test_a_new_key_that_is_unset_is_accepted(tiny, tmp_path, unset):
    assert check_adapter(models.altered(tiny.a, tmp_path / "x", next_year=unset), tiny.base)


def test_an_adapter_that_would_overflow_is_refused(tiny, tmp_path):
    def scaled(tensors):
        return {key: tensor * 1e25 for key, tensor in tensors.items()}

    large_alpha = models.altered(tiny.a, tmp_path / "alpha", lora_alpha=3_200_000)
    large_weights = models.altered(tiny.a, tmp_path / "weights", scaled)
    for folder, dtype in ((large_alpha, "fp16"), (large_weights, "fp32")):
        settings = settings_for(tmp_path / dtype, tiny.base, dtype=dtype)
        assert vet(tiny.a, settings, None)
        with pytest.raises(BadAdapterError, match="overflow"):
            vet(folder, settings, None)


@pytest.mark.parametrize(
    ("engine", "change"),
    [
        ("torch", {"alpha_pattern": {ENDLESS: 8}}),
        ("trtllm", {"target_modules": ENDLESS}),
        ("trtllm", {"alpha_pattern": {ENDLESS: 8}}),
    ],
)
async def test_an_endless_pattern_in_a_store_gives_424(local, tiny, tmp_path, engine, change):
    models.altered(tiny.a, tmp_path / "store" / "endless", **change)
    async with local("async", llm_engine=engine, adapter_store=tmp_path / "store") as service:
        answer = await service.ask(lmi("x", adapter_id="endless"))
        assert answer.status == 424 and next(iter(change)) in answer.error
        assert (await service.ask(lmi("x"))).status == 200


async def test_several_checkpoints_are_refused_by_name(local, tiny, tmp_path, bucket):
    run = tmp_path / "store" / "folder"
    shutil.copytree(tiny.a, run / "checkpoint-100")
    shutil.copytree(tiny.b, run / "checkpoint-900")
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w:gz") as tar:
        tar.add(run, "run")
    (tmp_path / "store" / "archive.tar.gz").write_bytes(packed.getvalue())
    bucket.put("runs/archive.tar.gz", packed.getvalue())
    for checkpoint in run.iterdir():
        bucket.put_folder(f"runs/folder/{checkpoint.name}", checkpoint)
    for store in (tmp_path / "store", f"s3://{bucket.name}/runs/"):
        async with local(adapter_store=store) as service:
            for name in ("folder", "archive"):
                answer = await service.ask(lmi("x", adapter_id=name))
                assert answer.status == 424
                assert "checkpoint-100/" in answer.error and "checkpoint-900/" in answer.error
    async with local(enable_lora="true") as service:
        with pytest.raises(RequestError, match=r"checkpoint-100/.*checkpoint-900/"):
            await service.adapters.register("run", str(run))


def test_check_names_the_checkpoints_of_a_folder_that_is_no_adapter(run, tiny, tmp_path):
    model_dir = write_model_dir(tmp_path, "async", model_id=tiny.base)
    shutil.copytree(tiny.a, model_dir / "adapters" / "run" / "checkpoint-100")
    shutil.copytree(tiny.b, model_dir / "adapters" / "run" / "checkpoint-900")
    done = run("check", model_dir)
    assert done.code == 1 and "checkpoint-100/" in done.out and "checkpoint-900/" in done.out


async def test_the_final_adapter_of_a_run_serves_and_not_its_checkpoints(local, tiny, tmp_path):
    (tmp_path / "store").mkdir()
    with tarfile.open(tmp_path / "store" / "run.tar.gz", "w:gz") as tar:
        tar.add(tiny.a, "run/checkpoint-100")
        tar.add(tiny.b, "run")
    async with local(adapter_store=tmp_path / "store", adapters={"b": tiny.b}) as service:
        of_run, of_b = [await service.ask(lmi("x", 20, adapter_id=name)) for name in ("run", "b")]
    assert of_run.status == 200 and of_run.text == of_b.text


@pytest.mark.parametrize(
    ("trained_on", "warns"),
    [
        ("meta-llama/Llama-3.1-8B", True),
        ("meta-llama/Llama-3.1-8B-Instruct", False),
        ("unsloth/Meta-Llama-3.1-8B-Instruct-bnb-4bit", False),
        (f"/hub/models--meta-llama--Llama-3.1-8B-Instruct/snapshots/{'a' * 40}", False),
        (None, False),
    ],
)
def test_a_copy_of_the_base_model_is_not_another_model(tiny, tmp_path, trained_on, warns):
    settings = settings_for(tmp_path / "m", "meta-llama/Llama-3.1-8B-Instruct")
    folder = models.altered(tiny.a, tmp_path / "x", base_model_name_or_path=trained_on)
    assert bool(other_base_warning(folder, settings)) == warns


@pytest.fixture
def of_two_bases(tiny, tmp_path):
    other = models.altered(tiny.a, tmp_path / "x", base_model_name_or_path="acme/other-7b")
    return {"own": tiny.b, "foreign": other}


def test_check_warns_of_another_base_model(run, tiny, tmp_path, of_two_bases):
    folder = write_model_dir(tmp_path / "m", "async", model_id=tiny.base, adapters=of_two_bases)
    done = run("check", folder)
    assert done.code == 0 and "adapters/own" not in done.out
    assert "warning: adapters/foreign" in done.out and "other-7b" in done.out


async def test_an_adapter_of_another_base_model_serves_with_a_warning(local, of_two_bases, capsys):
    async with local(adapters=of_two_bases) as service:
        assert (await service.ask(lmi("x", adapter_id="foreign"))).status == 200
    (warning,) = [line for line in capsys.readouterr().out.splitlines() if "other-7b" in line]
    assert "foreign" in warning
