"""Multiplications and additions are fused where that gains accuracy, and nowhere that an exact result would change."""

import pytest
import torch

import nox
from tests.support import N, assert_results, trace

ODD = 1 + 2.0**-12  # its square rounds off 2**-24
SQUARE = 1 + 2.0**-11


def run(function, *inputs):
    module = nox.compile(trace(function, *(x.shape for x in inputs)), backend="triton")
    return module(*inputs), "\n".join(kernel.source for kernel in module.kernels)


def test_a_sum_of_products_rounds_each_step_once():
    x, y = (torch.tensor(column)[:, None].repeat(1, 300) for column in ([1, 0, 0, ODD], [-SQUARE, 0, 0, ODD]))
    found, _ = run(lambda x, y: (x * y).sum(0), x, y)
    assert_results(found, torch.full((300,), 2.0**-24), 0, 0)


def test_lanes_past_the_end_of_a_row_add_no_product():
    module = nox.compile(trace(lambda x: (x.log() * x).sum(1), (2, N), domain={N: (1, 3000)}), backend="triton")
    x = torch.rand(2, 1100) + 1
    assert_results(module(x), (x.log() * x).sum(1))
    assert "nm.fma" in module.kernels[0].source


def test_the_scale_and_shift_of_a_matmul_round_once():
    found, _ = run(lambda x, w: x @ w * ODD - SQUARE, torch.eye(8) * ODD, torch.eye(8))
    assert found["y0"].diagonal().tolist() == [2.0**-24] * 8


def test_a_norm_fuses_its_weight_and_bias():
    x, weight, bias = torch.randn(3, 40), torch.randn(40), torch.randn(40)
    found, source = run(lambda x: nox.layer_norm(x, 40, weight, bias), x)
    assert_results(found, torch.layer_norm(x, [40], weight, bias))
    assert "nm.fma" in source


EXACT = {
    "elementwise": lambda ops, x, w, t: x * ODD - SQUARE,
    "a plain sum": lambda ops, x, w, t: x.sum(1) * ODD - SQUARE,
    "a rounded copy": lambda ops, x, w, t: x @ w * ODD + t,
    "a product with two users": lambda ops, x, w, t: (x @ w * ODD - SQUARE, x @ w * ODD),
    "a matmul that is stored": lambda ops, x, w, t: (x @ w * ODD - SQUARE, x @ w),
    "a comparison": lambda ops, x, w, t: x @ w * ODD - SQUARE > 0,
    "rounding": lambda ops, x, w, t: ops.ceil(ops.relu(x @ w * ODD - SQUARE) * 2),
    "a pole": lambda ops, x, w, t: 1 / (x @ w * ODD - SQUARE),
}


@pytest.mark.parametrize("name", EXACT)
def test_exact_results_stay(name):
    inputs = torch.eye(8) * ODD, torch.eye(8), torch.full((8, 8), -SQUARE)
    found, _ = run(lambda *x: EXACT[name](nox, *x), *inputs)
    assert_results(found, EXACT[name](torch, *inputs), 0, 0)
