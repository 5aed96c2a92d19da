"""Rewrites a conv and its gradients for the C back end, into matmuls. Its windows are a view, and never copied."""

from __future__ import annotations

import functools
import math

from nox import symbolic as S
from nox.codegen.c.gemm import Packer, in_words, is_fixed, packed
from nox.codegen.c.templates import winograd, winograd_gradient
from nox.codegen.c.templates.depthwise import depthwise
from nox.codegen.c.templates.outer_products import outer_products, sum_of_parts
from nox.codegen.c.templates.staged_winograd import StagedWinograd
from nox.codegen.c.toolchain import Architecture
from nox.dtypes import DataType
from nox.ir.graph import Value
from nox.ops import views
from nox.ops.builder import Builder
from nox.ops.conv import Conv, ConvGradient, ConvInputGradient, ConvWeightGradient, conv_as_reduction
from nox.ops.conv_gradients import SizedConv, input_gradient_as_convs, weight_gradient_as_reduction
from nox.ops.elementwise import Copy, apply, cast
from nox.ops.indexing import pad
from nox.ops.primitive import ints
from nox.ops.quantised import quantised
from nox.ops.reduction import reduce
from nox.symbolic import Shape

MOST_TAPS = 1024  # each row of a block has a pointer for each
_FEW_CHANNELS = 16
_LEAST_TERMS, _MOST_SHIFTED_TAPS = 32, 16  # of a conv with few filters


