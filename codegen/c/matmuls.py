"""Rewrites matmul and conv for the C back end. Both become a `Gemm`; a conv's windows are a view, and never copied."""

from __future__ import annotations

from nox import symbolic as S
from nox.codegen.c.gemm import WORD_BYTES, Packer, is_fixed, packed
from nox.codegen.c.templates import winograd
from nox.codegen.c.toolchain import Architecture
from nox.dtypes import DataType
from nox.ir.graph import Value
from nox.ops import views
from nox.ops.builder import Builder
from nox.ops.elementwise import Copy, apply, cast
from nox.ops.indexing import Pad, pad
from nox.ops.linear import Conv, Matmul, conv_as_reduction, matmul_as_reduction
from nox.ops.quantised import quantised
from nox.ops.reduction import reduce
from nox.ops.widen import folded
from nox.passes.integer_matmuls import IntegerMatmuls
from nox.passes.rewrite import Match

MOST_TAPS = 1024  # each row of a block has a pointer for each
_FEW_CHANNELS = 16
_FEW_COLUMNS = 3
_FEW_ROWS = 2


class MatmulLowering:
    """A rule for `rewrite`."""

    def __init__(self, target: Architecture) -> None:
        self._target, self._packer = target, Packer(target)
        self._integers = IntegerMatmuls(self._multiply, target.activation_dtype)

    def __call__(self, b: Builder, match: Match) -> Value | None:
        op, inputs = match.op, match.inputs
        if (result := self._integers(b, match)) or not isinstance(op, Matmul | Conv):
            return result
        wide = [_widened(b, x) for x in inputs]
        wide = [x if op.reads_narrow(i) else folded(b, x) for i, x in enumerate(wide)]
        result = self._multiply(b, op, wide[0], wide[1], False)
        return cast(b, result, inputs[0].dtype)

    def _multiply(self, b: Builder, op: Matmul | Conv, x: Value, y: Value, is_integer: bool = True) -> Value:
        """With `is_integer`, the operands are 8-bit integers and the sums are int32."""
        if isinstance(op, Conv):
            suits = S.at_most(S.product(y.shape[2:]), MOST_TAPS) and S.at_most(1, y.shape[1])
        else:
            few_rows = S.at_most(x.shape[-2], _FEW_ROWS) and not is_fixed(b, y)  # packing would cost too much
            suits = not (few_rows or S.at_most(y.shape[-1], _FEW_COLUMNS) or S.at_most(x.shape[-1], 1))
        is_depthwise = isinstance(op, Conv) and y.shape[1] == 1 and op.groups > 1
        if suits and (is_integer or x.dtype is DataType.FLOAT32 or is_depthwise):
            return self._conv(b, op, x, y) if isinstance(op, Conv) else self._matmul(b, op, x, y)
        x, y = (cast(b, each, DataType.INT32) if is_integer else each for each in (x, y))
        return conv_as_reduction(b, op, x, y) if isinstance(op, Conv) else matmul_as_reduction(b, x, y)

    def _matmul(self, b: Builder, op: Matmul, x: Value, y: Value) -> Value:
        x, y = _in_words(b, x, -1), _in_words(b, y, -2)
        rows = views.reshape(b, x, (*x.shape[:-1], 1, x.shape[-1]))
        return self._packer.gemm(b, "matmul", rows, y, op.quantises_rows)

    def _conv(self, b: Builder, op: Conv, x: Value, w: Value) -> Value:
        if x.dtype is DataType.FLOAT32 and (outputs := winograd.best_tile(op, x, w)):
            return self._winograd(b, op, x, w, outputs)
        if w.shape[1] != 1 or op.groups == 1:
            x, w = _in_words(b, x, 1, op.groups), _in_words(b, w, 1)
        taps, channels, filters = w.shape[2:], w.shape[1], w.shape[0] // op.groups
        n, batch, counts = len(taps), x.shape[0], op.counts(x.shape[2:], taps)
        # With few channels the taps along a line are merged into K, which needs the padding in memory.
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
        matrix = views.reshape(b, weights, (op.groups, S.product(taps) * channels, filters))
        result = views.move_axis(b, self._packer.gemm(b, "conv", rows, matrix), 0, 1)
        return views.move_axis(b, b.emit(Copy(), views.reshape(b, result, (batch, *counts, w.shape[0]))), -1, 1)

    def _winograd(self, b: Builder, op: Conv, x: Value, w: Value, outputs: int) -> Value:
        assert w.constant is not None
        counts = op.counts(x.shape[2:], (3, 3))
        after = [high + S.maximum(S.ceildiv(n, outputs) * outputs - n, 0) for n, high in zip(counts, op.after)]
        padded = views.move_axis(b, pad(b, _channels_last(b, x), (0, 0, *op.before), (0, 0, *after)), 1, -1)
        taps = w.constant.permute(2, 3, 1, 0).reshape(-1, len(w.constant)).contiguous()
        matrices = winograd.transformed(taps, outputs), taps
        panels = (packed(b, self._target, b.constant(each, w.device, w.name)) for each in matrices)
        filters = [views.reshape(b, each, each.shape[:-1]) for each in panels]
        return views.move_axis(b, b.emit(winograd.Winograd(outputs, counts, len(w.constant)), padded, *filters), -1, 1)


def _widened(b: Builder, x: Value) -> Value:
    """The operand in its compute type. A quantised operand stays quantised, and is not rounded."""
    q = None if x.dtype is x.dtype.compute else quantised(b, x)
    return q.emit(b, x.dtype.compute) if q else cast(b, x, x.dtype.compute)


def _in_words(b: Builder, x: Value, axis: int, groups: int = 1) -> Value:
    """Pads each group of an axis of quantised values with zeros, to whole words."""
    axis, each = axis % x.rank, WORD_BYTES // x.dtype.itemsize
    size = x.shape[axis] // groups
    if (whole := S.ceildiv(size, each) * each) == size:
        return x
    none = (0,) * (x.rank + 1)
    grouped = b.emit(views.Reshape((*x.shape[:axis], groups, size, *x.shape[axis + 1 :])), x)
    padded = b.emit(Pad(none, views.replaced(none, axis + 1, whole - size)), grouped, b.scalar(0, x.dtype, x.device))
    return b.emit(views.Reshape(views.replaced(x.shape, axis, groups * whole)), padded)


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
