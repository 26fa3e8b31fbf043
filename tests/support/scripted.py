"""An engine that echoes its prompt, for testing everything above the engines without a model.

A request steers it through additional_information: `say` (other text), `pause` (seconds a step),
`steps` (tokens in each step), `fail_at`, `hang_at`, `die_at` (token counts), `bare_end`.
A death may be `once`, or `for_good`.
An adapter's answers start with its lora_alpha and a colon.

As a module it is a DJL entry point, and `python -m` runs it on the native host.
"""

import asyncio
import collections
import dataclasses
import itertools
import json
import sys
from pathlib import Path

import tokenizers

import slotwise.engines
from slotwise.common.checks import from_annotation
from slotwise.common.errors import EngineDeadError, RequestError
from slotwise.protocol.engine import Engine, EngineInfo, Step

EOS = 257


class QuickTokenizer:
    """Spares each scripted server the seconds that importing transformers takes."""

    def __init__(self, folder):
        self.backend_tokenizer = tokenizers.Tokenizer.from_file(str(Path(folder, "tokenizer.json")))
        self.get_vocab = self.backend_tokenizer.get_vocab
        self.convert_tokens_to_ids = self.backend_tokenizer.token_to_id
        self.convert_ids_to_tokens = self.backend_tokenizer.id_to_token
        self.chat_template, self.bos_token, self.eos_token = "quick", "<s>", "</s>"

    def encode(self, text, add_special_tokens=True):
        return self.backend_tokenizer.encode(text, add_special_tokens=add_special_tokens).ids

    def apply_chat_template(self, messages, tools=None, **_):
        """The prompt is the last message, except that the template probe finds all its markers."""
        if "qz0zq" in (everything := json.dumps([messages, tools])):
            return everything
        content = messages[-1]["content"]
        return content if isinstance(content, str) else "".join(p.get("text", "") for p in content)


class ScriptedEngine(Engine):
    def __init__(self, folder, tokenizer=None):
        config = json.loads(Path(folder, "config.json").read_text())
        shared = (
            "top_p top_k seed min_tokens ignore_eos stop_token_ids logit_bias priority cache_salt "
            "presence_penalty frequency_penalty"
        )
        features = ["bad_words", "prompt_embeds", "prompt_logprobs", "structured_outputs"]
        self.info = EngineInfo(
            name="scripted",
            tokenizer=tokenizer or QuickTokenizer(folder),
            context_length=config["max_position_embeddings"],
            vocab_size=config["vocab_size"],
            hidden_size=config["hidden_size"],
            eos_ids=frozenset({EOS}),
            options={
                **dict.fromkeys([*shared.split(), *features]),
                "novelty": from_annotation(int),
            },
            refusals={"min_p": "set option.example"},
            model_config=config,
            media={"image": 4},
        )
        self.sequences, self.running, self.adapters = [], set(), {}
        self.most_adapters = self.most_running = 0
        self.dead = self.dead_for_good = self.working = False

    def revived(self):
        """Stand for the next engine, and keep the records."""
        self.dead, self.adapters = False, {}
        return self

    def amend(self, **facts):
        self.info = dataclasses.replace(self.info, **facts)

    async def pool(self, sequence):
        raise RequestError("it only generates")

    def is_end(self, sequence, token):
        return token == EOS

    def _tokens(self, sequence, script):
        done = sequence.resumed_tokens
        prompt = sequence.token_ids[: len(sequence.token_ids) - done]
        tokens = [token for token in prompt if token < 256] or [63]
        if "say" in script:
            tokens = self.info.tokenizer.encode(script["say"], add_special_tokens=False)
        if sequence.adapter:
            tokens = [*f"{self.adapters[sequence.adapter.engine_id]}:".encode(), *tokens]
        if sequence.sampling.ignore_eos:
            return list(itertools.islice(itertools.cycle(tokens), done, done + sequence.max_tokens))
        return [*tokens, *([] if script.get("bare_end") else [EOS])][done:][: sequence.max_tokens]

    async def generate(self, sequence, sink):
        self.sequences.append(sequence)
        self.running.add(sequence.key)
        self.most_running = max(self.most_running, len(self.running))
        script = sequence.context.additional_information
        tokens, sent = self._tokens(sequence, script), 0
        try:
            for size in itertools.cycle(script.get("steps", [1])):
                await asyncio.sleep(script.get("pause", 0))
                await self._misbehave(script, sent + sequence.resumed_tokens)
                part, sent = tokens[sent : sent + size], sent + size
                step = Step(part)
                if sequence.logprobs is not None:
                    step.logprobs = [-((sequence.sampling.seed or 0) % 5) - 0.5] * len(part)
                if sequence.logprobs:
                    step.top = [[(t + i, -0.5 - i) for i in range(sequence.logprobs)] for t in part]
                if sequence.prompt_logprobs is not None:
                    step.prompt_logprobs = [None, *({t: (-1.5, 2)} for t in sequence.token_ids[1:])]
                if sent >= len(tokens) + bool(script.get("bare_end")):
                    stopped = self.is_end(sequence, tokens[-1]) or script.get("bare_end")
                    step.finish = "stop" if stopped else "length"
                if sink(step) or step.finish:
                    return
        finally:
            self.running.discard(sequence.key)

    async def _misbehave(self, script, sent):
        if script.get("fail_at") == sent:
            raise RequestError("the script says\nfail", 500)
        if script.get("die_at") == sent:
            self.dead, self.dead_for_good = True, script.get("for_good")
            if script.get("once"):
                del script["die_at"]
        if self.dead or script.get("hang_at") == sent:
            await asyncio.Event().wait()

    async def load_adapter(self, adapter):
        await asyncio.sleep(0.001)
        config = json.loads((adapter.path / "adapter_config.json").read_text())
        if (config.get("auto_mapping") or {}).get("fails_to_load"):
            raise ValueError("the script says no")
        self.adapters[adapter.engine_id] = config["lora_alpha"]
        self.most_adapters = max(self.most_adapters, len(self.adapters))

    async def unload_adapter(self, adapter):
        del self.adapters[adapter.engine_id]

    async def check_health(self):
        if self.dead:
            raise EngineDeadError("the script killed it")

    async def is_working(self):
        return self.working

    def why_not_replaceable(self):
        return "the script killed it for good" if self.dead_for_good else None

    async def close(self):
        pass


async def load(settings):
    engine = ScriptedEngine(settings.model)
    engine.sequences = collections.deque(maxlen=1)  # a server may run for a million requests
    return engine


if __name__ == "__main__":
    from slotwise.cli import main

    slotwise.engines.load = load
    main()
elif "--entry-point" in sys.argv:
    from slotwise.handler import *  # noqa: F403

    slotwise.engines.load = load
