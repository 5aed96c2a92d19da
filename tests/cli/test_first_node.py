import numpy as np
import pytest

import nox
from nox.cli import first_node
from nox.cli.oracle import Oracle
from nox.onnx.operator import OPERATORS
from tests.cli.support import write_model

ROW_BYTES = 4 * 8


def chain(length, faulty):
    """Each link also reads its input's shape, which agrees even where the elements differ."""
    links = (
        f"s{i} = Shape(v{i})  r{i} = Reshape(v{i}, s{i})  [n{i}] v{i + 1} = {'Tanh' if i == faulty else 'Neg'}(r{i})"
        for i in range(length)
    )
    return f"m (float[8] v0) => (v{length}) {{ {' '.join(links)} }}"


@pytest.mark.parametrize("faulty", [0, 13, 29])
def test_the_first_node_is_found_with_few_results_at_once(noxc, monkeypatch, faulty):
    write_model("m.onnx", chain(30, faulty))
    rounds, compare = [], first_node._compare
    monkeypatch.setitem(OPERATORS, ("", "Tanh"), lambda node, x: nox.sigmoid(x))
    monkeypatch.setattr(first_node, "ROUND_BYTES", 4 * ROW_BYTES)
    monkeypatch.setattr(first_node, "_compare", lambda *given: rounds.append(given[-1]) or compare(*given))
    facts = noxc("verify m.onnx --backend reference --json", status=1)
    assert facts["first_node"]["node"] == f"n{faulty}" and facts["points"][0]["own_error"] == 0
    assert max(sum(name[0] != "s" for name in names) for names in rounds) <= 5 and len(rounds) <= 6


def test_verify_says_when_onnx_runtime_disagrees_with_itself(noxc, monkeypatch):
    """The optimiser folds the factors into the weights, and the sine magnifies the last bits."""
    rng = np.random.default_rng(0)
    weights, factors = (", ".join(map(str, rng.uniform(1, 2, n))) for n in (64, 8))
    constants = f"float[8, 8, 1] w = {{{weights}}}, float[8, 1] k = {{{factors}}}, float big = {{1e6}}"
    nodes = "c = Conv(x, w)  d = Mul(c, k)  e = Mul(d, big)  [wave] y = Sin(e)"
    write_model("m.onnx", f"m (float[1, 8, 64] x) => (y) <{constants}> {{ {nodes} }}")
    assert "ONNX Runtime differs about as much from its own unoptimised run" in noxc("verify m.onnx", status=1).out
    monkeypatch.setitem(OPERATORS, ("", "Sin"), lambda node, x: x)
    assert "differs less, but also by more than the tolerance" in noxc("verify m.onnx", status=1).out


def test_onnx_runtime_counts_the_elements_of_inner_values(noxc):
    counts = Oracle("net.onnx", ["scaled", "y"], {"gain": 2}, counts=True)({"x": np.load("x.npy")})
    assert counts == {"scaled": 6, "y": 6}
