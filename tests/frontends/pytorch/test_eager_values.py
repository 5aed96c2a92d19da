"""Last bits and non-finite values, by both routes, where a jump or a NaN would pass for a result."""

import math

import pytest
import torch
from torch.nn import functional as F

from tests.frontends.pytorch.support import imported, model_of


def exported(function, *inputs):
    return list(imported(model_of(lambda self, *x: function(*x)), inputs)(*inputs).values())


def compiled(function, *inputs):
    torch.compiler.reset()
    with torch.no_grad():
        return list(torch.compile(function, backend="nox", options={"backend": "reference"})(*inputs))


ROUTES = pytest.mark.parametrize("route", [exported, compiled])
HALVES = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])


def drawn(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(0))


@ROUTES
@HALVES
def test_a_number_scales_16_bit_floats_unrounded(route, dtype):
    def scaled(x, s):
        by_numbers = (x / 0.1).floor(), x * 0.1, 0.1 / x, x / 2049, x + 0.1, F.leaky_relu(x, 0.1), F.elu(x, 0.1)
        return [*by_numbers, x * s, x / s, s * x, x + s]

    inputs = (drawn(512) * 20).to(dtype), torch.tensor(0.1)
    torch.testing.assert_close(route(scaled, *inputs), scaled(*inputs), rtol=0, atol=0)


@HALVES
def test_a_dim_scales_16_bit_floats_unrounded(dtype):
    x = drawn(2049).to(dtype)
    model = model_of(lambda self, x: x / x.shape[0])
    module = imported(model, x, shapes={"x": ("n",)}, domain={"n": (2, 4096)}, backend="c")
    torch.testing.assert_close(module(x)["output"], model(x), rtol=0, atol=0)


@ROUTES
def test_unused_labels_add_nothing_to_a_margin_loss(route):
    def losses(x, labels):
        each = [F.multilabel_margin_loss(x, labels, reduction=how) for how in ("none", "mean", "sum")]
        return [*each, F.multilabel_margin_loss(x[0], labels[0])]

    x, labels = drawn(3, 4), torch.tensor([[3, 1, -1, 2], [-1, 0, 0, 0], [2, 2, 1, 0]])
    x[1, 0] = math.nan
    torch.testing.assert_close(route(losses, x, labels), losses(x, labels))


@pytest.mark.parametrize(("mode", "padding"), [("bicubic", "zeros"), ("bicubic", "border"), ("nearest", "border")])
def test_a_nan_in_a_grid_does_not_give_zero(mode, padding):
    def sampled(x, grid):
        return [F.grid_sample(x, grid, mode, padding, False)]

    x, grid = drawn(1, 2, 4, 4), drawn(1, 2, 3, 2)
    grid[0, 0, 1, 0] = math.nan
    torch.testing.assert_close(exported(sampled, x, grid), sampled(x, grid), equal_nan=True)
