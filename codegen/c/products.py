"""Rewrites matmul and conv for the C back end.

Both become `Gemm`. Its weights are packed by ordinary views and a copy, so constant ones are folded at compile time
and run-time ones get a fused kernel, which is hoisted out of loops. A conv's windows are a view that is never copied.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nox import symbolic as S
from nox.codegen.c import winograd
from nox.dtypes import DataType
from nox.ir.graph import Operation, TensorType, Value
from nox.ops import views
from nox.ops.builder import Builder
from nox.ops.elementwise import Copy, apply, cast
from nox.ops.indexing import pad
from nox.ops.linear import Attention, Conv, Matmul, conv_as_reduction, matmul_as_reduction
from nox.ops.primitive import Array, Templated, is_dense
from nox.ops.reduction import reduce
from nox.symbolic import Dim, Shape

MOST_TAPS = 1024  # whose row pointers still fit on the stack
_FEW_CHANNELS = 16
_FEW_COLUMNS = 3
_FEW_ROWS = 2


@dataclass(frozen=True)
class Gemm(Templated):
    """`[..., M, taps, depth]` times packed weights `[..., panels, taps * depth, width]`, to `[..., M, columns]`."""

    columns: Dim
    name: str
    reads_padding = True

    @property
    def label(self) -> str:
        return self.name

    def infer(self, *inputs: TensorType) -> TensorType:
        return inputs[0].with_shape((*inputs[0].shape[:-2], self.columns))

    def evaluate(self, *inputs: Array) -> Array:
        rows, packed = inputs
        *batch, panels, depth, width = packed.shape
        weights = packed.swapaxes(-3, -2).reshape(*batch, depth, panels * width)[..., : self.columns]
        return np.asarray(rows.reshape(*rows.shape[:-2], depth) @ weights)

    def multiplications(self, operands: Sequence[Shape], result: Shape) -> Dim:
        return S.product(operands[0]) * self.columns

    def accepts(self, operand: int, shape: Shape, strides: Sequence[Dim | None]) -> bool:
        inner = 2 if operand else 1
        return is_dense(shape[-inner:], strides[-inner:])


@dataclass(frozen=True)
class Products:
    """A rule for `rebuild`, for a target with these vectors."""

    lanes: int
    vectors: int

    def __call__(self, b: Builder, op: Operation, inputs: Sequence[Value]) -> Value | None:
        if not isinstance(op, Matmul | Conv | Attention):
            return None
        dtype = inputs[0].dtype
        wide = [cast(b, x, x.dtype.compute) for x in inputs]
        if isinstance(op, Attention):
            result = b.emit(op, *wide)
        else:
            result = self._conv(b, op, *wide) if isinstance(op, Conv) else self._matmul(b, *wide)
        return cast(b, result, dtype)

    def _matmul(self, b: Builder, x: Value, y: Value) -> Value:
        if x.dtype is not DataType.FLOAT32 or S.at_most(y.shape[-1], _FEW_COLUMNS) or S.at_most(x.shape[-1], 1):
            return matmul_as_reduction(b, x, y)
        if not y.is_literal and S.at_most(x.shape[-2], _FEW_ROWS):  # packing would cost more than the product
            return matmul_as_reduction(b, x, y)
        rows = views.reshape(b, x, (*x.shape[:-1], 1, x.shape[-1]))
        return b.emit(Gemm(y.shape[-1], "matmul"), rows, self._packed(b, y))

    def _packed(self, b: Builder, y: Value) -> Value:
        """`[..., K, N]` as `[..., panels, K, width]`. A matrix that is repeated along the stack is packed once."""
        batch, (depth, columns) = y.shape[:-2], y.shape[-2:]
        if y.made_by(views.Broadcast):
            y = views.broadcast(b, y.operands[0], (*y.operands[0].shape[:-2], depth, columns))
        width = self._panel_width(columns)
        panels = S.ceildiv(columns, width)
        none = (0,) * y.rank
        padded = pad(b, y, none, views.replaced(none, -1, S.maximum(panels * width - columns, 0)))
        split = b.emit(views.Reshape((*y.shape[:-1], panels, width)), padded)
        packed = b.emit(Copy(), views.move_axis(b, split, -2, -3))
        return views.broadcast(b, packed, (*batch, panels, depth, width))

    def _panel_width(self, columns: Dim) -> int:
        full, most = self.lanes * self.vectors, max(S.bounds(columns)[1], 1)
        if most < full:
            return -(-most // self.lanes) * self.lanes
        narrower = full - self.lanes  # better than a last panel that is mostly empty
        return narrower if self.vectors > 2 and columns == most and most % full and most % narrower == 0 else full

    def _conv(self, b: Builder, op: Conv, x: Value, w: Value) -> Value:
        taps, channels, filters = w.shape[2:], w.shape[1], w.shape[0] // op.groups
        if x.dtype is not DataType.FLOAT32 or not S.at_most(S.product(taps), MOST_TAPS) or not S.at_most(1, channels):
            return conv_as_reduction(b, op, x, w)
        if outputs := winograd.best_tile(op, x, w):
            return self._winograd(b, op, x, w, outputs)
        n, batch, counts = len(taps), x.shape[0], op.counts(x.shape[2:], taps)
        # With few channels the taps along a line are merged into the depth, which needs the padding in memory.
        merged = op.groups == 1 and S.at_most(channels, _FEW_CHANNELS - 1) and op.dilations[-1] == 1 and taps[-1] != 1
        amounts = (0, 0, *op.before), (0, 0, *op.after)
        padded = _channels_last(b, pad(b, x, *amounts)) if merged else pad(b, _channels_last(b, x), *amounts)
        windows = b.emit(views.Window(counts, taps, op.strides, op.dilations), padded)
        patches = views.move_axis(b, windows, 1, -1)  # [N, *counts, *taps, C]
        if channels == 1 and not merged:
            return _depthwise(b, patches, w, op.groups)
        grouped = views.reshape(b, patches, (*patches.shape[:-1], op.groups, channels))
        run = taps[-1] * channels if merged else channels
        shape = (op.groups, batch * S.product(counts), S.product(taps[:-1] if merged else taps), run)
        rows = views.reshape(b, views.move_axis(b, grouped, -2, 0), shape)
        weights = views.transpose(
            b, views.reshape(b, w, (op.groups, filters, channels, *taps)), [0, *range(3, 3 + n), 2, 1]
        )
        packed = self._packed(b, views.reshape(b, weights, (op.groups, S.product(taps) * channels, filters)))
        result = views.move_axis(b, b.emit(Gemm(filters, "conv"), rows, packed), 0, 1)
        return views.move_axis(b, b.emit(Copy(), views.reshape(b, result, (batch, *counts, w.shape[0]))), -1, 1)

    def _winograd(self, b: Builder, op: Conv, x: Value, w: Value, outputs: int) -> Value:
        assert w.constant is not None
        counts = op.counts(x.shape[2:], (3, 3))
        after = [high + S.maximum(S.ceildiv(n, outputs) * outputs - n, 0) for n, high in zip(counts, op.after)]
        padded = views.move_axis(b, pad(b, _channels_last(b, x), (0, 0, *op.before), (0, 0, *after)), 1, -1)
        filters = self._packed(b, b.constant(winograd.transformed(w.constant, outputs), w.device, w.name))
        return views.move_axis(b, b.emit(winograd.Winograd(outputs, counts, len(w.constant)), padded, filters), -1, 1)


def _channels_last(b: Builder, x: Value) -> Value:
    """The same tensor, with its channels innermost in memory."""
    return views.move_axis(b, b.emit(Copy(), views.move_axis(b, x, 1, -1)), -1, 1)


def _depthwise(b: Builder, patches: Value, w: Value, channels: int) -> Value:
    """One channel to a group: a reduction over the taps, vectorised across the channels."""
    taps, each = w.shape[2:], w.shape[0] // channels
    weights = views.reshape(
        b, views.move_axis(b, views.reshape(b, w, (w.shape[0], *taps)), 0, -1), (*taps, channels, each)
    )
    products = apply(b, "mul", views.reshape(b, patches, (*patches.shape, 1)), b.emit(Copy(), weights))
    sums = reduce(b, "add", products, range(1 + len(taps), 1 + 2 * len(taps)))
    return views.move_axis(b, views.reshape(b, sums, (*patches.shape[: 1 + len(taps)], w.shape[0])), -1, 1)
