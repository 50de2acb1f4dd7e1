from typing import NamedTuple

import pytest

from keyspan.cli import main


class Outcome(NamedTuple):
    code: int
    out: str
    err: str


@pytest.fixture
def keyspan(capsys, monkeypatch):
    """Runs the command in this process."""
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setenv("USE_HUB_KERNELS", "YES")  # so that it is put back

    def run(*words):
        capsys.readouterr()
        return Outcome(main([str(word) for word in words]), *capsys.readouterr())

    return run
