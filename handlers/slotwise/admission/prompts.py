"""Turns a job's prompts into token ids or embeddings that the model can take."""

import dataclasses
import functools
from dataclasses import dataclass

import numpy as np
import orjson

from slotwise.chat.preparer import ChatPreparer
from slotwise.chat.truncation import fitted
from slotwise.common import limits
from slotwise.common.checks import wrong
from slotwise.common.errors import ErrorKind, RequestError, show
from slotwise.common.tensors import Tensor
from slotwise.protocol.chat import Conversation
from slotwise.protocol.engine import Adapter, Engine, RenderedChat
from slotwise.protocol.jobs import Embeds, GenerateJob, Prompt, Text, Tokens
from slotwise.settings.model import Settings
from slotwise.text.vocabulary import Vocabulary

_ROOM_FOR_A_REPLY = 4096  # tokens that dropping old turns leaves, without max_tokens
_TOO_LONG = "context_length_exceeded: prompt is too long"
_FLOATS = ("float16", "bfloat16", "float32")


@dataclass(slots=True)
class PreparedPrompt:
    token_ids: list[int]
    text: str | None = None  # as it was given
    embeds: Tensor | None = None
    chat: RenderedChat | None = None

    @property
    def length(self) -> int:
        return self.embeds.shape[0] if self.embeds else len(self.token_ids)


def _refuse(problem: str) -> RequestError:
    return RequestError(f"prompt {problem}", param="prompt")


def too_long(message: str) -> RequestError:
    """Frameworks fall back to another model, or shorten the chat, when they see these words."""
    error = RequestError(f"{message} ({_TOO_LONG})", param="prompt")
    error.kind = ErrorKind.TOO_LONG
    return error


def check_token_ids(ids: list[int], size: int) -> None:
    for token in ids:
        if type(token) is not int or not 0 <= token < size:
            raise wrong("each token id in prompt", f"an integer in [0, {size - 1}]", token)


def _size(chat: Conversation) -> int:
    """Count the characters that the prompt will have at least. Old reasoning may be left out."""
    size = sum(len(message.text) for message in chat.messages)
    size += sum(len(call.arguments) for message in chat.messages for call in message.calls)
    tools = chat.tools if chat.may_call else ()
    return size + len(orjson.dumps([tools, chat.documents, chat.template_kwargs])) // 2


