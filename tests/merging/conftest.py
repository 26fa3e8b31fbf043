import tempfile
import types

import pytest

from slotwise.merging import process


@pytest.fixture
def merges(monkeypatch, tmp_path):
    """Merge in this process, since a child spends seconds on its imports. Lists the jobs."""
    from slotwise.merging.child.merge import merge

    jobs = []

    def run_here(job, draft, report):
        jobs.append(job)
        return merge(job, draft, report)

    monkeypatch.setattr(process, "_run_child", run_here)
    return jobs


@pytest.fixture
def scratch(monkeypatch, tmp_path):
    """A temporary directory of this test's own."""
    (folder := tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


@pytest.fixture(scope="module")
def dora(tiny, tmp_path_factory):
    from tests.support import tuned

    folder = tmp_path_factory.mktemp("dora")
    return types.SimpleNamespace(folder=folder, peft=tuned.dora(tiny.base, folder))
