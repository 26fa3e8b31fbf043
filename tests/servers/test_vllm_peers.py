"""Slotwise on real vLLM, beside DJL's own handler and `vllm serve`."""

import json
import re

import pytest

from tests.servers.conftest import on
from tests.support import models
from tests.support.client import lmi, post, wire_tensor
from tests.support.servers import VLLM_ON_CPU, Server, vllm_serve, write_model_dir

ASCII = {"allowed_token_ids": list(range(97, 123))}  # DJL's handler garbles split characters
WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "Today's weather",
        "strict": True,
        "parameters": {
            "type": "object",
            "properties": {"city": {"enum": ["Oslo", "Bern"]}},
            "required": ["city"],
            "additionalProperties": False,
        },
    },
}
CALL = {
    "id": "c1",
    "type": "function",
    "function": {"name": "weather", "arguments": '{"city": "Oslo"}'},
}
SYSTEM = {"role": "system", "content": "Be brief."}
USER = {"role": "user", "content": "Grüß dich. Rain?"}


def alike(ours, theirs):
    if isinstance(theirs, dict):
        assert ours.keys() == theirs.keys()
        for key in theirs:
            alike(ours[key], theirs[key])
    elif isinstance(theirs, list):
        assert len(ours) == len(theirs)
        for pair in zip(ours, theirs, strict=True):
            alike(*pair)
    else:
        assert type(ours) is type(theirs)
        assert ours == (pytest.approx(theirs, abs=1e-3) if isinstance(theirs, float) else theirs)


