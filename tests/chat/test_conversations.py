"""Nothing that a caller sent vanishes, moves or swaps on its way to the prompt, in any API."""

import itertools
import json
import re

import pytest
from hypothesis import strategies as st

from tests.support import models
from tests.support.agents import ROUTES
from tests.support.conversations import TEMPLATES
from tests.support.properties import for_all
from tests.support.scripted import ScriptedEngine

APIS = pytest.mark.parametrize("api", list(ROUTES))
# A step is the user's texts, or the assistant's turn: whether it has text, and the order in which
# the results of its calls come back.
STEPS = st.lists(
    st.integers(1, 2)
    | st.tuples(st.booleans(), st.integers(0, 3).flatmap(lambda n: st.permutations(range(n)))),
    max_size=5,
)


def chat_turn(text, calls, results):
    function_calls = [
        {"id": word, "type": "function", "function": {"name": "f", "arguments": arguments}}
        for word, arguments in calls
    ]
    answers = [{"role": "tool", "tool_call_id": call, "content": word} for call, word in results]
    return [{"role": "assistant", "content": text, "tool_calls": function_calls}, *answers]


def responses_turn(text, calls, results):
    items = [{"role": "assistant", "content": text}] if text else []
    for word, arguments in calls:
        items.append(
            {"type": "function_call", "call_id": word, "name": "f", "arguments": arguments}
        )
    answers = [{"type": "function_call_output", "call_id": c, "output": w} for c, w in results]
    return items + answers


def anthropic_turn(text, calls, results):
    blocks = [{"type": "text", "text": text}] if text else []
    blocks += [{"type": "tool_use", "id": c, "name": "f", "input": json.loads(a)} for c, a in calls]
    answers = [{"type": "tool_result", "tool_use_id": c, "content": w} for c, w in results]
    turns = [{"role": "assistant", "content": blocks}, {"role": "user", "content": answers}]
    return turns if answers else turns[:1]


def conversation(api, steps):
    """Return a body, and its words in the order in which the model must read them."""
    numbers = itertools.count()
    words, turns = [], []

    def word():
        words.append(f"w{next(numbers)}w")
        return words[-1]

    system = word()
    for step in (1, *steps, 1):
        if isinstance(step, int):
            kind = "input_text" if api == "responses" else "text"
            parts = [{"type": kind, "text": word()} for _ in range(step)]
            turns.append({"role": "user", "content": parts})
            continue
        has_text, order = step
        text = word() if has_text or not order else None
        calls = [(f"c{next(numbers)}", json.dumps({"x": word()})) for _ in order]
        results = [(call, word()) for call, _ in calls]
        write = {"chat": chat_turn, "responses": responses_turn, "anthropic": anthropic_turn}[api]
        turns += write(text, calls, [results[at] for at in order])
    body = {
        "chat": {"messages": [{"role": "system", "content": system}, *turns]},
        "responses": {"instructions": system, "input": turns},
        "anthropic": {"system": system, "messages": turns},
    }[api]
    return body, words


@pytest.fixture
def serve(local, tiny):
    return lambda **options: local(
        "async", ScriptedEngine(tiny.base, models.byte_tokenizer()), **options
    )


async def prompt_of(service, api, body):
    answer = await service.ask({"max_tokens": 1, **body}, route=ROUTES[api])
    assert answer.status == 200, answer.error
    return service.engine.info.tokenizer.decode(service.engine.sequences[-1].token_ids)


@pytest.mark.parametrize("template", [name for name in TEMPLATES if "last question" not in name])
async def test_every_word_reaches_the_prompt_once_and_in_order(local, tiny, tmp_path, template):
    async def check(case):
        body, words = conversation(*case)
        assert re.findall(r"w\d+w", await prompt_of(service, case[0], body)) == words

    (tmp_path / "chat.jinja").write_text(TEMPLATES[template])
    engine = ScriptedEngine(tiny.base, models.byte_tokenizer())
    engine.amend(context_length=4096)
    async with local("async", engine, chat_template=tmp_path / "chat.jinja") as service:
        await for_all(st.tuples(st.sampled_from(list(ROUTES)), STEPS), check, examples=60)


def objects_in(value):
    children = value.items() if isinstance(value, dict) else enumerate(value)
    for key, child in children:
        if isinstance(child, dict) and key != "input":  # a call's input is the caller's own
            yield child
        if isinstance(child, list) or (isinstance(child, dict) and key != "input"):
            yield from objects_in(child)


@APIS
async def test_a_key_that_nothing_reads_is_refused_by_name_at_any_depth(serve, api):
    body, _ = conversation(api, [(True, [1, 0])])
    async with serve() as service:
        for nested in list(objects_in(body)):
            nested["invented"] = "text"
            answer = await service.ask(body, route=ROUTES[api])
            assert answer.status == 400 and "invented" in answer.error, nested
            del nested["invented"]


async def test_only_the_line_of_the_billing_header_is_dropped(serve):
    system = "x-anthropic-billing-header: cch=1;\nAnswer in French."
    body = {"system": system, "messages": [{"role": "user", "content": "Hi"}]}
    async with serve() as service:
        prompt = await prompt_of(service, "anthropic", body)
    assert prompt == "<s>system: Answer in French.\nuser: Hi\nassistant:"


async def test_two_final_assistant_turns_are_continued_as_one(serve):
    turns = [("user", "Hi"), ("assistant", "The best"), ("assistant", " answer is")]
    body = {"messages": [{"role": role, "content": text} for role, text in turns]}
    async with serve() as service:
        prompt = await prompt_of(service, "anthropic", body)
    assert prompt == "<s>user: Hi\nassistant: The best answer is"


async def test_truncation_drops_the_oldest_whole_items(serve):
    turns = [("user", "old " * 150), ("assistant", "Older"), ("user", "Newest")]
    body = {
        "instructions": "Rules",
        "input": [{"role": role, "content": text} for role, text in turns],
        "tools": [{"type": "function", "name": "weather"}],
        "tool_choice": "required",
        "truncation": "auto",
    }
    async with serve() as service:
        prompt = await prompt_of(service, "responses", body)
    assert all(word in prompt for word in ("Rules", "weather", "Newest"))
    assert "old" not in prompt.lower()


async def test_a_count_without_a_route_generates_nothing(serve):
    body = {"model": "lmi", "messages": [{"role": "user", "content": "Hi"}]}
    async with serve() as service:
        answer = await service.ask(body, {"anthropic-version": "2023-06-01"})
        assert not service.engine.sequences
    assert answer.json == {"input_tokens": len(models.ids_of("user: Hi\nassistant:"))}
