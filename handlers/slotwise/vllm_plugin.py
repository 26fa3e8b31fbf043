"""vLLM's entry points: `VLLM_PLUGINS=slotwise`.

vLLM logs and skips a plugin that cannot be imported or made, and would then serve without
Slotwise. So nothing here can fail until vLLM calls a method, where an error stops the server.
"""

import os
from typing import Any

NAME = "slotwise"


def prepare() -> None:
    """vLLM calls this in each of its processes, also when VLLM_PLUGINS is not set at all."""
    if NAME in os.environ.get("VLLM_PLUGINS", "").split(","):
        from slotwise.engines.vllm import server

        server.before_the_engine(_configure)


def _configure(flags: Any) -> None:
    from slotwise import in_vllm

    in_vllm.configure(flags)


class Plugin:
    name = NAME
    required_tasks = None

    def attach_router(self, app: Any) -> None:
        from slotwise import in_vllm

        in_vllm.attach(app)

    async def init_state(self, engine_client: Any, state: Any, args: Any) -> None:
        from slotwise import in_vllm

        await in_vllm.start(engine_client, state, args)
