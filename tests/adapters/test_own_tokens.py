"""An adapter's chats use the template and the end tokens that it was trained with."""

import json

import pytest

from slotwise.common.errors import RequestError
from tests.support import models
from tests.support.scripted import ScriptedEngine

CHAT = {"messages": [{"role": "user", "content": "hi"}], "model": "own", "max_tokens": 20}


@pytest.fixture
def serve(local, tiny):
    return lambda **options: local(
        "async", ScriptedEngine(tiny.base, models.byte_tokenizer()), **options
    )


@pytest.fixture
def own(tiny, tmp_path):
    return models.altered(tiny.a, tmp_path / "store" / "own")


@pytest.mark.parametrize("is_fetched", [False, True])
async def test_its_own_template_applies(serve, own, is_fetched):
    tokenizer = models.byte_tokenizer()
    tokenizer.chat_template = "Own {{ messages[0].content }}"
    tokenizer.save_pretrained(own)
    options = {"adapter_store": own.parent} if is_fetched else {"adapters": {"own": own}}
    async with serve(**options) as service:
        await service.ask(CHAT)
        await service.ask({**CHAT, "model": "lmi"})
    prompts = [sequence.token_ids for sequence in service.engine.sequences]
    assert prompts == [list(b"Own hi"), models.ids_of("user: hi\nassistant:")]


async def test_a_fetched_template_that_never_ends_fails_alone(serve, own):
    loops = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
    (own / "chat_template.jinja").write_text(loops + "{{ messages[0].content }}")
    async with serve(adapter_store=own.parent) as service:
        _, slow = service.start(CHAT)
        assert (await service.ask({**CHAT, "model": "lmi"})).status == 200
        assert (await slow).status in (400, 424) and "template" in (await slow).error


async def test_its_own_end_token_ends_its_replies(serve, own):
    (own / "generation_config.json").write_text(json.dumps({"eos_token_id": [models.EOS, 33]}))
    async with serve(adapters={"own": own}) as service:
        await service.ask(CHAT)
        await service.ask({**CHAT, "model": "lmi"})
    stops = [list(sequence.sampling.stop_token_ids) for sequence in service.engine.sequences]
    assert stops == [[33], []]


async def test_a_token_that_the_base_lacks_is_refused_by_name(serve, own):
    tokenizer = models.byte_tokenizer()
    tokenizer.add_tokens(["<brand>"])
    tokenizer.save_pretrained(own)
    async with serve(enable_lora="true") as service:
        with pytest.raises(RequestError, match="<brand>"):
            await service.adapters.register("own", str(own))


async def test_named_templates_are_refused_by_name(serve, own):
    tokenizer = models.byte_tokenizer()
    tokenizer.chat_template = {"default": "A {{ messages }}", "tool_use": "B {{ messages }}"}
    tokenizer.save_pretrained(own)
    async with serve(enable_lora="true") as service:
        with pytest.raises(RequestError, match="several chat templates"):
            await service.adapters.register("own", str(own))
