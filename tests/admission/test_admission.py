"""What is refused, what is read as meant, and that nothing else gets through."""

import base64
import io
import os
import pickle
import zipfile

import pytest
import torch
from hypothesis import strategies as st

from slotwise.protocol.engine import Sampling
from tests.support.client import lmi, wire_tensor
from tests.support.properties import for_all
from tests.support.well_typed import assert_well_typed

HI = [{"role": "user", "content": "hi"}]


def nested(depth):
    return {"x": nested(depth - 1)} if depth else 1


def archive(script):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as file:
        file.writestr("a/data.pkl", script)
    return base64.b64encode(buffer.getvalue()).decode()


def saved(value):
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return base64.b64encode(buffer.getvalue()).decode()


REFUSED = [
    (
        {"inputs": "hi", "max_tokens": 2, "parameters": {"max_new_tokens": 3}},
        "max_tokens is 2 but max_new_tokens is 3",
    ),
    (lmi("hi", max_new_tokens=True), "max_new_tokens must be an integer, got true"),
    (lmi("hi", max_new_tokens=0), "max_new_tokens must be at least 1, got 0"),
    (lmi("hi", temperature="nan"), "temperature must be a number"),
    (lmi("hi", 4, min_tokens=5), "min_tokens must be at most max_new_tokens (4)"),
    (lmi("hi", stop=[""]), "stop[0] must be a string of 1 to"),
    (lmi("hi", stop=["x"] * 65), "stop has 65 items; the limit is 64"),
    (lmi("hi", stop_token_ids=[264]), "stop_token_ids[0] must be in [0, 263]"),
    (lmi("hi", n=129), "n must be in [1, 128]"),
    (lmi(["hi"] * 9, n=128), "limit of 1024 sequences"),
    (lmi(["hi"] * 257), "257 prompts; the limit is 256"),
    (lmi("hi", n=3, best_of=2), "best_of must be at least n"),
    (lmi("hi", stream=True, best_of=2), "best_of cannot be streamed"),
    (lmi("hi", top_n_tokens=21), "top_n_tokens must be in [0, 20]"),
    (lmi("hi", novelty="x"), "novelty: Input should be a valid integer"),
    (lmi("hi", novelty=2**63), "novelty must be finite and within 64 bits"),
    (lmi("hi", noveltee=1), 'did you mean "novelty"'),
    (lmi("hi", min_p=0.1), "min_p is refused: set option.example"),
    (lmi("hi", typical_p=0.5), "typical_p is refused: the scripted engine does not support it"),
    (lmi("hi", num_beams=2), "num_beams is refused: beam search"),
    (lmi("hi", stream_interval=10**6), "stream_interval is refused"),
    (lmi("hi", n=128, bad_words=["x" * 1024] * 64), "bad_words is too large"),
    (lmi("hi", response_format={"type": "json_object", "shema": {}}), 'unknown key "shema"'),
    ({**lmi("hi", request_id="a"), "request_id": "b"}, "they are one option"),
    ({"messages": HI, "documents": [{"text": "x" * 200_000}]}, "characters long"),
    (lmi("hi", detokenize=False), "detokenize is refused"),
    (lmi("hi", output_formatter="3p"), "output_formatter must be one of"),
    (lmi("hi", custom_data=nested(70)), "nested more than 64"),
    (lmi("hi", guided_regex="a", guided_choice=["b"]), "both constrain the output"),
    (lmi("hi", guided_choice=["a\0b"]), "free of NUL characters"),
    (lmi("x" * 100_000), "100000 characters long"),
    (lmi(""), "inputs must not be empty"),
    (lmi(7), "inputs must be a string"),
    (lmi([1, 264]), "each token id in inputs"),
    ({"input": "hi", "encoding_format": "float"}, "needs option.task=text-embedding"),
    ({"imputs": "hi"}, "should be inputs"),
    ({"inputs": "hi", "prompt": "hi"}, "not both"),
    ({"inputs": "hi", "parameters": [1]}, "parameters must be an object"),
    ({"requestType": "OPEN"}, "NEW_SESSION or CLOSE"),
    (["hi"], "must be a JSON object"),
    ({"messages": HI, "tools": [{"type": "function"}]}, "tools[0].function is missing"),
    ({"messages": HI, "chat_template": "{{ 1 }}"}, "chat_template is refused"),
    (
        {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]},
        "messages[0].content[0].image_url",
    ),
    ({"messages": [{"role": "user"}]}, "messages[0].content is missing"),
    ({"prompt_embeds": wire_tensor(torch.zeros(512, 128))}, "512 tokens long"),
    (
        {"prompt_embeds": {**wire_tensor(torch.zeros(2, 128)), "shape": [3, 128]}},
        "holds 1024 bytes",
    ),
    ({"prompt_embeds": {**wire_tensor(torch.zeros(2, 128)), "data": "a!b?"}}, "not valid base64"),
    ({"prompt_embeds": wire_tensor(torch.full((2, 128), torch.inf).bfloat16())}, "NaN or infinity"),
    ({"prompt_embeds": saved(torch.zeros(2, 128, dtype=torch.int64))}, "got int64"),
    ({"prompt_embeds": saved(torch.zeros(2, 128).to_sparse())}, "not a plain dense tensor"),
    ({"prompt_embeds": saved(torch.zeros(1).expand(10**9, 128))}, "larger than its data"),
    ({"prompt_embeds": saved({"a": torch.zeros(2, 128)})}, "must hold one tensor"),
    ({"prompt_embeds": archive(b"\x80\x02Nr\xff\xff\xff\x7f.")}, "index is damaged"),
    ({"inputs": "hi", "prompt_embeds": "AAAA"}, "not both"),
]


