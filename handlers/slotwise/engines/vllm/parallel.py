"""Prepares vLLM for several GPUs or hosts, and runs it on the hosts that take no requests."""

import argparse
import importlib.util
import os
import socket
from typing import Any

from vllm.platforms import current_platform

from slotwise.common.errors import LoadError, describe
from slotwise.common.logs import log
from slotwise.common.processes import Reaper
from slotwise.engines.vllm import arguments
from slotwise.settings import parallel
from slotwise.settings.model import Settings

_LOOPBACK = "127.0.0.1"


def prepare(settings: Settings, args: Any) -> None:
    """Refuse a layout that cannot start, and keep one host's traffic on loopback.

    Call it before vLLM starts any process, because they read these variables when they start.
    """
    layout = parallel.layout_of(settings)
    if layout.on_ray and importlib.util.find_spec("ray") is None:
        name = parallel.ray_options(settings)[0]
        raise LoadError(
            f"option.{name}=ray is refused: Ray is not installed; install it, or remove the "
            "option and span hosts with option.nnodes, option.node_rank and option.master_addr"
        )
    if current_platform.is_cuda_alike():
        shortage = parallel.too_few_gpus(layout, current_platform.device_count())
        if shortage:
            raise LoadError(shortage)
    if layout.on_one_host and not args.kv_transfer_config:
        _stay_on_loopback(layout)


def _stay_on_loopback(layout: parallel.Layout) -> None:
    defaults = {"VLLM_HOST_IP": _LOOPBACK}
    if layout.replicas > 1 and "lo" in dict(socket.if_nameindex()).values():
        # Gloo and NCCL choose an interface themselves, whatever vLLM's own address is.
        defaults.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    for name, value in defaults.items():
        if not os.environ.get(name):
            os.environ[name] = value


def run_headless(settings: Settings) -> None:
    """Lend this host's devices to the engine of node 0, until either of the two stops."""
    from vllm.entrypoints.cli import serve

    os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
    args = arguments.engine_arguments(settings)
    prepare(settings, args)
    log.info(
        "node %d of %d takes no requests; it joins %s:%d",
        args.node_rank,
        args.nnodes,
        args.master_addr,
        args.master_port,
    )
    _reaper = Reaper()  # it must live as long as vLLM's processes do
    try:
        serve.run_headless(argparse.Namespace(**vars(args), api_server_count=0))
    except Exception as error:
        raise LoadError(f"vLLM failed on node {args.node_rank}: {describe(error)}") from error
    # A signal leaves by SystemExit. Any other end is a failure, which a supervisor must see.
    raise LoadError(f"vLLM's workers on node {args.node_rank} have stopped; restart every node")
