"""Matmul and conv. Each back end rewrites them into its own templates or library calls."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from nox import symbolic as S
from nox.dtypes import as_torch
from nox.errors import ShapeError
from nox.ir.graph import TensorType, Value
from nox.ops import views
from nox.ops.builder import Builder
from nox.ops.elementwise import apply
from nox.ops.indexing import Gather, pad
from nox.ops.primitive import Array, Templated, ints
from nox.ops.reduction import reduce
from nox.symbolic import Dim, Shape
from nox.utils.chunks import CHUNK_ELEMENTS

_LONGEST_SUM = 2048
ROW_BLOCK = 32
"""How many elements of a row share a scale, in a matmul that quantises its rows."""

PAIR_SHARE = 0.9923  # a little above 127 / 128
"""Two neighbours in such a block sum to at most 128 steps, so that their products with two bytes sum within 16 bits."""


@dataclass(frozen=True)
class Matmul(Templated):
    """`[..., M, K]` times `[..., K, N]`, with equal leading dims.

    With `quantises_rows`, the first operand may be rounded to 8 bits by block, to meet quantised weights as integers.
    """

    quantises_rows: bool = False

    def reads_narrow(self, operand: int) -> bool:
        return operand == 1

    def infer(self, *inputs: TensorType) -> TensorType:
        return inputs[0].with_shape((*inputs[0].shape[:-1], inputs[1].shape[-1]))

    def multiplications(self, operands: Sequence[Shape], result: Shape) -> Dim:
        return S.product(result) * operands[0][-1]

    def evaluate(self, *inputs: Array) -> Array:
        a, b = rounded_by_block(inputs[0]) if self.quantises_rows else inputs[0], inputs[1]
        return matrix_product(a, b)


def matrix_product(a: Array, b: Array) -> Array:
    """A library may add all the terms one after another, so a long float32 sum is taken in parts."""
    if a.dtype == np.float32 and a.shape[-1] > _LONGEST_SUM:
        parts = (slice(start, start + _LONGEST_SUM) for start in range(0, a.shape[-1], _LONGEST_SUM))
        total = sum(matrix_product(a[..., part], b[..., part, :]).astype(np.float64) for part in parts)
        return np.asarray(total, np.float32)
    is_quick = a.dtype.kind == "f" or a.dtype == np.int32  # NumPy's integer matmul is a plain loop
    return (as_torch(a) @ as_torch(b)).numpy() if is_quick else np.asarray(a @ b)


@dataclass(frozen=True)
class Conv(Templated):
    """`[N, C, *spatial]` correlated with `[O, C / groups, *taps]`, after zero padding that is not negative."""

    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    before: Shape
    after: Shape
    groups: int

    def infer(self, *inputs: TensorType) -> TensorType:
        x, w = inputs
        return x.with_shape((x.shape[0], w.shape[0], *self.counts(x.shape[2:], w.shape[2:])))

    def counts(self, spatial: Shape, taps: Shape) -> Shape:
        """The spatial extents of the result."""
        padded = [n + low + high for n, low, high in zip(spatial, self.before, self.after)]
        return window_counts(padded, taps, self.strides, self.dilations)

    def evaluate(self, *inputs: Array) -> Array:
        x, w = inputs
        shape = ints((len(x), len(w), *self.counts(x.shape[2:], w.shape[2:])))
        if x.size == 0 or w.size == 0:
            return np.zeros(shape, x.dtype)
        if len(x) > 1 and max(x[0].size, math.prod(shape[1:])) > CHUNK_ELEMENTS:  # torch copies both to other layouts
            result = np.empty(shape, x.dtype)
            for i in range(len(x)):
                result[i] = self.evaluate(x[i : i + 1], w)[0]
            return result
        x = np.pad(x, [(0, 0), (0, 0), *zip(ints(self.before), ints(self.after))])
        wide = torch.float32 if x.dtype == np.float32 and w[0].size <= 4 * _LONGEST_SUM else torch.float64
        convolve = (torch.conv1d, torch.conv2d, torch.conv3d)[len(self.strides) - 1]
        y = convolve(as_torch(x).to(wide), as_torch(w).to(wide), None, self.strides, 0, self.dilations, self.groups)
        return y.numpy() if x.dtype.kind == "f" else y.numpy().astype(np.int64).astype(x.dtype)


def rounded_by_block(x: Array) -> Array:
    """Each `ROW_BLOCK` elements of a row as the nearest multiples of their scale. One that is not finite spoils all."""
    padded = np.pad(x, [*[(0, 0)] * (x.ndim - 1), (0, -x.shape[-1] % ROW_BLOCK)])
    blocks = padded.reshape(-1, ROW_BLOCK)
    pairs = np.abs(blocks[:, ::2] + blocks[:, 1::2]) * PAIR_SHARE
    peak = np.maximum(np.abs(blocks).max(1, keepdims=True), pairs.max(1, keepdims=True))
    scale = np.maximum(peak / 127, np.finfo(np.float32).tiny)
    return np.asarray((np.rint(blocks / scale) * scale).reshape(padded.shape)[..., : x.shape[-1]])


def window_counts(
    spatial: Sequence[Dim], sizes: Sequence[Dim], strides: Sequence[int], dilations: Sequence[int]
) -> Shape:
    """How many windows fit along each axis."""
    spans = (dilation * (size - 1) + 1 for size, dilation in zip(sizes, dilations))
    return tuple(S.maximum((n - span + step) // step, 0) for n, span, step in zip(spatial, spans, strides))


def windows(b: Builder, x: Value, sizes: Sequence[Dim], strides: Sequence[int], dilations: Sequence[int]) -> Value:
    """Every window that fits in the last axes: `[..., *spatial]` becomes `[..., *counts, *sizes]`."""
    spatial = x.shape[x.rank - len(sizes) :]
    _require_fit(b, spatial, sizes, strides, dilations)
    counts = window_counts(spatial, sizes, strides, dilations)
    return b.emit(views.Window(counts, tuple(sizes), tuple(strides), tuple(dilations)), x)


def matmul(b: Builder, x: Value, y: Value) -> Value:
    """The product of two stacks of matrices, whose leading dims are broadcast together."""
    if x.dtype is not y.dtype:
        raise ShapeError(f"{b.where}cannot multiply {x.type} by {y.type}; cast one of them")
    problem = ("cannot multiply ", *views.spell(x.shape), " by ", *views.spell(y.shape))
    k_size = y.shape[-2] if isinstance(y.shape[-2], int) else x.shape[-1]
    x = views.conform(b, x, views.replaced(x.shape, -1, k_size), *problem)
    y = views.conform(b, y, views.replaced(y.shape, -2, k_size), *problem)
    batch = views.broadcast_shape(b, x.shape[:-2], y.shape[:-2])
    if S.product(y.shape[:-2]) == 1:  # one matrix serves the whole stack, so the stack is just more rows
        rows = views.reshape(b, x, (S.product(x.shape[:-1]), k_size))
        result = b.emit(Matmul(), rows, views.reshape(b, y, y.shape[-2:]))
        return views.reshape(b, result, (*batch, x.shape[-2], y.shape[-1]))
    return b.emit(Matmul(), *(views.broadcast(b, each, batch + each.shape[-2:]) for each in (x, y)))


def conv(b: Builder, x: Value, w: Value, op: Conv) -> Value:
    if not (x.rank == w.rank == len(op.strides) + 2 <= 5) or x.dtype is not w.dtype:
        raise ShapeError(
            f"{b.where}a conv in {len(op.strides)} dims (1 to 3) needs an input and a weight of rank "
            f"{len(op.strides) + 2} and of one type, not {x.type} and {w.type}"
        )
    b.require(int(op.groups > 0), f"groups is {op.groups}, but must be positive")
    b.require(S.eq(w.shape[0] % op.groups, 0), f"{op.groups} groups do not divide ", w.shape[0], " filters")
    x = views.conform(
        b, x, views.replaced(x.shape, 1, w.shape[1] * op.groups), "the input's channels do not fit the weight"
    )
    if not all(map(S.nonnegative, op.before + op.after)):
        x, none = pad(b, x, (0, 0, *op.before), (0, 0, *op.after)), (0,) * len(op.before)
        op = Conv(op.strides, op.dilations, none, none, op.groups)
    padded = [n + low + high for n, low, high in zip(x.shape[2:], op.before, op.after)]
    _require_fit(b, padded, w.shape[2:], op.strides, op.dilations)
    return b.emit(op, x, w)


def gathers_matrices(x: Value, y: Value) -> bool:
    """Whether each vector of a stack meets a matrix that is gathered for it, as a token meets its expert.

    A reduction reads such a matrix where it lies, and a template would need a copy for each vector.
    """
    matrices = y if x.shape[-2] == 1 else x
    while matrices.made_by(views.Transpose) or matrices.made_by(views.Reshape):
        matrices = matrices.operands[0]
    return x.rank > 2 and 1 in (x.shape[-2], y.shape[-1]) and matrices.made_by(Gather) is not None


def matmul_as_reduction(b: Builder, x: Value, y: Value) -> Value:
    """The default definition of `Matmul`, for what no template covers."""
    left = views.reshape(b, x, (*x.shape, 1))
    right = views.reshape(b, y, (*y.shape[:-2], 1, *y.shape[-2:]))
    sums = reduce(b, "add", apply(b, "mul", left, right), [x.rank - 1])
    return views.reshape(b, sums, (*x.shape[:-1], y.shape[-1]))


def conv_as_reduction(b: Builder, op: Conv, x: Value, w: Value) -> Value:
    """The default definition of `Conv`, for what no template covers."""
    n, taps = len(op.strides), w.shape[2:]
    padded = pad(b, x, (0, 0, *op.before), (0, 0, *op.after))
    counts = op.counts(x.shape[2:], taps)
    patches = b.emit(views.Window(counts, taps, op.strides, op.dilations), padded)
    patches = views.reshape(b, patches, (x.shape[0], op.groups, 1, w.shape[1], *counts, *taps))
    filters = views.reshape(b, w, (op.groups, w.shape[0] // op.groups, w.shape[1], *(1,) * n, *taps))
    sums = reduce(b, "add", apply(b, "mul", patches, filters), [3, *range(4 + n, 4 + 2 * n)])
    return views.reshape(b, sums, (x.shape[0], w.shape[0], *counts))


def _require_fit(
    b: Builder, spatial: Sequence[Dim], sizes: Sequence[Dim], strides: Sequence[int], dilations: Sequence[int]
) -> None:
    if min(*strides, *dilations) < 1:
        raise ShapeError(f"{b.where}strides {list(strides)} and dilations {list(dilations)} must be positive")
    for n, size, dilation in zip(spatial, sizes, dilations, strict=True):
        span = dilation * (size - 1) + 1
        b.require(S.ge(size, 1) * S.ge(n, span), "a window of span ", span, " does not fit in a padded extent of ", n)
