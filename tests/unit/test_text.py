"""Text: seeded properties, with the tokenizer's own whole decode as the reference."""

import random

import pytest
import tokenizers

from slotwise.text.detokenizer import Detokenizer
from slotwise.text.stops import StopStrings
from slotwise.text.vocabulary import Vocabulary
from tests.support import models
from tests.support.client import lmi

CORPUS = ["The capital of France is Paris.", "Grüße aus Zürich", "one two three a"] * 5
ALPHABET = [*"ab .\n", " the", "Paris", "ü", "日", "🙂", "  "]


def trained(model, trainer, pre_tokenizer, decoder, extra=()):
    import transformers

    core = tokenizers.Tokenizer(model)
    core.pre_tokenizer, core.decoder = pre_tokenizer, decoder
    core.train_from_iterator([*CORPUS, *extra], trainer)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core)


def sentencepiece_style():
    import json

    import transformers

    decoders = tokenizers.decoders
    steps = [
        decoders.Replace("▁", " "),
        decoders.ByteFallback(),
        decoders.Fuse(),
        decoders.Strip(" ", 1),
    ]
    made = trained(
        tokenizers.models.BPE(byte_fallback=True),
        tokenizers.trainers.BpeTrainer(
            special_tokens=[f"<0x{b:02X}>" for b in range(256)], show_progress=False
        ),
        tokenizers.pre_tokenizers.Metaspace(),
        decoders.Sequence(steps),
    )
    plain = {**json.loads(made.backend_tokenizer.to_str()), "added_tokens": []}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(json.dumps(plain))
    )


def word_suffix_style():
    return trained(
        tokenizers.models.BPE(end_of_word_suffix="</w>"),
        tokenizers.trainers.BpeTrainer(
            end_of_word_suffix="</w>", vocab_size=90, show_progress=False
        ),
        tokenizers.pre_tokenizers.Whitespace(),
        tokenizers.decoders.BPEDecoder(),
        extra=["Unbelievably, it's 42. Zwlf tokenizers don't agree !"],
    )


class WithoutFastForm:
    def __init__(self):
        inner = models.byte_tokenizer()
        self.encode, self.decode, self.get_vocab = inner.encode, inner.decode, inner.get_vocab


@pytest.mark.parametrize(
    "make", [models.byte_tokenizer, sentencepiece_style, word_suffix_style, WithoutFastForm]
)
def test_pieces_join_to_the_whole_decode(make):
    tokenizer, chance = make(), random.Random(0)
    vocabulary = Vocabulary(tokenizer)
    prompt = tokenizer.encode("one two a", add_special_tokens=False)
    for _ in range(200):
        ids = tokenizer.encode("".join(chance.choices(ALPHABET, k=12)), add_special_tokens=False)
        stream = Detokenizer(vocabulary, True)
        pieces = [*map(stream.step, ids), stream.flush()]
        assert tokenizer.decode(prompt) + "".join(pieces) == tokenizer.decode(prompt + ids)
        assert "\ufffd" not in "".join(pieces)


def test_the_first_sentencepiece_keeps_its_leading_space():
    tokenizer = sentencepiece_style()
    (paris,) = tokenizer.encode("Paris.", add_special_tokens=False)
    assert tokenizer.decode([paris]) == "Paris."
    assert Detokenizer(Vocabulary(tokenizer), True).step(paris) == " Paris."


def test_stop_strings_for_any_chunking():
    chance = random.Random(1)
    for _ in range(3000):
        text, include = "".join(chance.choices("abc", k=14)), chance.random() < 0.3
        stops = ["".join(chance.choices("abc", k=chance.randrange(2, 6))) for _ in range(2)]
        ends = ((end, stop) for end in range(15) for stop in sorted(stops, key=len, reverse=True))
        end, stop = next(((e, s) for e, s in ends if text[:e].endswith(s)), (14, ""))
        watcher, sent, rest = StopStrings(stops, include), "", text
        while rest and not watcher.matched:
            size = chance.randrange(4)
            sent, rest = sent + watcher.feed(rest[:size]), rest[size:]
        assert sent + watcher.flush() == text[: end if include else end - len(stop)]


async def test_a_stream_equals_the_whole_for_any_steps(local):
    chance = random.Random(2)
    async with local() as service:
        for _ in range(150):
            text = "".join(chance.choices(ALPHABET, k=10))
            script = {
                "steps": [*chance.choices(range(4), k=4), 1],
                "bare_end": chance.random() < 0.3,
            }
            options = {"stop": chance.choices(ALPHABET, k=1)[0] + "a", "custom_data": script}
            count = chance.randrange(1, 40)
            whole, stream = [
                await service.ask(lmi(text, count, s, **options)) for s in (False, True)
            ]
            cut = text.encode()[:count].decode(errors="ignore").partition(options["stop"])[0]
            assert "".join(t["text"] for t in stream.tokens) == stream.text == whole.text == cut
            assert ["generated_text" in record for record in stream.records].count(True) == 1
            assert (
                stream.final["details"]["finish_reason"] == whole.final["details"]["finish_reason"]
            )
