"""Rewrites conv and matmul into calls of cuDNN and cuBLAS, in forms that neither library has to copy."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from msgspec import structs

from nox import symbolic as S
from nox.dtypes import DataType
from nox.ir.graph import Function, TensorType, Value
from nox.ops import views
from nox.ops.builder import Builder
from nox.ops.conv import Conv, ConvGradient, ConvInputGradient, conv_as_reduction
from nox.ops.elementwise import apply, uniform
from nox.ops.indexing import Pad, pad
from nox.ops.linear import Matmul
from nox.ops.primitive import Array, Templated, ints
from nox.ops.reduction import reduce
from nox.passes.patterns import leading_to
from nox.runtime.external import LibraryFunction
from nox.runtime.program import Call, View
from nox.symbolic import Dim, Shape
from nox.symbolic.domain import Domain

LONGEST_SUM = 1 << 14  # of float32 terms that a library is given at once
CHUNK = 1 << 12
_MOST_CONVS = 128
_MOST_OVERPADDING = 1.125  # the results that a conv may compute for each that is needed


def is_too_long(dtype: DataType, terms: Dim, domain: Domain) -> bool:
    """Whether a library could lose digits of such a sum."""
    return dtype is DataType.FLOAT32 and domain.maximum(terms) > LONGEST_SUM


@dataclass(frozen=True)
class LibraryConv(Templated):
    """A conv in 2 or 3 dims that is padded alike on both sides, or a gradient of one.

    `channel_axis` is 1 or -1, in all three tensors.
    """

    op: Conv | ConvGradient
    channel_axis: int
    is_external = True

    @property
    def label(self) -> str:
        return self.op.label

    def infer(self, *inputs: TensorType) -> TensorType:
        result = self.op.infer(*(x.with_shape(_moved(x.shape, self.channel_axis, 1)) for x in inputs))
        return result.with_shape(_moved(result.shape, 1, self.channel_axis))

    def evaluate(self, *inputs: Array) -> Array:
        result = self.op.evaluate(*(np.moveaxis(x, self.channel_axis, 1) for x in inputs))
        return np.moveaxis(result, 1, self.channel_axis)

    def multiplications(self, operands: Sequence[Shape], result: Shape) -> Dim:
        return self.op.multiplications(operands, result)

    def call(self, inputs: tuple[View, ...], outputs: tuple[View, ...], function: Function) -> Call:
        conv = self.op if isinstance(self.op, Conv) else self.op.conv
        call = _library_call(self, "cuDNN", inputs, outputs)
        options = {"padding": conv.before, "stride": conv.strides, "dilation": conv.dilations}
        return structs.replace(call, options=options, flags={} if conv.groups == 1 else {"groups": conv.groups})

    def for_torch(self, view: View) -> View:
        """With the channels on axis 1. torch reads the memory format from the strides, of axes of extent 1 too."""
        shape, strides = (_moved(dims, self.channel_axis, 1) for dims in (view.shape, S.dense_strides(view.shape)))
        return structs.replace(view, shape=shape, strides=strides)


@dataclass(frozen=True)
class LibraryMatmul(Matmul):
    """A matmul of two matrices, or of two stacks of them with one leading dim."""

    is_external = True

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

    def call(self, inputs: tuple[View, ...], outputs: tuple[View, ...], function: Function) -> Call:
        return _library_call(self, "cuBLAS", inputs, outputs)

    def for_torch(self, view: View) -> View:
        """An axis of extent 1 gets the stride that it would have beside the other, or torch would copy the matrix."""
        (rows, columns), (down, across) = view.shape[-2:], view.strides[-2:]
        if rows == 1 and (columns == 1 or across == 1):
            down, across = S.maximum(columns, 1), 1
        return structs.replace(view, strides=(*view.strides[:-2], down, across))


def _library_call(
    op: LibraryConv | LibraryMatmul, library: str, inputs: Sequence[View], outputs: Sequence[View]
) -> Call:
    operands, (result,) = (tuple(map(op.for_torch, each)) for each in (inputs, outputs))
    operations = 2 * op.multiplications([view.shape for view in operands], result.shape)
    return Call(LibraryFunction(library, op.label, result.buffer.device), operands, (result,), operations=operations)


def library_conv(b: Builder, op: Conv, x: Value, w: Value) -> Value:
    """The transposes around the call are views. They make its neighbours channels-last, so nothing is copied."""
    op, x = _absorbing_pad(op, x)
    if len(op.strides) == 1:
        y = library_conv(b, _tall(op), *(views.reshape(b, v, _tall_shape(v.shape)) for v in (x, w)))
        return views.reshape(b, y, (*y.shape[:2], y.shape[3]))
    shape = op.infer(x.type, w.type).shape
    if op.before != op.after and (result := _overpadded_conv(b, op, x, w)):
        return result
    op, before, after = _evenly_padded(op)
    return _in_library(b, op, pad(b, x, before, after), w, shape)  # the pad merges into the kernel that produces x


def library_conv_gradient(b: Builder, op: ConvGradient, first: Value, second: Value) -> Value:
    if len(op.conv.strides) == 1:
        operands = (views.reshape(b, each, _tall_shape(each.shape)) for each in (first, second))
        result = library_conv_gradient(b, type(op)(_tall(op.conv), _tall_shape(op.shape)), *operands)
        return views.reshape(b, result, op.shape)
    conv, before, after = _evenly_padded(op.conv)
    if not isinstance(op, ConvInputGradient):
        return _in_library(b, replace(op, conv=conv), pad(b, first, before, after), second, op.shape)
    padded = tuple(n + low + high for n, low, high in zip(op.shape, before, after))
    result = _in_library(b, ConvInputGradient(conv, padded), first, second, padded)
    return b.emit(views.Slice(before, (1,) * result.rank, op.shape), result)


def _in_library(b: Builder, op: Conv | ConvGradient, first: Value, second: Value, shape: Shape) -> Value:
    axis = 1 if first.dtype is DataType.FLOAT64 else -1  # torch keeps float64 away from cuDNN's channels-last kernels
    operands = (views.move_axis(b, each, 1, axis) for each in (first, second))
    y = b.emit(LibraryConv(op, axis), *operands, result=first.type.with_shape(_moved(shape, 1, axis)))
    return views.move_axis(b, y, axis, 1)


def _tall(op: Conv) -> Conv:
    """A conv in one dim as one in two."""
    return Conv((1, *op.strides), (1, *op.dilations), (0, *op.before), (0, *op.after), op.groups)


def _tall_shape(shape: Shape) -> Shape:
    return (*shape[:2], 1, shape[2])


def _evenly_padded(op: Conv) -> tuple[Conv, Shape, Shape]:
    """The conv with only the padding that cuDNN can do, and what is left before and after each axis of its input."""
    alike = tuple(low if low == high else 0 for low, high in zip(op.before, op.after))
    before, after = ((0, 0, *(n - both for n, both in zip(side, alike))) for side in (op.before, op.after))
    return replace(op, before=alike, after=alike), before, after


def _absorbing_pad(op: Conv, x: Value) -> tuple[Conv, Value]:
    """The conv that itself adds the zeros around the pixels of `x`, and the pixels."""
    around = x.made_by(Pad)
    if around is None or uniform(x.operands[1]) != 0 or set(around.before[:2] + around.after[:2]) != {0}:
        return op, x
    before = tuple(own + added for own, added in zip(op.before, around.before[2:]))
    after = tuple(own + added for own, added in zip(op.after, around.after[2:]))
    return replace(op, before=before, after=after), x.operands[0]


def _overpadded_conv(b: Builder, op: Conv, x: Value, w: Value) -> Value | None:
    """An unevenly padded conv as a slice of an evenly padded one, if `x` is a template's and little work is added.

    A template cannot store a border, so the pad would take its epilogue away, and pass over all of `x` again.
    """
    if not all(isinstance(n, int) for n in op.before + op.after):
        return None
    skipped = [max(-((low - high) // step), 0) for low, high, step in zip(ints(op.before), ints(op.after), op.strides)]
    even = tuple(low + count * step for low, count, step in zip(op.before, skipped, op.strides))
    wider = replace(op, before=even, after=even)
    shape, wider_shape = (each.infer(x.type, w.type).shape for each in (op, wider))
    needed, computed = (b.context.domain.maximum(S.product(each[2:])) for each in (shape, wider_shape))
    makers = (value.made_by(Templated) for value in leading_to([x]))
    if computed > _MOST_OVERPADDING * needed or not any(maker and not maker.is_external for maker in makers):
        return None
    return b.emit(views.Slice((0, 0, *skipped), (1,) * x.rank, shape), library_conv(b, wider, x, w))


def halved_conv(b: Builder, op: Conv, x: Value, w: Value) -> Value:
    """A float conv. If its filters are too long for cuDNN, it is the sum of two convs with half of them each."""
    terms = S.product(w.shape[1:])
    if not is_too_long(x.dtype, terms, b.context.domain):
        return library_conv(b, op, x, w)
    if not isinstance(terms, int) or terms > _MOST_CONVS * LONGEST_SUM:
        return conv_as_reduction(b, op, x, w)
    sizes = ints(w.shape)
    axis = max(range(1, w.rank), key=sizes.__getitem__)
    half, parts = sizes[axis] // 2, []
    if axis == 1:
        grouped = views.reshape(b, x, (x.shape[0], op.groups, sizes[1], *x.shape[2:]))
        for part in _cut(b, grouped, 2, half):
            parts.append(views.reshape(b, part, views.replaced(x.shape, 1, op.groups * part.shape[2])))
    else:
        none, dilation = (0,) * len(op.strides), op.dilations[axis - 2]
        x, op = pad(b, x, (0, 0, *op.before), (0, 0, *op.after)), replace(op, before=none, after=none)
        parts.append(views.narrow(b, x, axis, 0, x.shape[axis] - (sizes[axis] - half) * dilation))
        parts.append(views.narrow(b, x, axis, half * dilation, x.shape[axis] - half * dilation))
    return apply(b, "add", *(halved_conv(b, op, *pair) for pair in zip(parts, _cut(b, w, axis, half))))


def library_matmul(b: Builder, x: Value, y: Value) -> Value:
    count = S.product(x.shape[:-2])
    stack = () if count == 1 else (count,)
    result = b.emit(LibraryMatmul(), *(views.reshape(b, each, (*stack, *each.shape[-2:])) for each in (x, y)))
    return views.reshape(b, result, (*x.shape[:-1], y.shape[-1]))


def chunked_matmul(b: Builder, x: Value, y: Value) -> Value:
    """A stack of matmuls over chunks of K, summed. Left whole, cuBLAS may add all of K's terms one after another."""
    (*batch, rows, k_size), columns = x.shape, y.shape[-1]
    chunks, axis = k_size // CHUNK, len(batch)
    (x_whole, x_rest), (y_whole, y_rest) = _cut(b, x, axis + 1, chunks * CHUNK), _cut(b, y, axis, chunks * CHUNK)
    xs = views.move_axis(b, views.reshape(b, x_whole, (*batch, rows, chunks, CHUNK)), -2, -3)
    partial_sums = library_matmul(b, xs, views.reshape(b, y_whole, (*batch, chunks, CHUNK, columns)))
    sums = views.reshape(b, reduce(b, "add", partial_sums, [axis]), (*batch, rows, columns))
    return sums if x_rest.shape[-1] == 0 else apply(b, "add", sums, library_matmul(b, x_rest, y_rest))


def _cut(b: Builder, x: Value, axis: int, place: Dim) -> tuple[Value, Value]:
    return views.narrow(b, x, axis, 0, place), views.narrow(b, x, axis, place, x.shape[axis] - place)


def _moved(dims: Shape, source: int, target: int) -> Shape:
    moved = list(dims)
    moved.insert(target % len(dims), moved.pop(source))
    return tuple(moved)