async def test_refusals_name_the_field_and_reach_no_engine(local):
    async with local() as service:
        for body, words in REFUSED:
            answer = await service.ask(body)
            assert answer.status == 400 and words in answer.error, (words, answer)
        assert not service.engine.sequences


async def test_values_are_read_as_meant(local):
    body = {
        "inputs": "hello",
        "max_tokens": "4",
        "top_k": "-1",
        "ignore_eos": "TRUE",
        "novelty": "7",
        "typical_p": None,
        "truncate": 3,
        "parameters": {
            "max_new_tokens": 4.0,
            "top_p": "1e-1",
            "logit_bias": '{"5": 900}',
            "num_beams": 1,
            "min_p": 0,
        },
        "priority": -3,
        "cache_salt": "tenant",
    }
    trace = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"
    async with local(fair_scheduling="false") as service:  # so that the engine gets the priority
        assert (
            await service.ask(body, {"traceparent": trace, "X-Request-Id": "abc"})
        ).text == "llol"
        await service.ask(lmi("hi"), {"traceparent": "junk"})
        request, untraced = service.engine.sequences
    assert request.sampling == Sampling(
        top_k=0, ignore_eos=True, top_p=0.1, logit_bias={5: 100}, engine_options={"novelty": 7}
    )
    assert (request.priority, request.key[:4]) == (-3, "abc-")
    assert request.cache_salt and untraced.cache_salt is None
    assert (request.trace_headers, untraced.trace_headers) == ({"traceparent": trace}, None)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
async def test_tensors_arrive_with_their_values(local, dtype):
    rows = torch.randn(128, 5).to(dtype).T  # not contiguous
    async with local() as service:
        for form in (wire_tensor, saved):
            await service.ask(
                {"prompt_embeds": form(rows), "custom_data": {"t": [wire_tensor(rows)]}}
            )
        requests = service.engine.sequences
    for request in requests:
        assert request.embeds.numpy().tolist() == rows.tolist()
        assert request.context.additional_information["t"][0].tolist() == rows.tolist()
    assert len(requests) == 2


