"""`slotwise serve`."""

import os
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from slotwise.common.errors import LoadError
from slotwise.settings import load, parallel
from slotwise.settings.engine_keys import package_folder
from slotwise.settings.model import Settings

_EXAMPLE = '{"inputs": "The capital of France is", "parameters": {"max_new_tokens": 8}}'


def _run_headless(settings: Settings) -> None:
    """Run a node after the first, in the surroundings that `app.start` gives the first."""
    from slotwise.app import prepare_process

    if package_folder("vllm") is None:
        raise LoadError("option.node_rank needs the package vllm, which is not installed")
    prepare_process(settings)

    from slotwise.engines.vllm.parallel import run_headless

    run_headless(settings)


def serve(
    model_dir: Annotated[Path, typer.Argument(help="A folder with serving.properties or weights.")],
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[
        int, typer.Option(envvar="SAGEMAKER_BIND_TO_PORT", min=0, max=65535, help="0 picks one.")
    ] = 8080,
) -> None:
    """Serve a model directory without DJL. With option.node_rank above 0, join node 0."""
    from slotwise import app
    from slotwise.adapters.copies import Copies
    from slotwise.adapters.lasting import LastingChanges
    from slotwise.hosts.asgi import server

    settings = load.for_native_host(model_dir, os.environ)
    if parallel.layout_of(settings).headless:
        _run_headless(settings)
        return
    listener = server.bind(host, port)
    address = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    address = f"[{address}]" if ":" in address else address
    url = f"http://{address}:{listener.getsockname()[1]}"
    key = ' -H "Authorization: Bearer $API_KEY"' if settings.api_key else ""
    progress = Console(stderr=True).status("Loading the model")

    def ready() -> None:
        progress.stop()
        print(
            f"\nSlotwise is serving on {url}. Open that in a browser, or try:\n\n"
            f"curl {url}/invocations{key} -H 'Content-Type: application/json' -d '{_EXAMPLE}'\n",
            flush=True,
        )

    with progress:
        copies, lasting = Copies(os.getpid()), LastingChanges(settings.model_dir)
        server.run(lambda: app.start(settings, copies, lasting=lasting), listener, ready)