class ConvLowering:
    def __init__(self, target: Architecture, packer: Packer) -> None:
        self._target, self._packer = target, packer

    def conv(self, b: Builder, op: Conv, x: Value, w: Value, is_integer: bool = False) -> Value:
        """With `is_integer`, the operands are 8-bit integers and the sums are int32."""
        suits = S.at_most(S.product(w.shape[2:]), MOST_TAPS) and S.at_most(1, w.shape[1])
        is_depthwise = w.shape[1] == 1 and op.groups > 1
        if suits and (is_integer or x.dtype.compute is DataType.FLOAT32 or is_depthwise):
            return self._conv(b, op, x, w)
        x, w = (cast(b, each, DataType.INT32) if is_integer else each for each in (x, w))
        return conv_as_reduction(b, op, x, w)

    def gradient(self, b: Builder, op: ConvGradient, first: Value, second: Value) -> Value:
        if isinstance(op, ConvWeightGradient):
            return _weight_gradient(b, op, first, second)
        assert isinstance(op, ConvInputGradient)
        return input_gradient_as_convs(b, op, _channels_last(b, first), second, self.conv)

    def _conv(self, b: Builder, op: Conv, x: Value, w: Value) -> Value:
        if x.dtype is DataType.FLOAT32 and self._has_few_filters(op, x.shape, w.shape) and not quantised(b, w):
            return self._by_taps(b, op, x, w)
        if x.dtype is DataType.FLOAT32 and (outputs := winograd.best_tile(op, x, w)):
            return self._winograd(b, op, x, w, outputs)
        is_staged = x.dtype is DataType.FLOAT32 and not (is_fixed(b, w) or quantised(b, w))
        if is_staged and (outputs := winograd.best_tile_at_run_time(op, x.shape, w.shape)):
            return self._staged_winograd(b, op, x, w, outputs)
        if op.groups > 1 and (result := depthwise(b, op, _channels_last(b, x), w, self._target.lanes)):
            return result
        if w.shape[1] != 1 or op.groups == 1:
            x, w = in_words(b, x, 1, op.groups), in_words(b, w, 1)
        taps, channels, filters = w.shape[2:], w.shape[1], w.shape[0] // op.groups
        n, batch, counts = len(taps), x.shape[0], op.counts(x.shape[2:], taps)
        if channels == 1 and not _merges_taps(op, w.shape):
            return _depthwise(b, _patches(b, op, x, w.shape, counts), w, op.groups)
        rows = _rows(b, op, x, w.shape, counts)
        weights = views.transpose(
            b, views.reshape(b, w, (op.groups, filters, channels, *taps)), [0, *range(3, 3 + n), 2, 1]
        )
        matrix = views.reshape(b, weights, (op.groups, S.product(taps) * channels, filters))
        result = views.move_axis(b, self._packer.gemm(b, "conv", rows, matrix), 0, 1)
        return views.move_axis(b, b.emit(Copy(), views.reshape(b, result, (batch, *counts, w.shape[0]))), -1, 1)

    def _has_few_filters(self, op: Conv, image: Shape, weight: Shape) -> bool:
        """Whether they leave so much of a vector empty that `_by_taps` needs at most half as many vectors."""
        if op.groups != 1 or op.strides[-1] != 1 or S.symbols(*weight):
            return False
        filters, channels, *others, taps = ints(weight)
        vectors = -(-filters * taps // self._target.lanes)
        is_deep = channels >= _FEW_CHANNELS and channels * math.prod(others) >= _LEAST_TERMS
        # It multiplies the whole padded line, also the end of it at which no window begins.
        is_short = S.at_most(op.counts(image[2:], weight[2:])[-1], (taps - 1) * op.dilations[-1])
        return is_deep and not is_short and 0 < 2 * vectors <= taps <= _MOST_SHIFTED_TAPS

    def _by_taps(self, b: Builder, op: Conv, x: Value, w: Value) -> Value:
        """Makes each tap along the last axis a filter of its own, and adds up their shifted results."""
        (filters, channels, *others, taps), n = w.shape, x.rank - 2
        counts, none = op.counts(x.shape[2:], w.shape[2:]), (0,) * (n + 1)
        padded = pad(b, _channels_last(b, x), (*none, op.before[-1]), (*none, op.after[-1]))
        apart = views.reshape(b, views.move_axis(b, w, -1, 0), (taps * filters, channels, *others, 1))
        paddings = (*op.before[:-1], 0), (*op.after[:-1], 0)
        single = SizedConv(op.strides, op.dilations, *paddings, 1, (*counts[:-1], padded.shape[-1]))
        terms = self._conv(b, single, padded, apart)
        shape = (x.shape[0], filters, *counts)
        starts = ((0, tap * filters, *none[2:], tap * op.dilations[-1]) for tap in range(*ints([taps])))
        shifted = (b.emit(views.Slice(start, (1,) * x.rank, shape), terms) for start in starts)
        return functools.reduce(lambda total, term: apply(b, "add", total, term), shifted)

    def _winograd(self, b: Builder, op: Conv, x: Value, w: Value, outputs: int) -> Value:
        assert w.constant is not None
        counts = op.counts(x.shape[2:], (3, 3))
        padded = _in_whole_tiles(b, op, x, counts, outputs)
        taps = w.constant.permute(2, 3, 1, 0).reshape(-1, len(w.constant)).contiguous()
        matrices = winograd.transformed(taps, outputs), taps
        panels = (packed(b, self._target, b.constant(each, w.device, w.name)) for each in matrices)
        filters = [views.reshape(b, each, each.shape[:-1]) for each in panels]
        return views.move_axis(b, b.emit(winograd.Winograd(outputs, counts, len(w.constant)), padded, *filters), -1, 1)

    def _staged_winograd(self, b: Builder, op: Conv, x: Value, w: Value, outputs: int) -> Value:
        counts, (filters,) = op.counts(x.shape[2:], (3, 3)), ints(w.shape[:1])
        tiles = S.bounds(winograd.count_tiles(x.shape[0], counts, outputs))[1]
        staged = StagedWinograd(outputs, counts, filters, self._target.lanes * self._target.vectors, tiles)
        return views.move_axis(b, b.emit(staged, _in_whole_tiles(b, op, x, counts, outputs), w), -1, 1)


def _in_whole_tiles(b: Builder, op: Conv, x: Value, counts: Shape, outputs: int) -> Value:
    """`[N, H, W, C]`, padded to the end of the last of Winograd's tiles."""
    after = [high + S.maximum(S.ceildiv(n, outputs) * outputs - n, 0) for n, high in zip(counts, op.after)]
    return views.move_axis(b, pad(b, _channels_last(b, x), (0, 0, *op.before), (0, 0, *after)), 1, -1)


def _weight_gradient(b: Builder, op: ConvWeightGradient, x: Value, grad: Value) -> Value:
    conv, (filters, channels, *taps), (batch, _, *counts) = op.conv, op.shape, grad.shape
    suits = S.at_most(S.product(taps), MOST_TAPS) and (channels != 1 or conv.groups == 1)
    if not suits or x.dtype is not DataType.FLOAT32:
        return weight_gradient_as_reduction(b, op, _channels_last(b, x), _channels_last(b, grad))
    pixels = views.move_axis(b, _channels_last(b, grad), 1, -1)
    outputs = winograd.best_tile_at_run_time(conv, x.shape, op.shape)
    if outputs and filters % 16 == 0:
        parts = winograd_gradient.parts_of_sum(winograd.count_tiles(batch, counts, outputs), *ints(op.shape[:2]))
        tiles = _in_whole_tiles(b, conv, x, tuple(counts), outputs)
        sums = sum_of_parts(b, b.emit(winograd_gradient.WinogradGradient(outputs, parts), tiles, pixels))
        return views.reshape(b, sums, op.shape)
    left = views.reshape(b, pixels, (batch * S.product(counts), conv.groups, filters // conv.groups))
    sums = outer_products(b, op.label, views.move_axis(b, left, 1, 0), _rows(b, conv, x, op.shape, tuple(counts)))
    if _merges_taps(conv, op.shape):
        return views.move_axis(b, views.reshape(b, sums, (filters, taps[-1], channels, *taps[:-1])), 1, -1)
    return views.reshape(b, sums, op.shape)


def _merges_taps(op: Conv, weight: Shape) -> bool:
    """With few channels the taps along a line are one run with them, which needs the padding in memory."""
    return op.groups == 1 and S.at_most(weight[1], _FEW_CHANNELS - 1) and op.dilations[-1] == 1 and weight[-1] != 1


def _patches(b: Builder, op: Conv, x: Value, weight: Shape, counts: Shape) -> Value:
    """`[N, *counts, *taps, C]`"""
    amounts = (0, 0, *op.before), (0, 0, *op.after)
    is_merged = _merges_taps(op, weight)
    padded = _channels_last(b, pad(b, x, *amounts)) if is_merged else pad(b, _channels_last(b, x), *amounts)
    return views.move_axis(b, b.emit(views.Window(counts, weight[2:], op.strides, op.dilations), padded), 1, -1)


def _rows(b: Builder, op: Conv, x: Value, weight: Shape, counts: Shape) -> Value:
    """`[groups, pixels, taps, run]`, where each run is contiguous."""
    patches, (channels, *taps) = _patches(b, op, x, weight, counts), weight[1:]
    grouped = views.reshape(b, patches, (*patches.shape[:-1], op.groups, channels))
    runs = (S.product(taps[:-1]), taps[-1] * channels) if _merges_taps(op, weight) else (S.product(taps), channels)
    return views.reshape(b, views.move_axis(b, grouped, -2, 0), (op.groups, x.shape[0] * S.product(counts), *runs))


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
