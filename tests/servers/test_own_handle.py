import pytest

from tests.servers.conftest import new_server
from tests.support.client import lmi, post

MODEL_PY = """
from djl_python.async_utils import create_non_stream_output, create_stream_chunk_output

loaded = {}

async def count():
    for number in (1, 2):
        yield create_stream_chunk_output({"n": number}, number == 2)

async def handle(inputs):
    if inputs.is_empty():
        return loaded.update(inputs.get_properties())
    text = inputs.get_as_json()["inputs"]
    if text == "raise":
        raise ValueError("no\\nway")
    if text == "refuse":
        return create_non_stream_output("", error="not today", code=403)
    if text == "mine":
        return create_non_stream_output({"greeting": loaded["greeting"]})
    return count() if text == "count" else None
"""


@pytest.mark.djl
def test_it_is_asked_first_and_may_pass(tiny, tmp_path):
    options = {"model_py": MODEL_PY, "greeting": "hello"}
    with new_server(tiny, tmp_path, "djl", "async", "scripted", **options) as server:
        mine = post(server, lmi("mine"), {"X-Request-Id": "r"})
        assert (mine.json, mine.attributes) == ({"greeting": "hello"}, {"request_id": "r"})
        assert post(server, lmi("count")).records == [{"n": 1}, {"n": 2}]
        assert post(server, lmi("other", 9, adapter_id="a")).text == "11:other"
        refused, failed = post(server, lmi("refuse")), post(server, lmi("raise"))
    assert (refused.status, refused.error) == (403, "not today")
    assert failed.status == 424 and "ValueError: no way" in failed.error
