"""The flags of vLLM's own server as settings, with no server."""

import types

import pytest

from slotwise.common.errors import LoadError
from slotwise.settings import load

DECORATORS = "from model_hosting_container_standards.common.fastapi.middleware import *"


@pytest.fixture
def read(tmp_path):
    """`engine` has flags of vLLM's engine, and the other keywords those of its front end."""
    weights, folder = tmp_path / "weights", tmp_path / "model"
    weights.mkdir()
    folder.mkdir()
    (weights / "config.json").write_text("{}")

    def read_(engine=None, variables=None, files=None, **front_end):
        for name, text in (files or {}).items():
            (folder / name).write_text(text)
        engine = {"model": str(weights), **(engine or {})}
        flags = {**engine, **front_end, "engine_flags": set(engine)}
        variables = {"SAGEMAKER_MODEL_PATH": str(folder), **(variables or {})}
        return load.for_vllm_server(flags, variables)

    return read_


def test_defaults_are_vllms(read, tmp_path):
    settings = read()
    assert settings.engine == "vllm" and not settings.enable_lora
    assert list(settings.served_names) == [str(tmp_path / "weights")]
    assert str(settings.tensor_parallel_degree) == "1"


def test_flags_keep_their_meaning(read, tmp_path):
    engine = {"served_model_name": ["one", "two"], "max_num_seqs": 7, "max_model_len": 99}
    modules = [
        types.SimpleNamespace(name="near", path=str(tmp_path)),
        types.SimpleNamespace(name="far", path="someone/adapter"),
    ]
    settings = read(engine, lora_modules=modules, api_key=["k1", "k2"], port=1, root_path="/x")
    assert list(settings.served_names) == ["one", "two"] and settings.batch_size == 7
    assert settings.engine_args["max_model_len"] == "99"
    assert settings.listed_adapters == {"near": str(tmp_path), "far": "hf://someone/adapter"}
    keys = [settings.api_key, *settings.other_api_keys]
    assert [key.get_secret_value() for key in keys] == ["k1", "k2"]


def test_a_relative_template_is_found_from_the_working_directory(read, tmp_path, monkeypatch):
    (tmp_path / "chat.jinja").write_text("{{ messages }}")
    monkeypatch.chdir(tmp_path)
    assert read(chat_template="chat.jinja").chat_template == str(tmp_path / "chat.jinja")
    assert read(chat_template="{{ messages }}").chat_template == "{{ messages }}"


def test_a_served_name_stays_whole(read, tmp_path):
    names = ["My Model", "a,b"]
    assert read({"served_model_name": names}).served_names == names
    spaced = str((tmp_path / "weights").rename(tmp_path / "my weights"))
    assert read({"model": spaced}).served_names == [spaced]
    by_option = read({"model": spaced}, {"OPTION_SERVED_MODEL_NAME": "a,b"})
    assert by_option.served_names == ["a", "b"]


def test_the_bare_token_flag_is_not_a_token(read):
    assert read({"hf_token": True}).hf_token is None


def test_vllms_bound_on_its_queue_bounds_slotwises(read):
    assert read({"max_num_queued_reqs": 8}).max_pending_sequences == 8


def test_vllms_variable_gives_the_key(read):
    assert read(variables={"VLLM_API_KEY": "k"}).api_key.get_secret_value() == "k"


def test_lmis_batch_size_is_the_engines(read):
    assert read(variables={"OPTION_MAX_ROLLING_BATCH_SIZE": "8"}).max_num_seqs == 8


def test_sources_may_agree(read):
    files = {"serving.properties": "option.max_model_len=99\n"}
    settings = read({"max_model_len": 99}, {"OPTION_MAX_MODEL_LEN": "99"}, files)
    assert settings.engine_args["max_model_len"] == "99"


@pytest.mark.parametrize(
    ("engine", "option", "value"),
    [
        ({"max_model_len": 99}, "max_model_len", "98"),
        ({"max_num_seqs": 4}, "max_rolling_batch_size", "8"),
        ({"tensor_parallel_size": 2}, "tensor_parallel_degree", "4"),
        ({"served_model_name": ["one"]}, "served_model_name", "two"),
        ({"served_model_name": ["one"]}, "served_model_name", "One"),
        ({"enable_lora": False}, "enable_lora", "true"),
        ({"hf_overrides": {"a": 1}}, "hf_overrides", '{"a": 2}'),
        ({}, "model_id", "someone/other"),
    ],
)
def test_a_flag_and_an_option_that_disagree_stop_the_start(read, engine, option, value):
    with pytest.raises(LoadError, match=option):
        read(engine, {f"OPTION_{option.upper()}": value})
    with pytest.raises(LoadError, match=option):
        read(engine, files={"serving.properties": f"option.{option}={value}\n"})


def test_a_variable_and_the_file_that_disagree_stop_the_start(read):
    files = {"serving.properties": "option.max_model_len=99\n"}
    with pytest.raises(LoadError, match="contradicts"):
        read(variables={"OPTION_MAX_MODEL_LEN": "98"}, files=files)


def test_keys_that_disagree_stop_the_start_and_are_not_shown(read):
    with pytest.raises(LoadError, match="--api-key") as raised:
        read(variables={"OPTION_API_KEY": "sesame"}, api_key=["swordfish"])
    assert "sesame" not in str(raised.value) and "swordfish" not in str(raised.value)


@pytest.mark.parametrize(
    ("given", "named"),
    [
        ({"response_role": "robot"}, "--response-role"),
        ({"tool_server": "demo"}, "--tool-server"),
        ({"enable_log_outputs": True}, "--enable-log-outputs"),
        ({"grpc": True}, "--grpc"),
        ({"of_a_later_release": 1}, "--of-a-later-release"),
        ({"api_server_count": 2}, "--api-server-count"),
        ({"engine": {"skip_tokenizer_init": True}}, "--skip-tokenizer-init"),
        ({"engine": {"tokens_only": True}}, "--tokens-only"),
        ({"engine": {"max_num_queued_tokens": 99}}, "--max-num-queued-tokens"),
        ({"variables": {"VLLM_LORA_RESOLVER_CACHE_DIR": "/x"}}, "VLLM_LORA_RESOLVER_CACHE_DIR"),
        ({"files": {"model.py": DECORATORS}}, "CUSTOM_SCRIPT_FILENAME"),
        ({"variables": {"OPTION_LLM_ENGINE": "torch"}}, "torch"),
        ({"variables": {"VLLM_USE_RUST_FRONTEND": "1"}}, "VLLM_USE_RUST_FRONTEND"),
        ({"variables": {"CUSTOM_FASTAPI_PING_HANDLER": "m:f"}}, "CUSTOM_FASTAPI_PING_HANDLER"),
        ({"files": {"model.py": "@custom_invocation_handler"}}, "custom_invocation_handler"),
    ],
)
def test_what_cannot_be_honoured_stops_the_start_by_name(read, given, named):
    with pytest.raises(LoadError, match=named):
        read(**given)
