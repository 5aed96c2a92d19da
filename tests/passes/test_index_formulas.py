"""Indices that follow from positions become views, and those that may be out of range are still checked."""

import pytest
import torch

import nox
from nox.graph.freeze import freeze
from nox.ops.indexing import Gather, Scatter
from nox.ops.ordering import Scan
from nox.passes.index_formulas import simplify_indexing
from tests.support import M, N, check, trace

DOMAIN, POINTS = {N: (1, 5), M: (3, 9)}, [{N: 1, M: 3}, {N: 5, M: 9}, {N: 2, M: 4}]


def grid(F, x):
    return F.arange(x.shape[0])[:, None], F.arange(x.shape[1])


def stacked(F, x):
    pairs = F.stack([each.expand(x.shape) for each in grid(F, x)], -1)
    return x[pairs[..., 0], pairs[..., 1]]


def ones(F, x):
    return grid(F, x)[1].expand(x.shape) * 0 + 1


SIMPLIFIED = {
    "shifted": lambda F, x: x[:, F.arange(x.shape[1] - 2) + 2],
    "strided": lambda F, x: x.flatten()[F.arange(x.shape[0]) * 3 + 1],
    "flattened": lambda F, x: x.flatten()[grid(F, x)[0] * x.shape[1] + grid(F, x)[1]],
    "stacked": stacked,
    "overwritten": lambda F, x: x.index_copy(1, F.arange(x.shape[1]), x * 2),
    "window": lambda F, x: F.full(x.shape, 7.0).index_copy(1, F.arange(2) + 1, x[:, :2]),
    "running sum": lambda F, x: x + F.cat([ones(F, x)[:, :1] * 5, ones(F, x)[:, 1:] * 2], 1).cumsum(1),
}
KEPT = {
    "repeated": lambda F, x: x[:, F.arange(x.shape[1]) // 2],
    "from the end": lambda F, x: x[:, F.arange(3) - 2],
    "diagonal": lambda F, x: x.flatten()[F.arange(x.shape[0])[:, None] + F.arange(2)],
    "added": lambda F, x: x.index_add(1, F.arange(x.shape[1]), x),
    "part of data": lambda F, x: x.index_copy(1, F.arange(2) + 1, x[:, :2] * 2),
    "sum of a range": lambda F, x: x + F.arange(x.shape[1]).cumsum(0),
}


@pytest.mark.parametrize("name", SIMPLIFIED | KEPT)
def test_only_indices_that_count_evenly_become_views(name):
    model = (SIMPLIFIED | KEPT)[name]
    function = simplify_indexing(freeze(trace(lambda x: model(nox, x), (N, M), domain=DOMAIN)))
    assert any(isinstance(node.op, Gather | Scatter | Scan) for node in function.body.walk()) == (name in KEPT)
    check(lambda x: model(nox, x), lambda x: model(torch, x), (N, M), domain=DOMAIN, points=POINTS, backend="c")


def test_a_range_that_may_pass_the_end_is_still_reported():
    module = nox.compile(trace(lambda x: x[:, nox.arange(3) + 2], (N, M), domain=DOMAIN), backend="c")
    with pytest.raises(nox.InputError, match="out of range"):
        module(torch.ones(1, 4))
