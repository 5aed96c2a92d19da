"""Binary search, against torch."""

import math

import pytest
import torch

import nox
from tests.functional.twins import table_tests
from tests.support import M, N, trace

CASES = [
    "T.isin(i, j), T.isin(i, k, invert=True), T.isin(special, special.repeat(7)), T.isin(x, void)",
    "T.searchsorted(T.sort(i).values, j), T.searchsorted(T.sort(v).values, special, right=True)",
    "T.bucketize(i, torch.tensor([-3, 0, 3])), T.bucketize(i, torch.tensor([-3, 0, 3]), right=True)",
    "T.searchsorted(i, j, sorter=T.argsort(i), side='right', out_int32=True), T.searchsorted(T.sort(v).values, 0.5)",
]
TestSearching = table_tests(CASES)


def test_any_length_agrees_with_torch_even_on_nan(target):
    def both_sides(T, edges, x):
        return [T.searchsorted(edges, x), T.searchsorted(edges[0], x, right=True)]

    graph = trace(lambda *inputs: both_sides(nox, *inputs), (2, M), (2, N), domain={M: (0, 40), N: (0, 12)})
    module, odd = nox.compile(graph, **target), torch.tensor([math.nan, math.inf, -math.inf, 0.0, 1.0, 2.0])
    for length, count in [(0, 3), (1, 12), (2, 12), (7, 0), (31, 12), (32, 12), (40, 12)]:
        edges, x = odd[torch.randint(6, (2, length))].sort().values, odd[torch.randint(6, (2, count))]
        torch.testing.assert_close([y.cpu() for y in module(edges, x).values()], both_sides(torch, edges, x))


def test_a_million_in_a_million_is_one_kernel_with_no_buffer():
    """Comparing all pairs would take many minutes."""
    module = nox.compile(trace(nox.searchsorted, (M,), (N,), domain={M: (0, 10**6), N: (0, 10**6)}))
    edges, x = torch.randn(10**6).sort().values, torch.randn(10**6)
    assert len(module.kernels) == 1
    assert "sum" not in module.kernels[0].name
    assert torch.equal(module(edges, x)["y0"], torch.searchsorted(edges, x))


def test_contradicting_sides_are_refused():
    with pytest.raises(nox.ShapeError, match="right is True, but side is 'left'"):
        trace(lambda x: nox.searchsorted(x, x, right=True, side="left"), (3,))


def test_quantising_leaves_rows_of_boundaries_exact():
    edges, x = torch.randn(64, 100).sort().values, torch.randn(64, 50)
    graph = nox.quantize(trace(lambda x: nox.searchsorted(edges, x), (64, 50)), "int4")
    assert torch.equal(nox.compile(graph, backend="reference")(x)["y0"], torch.searchsorted(edges, x))
