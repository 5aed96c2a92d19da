"""A small graph for each form of the quantised matmul and conv, with several programs and ragged tails."""

import torch

import nox
from tests.codegen.triton.cases import BF16, F16, Case, at
from tests.support import K, M, N

I8, U8 = "int8", "uint8"
_GENERATOR = torch.Generator().manual_seed(0)


def integers(*shape, low=-128, high=127, dtype=torch.int8):
    return torch.randint(low, high + 1, shape, generator=_GENERATOR).to(dtype)


def scales(*shape, size=0.01):
    return (torch.rand(shape, generator=_GENERATOR) + 0.5) * size


def all_integers(*inputs):
    """Bytes from their whole range. A first slice of only the least or the greatest gives the largest sums."""

    def filled(x):
        limits = torch.iinfo(x.dtype)
        x = torch.randint(limits.min, limits.max + 1, x.shape).to(x.dtype)
        x[:1], x[1:2] = limits.min, limits.max
        return x

    return [filled(x) if x.itemsize == 1 and x.ndim else x for x in inputs]


def whole(q, zero=None, axis=0):
    return nox.dequantize_linear(q, 1, zero, axis, dtype="int32")


def exact(function, specs, points=({},), shows="out_dtype=tl.int32"):
    return Case(function, specs, list(points), shows, all_integers, 0)


def integer_linear(k_size, width, zero=None):
    (weights,) = all_integers(integers(width, k_size))
    return lambda x: whole(x, zero) @ whole(weights).t()


def widened_linear(width, k_size, dtype):
    weights = (torch.randn(width, k_size, generator=_GENERATOR) / 10).to(dtype)
    return lambda x: nox.linear(x, nox.constant(weights).cast("float32"))


def integer_conv(convolve, shape, zero=None, **options):
    (weights,) = all_integers(integers(*shape))
    return lambda x: convolve(whole(x, zero), whole(weights), **options)


def requantised(op, *shape):
    """A layer of a static INT8 model, between two tensors that came out of a ReLU."""
    weights, scale, bias = integers(*shape), scales(shape[0]), scales(shape[0])

    def layer(x):
        y = op(nox.dequantize_linear(x, 0.02), nox.dequantize_linear(weights, scale, axis=0), bias)
        return nox.quantize_linear(nox.relu(y), 0.125)

    return layer


def dynamic(k_size, width):
    weights, scale = integers(k_size, width), scales(width, size=0.001)
    return lambda x: (
        nox.dequantize_linear(*nox.dynamic_quantize_linear(x, -1)) @ nox.dequantize_linear(weights, scale, axis=1)
    )


def weights_of(shape, grid, bits=8, has_zero=True, dtype=torch.float32, **options):
    """A function that gives the same quantised constant in any graph."""
    ends = {"low": -(2 ** (bits - 1)), "high": 2 ** (bits - 1) - 1}
    parts = integers(*shape, **ends), scales(*grid, size=0.2 / 2**bits).to(dtype), integers(*grid, **ends)
    return lambda: nox.dequantize_linear(*parts[: 2 + has_zero], **options)


def decoding(specs, weights, op=lambda x, w: x @ w, rows=(70, 9, 8, 1), shows="nm.decoded", tolerance=2e-5):
    return Case(lambda x: op(x, weights()), specs, at(*zip(rows)), shows, tolerance=tolerance)


INTEGER = {
    "int8 matmul": exact(integer_linear(208, 72), [((N, 208), I8)], at((70,), (9,), (8,), (1,), (0,))),
    "int8 matmul of odd K": exact(integer_linear(77, 35, 3), [((N, 77), U8)], at((70,), (2,))),
    "int8 matmul of one row": exact(integer_linear(1040, 21), [((1, 1040), I8)], shows="of one row"),
    "int8 matmul of any size": exact(
        lambda x, y, zero: whole(x, zero) @ whole(y, 200),
        [((2, 1, N, K), U8), ((2, K, M), U8), ((), U8)],
        at((35, 37, 70), (1, 1, 1), (20, 3, 0), (2, 0, 5)),
    ),
    "dynamic int8 matmul": Case(dynamic(96, 72), [(N, 96)], at((70,), (1,)), "out_dtype=tl.int32"),
    "int8 conv": exact(
        integer_conv(nox.conv2d, (72, 16, 3, 3), padding=1), [((N, 16, M, 7), I8)], at((3, 5), (1, 1), (0, 2))
    ),
    "int8 conv with a zero point": exact(
        integer_conv(nox.conv2d, (24, 32, 3, 2), stride=2, padding=(2, 1), dilation=(2, 1), groups=2),
        [((3, 64, 9, 8), U8)],
        shows=">= 1), -128",
    ),
    "int8 conv of three channels": exact(
        integer_conv(nox.conv2d, (8, 3, 7, 7), 114, stride=2, padding=3), [((3, 3, 11, 10), U8)]
    ),
    "int8 conv in one dim": exact(
        lambda x, w, zero, w_zero: nox.conv1d(whole(x, zero), whole(w, w_zero), padding=2, groups=2),
        [((3, 10, N), U8), ((6, 5, 3), U8), ((), U8), ((6,), U8)],
        at((40,), (1,)),
    ),
    "int8 conv in three dims": exact(
        integer_conv(nox.conv3d, (5, 16, 2, 3, 1), -7, stride=(1, 2, 1), padding=1), [((3, 16, 3, 4, 2), I8)]
    ),
}

_COLUMN = weights_of((2, 1), ())

DECODING = {
    "int8 weights": decoding([(N, 80)], weights_of((80, 72), (72,), has_zero=False), lambda x, w: nox.relu(x @ w)),
    "int8 weights with one scale": decoding([(N, 77)], weights_of((77, 35), ()), rows=(40, 2)),
    "int4 weights": decoding(
        [(N, 160)], weights_of((72, 160), (72, 10), 4, block_size=16), nox.linear, shows="nm.nibbles"
    ),
    "int4 weights in odd blocks": decoding(
        [(N, 75)], weights_of((75, 21), (7, 21), 4, axis=0, block_size=12), rows=(40, 2)
    ),
    "int4 weights in blocks of columns": decoding([(N, 48)], weights_of((48, 70), (48, 9), 4, block_size=8), rows=(9,)),
    "float16 by int4 weights": decoding(
        [((N, 320), F16)],
        weights_of((320, 72), (3, 72), 4, False, torch.float16, axis=0, block_size=128),
        rows=(70, 1),
        tolerance=2e-3,
    ),
    "bfloat16 by int8 weights": decoding(
        [((N, 96), BF16)],
        weights_of((96, 72), (3, 72), dtype=torch.bfloat16, axis=0, block_size=32),
        rows=(70, 1),
        tolerance=2e-2,
    ),
    "widened bfloat16 weights": Case(widened_linear(72, 96, torch.bfloat16), [(N, 96)], at((70,), (1,)), "tl.bfloat16"),
    "widened float16 weights": Case(widened_linear(70, 100, torch.float16), [(N, 100)], at((70,), (1,)), "tl.fma"),
    "one column of weights and a lookup": Case(
        lambda x, table, i: x @ _COLUMN() + table[i],
        [(N, 2), (10,), ((N, 1), "int64")],
        at((70,), (2,), (1,)),
        "nm.decoded",
    ),
    "a stack of weights": decoding([(2, 3, N, 32)], weights_of((3, 32, 10), (3, 1, 10), 4), rows=(20, 1)),
    "weights on the left": decoding([(2, 32, N)], weights_of((10, 32), (10,), axis=0), lambda x, w: w @ x, (20, 1)),
}

QUANTISED = INTEGER | DECODING
