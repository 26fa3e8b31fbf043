"""One class and one entry in the registry are enough to serve a new schema on every host."""

import pytest

from tests.support.client import post
from tests.support.servers import Server, write_model_dir

MODULE = "tests.support.shouting"
ON_DJL = [pytest.param("djl", m, marks=pytest.mark.djl) for m in ("rolling", "async", "dynamic")]


@pytest.mark.parametrize(("host", "mode"), [("native", "async"), *ON_DJL])
def test_a_new_dialect_is_served(tiny, tmp_path, host, mode):
    options = {"model_id": tiny.base, "llm_engine": "torch", "adapters": {"a": tiny.a}}
    folder = write_model_dir(tmp_path, mode, entryPoint=MODULE, **options)
    with Server(folder, host, module=MODULE) as server:
        assert post(server, {"say": "hello"}).json == {"shout": "HELLO"}
        # It has the shared options, adapters and errors without a line of its own.
        assert post(server, {"say": "hello", "adapter": "a", "max_tokens": 5}).json == {
            "shout": "11:HE"
        }
        streamed = post(server, {"say": "hi", "stream": True})
        expected = ["HI"] if mode == "dynamic" else ["H", "I", ""]
        assert [record["shout"] for record in streamed.records] == expected
        too_long = post(server, {"say": "x" * 600})
        assert too_long.status == 400 and too_long.error.startswith("say is 601 tokens long")
        assert post(server, {"inputs": "hello", "return_full_text": False}).text == "hello"
        if host == "native":
            assert post(server, {"say": "hi"}, path="/shout").json == {"shout": "HI"}
            refused = post(server, {"say": 1}, path="/shout")
            assert refused.json == {"whisper": "say must be a string, got 1"}
