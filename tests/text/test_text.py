"""Text: properties, with the tokenizer's own whole decode as the reference."""

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

from slotwise.text.detokenizer import Detokenizer
from slotwise.text.stops import StopStrings
from slotwise.text.vocabulary import Vocabulary
from tests.support import models
from tests.support.client import lmi
from tests.support.properties import for_all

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


TEXTS = st.lists(st.sampled_from(ALPHABET), min_size=1, max_size=12).map("".join)


@pytest.fixture(
    scope="module",
    params=[models.byte_tokenizer, sentencepiece_style, word_suffix_style, WithoutFastForm],
)
def tokenizer(request):
    made = request.param()
    return made, Vocabulary(made)


def pieces_of(vocabulary, ids):
    stream = Detokenizer(vocabulary, True)
    return [*map(stream.step, ids), stream.flush()]


@settings(max_examples=200)
@given(TEXTS)
def test_pieces_join_to_the_whole_decode(tokenizer, text):
    tokenizer, vocabulary = tokenizer
    prompt = tokenizer.encode("one two a", add_special_tokens=False)
    ids = tokenizer.encode(text, add_special_tokens=False)
    joined = "".join(pieces_of(vocabulary, ids))
    assert tokenizer.decode(prompt) + joined == tokenizer.decode(prompt + ids)
    assert "\ufffd" not in joined


@settings(max_examples=500)
@given(st.data())
def test_random_ids_give_the_whole_decode_less_an_unfinished_character(tokenizer, data):
    tokenizer, vocabulary = tokenizer
    prompt = tokenizer.encode("one two a", add_special_tokens=False)
    ids = data.draw(st.lists(st.integers(0, len(tokenizer.get_vocab()) - 1), max_size=24))
    whole = tokenizer.decode(prompt + ids, skip_special_tokens=True)
    streamed = tokenizer.decode(prompt) + "".join(pieces_of(vocabulary, ids))
    if "<0x00>" in tokenizer.get_vocab() and "\ufffd" in whole:
        # Byte fallback gives up a whole run of bytes for one bad byte. A stream has sent the
        # run's good start by then, so it may have more characters, but it never has fewer.
        rest = iter(streamed)
        assert all(char in rest for char in whole.replace("\ufffd", ""))
    else:
        assert streamed.rstrip("\ufffd") == whole.rstrip("\ufffd")


def test_the_first_sentencepiece_keeps_its_leading_space():
    tokenizer = sentencepiece_style()
    (paris,) = tokenizer.encode("Paris.", add_special_tokens=False)
    assert tokenizer.decode([paris]) == "Paris."
    assert Detokenizer(Vocabulary(tokenizer), True).step(paris) == " Paris."


@settings(max_examples=3000)
@given(
    st.lists(st.text("abc", max_size=3), max_size=10),
    st.lists(st.text("abc", min_size=2, max_size=5), min_size=1, max_size=2),
    st.booleans(),
)
def test_stop_strings_for_any_chunking(chunks, stops, include):
    text, longest_first = "".join(chunks), sorted(stops, key=len, reverse=True)
    ends = ((end, stop) for end in range(len(text) + 1) for stop in longest_first)
    end, stop = next(((e, s) for e, s in ends if text[:e].endswith(s)), (len(text), ""))
    watcher, sent = StopStrings(stops, include), ""
    for chunk in chunks:
        if not watcher.matched:
            sent += watcher.feed(chunk)
    assert sent + watcher.flush() == text[: end if include else end - len(stop)]


async def test_a_stream_equals_the_whole_for_any_steps(local):
    async def check(case):
        text, steps, bare_end, stop, count = case
        script = {"steps": [*steps, 1], "bare_end": bare_end}
        options = {"stop": stop + "a", "custom_data": script}
        whole, stream = [await service.ask(lmi(text, count, s, **options)) for s in (False, True)]
        cut = text.encode()[:count].decode(errors="ignore").partition(options["stop"])[0]
        assert "".join(t["text"] for t in stream.tokens) == stream.text == whole.text == cut
        assert ["generated_text" in record for record in stream.records].count(True) == 1
        assert stream.final["details"]["finish_reason"] == whole.final["details"]["finish_reason"]

    steps = st.lists(st.integers(0, 3), max_size=4)
    cases = st.tuples(TEXTS, steps, st.booleans(), st.sampled_from(ALPHABET), st.integers(1, 40))
    async with local() as service:
        await for_all(cases, check, examples=150)
