import numpy as np
import pytest

import nox
from tests.onnx.operators.one_node import check, f32, floats, ints, load, model_of, weights

MICROSOFT = {"domain": "com.microsoft"}
POINTS = [{"n": 1}, {"n": 5}]


def stored(*shape, dtype=np.uint8, low=0, high=255):
    return np.random.default_rng([*shape, 1]).integers(low, high + 1, shape).astype(dtype)


@pytest.mark.parametrize(
    ("bits", "k_size", "zero"), [(4, 64, None), (4, 41, "packed"), (8, 41, "packed"), (4, 41, "float"), (2, 48, None)]
)
def test_matmul_n_bits(bits, k_size, zero):
    blocks = -(-k_size // 16)
    zeros = {None: None, "packed": stored(9 * -(-blocks * bits // 8)), "float": weights(9 * blocks) * 7 + 8}[zero]
    inputs = [
        floats(2, "n", k_size),
        stored(9, blocks, 2 * bits),
        weights(9 * blocks) / 2**bits,
        zeros,
        None,
        weights(9),
    ]
    check("MatMulNBits", inputs, POINTS, K=k_size, N=9, bits=bits, block_size=16, **MICROSOFT)


def test_matmul_n_bits_with_reordered_groups():
    inputs, options = [floats("n", 48), stored(9, 3, 8), weights(27), None], {"K": 48, "N": 9, "block_size": 16}
    groups = np.random.default_rng(0).permutation(np.arange(48, dtype=np.int32) // 16)
    check("MatMulNBits", [*inputs, groups], POINTS, bits=4, **options, **MICROSOFT)
    with pytest.raises(nox.UnsupportedError, match="g_idx"):
        load(model_of("MatMulNBits", [*inputs, groups // 2], **options, **MICROSOFT), POINTS)


@pytest.mark.parametrize(("bits", "has_zero"), [(4, False), (4, True), (8, False)])
def test_gather_from_packed_bytes(bits, has_zero):
    zeros = [stored(7, -(-3 * bits // 8))] if has_zero else []
    inputs = [stored(7, 6 * bits), ints(2, "n", low=-7, high=6), weights(7, 3), *zeros]
    check("GatherBlockQuantized", inputs, POINTS, bits=bits, block_size=16, **MICROSOFT)


def test_integer_matmuls_with_float_results():
    w, scales, zeros = stored(20, 6), abs(weights(6)) / 100, stored(6)
    quantised = ints("n", 20, high=255, dtype=np.uint8)
    check("DynamicQuantizeMatMul", [floats(2, "n", 20), w, scales, zeros, weights(6)], POINTS, **MICROSOFT)
    check("MatMulIntegerToFloat", [quantised, w, f32(0.01), scales, stored(), zeros, weights(6)], POINTS, **MICROSOFT)
    inputs = [quantised, f32(0.01), stored(), w.T.copy(), scales, zeros, stored(6, dtype=np.int32)]
    check("QGemm", inputs, POINTS, transB=1, alpha=0.5, **MICROSOFT)


@pytest.mark.parametrize(
    ("op", "options"), [("QLinearGlobalAveragePool", {}), ("QLinearAveragePool", {"kernel_shape": [3, 3]})]
)
def test_pools_with_channels_last(op, options):
    inputs = [ints("n", 3, 5, 4, high=255, dtype=np.uint8), f32(0.03), stored(), f32(0.03), stored()]
    check(op, inputs, POINTS, channels_last=1, **options, **MICROSOFT)


def test_q_linear_where():
    quantised = ints("n", 6, high=255, dtype=np.uint8)
    operands = [quantised, f32(0.031), stored(), stored(6), f32(0.017), np.array(3, np.uint8)]
    check("QLinearWhere", [ints("n", 1, high=1, dtype=bool), *operands, f32(0.0413), stored()], POINTS, **MICROSOFT)


@pytest.mark.parametrize("columns", [(), (48,)])
def test_q_attention(columns):
    """The weights have 7 bits, since ONNX Runtime's own AVX2 kernels saturate with 8."""
    quantised, w = ints(2, "n", 16, high=255, dtype=np.uint8), stored(16, 48, dtype=np.int8, low=-64, high=63)
    scales, lengths = (
        f32(abs(weights(*columns or [1])).reshape(columns) / 100),
        ints(2, low=1, high="n", dtype=np.int32),
    )
    inputs = [quantised, w, weights(48), f32(0.01), scales, lengths, stored(), np.zeros(columns, np.int8)]
    check("QAttention", inputs, POINTS, num_heads=2, **MICROSOFT)


def test_q_embed_layer_normalization():
    ids = [ints(2, "n", high=high, dtype=np.int32) for high in (6, 1, 1)]
    quantised = [stored(*shape) for shape in [(7, 8), (5, 8), (2, 8), (8,), (8,)]]
    parameters = [*(f32(0.002 * i) for i in range(1, 6)), *(np.array(40 * i, np.uint8) for i in range(5))]
    check(
        "QEmbedLayerNormalization",
        [*ids[:2], *quantised, ids[2], *parameters],
        POINTS,
        outputs=2,
        epsilon=1e-5,
        **MICROSOFT,
    )


@pytest.mark.parametrize(("grid", "direction"), [((1,), "forward"), ((2, 32), "bidirectional")])
def test_dynamic_quantize_lstm(grid, direction):
    """ONNX Runtime rounds the activations too."""
    w, r = (stored(grid[0], k_size, 32, dtype=np.int8, low=-64, high=63) for k_size in (12, 8))
    parameters = [
        abs(weights(*grid)) / 200,
        np.zeros(grid, np.int8),
        abs(weights(*grid)) / 100,
        np.zeros(grid, np.int8),
    ]
    inputs = [floats("n", 2, 12), w, r, weights(grid[0], 64), None, None, None, None, *parameters]
    check("DynamicQuantizeLSTM", inputs, POINTS, outputs=3, atol=5e-3, hidden_size=8, direction=direction, **MICROSOFT)
