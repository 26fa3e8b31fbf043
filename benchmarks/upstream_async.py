"""DJL 0.34's own async vLLM handler, as an entry point, with the names that vLLM has moved.

Only completions are wired up. The handler serves the LMI schema through them too.
"""

import importlib
import sys
from types import ModuleType
from typing import Any

from vllm.entrypoints.openai.chat_completion import protocol as chat
from vllm.entrypoints.openai.completion import protocol as completion
from vllm.entrypoints.openai.completion.serving import OpenAIServingCompletion
from vllm.entrypoints.openai.models.protocol import BaseModelPath
from vllm.entrypoints.openai.models.serving import OpenAIServingModels
from vllm.entrypoints.serve.engine.protocol import ErrorResponse
from vllm.renderers.online_renderer import OnlineRenderer
from vllm.v1.engine.async_llm import AsyncLLM

from tests.support.upstream import restore_names


def _module(name: str, **members: Any) -> None:
    try:
        module = importlib.import_module(name)
    except ImportError:
        module = sys.modules[name] = ModuleType(name)
    vars(module).update(members)


def _completions(engine: Any, config: Any, models: Any, request_logger: None) -> Any:
    renderer = OnlineRenderer(
        config,
        engine.renderer,
        request_logger=None,
        chat_template=None,
        chat_template_content_format="auto",
    )
    return OpenAIServingCompletion(engine, models, online_renderer=renderer, request_logger=None)


class _Engine(AsyncLLM):
    async def get_tokenizer(self) -> Any:
        return self.renderer.tokenizer

    async def get_model_config(self) -> Any:
        return self.model_config


restore_names()
_OLD = "vllm.entrypoints.openai"
_SCHEMAS = {k: v for m in (chat, completion) for k, v in vars(m).items() if "Completion" in k}
_module(f"{_OLD}.protocol", ErrorResponse=ErrorResponse, **_SCHEMAS)
_module(f"{_OLD}.serving_chat", OpenAIServingChat=lambda *_, **__: None)
_module(f"{_OLD}.serving_completion", OpenAIServingCompletion=_completions)
_module(
    f"{_OLD}.serving_models",
    BaseModelPath=BaseModelPath,
    OpenAIServingModels=lambda engine, _, paths: OpenAIServingModels(engine, paths),
)
_module("vllm", AsyncLLMEngine=_Engine)
_module("vllm.utils", kill_process_tree=sys.exit)
_module("vllm.transformers_utils.tokenizer", AnyTokenizer=object)
_module("vllm.sequence", Logprob=object)

# Its session manager opens a CloudWatch client, and the handler fails without a manager.
_module("djl_python.session_manager", SessionManager=lambda _: None)

handle = importlib.import_module("djl_python.lmi_vllm.vllm_async_service").handle
