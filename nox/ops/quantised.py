"""Quantised tensors: integers with a scale and a zero point for the tensor, each channel, or each block."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from nox import symbolic as S
from nox.dtypes import DataType
from nox.ir import scalar as K
from nox.ir.graph import TensorType, Value
from nox.ir.scalar import Scalar
from nox.ops import views
from nox.ops.builder import Builder
from nox.ops.elementwise import Cast, cast, full, term, unbroadcast
from nox.ops.primitive import Array, Backward, Decoder, Lowering, Order, ViewPrimitive, ints
from nox.ops.splits import Along, Factor, Part, common_axes, factor
from nox.symbolic import Dim, Shape

_MAX_VIEWS = 16  # between a matmul and the `Dequantize` behind it


@dataclass(frozen=True)
class Dequantize(Decoder):
    """`(values - zero) * scale` in `dtype`, which is a float, or int32 for an exact integer matmul.

    The scale and the zero point have the rank of the values. Along each axis they have one element, or one for each
    block of `blocks[axis]` positions.
    """

    blocks: tuple[int, ...]
    dtype: DataType

    def infer(self, *inputs: TensorType) -> TensorType:
        return inputs[0].with_dtype(self.dtype)

    def evaluate(self, *inputs: Array) -> Array:
        """One place in every block at a time, so that the result is the only large array that is made."""
        values, scale, zero = inputs
        result = np.empty_like(values, self.dtype.compute.value)
        steps = [k if max(m, n) > 1 else 1 for k, m, n in zip(self.blocks, scale.shape, zero.shape)]
        for offsets in itertools.product(*(range(min(k, n)) for k, n in zip(steps, values.shape))):
            place: Any = (*(slice(i, None, k) for i, k in zip(offsets, steps)), ...)
            part = result[place]
            blocks: Any = (*map(slice, part.shape), ...)  # the last block may be ragged
            np.subtract(values[place], zero[blocks], out=part, dtype=np.int32, casting="unsafe")
            part *= scale[blocks].astype(part.dtype)
        return result

    def gradient(self, at: Backward, operand: int, grad: Value) -> Value | None:
        """The scale is its only float operand."""
        b, (values, scale, zero) = at.b, at.inputs
        steps = b.emit(self, values, full(b, scale.shape, 1, scale.dtype, scale.device), zero)
        grid = [(n, size if n == 1 else k) for n, k, size in zip(scale.shape, self.blocks, values.shape)]
        terms = at.pad((term(b, grad) * term(b, steps)).value, (0,) * grad.rank, tuple(n * k for n, k in grid))
        sums = at.sum(b.emit(views.Reshape(sum(grid, ())), terms), range(1, 2 * grad.rank, 2))
        return cast(b, b.emit(views.Reshape(scale.shape), sums), scale.dtype)

    def factors(self, *tensors: TensorType) -> Iterable[Factor]:
        values, scale, zero = (x.shape for x in tensors[:3])
        for axis, n in enumerate(values):
            block = 1 if scale[axis] == zero[axis] == 1 else self.blocks[axis]
            own = Along(axis, inner=block)
            yield factor(n // block, own, *(None if x[axis] == 1 else axis for x in (scale, zero)), own)

    def lower(self, at: Lowering, index: Shape) -> Scalar:
        def parameter(operand: int) -> Scalar:
            shape = at.inputs[operand].shape
            return at.read(operand, tuple(0 if n == 1 else i // k for i, n, k in zip(index, shape, self.blocks)))

        steps, zero, scale = K.cast(at.read(0, index), DataType.INT32), parameter(2), parameter(1)
        if K.as_dim(zero) != 0:
            steps = K.apply("sub", steps, K.cast(zero, DataType.INT32))
        wide = self.dtype.compute
        result = K.cast(steps, wide)
        if scale is not K.const(1, scale.dtype):
            result = K.apply("mul", result, K.cast(scale, wide))
        return K.cast(K.cast(result, self.dtype), wide)

    def memory_order(self, inputs: Sequence[TensorType], orders: Sequence[Order | None]) -> Order | None:
        return orders[0]


@dataclass(frozen=True)
class Nibbles(Decoder):
    """Splits each byte along one axis into two values of four bits, the low half first, and keeps `length` of them."""

    axis: int
    length: int

    def infer(self, *inputs: TensorType) -> TensorType:
        return inputs[0].with_shape(views.replaced(inputs[0].shape, self.axis, self.length))

    def evaluate(self, *inputs: Array) -> Array:
        at = np.arange(self.length)
        shifts = (at % 2 * 4).astype(np.uint8).reshape(-1, *[1] * (inputs[0].ndim - 1 - self.axis))
        return np.asarray(inputs[0].take(at // 2, self.axis) >> shifts & 15)

    def factors(self, *tensors: TensorType) -> Iterable[Factor]:
        yield from common_axes(tensors, [axis for axis in range(len(tensors[0].shape)) if axis != self.axis])
        yield factor(self.length // 2, self.axis, Along(self.axis, inner=2))

    def emit_part(self, at: Part) -> Sequence[Value]:
        return at.b.emit_all(Nibbles(self.axis, ints([at.results[0].shape[self.axis]])[0]), at.inputs, at.results)

    def lower(self, at: Lowering, index: Shape) -> Scalar:
        position = index[self.axis]
        return nibble(at.read(0, views.replaced(index, self.axis, position // 2)), position)


def nibble(byte: Scalar, position: Dim) -> Scalar:
    """The low half of the byte at an even position, and the high half at an odd one."""
    high = K.apply("shr", byte, K.const(4, byte.dtype))
    low = K.apply("and", byte, K.const(15, byte.dtype))
    return K.apply("where", K.index(S.eq(position % 2, 0), DataType.BOOL), low, high)


@dataclass(frozen=True)
class Quantised:
    """The operands of a `Dequantize`. The scale and the zero point each have one element, or the shape `grid`."""

    values: Value
    scale: Value
    zero: Value
    blocks: tuple[int, ...]

    @property
    def grid(self) -> Shape:
        return self.zero.shape if self.scale.type.numel == 1 else self.scale.shape

    @property
    def varying(self) -> set[int]:
        """The axes along which the scale or the zero point changes."""
        return {axis for axis, n in enumerate(self.grid) if n != 1}

    def emit(self, b: Builder, dtype: DataType) -> Value:
        return b.emit(Dequantize(self.blocks, dtype), self.values, self.scale, self.zero)

    def code_range(self) -> tuple[int, int] | None:
        """The least number among the values and the zero points, and the greatest value, if all parts are constants."""
        values, zero = self.values.constant, self.zero.constant
        if values is None or zero is None or self.scale.constant is None or values.itemsize > 1 or not values.numel():
            return None
        return int(min(values.numpy().min(), zero.numpy().min())), int(values.numpy().max())


def quantised(b: Builder, value: Value, budget: int = _MAX_VIEWS) -> Quantised | None:
    """The parts of a value that is a `Dequantize`, also behind views and behind a rounding to a narrower float."""
    if made := value.made_by(Dequantize):
        return parts_of(b, made, value.operands)
    view, operands = value.made_by(ViewPrimitive), value.operands
    narrows = value.made_by(Cast) and value.dtype.compute is operands[0].dtype
    source = quantised(b, operands[0], budget - 1) if budget and (view or narrows) else None
    return _viewed(b, source, view) if source and view else source


def parts_of(b: Builder, op: Dequantize, operands: Sequence[Value]) -> Quantised:
    """The operands of a `Dequantize` in their normal form."""
    values, scale, zero = operands[0], *(_shared(b, each) for each in operands[1:])
    grid = tuple(m if n == 1 else n for n, m in zip(scale.shape, zero.shape))
    scale, zero = (each if each.type.numel == 1 else b.emit(views.Broadcast(grid), each) for each in (scale, zero))
    return Quantised(values, scale, zero, tuple(1 if n == 1 else block for n, block in zip(grid, op.blocks)))


def _shared(b: Builder, parameter: Value) -> Value:
    """One element in place of many that are known to be alike."""
    source = unbroadcast(parameter)
    data = source.constant
    if data is not None and data.numel() > 1 and bool((data == data[(0,) * data.ndim]).all()):
        source = b.constant(data[(slice(1),) * data.ndim], source.device)
    return source if source.type.numel == 1 else parameter


def _viewed(b: Builder, q: Quantised, view: ViewPrimitive) -> Quantised | None:
    """The same view of the parts, if the blocks are still regular after it."""
    old, steps, blocks = q.values.shape, list[ViewPrimitive](), q.blocks
    if isinstance(view, views.Transpose):
        steps, blocks = [view], tuple(blocks[axis] for axis in view.axes)
    elif isinstance(view, views.Broadcast):
        if any(old[axis] != view.shape[axis] for axis in q.varying):
            return None
    elif isinstance(view, views.Slice):
        cuts = [(0, 1, 1) if n == 1 else _cut(view, axis, blocks[axis]) for axis, n in enumerate(q.grid)]
        if None in cuts:
            return None
        steps = [views.Slice(*zip(*filter(None, cuts)))] if cuts else []
    elif isinstance(view, views.Reshape) and (regrouped := _regrouped(q, view.shape)):
        steps, blocks = regrouped
    else:
        return None

    def moved(parameter: Value) -> Value:
        if parameter.type.numel == 1:
            return b.emit(views.Reshape((1,) * len(blocks)), parameter)
        for step in steps:
            parameter = b.emit(step, parameter)
        return parameter

    return replace(q, values=b.emit(view, q.values), scale=moved(q.scale), zero=moved(q.zero), blocks=blocks)


def _cut(view: views.Slice, axis: int, block: int) -> tuple[Dim, Dim, Dim] | None:
    """The start, step and count of the blocks that a slice takes."""
    first = S.exact_quotient(view.starts[axis], block)
    if first is None or (block > 1 and view.steps[axis] != 1):
        return None
    return first, view.steps[axis], S.ceildiv(view.shape[axis], block)


def _regrouped(q: Quantised, shape: Shape) -> tuple[list[ViewPrimitive], tuple[int, ...]] | None:
    """The views that take the grid through a reshape, and the new blocks."""
    old, spread = q.values.shape, list(q.grid)
    grid: list[Dim] = [1] * len(shape)
    blocks = [1] * len(shape)
    for before, after in views.matching_runs(old, shape):
        if not (varying := q.varying.intersection(before)):
            continue
        last = max(varying)
        outer = [axis for axis in before if axis < last]
        block = q.blocks[last] * S.product(old[axis] for axis in before if axis > last)
        is_ragged = outer and q.grid[last] * q.blocks[last] != old[last]
        if is_ragged or any(q.blocks[axis] > 1 for axis in outer) or not isinstance(block, int) or not after:
            return None
        for axis in outer:
            spread[axis] = old[axis]
        if len(after) == 1:
            grid[after[0]], blocks[after[0]] = S.product(spread[axis] for axis in before), block
        elif (inner := S.exact_quotient(shape[after[-1]], block)) is not None:
            for axis in after:
                grid[axis] = shape[axis]
            grid[after[-1]], blocks[after[-1]] = inner, block
        else:
            return None
    if S.product(grid) != S.product(spread) or 0 in blocks:
        return None
    return [views.Broadcast(tuple(spread)), views.Reshape(tuple(grid))], ints(blocks)
