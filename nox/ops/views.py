"""Views: primitives that only rearrange elements, and the functions that emit them."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from nox import symbolic as S
from nox.dtypes import DataType
from nox.errors import ShapeError
from nox.ir import scalar as K
from nox.ir.graph import TensorType, Value
from nox.ir.scalar import Scalar
from nox.ops.builder import Builder
from nox.ops.primitive import Array, Backward, Lowering, Order, Primitive, ViewPrimitive, ints
from nox.ops.splits import Along, Factor, Part, Split, common_axes, factor
from nox.symbolic import Dim, Shape

FEW_REPETITIONS = 8


@dataclass(frozen=True)
class Reshape(ViewPrimitive):
    shape: Shape
    is_elementwise = True

    def infer(self, *inputs: TensorType) -> TensorType:
        return inputs[0].with_shape(self.shape)

    def evaluate(self, *inputs: Array) -> Array:
        return inputs[0].reshape(ints(self.shape))

    def run_blank(self, result: TensorType, place: int, inputs: Sequence[torch.Tensor]) -> torch.Tensor:
        return inputs[0].reshape(ints(self.shape))

    def gradient(self, at: Backward, operand: int, grad: Value) -> Value | None:
        return at.b.emit(Reshape(at.inputs[0].shape), grad)

    def factors(self, *tensors: TensorType) -> Iterable[Factor]:
        """Where an old axis and a new one cover the same strides."""
        source = tensors[0].shape
        for old, new in matching_runs(source, self.shape):
            for i, j in itertools.product(old, new):
                strides = S.product(source[k] for k in old if k > i), S.product(self.shape[k] for k in new if k > j)
                inner = _multipliers(*strides)
                outer = _multipliers(strides[0] * source[i], strides[1] * self.shape[j])
                if inner and outer and (size := S.exact_quotient(source[i], outer[1] * inner[0])) is not None:
                    yield factor(size, Along(i, outer[1], inner[0]), Along(j, outer[0], inner[1]))

    def emit_part(self, at: Part) -> Sequence[Value]:
        return at.b.emit_all(replace(self, shape=at.results[0].shape), at.inputs, at.results)

    def source_index(self, index: Shape, source: Shape) -> Shape:
        found: list[Dim] = [0] * len(source)
        for old, new in matching_runs(source, self.shape):
            position = S.flatten([index[i] for i in new], [self.shape[i] for i in new])
            for axis, digit in zip(old, S.unflatten(position, [source[i] for i in old])):
                found[axis] = digit
        return tuple(found)

    def simplify(self, b: Builder, *inputs: Value) -> Value | None:
        (x,) = inputs
        if x.shape == self.shape:
            return x
        if x.made_by(Broadcast) and x.operands[0].type.numel == 1:
            return broadcast(b, reshape(b, x.operands[0], ()), self.shape)
        return b.emit(self, x.operands[0]) if x.made_by(Reshape) else None

    def memory_order(self, inputs: Sequence[TensorType], orders: Sequence[Order | None]) -> Order | None:
        order = orders[0]
        if order is None:
            return None
        runs = sorted(matching_runs(inputs[0].shape, self.shape), key=lambda run: [order.index(i) for i in run[0]])
        placed = [axis for _, new in runs for axis in new]
        if placed == sorted(placed):
            return tuple(range(len(self.shape)))
        return (*(axis for axis in range(len(self.shape)) if axis not in placed), *placed)


@dataclass(frozen=True)
class Transpose(ViewPrimitive):
    axes: tuple[int, ...]
    is_permutation = True

    def infer(self, *inputs: TensorType) -> TensorType:
        return inputs[0].with_shape([inputs[0].shape[axis] for axis in self.axes])

    def evaluate(self, *inputs: Array) -> Array:
        return inputs[0].transpose(self.axes)

    def run_blank(self, result: TensorType, place: int, inputs: Sequence[torch.Tensor]) -> torch.Tensor:
        return inputs[0].permute(self.axes)

    def gradient(self, at: Backward, operand: int, grad: Value) -> Value | None:
        return transpose(at.b, grad, [self.axes.index(axis) for axis in range(grad.rank)])

    def factors(self, *tensors: TensorType) -> Iterable[Factor]:
        return (factor(tensors[0].shape[old], old, new) for new, old in enumerate(self.axes))

    def source_index(self, index: Shape, source: Shape) -> Shape:
        return tuple(index[self.axes.index(axis)] for axis in range(len(index)))

    def simplify(self, b: Builder, *inputs: Value) -> Value | None:
        (x,) = inputs
        if inner := x.made_by(Transpose):
            return transpose(b, x.operands[0], [inner.axes[axis] for axis in self.axes])
        return x if list(self.axes) == sorted(self.axes) else None

    def memory_order(self, inputs: Sequence[TensorType], orders: Sequence[Order | None]) -> Order | None:
        return None if orders[0] is None else tuple(map(self.axes.index, orders[0]))


@dataclass(frozen=True)
class Broadcast(ViewPrimitive):
    """Repeats the operand, which has the same rank, along each axis on which its extent turns out to be 1."""

    shape: Shape
    stays_lazy = True

    def infer(self, *inputs: TensorType) -> TensorType:
        return inputs[0].with_shape(self.shape)

    def evaluate(self, *inputs: Array) -> Array:
        return np.broadcast_to(inputs[0], ints(self.shape))

    def gradient(self, at: Backward, operand: int, grad: Value) -> Value | None:
        b, source = at.b, at.inputs[0].shape
        grad = at.sum(grad, [axis for axis, n in enumerate(source) if n == 1])
        for axis, (old, new) in enumerate(zip(source, grad.shape)):
            if b.simplify(repeats := S.negate(S.eq(old, new))) != 0:  # the call decides
                long_enough = at.pad(grad, (0,) * grad.rank, replaced(grad.shape, axis, S.maximum(old, new)))
                grad = at.where(repeats, at.sum(grad, [axis]), narrow(b, long_enough, axis, 0, old))
        return grad

    def factors(self, *tensors: TensorType) -> Iterable[Factor]:
        pairs = enumerate(zip(tensors[0].shape, self.shape))
        return (factor(new, None if old == 1 else axis, axis) for axis, (old, new) in pairs)

    def emit_part(self, at: Part) -> Sequence[Value]:
        return at.b.emit_all(replace(self, shape=at.results[0].shape), at.inputs, at.results)

    def source_index(self, index: Shape, source: Shape) -> Shape:
        return tuple(i if old == new else i * S.ge(old, 2) for i, old, new in zip(index, source, self.shape))

    def simplify(self, b: Builder, *inputs: Value) -> Value | None:
        (x,) = inputs
        if x.shape == self.shape:
            return x
        return b.emit(self, x.operands[0]) if x.made_by(Broadcast) else None

    def memory_order(self, inputs: Sequence[TensorType], orders: Sequence[Order | None]) -> Order | None:
        """A few repetitions, as of an enlarged image, keep the layout. They lie just inside the axis before them."""
        repeated = [axis for axis, (old, new) in enumerate(zip(inputs[0].shape, self.shape)) if old != new]
        times = S.product(self.shape[axis] for axis in repeated)
        if orders[0] is None or not isinstance(times, int) or times > FEW_REPETITIONS:
            return None
        order = [axis for axis in orders[0] if axis not in repeated]
        if order == sorted(order):
            return None
        for axis in repeated:
            order.insert(order.index(axis - 1) + 1 if axis else 0, axis)
        return tuple(order)


@dataclass(frozen=True)
class Slice(ViewPrimitive):
    """Takes `shape[k]` elements along each axis, from `starts[k]` in steps of `steps[k]`. All are in range."""

    starts: Shape
    steps: Shape
    shape: Shape

    def infer(self, *inputs: TensorType) -> TensorType:
        return inputs[0].with_shape(self.shape)

    def evaluate(self, *inputs: Array) -> Array:
        ahead = inputs[0][tuple(slice(start, None, step) for start, step in zip(self.starts, self.steps))]
        return np.asarray(ahead[tuple(map(slice, self.shape))])

    def run_blank(self, result: TensorType, place: int, inputs: Sequence[torch.Tensor]) -> torch.Tensor:
        if min(ints(self.steps), default=1) < 1:  # torch has no such views
            return super().run_blank(result, place, inputs)
        ahead = inputs[0][tuple(slice(start, None, step) for start, step in zip(self.starts, self.steps))]
        return ahead[tuple(map(slice, self.shape))]

    def gradient(self, at: Backward, operand: int, grad: Value) -> Value | None:
        if S.symbols(*self.steps) or 0 in self.steps:
            return at.scattered(grad)
        b, source, before = at.b, at.inputs[0].shape, []
        for axis, (start, step, count) in enumerate(zip(self.starts, ints(self.steps), self.shape)):
            if step < 0:
                grad, start = flip(b, grad, axis), start + (count - 1) * step
            if abs(step) > 1:
                single = b.emit(Reshape((*grad.shape[: axis + 1], 1, *grad.shape[axis + 1 :])), grad)
                apart = at.pad(single, (0,) * single.rank, replaced(single.shape, axis + 1, abs(step)))
                joined = b.emit(Reshape(replaced(grad.shape, axis, count * abs(step))), apart)
                grad = narrow(b, joined, axis, 0, S.maximum((count - 1) * abs(step) + 1, 0))
            # A slice of no elements may start anywhere.
            before.append(start if S.at_most(1, count) else S.minimum(S.maximum(start, 0), source[axis]))
        return at.pad(grad, tuple(before), source)

    def factors(self, *tensors: TensorType) -> Iterable[Factor]:
        """Also an axis of which it takes one of several equal pieces, as of the projection of Q, K and V together."""
        for axis, (n, start, step, length) in enumerate(zip(tensors[0].shape, self.starts, self.steps, self.shape)):
            pieces = S.exact_quotient(n, length)
            if step == 1 and pieces is not None and S.exact_quotient(start, length) is not None:
                yield factor(length, Along(axis, outer=pieces), axis)

    def emit_part(self, at: Part) -> Sequence[Value]:
        assert isinstance(at.way[1], Split)
        axis, shape = at.way[1].axis, at.results[0].shape
        piece = S.exact_quotient(self.starts[axis], self.shape[axis])
        assert piece is not None
        return at.b.emit_all(Slice(replaced(self.starts, axis, piece * shape[axis]), self.steps, shape), at.inputs)

    def source_index(self, index: Shape, source: Shape) -> Shape:
        return tuple(start + i * step for i, start, step in zip(index, self.starts, self.steps))

    def simplify(self, b: Builder, *inputs: Value) -> Value | None:
        (x,) = inputs
        if inner := x.made_by(Slice):
            steps = tuple(a * c for a, c in zip(self.steps, inner.steps))
            return b.emit(Slice(inner.source_index(self.starts, ()), steps, self.shape), x.operands[0])
        return x if x.shape == self.shape and set(self.starts) <= {0} and set(self.steps) <= {1} else None


@dataclass(frozen=True)
class Window(ViewPrimitive):
    """Slides windows along the last axes: `[..., *spatial]` becomes `[..., *counts, *sizes]`."""

    counts: Shape
    sizes: Shape
    strides: Shape
    dilations: Shape
    stays_lazy = True

    def infer(self, *inputs: TensorType) -> TensorType:
        return inputs[0].with_shape((*inputs[0].shape[: -len(self.sizes)], *self.counts, *self.sizes))

    def evaluate(self, *inputs: Array) -> Array:
        (x,), n = inputs, len(self.sizes)
        moves = [
            step * factor for factors in (self.strides, self.dilations) for step, factor in zip(x.strides[-n:], factors)
        ]
        shape = ints((*x.shape[:-n], *self.counts, *self.sizes))
        return np.lib.stride_tricks.as_strided(x, shape, ints((*x.strides[:-n], *moves)), writeable=False)

    def gradient(self, at: Backward, operand: int, grad: Value) -> Value | None:
        (x,) = at.inputs
        terms = at.b.emit(Unwindow(x.shape[-len(self.sizes) :], self.strides, self.dilations), grad)
        return at.b.emit(Reshape(x.shape), at.sum(terms, range(x.rank, terms.rank)))

    def factors(self, *tensors: TensorType) -> Iterable[Factor]:
        return common_axes(tensors, range(len(tensors[0].shape) - len(self.sizes)))

    def source_index(self, index: Shape, source: Shape) -> Shape:
        n = len(self.sizes)
        moved = zip(index[-2 * n : -n], self.strides, index[-n:], self.dilations)
        return (*index[: -2 * n], *(at * stride + tap * dilation for at, stride, tap, dilation in moved))

    def memory_order(self, inputs: Sequence[TensorType], orders: Sequence[Order | None]) -> Order | None:
        rank = len(inputs[0].shape)
        return None if orders[0] is None else (*orders[0], *range(rank, rank + len(self.sizes)))


@dataclass(frozen=True)
class Unwindow(Primitive):
    """`[..., *counts, *sizes]` as `[..., *spatial, *terms]`: for each place, its element of each window, or zero."""

    spatial: Shape
    strides: Shape
    dilations: Shape
    moves_elements = True

    def infer(self, *inputs: TensorType) -> TensorType:
        shape, n = inputs[0].shape, len(self.spatial)
        terms = (S.ceildiv(k, s) if d == 1 else k for k, s, d in zip(shape[-n:], self.strides, self.dilations))
        return inputs[0].with_shape((*shape[: -2 * n], *self.spatial, *terms))

    def evaluate(self, *inputs: Array) -> Array:
        (x,), n = inputs, len(self.spatial)
        result = np.zeros(ints(self.infer(TensorType(x.shape, DataType.BOOL, "cpu")).shape), x.dtype)
        grids, strides, gaps = np.indices(x.shape[-2 * n :], sparse=True), ints(self.strides), ints(self.dilations)
        places = (at * stride + tap * gap for at, tap, stride, gap in zip(grids[:n], grids[n:], strides, gaps))
        terms = (tap // stride if gap == 1 else tap for tap, stride, gap in zip(grids[n:], strides, gaps))
        result[(..., *places, *terms)] = x
        return result

    def gradient(self, at: Backward, operand: int, grad: Value) -> Value | None:
        return at.scattered(grad)

    def factors(self, *tensors: TensorType) -> Iterable[Factor]:
        return common_axes(tensors, range(len(tensors[0].shape) - 2 * len(self.spatial)))

    def lower(self, at: Lowering, index: Shape) -> Scalar:
        n, source = len(self.spatial), at.inputs[0].shape
        windows, taps, exists = list[Dim](), list[Dim](), list[Dim]()
        for i, (stride, gap) in enumerate(zip(self.strides, self.dilations), -n):
            place, term = index[i - n], index[i]
            taps.append(place % stride + term * stride if gap == 1 else term)
            windows.append(place // stride - term if gap == 1 else (place - term * gap) // stride)
            exists += [S.ge(windows[-1], 0), S.lt(windows[-1], source[i - n])]
            exists.append(S.lt(taps[-1], source[i]) if gap == 1 else S.eq((place - term * gap) % stride, 0))
        element = at.read(0, (*index[: -2 * n], *windows, *taps), S.product(exists))
        return K.apply("where", K.index(S.product(exists), DataType.BOOL), element, K.const(0, element.dtype))


def reshape(b: Builder, x: Value, shape: Sequence[Dim]) -> Value:
    new = x.type.with_shape(shape)
    b.require(S.eq(x.type.numel, new.numel), "cannot reshape ", *spell(x.shape), " to ", *spell(shape))
    return b.emit(Reshape(new.shape), x)


def transpose(b: Builder, x: Value, axes: Sequence[int]) -> Value:
    if sorted(axes) != list(range(x.rank)):
        raise ShapeError(f"{b.where}{list(axes)} is not an order of the {x.rank} axes of {x.type}")
    return b.emit(Transpose(tuple(axes)), x)


def move_axis(b: Builder, x: Value, source: int, target: int) -> Value:
    axes = list(range(x.rank))
    axes.insert(target % x.rank, axes.pop(source))
    return transpose(b, x, axes)


def broadcast(b: Builder, x: Value, shape: Sequence[Dim]) -> Value:
    """Repeats `x` to `shape`, by NumPy's rules."""
    problem = ("cannot broadcast ", *spell(x.shape), " to ", *spell(shape))
    b.require(int(x.rank <= len(shape)), *problem)
    missing = len(shape) - x.rank
    if x.made_by(Broadcast):
        inner = reshape(b, x.operands[0], (1,) * missing + x.operands[0].shape)
    else:
        inner = reshape(b, x, (1,) * missing + x.shape)
    for old, new in zip(x.shape, shape[missing:]):
        b.require(S.either(S.eq(old, new), S.eq(old, 1)), *problem)
    return b.emit(Broadcast(tuple(shape)), inner)


