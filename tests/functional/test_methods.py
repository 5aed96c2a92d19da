"""Every factory is a real method of `Tensor`, which type checkers and editors can see."""

import inspect
import subprocess
import sys
from pathlib import Path

import pytest

import nox

ROOT = Path(__file__).parents[2]

PROGRAM = """\
import nox

x = nox.Tensor("x", (2, 3))
reveal_type((2 * x.relu() + x @ x.T)[0].softmax(-1, name="y"))
reveal_type(x.topk(1).indices)
x.reul()
x.transpose(0)
"""


def test_every_factory_is_a_method():
    factories = {name: member for name, member in vars(nox.functional).items() if hasattr(member, "is_factory")}
    others = [name for name, factory in factories.items() if inspect.getattr_static(nox.Tensor, name, 0) is not factory]
    assert others == ["where"], "add them to nox/functional/methods.py"
    assert not hasattr(nox.Tensor, "__getattr__")


def test_a_tensor_has_its_methods_however_it_was_made():
    program = "import nox; x = nox.Graph().add_output([1.0]); print((-x).relu().shape)"
    assert subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, text=True) == "(1,)\n"


@pytest.mark.slow
def test_mypy_knows_the_methods_and_their_signatures():
    pytest.importorskip("mypy")
    command = [sys.executable, "-m", "mypy", "--config-file=", "--follow-imports=silent", "-c", PROGRAM]
    found = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    assert found.count('Revealed type is "nox.graph.tensor.Tensor"') == 2, found
    errors = [line for line in found.splitlines() if ": error: " in line]
    assert [line.split(":")[1] for line in errors] == ["6", "7"], found
    assert 'has no attribute "reul"' in errors[0]
