"""Gathering, scattering, sorting and compaction, against torch."""

import pytest
import torch

import nox
from tests.functional.twins import table_tests
from tests.support import trace

ROWS = "abs(i) % 3"
BOXES = "T.constant([[0, 0, 2, 2], [0, 0, 2, 2.1], [5, 5, 6, 6], [0, 0, 1, 1.0]]) + special[0]"
SCORES = "[0.5, 0.9, 0.7, 0.1]"

CASES = [
    "b.nonzero_static(size=5), v.nonzero_static(size=12, fill_value=7), void.nonzero_static(size=2)",
    "T.index_select(x, 1, k), T.index_select(b, 1, k), T.index_select(x, 2, T.arange(z) % 2)",
    f"T.embedding({ROWS}, W(3, 4)), T.embedding(k.to(torch.int32), x[0])",
    ("T.index_select(x, 1, k[:, None] - 3), T.index_select(W(3, 2), 0, k)", "x[:, k[:, None] - 3], W(3, 2)[k]"),
    f"T.gather(x, 1, {ROWS}), T.gather(x, -2, ({ROWS})[:1, :2, 1:]), T.take_along_dim(x, k[:, None, None], 1)",
    "T.scatter(x, 2, T.argsort(y), y), T.scatter(x, 2, T.argsort(y)[:, :2, :1], y), T.scatter(b, 2, T.argsort(y), c)",
    f"T.scatter(x.to(torch.float64), 1, {ROWS}, 0.1), T.scatter_add(x, 1, {ROWS}, y), T.scatter_add(b, 1, {ROWS}, c)",
    *(
        f"T.scatter_reduce(x, 1, {ROWS}, y, '{how}'), T.scatter_reduce(i, 1, {ROWS}, j, '{how}')"
        for how in ("sum", "prod", "mean", "amax", "amin")
    ),
    (f"T.scatter(i * 0 + 2**62, 1, {ROWS}, 2**62, 'mean')", "i * 0 + 2**62"),
    "T.index_add(x[0], 0, k, mat), T.index_copy(x, 1, T.arange(2, 0, -1), y[:, :2])",
    "T.index_put(x[0], (k,), mat, True), T.index_put(x, (b,), two * 1.0), T.index_put(x, (T.arange(n), k), v)",
    ("T.index(x, [None, k, k % 2]), T.index(x, [b])", "x[:, k, k % 2], x[b]"),
    "T.masked_scatter(x, b, y), T.masked_scatter(x, v > 0, y), T.masked_select(x, b), T.masked_select(i, v > 0)",
    f"T.one_hot(k, 3), T.one_hot({ROWS}, m + 1)",
    "*T.sort(x), *T.sort(i, dim=1, descending=True, stable=True)",
    "*T.sort(special), T.argsort(special, descending=True)",
    "T.argsort(i.to(torch.int8), dim=0, stable=True), T.argsort(b, stable=True), T.sort(x.to(torch.float16)).values",
    "*T.topk(x, 2), *T.topk(x, n // 2, 0, False), *T.topk(x, two, 1), *T.topk(void, z, 0)",
    "T.nonzero(b), T.nonzero(void), T.nonzero(two), T.nonzero(special), *T.nonzero(i, as_tuple=True)",
    ("T.compress(x, v > 0, 2), T.compress(x, [False, True, True])", "x[..., v > 0], x.flatten()[1:3]"),
    (f"T.nms({BOXES}, {SCORES}, 0.5)", "[[1, 2, 3]]"),
    (f"T.nms({BOXES}, {SCORES}, 0.5, score_threshold=0.2), T.nms({BOXES}, {SCORES}, 0.5, max_output=1)", "[1, 2], [1]"),
    (f"T.nms({BOXES}, {SCORES}, 0.2, classes=[-1, 0, 0, 0])", "[[1, 2, 0]]"),
]
REFUSALS = [
    ("T.index_select(x, 1, k + 3)", "out of range"),
    ("T.index_select(x, 1, v)", "indices are integers"),
    ("T.gather(x, 1, k)", "do not fit"),
    ("T.gather(x[:, :2], 2, i * 0)", "do not fit"),
    ("T.scatter(x, 1, i * 0 + 3, y)", "out of range"),
    ("T.scatter(x, 1, i * 0, y, 'median')", "reduce is 'median'"),
    ("T.scatter(b, 1, i * 0, c, 'mean')", "no mean"),
    ("T.index(v, [k, k])", "do not suit"),
    ("T.masked_scatter(x, b, v[:1])", "cannot take"),
    ("T.topk(x, 4, 1)", "k is 4"),
    ("T.nms(mat, v, 0.5)", "one score for each box"),
]

TestSelection = table_tests(CASES, REFUSALS)


@pytest.mark.parametrize(
    "pick",
    [
        lambda x, i, **wrap: x.index_select(0, i, **wrap),
        lambda x, i, **wrap: x.gather(0, i, **wrap) + x.index([i], **wrap),
        lambda x, i, **wrap: x.scatter(0, i, 1.0, "mean", **wrap),
        lambda x, i, **wrap: x.index_put([i], 1.0, **wrap),
    ],
)
def test_without_wrap_a_negative_index_is_out_of_range(pick, target):
    specs, x, inside = ((4,), ((2,), "int64")), torch.randn(4), torch.tensor([0, 3])
    strict = nox.compile(trace(lambda x, i: pick(x, i, wrap=False), *specs), **target)
    wrapping = nox.compile(trace(pick, *specs), backend="reference")
    torch.testing.assert_close(strict(x, inside)["y0"].cpu(), wrapping(x, torch.tensor([0, -1]))["y0"])
    with pytest.raises(nox.InputError, match="index -1 is out of range"):
        strict(x, torch.tensor([0, -1]))


@pytest.mark.parametrize("indices", [[-1], [0, -1]])
def test_without_wrap_a_negative_constant_is_not_folded_away(indices, target):
    with pytest.raises(nox.InputError, match="index -1 is out of range"):
        graph = trace(lambda x: x + nox.index_select([1, 2, 3], 0, indices, wrap=False).sum(), (2,))
        nox.compile(graph, **target)(torch.ones(2))
