"""Hooks in a model.py."""

import asyncio

import pytest

import slotwise
from slotwise.common.errors import LoadError

HOOKS = """
import slotwise

@slotwise.on_request
def read(body):
    request = slotwise.current_request()
    tenant = {"gold": "a"}.get(body.pop("model", None))
    return {"inputs": body["q"] + request.additional_information.get("end", ""), "adapter": tenant,
            "stream": body.get("live"), "do_sample": False}

@slotwise.on_reply
def write(record):
    if "token" in record:
        return {"t": record["token"]["text"]} if record["token"]["text"] else None
    request = slotwise.current_request()
    return {"a": record["generated_text"], "by": request.adapter, "for": request.id}
"""


@pytest.mark.parametrize("mode", ["rolling", "async"])
async def test_hooks(local, tiny, mode):
    async with local(mode, model_py=HOOKS, adapters={"a": tiny.a}) as service:
        first = {"q": "hi", "model": "gold", "custom_data": {"end": "!"}, "request_id": "r"}
        whole, live, bad = await asyncio.gather(
            *map(service.ask, (first, {"q": "yo", "live": True}, {}))
        )
    assert whole.json == {"a": "11:hi!", "by": "a", "for": "r"}
    assert live.records == [{"t": "y"}, {"t": "o"}]
    assert bad.status == 400 and "read raised KeyError: 'q'" in bad.error
    with pytest.raises(RuntimeError, match="only inside"):
        slotwise.current_request()


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("def handle(inputs): ...", "defines handle.*on_request"),
        ("def predict_fn(data, model): ...", "defines predict_fn"),
        (
            "def f(token, first, last, details, text, id): ...\nf.is_output_formatter = True",
            r"takes \(output\)",
        ),
        ("import slotwise\n@slotwise.on_request\nasync def f(body): ...", "is async"),
        (
            "import slotwise\n@slotwise.logits_processor\ndef f(ids, logits): ...",
            "needs the torch engine",
        ),
        ("raise ValueError('oops')", "cannot be imported: ValueError: oops"),
    ],
)
async def test_a_form_that_cannot_be_honoured_stops_the_load(local, code, words):
    with pytest.raises(LoadError, match=words):
        async with local(model_py=code, llm_engine="vllm"):
            pass
