"""TensorFlow's own rounding and refusals. The values are those of TensorFlow 2.22, which these tests do not need."""

import numpy as np
import pytest

import nox
from nox.frontends.tensorflow import TFNode
from nox.frontends.tensorflow.operators.common import OPERATORS


def run(op, *operands, fed=1, **attributes):
    """The first `fed` operands are inputs, and the others constants."""
    with nox.Graph(op, max_data_dim=256) as graph:
        inputs = [nox.Tensor(f"x{i}", x.shape, x.dtype.name) for i, x in enumerate(operands[:fed])]
        for each in inputs:
            graph.add_input(each)
        node = TFNode("node", op, attributes=attributes)
        graph.add_output(OPERATORS[op](node, *inputs, *map(nox.constant, operands[fed:])), name="y")
    return nox.compile(graph, backend="reference")(*operands[:fed])["y"].numpy()


def f32(values):
    return np.array(values, np.float32)


def i32(values):
    return np.array(values, np.int32)


@pytest.mark.parametrize("fed", [0, 3])
def test_a_range_is_counted_and_stepped_in_float32(fed):
    found = run("Range", f32(0), f32(1), f32(0.01), fed=fed)
    np.testing.assert_array_equal(found, np.arange(100, dtype=np.float32) * f32(0.01), strict=True)


def test_a_quotient_is_rounded_before_it_is_floored():
    assert run("FloorDiv", f32([1, -1]), f32(0.1)).tolist() == [10, -10]
    assert run("FloorMod", f32(1), f32(0.1)) == f32(0.09999999)


def test_nearest_neighbours_are_found_in_float32():
    rows = np.arange(480, dtype=np.float32).reshape(1, 480, 1, 1)
    found = run("ResizeNearestNeighbor", rows, i32([224, 1]), align_corners=False, half_pixel_centers=False)
    assert found[0, 119].item() == 254


def test_erfc_is_accurate_in_its_tail():
    np.testing.assert_allclose(run("Erfc", f32([5, 9])), [1.5374598e-12, 4.1370317e-37], rtol=1e-5)


@pytest.mark.parametrize(
    ("op", "operands", "problem"),
    [
        ("GatherV2", [f32([1, 2]), i32([-1]), i32(0)], "out of range"),
        ("GatherNd", [f32([1, 2]), i32([[-1]])], "out of range"),
        ("TensorScatterUpdate", [f32([1, 2]), i32([[-1]]), f32([3])], "out of range"),
        ("Slice", [f32([1, 2]), i32([-1]), i32([1])], "below 0"),
        *((op, [i32([4, 5]), i32([1, 0])], "divided by 0") for op in ("Div", "FloorDiv", "FloorMod", "TruncateMod")),
        ("Pow", [i32(2), i32(-1)], "negative power"),
        ("Range", [i32(5), i32(2), i32(1)], "towards its end"),
    ],
)
def test_what_tensorflow_refuses_is_refused(op, operands, problem):
    with pytest.raises(nox.InputError, match=problem):
        run(op, *operands, fed=2)


def test_no_elements_may_be_divided_by_zero():
    assert run("FloorDiv", i32([]), i32(0), fed=2).shape == (0,)


def test_an_exclusive_running_total_leaves_out_its_own_term():
    x = f32([[1, 2, 3], [4, 5, 6]])
    assert run("Cumsum", x, i32(1), exclusive=True, reverse=True).tolist() == [[5, 3, 0], [11, 6, 0]]
    assert run("Cumprod", x, i32(-1), exclusive=True, reverse=False).tolist() == [[1, 1, 2], [1, 4, 20]]
