"""Cases for what saves launches in decoding: prologues, epilogues over pairs of columns, and merged small kernels."""

import torch

import nox
from tests.codegen.triton.cases import BF16, F16, I64, Case, at, rotate_half
from tests.codegen.triton.quantised_cases import weights_of
from tests.support import M, N


def random(*shape, dtype=torch.float32):
    return (torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))) / shape[-1] ** 0.5).to(dtype)


def rms_norm(x):
    wide = x.cast("float32")
    scaled = wide * nox.rsqrt((wide * wide).mean(-1, keepdim=True) + 1e-6)
    return scaled.cast(x.dtype) * (1 + random(x.dims[-1], dtype=x.dtype.torch))


def layer_norm(x):
    return nox.layer_norm(x, x.dims[-1], 1 + random(x.dims[-1]), random(1, x.dims[-1])[0])


def projected(x, width):
    return nox.linear(x, random(width, x.dims[-1], dtype=x.dtype.torch))


def gated(x, width):
    gate, up = (each.clone() for each in random(2, width, x.dims[-1], dtype=x.dtype.torch))
    return nox.silu(nox.linear(x, gate)) * nox.linear(x, up, random(width, dtype=x.dtype.torch))


def quantised_gated(bits, width, depth):
    gate, up = (weights_of((width, depth), (width, depth // 32), bits, block_size=32) for _ in range(2))
    return lambda x: nox.silu(nox.linear(x, gate())) * nox.linear(x, up())


def rotated(qkv, angle, norm=lambda x: x):
    q, k, v = qkv[:, :1280].reshape(-1, 64), qkv[:, 1280:1408].reshape(-1, 64), qkv[:, 1408:]
    return rotate_half(norm(q), angle), rotate_half(norm(k), angle).cast(F16), v.cast(F16)


_INT4, _INT8 = weights_of((72, 160), (72, 5), 4, block_size=32), quantised_gated(8, 36, 96)
_LONG = weights_of((8, 4208), (8, 1))
FEW = at((8,), (1,), (3,))
FUSED = {
    "rms norm as a prologue": Case(lambda x: projected(rms_norm(x), 136), [(N, 200)], FEW, "column"),
    "layer norm of one row": Case(lambda x: projected(layer_norm(x + 9), 136), [(1, 72)], shows="column"),
    "prologue of long rows": Case(
        lambda x: nox.linear(layer_norm(x), _LONG()), [(N, 4208)], at((2,), (0,)), "_so_far", tolerance=1e-3
    ),
    "float16 prologue": Case(
        lambda x, y: projected(rms_norm(x), 136) + y, [((N, 72), F16), ((N, 136), F16)], FEW, "column", tolerance=4e-3
    ),
    "bfloat16 prologue": Case(
        lambda x: projected(rms_norm(x), 136), [((2, 2, 72), BF16)], shows="column", tolerance=3e-2
    ),
    "prologue of a stack": Case(lambda x, w: rms_norm(x) @ w, [(2, N, 40), (2, 40, 24)], at((4,), (1,)), "column"),
    "prologue of int4 weights": Case(lambda x: nox.linear(rms_norm(x), _INT4()), [(N, 160)], FEW, "column"),
    "pairs of columns": Case(lambda x: gated(x, 100), [(N, 40)], at((150,), (1,), (0,)), "tl.split"),
    "float16 pairs after a norm": Case(
        lambda x: gated(rms_norm(x), 104), [((N, 64), F16)], FEW, "tl.split", tolerance=8e-3
    ),
    "pairs of int8 weights": Case(_INT8, [(N, 96)], at((70,), (1,), (5,)), "tl.split", tolerance=1e-4),
    "pairs of any width": Case(
        lambda x, w: (lambda y: y[:, 1::2] - y[:, ::2])(x @ w), [(N, 8), (8, 4 * M)], at((70, 33), (1, 1)), "tl.split"
    ),
    "small kernels side by side": Case(rotated, [(N, 1536), (64,)], at((4,), (1,)), "out2", tolerance=1e-3),
    "norms and a copy side by side": Case(
        lambda qkv, angle: rotated(qkv, angle, rms_norm), [(N, 1536), (64,)], at((4,), (1,)), "out2", tolerance=2e-3
    ),
    "small reductions side by side": Case(
        lambda x, y, i: (nox.softmax(x), y[i].sum(-1)), [(300, 24), (10, 24), ((5, 2), I64)], shows="out1"
    ),
}