async def test_a_pickle_runs_no_code(local, tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    async with local() as service:
        answer = await service.ask({"prompt_embeds": archive(pickle.dumps(Trap(), 2))})
    assert answer.status == 400 and not (tmp_path / "ran").exists()


async def test_the_two_switches_back(local, capsys):
    async with local(unknown_parameters="warn", legacy_error_status="true") as service:
        assert (await service.ask({**lmi("hi", temprature=1), "request_id": "r1"})).text == "hi"
        assert (await service.ask(lmi("hi", top_p=9))).json["code"] == 424
    assert (
        'ignored: unknown parameter "temprature"; did you mean "temperature"? id=r1'
        in capsys.readouterr().out
    )


FIELDS = """inputs prompt messages parameters stream details n best_of seed stop logprobs
    top_logprobs max_tokens temperature logit_bias top_p top_k min_tokens ignore_eos bad_words
    response_format grammar structured_outputs guided_json guided_choice guided_regex tools
    tool_choice stream_options adapters lora_request model request_id prompt_embeds custom_data
    truncate truncation_side timeout echo documents chat_template_kwargs modalities
    output_formatter prompt_logprobs decoder_input_details stop_token_ids top_n_tokens priority
    cache_salt novelty abort max_length""".split()
SCALARS = [None, True, 0, -1, 2, 1.5, 2**64 - 1, 1e308, "", "x", "\n", "{", "[1]", "3"]
SHAPES = [
    {"type": "json_schema"},
    [{"role": "user", "content": [1]}],
    {"data": 1, "shape": [1, 128], "dtype": []},
    {"a": {"data": "", "shape": [], "dtype": "int32"}},
]
KEYS = st.sampled_from(["type", "json", "role", "content", "text", "tool_calls", "5"])
VALUES = st.recursive(
    st.sampled_from(SCALARS + SHAPES),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=4,
)
BODIES = st.builds(
    lambda start, changes: {**start, **changes},
    st.sampled_from([{"inputs": "hi"}, {"prompt": "hi"}, {"messages": HI}]),
    st.dictionaries(
        st.sampled_from(FIELDS), VALUES | st.sampled_from(SCALARS), min_size=1, max_size=2
    ),
)


async def test_any_value_in_any_field_is_refused_or_reaches_the_engine_well_typed(local):
    async def check(body):
        answer = await service.ask(body)
        assert answer.status < 500 and b"internal error" not in answer.body
        while service.engine.sequences:
            assert_well_typed(service.engine.sequences.pop(), service.engine.info)
            reached.append(body)

    reached = []
    async with local("async", enable_abort="true") as service:
        await for_all(BODIES, check, examples=1500)
    assert len(reached) > 50


@pytest.mark.parametrize(
    ("body", "param", "message"),
    [
        (lmi("hi", runtime_top_p=7), "runtime_top_p", "runtime_top_p must be in (0, 1], got 7"),
        (lmi("hi", 2, min_length=3), "min_length", "min_length must be at most max_new_tokens (2)"),
        (lmi("hi", eos_token_id=[999]), "eos_token_id[0]", "eos_token_id[0] must be in [0, 263]"),
        (lmi("hi", truncate=0), "truncate", "truncate must be at least 1"),
        (lmi("hi", logit_bias={"x": 1}), "logit_bias", "each key of logit_bias must be"),
        (lmi([999]), "inputs", "each token id in inputs must be"),
        (lmi("x" * 600), "inputs", "inputs is 601 tokens long"),
        ({"prompt": "x" * 600}, "prompt", "prompt is 601 tokens long"),
        ({"messages": [{"role": "user", "content": "x" * 600}]}, "messages", "messages is 600"),
        (lmi(["x"] * 9, best_of=128), "best_of", "9 prompts times best_of=128"),
    ],
)
async def test_an_error_names_a_field_as_its_caller_spelt_it(local, body, param, message):
    async with local() as service:
        buffer, done = service.start(body)
        await done
    assert buffer.error.param == param and buffer.error.message.startswith(message)


async def test_truncating_tokenises_only_what_could_be_kept(local, monkeypatch):
    async with local() as service:
        vocabulary, sizes = service.service.admission.vocabulary, []
        encode = vocabulary.encode
        monkeypatch.setattr(
            vocabulary, "encode", lambda t, **k: sizes.append(len(t)) or encode(t, **k)
        )
        answer = await service.ask(lmi("x" * 1_000_000 + "end", truncate=4, details=False))
    assert answer.text == "xend" and max(sizes) < 1000


async def test_truncating_to_what_fits_keeps_the_prompt_when_max_tokens_cannot_fit(local):
    async with local() as service:
        await service.ask(lmi("hello", 9999, truncate=-1))
        (sequence,) = service.engine.sequences
    assert (sequence.prompt_length, sequence.max_tokens) == (6, 506)


async def test_logprobs_may_be_flags_or_text(local):
    async with local() as service:
        await service.ask(lmi("hi", prompt_logprobs=False, logprobs="true"))
        await service.ask(lmi("hi", prompt_logprobs="true", logprobs="2"))
        await service.ask({"prompt": "hi", "logprobs": "true"})
        asked = [(each.logprobs, each.prompt_logprobs) for each in service.engine.sequences]
    assert asked == [(0, None), (2, 0), (1, None)]
