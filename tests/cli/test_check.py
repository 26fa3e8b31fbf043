"""`slotwise check`, and the same rules at load."""

import json
import re
import subprocess
import sys

import pytest

from slotwise.common.errors import LoadError
from slotwise.sagemaker.environment import VARIABLES
from slotwise.settings import engine_keys, load
from tests.support import djl, models
from tests.support.servers import write_model_dir

SOUND = "engine=Python\noption.entryPoint=slotwise.handler\nretry_threshold=10\n"
TRTLLM = "option.llm_engine=trtllm\noption.backend=pytorch\n"


@pytest.fixture
def check(run, tmp_path):
    def check_(content, *flags):
        data = content if isinstance(content, bytes) else (SOUND + content).encode()
        (tmp_path / "serving.properties").write_bytes(data)
        done = run("check", tmp_path / "serving.properties", "--json", *flags)
        result = json.loads(done.out)
        assert done.code == (not result["ok"])
        result["said"] = [f"{f['level']} {f['source']}: {f['message']}" for f in result["findings"]]
        return result

    return check_


@pytest.mark.parametrize(
    "profile", sorted((djl.ROOT / "properties").iterdir()), ids=lambda path: path.name
)
def test_every_profile_is_clean(run, profile):
    done = run("check", profile, "--strict")
    assert done.code == 0 and "errors: 0, warnings: 0" in done.out, done.out


def test_read_as_meant(check):
    result = check(
        "option.max_model_len = 64\r\noption.enforce_eager=TRUE \r\noption.dtype : BF16\r\n",
        "--strict",
    )
    assert result["ok"] and (result["mode"], result["engine"]) == ("async", "vllm")
    settings = result["settings"]
    assert settings["option.max_model_len"] == {"value": "64", "source": "serving.properties:4"}
    assert settings["option.dtype"]["value"] == "bfloat16"
    assert settings["option.max_loras"] == {"value": 4, "source": "default"}


@pytest.mark.parametrize(
    ("lines", "mode", "engine", "slots"),
    [
        ("option.rolling_batch=torch", "rolling", "torch", 32),
        ("option.rolling_batch=vllm", "rolling", "vllm", 256),
        ("option.rolling_batch=lmi-dist\nengine=MPI", "rolling", "vllm", 256),
        ("option.rolling_batch=auto\noption.async_mode=false", "async", "vllm", 32),
        ("option.rolling_batch=disable", "dynamic", "vllm", 32),
        ("option.rolling_batch=disable\noption.async_mode=True", "async", "vllm", 32),
        ("option.rolling_batch=vllm\nbatch_size=4", "dynamic", "vllm", 32),
        ("option.rolling_batch=disable\noption.load_in_8bit=TRUE", "dynamic", "torch", 32),
    ],
)
def test_the_mode_that_djl_chooses(check, lines, mode, engine, slots):
    result = check(lines)
    assert result["ok"] and (result["mode"], result["engine"]) == (mode, engine)
    assert result["settings"]["option.max_num_seqs"]["value"] == slots


