"""vLLM's AsyncLLM with nothing in front of it. Each request to this server times one whole load."""

import asyncio
import json
import statistics
import sys
import time
import uuid
from typing import Any

import uvloop


async def _load(llm: Any, job: dict[str, Any]) -> dict[str, float]:
    from vllm.sampling_params import RequestOutputKind, SamplingParams

    work, firsts, tokens = iter(zip(job["prompts"], job["lengths"], strict=True)), [], 0

    async def client() -> None:
        nonlocal tokens
        for prompt, length in work:
            params = SamplingParams(
                temperature=0,
                max_tokens=length,
                ignore_eos=True,
                logprobs=job["logprobs"],
                detokenize=False,  # as Slotwise asks, so that vLLM does the same work for both
                output_kind=RequestOutputKind.DELTA,
            )
            sent: float | None = time.perf_counter()
            (rendered,) = llm.renderer.render_cmpl([{"prompt": prompt}])
            async for output in llm.generate(rendered, params, uuid.uuid4().hex):
                tokens += len(output.outputs[0].token_ids)
                if sent:
                    firsts.append(time.perf_counter() - sent)
                    sent = None

    began = time.perf_counter()
    await asyncio.gather(*(client() for _ in range(job["streams"])))
    seconds = time.perf_counter() - began
    return {"tokens_per_second": tokens / seconds, "ttft_ms": statistics.median(firsts) * 1000}


async def main(port: int, arguments: dict[str, Any]) -> None:
    import uvicorn
    from starlette.applications import Starlette
    from starlette.responses import JSONResponse
    from starlette.routing import Route
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.v1.engine.async_llm import AsyncLLM

    llm = AsyncLLM.from_engine_args(AsyncEngineArgs(**arguments))

    async def answer(request: Any) -> JSONResponse:
        return JSONResponse(
            await _load(llm, await request.json()) if request.method == "POST" else {}
        )

    app = Starlette(routes=[Route("/health", answer), Route("/load", answer, methods=["POST"])])
    await uvicorn.Server(uvicorn.Config(app, host="127.0.0.1", port=port)).serve()


if __name__ == "__main__":
    uvloop.run(main(int(sys.argv[1]), json.loads(sys.argv[2])))
