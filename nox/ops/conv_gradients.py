"""The gradients of a conv in terms of other operations: that of its input as convs, that of its weight as a sum."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from nox import symbolic as S
from nox.ir.graph import Value
from nox.ops import views
from nox.ops.builder import Builder
from nox.ops.conv import Conv, ConvInputGradient, ConvWeightGradient
from nox.ops.elementwise import Copy, apply, full
from nox.ops.indexing import Concat, Pad, pad
from nox.ops.reduction import reduce
from nox.symbolic import Dim, Shape

_MOST_CONVS = 16  # for one gradient

Convolve = Callable[[Builder, Conv, Value, Value], Value]
"""How a target lowers a conv."""


@dataclass(frozen=True)
class SizedConv(Conv):
    """A conv that is told the extents of its result, so that they need no proof. It may have padding to spare."""

    extents: Shape

    def counts(self, spatial: Shape, taps: Shape) -> Shape:
        return self.extents


class _Run(NamedTuple):
    """Consecutive phases along one axis that one conv computes. Tap `j` of phase `p` is `first - j * step + p`."""

    phases: int
    taps: Dim
    first: Dim
    step: int
    dilation: int
    start: Dim  # the place in the result's gradient that the first window begins at


def input_gradient_as_convs(b: Builder, op: ConvInputGradient, grad: Value, w: Value, convolve: Convolve) -> Value:
    """Convs of stride 1 with flipped weights, and a view that interleaves their results.

    Places that are equal modulo the stride are a phase. Each phase meets only some of the taps, so it has its own
    filters, and no zeros are put between the elements of `grad`.
    """
    conv, (batch, channels, *spatial) = op.conv, op.shape
    n, groups, per_group = len(spatial), conv.groups, w.shape[1]
    runs, shifts, counts = [], [], []
    for axis, is_merged in enumerate(_merged_axes(conv, w.shape)):
        stride, before = conv.strides[axis], conv.before[axis]
        shifts.append(before % stride if is_merged or not isinstance(before, int) else 0)
        counts.append(S.ceildiv(spatial[axis] + shifts[-1], stride))
        if is_merged:
            w = _in_whole_strides(b, w, 2 + axis, stride, conv.dilations[axis])
            taps = w.shape[2 + axis] // stride
            runs.append([_Run(stride, taps, (taps - 1) * stride, stride, 1, before // stride - taps + 1)])
        else:
            offset = before % stride if isinstance(before, int) else 0
            geometry = w.shape[2 + axis], stride, conv.dilations[axis], before // stride
            runs.append([_phase(offset + phase, *geometry) for phase in range(stride)])
    phases = [each[0].phases for each in runs]
    shape = (batch, *counts, 1, groups, *phases, per_group)
    parts = []
    for chosen in itertools.product(*runs):
        if any(run.taps == 0 for run in chosen):
            parts.append(full(b, shape, 0, grad.dtype, grad.device))
        else:
            part = convolve(b, *_windows_on(b, grad, chosen, tuple(counts), groups), _filters(b, w, chosen, groups))
            parts.append(b.emit(views.Reshape(shape), views.move_axis(b, part, 1, -1)))
    joined = b.emit(Concat(1 + n), *parts)
    apart = b.emit(views.Reshape((batch, *counts, *map(len, runs), groups, *phases, per_group)), joined)
    pixel = (axis for i in range(n) for axis in (1 + i, 1 + n + i, 2 + 2 * n + i))
    ordered = views.transpose(b, apart, [0, *pixel, 1 + 2 * n, 2 + 3 * n])
    extents = (count * stride for count, stride in zip(counts, conv.strides))
    whole = views.move_axis(b, b.emit(views.Reshape((batch, *extents, channels)), ordered), -1, 1)
    return b.emit(views.Slice((0, 0, *shifts), (1,) * (2 + n), op.shape), whole)


def _merged_axes(conv: Conv, weight: Shape) -> list[bool]:
    """Along which axes all phases are filters of one conv. Unless the stride divides the taps, that takes zeros."""
    is_depthwise = weight[1] == 1  # it is vectorised across its channels, which the phases would come between
    merged, convs = [], 1
    for taps, stride, dilation in zip(weight[2:], conv.strides, conv.dilations):
        are_alike = dilation == 1 and taps % stride == 0 and not is_depthwise
        merged.append(stride > 1 and (are_alike or not isinstance(taps, int) or convs * stride > _MOST_CONVS))
        convs *= 1 if merged[-1] else stride
    return merged


def _phase(place: int, taps: Dim, stride: int, dilation: int, strides_before: Dim) -> _Run:
    """The phase that begins at `place` of the padded input, once `strides_before` whole strides are taken off that."""
    step = stride // math.gcd(stride, dilation)
    lowest = next((tap for tap in range(step) if (place - tap * dilation) % stride == 0), None)
    count = 0 if lowest is None else S.ceildiv(taps - lowest, step)
    first = (lowest or 0) + (count - 1) * step
    return _Run(1, count, first, step, dilation * step // stride, strides_before + (place - first * dilation) // stride)


def _in_whole_strides(b: Builder, w: Value, axis: int, stride: int, dilation: int) -> Value:
    """The weights with their dilation spelt out along one axis, and then padded to a multiple of the stride."""
    none, zero, taps = (0,) * (w.rank + 1), b.scalar(0, w.dtype, w.device), w.shape[axis]
    apart = b.emit(views.Reshape((*w.shape[: axis + 1], 1, *w.shape[axis + 1 :])), w)
    spread = b.emit(Pad(none, views.replaced(none, axis + 1, dilation - 1)), apart, zero)
    dilated = b.emit(views.Reshape(views.replaced(w.shape, axis, taps * dilation)), spread)
    length = S.ceildiv(S.maximum((taps - 1) * dilation + 1, 1), stride) * stride
    missing = views.replaced(none[1:], axis, S.maximum(length - taps * dilation, 0))
    return views.narrow(b, b.emit(Pad(none[1:], missing), dilated, zero), axis, 0, length)


def _filters(b: Builder, w: Value, runs: Sequence[_Run], groups: int) -> Value:
    """`[groups * phases * C, O, *taps]` for these runs, with C and O those of one group."""
    n, taps, phases = len(runs), tuple(run.taps for run in runs), tuple(run.phases for run in runs)
    steps, per_group = tuple(run.step for run in runs), w.shape[0] // groups
    lowest = (run.first - (run.taps - 1) * run.step for run in runs)
    spans = ((run.taps - 1) * run.step + run.phases for run in runs)
    used = b.emit(views.Slice((0, 0, *lowest), (1,) * w.rank, (*w.shape[:2], *spans)), w)
    picked = b.emit(views.Window(taps, phases, steps, (1,) * n), used)  # [O, C, *taps, *phases]
    starts = (0, 0, *(count - 1 for count in taps), *(0,) * n)
    flipped = b.emit(views.Slice(starts, (1, 1, *(-1,) * n, *(1,) * n), picked.shape), picked)
    grouped = b.emit(views.Reshape((groups, per_group, *flipped.shape[1:])), flipped)
    ordered = views.transpose(b, grouped, [0, *range(3 + n, 3 + 2 * n), 2, 1, *range(3, 3 + n)])
    return b.emit(views.Reshape((groups * math.prod(phases) * w.shape[1], per_group, *taps)), ordered)


def _windows_on(b: Builder, grad: Value, runs: Sequence[_Run], counts: Shape, groups: int) -> tuple[Conv, Value]:
    """The conv for these runs, and the part of `grad` that it reads."""
    skipped = [S.minimum(S.maximum(run.start, 0), size) for run, size in zip(runs, grad.shape[2:])]
    sizes = [S.maximum(size - skip, 0) for size, skip in zip(grad.shape[2:], skipped)]
    before = tuple(S.maximum(-run.start, 0) for run in runs)
    needed = (count + (run.taps - 1) * run.dilation for count, run in zip(counts, runs))
    after = tuple(S.maximum(extent - low - size, 0) for extent, low, size in zip(needed, before, sizes))
    op = SizedConv((1,) * len(runs), tuple(run.dilation for run in runs), before, after, groups, counts)
    return op, b.emit(views.Slice((0, 0, *skipped), (1,) * grad.rank, (*grad.shape[:2], *sizes)), grad)


def weight_gradient_as_reduction(b: Builder, op: ConvWeightGradient, x: Value, grad: Value) -> Value:
    """The default definition. The channels are the last axes of the sum, so that it is vectorised across them."""
    conv, (filters, channels, *taps), (batch, _, *counts) = op.conv, op.shape, grad.shape
    n, each = len(taps), filters // conv.groups
    padded = pad(b, x, (0, 0, *conv.before), (0, 0, *conv.after))
    windows = b.emit(views.Window(tuple(counts), tuple(taps), conv.strides, conv.dilations), padded)
    patches = views.reshape(b, views.move_axis(b, windows, 1, -1), (batch, *counts, *taps, conv.groups, 1, channels))
    spread = views.reshape(b, views.move_axis(b, grad, 1, -1), (batch, *counts, *(1,) * n, conv.groups, each, 1))
    sums = reduce(b, "add", apply(b, "mul", patches, spread), range(1 + n))
    by_tap = b.emit(Copy(), views.reshape(b, sums, (*taps, filters, channels)))
    return views.transpose(b, by_tap, [n, n + 1, *range(n)])
