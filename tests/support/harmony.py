"""The scripted engine as GPT-OSS, with the real vocabulary from the Harmony library."""

import json
from pathlib import Path

import openai_harmony

from tests.support.scripted import ScriptedEngine

ENCODING = openai_harmony.load_harmony_encoding("HarmonyGptOss")
CONFIG = {
    "model_type": "gpt_oss",
    "vocab_size": 201088,
    "hidden_size": 2880,
    "max_position_embeddings": 131072,
}
RETURN = 200002


class Tokenizer:
    chat_template = None

    def get_vocab(self):
        return {" " * 128: 0}  # only the longest token is looked for

    def encode(self, text, add_special_tokens=True):
        return ENCODING.encode(text, allowed_special="all")

    def decode(self, ids, skip_special_tokens=False):
        skipped = ENCODING.is_special_token if skip_special_tokens else lambda _: False
        return ENCODING.decode([token for token in ids if not skipped(token)])


class GptOss(ScriptedEngine):
    """It says `say`, and ends only at an end token or at one of the sequence's stop tokens.

    A resumed sequence says `then`, if the script has that.
    """

    def __init__(self, folder):
        Path(folder, "config.json").write_text(json.dumps(CONFIG))
        super().__init__(folder, Tokenizer())
        self.amend(eos_ids=frozenset({RETURN}))

    def is_end(self, sequence, token):
        return token == RETURN or token in sequence.sampling.stop_token_ids

    def _tokens(self, sequence, script):
        encode, done = self.info.tokenizer.encode, sequence.resumed_tokens
        tokens = encode(script.get("say", "<|channel|>final<|message|>Yes.<|return|>"))[done:]
        if done and "then" in script:
            tokens = encode(script["then"][len(self.sequences) - 2])
        ends = (at + 1 for at, token in enumerate(tokens) if self.is_end(sequence, token))
        return tokens[: next(ends, None)][: sequence.max_tokens]
