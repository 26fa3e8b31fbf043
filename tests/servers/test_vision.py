"""A real vision model, with an adapter, beside transformers and peft."""

import functools
import shutil
import types

import pytest
import transformers

from slotwise.chat.control_tokens import WORD_JOINER
from tests.servers.conftest import deployment
from tests.support import pictures
from tests.support.client import post, together
from tests.support.deployments import OPTIONS
from tests.support.pictures import chat, draw, ids
from tests.support.servers import Server, write_model_dir

ASKED = {"text": "What colour is the shape?", "count": 5}
CASES = [("", [draw("red")]), ("", [draw("blue", "rectangle")]), ("a", [draw("red")]), ("a", [])]


@pytest.fixture(scope="module")
def smolvlm(tmp_path_factory):
    folder = tmp_path_factory.mktemp("smolvlm")
    base = pictures.one_tile_smolvlm(folder / "base")
    adapter = pictures.build_adapter(base, folder / "a", spread=0.15)
    models = {"": pictures.load(base), "a": pictures.load(base, adapter)}
    expected = [pictures.reference(models[name], base, *shown, **ASKED) for name, shown in CASES]
    assert len(set(map(tuple, expected))) == len(CASES)
    return types.SimpleNamespace(base=base, adapter=adapter, expected=expected)


def with_a_picture_in_the_third_turn(adapter):
    body = chat(draw("red"), count=1, adapter_id=adapter)
    body["messages"][:0] = [
        {"role": "user", "content": "Is <image> an SVG tag?"},
        {"role": "assistant", "content": "It is."},
    ]
    return body


@pytest.mark.parametrize(
    "where",
    [
        deployment("native", "async", "torch", long=True),
        deployment("djl", "dynamic", "torch", long=True),
        deployment("native", "async", "vllm", long=True),
        deployment("djl", "rolling", "vllm", long=True),
    ],
)
def test_answers_equal_generates(smolvlm, tmp_path, where):
    host, mode, engine = where
    options = {**OPTIONS[engine], "model_id": smolvlm.base, "adapters": {"a": smolvlm.adapter}}
    options["max_model_len"] = 512
    own = options["adapters"]["own"] = shutil.copytree(smolvlm.adapter, tmp_path / "own")
    template = transformers.AutoProcessor.from_pretrained(smolvlm.base).chat_template
    (own / "chat_template.jinja").write_text("Own." + template)
    if engine == "vllm":
        options.update(max_num_batched_tokens=256, skip_mm_profiling="true")
    with Server(write_model_dir(tmp_path / "model", mode, **options), host) as server:
        # vLLM's cache would remember this picture as sent, although the request is refused.
        too_long = chat(*CASES[0][1], text="word " * 600)
        assert "prompt is too long" in post(server, too_long).error
        bodies = [
            chat(*shown, **ASKED, adapter_id=name, stream=bool(name)) for name, shown in CASES
        ]
        bodies.append(chat(pictures.saved(draw("red"))[:-80]))
        *good, broken = together([functools.partial(post, server, body) for body in bodies])
        late = [post(server, with_a_picture_in_the_third_turn(name)) for name in ("", "own")]
    assert broken.status == 400 and "broken picture" in broken.error
    assert list(map(ids, good)) == smolvlm.expected
    tokenizer = transformers.AutoTokenizer.from_pretrained(smolvlm.base)
    prompt_ids, own_ids = (answer.json["prompt_token_ids"] for answer in late)
    assert tokenizer.decode(own_ids) == "Own." + tokenizer.decode(prompt_ids)
    picture_at = prompt_ids.index(tokenizer.convert_tokens_to_ids("<image>"))
    before = tokenizer.decode(prompt_ids[:picture_at]).replace(WORD_JOINER, "")
    assert "Is <image> an SVG tag?" in before and "It is." in before
