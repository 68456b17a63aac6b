import json
from typing import NamedTuple

import onnx
import pytest

import core_compiler as cc
from core_sdk import cli, samples


class Result(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def sdk(capsys, tmp_path, monkeypatch):
    """Runs the command in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def run(*args):
        with pytest.raises(SystemExit) as stop:
            cli.main(list(map(str, args)))
        out, err = capsys.readouterr()
        code = stop.value.code
        return Result(1, out, err + code) if isinstance(code, str) else Result(int(code), out, err)

    return run


@pytest.fixture
def install(monkeypatch):
    """Makes plugin objects count as installed."""

    def install(*plugins):
        registry = cc.Registry(*plugins)
        monkeypatch.setattr(cc.Registry, "installed", lambda: registry)
        return registry

    return install


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("models") / "layer.onnx"
    onnx.save(samples.encoder(5, width=16, heads=2, layers=1), path)
    return path
