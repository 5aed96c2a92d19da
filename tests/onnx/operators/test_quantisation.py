import numpy as np
import pytest
from onnx import TensorProto

import nox
from tests.onnx.operators.one_node import check, f32, fed, floats, ints, load, model_of, weights

POINTS = [{"n": 3}, {"n": 7}, {"n": 16}]


def codes(*shape, dtype=np.uint8):
    return ints(*shape, low=np.iinfo(dtype).min, high=np.iinfo(dtype).max, dtype=dtype)


def stored(*shape, dtype=np.uint8):
    return codes(*shape, dtype=dtype).draw(np.random.default_rng(1), {})


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.uint16, np.int16])
def test_halves_go_to_even_before_the_zero_point_and_extremes_saturate(dtype):
    x = fed([0.5, 1.5, 2.5, -0.5, -1.5, 1e9, -1e9, np.inf, -np.inf])
    check("QuantizeLinear", [x, f32(1), np.array(3, dtype)], opset=21)


def test_one_scale_for_the_tensor_in_opset_10():
    check("QuantizeLinear", [floats("n", 3), f32(0.004)], POINTS, opset=10)
    check("DequantizeLinear", [codes("n", 3), f32(0.004), stored()], POINTS, opset=10)


@pytest.mark.parametrize(("shape", "options"), [((5,), {"axis": -2}), ((2, 2, "n"), {"block_size": 3})])
def test_scales_for_each_position_or_block(shape, options):
    parameters = [floats(*shape, low=0.01, high=0.02), codes(*shape, dtype=np.int8)]
    check("QuantizeLinear", [floats(2, 5, "n"), *parameters], POINTS, opset=21, **options)
    check("DequantizeLinear", [codes(2, 5, "n", dtype=np.int8), *parameters], POINTS, opset=21, **options)


@pytest.mark.parametrize(("low", "high"), [(-1, 3), (1, 2), (-2, -1), (0, 0)])
def test_a_dynamic_range_always_holds_zero(low, high):
    check("DynamicQuantizeLinear", [floats("n", 4, low=low, high=high)], POINTS, outputs=3, opset=11)


def test_integer_products_are_exact_beyond_float32():
    def oracle(a, b):
        return [(a.astype(np.int32) - 1) @ (b.astype(np.int32) - [0, 1, 2]).astype(np.int32)]

    a, b = (ints(*shape, low=200, high=255, dtype=np.uint8) for shape in (("n", 2048), (2048, 3)))
    check("MatMulInteger", [a, b, np.array(1, np.uint8), np.uint8([0, 1, 2])], POINTS, oracle=oracle, opset=10)


def test_q_linear_mat_mul_with_a_scale_for_each_column():
    b = [stored(9, 4), abs(weights(4)) / 50, stored(4)]
    check(
        "QLinearMatMul",
        [codes(2, "n", 9), f32(0.02), stored(), *b, f32(0.05), np.array(128, np.uint8)],
        POINTS,
        opset=10,
    )


def test_integer_convs_pad_with_the_zero_point():
    x, w, options = codes(1, 4, "n", 5), stored(6, 2, 3, 3), {"opset": 10, "group": 2, "auto_pad": "SAME_UPPER"}
    check("ConvInteger", [x, w, stored(), np.array(7, np.uint8)], POINTS, strides=[2, 1], **options)
    inputs = [x, f32(0.02), stored(), w, abs(weights(6)) / 50, np.full(6, 128, np.uint8), f32(0.1), stored()]
    check("QLinearConv", [*inputs, np.arange(-3000, 3000, 1000, np.int32)], POINTS, **options)


def test_four_bit_results_are_refused():
    with pytest.raises(nox.UnsupportedError, match="INT4"):
        load(model_of("QuantizeLinear", [floats(4), f32(1)], output_dtype=TensorProto.INT4))
