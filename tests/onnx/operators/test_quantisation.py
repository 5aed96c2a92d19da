import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import nox
from nox.onnx import backend
from tests.onnx.operators.one_node import check, f32, fed, floats, ints, load, model_of, weights
from tests.onnx.support import onnx_runtime

POINTS = [{"n": 3}, {"n": 7}, {"n": 16}]


def integers(*shape, dtype=np.uint8):
    return ints(*shape, low=np.iinfo(dtype).min, high=np.iinfo(dtype).max, dtype=dtype)


def stored(*shape, dtype=np.uint8):
    return integers(*shape, dtype=dtype).draw(np.random.default_rng(1), {})


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.uint16, np.int16])
def test_halves_go_to_even_before_the_zero_point_and_extremes_saturate(dtype):
    x = fed([0.5, 1.5, 2.5, -0.5, -1.5, 1e9, -1e9, np.inf, -np.inf])
    check("QuantizeLinear", [x, f32(1), np.array(3, dtype)], opset=21)


def test_one_scale_for_the_tensor_in_opset_10():
    check("QuantizeLinear", [floats("n", 3), f32(0.004)], POINTS, opset=10)
    check("DequantizeLinear", [integers("n", 3), f32(0.004), stored()], POINTS, opset=10)


@pytest.mark.parametrize(("shape", "options"), [((5,), {"axis": -2}), ((2, 2, "n"), {"block_size": 3})])
def test_scales_for_each_position_or_block(shape, options):
    parameters = [floats(*shape, low=0.01, high=0.02), integers(*shape, dtype=np.int8)]
    check("QuantizeLinear", [floats(2, 5, "n"), *parameters], POINTS, opset=21, **options)
    check("DequantizeLinear", [integers(2, 5, "n", dtype=np.int8), *parameters], POINTS, opset=21, **options)


@pytest.mark.parametrize(("low", "high"), [(-1, 3), (1, 2), (-2, -1), (0, 0)])
def test_a_dynamic_range_always_holds_zero(low, high):
    check("DynamicQuantizeLinear", [floats("n", 4, low=low, high=high)], POINTS, outputs=3, opset=11)


def test_integer_matmuls_are_exact_beyond_float32():
    def oracle(a, b):
        return [(a.astype(np.int32) - 1) @ (b.astype(np.int32) - [0, 1, 2]).astype(np.int32)]

    a, b = (ints(*shape, low=200, high=255, dtype=np.uint8) for shape in (("n", 2048), (2048, 3)))
    check("MatMulInteger", [a, b, np.array(1, np.uint8), np.uint8([0, 1, 2])], POINTS, oracle=oracle, opset=10)


def test_q_linear_mat_mul_with_a_scale_for_each_column():
    b = [stored(9, 4), abs(weights(4)) / 50, stored(4)]
    check(
        "QLinearMatMul",
        [integers(2, "n", 9), f32(0.02), stored(), *b, f32(0.05), np.array(128, np.uint8)],
        POINTS,
        opset=10,
    )


@pytest.mark.parametrize("vector_first", [False, True])
def test_scales_for_each_row_or_column_line_up_when_the_other_operand_is_a_vector(vector_first):
    stack, vector, scales = stored(3, 3, 3) // 64, np.uint8([1, 2, 3]), np.float32([1, 2, 3])
    many = [stack, scales.reshape(1, 1, 3) if vector_first else scales, np.uint8(0)]
    one = [vector, f32(1), np.uint8(0)]
    operands = [*one, *many] if vector_first else [*many, *one]
    inputs = [np.asarray(each) for each in (*operands, f32(1), np.uint8(0))]
    node = helper.make_node("QLinearMatMul", [f"x{i}" for i in range(8)], ["y"])
    (found,) = backend.run_node(node, inputs)
    np.testing.assert_array_equal(found, (vector @ stack if vector_first else stack @ vector) * scales)


def test_integer_convs_pad_with_the_zero_point():
    x, w, options = integers(1, 4, "n", 5), stored(6, 2, 3, 3), {"opset": 10, "group": 2, "auto_pad": "SAME_UPPER"}
    check("ConvInteger", [x, w, stored(), np.array(7, np.uint8)], POINTS, strides=[2, 1], **options)
    inputs = [x, f32(0.02), stored(), w, abs(weights(6)) / 50, np.full(6, 128, np.uint8), f32(0.1), stored()]
    check("QLinearConv", [*inputs, np.arange(-3000, 3000, 1000, np.int32)], POINTS, **options)


