"""A real vision model, with an adapter, beside transformers and peft."""

import functools
import types

import pytest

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


@pytest.mark.parametrize(
    "where",
    [
        deployment("native", "async", "torch"),
        deployment("djl", "dynamic", "torch", long=True),
        deployment("native", "async", "vllm", long=True),
        deployment("djl", "rolling", "vllm"),
    ],
)
def test_answers_equal_generates(smolvlm, tmp_path, where):
    host, mode, engine = where
    options = {**OPTIONS[engine], "model_id": smolvlm.base, "adapters": {"a": smolvlm.adapter}}
    options["max_model_len"] = 512
    if engine == "vllm":
        options.update(max_num_batched_tokens=256, skip_mm_profiling="true")
    with Server(write_model_dir(tmp_path, mode, **options), host) as server:
        # vLLM's cache would remember this picture as sent, although the request is refused.
        too_long = chat(*CASES[0][1], text="word " * 600)
        assert "prompt is too long" in post(server, too_long).error
        bodies = [
            chat(*shown, **ASKED, adapter_id=name, stream=bool(name)) for name, shown in CASES
        ]
        bodies.append(chat(pictures.saved(draw("red"))[:-80]))
        *good, broken = together([functools.partial(post, server, body) for body in bodies])
    assert broken.status == 400 and "broken picture" in broken.error
    assert list(map(ids, good)) == smolvlm.expected
