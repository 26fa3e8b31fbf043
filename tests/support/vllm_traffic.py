"""Requests such as vLLM's own callers send, to a server with the models base, second, a and b."""

from tests.servers.test_vllm_peers import ASCII, CALL, SYSTEM, USER, WEATHER

_GREEDY = {"max_tokens": 6, "temperature": 0, **ASCII}
_USAGE = {"include_usage": True}
_IN_BOTH = [
    {},
    {"model": "second"},
    {"model": "a"},
    {"model": "b"},
    {"stop": list("aeio"), "max_tokens": 40},
    {"stop": list("aeio"), "max_tokens": 40, "include_stop_str_in_output": True},
    {"stop_token_ids": list(range(97, 112)), "max_tokens": 20},
    {"min_tokens": 4, "ignore_eos": True},
    {"repetition_penalty": 1.3},
    {"presence_penalty": 1.0, "frequency_penalty": 0.5},
    {"logit_bias": {"120": 50}},
    {"max_tokens": 1},
    {"bad_words": ["y"]},
    {"stop": "y", "max_tokens": 40},
    {"temperature": 0.8, "seed": 7, "top_p": 0.9, "top_k": 5, "min_p": 0.01},
    {"temperature": None, "seed": 3},
    {"return_token_ids": True},
    {"truncate_prompt_tokens": 3},
    {"add_special_tokens": False, "skip_special_tokens": False},
    {"user": "someone", "request_id": "mine", "priority": 0, "cache_salt": "salt"},
    {"structured_outputs": {"choice": ["yes", "no"]}, "allowed_token_ids": None},
    {"structured_outputs": {"regex": "[0-9]{3}"}, "allowed_token_ids": None},
]
_COMPLETIONS = [
    {"max_tokens": None},
    {"prompt": [72, 105]},
    {"prompt": "Grüß dich"},
    {"logprobs": 0},
    {"logprobs": 2, "return_tokens_as_token_ids": True},
]
_TURNS = [
    USER,
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "c1", "content": "Sunny"},
]
_CHATS = [
    {"messages": [SYSTEM, USER]},
    {"messages": [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]},
    {"max_tokens": None, "max_completion_tokens": 3},
    {"logprobs": True, "top_logprobs": 2},
    {"chat_template_kwargs": {"greeting": "robot"}},
    {"add_generation_prompt": False},
    {"messages": _TURNS, "tools": [WEATHER]},
    {"tools": [WEATHER], "tool_choice": "none"},
]
_PROMPT, _CHAT = {"prompt": "Hello", **_GREEDY}, {"messages": [USER], **_GREEDY}

# Plain vLLM's CPU build died of a batch with a seeded n and prompt_logprobs, so neither is here.
ANSWERED = [
    *(
        {**start, **fields, **streaming}
        for start, own in ((_PROMPT, _COMPLETIONS), (_CHAT, _CHATS))
        for fields in (*_IN_BOTH, *own)
        for streaming in ({}, {"stream": True, "stream_options": _USAGE})
    ),
    {**_PROMPT, "prompt": ["Hello", "One, two"]},
    {**_PROMPT, "echo": True},
    {**_PROMPT, "echo": True, "max_tokens": 0},
]
REFUSED = [
    {**start, **fields}
    for start in (_PROMPT, _CHAT)
    for fields in ({"model": "other"}, {"temperature": -1}, {"top_p": 7}, {"max_tokens": -1})
]