def narrow(name, code, values):
    return numpy_helper.from_array(np.array(values).astype(helper.tensor_dtype_to_np_dtype(code)), name)


@pytest.mark.parametrize(
    ("code", "low", "high"), [(TensorProto.INT4, -8, 7), (TensorProto.UINT4, 0, 15), (TensorProto.INT2, -2, 1)]
)
@pytest.mark.parametrize("source", ["initializer", "constant", "cast", "input", "attribute"])
def test_narrow_quantised_values_saturate_at_their_declared_width(code, low, high, source):
    """The other zero point has the same elements in 8 bits, and must not be taken for a narrow one."""
    zero = {
        "constant": [helper.make_node("Constant", [], ["z"], value=narrow("", code, [1]))],
        "cast": [helper.make_node("Cast", ["wide"], ["z"], to=code)],
    }.get(source, [])
    zero.append(helper.make_node("Identity", ["z"], ["zero"]))
    named = ["zero"] if source != "attribute" else []
    nodes = [
        helper.make_node("QuantizeLinear", ["x", "scale", *named], ["q"], **({} if named else {"output_dtype": code})),
        helper.make_node("Transpose", ["q"], ["moved"]),
        helper.make_node("DequantizeLinear", ["moved", "scale", *named], ["y"]),
        helper.make_node("QuantizeLinear", ["x", "scale", "wide"], ["bytes"]),
    ]
    constants = [narrow("scale", TensorProto.FLOAT, 0.5), narrow("wide", TensorProto.INT8, [1])]
    constants += [narrow("z", code, [1])] if source == "initializer" else []
    inputs = [helper.make_tensor_value_info("x", TensorProto.FLOAT, [41])]
    inputs += [helper.make_tensor_value_info("z", code, [1])] if source == "input" else []
    kinds = {"y": TensorProto.FLOAT, "q": code, "bytes": TensorProto.INT8}
    outputs = [helper.make_tensor_value_info(name, kind, [41]) for name, kind in kinds.items()]
    graph = helper.make_graph(zero * bool(named) + nodes, "narrow", inputs, outputs, constants)
    x, shift = np.arange(-20, 21, dtype=np.float32) / 2, len(named)
    feeds = [x, numpy_helper.to_array(narrow("z", code, [1]))][: len(inputs)]
    y, q, wide = backend.run_model(helper.make_model(graph), feeds, backend="reference")
    assert q.dtype == helper.tensor_dtype_to_np_dtype(code)
    np.testing.assert_array_equal(q.astype(int), (x * 2 + shift).clip(low, high))
    np.testing.assert_array_equal(y, (q.astype(int) - shift) / 2)
    np.testing.assert_array_equal(wide, x * 2 + 1)


def test_four_bit_blocks_load_from_external_data(tmp_path):
    w = np.random.default_rng(0).integers(-8, 8, (7, 3))
    model = model_of("DequantizeLinear", [w, abs(weights(2, 3))], axis=0, block_size=4)
    model.graph.initializer[0].CopyFrom(narrow("x0", TensorProto.INT4, w))
    (expected,) = onnx_runtime(model)({})
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)
    np.testing.assert_array_equal(nox.execute_graph(nox.load_onnx(tmp_path / "m.onnx"))["y0"], expected)


def test_a_cast_to_four_bits_keeps_the_lowest():
    graph = load(model_of("Cast", [fed([-9, -8, 7, 8, 17], np.int32)], to=TensorProto.INT4))
    assert nox.compile(graph, backend="reference")(np.int32([-9, -8, 7, 8, 17]))["y0"].tolist() == [7, -8, 7, -8, 1]


def test_what_would_lose_a_narrow_width_is_refused():
    model = model_of("Neg", [np.zeros(2)])
    model.graph.initializer[0].CopyFrom(narrow("x0", TensorProto.INT4, [1, -8]))
    with pytest.raises(nox.UnsupportedError, match="Neg cannot have integers of 4 bits"):
        load(model)
