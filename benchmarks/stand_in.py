"""DJL entry points that run on a stand-in engine: every slot gets one token a step.

BENCH_HANDLER chooses slotwise, djl (its own vLLM handler) or constant (no handler at all).
"""

import asyncio
import os
import time
from types import SimpleNamespace
from typing import Any

from transformers import AutoConfig, AutoTokenizer

STEP_SECONDS = float(os.environ.get("BENCH_STEP_SECONDS", "0.04"))
TEXT = "The quick brown fox, having jumped over the lazy dog, wrote a letter to a café in Zürich.\n"


def _logprob(count: int) -> float:
    return -0.7564751505851746 - count / 7


def _sleep_until_step(last: float) -> float:
    time.sleep(max(last + STEP_SECONDS - time.monotonic(), 0))
    return time.monotonic()


def slotwise_handler() -> Any:
    import slotwise.engines
    from slotwise.engines.base import Inbox
    from slotwise.protocol.engine import Engine, EngineInfo, Sequence, Sink, Step

    class StandIn(Engine):
        def __init__(self, model: str) -> None:
            tokenizer = AutoTokenizer.from_pretrained(model)
            options = dict.fromkeys(("ignore_eos", "prompt_embeds"))
            self.info = EngineInfo(
                "stand-in", tokenizer, 1 << 20, len(tokenizer), 4096, frozenset(), options
            )
            self._tokens = tokenizer.encode(TEXT)
            self._running: dict[Inbox, list[int]] = {}
            self._clock: asyncio.Task[None] | None = None

        async def _tick(self) -> None:
            while self._running:
                await asyncio.sleep(STEP_SECONDS)
                for inbox, state in self._running.items():
                    count = state[0] = state[0] + 1
                    token = self._tokens[count % len(self._tokens)]
                    inbox.put(
                        Step(
                            (token,),
                            (_logprob(count),),
                            None,
                            "length" if count >= state[1] else None,
                        )
                    )

        async def generate(self, request: Sequence, sink: Sink) -> None:
            inbox = Inbox(sink)
            if "hang" not in request.context.additional_information:
                self._running[inbox] = [0, request.max_tokens]
            if self._clock is None or self._clock.done():
                self._clock = asyncio.create_task(self._tick())
            try:
                await inbox.ended
            finally:
                self._running.pop(inbox, None)

        async def _nothing(self, *_: Any) -> Any:
            """It has no adapters, does not pool, and never dies."""

        pool = load_adapter = unload_adapter = check_health = close = _nothing

    async def load(settings: Any) -> Any:
        return StandIn(settings.model)

    slotwise.engines.load = load
    from slotwise.handler import handle

    return handle


def djl_handler() -> Any:
    """Only vLLM's engine is replaced. Its texts come from a table, so DJL pays no detokenising."""
    from tests.support import upstream

    handle = upstream.rolling_handler()
    import vllm
    from vllm.logprobs import Logprob

    class Engine:
        def __init__(self, arguments: Any) -> None:
            self.tokenizer = AutoTokenizer.from_pretrained(arguments.model)
            config = AutoConfig.from_pretrained(arguments.model)
            self.model_config = SimpleNamespace(max_model_len=1 << 20, hf_config=config)
            self._tokens = [(t, self.tokenizer.decode(t)) for t in self.tokenizer.encode(TEXT)]
            self._running: dict[str, list[Any]] = {}
            self._last = 0.0

        def add_request(self, request_id: str, prompt: Any, params: Any, **_: Any) -> None:
            self._running[request_id] = [
                0,
                params.max_tokens,
                self.tokenizer.encode(prompt["prompt"]),
            ]

        def step(self) -> list[Any]:
            self._last, outputs = _sleep_until_step(self._last), []
            for request_id, state in list(self._running.items()):
                count = state[0] = state[0] + 1
                token, text = self._tokens[count % len(self._tokens)]
                if finished := count >= state[1]:
                    del self._running[request_id]
                scores = [{token: Logprob(_logprob(count), 1, text)}]
                one = vllm.CompletionOutput(
                    0, text, [token], 0.0, scores, finish_reason="length" if finished else None
                )
                outputs.append(
                    vllm.RequestOutput(request_id, None, state[2], None, [one], finished)
                )
            return outputs

    vllm.LLMEngine.from_engine_args = Engine
    return handle


def constant_handler() -> Any:
    """What djl_python's own reading and writing cost, with nothing in between."""
    from djl_python import Output

    line = '{"token": {"id": 7042, "text": " Paris", "log_prob": -0.7564751505851746}}\n'
    items = [Output.binary_encode({"data": line, "last": last}) for last in (False, True)]
    counts: list[int] = []
    last = 0.0

    def handle(inputs: Any) -> Any:
        nonlocal last
        if inputs.is_empty():
            return None
        last, output = _sleep_until_step(last), Output()
        counts.extend([0] * (inputs.get_batch_size() - len(counts)))
        for count in counts:
            output.add(items[count == 127], key="data")
        counts[:] = [count + 1 for count in counts if count < 127]
        return output

    return handle


_HANDLERS = {"slotwise": slotwise_handler, "djl": djl_handler, "constant": constant_handler}
handle = _HANDLERS[os.environ["BENCH_HANDLER"]]()