@pytest.mark.parametrize(
    ("lines", "pattern"),
    [
        (
            "option.max_modle_len=64",
            r"error serving.properties:4: .* did you mean option.max_model_len\?",
        ),
        ("Option.Max_Model_Len=64", r"error .* did you mean option.max_model_len\?"),
        ("option.entrypoint=x", r"warning .* did you mean option.entryPoint\?"),
        ("max_model_len=64", r"warning .* lacks option\. in front \(it works\)"),
        ("option.batch_size=4", "warning .* only without option"),
        ("option.async_mode=true ", "error .*:4: .* Java does not trim"),
        ("option.rolling_batch=vllm # fast", "error .* the comment is part of the value"),
        ('option.model_id="a/b"', "error .* the quotes are part of the value"),
        ("option.model_id=caf\u00e9", "error .* ISO-8859-1.*U\\+00E9"),
        ("option.model_id=C:\\models\\x", "warning .* lone backslash"),
        ("option.revision=a\\\noption.dtype=fp16", "error .* swallows the next line"),
        ("option.revision=\\user", r"error .*:4: .* bad \\u escape"),
        ("option.dtype=fp16\noption.dtype=bf16", "warning .*:5: .* replaces"),
        ("option.max_loras=many", "error .* valid integer"),
        ("option.enforce_eager=yes", "error .* true or false"),
        ("option.gpu_memory_utilization=90", "error .* at most 1"),
        ("option.speculative_config={'a': 1}", "error .* valid JSON"),
        ("option.quantize=awq\noption.quantization=gptq", "error .* contradicts"),
        ("option.rolling_batch=vllm\noption.async_mode=true", "error .* remove option.async_mode"),
        ("option.rolling_batch=false", "error .* turns rolling on"),
        ("max_dynamic_batch_size=4", "error .* in async mode"),
        ("option.llm_engine=trtllm", "error .* without option.backend=pytorch"),
        ("option.rolling_batch=trtllm", "error .* option.rolling_batch=slotwise"),
        (
            "option.rolling_batch=vllm\noption.enable_lora=true",
            "warning .* live changes need async",
        ),
        ("option.speculative_draft_model=x", "warning .* option.speculative_config="),
        ("option.task=translation", "error .* text-embedding, classify or rerank"),
        ("option.tgi_compat=true", "warning .* no effect in async mode"),
        ("option.llm_engine=torch\noption.enforce_eager=true", "warning .* it is for vllm"),
        ("option.llm_engine=torch\noption.hf_overrides={}", "error .*option.hf_overrides"),
        ("option.tool_call_parser=hermez", "error .*tool_call_parser.*hermes"),
        ("option.reasoning_parser=qwen33", "error .*reasoning_parser.*qwen3"),
        ("option.api_kye=k", "error .*option.api_key"),
        ("option.enforce_eagre=true", "warning .*option.enforce_eager"),
        ("option.api_key=", "warning .*option.api_key"),
        ('option.chat_template="{{ messages }}"', "error .*option.chat_template"),
        ("option.api_key=k", "warning .*option.api_key"),
        ("option.adapter_store=../store", "warning .*option.adapter_store"),
        (f"{TRTLLM}option.load_in_8bit=true", "error .*option.load_in_8bit"),
        (f"{TRTLLM}option.quantize=awq", "error .*option.quantize"),
        (f"{TRTLLM}option.max_model_len=8k", "error .*option.max_model_len"),
        ("option.s3url=s3://bucket/model", "error .*option.s3url"),
        ("option.max_new_tokens=8", "error .*option.max_new_tokens"),
    ],
)
def test_findings(check, lines, pattern):
    result = check(lines)
    assert any(re.search(pattern, said) for said in result["said"]), result["said"]
    assert result["ok"] == pattern.startswith("warning") and not check(lines, "--strict")["ok"]


@pytest.mark.parametrize(
    ("encoding", "words"),
    [
        ("utf-8-sig", "byte-order mark, so DJL would lose engine"),
        ("utf-16", "is UTF-16"),
        ("utf-16-le", "is UTF-16"),
    ],
)
def test_encodings(check, encoding, words):
    result = check(SOUND.encode(encoding))
    assert not result["ok"] and len(result["said"]) == 1 and words in result["said"][0]


@pytest.mark.parametrize("key", ["quantize", "quantization"])
def test_both_spellings_of_bitsandbytes_choose_torch(check, key):
    result = check(f"option.{key}=bitsandbytes4")
    assert result["ok"] and result["engine"] == "torch"


@pytest.mark.parametrize(("length", "code"), [("64k", 1), ("1K", 1), ("513", 1), ("0.5k", 0)])
def test_a_length_above_the_models_is_an_error(run, directory, length, code):
    config = {"config.json": {"max_position_embeddings": 512}}
    assert run("check", directory(f"{SOUND}option.max_model_len={length}", config)).code == code


def test_the_file_wins_and_the_conflict_is_shown(check, monkeypatch):
    monkeypatch.setenv("OPTION_MAX_MODEL_LEN", "128")
    result = check("option.max_model_len=64")
    assert result["settings"]["option.max_model_len"]["value"] == "64"
    assert (
        "wins over option.max_model_len=128 (environment OPTION_MAX_MODEL_LEN)" in result["said"][0]
    )
    monkeypatch.setenv("HF_MODEL_ID", "a/b")
    assert any("two models" in said for said in check("")["said"])


def test_variables_alone(run, tmp_path):
    lines = [
        *(f"{k}={v}" for k, v in VARIABLES.items()),
        "HF_MODEL_ID=a/b",
        "SM_NUM_GPUS=4",
        "MAX_BATCH_SIZE=9",
    ]
    (tmp_path / "env").write_text("# the endpoint\r\n" + "\r\n".join(lines))
    done = run("check", "--env-file", tmp_path / "env", "--json", "--strict")
    settings = json.loads(done.out)["settings"]
    assert done.code == 0 and settings["option.model_id"]["value"] == "a/b"
    assert settings["option.tensor_parallel_degree"] == {
        "value": 4,
        "source": "environment SM_NUM_GPUS",
    }
    assert settings["option.max_num_seqs"]["value"] == 9


def test_a_model_py_may_read_a_key_that_looks_misspelt(run, directory):
    assert run("check", directory(f"{SOUND}option.chat_templates=x", {"model.py": ""})).code == 0


