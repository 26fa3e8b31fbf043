"""vLLM on two hosts, which are network namespaces here. It needs root and iproute2.

pytest collects this file only when it is named, because its name does not start with test_.
"""

import json
import os
import subprocess
import sys

import pytest

from tests.support import models
from tests.support.client import lmi
from tests.support.servers import VLLM_ON_CPU, Server, eventually, write_model_dir
from tests.trials.one_host import MAY_COMPILE, WITH_WARM_UP

pytestmark = [pytest.mark.vllm, pytest.mark.slow]

ADDRESSES = ("192.0.2.1", "192.0.2.2")  # from a range that is reserved for examples
INTERFACE = "link0"
TOKENS = 12
LAYOUTS = {
    "tensor": {"tensor_parallel_size": 2},
    "pipeline": {"pipeline_parallel_size": 2, **WITH_WARM_UP},
    "data": {"data_parallel_size": 2},
}


def ip(*words):
    subprocess.run(["ip", *words], check=True)


@pytest.fixture
def hosts():
    """Yield the names of two namespaces that reach each other and nothing else."""
    names = [f"slotwise-{os.getpid()}-{rank}" for rank in (0, 1)]
    try:
        for name in names:
            ip("netns", "add", name)
        peer = ("peer", "name", INTERFACE, "netns", names[1])
        ip("-n", names[0], "link", "add", INTERFACE, "type", "veth", *peer)
        for name, address in zip(names, ADDRESSES, strict=True):
            ip("-n", name, "address", "add", f"{address}/24", "dev", INTERFACE)
            ip("-n", name, "link", "set", INTERFACE, "up")
            ip("-n", name, "link", "set", "lo", "up")
        yield names
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], check=False)


def start_node(folder, namespace, rank, compiles):
    command = ["ip", "netns", "exec", namespace, sys.executable, "-m", "slotwise", "serve"]
    variables = {
        "OPTION_NODE_RANK": str(rank),
        "VLLM_HOST_IP": ADDRESSES[rank],
        "GLOO_SOCKET_IFNAME": INTERFACE,
    }
    if compiles:
        variables.update(MAY_COMPILE)
    command += [str(folder), "--port", "{port}"]
    return Server(folder, "native", command=command, env=variables)


def ask(node, namespace, body):
    """Send a request from inside the namespace, since its loopback is its own."""
    command = ["ip", "netns", "exec", namespace, "curl", "--silent", "--noproxy", "*"]
    command += ["--max-time", "60", "--header", "Content-Type: application/json"]
    command += ["--data", json.dumps(body), f"{node.url}/invocations"]
    return json.loads(subprocess.run(command, check=True, capture_output=True).stdout)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_two_hosts_serve_from_one_model_directory(tiny, tmp_path, hosts, layout):
    compiles = layout == "pipeline"
    # Both namespaces see one file system, as hosts that share node 0's TMPDIR would.
    adapters = {} if compiles else {"a": tiny.a}
    folder = write_model_dir(
        tmp_path,
        "async",
        adapters=adapters,
        model_id=tiny.base,
        nnodes=2,
        master_addr=ADDRESSES[0],
        distributed_executor_backend="mp",
        **{**VLLM_ON_CPU, **LAYOUTS[layout]},
    )
    nodes = [start_node(folder, name, rank, compiles) for rank, name in enumerate(hosts)]

    def one_has_exited():
        return any(node.process.poll() is not None for node in nodes)

    try:
        eventually(lambda: one_has_exited() or "Slotwise is serving" in nodes[0].log, 300, 0.5)
        assert not one_has_exited()
        for name in (None, *adapters):
            choice = {"adapters": name} if name else {}
            reply = ask(nodes[0], hosts[0], {**lmi("Two hosts", TOKENS), **choice})
            assert "details" in reply, reply
            ids = [token["id"] for token in reply["details"]["tokens"]]
            assert ids == models.reference(tiny.base, "Two hosts", TOKENS, adapters.get(name))
    finally:
        for node in nodes:
            print(node.log)
            node.__exit__()
