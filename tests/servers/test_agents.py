"""A two-step tool loop through each SDK, unmodified, on real engines and with an adapter."""

import copy
import json

import anthropic
import openai
import pytest

from tests.servers.conftest import on
from tests.support import agents, models
from tests.support.agents import BODIES, QUESTION, turn
from tests.support.client import post, together

servers = on("native-async-torch", "native-async-vllm", "djl-async-torch", "djl-rolling-vllm")
RESULT, ANSWER = "Sunny", "No rain."


def saying(text):
    ids = [*models.byte_tokenizer().encode(text, add_special_tokens=False), models.EOS]
    return {"model": "a", "extra_body": {"additional_information": {"force": ids}}}


FIRST, SECOND = saying("Wait." + agents.written({"city": "Oslo"})), saying(ANSWER)


def base_url(server):
    """DJL has no route for these APIs, and /invocations takes any path below it."""
    return f"{server.url}/invocations" if server.host == "djl" else server.url


def openai_client(server):
    url = f"{base_url(server)}/v1"
    return openai.OpenAI(base_url=url, api_key="k", max_retries=0, _strict_response_validation=True)


def chat_loop(server, streams):
    def ask(messages, fields):
        chats = openai_client(server).chat.completions
        fields = {**fields, "messages": messages, "tools": BODIES["chat"]["tools"]}
        if not streams:
            return chats.create(**fields)
        with chats.stream(**fields, stream_options={"include_usage": True}) as stream:
            return stream.get_final_completion()

    first = ask(QUESTION, FIRST)
    message = first.choices[0].message
    (call,) = message.tool_calls
    result = {"role": "tool", "tool_call_id": call.id, "content": RESULT}
    second = ask([*QUESTION, message, result], SECOND)
    grown = second.usage.prompt_tokens - first.usage.prompt_tokens
    return json.loads(call.function.arguments), second.choices[0].message.content, grown


def responses_loop(server, streams):
    def ask(items, fields):
        responses = openai_client(server).responses
        fields = {**fields, "input": items, "tools": BODIES["responses"]["tools"]}
        if not streams:
            return responses.create(**fields)
        with responses.stream(**fields) as stream:
            return stream.get_final_response()

    first = ask(QUESTION, FIRST)
    call = first.output[-1]
    result = {"type": "function_call_output", "call_id": call.call_id, "output": RESULT}
    second = ask([*QUESTION, *first.output, result], SECOND)
    grown = second.usage.input_tokens - first.usage.input_tokens
    return json.loads(call.arguments), second.output_text, grown


def anthropic_loop(server, streams):
    client = anthropic.Anthropic(
        base_url=base_url(server), api_key="k", max_retries=0, _strict_response_validation=True
    )

    def ask(messages, fields):
        fields = {**fields, **BODIES["anthropic"], "messages": messages, "max_tokens": 99}
        if not streams:
            return client.messages.create(**fields)
        with client.messages.stream(**fields) as stream:
            return stream.get_final_message()

    first = ask(QUESTION, FIRST)
    call = first.content[-1]
    result = {"type": "tool_result", "tool_use_id": call.id, "content": RESULT}
    turns = [{"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    second = ask([*QUESTION, *turns], SECOND)
    sizes = [m.usage.input_tokens + m.usage.cache_read_input_tokens for m in (first, second)]
    return call.input, second.content[0].text, sizes[1] - sizes[0]


@servers
@pytest.mark.filterwarnings("ignore:Pydantic serializer warnings")
def test_a_tool_loop_in_every_api(server):
    loops = [
        (loop, s) for loop in (chat_loop, responses_loop, anthropic_loop) for s in (False, True)
    ]
    results = together([lambda loop=loop, s=s: loop(server, s) for loop, s in loops])
    replayed = f' Wait.weather{{"city": "Oslo"}}\ntool: {RESULT}\nassistant:'
    assert results == [({"city": "Oslo"}, ANSWER, len(replayed))] * len(loops)


@on("native-async-torch", "native-async-vllm")
def test_forced_tools_fit_their_schema(server):
    single = {"parallel_tool_calls": False}
    for api, route in agents.ROUTES.items():
        for choice in (agents.NAMED[api], agents.REQUIRED[api]):
            body = {**BODIES[api], "tool_choice": choice, "temperature": 0, "stream": True}
            if api == "anthropic":
                body["tool_choice"] = {**choice, "disable_parallel_tool_use": True}
            else:
                body.update(single)
            if server.engine == "vllm":  # its parser's grammar has the schema only if it is strict
                (tool,) = body["tools"] = copy.deepcopy(body["tools"])
                tool.get("function", tool)["strict"] = True
            ((name, arguments),) = turn(api, post(server, body, path=route)).calls
            assert name == "weather" and json.loads(arguments)["city"] in ("Oslo", "Bern")


@servers
def test_a_custom_tools_text_follows_its_grammar(server):
    grammar = {"type": "grammar", "syntax": "lark", "definition": 'start: "1" | "2"'}
    fields = {"input": QUESTION, "tools": [{"type": "custom", "name": "pick", "format": grammar}]}
    responses = openai_client(server).responses
    for text, allowed in (("1", ["1"]), ("2", ["2"]), ("3", ["1", "2"])):
        call = {"name": "pick", "arguments": {"input": text}}
        if server.engine == "torch":  # steering would start the forced tokens again
            call = dict(reversed(call.items()))
        asked = {**fields, **saying(f"<tool_call>\n{json.dumps(call)}\n</tool_call>")}
        with responses.stream(**asked) as events:
            replies = [events.get_final_response(), responses.create(**asked)]
        for reply in replies:
            (custom,) = reply.output
            assert custom.input in allowed


@on("native-async-torch", "native-async-vllm")
def test_ordinary_requests_of_clients(server, tiny):
    def served(path="/invocations", **body):
        answer = post(server, body, path=path)
        assert answer.status == 200, answer
        return answer

    chat = {"messages": QUESTION, "max_tokens": 2}
    served(**chat, verbosity="low", details=True, adapter_source="local", early_stopping=True)
    served(**chat, tools=BODIES["chat"]["tools"], tool_choice="none")
    record = {"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": {}}
    assert served(inputs="a", guided_json=record, max_tokens=3).text.startswith("{")
    long = [{"role": "user", "content": "word " * 3000}]
    cut = served(messages=long, truncate_prompt_tokens=9, max_tokens=1)
    assert cut.json["usage"]["prompt_tokens"] == 9
    alone = post(server, {**chat, "guided_whitespace_pattern": " "})
    assert alone.status == 400 and "needs a constraint" in alone.error

    scored = served(**chat, logprobs=True, additional_information={"force": list("ü".encode())})
    assert [t["bytes"] for t in scored.json["choices"][0]["logprobs"]["content"]] == [[195], [188]]

    ids, echo = models.ids_of("Hello"), {"prompt": "Hello", "echo": True, "logprobs": 1}
    expected = models.logprobs(tiny.base, ids, tiny.a)[range(5), ids[1:]].tolist()
    for streams in (False, True):
        (reply,) = served(**echo, max_tokens=0, model="a", stream=streams).records
        (choice,) = reply["choices"]
        assert (choice["text"], choice["finish_reason"]) == ("Hello", "length")
        assert choice["logprobs"]["token_logprobs"][1:] == pytest.approx(expected, abs=5e-3)