@pytest.fixture(scope="module")
def upstream(tiny, tmp_path_factory):
    """DJL's own rolling handler, with the same two adapters."""
    options = {k: v for k, v in VLLM_ON_CPU.items() if k != "llm_engine"}
    folder = write_model_dir(
        tmp_path_factory.mktemp("upstream"),
        entryPoint="tests.support.upstream",
        model_id=tiny.base,
        adapters={"a": tiny.a, "b": tiny.b},
        enable_lora="true",
        rolling_batch="vllm",
        max_rolling_batch_size=8,
        tensor_parallel_degree=1,
        **options,
    )
    with Server(folder, "djl", env={"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}) as running:
        yield running


@on("djl-rolling-vllm")
def test_replies_match_djls_own_rolling_handler(server, upstream):
    same = [
        {"inputs": "Hello", "parameters": ASCII},
        {"inputs": "Hello", "parameters": {"return_full_text": True, **ASCII}, "stream": True},
        lmi("Hello", **ASCII),
        lmi("Hello", stream=True, **ASCII),
        lmi("Hello", stream=True, output_formatter="sse", **ASCII),
        lmi("Hello", decoder_input_details=True, **ASCII),
        lmi("Hello", repetition_penalty=1.3, top_p=0.5, min_tokens=3, **ASCII),
        lmi("Hello", do_sample=True, temperature=0.8, seed=7, **ASCII),
    ]
    for body in same:
        ours, theirs = post(server, body), post(upstream, body)
        assert ours.status == theirs.status == 200
        assert ours.headers["content-type"] == theirs.headers["content-type"]
        assert ours.body[:12] == theirs.body[:12] and ours.body[-2:] == theirs.body[-2:]
        alike(ours.records, theirs.records)

    ours, theirs = (post(s, lmi("Hello", top_n_tokens=2, **ASCII)) for s in (server, upstream))
    for mine, other in zip(
        *(a.final["details"]["top_tokens"] for a in (ours, theirs)), strict=True
    ):
        assert len(mine) == 2 and {t["id"] for t in mine} <= {t["id"] for t in other}

    # The corrections that docs/reference/migration.md lists.
    text = post(upstream, lmi("Hello", **ASCII)).text
    stop = next(char for at, char in enumerate(text) if at and char not in text[:at])
    before = text[: text.index(stop)]
    ours, theirs = (
        post(s, lmi("Hello", stop_sequences=[stop], **ASCII)) for s in (server, upstream)
    )
    assert (ours.text, ours.final["details"]["finish_reason"]) == (before, "stop_sequence")
    assert (theirs.text, theirs.final["details"]["finish_reason"]) == (
        before + stop,
        "eos_token",
    )


@on("djl-rolling-vllm")
def test_traffic_of_djls_own_handler_replays(run, server, upstream, tiny, tmp_path):
    prompts = ["Hello", "One, two", "Grüß dich"]
    bodies = [
        {**body, **({"adapters": name} if name else {})}
        for name in ("", "a", "b")
        for body in (
            *(
                {"inputs": prompt, "parameters": {"max_new_tokens": 8, **ASCII}}
                for prompt in prompts
            ),
            lmi("Hello", stream=True),
            lmi("Hello", 20, stop_sequences=list("aeioumnst"), **ASCII),
            lmi("Hello", do_sample=True, temperature=0.9),
        )
    ]
    requests, recorded = tmp_path / "requests.jsonl", tmp_path / "recorded.jsonl"
    requests.write_text("\n".join(map(json.dumps, bodies)))
    assert run("replay", requests, upstream.url, "--output", recorded).code == 0
    same = run("replay", recorded, server.url)
    assert same.code == 0 and "a stop string ends the text" in same.out, same.out
    try:
        assert run("adapters", "update", server.url, "a", tiny.c).code == 0
        swapped = run("replay", recorded, server.url)
    finally:
        assert run("adapters", "update", server.url, "a", server.model_dir / "adapters/a").code == 0
    differing = swapped.out.partition("Real differences:")[2].partition(":\n")[0]
    ranges = re.findall(r"(?:jsonl:|, )(\d+)-?(\d*)", differing)
    lines = sorted(n for a, b in ranges for n in range(int(a), int(b or a) + 1))
    assert swapped.code == 1 and lines == [7, 8, 9, 10, 11], swapped.out


@on("native-async-vllm")
@pytest.mark.long
def test_chat_prompts_equal_vllm_serves(server, tiny, tmp_path):
    turns = [
        SYSTEM,
        USER,
        {"role": "assistant", "content": None, "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": "c1", "content": "Sunny"},
        {"role": "assistant", "content": "No."},
        {
            "role": "user",
            "content": [{"type": "text", "text": "And"}, {"type": "text", "text": "now?"}],
        },
    ]
    chats = [
        {"messages": [SYSTEM, USER]},
        {"messages": [USER], "chat_template_kwargs": {"greeting": "robot"}},
        {"messages": turns, "tools": [WEATHER]},
        {"messages": turns, "tools": [WEATHER], "tool_choice": "none"},
    ]
    flags = ["--enable-auto-tool-choice", "--tool-call-parser", "hermes"]
    with vllm_serve(tiny.base, tmp_path, *flags) as peer:
        for chat in chats:
            body = {**chat, "return_token_ids": True, "max_tokens": 6, "temperature": 0}
            ours, theirs = (post(s, body, path="/v1/chat/completions").json for s in (server, peer))
            assert ours["prompt_token_ids"] == theirs["prompt_token_ids"]
            assert ours["choices"][0]["token_ids"] == theirs["choices"][0]["token_ids"]


def both_ways(server, body):
    """Return the whole choice, and the message and finish reason that the stream adds up to."""
    body = {"messages": [USER], "tools": [WEATHER], "temperature": 0, **body}
    whole = post(server, body).json["choices"][0]
    choices = [record["choices"][0] for record in post(server, {**body, "stream": True}).records]
    calls = []
    for delta in (call for c in choices for call in c["delta"].get("tool_calls", ())):
        if delta["index"] == len(calls):
            calls.append({"name": delta["function"]["name"], "arguments": ""})
        calls[-1]["arguments"] += delta["function"]["arguments"]
    assert calls == [call["function"] for call in whole["message"].get("tool_calls", ())]
    assert "".join(c["delta"].get("content", "") for c in choices) == (
        whole["message"]["content"] or ""
    )
    assert choices[-1]["finish_reason"] == whole["finish_reason"]
    return whole


@on("djl-rolling-vllm", "native-async-vllm")
def test_tool_calls(server):
    said = 'Looking.<tool_call>{"name": "weather", "arguments": {"city": "Bern"}}</tool_call>'
    ids = [*models.byte_tokenizer().encode(said, add_special_tokens=False), models.EOS]
    forced = {"additional_information": {"force": ids}}
    called = both_ways(server, forced)
    assert called["finish_reason"] == "tool_calls" and called["message"]["content"] == "Looking."
    function = called["message"]["tool_calls"][0]["function"]
    assert (function["name"], json.loads(function["arguments"])) == ("weather", {"city": "Bern"})
    assert both_ways(server, {**forced, "max_tokens": 45})["finish_reason"] == "length"
    named = both_ways(
        server, {"tool_choice": {"type": "function", "function": {"name": "weather"}}}
    )
    assert json.loads(named["message"]["tool_calls"][0]["function"]["arguments"])["city"] in (
        "Oslo",
        "Bern",
    )


@on("native-async-vllm")
def test_inputs_that_would_hang_or_kill_vllm_never_reach_it(server, tiny):
    refused = [
        {"max_new_tokens": 2.5},
        {"seed": 2**70},
        {"seed": 1.5},
        {"logprobs": 1.5},
        {"priority": "high"},
        {"cache_salt": ["x"]},
        {"ignore_eos": "perhaps"},
        {"logit_bias": {"5": "nan"}},
        {"skip_reading_prefix_cache": "x"},
        {"skip_reading_prefix_cache": False, "decoder_input_details": True},
        {"logprob_token_ids": [2**63]},
        {"repetition_detection": {"max_pattern_size": "x"}},
        {"repetition_detection": {"max_patern_size": 2}},
        {"thinking_token_budget": 5},
        {"output_kind": 0},
        {"guided_json": {"type": "nonsense"}},
        {"guided_regex": "("},
        {"custom_data": {"kv_transfer_params": 1}},
    ]
    for parameters in refused:
        answer = post(server, lmi("Hello", **parameters))
        assert answer.status == 400 and next(iter(parameters)) in answer.error, (parameters, answer)
    expected = models.reference(tiny.base, "Hello", 3)
    read = {"max_new_tokens": 3.0, "seed": "1", "cache_salt": 5, "top_k": 2**40, "priority": "-2"}
    assert post(server, lmi("Hello", **read)).ids == expected


@on("native-async-vllm")
def test_options_that_only_vllm_knows_take_effect(server):
    loop = {"max_pattern_size": 1, "min_count": 3}
    answer = post(server, lmi("Hello", 50, allowed_token_ids=[65], repetition_detection=loop))
    assert answer.text == "AAA" and answer.final["details"]["finish_reason"] == "repetition"

    def cached(salt):
        body = {"prompt": "salted " * 40, "max_tokens": 1, "cache_salt": salt}
        return (
            post(server, body)
            .json["usage"]
            .get("prompt_tokens_details", {})
            .get("cached_tokens", 0)
        )

    assert [cached(salt) > 0 for salt in "aab"] == [False, True, False]


@on("native-async-vllm")
def test_a_penalty_on_embeddings_never_sees_another_requests_tokens(server, tiny):
    body = {"prompt": "", "prompt_embeds": wire_tensor(models.embeddings(tiny.base, "Hi"))}
    refused = post(server, {**body, "repetition_penalty": 1.2})
    assert (
        refused.status == 400 and "repetition_penalty is refused with embeddings" in refused.error
    )
    assert post(server, {**body, "repetition_penalty": 1}).status == 200
