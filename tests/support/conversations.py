"""Chat templates that each drop something, and conversations that have all of it."""

import types

from slotwise.chat.preparer import ChatPreparer
from slotwise.protocol.engine import EngineInfo
from slotwise.settings.model import Settings
from slotwise.text.vocabulary import Vocabulary
from tests.support import models

_EACH = "{% for m in messages %}"
_PLAIN = "{{ m.role }}:{{ m.content }}|"
TEMPLATES = {
    "complete": models.TEMPLATE,
    "four roles": _EACH
    + "{% if m.role in ['system', 'user', 'assistant', 'tool'] %}"
    + _PLAIN
    + "{% endif %}{% endfor %}",
    "first system only": _EACH
    + "{% if loop.first or m.role in ['user', 'assistant'] %}"
    + _PLAIN
    + "{% endif %}{% endfor %}",
    "calls or text": "{{ tools | tojson }}"
    + _EACH
    + "{% if m.tool_calls %}{{ m.tool_calls | tojson }}{% else %}"
    + _PLAIN
    + "{% endif %}{% endfor %}",
    "alternating": "{% for m in messages[(messages[0].role == 'system') | int:] %}"
    "{% if m.role != loop.cycle('user', 'assistant') %}"
    "{{ raise_exception('alternate') }}{% endif %}"
    "{% if loop.first and messages[0].role == 'system' %}{{ messages[0].content }}{% endif %}"
    + _PLAIN
    + "{% endfor %}",
    "system with a last question": _EACH
    + "{% if loop.last and m.role == 'user' and messages[0].role == 'system' %}"
    + "{{ messages[0].content }}{% endif %}{% if m.role != 'system' %}"
    + _PLAIN
    + "{% endif %}{% endfor %}",
    "parts": _EACH + "{{ m.role }}:{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ part.text }}{% endfor %}{% endif %}|{% endfor %}",
}
WORDS = "Alpha Bravo Charlie Delta Echo Foxtrot Golf Hotel India".split()
_CALL = {"type": "function", "function": {"name": "f", "arguments": '{"x": "Echo"}'}, "id": "c"}
_PARTS = [{"type": "text", "text": "Bravo"}, {"type": "text", "text": "Charlie"}]
CHATS = {
    "instructions": {
        "messages": [
            {"role": "system", "content": "Alpha"},
            {"role": "user", "content": _PARTS},
            {"role": "developer", "content": "Delta"},
        ]
    },
    "tools": {
        "messages": [
            {"role": "developer", "content": "Alpha"},
            {"role": "user", "content": "Bravo"},
            {"role": "assistant", "content": "Delta", "tool_calls": [_CALL]},
            {"role": "tool", "tool_call_id": "c", "content": [{"type": "text", "text": "Foxtrot"}]},
            {"role": "user", "content": "Golf"},
        ],
        "tools": [{"type": "function", "function": {"description": "Hotel", "name": "India"}}],
    },
}


def preparer(template, tokenizer=None):
    tokenizer = tokenizer or models.byte_tokenizer()
    info = EngineInfo("none", tokenizer, 4096, len(tokenizer), 8, frozenset(), {})
    engine = types.SimpleNamespace(info=info, render_chat=None, add_parser=None)
    return ChatPreparer(engine, Settings(chat_template=template), Vocabulary(tokenizer))
