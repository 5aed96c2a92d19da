"""Matmul. Each back end rewrites it into its own templates or library calls."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from nox import symbolic as S
from nox.dtypes import as_torch
from nox.errors import ShapeError
from nox.ir.graph import TensorType, Value
from nox.ops import views
from nox.ops.builder import Builder
from nox.ops.elementwise import apply
from nox.ops.indexing import Gather
from nox.ops.primitive import Array, Backward, Templated
from nox.ops.reduction import reduce
from nox.ops.splits import PARTIAL, Along, Factor, common_axes, factor
from nox.symbolic import Dim, Shape

LONGEST_SUM = 2048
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

    def gradient(self, at: Backward, operand: int, grad: Value) -> Value | None:
        """The gradient of a transposed operand is made as its source lies, where an update can be its epilogue."""
        b, (x, y) = at.b, at.inputs

        def turned(matrix: Value) -> Value:
            return views.move_axis(b, matrix, -1, -2)

        left, right = (turned(x), grad) if operand else (grad, turned(y))
        if (view := at.inputs[operand].made_by(views.Transpose)) and view.axes[-2] == grad.rank - 1:
            return turned(b.emit(Matmul(), turned(right), turned(left)))
        return b.emit(Matmul(), left, right)

    def factors(self, *tensors: TensorType) -> Iterable[Factor]:
        *stack, rows, k_size = tensors[0].shape
        i, j = len(stack), len(stack) + 1
        block = ROW_BLOCK if self.quantises_rows else 1
        yield from common_axes(tensors, range(i))
        yield factor(rows, i, None, i)
        yield factor(tensors[1].shape[j], None, j, j)
        yield factor(k_size // block, Along(j, inner=block), Along(i, inner=block), PARTIAL)


def matrix_product(a: Array, b: Array) -> Array:
    """A library may add all the terms one after another, so a long float32 sum is taken in parts."""
    if a.dtype == np.float32 and a.shape[-1] > LONGEST_SUM:
        parts = (slice(start, start + LONGEST_SUM) for start in range(0, a.shape[-1], LONGEST_SUM))
        total = sum(matrix_product(a[..., part], b[..., part, :]).astype(np.float64) for part in parts)
        return np.asarray(total, np.float32)
    is_quick = a.dtype.kind == "f" or a.dtype == np.int32  # NumPy's integer matmul is a plain loop
    return (as_torch(a) @ as_torch(b)).numpy() if is_quick else np.asarray(a @ b)


def rounded_by_block(x: Array) -> Array:
    """Each `ROW_BLOCK` elements of a row as the nearest multiples of their scale. One that is not finite spoils all."""
    padded = np.pad(x, [*[(0, 0)] * (x.ndim - 1), (0, -x.shape[-1] % ROW_BLOCK)])
    blocks = padded.reshape(-1, ROW_BLOCK)
    pairs = np.abs(blocks[:, ::2] + blocks[:, 1::2]) * PAIR_SHARE
    peak = np.maximum(np.abs(blocks).max(1, keepdims=True), pairs.max(1, keepdims=True))
    scale = np.maximum(peak / 127, np.finfo(np.float32).tiny)
    return np.asarray((np.rint(blocks / scale) * scale).reshape(padded.shape)[..., : x.shape[-1]])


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
