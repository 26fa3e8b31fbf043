"""Each key, spelling and variable is still read as it was, as `slotwise check --json` shows."""

import json

import pytest

from tests.released import files
from tests.released.command import check


def is_same_finding(new, old):
    others = old.keys() - {"message"}
    return old["message"] in new["message"] and all(new[key] == old[key] for key in others)


@pytest.mark.parametrize("case", files.read("settings"), ids=lambda case: case["name"])
def test_check(case, tmp_path):
    code, report = check(case, tmp_path)
    recorded = case["report"]
    assert code == case["exit"], report["findings"]
    assert [key for key in report if key in recorded] == list(recorded)
    for key in ("ok", "mode", "engine"):
        assert report[key] == recorded[key]
    for key in ("assumption", "mode_reason"):
        assert recorded[key] in report[key]
    for name, row in recorded["settings"].items():
        now = {key: value for key, value in report["settings"][name].items() if key in row}
        # As text, since in Python false equals 0.
        assert json.dumps(now) == json.dumps(row), name
    for finding in recorded["findings"]:
        assert any(is_same_finding(new, finding) for new in report["findings"]), finding
