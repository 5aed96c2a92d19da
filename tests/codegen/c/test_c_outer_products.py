"""Matmuls that sum over the outer axis of both operands."""

import pytest
import torch

import nox
from tests.support import K, M, N, assert_results, check, trace


def is_outer(module):
    return "nox_sum_outer_products" in module.kernels[0].source


@pytest.mark.parametrize("threads", [1, 3])
def test_a_transposed_left_operand_is_read_in_place_at_ragged_and_empty_sizes(threads):
    sizes = [(1, 1, 1), (65, 7, 17), (300, 301, 600), (0, 13, 5), (3, 0, 5), (4, 3, 0), (129, 8, 576), (257, 500, 8)]
    module = check(
        lambda g, x, w: (w - g.transpose(-1, -2) @ x).relu(),
        lambda g, x, w: (w - g.double().transpose(-1, -2) @ x.double()).relu().float(),
        (K, N),
        (K, M),
        (N, M),
        domain={K: (0, 300), N: (0, 500), M: (0, 600)},
        points=[dict(zip((K, N, M), size)) for size in sizes],
        backend="c",
        threads=threads,
        atol=1e-4,
    )
    assert is_outer(module) and module.stats.launches == 1


def test_stacks_and_slices_are_read_in_place():
    def model(g, x):
        return g[:, :, 3:14].transpose(-1, -2) @ x[:, 1::2, 5:]

    module = check(model, model, (3, K, 20), (3, 2 * K, 40), domain={K: (1, 40)}, points=[{K: 1}, {K: 33}], backend="c")
    assert is_outer(module) and module.stats.launches == 1


@pytest.mark.parametrize(("rows", "terms"), [(5, 1_000_003), (24_000, 16_500)], ids=["in parts", "whole"])
def test_a_long_sum_keeps_its_digits_and_is_the_same_on_any_threads(rows, terms):
    graph = trace(lambda g, x: g.transpose(-1, -2) @ x, (K, N), (K, 6), domain={K: (1, terms), N: (1, rows)})
    g, x = torch.full((terms, 5), 0.1), torch.rand(terms, 6) + 1
    alone, shared = (nox.compile(graph, backend="c", threads=threads)(g, x) for threads in (1, 3))
    assert_results(alone, (g.double().T @ x.double()).float(), rtol=4e-7, atol=0)
    assert torch.equal(alone["y0"], shared["y0"])


def test_constant_weights_stay_packed():
    w = torch.randn(32, 24)
    module = nox.compile(trace(lambda x: x.transpose(-1, -2) @ w, (32, N), domain={N: (1, 50)}), backend="c")
    assert not any("nox_sum_outer_products" in kernel.source for kernel in module.kernels)
