"""Convs and sliding windows. Each back end rewrites a conv into its own templates or library calls."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
import torch

from nox import symbolic as S
from nox.dtypes import as_torch
from nox.errors import ShapeError
from nox.ir.graph import TensorType, Value
from nox.ops import views
from nox.ops.builder import Builder
from nox.ops.elementwise import apply
from nox.ops.indexing import pad
from nox.ops.linear import LONGEST_SUM
from nox.ops.primitive import Array, Backward, Templated, ints
from nox.ops.reduction import reduce
from nox.ops.splits import PARTIAL, Along, Factor, Part, factor
from nox.symbolic import Dim, Shape
from nox.utils.chunks import CHUNK_ELEMENTS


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

    def multiplications(self, operands: Sequence[Shape], result: Shape) -> Dim:
        return S.product(result) * S.product(operands[1][1:])

    def gradient(self, at: Backward, operand: int, grad: Value) -> Value | None:
        x, w = at.inputs
        if operand == 0:
            return at.b.emit(ConvInputGradient(self, x.shape), grad, w)
        return at.b.emit(ConvWeightGradient(self, w.shape), x, grad)

    def factors(self, *tensors: TensorType) -> Iterable[Factor]:
        """The samples, and the groups or else the filters and the channels."""
        (samples, *_), (filters, channels, *_) = (x.shape for x in tensors[:2])
        yield factor(samples, 0, None, 0)
        if self.groups > 1:
            each = filters // self.groups
            yield factor(self.groups, Along(1, inner=channels), Along(0, inner=each), Along(1, inner=each))
        else:
            yield from (factor(filters, None, 0, 1), factor(channels, 1, 1, PARTIAL))

    def emit_part(self, at: Part) -> Sequence[Value]:
        return at.b.emit_all(self.for_part(*(x.shape for x in at.inputs)), at.inputs, at.results)

    def for_part(self, x: Shape, w: Shape) -> Conv:
        """The conv of a rank's operands, which may have fewer groups."""
        groups = S.exact_quotient(x[1], w[1])
        return replace(self, groups=groups) if self.groups > 1 and isinstance(groups, int) else self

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
        wide = torch.float32 if x.dtype == np.float32 and w[0].size <= 4 * LONGEST_SUM else torch.float64
        convolve = (torch.conv1d, torch.conv2d, torch.conv3d)[len(self.strides) - 1]
        y = convolve(as_torch(x).to(wide), as_torch(w).to(wide), None, self.strides, 0, self.dilations, self.groups)
        return y.numpy() if x.dtype.kind == "f" else y.numpy().astype(np.int64).astype(x.dtype)


@dataclass(frozen=True)
class ConvGradient(Templated):
    """The gradient of one operand of `conv`, which has this shape. A conv and its two gradients are each other's."""

    conv: Conv
    shape: Shape
    roles: ClassVar[tuple[int, int, int]]
    """Which of its operands and result has the shape of the conv's input, of its weight and of its result."""

    def infer(self, *inputs: TensorType) -> TensorType:
        return inputs[0].with_shape(self.shape)

    def factors(self, *tensors: TensorType) -> Iterable[Factor]:
        """Those of the conv. The result is a partial sum if the factor is not in it."""
        for size, places in self.conv.factors(*(tensors[i] for i in self.roles)):
            *operands, result = (at if isinstance(at := places[self.roles.index(i)], Along) else None for i in range(3))
            yield factor(size, *operands, result or PARTIAL)

    def emit_part(self, at: Part) -> Sequence[Value]:
        shapes = [*(x.shape for x in at.inputs), at.results[0].shape]
        conv = self.conv.for_part(shapes[self.roles[0]], shapes[self.roles[1]])
        return at.b.emit_all(replace(self, conv=conv, shape=shapes[2]), at.inputs, at.results)

    def _by_torch(self, grad: Array, x: Array, w: Array, operand: int) -> Array:
        """For the padded `x`. Only the shape of the operand itself is used."""
        conv, wanted = self.conv, (x, w)[operand]
        if 0 in (grad.size, x.size, w.size):
            return np.zeros(wanted.shape, grad.dtype)
        none, mask = (0,) * len(conv.strides), (operand == 0, operand == 1, False)
        wide = (as_torch(each).double() for each in (grad, x, w))
        settings = conv.strides, none, conv.dilations, False, none, conv.groups
        return np.asarray(
            torch.ops.aten.convolution_backward(*wide, None, *settings, mask)[operand].numpy(), grad.dtype
        )

    def _padded(self, x: Array) -> Array:
        return np.pad(x, [(0, 0), (0, 0), *zip(ints(self.conv.before), ints(self.conv.after))])


@dataclass(frozen=True)
class ConvInputGradient(ConvGradient):
    """From the gradient of the conv's result, and its weight."""

    roles = (2, 1, 0)

    @property
    def label(self) -> str:
        return "conv_input_gradient"

    def evaluate(self, *inputs: Array) -> Array:
        grad, w = inputs
        padded = self._by_torch(grad, self._padded(np.zeros(ints(self.shape), grad.dtype)), w, 0)
        return padded[:, :, *(slice(low, low + n) for low, n in zip(self.conv.before, self.shape[2:]))]

    def multiplications(self, operands: Sequence[Shape], result: Shape) -> Dim:
        return S.product(operands[0]) * S.product(operands[1][1:])

    def gradient(self, at: Backward, operand: int, grad: Value) -> Value | None:
        of_result, w = at.inputs
        if operand == 0:
            return at.b.emit(self.conv, grad, w, result=of_result.type)
        return at.b.emit(ConvWeightGradient(self.conv, w.shape), grad, of_result)


@dataclass(frozen=True)
class ConvWeightGradient(ConvGradient):
    """From the conv's input, and the gradient of its result."""

    roles = (0, 2, 1)

    @property
    def label(self) -> str:
        return "conv_weight_gradient"

    def evaluate(self, *inputs: Array) -> Array:
        x, grad = inputs
        return self._by_torch(grad, self._padded(x), np.zeros(ints(self.shape), grad.dtype), 1)

    def multiplications(self, operands: Sequence[Shape], result: Shape) -> Dim:
        return S.product(operands[1]) * S.product(result[1:])

    def gradient(self, at: Backward, operand: int, grad: Value) -> Value | None:
        x, of_result = at.inputs
        if operand == 0:
            return at.b.emit(ConvInputGradient(self.conv, x.shape), of_result, grad)
        return at.b.emit(self.conv, x, grad, result=of_result.type)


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


def _require_fit(
    b: Builder, spatial: Sequence[Dim], sizes: Sequence[Dim], strides: Sequence[int], dilations: Sequence[int]
) -> None:
    if min(*strides, *dilations) < 1:
        raise ShapeError(f"{b.where}strides {list(strides)} and dilations {list(dilations)} must be positive")
    for n, size, dilation in zip(spatial, sizes, dilations, strict=True):
        span = dilation * (size - 1) + 1
        b.require(S.ge(size, 1) * S.ge(n, span), "a window of span ", span, " does not fit in a padded extent of ", n)