def broadcast_shape(b: Builder, *shapes: Shape) -> Shape:
    """The shape to which all of these broadcast. `broadcast` checks that they do."""
    rank = max(map(len, shapes))
    result: list[Dim] = []
    for extents in zip(*((1,) * (rank - len(shape)) + shape for shape in shapes)):
        candidates = sorted(dict.fromkeys(n for n in extents if n != 1), key=lambda n: not isinstance(n, int))
        result.append(functools.reduce(functools.partial(_broadcast_extent, b), candidates or [1]))
    return tuple(result)


def _broadcast_extent(b: Builder, extent: Dim, other: Dim) -> Dim:
    sources, other_sources = (b.context.broadcasts.get(n, frozenset([n])) for n in (extent, other))
    if other_sources <= sources or b.simplify(S.eq(extent, other)) == 1 or b.simplify(S.eq(extent, 1)) == 0:
        return extent
    if sources <= other_sources or b.simplify(S.eq(other, 1)) == 0:
        return other
    # Either may be 1, and 0 wins over 1.
    both = b.abbreviated(S.maximum(extent, other) * S.ge(extent, 1) * S.ge(other, 1))
    b.context.broadcasts[both] = sources | other_sources
    return both


def narrow(b: Builder, x: Value, axis: int, start: Dim, length: Dim, step: Dim = 1) -> Value:
    """Slices one axis, within its range."""
    starts, steps = replaced((0,) * x.rank, axis, start), replaced((1,) * x.rank, axis, step)
    return b.emit(Slice(starts, steps, replaced(x.shape, axis, b.abbreviated(length))), x)


