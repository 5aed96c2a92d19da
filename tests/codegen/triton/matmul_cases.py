"""A small graph for each schedule of the matmul template, with packed weights and with K split into uneven parts."""

import torch

import nox
from tests.codegen.triton.cases import BF16, F16, Case, at
from tests.codegen.triton.quantised_cases import I8, decoding, exact, integer_linear, weights_of
from tests.support import K, N

_GENERATOR = torch.Generator().manual_seed(1)
SPLIT = "nm.is_last"


def layer(*shape, dtype=torch.float32):
    """Constant weights `[..., K, N]`, a bias and an activation."""
    weights = (torch.randn(shape, generator=_GENERATOR) / shape[-2] ** 0.5).to(dtype)
    bias = torch.randn(shape[-1], generator=_GENERATOR).to(dtype)
    return lambda x: nox.relu(x @ weights + bias)


def small(x, *others):
    """So that a long sum stays near 1."""
    return x / 30, *others


MATMULS = {
    "packed weights of odd width": Case(layer(72, 133), [(N, 72)], at((70,), (5,), (1,), (0,)), "of one row"),
    "a stack of packed weights": Case(layer(3, 40, 9), [(2, 3, N, 40)], at((20,), (1,)), "of one row"),
    "one row in parts": Case(layer(4500, 7), [(1, 4500)], shows=SPLIT),
    "float16 rows in parts": Case(
        layer(4200, 6, dtype=torch.float16), [((N, 4200), F16)], at((5,), (1,)), SPLIT, tolerance=2e-3
    ),
    "bfloat16 rows in parts": Case(
        layer(904, 70, dtype=torch.bfloat16), [((N, 904), BF16)], at((70,), (1,)), SPLIT, tolerance=2e-2
    ),
    "rows of weights in parts": Case(lambda x, w: x @ w, [(2, N, 900), (2, 900, 40)], at((3,), (1,)), SPLIT, small),
    "a sum of any length in parts": Case(
        lambda x, w: x.flatten(1) @ w.flatten(0, 1),
        [(N, K, 4), (K, 4, 24)],
        [{N: n, K: k} for n, k in ((20, 250), (1, 250), (20, 3), (1, 0), (2, 0))],
        SPLIT,
        small,
    ),
    "a residual after parts": Case(
        lambda x, w, r: (x @ w + r.exp()).t(), [(N, 520), (520, 24), (N, 24)], at((40,), (2,)), SPLIT, small
    ),
    "int8 matmul in parts": exact(integer_linear(4400, 6), [((N, 4400), I8)], at((20,), (1,)), SPLIT),
    "int4 weights in parts": decoding(
        [((N, 4352), F16)],
        weights_of((6, 4352), (6, 136), 4, dtype=torch.float16, block_size=32),
        lambda x, w: nox.linear(x / 8, w),
        (3, 1),
        SPLIT,
        2e-3,
    ),
}
