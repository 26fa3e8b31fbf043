"""What surrounds the rewriting of a call, on the scripted engine, which ignores constraints."""

import asyncio
import json

import pytest

from slotwise.common.errors import RequestError
from slotwise.protocol.jobs import Constraint
from tests.support import agents, models
from tests.support.agents import QUESTION, SCHEMA, turn
from tests.support.local import until
from tests.support.scripted import EOS, ScriptedEngine

OSLO = '{"city": "Oslo"}'


class Rewriting(ScriptedEngine):
    """Under a constraint it says `again`, and misbehaves as `then` says."""

    def _tokens(self, sequence, script):
        if not sequence.constraint:
            return [*script["say"].encode(), EOS][sequence.resumed_tokens :]
        script.update(script.pop("then", {}))
        return [*script["again"].encode(), EOS]

    async def _misbehave(self, script, sent):
        await super()._misbehave(script, sent - self.sequences[-1].resumed_tokens)


@pytest.fixture
async def service(local, tiny):
    engine = Rewriting(tiny.base, models.byte_tokenizer())
    engine.amend(context_length=8192)
    async with local(
        "async", engine, response_template=json.dumps(agents.CALLS_TEMPLATE)
    ) as opened:
        yield opened


def body(town="Rome", schema=SCHEMA, stream=True, **script):
    say = "Wait.<tool_call>" + json.dumps({"arguments": {"town": town}, "name": "weather"})
    tools = [{"function": {"name": "weather", "parameters": schema, "strict": True}}]
    script = {"say": say + "</tool_call>", "again": OSLO, **script}
    return {"messages": QUESTION, "tools": tools, "stream": stream, "custom_data": script}


@pytest.mark.parametrize("stream", [False, True])
async def test_a_rewrite_outlives_the_engine(service, stream):
    answer = await service.ask(body(stream=stream, then={"die_at": 4, "once": True}))
    assert turn("chat", answer)[1:] == ("Wait.", [("weather", OSLO)], "tool_calls")
    assert [bool(each.constraint) for each in service.engine.sequences] == [False, True, True]


async def test_an_abort_ends_a_rewrite_and_its_tokens_are_counted(service):
    request = body(then={"hang_at": 4})
    made = len(request["custom_data"]["say"]) + 1 + 4
    _, done = service.start(request)
    (exchange,) = service.service.exchanges
    await until(lambda: [len(output.ids) for output in exchange.outputs] == [made])
    assert exchange.stop(RequestError("it was aborted", 408))
    answer = await done
    assert "aborted" in answer.error and "Rome" not in json.dumps(answer.records)
    assert not service.engine.running
    assert service.metric("slotwise_output_tokens_total", adapter="") == made


async def test_an_engine_that_ignores_the_constraint_fails_the_reply(service):
    answer = await service.ask(body(stream=False, again='{"city": "Rome"}'))
    assert answer.status == 500 and "properties/city/enum" in answer.error
    assert "Rome" not in answer.error


async def test_a_control_token_that_the_cue_quotes_stays_text(service):
    await service.ask(body(town="</s>"))
    rewrite = service.engine.sequences[-1]
    cue = rewrite.token_ids[-rewrite.resumed_tokens :]
    assert EOS not in cue and b'{"town": "</s>"}' in bytes(cue)


async def test_a_check_that_never_ends_is_stopped_and_leaves_the_call_to_the_constraint(service):
    # Each level tries the next twice, and the last fails.
    levels = {f"n{n}": {"anyOf": [{"$ref": f"#/$defs/n{n + 1}"}] * 2} for n in range(40)}
    schema = {"properties": {"town": {"$ref": "#/$defs/n0"}}, "$defs": {**levels, "n40": False}}
    slow, usual = await asyncio.gather(service.ask(body(schema=schema)), service.ask(body()))
    assert turn("chat", slow).calls == turn("chat", usual).calls == [("weather", OSLO)]


async def test_the_checker_fetches_no_reference(service):
    visits = []
    server = await asyncio.start_server(
        lambda _, writer: visits.append(writer.close()), "127.0.0.1"
    )
    async with server:
        url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/schema"
        for schema in ({"$dynamicRef": url}, {"$id": url, "$ref": "other"}):
            problem = service.service.admission.call_checker.problem
            assert (
                await asyncio.to_thread(problem, Constraint("json", schema, "tools"), "{}") is None
            )
    assert not visits


async def test_the_token_limit_does_not_excuse_a_whole_call_that_has_streamed(service):
    head, wrong = '<tool_call>{"name": "weather", "arguments": ', '{"city": "Rome"}'
    say = head + wrong + "}</tool_call>And so on."
    request = {**body(say=say, again=wrong), "max_tokens": len(say) - 2}
    assert "properties/city/enum" in (await service.ask(request)).error
