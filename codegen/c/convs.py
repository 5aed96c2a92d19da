"""Rewrites a conv for the C back end, into a `Gemm`. Its windows are a view, and never copied."""

from __future__ import annotations

from nox import symbolic as S
from nox.codegen.c.gemm import Packer, in_words, packed
from nox.codegen.c.templates import winograd
from nox.codegen.c.toolchain import Architecture
from nox.dtypes import DataType
from nox.ir.graph import Value
from nox.ops import views
from nox.ops.builder import Builder
from nox.ops.conv import Conv, conv_as_reduction
from nox.ops.elementwise import Copy, apply, cast
from nox.ops.indexing import pad
from nox.ops.reduction import reduce

MOST_TAPS = 1024  # each row of a block has a pointer for each
_FEW_CHANNELS = 16


class ConvLowering:
    def __init__(self, target: Architecture, packer: Packer) -> None:
        self._target, self._packer = target, packer

    def conv(self, b: Builder, op: Conv, x: Value, w: Value, is_integer: bool = False) -> Value:
        """With `is_integer`, the operands are 8-bit integers and the sums are int32."""
        suits = S.at_most(S.product(w.shape[2:]), MOST_TAPS) and S.at_most(1, w.shape[1])
        is_depthwise = w.shape[1] == 1 and op.groups > 1
        if suits and (is_integer or x.dtype is DataType.FLOAT32 or is_depthwise):
            return self._conv(b, op, x, w)
        x, w = (cast(b, each, DataType.INT32) if is_integer else each for each in (x, w))
        return conv_as_reduction(b, op, x, w)

    def _conv(self, b: Builder, op: Conv, x: Value, w: Value) -> Value:
        if x.dtype is DataType.FLOAT32 and (outputs := winograd.best_tile(op, x, w)):
            return self._winograd(b, op, x, w, outputs)
        if w.shape[1] != 1 or op.groups == 1:
            x, w = in_words(b, x, 1, op.groups), in_words(b, w, 1)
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
