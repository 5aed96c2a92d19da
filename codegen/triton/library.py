"""Rewrites conv and matmul into calls of cuDNN and cuBLAS, in forms that neither library has to copy."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from nox import symbolic as S
from nox.dtypes import DataType
from nox.ir.graph import TensorType, Value
from nox.ir.program import View
from nox.ops import views
from nox.ops.builder import Builder
from nox.ops.indexing import pad
from nox.ops.linear import Conv, Matmul
from nox.ops.primitive import Array, Templated
from nox.symbolic import Dim, Shape


@dataclass(frozen=True)
class LibraryConv(Templated):
    """A conv in 2 or 3 dims that is padded alike on both sides. `channel_axis` is 1 or -1, in all three tensors."""

    conv: Conv
    channel_axis: int
    is_library = True

    @property
    def label(self) -> str:
        return "conv"

    def infer(self, *inputs: TensorType) -> TensorType:
        result = self.conv.infer(*(x.with_shape(_moved(x.shape, self.channel_axis, 1)) for x in inputs))
        return result.with_shape(_moved(result.shape, 1, self.channel_axis))

    def evaluate(self, *inputs: Array) -> Array:
        result = self.conv.evaluate(*(np.moveaxis(x, self.channel_axis, 1) for x in inputs))
        return np.moveaxis(result, 1, self.channel_axis)

    def multiplications(self, operands: Sequence[Shape], result: Shape) -> Dim:
        return S.product(result) * S.product(operands[1][1:])

    def for_torch(self, view: View) -> View:
        """With the channels on axis 1. torch reads the memory format from the strides, of axes of extent 1 too."""
        shape, strides = (_moved(dims, self.channel_axis, 1) for dims in (view.shape, S.dense_strides(view.shape)))
        return replace(view, shape=shape, strides=strides)


@dataclass(frozen=True)
class LibraryMatmul(Matmul):
    """Of two matrices, or of two stacks of them with one leading dim."""

    is_library = True

    @property
    def label(self) -> str:
        return "matmul"

    def accepts(self, operand: int, shape: Shape, strides: Sequence[Dim | None]) -> bool:
        """cuBLAS reads matrices by rows or by columns that do not overlap, and torch has no negative strides."""
        known = [stride for stride in strides if stride is not None and S.nonnegative(stride)]
        if len(known) < len(strides):
            return False
        return any(
            (shape[inner] == 1 or known[inner] == 1) and (shape[outer] == 1 or S.at_most(shape[inner], known[outer]))
            for inner, outer in ((-1, -2), (-2, -1))
        )

    def for_torch(self, view: View) -> View:
        """An axis of extent 1 gets the stride that it would have beside the other, or torch would copy the matrix."""
        (rows, columns), (down, across) = view.shape[-2:], view.strides[-2:]
        if rows == 1 and (columns == 1 or across == 1):
            down, across = S.maximum(columns, 1), 1
        return replace(view, strides=(*view.strides[:-2], down, across))


def library_conv(b: Builder, op: Conv, x: Value, w: Value) -> Value:
    """The transposes around the call are views. They make its neighbours channels-last, so nothing is copied."""
    if len(op.strides) == 1:
        tall = Conv((1, *op.strides), (1, *op.dilations), (0, *op.before), (0, *op.after), op.groups)
        y = library_conv(b, tall, *(views.reshape(b, v, (*v.shape[:2], 1, v.shape[2])) for v in (x, w)))
        return views.reshape(b, y, (*y.shape[:2], y.shape[3]))
    shape = op.infer(x.type, w.type).shape
    if op.before != op.after:  # the pad merges into the kernel that produces x
        alike = tuple(low if low == high else 0 for low, high in zip(op.before, op.after))
        before, after = ((0, 0, *(n - both for n, both in zip(side, alike))) for side in (op.before, op.after))
        x = pad(b, x, before, after)
        op = replace(op, before=alike, after=alike)
    axis = 1 if x.dtype is DataType.FLOAT64 else -1  # torch keeps float64 away from cuDNN's channels-last kernels
    operands = (views.move_axis(b, each, 1, axis) for each in (x, w))
    y = b.emit(LibraryConv(op, axis), *operands, result=x.type.with_shape(_moved(shape, 1, axis)))
    return views.move_axis(b, y, axis, 1)


def library_matmul(b: Builder, x: Value, y: Value) -> Value:
    count = S.product(x.shape[:-2])
    stack = () if count == 1 else (count,)
    product = b.emit(LibraryMatmul(), *(views.reshape(b, each, (*stack, *each.shape[-2:])) for each in (x, y)))
    return views.reshape(b, product, (*x.shape[:-1], y.shape[-1]))


def _moved(dims: Shape, source: int, target: int) -> Shape:
    moved = list(dims)
    moved.insert(target % len(dims), moved.pop(source))
    return tuple(moved)
