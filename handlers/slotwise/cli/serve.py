"""`slotwise serve`."""

import os
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from slotwise.settings import load

_EXAMPLE = '{"inputs": "The capital of France is", "parameters": {"max_new_tokens": 8}}'


def serve(
    model_dir: Annotated[Path, typer.Argument(help="A folder with serving.properties or weights.")],
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[
        int, typer.Option(envvar="SAGEMAKER_BIND_TO_PORT", min=0, max=65535, help="0 picks one.")
    ] = 8080,
) -> None:
    """Serve a model directory without DJL."""
    from slotwise import app
    from slotwise.core.adapters.store import Store
    from slotwise.hosts.asgi import server

    settings = load.for_native_host(model_dir, os.environ)
    listener = server.bind(host, port)
    address = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    address = f"[{address}]" if ":" in address else address
    url = f"http://{address}:{listener.getsockname()[1]}"
    key = ' -H "Authorization: Bearer $API_KEY"' if settings.api_key else ""
    progress = Console(stderr=True).status("Loading the model")

    def ready() -> None:
        progress.stop()
        print(
            f"\nSlotwise is serving on {url}. Try:\n\n"
            f"curl {url}/invocations{key} -H 'Content-Type: application/json' -d '{_EXAMPLE}'\n",
            flush=True,
        )

    with progress:
        server.run(lambda: app.start(settings, Store(os.getpid())), listener, ready)
