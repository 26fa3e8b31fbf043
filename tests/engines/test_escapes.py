"""A constraint on the torch engine lets a model spell a character as JSON's writers do."""

import json

import pytest
import torch
import transformers

from slotwise.engines.torch.constraints import ConstraintCompiler
from slotwise.protocol.jobs import Constraint


@pytest.fixture(scope="module")
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture(scope="module")
def allows(tokenizer):
    compiler = ConstraintCompiler(tokenizer, len(tokenizer), [tokenizer.eos_token_id])

    def allows_(schema, text):
        """Write the text as a model would: always with its longest token that is allowed."""
        matcher = compiler.compile(Constraint("json", schema, "response_format"))
        while text:
            logits = torch.zeros(len(tokenizer))
            matcher.restrict(logits)
            starts = [tokenizer.encode(text[:end])[0] for end in range(len(text), 0, -1)]
            token = next((token for token in starts if logits[token] == 0), None)
            if token is None:
                return False
            is_whole = matcher.accept(token)
            text = text.removeprefix(tokenizer.decode([token]))
        return is_whole

    return allows_


@pytest.mark.parametrize(
    "text", ["Müller & Söhne", "你好", "🦜a", "\\ucafe", "\x00\x7f\x1b", "üface"]
)
def test_any_character_may_be_an_escape(allows, text):
    schema = {"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]}
    assert allows(schema, json.dumps({"name": text}))


@pytest.mark.parametrize(
    ("rules", "text"),
    [
        ({}, r'"\u00g0"'),
        ({}, r'"\u00f"'),
        ({"maxLength": 1}, r'"\u00fc\u00fc"'),
        ({"pattern": "^[\\x00-\\x7f]*$"}, r'"\u00fc"'),
        ({"enum": ["\x1b"]}, r'"\u00fc"'),
        ({"enum": ["a"]}, r'"\u00fc"'),
    ],
)
def test_an_escape_is_no_way_round_the_schema(allows, rules, text):
    assert not allows({"type": "string", **rules}, text)
