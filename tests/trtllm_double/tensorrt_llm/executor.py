import asyncio
import itertools
import os
import queue
import threading
import time
import types
from concurrent.futures import Future
from dataclasses import dataclass

import torch

from tensorrt_llm.versions import release
from tests.support import models

_BLOCK = 32


class RequestError(RuntimeError):
    pass


@dataclass(slots=True)
class LoRARequest:
    lora_name: str
    lora_int_id: int
    lora_path: str = ""
    lora_ckpt_source: str = "hf"

    def __post_init__(self):
        if not os.path.exists(self.lora_path):
            raise ValueError(f"lora_path ({self.lora_path}) does not exist.")


class RequestOutput:
    """Iterating yields this same object each time, and stopping does not cancel the request."""

    _ids = itertools.count()

    def __init__(self, prompt_token_ids, loop):
        self.request_id, self.prompt_token_ids = next(self._ids), prompt_token_ids
        self.finished, self.cached_tokens, self.context_logits = False, 0, None
        self.outputs = [
            types.SimpleNamespace(
                index=0,
                text="",
                token_ids=[],
                token_ids_diff=[],
                logprobs=[],
                prompt_logprobs=[],
                finish_reason=None,
            )
        ]
        self._loop, self._responses, self._aborted = loop, asyncio.Queue(), False

    def _send(self, response):
        if self._loop and not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._responses.put_nowait, response)

    def abort(self):
        self._aborted = True

    def aborted(self):
        return self._aborted

    async def aresult(self):
        async for _ in self:
            pass
        return self

    def __aiter__(self):
        return self

    async def __anext__(self):
        assert self._loop is asyncio.get_running_loop(), "the result is bound to another loop"
        if self.finished:
            raise StopAsyncIteration
        response = await self._responses.get()
        if isinstance(response, Exception):
            raise response  # and `finished` stays false, so another step would wait for ever
        tokens, scores, prompt_scores, finish = response
        output = self.outputs[0]
        output.token_ids.extend(tokens)
        output.logprobs.extend(scores)
        output.token_ids_diff = tokens or output.token_ids_diff  # stale after an empty response
        output.prompt_logprobs = prompt_scores or output.prompt_logprobs
        output.finish_reason, self.finished = finish, finish is not None
        return self


def _top(logits, count, also=()):
    scores = logits.log_softmax(-1)
    return {
        token: types.SimpleNamespace(
            logprob=float(scores[token]), rank=int((scores > scores[token]).sum()) + 1
        )
        for token in [*scores.topk(count).indices.tolist(), *also]
    }


