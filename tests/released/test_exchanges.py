"""Every recorded request still gets its recorded reply."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.released import files
from tests.released.compare import without_gains
from tests.released.deployments import DEPLOYMENTS, deploy
from tests.released.exchanges import play
from tests.support import djl


@pytest.fixture(scope="module")
def replayed(request, tiny, tmp_path_factory):
    """Replay the selected deployments a few at a time, since most of the time goes on starts."""

    def replay(name, folder):
        with deploy(name, tiny, folder) as server:
            return play(server, files.read(f"exchanges/{name}"))

    items = [item for item in request.session.items if getattr(item, "obj", 0) is test_replay]
    names = [item.callspec.params["name"] for item in items]
    with ThreadPoolExecutor(3) as pool:
        yield {
            name: pool.submit(replay, name, tmp_path_factory.mktemp("released"))
            for name in names
            if not (djl.MISSING and name.startswith("djl"))
        }


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.djl] * n.startswith("djl")) for n in DEPLOYMENTS]
)
def test_replay(name, replayed):
    exchanges, replies = files.read(f"exchanges/{name}"), replayed[name].result()
    changes = [
        f"{exchange['name']}\n  was {exchange['reply']}\n  now {reply}"
        for exchange, reply in zip(exchanges, replies, strict=True)
        if without_gains(reply, exchange["reply"]) != exchange["reply"]
    ]
    if changes:
        pytest.fail(f"{len(changes)} replies have changed:\n" + "\n".join(changes), pytrace=False)


def test_every_recording_is_replayed():
    assert {file.stem for file in (files.FOLDER / "exchanges").iterdir()} == set(DEPLOYMENTS)
