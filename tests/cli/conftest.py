import json
import shlex
from types import SimpleNamespace

import numpy as np
import pytest

from nox.cli import main
from tests.cli.support import NET, write_model


@pytest.fixture
def noxc(tmp_path, monkeypatch, capsys):
    """Runs a command line in a folder that holds net.onnx and x.npy."""
    monkeypatch.chdir(tmp_path)
    write_model("net.onnx", NET)
    np.save("x.npy", np.linspace(-1, 1, 6, dtype=np.float32).reshape(2, 3))

    def run(line, status=0):
        found, (out, err) = main(shlex.split(line)), capsys.readouterr()
        assert found == status, out + err
        return json.loads(out) if "--json" in line else SimpleNamespace(out=out, err=err)

    return run
