"""Small models, as ONNX Runtime's own quantisers write them."""

from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

import nox
from tests.onnx.support import floats, onnx_runtime, parse

CONV_NET = """net (float[n, 8, 10, 10] x) => (float[n, 10] y, float[n, 24] z) {
    c1 = Conv<pads = [1, 1, 1, 1]>(x, w1, b1)
    r1 = Relu(c1)
    p1 = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(r1)
    c2 = Conv<pads = [1, 1, 1, 1]>(p1, w2)
    sum = Add(c2, p1)
    gate = Sigmoid(sum)
    gated = Mul(sum, gate)
    leaky = LeakyRelu<alpha = 0.1>(c2)
    joined = Concat<axis = 1>(gated, leaky)
    pooled = AveragePool<kernel_shape = [3, 3]>(joined)
    mean = GlobalAveragePool(pooled)
    flat = Flatten(mean)
    logits = Gemm<transB = 1>(flat, w3, b3)
    y = Softmax(logits)
    z = MatMul(flat, w4)
}"""
CONV_WEIGHTS = {"w1": (32, 8, 3, 3), "b1": (32,), "w2": (32, 32, 3, 3), "w3": (10, 64), "b3": (10,), "w4": (64, 24)}
TEXT_NET = """net (int64[n] x) => (float[n, 128] y) {
    rows = Gather(table, x)
    hidden = MatMul(rows, w1)
    active = Relu(hidden)
    y = MatMul(active, w2)
}"""
TEXT_WEIGHTS = {"table": (200, 128), "w1": (128, 200), "w2": (200, 128)}


def model_of(text, shapes):
    model = parse(text, opset=21)
    arrays = {name: floats(*shape) / np.float32(np.sqrt(np.prod(shape[1:]))) for name, shape in shapes.items()}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, name) for name, x in arrays.items())
    return model


def assert_close_and_small(model, shapes, x, tolerance, bytes_per_weight, microkernel="nox_multiply_integers"):
    module = nox.compile(nox.load_onnx(model, domain={"n": (1, 8)}))
    for found, expected in zip(module(x).values(), onnx_runtime(model)({"x": x}), strict=True):
        assert np.linalg.norm(found.numpy() - expected) <= tolerance * np.linalg.norm(expected)
    matmuls = sum(len(shape) > 1 for name, shape in shapes.items() if name != "table")
    assert sum(microkernel in kernel.source for kernel in module.kernels) == matmuls
    assert module.plan.weight_bytes["cpu"] < bytes_per_weight * sum(map(np.prod, shapes.values()))


@pytest.mark.parametrize(
    ("form", "activations", "per_channel"),
    [
        (QuantFormat.QDQ, QuantType.QInt8, True),
        (QuantFormat.QDQ, QuantType.QUInt8, False),
        (QuantFormat.QOperator, QuantType.QUInt8, True),
        (QuantFormat.QOperator, QuantType.QInt8, False),
    ],
)
def test_static_models(form, activations, per_channel, tmp_path):
    """The weights have 7 bits, since ONNX Runtime's own AVX2 kernels saturate with 8."""
    samples = iter([{"x": floats(8, 8, 10, 10)}])
    reader = SimpleNamespace(get_next=lambda: next(samples, None))
    options = {"per_channel": per_channel, "reduce_range": True, "activation_type": activations}
    quantization.quantize_static(model_of(CONV_NET, CONV_WEIGHTS), tmp_path / "q.onnx", reader, form, **options)
    assert_close_and_small(onnx.load(tmp_path / "q.onnx"), CONV_WEIGHTS, floats(3, 8, 10, 10), 0.01, 1.6)


def test_dynamic_model(tmp_path):
    quantization.quantize_dynamic(model_of(TEXT_NET, TEXT_WEIGHTS), tmp_path / "q.onnx", reduce_range=True)
    assert_close_and_small(onnx.load(tmp_path / "q.onnx"), TEXT_WEIGHTS, np.int64([3, 199, 0]), 1e-3, 1.3)


@pytest.mark.parametrize(("form", "symmetric"), [(QuantFormat.QOperator, False), (QuantFormat.QDQ, True)])
def test_four_bit_models(form, symmetric):
    kinds = ("MatMul", "Gather")[: 1 + (form == QuantFormat.QOperator)]
    shapes = TEXT_WEIGHTS if "Gather" in kinds else TEXT_WEIGHTS | {"table": (4, 128)}
    quantiser = MatMulNBitsQuantizer(
        model_of(TEXT_NET, shapes), block_size=32, is_symmetric=symmetric, quant_format=form, op_types_to_quantize=kinds
    )
    quantiser.process()
    assert_close_and_small(quantiser.model.model, shapes, np.int64([3, 1, 0]), 1e-5, 1, "nox_quantised_panel")
