"""Pictures on the torch engine.

The model's own code runs its vision tower and puts the result among the prompt's embeddings. It is
stopped just before its language model runs, and those embeddings are prefilled like any others.
That is right only if the language model is given nothing else, which each request checks.
"""

import copy
import dataclasses
import hashlib
from typing import Any

import torch
import transformers

from slotwise.common.errors import LoadError, RequestError, UnrenderableError, describe
from slotwise.common.logs import log
from slotwise.common.spares import Spares
from slotwise.engines.torch.model import Model, loading
from slotwise.protocol.chat import Conversation, PrintChat
from slotwise.protocol.engine import EngineInfo, RenderChat, RenderedChat
from slotwise.settings.model import Settings, TorchOptions
from slotwise.settings.refusals import most_pictures

_USE_VLLM = "use the vllm engine"
_UNLIMITED = 1 << 20


class _PictureRenderer:
    def __init__(self, processor: Any) -> None:
        # A processor reconfigures its tokenizer on each call, so each thread needs a copy.
        self._copies = Spares(lambda: copy.deepcopy(processor), ready=1)

    def __call__(self, chat: Conversation, print_chat: PrintChat) -> RenderedChat:
        pictures, prompt = [part.image for part in chat.media], print_chat(chat)
        with self._copies.borrow() as processor:
            try:
                inputs = processor(
                    text=[prompt],
                    images=[pictures],
                    add_special_tokens=chat.add_special_tokens,
                    return_tensors="pt",
                )
            except Exception as error:  # each processor raises what it likes
                raise UnrenderableError(error, "the model's processor") from None
        return RenderedChat(inputs["input_ids"][0].tolist(), media=inputs)


def with_pictures(
    info: EngineInfo, settings: Settings, options: TorchOptions, model: Model
) -> tuple[EngineInfo, RenderChat | None]:
    """Let chats have pictures, if the model takes them. Otherwise say why it does not."""
    if model.text_config is model.config:
        return info, None
    refusals = {
        kind: f"the torch engine takes no {kind}; {_USE_VLLM}" for kind in ("audio", "video")
    }
    try:
        if model.module.config.model_type != model.config.model_type:
            raise LoadError(f"the torch engine loads only this family's text model; {_USE_VLLM}")
        with loading(settings) as source:
            processor = transformers.AutoProcessor.from_pretrained(settings.model, **source)
        if not hasattr(processor, "image_processor"):
            raise LoadError("the model has no image processor")
    except Exception as error:  # the model still serves text
        reason = str(error.__cause__ or error) if isinstance(error, LoadError) else describe(error)
        refusals["image"] = " ".join(reason.split())
        log.warning("pictures are refused: %s", refusals["image"])
        return dataclasses.replace(info, refusals={**info.refusals, **refusals}), None
    limit = most_pictures(options.limit_mm_per_prompt)
    info = dataclasses.replace(
        info,
        chat_template=processor.chat_template,
        media={"image": _UNLIMITED if limit is None else limit},
        refusals={**info.refusals, **refusals},
    )
    return info, _PictureRenderer(processor)


def digest(inputs: Any) -> bytes | None:
    """Identify a chat's pictures, whatever its text. None if the processor's output is unusual."""
    result = hashlib.sha256()
    for name, value in sorted(inputs.items()):
        if not isinstance(value, torch.Tensor):
            return None
        if value.is_floating_point() or value.shape != inputs["input_ids"].shape:
            result.update(f"{name} {value.dtype} {value.shape}".encode())
            result.update(value.contiguous().view(-1).view(torch.uint8).numpy().data)
    return result.digest()


def is_past_pictures(model: Model, token_ids: list[int], done: int) -> bool:
    """Say whether the first `done` tokens hold every picture, so that none has to be embedded."""
    marker = getattr(model.config, "image_token_id", None)
    return marker in token_ids[:done] and marker not in token_ids[done:]


class _Reached(Exception):
    """Carries the arguments with which the language model was about to be called."""


def _stop(_: Any, positional: Any, named: Any) -> None:
    raise _Reached(positional, named)


def _is_plain(name: str, value: Any, length: int) -> bool:
    """Say whether the language model would do the same without this argument."""
    if name == "inputs_embeds" or not isinstance(value, torch.Tensor | dict | list | tuple):
        return True
    if not isinstance(value, torch.Tensor) or value.numel() != length:
        return False
    if name in ("position_ids", "cache_position"):
        return value.flatten().tolist() == list(range(length))
    return name == "attention_mask" and bool(value.all())


def embed(model: Model, inputs: Any) -> torch.Tensor:
    """Return a prompt's embeddings, with its pictures in their places. Use the engine's thread."""
    dtype, arguments = model.module.dtype, {}
    for name, value in inputs.items():
        if isinstance(value, torch.Tensor):
            value = value.to(model.device, dtype if value.is_floating_point() else None)
        arguments[name] = value
    hook = model.module.get_decoder().register_forward_pre_hook(_stop, with_kwargs=True)
    try:
        model.module(**arguments, use_cache=False)
    except _Reached as reached:
        positional, named = reached.args
        embeddings, length = named.get("inputs_embeds"), inputs["input_ids"].shape[1]
        is_plain = all(_is_plain(name, value, length) for name, value in named.items())
        if is_plain and not positional and embeddings is not None and embeddings.shape[1] == length:
            return torch.as_tensor(embeddings[0])
    except ValueError as error:
        raise RequestError(f"the model refuses the chat's pictures: {error}") from None
    finally:
        hook.remove()
    raise RequestError(
        f"images are refused: {model.config.model_type} gives them attention or positions of their "
        f"own, which the torch engine would get wrong; {_USE_VLLM}",
        param="prompt",
    )
