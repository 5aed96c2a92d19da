"""A slice or a broadcast repeats an extent in the next one's formula, which a row of them must not multiply."""

import pytest
import torch

import nox
from tests.support import K, M, N, assert_results, trace


def sliced(x, bounds):
    for i in range(len(bounds) if isinstance(bounds, list) else bounds.shape[0]):
        x = x[bounds[i] :] if i % 2 else x[: bounds[i]]
    return x


@pytest.mark.parametrize("backend", ["reference", "c", "triton"])
def test_a_row_of_slices_at_places_from_data(backend):
    graph = trace(lambda *x: sliced(*x) + 1, (N,), ((12,), "int64"), domain={N: (0, 40)})
    module = nox.compile(graph, backend=backend)
    assert module.plan.arena_bytes["cpu"] <= 1024
    for bounds in ([-1, 1] * 6, [39, -30, -2, 3, 99, -99] * 2, [5, 6] * 6):
        x, bounds = torch.arange(40.0), torch.tensor(bounds)
        assert_results(module(x, bounds), sliced(x, bounds) + 1)


def test_a_row_of_slices_at_dims_is_static_in_a_gear():
    graph = trace(lambda x, y: sliced(x, [M - 9, K] * 5) + 1, (N,), (M, K), domain={N: (0, 99), M: (0, 20), K: (0, 3)})
    module = nox.compile(graph, backend="c", gears=[{N: 50, M: 8, K: 1}])
    for n, m, k in [(50, 8, 1), (99, 6, 2), (99, 20, 1), (0, 0, 0)]:
        x = torch.arange(float(n))
        assert_results(module(x, torch.zeros(m, k)), sliced(x, [m - 9, k] * 5) + 1)


def test_broadcasting_with_the_same_extents_again_changes_no_shape():
    def function(x, y):
        first = x = x * y
        for _ in range(20):
            x = y - x * y
            assert x.shape == first.shape
        return x

    module = nox.compile(trace(function, (N,), (M,), domain={N: (0, 8), M: (0, 8)}), backend="c")
    for n, m in [(1, 5), (5, 1), (5, 5), (0, 1), (1, 0)]:
        x, y = torch.rand(n), torch.rand(m)
        assert_results(module(x, y), function(x, y))
    with pytest.raises(nox.ShapeError, match="cannot broadcast"):
        module(torch.rand(2), torch.rand(3))


def test_a_sum_of_many_extents_that_may_be_0_or_1():
    names = [f"n{i}" for i in range(20)]
    graph = trace(lambda *x: sum(x), *((name,) for name in names), domain=dict.fromkeys(names, (0, 4)))
    module = nox.compile(graph, backend="c")
    for lengths in ([1] * 19 + [4], [3, 1] * 10, [1] * 9 + [0] + [1] * 10):
        operands = [torch.rand(n) for n in lengths]
        assert_results(module(*operands), sum(operands))


def test_a_loop_collects_a_value_whose_extent_has_a_long_formula():
    def function(x, _):
        loop = nox.Loop(2)
        loop.init_inputs = [x]
        with loop.body() as body:
            stack = loop.collect(sliced(body.inputs[0], [M - 9, M] * 3).cumsum(0))
            body.add_output(body.inputs[0] * 2)
        return stack

    module, x = nox.compile(trace(function, (N,), (M,), domain={N: (0, 40), M: (0, 20)})), torch.arange(40.0)
    assert "extent" in module.source
    assert_results(module(x, torch.zeros(3)), torch.stack([x, x * 2])[:, 9:-18].cumsum(1))
