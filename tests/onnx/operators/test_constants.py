"""Constants, casts, and tensors made from a shape."""

import numpy as np
import pytest

import nox
from tests.onnx.operators.expressions import load, table_tests
from tests.onnx.support import compiled, parse

CASES = [
    (13, "Add(i, Constant(value_int=2)), Constant(value_floats=[1.0, 2.5]), Constant(value_float=1.5)"),
    (9, "ConstantOfShape(Shape(x)), ConstantOfShape(Shape(void)), ConstantOfShape(Shape(two))"),
    (9, "EyeLike(mat), EyeLike(mat, k=1, dtype=INT64), EyeLike(void, k=-1)"),
    (11, "Range(0, Size(v), 1), Range(Size(v), Size(k), -2)"),
    (11, "Range(two, 9, two), Range(0.5, Cast(Size(v), to=FLOAT), 1.5)"),
    (
        11,
        "OneHot(i, m, [0.5, 2.0], axis=1), OneHot(Cast(k, to=FLOAT), 3.0, [0.0, 1.0]), OneHot(k, two, [3, 4], axis=0)",
    ),
    (15, "Shape(x, start=1), Shape(x, end=-1), Shape(x, start=-9, end=9)"),
    (15, "Shape(x, start=2, end=1), Size(void), Size(two)"),
    (7, "Cast(Mul(x, 9.0), to=INT32), Cast(special, to=BOOL), Cast(b, to=FLOAT16), Cast(i, to=UINT8), Identity(x)"),
    (15, "CastLike(i, x), CastLike(m, x)"),
]
REFUSALS = [
    (13, "Cast(x, to=STRING)", nox.UnsupportedError, "STRING"),
    (21, "Cast(x, to=FLOAT8E5M2)", nox.UnsupportedError, "FLOAT8E5M2"),
    (13, "Constant(value_string='a')", nox.UnsupportedError, "text"),
    (13, "Constant()", nox.ModelError, "exactly one"),
    (13, "ConstantOfShape(k)", nox.UnsupportedError, "constants="),
    (13, "ConstantOfShape([-1])", nox.ShapeError, "negative"),
    (13, "EyeLike(x)", nox.ModelError, "a matrix"),
    (13, "Range(0, 5, Sub(two, two))", nox.ShapeError, "step of a range is 0"),
]

TestConstants = table_tests(CASES, REFUSALS)


@pytest.mark.parametrize(
    ("opset", "text", "name"), [(13, "Cast(x, to=FLOAT, saturate=1)", "saturate"), (18, "Mish(x, alpha=2.0)", "alpha")]
)
def test_an_attribute_that_the_opset_lacks_is_not_ignored_in_silence(opset, text, name):
    with pytest.warns(UserWarning, match=f"ignores the attribute '{name}'"):
        assert load(opset, text).outputs


def test_a_negative_index_is_never_hot_before_opset_11():
    model = parse("g (int64[2] i) => (float[] y) <int64 n = {2}, float[2] v = {0, 1}> { y = OneHot(i, n, v) }", 9)
    assert compiled(model)(np.array([-1, 1]))["y"].tolist() == [[0, 0], [0, 1]]


def test_a_range_of_floats_up_to_a_dim_has_that_dim_as_its_extent():
    graph = load(11, "Range(0.0, Cast(Size(v), to=FLOAT), 1.0)")
    assert list(map(str, graph.outputs[0].shape)) == ["m"]
