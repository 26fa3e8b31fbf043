"""No message is lost, whatever the chat template leaves out."""

import pytest

from slotwise.common.errors import RequestError
from slotwise.dialects.fields import Fields
from slotwise.dialects.openai.messages import read_conversation
from tests.support import models
from tests.support.conversations import CHATS, TEMPLATES, WORDS, preparer


def printed(template, **body):
    ids = preparer(template).render(read_conversation(Fields(body))).token_ids
    return models.byte_tokenizer().decode(ids)


def said(*roles):
    return [{"role": role, "content": f"{role} {at}"} for at, role in enumerate(roles)]


@pytest.mark.parametrize("template", TEMPLATES)
@pytest.mark.parametrize("chat", CHATS)
def test_every_word_reaches_the_prompt_once(template, chat):
    prompt = printed(TEMPLATES[template], **CHATS[chat])
    words = [word for word in WORDS if word in str(CHATS[chat])]
    assert [prompt.count(word) for word in words] == [1] * len(words), prompt


def test_developer_is_system_unless_the_template_knows_it():
    messages = said("developer", "user")
    assert printed(TEMPLATES["four roles"], messages=messages) == "system:developer 0|user:user 1|"
    knows = TEMPLATES["four roles"].replace("'tool'", "'tool', 'developer'")
    assert printed(knows, messages=messages).startswith("developer:")


def test_what_cannot_be_mapped_is_refused():
    with pytest.raises(RequestError, match='the role "human", which the chat template would leave'):
        printed(TEMPLATES["four roles"], messages=said("user", "human"))
    with pytest.raises(RequestError, match='the role "user"'):
        printed("{{ messages[-1].content }}", messages=said("user", "assistant", "user"))


def test_turns_are_joined_for_a_template_that_needs_them_to_alternate():
    prompt = printed(TEMPLATES["alternating"], messages=said("user", "user"))
    assert prompt == "user:user 0\n\nuser 1|"


def test_a_conversation_that_the_template_prints_is_left_alone():
    messages = said("user", "system", "human")
    expected = "<s>user: user 0\nsystem: system 1\nhuman: human 2\nassistant:"
    assert printed(models.TEMPLATE, messages=messages) == expected


@pytest.mark.parametrize("arguments", ["", "[]", None])
def test_arguments_that_are_empty_are_an_empty_object(arguments):
    call = {"id": "c", "type": "function", "function": {"name": "now", "arguments": arguments}}
    messages = [*said("user"), {"role": "assistant", "tool_calls": [call]}]
    assert "assistant: now{}\n" in printed(models.TEMPLATE, messages=messages)


def test_a_template_that_needs_more_than_the_stand_in_has():
    template = "{% for m in messages %}{{ m.name + m.content }}{% endfor %}"
    assert printed(template, messages=[{"role": "tool", "name": "f", "content": "!"}]) == "f!"


def test_the_system_message_survives_the_second_step_of_a_tool_loop():
    prompt = printed(
        TEMPLATES["system with a last question"], messages=said("system", "user", "tool")
    )
    assert prompt == "user:system 0\nuser 1|tool:tool 2|"


@pytest.mark.parametrize("name", ["add_generation_prompt", "continue_final_message", "documents"])
def test_a_field_among_the_template_variables_is_refused_by_name(name):
    with pytest.raises(RequestError, match=f"^chat_template_kwargs.{name} is refused; send {name}"):
        printed(models.TEMPLATE, messages=said("user"), chat_template_kwargs={name: False})
