"""Data parallelism on real vLLM."""

import functools
import ipaddress

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support import models
from tests.support.client import lmi, post, together
from tests.support.servers import VLLM_ON_CPU, Server, write_model_dir

pytestmark = [pytest.mark.vllm, pytest.mark.slow, pytest.mark.long]

TOKENS = 12


@pytest.fixture(scope="module")
def replicas(tiny, tmp_path_factory):
    folder = write_model_dir(
        tmp_path_factory.mktemp("replicas"),
        "async",
        adapters={"a": tiny.a, "b": tiny.b},
        model_id=tiny.base,
        data_parallel_size=2,
        **VLLM_ON_CPU,
    )
    # The other tests set these. Here Slotwise has to choose loopback itself.
    with Server(folder, "native", env={"VLLM_HOST_IP": "", "GLOO_SOCKET_IFNAME": ""}) as server:
        yield server


def finished_by_replica(server):
    counts = {"0": 0, "1": 0}
    for family in text_string_to_metric_families(server.http.get("/metrics").text):
        for sample in family.samples:
            if sample.name == "vllm:request_success_total":
                counts[sample.labels["engine"]] += sample.value
    return counts


@pytest.mark.parametrize("name", [None, "a", "b"])
def test_both_replicas_give_the_reference_tokens(replicas, tiny, name):
    prompts = [f"Prompt number {number} is" for number in range(12)]
    adapter = getattr(tiny, name) if name else None
    choice = {"adapters": name} if name else {}
    before = finished_by_replica(replicas)
    answers = together(
        [functools.partial(post, replicas, {**lmi(one, TOKENS), **choice}) for one in prompts]
    )
    for prompt, answer in zip(prompts, answers, strict=True):
        assert answer.ids == models.reference(tiny.base, prompt, TOKENS, adapter)
    after = finished_by_replica(replicas)
    assert after["0"] > before["0"] and after["1"] > before["1"], (before, after)


def test_replicas_on_one_host_listen_on_loopback_only(replicas):
    listening = {
        connection.laddr
        for process in (replicas.process, *replicas.family())
        for connection in process.net_connections("tcp")
        if connection.status == psutil.CONN_LISTEN
    }
    assert ("127.0.0.1", replicas.port) in listening
    exposed = [
        address
        for address in listening
        if not ipaddress.ip_address(address.ip.removeprefix("::ffff:")).is_loopback
    ]
    assert not exposed
