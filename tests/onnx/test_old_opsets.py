"""ONNX Runtime runs few operators of opsets below 7, so NumPy, or the same model in a newer opset, is the oracle."""

import numpy as np
import onnx
import pytest

import nox
from tests.onnx.support import assert_same, compiled, floats, onnx_runtime, parse, results

X, C = floats(3, 3, 3, 3), floats(3)  # equal extents, so that broadcasting along a wrong axis would pass unnoticed
CHANNELS = C[:, None, None]
CASES = [
    (1, "Add<broadcast = 1, axis = 1>(x, c)", X + CHANNELS),
    (6, "Sub<broadcast = 1, axis = 0>(x, c)", X - CHANNELS[..., None]),
    (6, "Div<broadcast = 1, axis = 3>(x, c)", X / C),
    (6, "Mul<broadcast = 1>(x, c)", X * C),
    (6, "Greater<broadcast = 1, axis = 2>(x, c)", C[:, None] < X),
    (6, "PRelu(x, c)", np.where(X < 0, X * CHANNELS, X)),
    (1, "Relu<consumed_inputs = [0]>(x)", np.maximum(X, 0)),
    (4, "Reshape<shape = [0, -1]>(x)", X.reshape(3, -1)),
    (3, "Concat(x, x)", np.concatenate([X, X], 1)),
    (5, 'Cast<to = "INT32">(x)', X.astype(np.int32)),
    (6, "Dropout<is_test = 1>(x)", X),
    (6, "Upsample<height_scale = 1.0, width_scale = 2.0>(x)", X.repeat(2, 3)),
]


def model_of(node, opset):
    return parse(f"m (float[n, 3, h, 3] x, float[3] c) => (y) {{ {node} }}", opset)


def test_operators_keep_their_old_meaning_with_dynamic_dims():
    for opset, node, expected in CASES:
        module = compiled(model_of(f"y = {node}", opset), domain={"n": (1, 4), "h": (1, 4)})
        assert_same(results(module, x=X, c=C), [expected])


def test_a_network_with_external_data_and_a_subgraph_is_converted(tmp_path):
    text = """m (float[n, 3] x, bool flag) => (y) {
        a = Gemm<{broadcast}transB = 1>(x, w, c)
        b = BatchNormalization<{is_test}epsilon = 0.01>(a, c, c, c, variance)
        first, second, third = Split<axis = 1, split = [1, 1, 1]>(b)
        y = If(flag) <then_branch = t () => (p) { p = Sigmoid(first) }, else_branch = e () => (q) { q = Abs(second) }>
    }"""
    old = parse(text.replace("{broadcast}", "broadcast = 1, ").replace("{is_test}", "is_test = 1, "), 1)
    new = parse(text.replace("{broadcast}", "").replace("{is_test}", ""), 9)
    for model in (old, new):
        weights = {"w": floats(3, 3), "c": C, "variance": C * C}
        model.graph.initializer.extend(onnx.numpy_helper.from_array(data, name) for name, data in weights.items())
    onnx.save(old, tmp_path / "old.onnx", save_as_external_data=True, size_threshold=0)
    module = compiled(tmp_path / "old.onnx", {"backend": "c"}, domain={"n": (1, 4)})
    for flag in (True, False):
        feeds = {"x": floats(2, 3), "flag": np.array(flag)}
        assert_same(results(module, **feeds), onnx_runtime(new)(feeds))


def test_a_recurrent_layer_of_an_old_opset_runs():
    text = "m (float[4, 2, 3] x, float[1, 8, 3] w, float[1, 8, 2] r) => (y) { y = LSTM<%shidden_size = 2>(x, w, r) }"
    feeds = {"x": floats(4, 2, 3), "w": floats(1, 8, 3), "r": floats(1, 8, 2)}
    module = compiled(parse(text % "output_sequence = 1, ", 6))
    assert_same(results(module, **feeds), onnx_runtime(parse(text % "", 7))(feeds))


@pytest.mark.parametrize(
    ("opset", "node", "error", "message"),
    [
        (1, "Pad<paddings = [0, 0, 0, 0, 0, 0, 1, 1]>(x)", nox.UnsupportedError, "Pad node 'old' from opset 1.*newer"),
        (6, "Dropout<is_test = 0>(x)", nox.UnsupportedError, "Dropout node 'old' from opset 6.*is_test"),
        (6, "Add<broadcast = 1, axis = 4>(x, c)", nox.ModelError, "rank 1 from axis 4"),
    ],
)
def test_what_cannot_be_converted_is_refused_by_name(opset, node, error, message):
    with pytest.raises(error, match=message):
        nox.load_onnx(model_of(f"[old] y = {node}", opset))