@pytest.mark.parametrize(
    ("line", "level", "source"),
    [
        ("OPTION_SERVED_MODEL_NAME=Zoë".encode("cp1252"), "error", "a.env"),
        (b'HF_TOKEN="hush"', "error", "a.env:2"),
        (b"=hush", "error", "a.env:2"),
        (b"HF_TOKEN=hush # mine", "warning", "a.env:2"),
        (b"HF_TOKEN=hush ", "warning", "a.env:2"),
        (b"A=2", "warning", "a.env:2"),
    ],
)
def test_a_variable_that_is_not_read_as_meant(check, tmp_path, line, level, source):
    (tmp_path / "a.env").write_bytes(b"A=1\n" + line)
    (finding,) = check("", "--env-file", tmp_path / "a.env")["findings"]
    assert (finding["level"], finding["source"]) == (level, source)
    assert "hush" not in finding["message"]


def test_secrets_are_never_printed(run, tmp_path, monkeypatch):
    monkeypatch.setenv("OPTION_API_KEY", "hush4")
    lines = [
        "option.hf_token=hush1",
        "option.api_key=hush2 ",
        "option.api_kye=hush3",
        "option.env=A=1,HF_TOKEN=hush5",
    ]
    lines += [
        'option.kv_transfer_config={"url": "redis://u:hush6@h", "password": "hush7"}',
        "option.hf_token=hush8 # x",
    ]
    (tmp_path / "serving.properties").write_text("\n".join([*lines, "option.max_loras=wrong"]))
    for command in (["check"], ["check", "--json"], ["serve"], ["package"]):
        done = run(*command, tmp_path)
        assert done.code == 1 and "hush" not in done.out + done.err


def test_bad_local_adapters(run, tiny, tmp_path):
    adapters = {"good": tiny.a, "bad": models.altered(tiny.a, tmp_path / "x", r=64)}
    done = run(
        "check", write_model_dir(tmp_path / "m", "async", model_id=tiny.base, adapters=adapters)
    )
    assert (
        done.code == 1 and "error: adapters/bad: the adapter is unusable: its rank 64" in done.out
    )
    assert "adapters/good" not in done.out


def test_it_imports_no_engine():
    code = (
        "import sys, slotwise.cli\n"
        "slotwise.cli.app(['check', 'properties/vllm-rolling'], standalone_mode=False)\n"
        "print({'torch', 'vllm', 'transformers', 'boto3'} & set(sys.modules))"
    )
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=djl.ROOT, capture_output=True, text=True
    )
    assert done.stdout.endswith("set()\n")


def test_an_installed_engine_overrides_the_generated_list(tmp_path, monkeypatch):
    (tmp_path / "engine").mkdir()
    (tmp_path / "engine" / "arg_utils.py").write_text(
        "class EngineArgs:\n    brand_new: int | None = 1\n"
    )
    monkeypatch.setattr(engine_keys, "package_folder", lambda _: tmp_path)
    assert engine_keys.engine_keys.__wrapped__("vllm") == {"brand_new": "int"}
    monkeypatch.setattr(engine_keys, "package_folder", lambda _: None)
    assert engine_keys.engine_keys.__wrapped__("vllm")["enforce_eager"] == "bool"


def test_at_load_an_unknown_key_warns_and_a_wrong_value_stops(tmp_path, capsys):
    sent = {
        "model_dir": str(tmp_path),
        "rolling_batch": "vllm",
        "cluster_size": 1,
        "foo": "1",
        "adapters": "x",
    }
    sent.update(tensor_parallel_degree="8", tensor_parallel_size="2", output_formatter=print)
    settings = load.from_djl(sent, asynchronous=False)
    assert (settings.mode, settings.engine, settings.tensor_parallel_degree) == (
        "rolling",
        "vllm",
        2,
    )
    assert "option.foo is unknown" in capsys.readouterr().out
    with pytest.raises(LoadError, match=r"option\.max_model_len=big"):
        load.from_djl({**sent, "max_model_len": "big"}, asynchronous=False)


@pytest.mark.parametrize("image", ["lmi", "trtllm"])
def test_the_images_set_what_package_prints(image):
    text = (djl.ROOT / "docker" / f"{image}.Dockerfile").read_text()
    for name, value in VARIABLES.items():
        assert f"{name}=" in text and value.split()[-1] in text


@pytest.mark.parametrize(("pending", "warns"), [(240, False), (241, True)])
def test_fair_shares_in_rolling_mode_need_spare_slots(run, tmp_path, pending, warns):
    lines = ["rolling_batch=vllm", "tenant_weights=gold=3", f"max_pending_requests={pending}"]
    (tmp_path / "serving.properties").write_text("".join(f"option.{line}\n" for line in lines))
    advice = "fair shares need 16 spare slots"
    assert (advice in " ".join(run("check", tmp_path).out.split())) == warns
