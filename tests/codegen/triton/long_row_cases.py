"""Sorts, scans and reductions of rows that are long enough to be shared among programs."""

import math

import torch

import nox
from tests.codegen.triton.cases import BF16, F16, I64, LONG, Case, at, special, ties
from tests.support import K, M, N


def extremes(x):
    """Unsigned integers on both sides of their sign bit, with ties."""
    signed = {4: torch.int32, 8: torch.int64}[x.itemsize]
    return ((x.view(signed) - 5).view(x.dtype),)


def far_apart(x):
    """The rows' extremes lie in two chunks, in the first and the tail, or are a NaN behind an infinity."""
    if x.shape[1] > 3000:
        x[0, [1500, 2500]], x[1, [3, -1]], x[2, 5], x[2, [2000, -2]], x[3] = 9, -9, math.inf, math.nan, -math.inf
    return (x,)


def cancelling(x):
    """Float32 sums would lose the small terms between these."""
    x[..., :1], x[..., 2100:2101] = 1e9, -1e9
    return (x,)


LONG_ROWS = {
    "merged sort": Case(
        lambda x: nox.sort(x, 1),
        [(N, M)],
        at((2, 300), (1, 1), (0, 3), (3, 0), (1, 128)),
        "Merges",
        ties,
        bounds={M: (0, 5000)},
    ),
    "merged top-k": Case(
        lambda x, k: nox.topk(x, k.dims[0], 1),
        [((1, M), F16), (K,)],
        at((1, 1100, 7), (1, 300, 131), (1, 131, 131), (1, 9, 0), (1, 1, 1)),
        "Merges",
        lambda x, k: (*ties(x), k),
        bounds={M: (1, 5000)},
    ),
    "merged smallest of columns": Case(
        lambda x: nox.topk(x, 3, 0, largest=False)[1] + 1, [((2100, 2), "float64")], [{}], "Merges", ties
    ),
    "merged sort of integers": Case(
        lambda x, y: (nox.argsort(x, 0, descending=True), nox.argsort(y, 0)),
        [((N,), "uint32"), ((N,), "uint64")],
        at((200,)),
        "Merges",
        lambda x, y: (*extremes(x), *extremes(y)),
        bounds={N: (1, 3000)},
    ),
    "chunked scan": Case(
        lambda x: x.cumsum(1) * 2,
        [(N, M)],
        at((2, 4100), (1, 1024), (1, 1025), (1, 1), (0, 3), (3, 0)),
        "earlier",
        cancelling,
    ),
    "chunked scan of long chunks": Case(
        lambda x: x.cumsum(1), [((5, M), BF16)], at((5, 4500)), "earlier", special, 1e-2, bounds={M: (1, 2 * LONG)}
    ),
    "chunked running maximum": Case(lambda x: x.cummax(0), [(4100, 2)], [{}], "earlier"),
    "chunked scan of integers": Case(
        lambda x, y: (x.cumsum(0, "int8"), (y * 2 - 9).cumprod(0)), [((4100,), "int8"), ((4100,), I64)], [{}], "earlier"
    ),
    "reductions of few rows": Case(
        lambda x: (x.argmax(1), x.argmin(1), x.amax(1), x.sum(1)),
        [(4, M)],
        [{M: 3300}, {M: 2048}, {M: 1}],
        "whole and in registers",
        far_apart,
        2e-4,
        {M: (1, 20000)},
    ),
}
