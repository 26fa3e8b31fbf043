"""Strategies for requests whose values lie at and around every limit."""

from hypothesis import strategies as st

from tests.support import models
from tests.support.client import wire_tensor
from tests.support.deployments import VOCABULARY

LAST = VOCABULARY - 1
CONTEXT = 512
JUNK = st.sampled_from(
    [True, False, -1, 0, 1, 2, 1.5, 1e-40, 1e39, 2**31, 2**63, -(2**63), "", "x", "3", [], [[]], {}]
)
TOKEN = st.one_of(st.integers(0, LAST), st.sampled_from([0, 65, 66, models.EOS, 258, LAST]))
# The sizes of the tables in vLLM's GPU sampler are 128 and 1,024, and it adds the end tokens.
SIZES = st.sampled_from([1, 2, 126, 127, 128, 129, 197, 1023, 1024, 1025, 1497, VOCABULARY])
TOKENS = st.one_of(
    st.lists(TOKEN, min_size=1, max_size=4),
    st.builds(lambda first, size: [(first + at) % VOCABULARY for at in range(size)], TOKEN, SIZES),
    st.builds(lambda token, size: [token] * size, TOKEN, SIZES),
    st.sampled_from([[VOCABULARY], [-1], []]),
)
WORDS = st.one_of(
    st.lists(st.text("AB é", min_size=1, max_size=3), min_size=1, max_size=4),
    st.builds(lambda size: [f"w{at}" for at in range(size)], st.sampled_from([63, 64, 65, 129])),
    st.builds(lambda size: ["A" * size], st.sampled_from([511, 512, 1023, 1024, 1025])),
    st.sampled_from([["</s>"], [" "], ["<s>", "A"]]),
)
CHOICES = ["yes", "no", "é"]


def among(*values):
    return st.sampled_from(values)


KNOWN = {
    "max_tokens": st.integers(1, 6),
    "min_tokens": st.integers(0, 5),
    "temperature": among(0, 1e-30, 1e-6, 1e-5, 0.009, 0.5, 1, 2, 2.01, 1000, 1001),
    "top_p": among(1e-46, 1e-9, 0.01, 0.5, 0.999999, 1),
    "top_k": among(-1, 0, 1, 2, 50, LAST, VOCABULARY, 2**31, 2**40),
    "min_p": among(0, 1e-46, 0.3, 1),
    "typical_p": among(1e-9, 0.5, 1),
    "seed": among(-(2**63), -2, -1, 0, 2**31, 2**63 - 1, 2**63, 2**64 - 1),
    "repetition_penalty": among(0.001, 0.5, 1, 3, 1000),
    "presence_penalty": among(-2, 0, 2),
    "frequency_penalty": among(-2, 0, 2),
    "no_repeat_ngram_size": among(0, 1, 2, 1024),
    "ignore_eos": st.booleans(),
    "stop_token_ids": TOKENS,
    "allowed_token_ids": TOKENS,
    "logprob_token_ids": TOKENS,
    "trace_decode_token_ids": TOKENS,
    "logit_bias": st.builds(
        lambda tokens, bias: {str(token): bias for token in tokens}, TOKENS, among(-100, 6, 100)
    ),
    "bad_words": WORDS,
    "stop": WORDS,
    "n": among(1, 2, 3),
    "logprobs": among(0, 1, 5, 20, 21),
    "prompt_logprobs": among(0, 1, 20, 21),
    "echo": st.booleans(),
    "priority": among(-(2**63), -1, 0, 1, 2**63 - 1),
    "cache_salt": among("a", "é" * 256, "a/b", "\0"),
    "guided_choice": st.just(CHOICES),
    "guided_regex": among("[AB]{2}", "(", "", "[^\\s\\S]"),
    "guided_json": among({"type": "integer"}, {"enum": []}, {"$ref": "#"}, {"const": "\0"}),
    "repetition_detection": st.fixed_dictionaries(
        {},
        optional=dict.fromkeys(
            ("max_pattern_size", "min_pattern_size", "min_count"), among(-1, 0, 1, 2, 2**62)
        ),
    ),
    "skip_reading_prefix_cache": st.booleans(),
    "additional_information": among({"a": 2**63 - 1}, {"": [[]]}, {"a": {"b": None}}),
}


@st.composite
def prompts(draw, base):
    """Return the token ids and the fields that carry them. Long ones share cache blocks."""
    length = draw(among(1, 2, 3, 3, 9, 9, 9, 129, 130, 258, CONTEXT - 2, CONTEXT - 1, CONTEXT))
    ids = [65 + at % 2 for at in range(length - 1)] + [draw(TOKEN)]
    if draw(st.integers(0, 7)) == 7:
        rows = models.load(base).get_input_embeddings().weight.detach()[ids]
        return ids, {"prompt": "", "prompt_embeds": wire_tensor(rows)}
    return ids, {"prompt": ids}


@st.composite
def requests(draw, local):
    """Return a prompt's token ids and a completion request.

    Every option that the installed engine declares is drawn from, also one that is new.
    """
    known = {**dict.fromkeys(sorted(local.engine.info.options), JUNK), **KNOWN}
    ids, body = draw(prompts(local.base))
    body.update(max_tokens=4, return_token_ids=True, stream=draw(st.booleans()))
    # Often sampled, since options such as top_k and seed reach the sampler only then.
    body["temperature"] = draw(among(0, 1))
    if adapter := draw(among(None, *local.sources)):
        body["adapter"] = adapter
    for name in draw(st.lists(st.sampled_from(sorted(known)), max_size=4, unique=True)):
        junk = name not in ("max_tokens", "n") and draw(st.integers(0, 9)) == 9
        body[name] = draw(JUNK if junk else known[name])
    return ids, body
