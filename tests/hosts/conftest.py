import pytest

from tests.support import djl


@pytest.fixture(scope="session")
def djl_python(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(djl.unpack_python(tmp_path_factory.mktemp("djl")))
        yield
