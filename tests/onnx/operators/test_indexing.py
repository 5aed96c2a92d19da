"""The gather and scatter family, and the operators that pick by value."""

import numpy as np
import pytest

import nox
from tests.onnx.operators.expressions import table_tests
from tests.onnx.operators.one_node import check, floats, ints, model_of, weights
from tests.onnx.support import assert_matches_onnxruntime, compiled

ROWS = "Sub(Mod(i, 3), 2)"
PAIRS = "Concat(Unsqueeze(Mod(k, n), [1]), Unsqueeze(Neg(k), [1]), axis=1)"
ORDER = "TopK(y, m, outputs=2)[1]"

CASES = [
    (7, "Gather(x, k, axis=1), Gather(x, 0), Gather(Shape(x), 2)"),
    (13, f"Gather(W(3, 2), {ROWS}), Gather(x, two, axis=-2), Gather(x, -1, axis=2), Gather(v, Slice(k, [0], [0]))"),
    (13, f"GatherElements(x, {ROWS}, axis=1), GatherElements(x, Slice({ROWS}, [1], [MAX], [2]), axis=-2)"),
    (13, f"GatherND(x, {PAIRS}), GatherND(x, Unsqueeze(k, [1]), batch_dims=1), GatherND(x, [[[0, 1, -1]]])"),
    (9, "Scatter(x, [[[1, 0]]], W(1, 1, 2), axis=2)"),
    (11, f"ScatterElements(x, {ORDER}, y, axis=-1), ScatterND(x, [[0, -1]], Unsqueeze(v, axes=[0]))"),
    *(
        (18, f"ScatterElements(x, {ROWS}, y, axis=1, reduction='{how}'), ScatterND(x, {PAIRS}, mat, reduction='{how}')")
        for how in ("add", "mul", "max", "min")
    ),
    (29, f"ScatterElements(i, {ROWS}, j, axis=1, reduction='mean')", "i.scatter_reduce(1, (i + 1) % 3, j, 'mean')"),
    (29, "ScatterND(v, np.zeros((1, 0), int), Unsqueeze(v, [0]), reduction='add')", "v * 2"),
    (7, "TopK(x, k=2, outputs=2)"),
    (11, "*TopK(i, Sub(m, [1]), outputs=2), *TopK(i, Mul([1], two), axis=1, largest=0, outputs=2)"),
    (9, "NonZero(b), NonZero(void), NonZero(special)"),
    (11, "Compress(x, Greater(v, 0.0), axis=-1), Compress(x, [False, True, True])"),
    (10, "ReverseSequence(x, Add(Mod(k, 3), 1), batch_axis=0, time_axis=1), ReverseSequence(mat, Expand(n, m))"),
]
REFUSALS = [
    (13, "Gather(x, Add(k, 3), axis=1)", nox.InputError, "out of range"),
    # Each of these indices lies within the element count, but not within its own axis.
    (13, "GatherND(x, Mul([[0, 2]], two))", nox.InputError, "out of range"),
    (13, "GatherElements(x, Add(Mul(i, 0), 3), axis=1)", nox.InputError, "out of range"),
    (13, "ScatterND(x, Mul([[0, 2, 0]], two), [1.0])", nox.InputError, "out of range"),
    (13, "GatherND(x, Unsqueeze(k, [0]))", nox.UnsupportedError, "constants="),
    (13, "GatherND(x, [[0], [0]], batch_dims=1)", nox.ShapeError, "batch dims differ"),
    (13, "ScatterND(x, [[0]], v)", nox.ShapeError, "one update for each index"),
    (18, f"ScatterElements(x, {ROWS}, y, reduction='avg')", nox.ModelError, "reduction='avg'"),
    (11, "TopK(x, [4], axis=1, outputs=2)", nox.ShapeError, "k is 4"),
]

TestIndexing = table_tests(CASES, REFUSALS)


def test_the_ranks_tell_how_many_coordinates_scatter_nd_has():
    inputs = [floats(4, 2), ints("rows", "depth", low=-4, high=3), floats("rows", 2)]
    model = model_of("ScatterND", inputs, reduction="add")
    module = compiled(model, domain={"rows": (0, 3), "depth": (1, 2)})
    feeds = {"x0": weights(4, 2), "x2": weights(3, 2)}
    assert_matches_onnxruntime(model, module, **feeds, x1=[[1], [-1], [1]])
    with pytest.raises(nox.ShapeError, match="do not fit the updates' rank"):
        module(**feeds, x1=np.zeros((3, 2), np.int64))


def test_hardmax_takes_an_axis_that_may_be_empty():
    check("Hardmax", [floats(2, "n")], [{"n": 0}, {"n": 3}])
