import sys
import types

import gin
import pytest

from traxel.cli.main import main


@pytest.fixture
def traxel(capsys, tmp_path, monkeypatch):
    """Runs the binary's `main` in this process, from an empty working directory."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(*arguments):
        status = main(list(map(str, arguments)))
        return types.SimpleNamespace(status=status, **capsys.readouterr()._asdict())

    yield run
    gin.clear_config()
