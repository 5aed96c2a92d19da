import math

import numpy as np
import pytest
import torch

import nox
from nox import symbolic as S

f32 = np.float32
FORMULAS = {
    "halved": (lambda n: (n * 0.5).floor(), lambda n: np.floor(n * f32(0.5))),
    "doubled": (lambda n: n * 2.0, lambda n: n * f32(2)),
    "same padding": (lambda n: ((n / 3).ceil() * 3 - n).clamp(min=0), lambda n: np.ceil(n / f32(3)) * 3 - n),
    "conv size": (lambda n: ((n - 10) / 5 + 1).floor(), lambda n: np.floor((n - 10) / f32(5) + 1)),
    "towards zero": (lambda n: (7 - n) / 3, lambda n: (7 - n) / f32(3)),
    "a fifth": (lambda n: (n * 0.2).floor(), lambda n: np.floor(n * f32(0.2))),
    "by a dim": (lambda n: (4096 / n).ceil(), lambda n: np.ceil(f32(4096) / n)),
    "compared": (lambda n: n / 7 < 30, lambda n: n / f32(7) < 30),
}


def folded(formula, high=2000):
    """The host integer that `int(formula(float(n)))` becomes, if any, and the symbol n."""
    with nox.Graph("sizes", domain={"n": (1, high)}) as graph:
        x = nox.Tensor("x", ("n",))
        contents = graph.value_of(formula(nox.shape_of(x).cast("float32")).cast("int64")).contents
        return contents and contents[0], x.dims[0]


@pytest.mark.parametrize("name", FORMULAS)
def test_float_shape_arithmetic_becomes_the_same_host_integer(name):
    formula, in_float32 = FORMULAS[name]
    dim, n = folded(formula)
    assert dim is not None
    expected = in_float32(np.arange(1, 2001, dtype=f32)).astype(np.int64)
    assert [S.evaluate(dim, {n: i}) for i in range(1, 2001)] == expected.tolist()


@pytest.mark.parametrize(
    ("formula", "high"),
    [(lambda n: n / 3, 2**25), (lambda n: n / 41 * 41, 2000), (lambda n: n * 0.53, 2000), (lambda n: n.sqrt(), 2000)],
)
def test_arithmetic_that_rounding_can_change_is_left_to_a_kernel(formula, high):
    assert folded(formula, high)[0] is None


def test_random_formulas_fold_only_to_their_float32_value():
    rng = np.random.default_rng(0)
    counts, hits = np.arange(1, 301, dtype=f32), 0
    for _ in range(150):
        steps = [
            (rng.choice(["mul", "div", "add", "floor", "ceil"]), rng.choice([0.1, 0.25, 0.3, 1.5, 3, 7]))
            for _ in range(3)
        ]

        def formula(n, library=nox, steps=steps):
            for op, number in steps:
                function = getattr(library, {"mul": "multiply", "div": "divide"}.get(op, op))
                n = function(n) if op in ("floor", "ceil") else function(n, float(number))
            return n

        dim, n = folded(formula, 300)
        if dim is not None:
            hits += 1
            assert [S.evaluate(dim, {n: i}) for i in range(1, 301)] == formula(counts, np).astype(int).tolist(), steps
    assert hits > 30


def test_a_shape_keeps_its_known_elements_beside_one_from_data():
    with nox.Graph("sizes", domain={"n": (1, 9)}) as graph:
        x, count = nox.Tensor("x", ("n",)), nox.Tensor("count", (1,), "int64")
        shape = nox.cat([nox.shape_of(x), count, nox.constant([-1])])
        shape = nox.where(shape == -1, 1, shape)
        assert [graph.value_of(shape[i]).contents for i in range(3)] == [x.dims, None, (1,)]


ROUNDED = {
    "0.7": (lambda n: n * 0.7, lambda n: int(n * 0.7)),
    "there and back": (lambda n: n / 49 * 49, lambda n: int(n / 49 * 49)),
    "round a quarter": (lambda n: (n / 4).round(), lambda n: round(n / 4)),
    "round 0.35": (lambda n: (n * 0.35).round(), lambda n: round(n * 0.35)),
    "square root": (lambda n: n.sqrt(), lambda n: int(n**0.5)),
    "cube root": (lambda n: n ** (1 / 3), lambda n: int(n ** (1 / 3))),
    "log2": (lambda n: n.log2().ceil(), lambda n: math.ceil(math.log2(n))),
    "floor division": (lambda n: (100 - n) // 0.3, lambda n: int((100 - n) // 0.3)),
}


@pytest.mark.parametrize("name", ROUNDED)
def test_a_size_whose_rounding_matters_is_a_formula_with_pythons_values(name):
    formula, in_python = ROUNDED[name]
    with nox.Graph("sizes", domain={"n": (1, 1000)}) as graph:
        (n,) = nox.Tensor("x", ("n",)).dims
        dim = graph.dim_of(formula(nox.full((), n, "float64")).cast("int64"))
        dim = graph.builder.context.abbreviations.get(dim, dim)
    assert [S.evaluate(dim, {n: i}) for i in range(1, 1001)] == list(map(in_python, range(1, 1001)))


def test_a_size_with_no_formula_has_a_close_bound(target):
    with nox.Graph("sizes", domain={"h": (1, 4096), "w": (1, 4096)}) as graph:
        x = graph.add_input(nox.Tensor("x", ("h", "w", 0)))
        h, w = (nox.full((), n, "float64") for n in x.dims[:2])
        y = graph.add_output(nox.ones((h * (512 / h.maximum(w))).cast("int64")), "y")
    assert 512 <= S.bounds(y.dims[0])[1] < 560
    module = nox.compile(graph, **target)
    for h, w in [(49, 49), (1, 4096), (300, 700)]:
        assert len(module(torch.empty(h, w, 0))["y"]) == int(h * (512 / max(h, w)))
