"""Views, joins, splits and padding."""

import numpy as np
import pytest

import nox
from tests.onnx.operators.expressions import each, load, table_tests
from tests.onnx.support import assert_matches_onnxruntime, compiled, floats, parse

CASES = [
    (7, "Reshape(x, [0, -1]), Reshape(x, [-1, 0, 1]), Reshape(x, Concat(m, [-1], axis=0)), Reshape(two, [1, 1])"),
    (13, "Reshape(void, [0, 3]), Reshape(void, [-1, 3]), Reshape(void, Concat(z, [1, 3], axis=0))"),
    (13, "Reshape(x, Concat(z, [-1], axis=0))", "x.reshape(z or n, -1)"),
    (13, "Reshape(x, Sub([2, 1], two)), Reshape(x, Sub([1, 5], two))"),
    (14, "Reshape(void, Concat([3], z, axis=0), allowzero=1), Reshape(Slice(x, [0], [0]), [7, 0], allowzero=1)"),
    (
        9,
        "Flatten(x), Flatten(x, axis=0), Flatten(x, axis=3), Flatten(void), Transpose(x), Transpose(x, perm=[1, 0, 2])",
    ),
    (11, "Flatten(x, axis=-1), Squeeze(Unsqueeze(x, axes=[-1, 0]), axes=[0]), Squeeze(Unsqueeze(v, axes=[0, 2]))"),
    (13, "Squeeze(Unsqueeze(x, [3, 1]), [-2]), Squeeze(n), Unsqueeze(two, [0])"),
    (8, "Expand(v, Shape(x)), Expand(x, [1]), Expand(k, [2, 1]), Expand(v, Concat(z, [1], axis=0))"),
    (13, "Expand(Slice(v, [0], [1]), Mul([1, 2], two)), Tile(mat, [2, 1]), Tile(v, z), Tile(mat, Mul([1, 1], two))"),
    (7, "Concat(x, y, axis=2), Concat(void, W(2, 3), void, axis=0), Concat(n, m, axis=0)"),
    (7, "*Split(x, axis=1, outputs=3), *Split(x, axis=1, split=[1, 2], outputs=2)"),
    (
        13,
        "*Split(x, Concat([1], Sub(m, [1]), axis=0), axis=-1, outputs=2), *Split(v, Concat([0], m, axis=0), outputs=2)",
    ),
    (18, "*Split(line, axis=2, num_outputs=3, outputs=3), *Split(x, axis=1, num_outputs=2, outputs=2)"),
    (9, "Slice(x, starts=[1, -2], ends=[MAX, 1000]), Slice(x, starts=[0], ends=[-1], axes=[2])"),
    (10, "Slice(x, [1], [MAX], [-1]), Slice(x, [-1], [MIN], [2], [-1]), Slice(x, [MAX], [-MAX], [0], [-2])"),
    (13, "Slice(v, [MIN], [MAX], None, [3]), Slice(v, [5], [2])"),
    (13, "Slice(v, [3], [0], [0], [-2]), Slice(v, [0], [9], [0], [MAX])"),
    (13, "Slice(v, [-100], [-200], [0], [-1]), Slice(void, [-1], [MIN], [0], [-1]), Slice(v, [-1], [MIN], [0], [MIN])"),
    (13, "Slice(v, Neg(z), [MAX]), Slice(v, n, m), Slice(v, Mul([-2], two), Mul([9], two), [0], Mul([1], two))"),
    (
        13,
        "Slice(v, Mul([2], two), Mul([-9], two), [0], Mul([-1], two)), Slice(v, np.int32([1]), np.int32([2**31 - 1]))",
    ),
    # ONNX Runtime reads this end as "to the start", where the specification clamps it to the last element.
    (13, "Slice(v, [-1], [MAX], [0], [-1])", "v[:0]"),
    (7, "Pad(x, pads=[0, 1, 2, 0, 0, 1], value=1.5), Pad(line, pads=[0, 0, 2, 0, 0, 3], mode='reflect')"),
    (11, "Pad(x, [0, -1, 2, 1, 0, -1]), Pad(v, Concat(n, z, axis=0), 3.0)"),
    (11, "Pad(v, Mul([1, 2], two)), Pad(void, [1, 0, 1, 0])"),
    *((19, f"Pad(line, [-2, 3], None, [-1], mode='{mode}')") for mode in ("reflect", "edge", "wrap")),
    (19, "Pad(v, [11, 20], mode='edge'), Pad(i, [1, 2, 0, 1], two, [2, 0])"),
    (14, "Trilu(x), Trilu(i, two, upper=0), Trilu(mat, -1), Trilu(void)"),
    (7, "DepthToSpace(Concat(image, Neg(image), axis=1), blocksize=2)"),
    (11, "DepthToSpace(Concat(image, Neg(image), axis=1), blocksize=2, mode='CRD')"),
    (13, "SpaceToDepth(Tile(image, [1, 1, 2, 2]), blocksize=2)"),
]
REFUSALS = [
    (13, "Reshape(x, k)", nox.UnsupportedError, "constants="),
    (13, "Reshape(v, [0, 0])", nox.ShapeError, "a 0 copies axis 1"),
    (13, "Reshape(x, [5, -1])", nox.ShapeError, "cannot reshape"),
    (14, "Reshape(Slice(x, [0], [0]), [0, -1], allowzero=1)", nox.ShapeError, "cannot reshape"),
    (13, "Unsqueeze(x, Mul([1], two))", nox.UnsupportedError, "constants="),
    (13, "Squeeze(x, [1])", nox.ShapeError, "cannot squeeze axis 1"),
    (13, "Expand(x, [2, 1])", nox.ShapeError, "cannot"),
    (13, "Tile(x, [2])", nox.ModelError, "1 repeats values; expected 3"),
    (13, "Split(x, axis=1, outputs=2)", nox.ShapeError, "do not add up"),
    (13, "Slice(x, [0, 0], [1])", nox.ModelError, "1 ends values; expected 2"),
    (13, "Slice(x, [0], [1], [0], [0])", nox.ShapeError, "step of a slice is 0"),
    (13, "Pad(x, [1, 1])", nox.ModelError, "2 pads values; expected 6"),
    (13, "DepthToSpace(image, blocksize=3)", nox.ShapeError, "cannot"),
]
PLAIN_SHAPES = [
    (13, "Reshape(x, [0, -1])", "(n, 3*m)"),
    (13, "Reshape(Flatten(x, axis=2), Shape(x))", "(n, 3, m)"),
    (13, "Reshape(void, Concat(z, [-1, 1], axis=0))", "(z, 3, 1)"),
    (13, "Reshape(void, Concat([3], z, axis=0))", "(3, z)"),
    (13, "Slice(x, [0, 1], [MAX, MAX], [0, 2])", "(n, 3, m - 1)"),
    (13, "Slice(void, [-1], [MIN], [0], [-1])", "(z, 3)"),
    (13, "Slice(W(16), z, Add(z, m))", "(m,)"),
    (13, "Expand(v, Where(Equal(s := Concat(z, [-1], axis=0), [-1]), Expand(1, Shape(s)), s))", "(z, m)"),
    (13, "ConstantOfShape(Unsqueeze(Cast(Div(ReduceProd(Shape(x), keepdims=0), 3), to=INT64), [0]))", "(m*n,)"),
    (13, "Pad(v, Cast(Reshape(Transpose(Reshape(Concat(n, z, axis=0), [1, 2])), [-1]), to=INT64))", "(m + n + z,)"),
    (18, "Tile(v, Split(Shape(mat), num_outputs=2, outputs=2)[0])", "(m*n,)"),
]

TestShaping = table_tests(CASES, REFUSALS)


@each(PLAIN_SHAPES)
def test_shape_arithmetic_stays_a_plain_expression(case):
    opset, expression, shape = case
    assert str(load(opset, expression).outputs[0].shape) == shape


def test_a_vector_of_symbolic_length_has_as_many_values_as_its_node_needs():
    model = parse("""g (float[3, 2] x, int64[i] pair, int64[j] pads) => (float[] p, float[] q, float[] r, float[] s) {
        tiled = Tile(x, pair)  p = Pad(tiled, pads)  q, r = Split(x, pair)  ends = Add(pair, pair)
        s = Slice(p, pair, ends, "", pair) }""")
    module = compiled(model, domain={"i": (1, 4), "j": (1, 4)}, max_data_dim=8)
    assert_matches_onnxruntime(model, module, x=floats(3, 2), pair=[1, 2], pads=[1, 0, -1, 2])
    with pytest.raises(nox.ShapeError, match="3 pads values; expected 4"):
        module(x=floats(3, 2), pair=np.array([1, 2]), pads=np.array([1, 0, 1]))