class PromptPreparer:
    def __init__(self, engine: Engine, settings: Settings, vocabulary: Vocabulary) -> None:
        self._info, self._vocabulary = engine.info, vocabulary
        self._default_variables = settings.default_chat_template_kwargs
        # vLLM's own server keeps the start token of a text that it truncates.
        start_token = getattr(engine.info.tokenizer, "bos_token_id", None)
        self._start_token = start_token if settings.in_vllm_server else None
        self._chats = ChatPreparer(engine, settings, vocabulary)
        self.encode_text = self._chats.encode_text

    def close(self) -> None:
        self._chats.close()

    def prepare(self, job: GenerateJob, prompt: Prompt, adapter: Adapter | None) -> PreparedPrompt:
        if isinstance(prompt, Embeds):
            return self._embeds(job, prompt.tensor)
        if isinstance(prompt, Conversation):
            prompt = self._with_defaults(prompt)  # its parser reads them too
        prepared = self.tokenize(job, prompt, adapter)
        if isinstance(prompt, Conversation) and prepared.chat:
            self._chats.add_parser(prompt, job.constraint, prepared.chat)
        if job.truncate_to is not None:
            ids = prepared.token_ids
            prepared.token_ids = self._truncated(job, job.truncate_to, ids)
            if isinstance(prompt, Text) and job.add_special_tokens and self._start_token in ids[:1]:
                prepared.token_ids[0] = ids[0]
        self._check_tokens(prepared.token_ids)
        return prepared

    def tokenize(self, job: GenerateJob, prompt: Prompt, adapter: Adapter | None) -> PreparedPrompt:
        if isinstance(prompt, Conversation):
            return self._chat(job, self._with_defaults(prompt), adapter)
        if isinstance(prompt, Text):
            return self._text(job, prompt.text)
        assert isinstance(prompt, Tokens)
        check_token_ids(prompt.ids, self._info.vocab_size)
        return PreparedPrompt(prompt.ids)

    def _with_defaults(self, chat: Conversation) -> Conversation:
        asked = chat.template_variables
        missing = {k: v for k, v in self._default_variables.items() if k not in asked}
        return (
            dataclasses.replace(chat, template_kwargs=missing | chat.template_kwargs)
            if missing
            else chat
        )

    def _check_size(self, characters: int) -> None:
        """Refuse text that cannot fit, without the seconds that tokenising it would take."""
        context = self._info.context_length
        if characters > context * self._vocabulary.longest_token:
            raise too_long(
                f"prompt is {characters} characters long, far past the limit of {context} tokens"
            )

    def _text(self, job: GenerateJob, text: str) -> PreparedPrompt:
        kept = text
        if job.truncate_to is not None:  # tokenise only as much as could be kept
            context = self._info.context_length
            tokens = min(job.truncate_to + 8, context) if job.truncate_to > 0 else context
            most = tokens * self._vocabulary.longest_token
            kept = text[:most] if job.truncate_keeps_start else text[-most:]
        self._check_size(len(kept))
        return PreparedPrompt(self._vocabulary.encode(kept, special=job.add_special_tokens), text)

    def _chat(
        self, job: GenerateJob, chat: Conversation, adapter: Adapter | None
    ) -> PreparedPrompt:
        if adapter and adapter.chat_template:
            chat = dataclasses.replace(chat, template=adapter.chat_template)
        if job.truncate_to is not None and chat.media:
            message = "truncate_to is refused for a chat with media, whose tokens it may cut"
            raise RequestError(message, param="truncate_to")
        if chat.drops_old_turns:
            chat = fitted(chat, functools.partial(self._fits, job))
        size = _size(chat)
        if job.truncate_to is None or size > limits.TRUNCATED_CHAT_BYTES:
            self._check_size(size)
        rendered = self._chats.render(chat)
        return PreparedPrompt(rendered.token_ids, chat=rendered)

    def _fits(self, job: GenerateJob, chat: Conversation) -> bool:
        """Say whether a chat leaves room for the reply."""
        context = self._info.context_length
        reserved = job.max_tokens or context
        if reserved >= context:
            reserved = min(_ROOM_FOR_A_REPLY, context // 4)
        if _size(chat) > context * self._vocabulary.longest_token:
            return False
        return len(self._chats.render(chat).token_ids) + reserved <= context

    def _embeds(self, job: GenerateJob, tensor: Tensor) -> PreparedPrompt:
        if job.truncate_to is not None:
            message = f"truncate_to cannot be used with {job.spelling('prompt')}"
            raise RequestError(message, param="truncate_to")
        width, context = self._info.hidden_size, self._info.context_length
        shape = tensor.shape
        if len(shape) == 3 and shape[0] == 1:
            shape = shape[1:]
        if len(shape) != 2 or not shape[0]:
            raise _refuse(f"must have the shape [tokens, {width}], got {list(shape)}")
        if shape[1] != width:
            raise _refuse(f"is {shape[1]} wide, but the model's hidden size is {width}")
        if shape[0] >= context:
            raise too_long(f"prompt is {shape[0]} tokens long; the context holds {context}")
        if tensor.dtype not in _FLOATS:
            raise _refuse(f"must be one of {', '.join(_FLOATS)}, got {tensor.dtype}")
        if not tensor.is_finite():
            raise _refuse("holds NaN or infinity")
        rows = np.require(tensor.array.reshape(-1, width), requirements=["C", "W"])
        return PreparedPrompt([], "", Tensor(rows, tensor.dtype))

    def _truncated(self, job: GenerateJob, keep: int, ids: list[int]) -> list[int]:
        if keep == 0:
            raise wrong("truncate_to", "at least 1, or -1 for what fits", keep)
        if keep == -1:
            reserved = job.max_tokens or job.defaults.max_tokens or 1
            if reserved >= self._info.context_length:
                reserved = 1  # no prompt could leave that much room, so max_tokens is cut down
            keep = self._info.context_length - reserved
        return ids[:keep] if job.truncate_keeps_start else ids[-keep:]

    def _check_tokens(self, ids: list[int]) -> None:
        context = self._info.context_length
        if not ids:
            raise _refuse("has no tokens")
        # A tokenizer may have more tokens than its model, and those crash a GPU.
        if max(ids) >= self._info.vocab_size:
            piece = show(self._vocabulary.piece(max(ids)))
            raise _refuse(f"has the token {piece}, which the model lacks")
        if len(ids) >= context:
            size = f"prompt is {len(ids)} tokens long"
            raise too_long(f"{size}; the limit is {context}, output included")