class Executor:
    """One worker thread that takes the running requests in turn."""

    def __init__(self, model, tokenizer, has_lora, sampler, reuses_blocks):
        self._base, self._tokenizer, self._has_lora = model, tokenizer, has_lora
        self._release, self._sampler = release(), sampler
        self._cpp = sampler in ("TRTLLMSampler", "tensorrt")
        self._full_sampler = self._cpp or sampler == "complete"
        self._sends_end_token = sampler != "tensorrt"
        self._reuses_blocks, self._blocks = reuses_blocks, set()
        # The KV cache's size in tokens. A test lowers it, as a small GPU would.
        self.capacity, self.most_at_once = 1 << 20, 0
        self.end_ids = list(models.load(model).generation_config.eos_token_id)
        self._adapters = {}
        self._shared_generator = torch.Generator().manual_seed(42)
        self.active, self.doing_shutdown, self.crash = [], False, False
        self.mpi_futures, self._error_queue = [Future()], queue.Queue()
        threading.Thread(target=self._work, daemon=True).start()

    def is_shutdown(self):
        return self.doing_shutdown

    def submit(self, result, params, lora, salt):
        room = self.capacity - len(result.prompt_token_ids)
        if params.max_tokens is None:
            params.max_tokens = room
        elif self._release > (1, 0):
            params.max_tokens = min(params.max_tokens, room)
        reserved = len(result.prompt_token_ids) + params.max_tokens
        self.active.append((result, self._responses(result, params, lora, salt), reserved))

    def _scheduled(self):
        """Take requests in order, while the cache can hold each one's prompt and max_tokens."""
        waiting, jobs, free = list(self.active), [], self.capacity
        for job in waiting:
            free -= job[2]
            if free < 0:
                break
            jobs.append(job)
        assert jobs or not waiting, "no request can be scheduled"
        self.most_at_once = max(self.most_at_once, len(jobs))
        return jobs

    def _cached(self, prompt, lora, salt):
        """Count the prompt's tokens that are in reused blocks, and store its own blocks."""
        if not self._reuses_blocks:
            return 0
        ends = range(_BLOCK, len(prompt), _BLOCK)
        blocks = {(salt, lora and lora.lora_int_id, *prompt[:end]) for end in ends}
        hits = len(blocks & self._blocks)
        self._blocks |= blocks
        return hits * _BLOCK

    def _set_up(self, params):
        """Fail as the executor's loop does, which stops the engine."""
        if self._release == (1, 0) and self._sampler != "tensorrt":
            bool(params.embedding_bias)  # a tensor of many values has no truth value
        if self._cpp:
            assert params.no_repeat_ngram_size != 0, "no_repeat_ngram_size is out of limits"
            assert params.top_p_decay is None or 0 < params.top_p_decay <= 1

    def _scores(self, logits, count, token):
        if self._sampler == "TRTLLMSampler":
            logprob = float(logits.log_softmax(-1)[token])
            return {token: types.SimpleNamespace(logprob=logprob, rank=1)}
        return _top(logits, count, [token] if self._full_sampler else [])

    def _work(self):
        try:
            while not self.doing_shutdown:
                time.sleep(0.001 if self.active else 0.01)
                if self.crash:
                    raise RuntimeError("the worker crashed")
                for job in self._scheduled():
                    result, responses, _ = job
                    response = ([], [], [], "cancelled") if result.aborted() else next(responses)
                    if isinstance(response, Exception) or response[3]:
                        self.active.remove(job)
                    result._send(response)
        except Exception as error:  # nothing wakes the requests that are waiting
            self._error_queue.put(error)
            self.mpi_futures[0].set_exception(error)

    def _model(self, lora):
        if lora is None or not self._has_lora:  # silently the base model
            return models.load(self._base)
        if lora.lora_int_id not in self._adapters:  # the id is the identity; a bad path is fatal
            self._adapters[lora.lora_int_id] = models.load.__wrapped__(self._base, lora.lora_path)
        return self._adapters[lora.lora_int_id]

    def _choose(self, logits, params, seen, generator):
        if params.embedding_bias is not None:
            logits = logits + params.embedding_bias
        if self._full_sampler and (penalty := params.repetition_penalty):
            scores = logits[seen]
            logits[seen] = torch.where(scores > 0, scores / penalty, scores * penalty)
        if self._full_sampler and (params.presence_penalty or params.frequency_penalty):
            counted = torch.tensor(seen[params.prompt_ignore_length or 0 :], dtype=torch.long)
            counts = counted.bincount(minlength=len(logits))
            logits = logits - counts * (params.frequency_penalty or 0)
            logits = logits - (counts > 0) * (params.presence_penalty or 0)
        unset = params.temperature is None and params.top_p is None and params.top_k is None
        unset |= self._sampler == "greedy"
        if unset or params.top_k == 1 or params.top_p == 0 or params.temperature == 0:
            return int(logits.argmax())
        if params.top_k:
            logits = logits.masked_fill(logits < logits.topk(params.top_k).values[-1], -torch.inf)
        chances = (logits / (params.temperature or 1)).softmax(-1)
        return int(torch.multinomial(chances, 1, generator=generator))

    def _matcher(self, guided):
        from llguidance import LLMatcher, grammar_from, hf

        kind, value = ("regex", guided.regex) if guided.regex else ("json", guided.json or {})
        tokenizer = hf.from_tokenizer(self._tokenizer)
        return LLMatcher(tokenizer, grammar_from(kind, value), log_level=0)

    @torch.no_grad()
    def _responses(self, result, params, lora, salt):
        self._set_up(params)
        model, seen, generator = self._model(lora), list(result.prompt_token_ids), None
        if self._full_sampler:  # the default sampler ignores the seed
            generator = torch.Generator().manual_seed(params.seed or 0)
        matcher = self._matcher(params.guided_decoding) if params.guided_decoding else None
        if matcher and matcher.is_error():
            yield RequestError(f"the guide is not valid: {matcher.get_error()}")
        ends = [] if params.ignore_eos else [params.end_id, *params.stop_token_ids]
        output, tokens, scores, prompt_scores = model(torch.tensor([seen])), [], [], []
        result.cached_tokens = cached = self._cached(seen, lora, salt)
        computed = output.logits[0, cached:]  # there are no logits for reused blocks
        if params.return_context_logits:
            result.context_logits = computed
        if params.prompt_logprobs:
            for at, token in itertools.zip_longest(computed, seen[cached + 1 :]):
                own = [token] if self._release >= (1, 3) and token is not None else []
                prompt_scores.append(_top(at, params.prompt_logprobs, own))
        counted = 0 if self._full_sampler else len(seen)
        for count in range(1, params.max_tokens + 1):
            raw = output.logits[0, -1]
            logits = raw.clone()
            if counted + count <= (params.min_tokens or 0):
                logits[ends[:1]] = -torch.inf  # the main end token alone
            if matcher:
                logits[
                    torch.tensor(list(matcher.compute_logit_bias()[: len(raw)])) == 0
                ] = -torch.inf
            token = self._choose(logits, params, seen, generator or self._shared_generator)
            finish = "stop" if token in ends else "length" if count == params.max_tokens else None
            kept = (
                self._sends_end_token
                if token == params.end_id
                else params.include_stop_str_in_output
            )
            if finish != "stop" or kept:
                tokens.append(token)
            if params.logprobs:
                scores.append(self._scores(raw, params.logprobs, token))
            if finish or count % 5 != 2:
                yield tokens, scores, prompt_scores, finish
                tokens, scores, prompt_scores = [], [], []
            else:  # now and then a response has no token, and the next has two
                yield [], [], [], None
            seen.append(token)
            if matcher:
                matcher.consume_token(token)
            output = model(torch.tensor([[token]]), past_key_values=output.past_key_values)
