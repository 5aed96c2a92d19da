"""Graphs that reach every C template and microkernel between them, each with a function that makes its inputs."""

import torch

import nox
from nox.functional.support import emit
from nox.ops.linear import Matmul
from tests.fuzz import forests
from tests.support import N, trace

ROWS = (1, 5, 23)


def floats():
    w, filters, small = torch.randn(40, 70) / 6, torch.randn(64, 64, 3, 3) / 24, torch.randn(5, 64, 3, 3) / 16
    grouped, narrow = torch.randn(64, 4, 3, 3) / 6, torch.randint(-3, 4, (40, 20)).bfloat16()
    depthwise, trees = torch.randn(64, 1, 3, 3), forests.grow(0, 7, 40, 3, 4)

    def net(x, image, keys, offsets):
        heads, cache = x.reshape([-1, 2, 20]), keys.cast("float16").cast("float32")
        boxes = nox.cat([x[:, :2], x[:, :2] + x[:, 2:4].abs() + 1], 1)
        return (
            nox.tanh(x @ w).softmax(1),
            nox.erf(x) + nox.log(x.abs() + 1) + x.cast("bfloat16").cast("float32"),
            (x * 99).cast("int64") * 5_000_000_011 // 7 % 1001,
            nox.conv2d(image, filters, padding=1),
            nox.conv2d(image, small, stride=2, padding=1),
            nox.pow(x.abs(), x) + nox.atan2(x, x.cos()) + (x * 1e30).sin(),
            (x.round().cast("bfloat16") @ narrow).cast("float32"),
            nox.conv2d(image, grouped, groups=16),
            nox.conv2d(image, depthwise, padding=1, groups=64),
            nox.scaled_dot_product_attention(x[None], cache, cache),
            nox.segment_attention(heads, heads, heads, offsets, True),
            nox.segment_reduce(x, offsets, "sum"),
            nox.cumsum(x, 1),
            nox.cumsum(x, 0),
            *nox.topk(keys[0, :, 0], 3),
            nox.argsort(x.flatten()),
            nox.nms(boxes, x[:, 5], 0.25),
            forests.build(x, trees, 3, "add"),
        )

    def inputs(n):
        return torch.randn(n, 40), torch.randn(1, 64, 12, 12), torch.randn(1, 150, 40), torch.tensor([0, n // 3, n])

    return trace(net, (N, 40), (1, 64, 12, 12), (1, 150, 40), ((3,), "int64"), domain={N: (1, 23)}), inputs


def quantised():
    signed, filters = (torch.randint(-128, 128, shape, dtype=torch.int8) for shape in ((96, 70), (9, 8, 3, 3)))
    nibbles, scale = torch.randint(16, (96, 70), dtype=torch.uint8), torch.rand(3, 70) / 64
    narrow = torch.randn(96, 70) / 9

    def net(x, q):
        rows, image = (nox.dequantize_linear(each, 1, dtype="int32") for each in (q, q.reshape([-1, 8, 4, 3])))
        weights = [nox.dequantize_linear(nibbles, scale, nibbles[:3], 0, 32), nox.dequantize_linear(signed, 1 / 512)]
        by_blocks = [emit(lambda b, *both: b.emit(Matmul(quantises_rows=True), *both), x, w) for w in weights]
        return (
            rows @ nox.dequantize_linear(signed, 1, dtype="int32"),
            nox.conv2d(image, nox.dequantize_linear(filters, 1, dtype="int32"), padding=1),
            *(x @ w for w in weights),
            *by_blocks,
            *(x @ nox.constant(each).cast("float32") for each in (narrow.half(), narrow.bfloat16())),
        )

    def inputs(n):
        return torch.randn(n, 96), torch.randint(256, (n, 96), dtype=torch.uint8)

    return trace(net, (N, 96), ((N, 96), "uint8"), domain={N: (1, 23)}), inputs


def conv_gradients():
    def net(x, w):
        y = nox.conv2d(x, w, padding=1)
        return y, *nox.grad(nox.conv2d(y, w, stride=2).sin().sum() / 16, [x, w])

    def inputs(n):
        x = torch.randn(2, 48, n + 2, 8)
        x[0, :, :4] *= 1e-3  # so that some tiles are summed directly
        return x, torch.randn(48, 48, 3, 3) / 40

    return trace(net, (2, 48, N, 8), (48, 48, 3, 3), domain={N: (3, 25)}), inputs


def attention_gradients():
    def net(q, k):
        y = nox.scaled_dot_product_attention(q, k, k, is_causal=True, enable_gqa=True)
        return y, *nox.grad(y.sin().sum(), [q, k])

    return trace(net, (2, N, 21), (1, N, 21), domain={N: (1, 69)}), lambda n: [
        torch.randn(h, 3 * n, 21) for h in (2, 1)
    ]


def given_weights():
    def net(x, w, halves):
        y = x @ w
        return y, x @ halves.cast("float32"), *nox.grad(y.sin().sum(), [x, w])

    def inputs(n):
        return torch.randn(3 * n, 50), torch.randn(50, 150) / 7, torch.randn(50, 70).half() / 7

    return trace(net, (N, 50), (50, 150), ((50, 70), "float16"), domain={N: (1, 69)}), inputs


MODELS = floats, quantised, conv_gradients, attention_gradients, given_weights
