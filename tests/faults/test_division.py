"""A processor traps on these divisions. nox gives 0 for a divisor of 0, and wraps the least integer over -1."""

import itertools

import numpy as np
import pytest
import torch

import nox
from tests.support import N, trace

SIGNED = ["int8", "int16", "int32", "int64"]
INTEGERS = [*SIGNED, *(f"u{name}" for name in SIGNED)]


def divisions(a, b):
    return nox.div(a, b, "trunc"), a // b, nox.fmod(a, b), a % b


def expected(a, b, dtype):
    if b == 0:
        return [0] * 4
    least, span = np.iinfo(dtype).min, 2 ** np.iinfo(dtype).bits
    truncated = abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)
    return [(n - least) % span + least for n in (truncated, a // b, a - truncated * b, a % b)]


def edges(dtype):
    info = np.iinfo(dtype)
    return [info.min, info.max, 0, 7, *([-1] if info.min < 0 else [])]


def test_in_data_and_by_constants_at_every_width(target):
    def function(*inputs):
        return [
            nox.stack(divisions(a, divisor), -1)
            for a, b in zip(inputs[::2], inputs[1::2])
            for divisor in (b, 0, -1 if str(a.dtype) in SIGNED else 1)
        ]

    pairs = {dtype: list(itertools.product(edges(dtype), repeat=2)) for dtype in INTEGERS}
    inputs = [np.array(column, dtype) for dtype in INTEGERS for column in zip(*pairs[dtype])]
    module = nox.compile(trace(function, *((x.shape, x.dtype.name) for x in inputs)), **target)
    results = iter(module(*inputs).values())
    for dtype in INTEGERS:
        for fixed in (None, 0, -1 if dtype in SIGNED else 1):
            assert next(results).tolist() == [
                expected(a, b if fixed is None else fixed, dtype) for a, b in pairs[dtype]
            ]


@pytest.mark.parametrize("dtype", INTEGERS)
def test_while_folding_constants(dtype):
    a, b = zip(*itertools.product(edges(dtype), repeat=2))
    graph = trace(lambda: nox.stack(divisions(nox.add(np.array(a, dtype), 0), np.array(b, dtype)), -1))
    found = nox.compile(graph, backend="reference")()["y0"].tolist()
    assert found == [expected(*pair, dtype) for pair in zip(a, b)]


def test_in_dims_that_come_from_shapes_and_from_data(target):
    def function(x):
        count, size = (nox.full((), n, dtype="int64") for n in (x.nonzero().dims[0], x.dims[0]))
        least = nox.full((), -(2**63), dtype="int64")
        pairs = [(size, count), (count, size), (least, -count), (least + count, count - 1), (least, size - 2)]
        return [nox.stack([y for pair in pairs for y in divisions(*pair)]), nox.zeros((size // count,))]

    module = nox.compile(trace(function, (N,), domain={N: (0, 4)}, max_data_dim=4), **target)
    for data in ([], [0], [1], [0, 0], [0, 1], [1, 1, 0]):
        count, size, least = sum(data), len(data), -(2**63)
        pairs = [(size, count), (count, size), (least, -count), (least + count, count - 1), (least, size - 2)]
        numbers, zeros = module(torch.tensor(data, dtype=torch.float32)).values()
        assert numbers.tolist() == [n for pair in pairs for n in expected(*pair, "int64")]
        assert len(zeros) == (count and size // count)


@pytest.mark.parametrize("dtype", ["int8", "int64"])
def test_in_a_step_or_an_extent_that_data_gives(dtype, target):
    def function(a, b):
        return nox.arange(0, 6, b), nox.zeros((a // b,))

    module = nox.compile(trace(function, ((), dtype), ((), dtype), max_data_dim=16), **target)
    for a, b in ((5, 0), (np.iinfo(dtype).min, -1)):
        with pytest.raises((nox.ShapeError, nox.InputError, nox.DomainError)):
            module(a, b)
    assert [y.tolist() for y in module(5, 2).values()] == [[0, 2, 4], [0, 0]]
