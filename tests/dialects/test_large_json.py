import json
import random

import orjson
import pytest

from slotwise.dialects import large_json

RUN = "QUJD+/9z" * 5 + "=="


@pytest.fixture(autouse=True)
def short_runs(monkeypatch):
    monkeypatch.setattr(large_json, "LONG", 16)


def test_the_parser_never_sees_a_long_run(monkeypatch):
    body = {"a": [{"data": RUN * 9}, 1.5], "b": RUN * 8, "url": f"data:image/png;base64,{RUN * 3}"}
    parsed, loads = [], orjson.loads
    monkeypatch.setattr(orjson, "loads", lambda data: loads(parsed.append(data) or data))
    assert large_json.loads(json.dumps(body).encode()) == body
    assert len(parsed) == 1 and b"QUJD" not in parsed[0]


def test_any_text_reads_as_the_standard_library_reads_it():
    chance = random.Random(0)
    texts = [RUN, f'"{RUN}"', f"{RUN}\\", f"é{RUN}", f"\n{RUN}", "", "a", "1" * 40]
    texts += [f"data:a/b;base64,{RUN}", f"data:é;base64,{RUN}"]

    def value(depth):
        kind, size = chance.randrange(4 if depth else 2), range(chance.randrange(4))
        if kind == 2:
            return [value(depth - 1) for _ in size]
        if kind == 3:
            return {chance.choice(texts): value(depth - 1) for _ in size}
        return chance.choice(texts) if kind else chance.choice([1, None, [7] * 20])

    for _ in range(3000):
        data = json.dumps(value(3), ensure_ascii=chance.random() < 0.5).encode()
        if chance.random() < 0.3:
            at = chance.randrange(len(data))
            data = data[:at] + chance.choice([b"", b'"', b"\t"]) + data[at + 1 :]
        try:
            expected = json.loads(data)
        except ValueError:
            with pytest.raises(orjson.JSONDecodeError) as caught:
                large_json.loads(data)
            assert caught.value.doc in (data.decode(errors="replace"), "")
        else:
            assert large_json.loads(data) == expected
