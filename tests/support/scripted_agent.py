"""The scripted engine with a whole chat format, for clients that cannot send a script.

The model's folder has script.json, a list of pairs. The reply is the second text of the first pair
whose first text is in the prompt. Without a response template, the model is GPT-OSS.
"""

import json
from pathlib import Path

import slotwise.engines
from slotwise.cli import main
from tests.support.harmony import GptOss
from tests.support.scripted import ScriptedEngine


async def load(settings):
    if settings.response_template:
        from tests.support.models import byte_tokenizer

        engine = ScriptedEngine(settings.model, byte_tokenizer())
    else:
        engine = GptOss(settings.model)
    generate = engine.generate

    async def answer_the_cue(sequence, sink):
        prompt = engine.info.tokenizer.decode(sequence.token_ids)
        pairs = json.loads(Path(settings.model, "script.json").read_text())
        say = next((reply for cue, reply in pairs if cue in prompt), "No cue was in the prompt.")
        sequence.context.additional_information = {"say": say}
        await generate(sequence, sink)

    engine.generate = answer_the_cue
    return engine


if __name__ == "__main__":
    slotwise.engines.load = load
    main()
