import sys
import types

import pytest

from slotwise import cli


@pytest.fixture
def run(monkeypatch, capsys):
    """Run the command in this process. Returns its exit code and all that it printed."""

    def run_(*arguments):
        monkeypatch.setattr(sys, "argv", ["slotwise", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_:
            cli.main()
        out, err = capsys.readouterr()
        return types.SimpleNamespace(code=exit_.value.code or 0, out=out, err=err)

    return run_
