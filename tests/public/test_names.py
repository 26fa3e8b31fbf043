"""The documented names. Each list may grow, but a name that leaves one breaks somebody's code."""

import dataclasses
import subprocess
import sys

import pytest
import typer

import slotwise
from slotwise import cli
from slotwise.settings.model import Options
from tests.servers.conftest import new_server
from tests.support import djl
from tests.support.client import lmi, post
from tests.support.servers import eventually

EXPORTS = """
    Caller Refuse RequestContext Usage current_request logits_processor on_caller on_finish on_reply
    on_request
"""
COMMANDS = {
    "check": "--env-file --json --strict",
    "serve": "--host --port",
    "package": "--output -o --python --machine",
    "deploy": """--endpoint --s3 --image --role --instance-type --instance-count --env --env-file
        --extra --region --timeout --dry-run""",
    "invoke": """--chat --stream --adapter --request-id --extra-inputs --component --region
        --api-key""",
    "replay": "--against --concurrency --tolerance --report --output --region --api-key",
    "batch": "--output --concurrency --retry-seconds --region --api-key",
    "remove": "--region",
    "adapters": "",
}
OPTIONS = """
    model_id task normalize revision trust_remote_code hf_token llm_engine dtype
    tensor_parallel_degree pipeline_parallel_degree max_rolling_batch_size max_num_seqs enable_lora
    max_loras max_cpu_loras max_lora_rank adapter_roots adapter_code adapter_store
    adapter_store_refresh adapter_store_max_adapters adapter_store_max_bytes adapter_max_bytes
    fair_scheduling tenant_header tenant_weights tenant_max_running tenant_max_pending
    served_model_name chat_template chat_template_content_format tool_call_parser
    enable_auto_tool_choice reasoning_parser enable_reasoning response_template lmcache_config_file
    lmcache_auto_config allowed_media_domains allowed_local_media_path max_media_items
    max_media_bytes max_media_pixels media_fetch_timeout enable_stateful_sessions
    sessions_expiration sessions_path max_sessions bedrock_compat tgi_compat output_formatter
    stream_format max_stream_delay unknown_parameters legacy_error_status request_timeout
    enable_abort max_pending_requests max_pending_sequences max_request_bytes stall_timeout
    drain_timeout api_key admin_key allowed_origins log_format log_prompts max_held_bytes
    share_prefix_cache tenant_tokens_per_minute
"""
GET_ROUTES = """
    / /ping /health /metrics /batch /execution-parameters /v1/models /adapters /adapters/a
    /models/m/adapters
"""
POST_ROUTES = """
    / /invocations /predictions/m /models/m/invoke /generate /generate_stream /v1/completions
    /v1/chat/completions /v1/responses /v1/messages /v1/messages/count_tokens /v1/embeddings
    /v1/rerank /v2/rerank /rerank /classify /tokenize /detokenize /endpoints/e/invocations
    /endpoints/e/invocations-response-stream /adapters /adapters/a/update
"""
NATIVE_METRICS = """
    requests_total prompt_tokens_total output_tokens_total pending_requests queue_seconds
    time_to_first_token_seconds request_seconds adapters_refused_total tenant_tokens_total
    tenant_running_sequences tenant_waiting_sequences
"""
DJL_METRICS = """
    Requests Status200 FinishLength PromptTokens OutputTokens QueueSeconds TimeToFirstTokenSeconds
    RequestSeconds
"""


def test_the_exports():
    assert set(EXPORTS.split()) <= set(slotwise.__all__) <= set(dir(slotwise))


def test_the_fields_that_hooks_use():
    for kind, names in {
        slotwise.Caller: "tenant adapters",
        slotwise.Usage: "id tenant adapter status prompt_tokens cached_tokens output_tokens",
    }.items():
        assert set(names.split()) <= {field.name for field in dataclasses.fields(kind)}


@pytest.mark.djl
def test_the_handler_exports_what_djl_calls(tmp_path):
    """The handler imports djl_python, which must not stay in the process of the other tests."""
    code = "from slotwise.handler import *; "
    code += "handle, register_adapter, unregister_adapter, update_adapter"
    subprocess.run([sys.executable, "-c", code], cwd=djl.unpack_python(tmp_path), check=True)


def test_the_commands_and_their_flags():
    commands = typer.main.get_command(cli.app).commands
    for name, flags in COMMANDS.items():
        assert set(flags.split()) <= {flag for one in commands[name].params for flag in one.opts}
    assert {"add", "update", "remove", "list"} <= commands["adapters"].commands.keys()


def test_the_options():
    assert set(OPTIONS.split()) <= Options.model_fields.keys()


def test_the_native_hosts_routes_and_metrics(tiny, tmp_path):
    with new_server(tiny, tmp_path, "native", "async", "scripted") as server:
        for path in GET_ROUTES.split():
            assert server.http.get(path).status_code == 200, path
        for path in POST_ROUTES.split():
            assert post(server, b"{", path=path).status not in (404, 405), path
        assert post(server, b"{", path="/unknown").status == 404
        metrics = server.http.get("/metrics").text
    for name in NATIVE_METRICS.split():
        assert f"# TYPE slotwise_{name} " in metrics


@pytest.mark.djl
def test_the_metrics_that_djl_is_given(tiny, tmp_path):
    env = {"SERVING_PROMETHEUS": "true"}
    with new_server(tiny, tmp_path, "djl", "async", "scripted", env) as server:
        post(server, lmi("hello", 4, adapter_id="a"))

        def has_published_all():
            # Without its HTTP front, DJL's engine logs each metric that it has parsed.
            text = server.http.get("/server/metrics").text if djl.COMPLETE else server.log
            lines = [line for line in text.splitlines() if "Adapter:a|" in line or '="a"' in line]
            return all(f"Slotwise{name}" in "".join(lines) for name in DJL_METRICS.split())

        eventually(has_published_all)