def behind_reshapes(x: Value) -> Value:
    while x.made_by(Reshape):
        x = x.operands[0]
    return x


def flip(b: Builder, x: Value, axis: int) -> Value:
    return narrow(b, x, axis, x.shape[axis] - 1, x.shape[axis], -1)


def spelt(b: Builder, x: Value, shape: Sequence[Dim]) -> Value:
    """The start of `x`, with this shape. Mostly that is all of it, whose shape is known to be equal."""
    return x if x.shape == tuple(shape) else b.emit(Slice((0,) * x.rank, (1,) * x.rank, tuple(shape)), x)


def conform(b: Builder, x: Value, shape: Sequence[Dim], *message: str | Dim) -> Value:
    """`x` with its shape spelt as `shape`, which it must equal."""
    problem = (*message, ": found ", *spell(x.shape), ", expected ", *spell(shape))
    b.require(int(x.rank == len(shape)) and S.product(map(S.eq, x.shape, shape)), *problem)
    return b.emit(Slice((0,) * x.rank, (1,) * x.rank, tuple(shape)), x)


def replaced(shape: Sequence[Dim], axis: int, dim: Dim) -> Shape:
    changed = list(shape)
    changed[axis] = dim
    return tuple(changed)


def spell(shape: Sequence[Dim]) -> list[str | Dim]:
    """A shape as the parts of a message."""
    return ["[", *[part for dim in shape for part in (", ", dim)][1:], "]"]


def _multipliers(first: Dim, second: Dim) -> tuple[Dim, Dim] | None:
    """What takes each of two numbers to the larger one, if that is a multiple of the other."""
    if isinstance(first, int) and isinstance(second, int) and 0 in (first, second):
        return None
    if (ratio := S.exact_quotient(first, second)) is not None:
        return 1, ratio
    return None if (ratio := S.exact_quotient(second, first)) is None else (ratio, 1)


def matching_runs(old: Shape, new: Shape) -> list[tuple[list[int], list[int]]]:
    """Pairs the shortest runs of axes, ones aside, that hold equally many elements."""
    left, right = ([axis for axis, n in enumerate(shape) if n != 1] for shape in (old, new))
    runs = []
    while left or right:
        sizes = {S.product(new[a] for a in right[:j]): j for j in range(len(right), 0, -1)}
        prefixes = ((i, S.product(old[a] for a in left[:i])) for i in range(1, len(left) + 1))
        i, j = next(((i, sizes[size]) for i, size in prefixes if size in sizes), (len(left), len(right)))
        # Equal runs leave equal remainders only if they are not empty, and an empty tensor is never indexed.
        runs.append((left[:i], right[:j]))
        left, right = left[i:], right[j:]
    return runs
