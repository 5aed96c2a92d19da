"""Evaluates one expression with nox and with torch, and compares the results at several shapes.

In an expression, `T` is either library and the other names are those of `INPUTS` and `DOMAIN`. A case is one
expression, or a pair of them where torch spells it otherwise.
"""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import nox

DOMAIN = {"n": (1, 5), "m": (2, 9), "h": (5, 12), "w": (6, 13), "z": (0, 4)}
POINTS = [
    {"n": 1, "m": 2, "h": 5, "w": 6, "z": 0},
    {"n": 3, "m": 7, "h": 8, "w": 13, "z": 1},
    {"n": 4, "m": 8, "h": 11, "w": 7, "z": 3},
]
SPECIALS = [0.0, 1.0, -1.0, 2.5, -2.5, 0.5, 100.0, -100.0, math.inf, -math.inf, math.nan]

INPUTS = {  # name: shape, and how to fill it
    "x": (("n", 3, "m"), torch.randn),
    "y": (("n", 3, "m"), torch.randn),
    "v": (("m",), torch.randn),
    "mat": (("n", "m"), torch.randn),
    "void": (("z", 3), torch.randn),
    "special": ((len(SPECIALS),), lambda shape: torch.tensor(SPECIALS)),
    "i": (("n", 3, "m"), lambda shape: torch.randint(-9, 10, shape)),
    "j": (("n", 3, "m"), lambda shape: torch.randint(1, 5, shape) * (torch.randint(2, shape) * 2 - 1)),
    "k": (("n",), lambda shape: torch.randint(3, shape)),
    "two": ((), lambda shape: torch.tensor(2)),
    "b": (("n", 3, "m"), lambda shape: torch.rand(shape) < 0.5),
    "c": (("n", 3, "m"), lambda shape: torch.rand(shape) < 0.5),
    "line": (("n", 4, "w"), torch.randn),
    "image": (("n", 4, "h", "w"), torch.randn),
    "volume": (("n", 2, 4, "h", "w"), torch.randn),
}
TOLERANCES = {torch.float16: 2e-3, torch.bfloat16: 1.6e-2, torch.float32: 2e-5, torch.float64: 1e-12}


class _Torch:
    def __getattr__(self, name):
        return getattr(
            F if name in ("batch_norm", "embedding", "group_norm") or not hasattr(torch, name) else torch, name
        )


def weights(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


class _Names(dict):
    """Makes each input when an expression first uses it."""

    def __init__(self, library, dims, make):
        super().__init__(dims, T=library, W=weights, F=F, torch=torch, np=np, inf=math.inf)
        self.make = make

    def __missing__(self, name):
        return self.setdefault(name, self.make(name, *INPUTS[name]))


def sample(point, name):
    shape, fill = INPUTS[name]
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(list(INPUTS).index(name))
        return fill([point.get(dim, dim) for dim in shape])


def flat(result):
    return list(result) if isinstance(result, tuple | list) else [result]


def build(expressions):
    """A graph with an output named `<position>.<part>` for each result of each expression."""
    with nox.Graph("twin", domain=DOMAIN, max_data_dim=64) as graph:
        dims = {name: graph.domain.spell(graph.domain.symbol(name)) for name in DOMAIN}
        names = _Names(nox, dims, lambda name, shape, _: nox.Tensor(name, shape, sample(POINTS[1], name).dtype))
        for name, symbol in dims.items():  # so that every dim is bound, whichever inputs are used
            graph.add_input(nox.Tensor(f"{name}_long", [symbol]))
        for position, expression in enumerate(expressions):
            for part, result in enumerate(flat(eval(f"({expression})", {}, names))):
                graph.add_output(result, name=f"{position}.{part}")
    return graph


def feed(names, point):
    return {name: torch.zeros(point[name[0]]) if name.endswith("_long") else sample(point, name) for name in names}


def run(module, point):
    return module.run(feed([each.name for each in module.inputs], point))


def in_torch(expression, point):
    return flat(eval(f"({expression})", {}, _Names(_Torch(), point, lambda name, *_: sample(point, name))))


def assert_close(found, expected, where):
    wanted = torch.as_tensor(expected)
    tolerance = TOLERANCES.get(wanted.dtype, 0)
    torch.testing.assert_close(
        found, wanted, rtol=tolerance, atol=tolerance, equal_nan=True, msg=lambda problem: f"{where}: {problem}"
    )


def assert_like_torch(cases, backend="reference"):
    pairs = [(case, case) if isinstance(case, str) else case for case in cases]
    module = nox.compile(build([ours for ours, _ in pairs]), backend=backend)
    for point in POINTS:
        found = dict(run(module, point))
        for position, (ours, theirs) in enumerate(pairs):
            for part, expected in enumerate(in_torch(theirs, point)):
                assert_close(found.pop(f"{position}.{part}"), expected, f"result {part} of {ours} at {point}")
        assert not found


def assert_refused(expression, message):
    """The expression fails with a NoxError: while it is built, or else at the largest point."""
    with pytest.raises(nox.NoxError, match=message):
        run(nox.compile(build([expression]), backend="reference"), POINTS[-1])


def table_tests(cases, refusals=(), in_c=None):
    """The tests of a family of factories. `in_c` picks those for generated code, which by default are all."""

    class Tests:
        @pytest.mark.parametrize("case", cases, ids=lambda case: case if isinstance(case, str) else case[0])
        def test_matches_torch(self, case):
            assert_like_torch([case])

        def test_generated_c_matches_torch(self):
            assert_like_torch(in_c or cases, "c")

        if refusals:

            @pytest.mark.parametrize("refusal", refusals, ids=lambda refusal: refusal[0])
            def test_bad_arguments_are_refused(self, refusal):
                assert_refused(*refusal)

    return Tests
