"""Real clients, unmodified."""

import json

import huggingface_hub
import openai
import pytest

from tests.servers.conftest import on
from tests.support import models

hosts = on("djl-rolling-torch", "djl-async-torch", "native-async-torch", "djl-async-vllm")
MESSAGES = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello"}]
RENDERED = "system: Be brief.\nuser: Hello\nassistant:"
SCHEMA = {
    "type": "object",
    "properties": {"sure": {"type": "boolean"}},
    "required": ["sure"],
    "additionalProperties": False,
}


def text_of(ids):
    return models.byte_tokenizer().decode(ids, skip_special_tokens=True).rstrip("\ufffd")


@hosts
def test_the_openai_sdk(server, tiny):
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)
    ask = {"messages": MESSAGES, "temperature": 0, "max_completion_tokens": 12, "user": "u"}
    ids = models.reference(tiny.base, RENDERED, 12, tiny.a)

    whole = client.chat.completions.create(model="a", logprobs=True, top_logprobs=2, **ask)
    assert (whole.model, whole.choices[0].message.content) == ("a", text_of(ids))
    assert whole.usage.prompt_tokens == len(RENDERED) + 1  # one start token
    assert [len(token.top_logprobs) for token in whole.choices[0].logprobs.content] == [2] * len(
        ids
    )

    usage = {"include_usage": True}
    *chunks, last = client.chat.completions.create(
        model="a", stream=True, stream_options=usage, n=2, **ask
    )
    for index in (0, 1):
        deltas = [c.choices[0].delta.content for c in chunks if c.choices[0].index == index]
        assert "".join(deltas) == text_of(ids)
    assert last.usage.completion_tokens == 2 * len(ids)

    with pytest.raises(openai.NotFoundError) as refusal:
        client.chat.completions.create(model="gone", **ask)
    assert "lmi, a, b" in str(refusal.value.body)
    shape = {"type": "json_schema", "json_schema": {"name": "s", "schema": SCHEMA}}
    ask["max_completion_tokens"] = 150
    shaped = client.chat.completions.create(model="", response_format=shape, **ask)
    assert type(json.loads(shaped.choices[0].message.content)["sure"]) is bool


@on("native-async-torch")
def test_the_openai_sdks_completions(server, tiny):
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)
    ask = {"model": "lmi", "prompt": "Hello", "temperature": 0, "max_tokens": 9}
    expected = text_of(models.reference(tiny.base, "Hello", 9))
    assert client.completions.create(**ask).choices[0].text == expected
    assert (
        "".join(c.choices[0].text for c in client.completions.create(stream=True, **ask))
        == expected
    )


@hosts
def test_huggingface_hubs_client(server, tiny):
    client = huggingface_hub.InferenceClient(f"{server.url}/invocations", token="none")
    ids = models.reference(tiny.base, "Hello", 10, tiny.b)
    ask = {"max_new_tokens": 10, "do_sample": False, "adapter_id": "b"}
    assert client.text_generation("Hello", **ask) == text_of(ids)
    stream = client.text_generation("Hello", stream=True, details=True, **ask)
    assert [record.token.id for record in stream] == ids
    grammar = {"type": "regex", "value": "(yes|no)!"}
    assert client.text_generation("Hello", grammar=grammar, max_new_tokens=9) in ("yes!", "no!")

    if server.host == "native":
        client = huggingface_hub.InferenceClient(f"{server.url}/generate", token="none")
        assert client.text_generation("Hello", max_new_tokens=10, adapter_id="b") == text_of(ids)

    client = huggingface_hub.InferenceClient(base_url=server.url, token="none")
    expected = text_of(models.reference(tiny.base, RENDERED, 10))
    ask = {"temperature": 0, "max_tokens": 10}
    assert client.chat_completion(MESSAGES, **ask).choices[0].message.content == expected
    chunks = client.chat_completion(MESSAGES, stream=True, **ask)
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == expected
