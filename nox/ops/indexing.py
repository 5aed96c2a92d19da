"""Primitives that place elements: pad, concat, append, gather and scatter."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from nox import symbolic as S
from nox.dtypes import DataType
from nox.errors import InputError, ShapeError
from nox.ir import scalar as K
from nox.ir.graph import TensorType, Value
from nox.ir.scalar import Scalar
from nox.ir.scalar_ops import SCALAR_OPS
from nox.ir.terms import Term
from nox.ops import views
from nox.ops.builder import Builder
from nox.ops.elementwise import Iota, apply, cast, full, iota, term, unbroadcast, uniform
from nox.ops.primitive import Array, Backward, Lowering, Order, Primitive, Writing, ints
from nox.ops.reduction import product_of_others
from nox.ops.splits import PARTIAL, Along, Factor, Part, Split, common_axes, factor
from nox.symbolic import Dim, Shape

_MOST_MASKED_PARTS = 4  # of a concat that its users read through masks

Sources = tuple[int | None, ...]
"""For each axis of the indexed tensor: the axis of the moved elements that runs along it, or None where the next index
operand gives the position. Every index operand has the shape of the moved elements."""


@dataclass(frozen=True)
class Pad(Primitive):
    """Surrounds the first operand with the second, of rank 0. No amount is negative."""

    before: Shape
    after: Shape
    moves_elements = True

    def infer(self, *inputs: TensorType) -> TensorType:
        return inputs[0].with_shape([n + low + high for n, low, high in zip(inputs[0].shape, self.before, self.after)])

    def evaluate(self, *inputs: Array) -> Array:
        x, fill = inputs
        padded = np.full(ints([n + a + b for n, a, b in zip(x.shape, self.before, self.after)]), fill, x.dtype)
        padded[tuple(slice(low, low + n) for low, n in zip(self.before, x.shape))] = x
        return padded

    def gradient(self, at: Backward, operand: int, grad: Value) -> Value | None:
        b, shape = at.b, at.inputs[0].shape
        if operand == 0:
            return b.emit(views.Slice(self.before, (1,) * grad.rank, shape), grad)
        inside = at.pad(full(b, shape, 1, DataType.BOOL, grad.device), self.before, grad.shape)
        outside = apply(b, "where", inside, b.scalar(0, grad.dtype, grad.device), grad)
        return b.emit(views.Reshape(()), at.sum(outside, range(grad.rank)))

    def factors(self, *tensors: TensorType) -> Iterable[Factor]:
        return common_axes(tensors, [i for i, sides in enumerate(zip(self.before, self.after)) if sides == (0, 0)])

    def source_index(self, index: Shape, source: Shape) -> tuple[Shape, Dim]:
        """Which element of the operand appears at `index`, and the condition that one does."""
        moved = tuple(i - low for i, low in zip(index, self.before))
        inside: Dim = 1
        for i, n, low, high in zip(moved, source, self.before, self.after):
            inside = inside * (1 if low == 0 else S.ge(i, 0)) * (1 if high == 0 else S.lt(i, n))
        return moved, inside

    def lower(self, at: Lowering, index: Shape) -> Scalar:
        moved, inside = self.source_index(index, at.inputs[0].shape)
        return K.apply("where", K.index(inside, DataType.BOOL), at.read(0, moved, inside), at.read(1, ()))

    def simplify(self, b: Builder, *inputs: Value) -> Value | None:
        return inputs[0] if set(self.before + self.after) <= {0} else None


@dataclass(frozen=True)
class Concat(Primitive):
    axis: int
    moves_elements = True

    def infer(self, *inputs: TensorType) -> TensorType:
        return inputs[0].with_shape(views.replaced(inputs[0].shape, self.axis, self.starts(inputs)[-1]))

    def starts(self, inputs: Sequence[TensorType]) -> list[Dim]:
        """Where each operand begins along the axis, and last where they all end."""
        return list(itertools.accumulate((kind.shape[self.axis] for kind in inputs), initial=0))

    def evaluate(self, *inputs: Array) -> Array:
        return np.concatenate(inputs, self.axis)

    def gradient(self, at: Backward, operand: int, grad: Value) -> Value | None:
        start = self.starts([x.type for x in at.inputs])[operand]
        return views.narrow(at.b, grad, self.axis, start, at.inputs[operand].shape[self.axis])

    def factors(self, *tensors: TensorType) -> Iterable[Factor]:
        count = len(tensors) - 1
        yield from common_axes(tensors, [axis for axis in range(len(tensors[0].shape)) if axis != self.axis])
        yield factor(tensors[0].shape[self.axis], *[self.axis] * count, Along(self.axis, outer=count))

    def lower(self, at: Lowering, index: Shape) -> Scalar:
        starts, position = self.starts(at.inputs), index[self.axis]
        result: Scalar | None = None
        for operand in reversed(range(len(at.inputs))):
            before_end = 1 if result is None else S.lt(position, starts[operand + 1])
            inside = before_end * (S.ge(position, starts[operand]) if operand else 1)
            part = at.read(operand, views.replaced(index, self.axis, position - starts[operand]), inside)
            result = part if result is None else K.apply("where", K.index(before_end, DataType.BOOL), part, result)
        assert result is not None
        return result

    def needs_storage(self, inputs: Sequence[TensorType]) -> bool:
        return len(inputs) > _MOST_MASKED_PARTS

    def write(self, out: Writing) -> None:
        """Each part is written in its place, by whatever computes it."""
        for operand, start in enumerate(self.starts(out.inputs)[:-1]):
            if operand > 0 or not out.holds_first_operand:
                at, index = out.kernel(out.inputs[operand].shape)
                at.store(views.replaced(index, self.axis, index[self.axis] + start), at.read(operand, index))

    def simplify(self, b: Builder, *inputs: Value) -> Value | None:
        kept = [value for value in inputs if value.shape[self.axis] != 0] or [inputs[0]]
        if len(kept) == 1:
            return kept[0]
        return b.emit(self, *kept) if len(kept) < len(inputs) else None


@dataclass(frozen=True)
class Append(Concat):
    """A row-major concat along axis 0, so its first operand is a prefix of it. It has at most `capacity` rows."""

    capacity: Dim

    def memory_order(self, inputs: Sequence[TensorType], orders: Sequence[Order | None]) -> Order | None:
        return tuple(range(len(inputs[0].shape)))


@dataclass(frozen=True)
class Gather(Primitive):
    """Takes elements of the first operand. An index out of range fails the call.

    With `wrap` a negative index counts from the end. Without, it is out of range. `problem` replaces the error's
    message, for a gather that stands for a check. One that `is_known` to be in range is not checked, and gives any
    element if it is not.
    """

    sources: Sources
    wrap: bool = True
    problem: str = ""
    is_known: bool = False
    moves_elements = can_fail = True
    suits_score_modifier = False

    def reads_narrow(self, operand: int) -> bool:
        return True

    def infer(self, *inputs: TensorType) -> TensorType:
        return inputs[0].with_shape(inputs[1].shape)

    def evaluate(self, *inputs: Array) -> Array:
        report = not (self.problem or self.is_known)
        positions, valid = _positions(self.sources, inputs[0].shape, inputs[1:], report, self.wrap)
        if not (self.is_known or valid.all()):
            raise InputError(self.problem)
        return np.asarray(inputs[0][positions]) if valid.any() else np.zeros(valid.shape, inputs[0].dtype)

    def unchecked(self) -> Gather:
        return replace(self, is_known=True)

    def gradient(self, at: Backward, operand: int, grad: Value) -> Value | None:
        b, (x, *indices) = at.b, at.inputs
        shape = tuple(1 if source is None else grad.shape[source] for source in self.sources)
        along = [source for source in self.sources if source is not None]
        others = (n for axis, n in enumerate(grad.shape) if axis not in along)
        if len(indices) > 1 or set(others) - {1} or along != sorted(set(along)):
            wide = cast(b, grad, grad.dtype.compute)
            zeros = full(b, x.shape, 0, wide.dtype, x.device)
            return cast(b, b.emit(Scatter(self.sources, "add", True, self.wrap), zeros, wide, *indices), x.dtype)
        # One element of each row, as in a loss: a formula that its users compute, with no zeros in memory.
        axis = self.sources.index(None)
        g, index = (term(b, b.emit(views.Reshape(shape), y)) for y in (grad, cast(b, indices[0], DataType.INT64)))
        index = (index < 0).where(index + x.shape[axis], index) if self.wrap else index
        is_taken = index.equals(iota(b, views.replaced(shape, axis, x.shape[axis]), axis, x.device))
        return at.pad(cast(b, is_taken.where(g, 0).value, x.dtype), (0,) * x.rank, x.shape)

    def factors(self, *tensors: TensorType) -> Iterable[Factor]:
        """Each axis of the result, and the rows of a table, of which each rank then looks up its own."""
        indices = len(tensors) - 2
        for axis, n in enumerate(tensors[-1].shape):
            if self.sources.count(axis) < 2:
                yield factor(n, self.sources.index(axis) if axis in self.sources else None, *[axis] * indices, axis)
        if indices == 1 and tensors[0].dtype.is_float and not self.problem:
            yield factor(tensors[0].shape[(rows := self.sources.index(None))], rows, None, PARTIAL)

    def emit_part(self, at: Part) -> Sequence[Value]:
        if at.way[-1] != PARTIAL:
            return super().emit_part(at)
        b, (table, index), split = at.b, at.inputs, at.way[0]
        assert isinstance(split, Split)
        every_row = b.emit(Iota(at.wholes[0].shape[split.axis], index.device))
        rows = b.emit(replace(self, sources=(None,)), every_row, unbroadcast(index))  # which checks them
        is_own, own_rows = _dealt(b, rows, split, at.rank, at.ranks)
        found = b.emit(Gather(self.sources, False, is_known=True), table, views.broadcast(b, own_rows, index.shape))
        return [apply(b, "where", is_own, found, b.scalar(-0.0, found.dtype, found.device))]

    def lower(self, at: Lowering, index: Shape) -> Scalar:
        position, _ = _locate(at, self.sources, index, first=1, report=not self.is_known, wrap=self.wrap)
        looked_up = (n for n, source in zip(at.inputs[0].shape, self.sources) if source is None)
        return at.read(0, position, S.product(S.ge(n, 1) for n in looked_up))

    def simplify(self, b: Builder, *inputs: Value) -> Value | None:
        """If every index counts along an axis of its own, as in `mask[arange(m)[:, None], arange(n)]`, it is a view."""
        x, *indices = inputs
        shape, counted = indices[0].shape, map(_counted_axes, indices)
        found = [next(counted) if source is None else (source,) for source in self.sources]
        axes = [each for each in found if each is not None]
        lengths = [S.product(shape[axis] for axis in each) for each in axes]
        used = [axis for each in axes for axis in each]
        if len(axes) < x.rank or len(set(used)) < len(used) or not all(map(S.at_most, lengths, x.shape)):
            return None
        for axis, length in enumerate(lengths):
            x = views.narrow(b, x, axis, 0, length)
        x = views.transpose(b, x, sorted(range(x.rank), key=axes.__getitem__))
        return views.broadcast(b, views.reshape(b, x, [n if i in used else 1 for i, n in enumerate(shape)]), shape)

    def memory_order(self, inputs: Sequence[TensorType], orders: Sequence[Order | None]) -> Order | None:
        return orders[0] if len(self.sources) == len(inputs[1].shape) else None


@dataclass(frozen=True)
class Scatter(Primitive):
    """The first operand with the elements of the second put in, or merged in with the scalar op `combine`.

    Where plain updates collide, one of them wins. An index out of range fails the call, or with `drop` is skipped.
    `wrap` is as in `Gather`.
    """

    sources: Sources
    combine: str | None = None
    drop: bool = False
    wrap: bool = True
    can_fail = True

    def infer(self, *inputs: TensorType) -> TensorType:
        return inputs[0]

    def evaluate(self, *inputs: Array) -> Array:
        result = np.array(inputs[0])
        positions, valid = _positions(self.sources, result.shape, inputs[2:], report=not self.drop, wrap=self.wrap)
        kept = tuple(position[valid] for position in positions)
        if self.combine is None:
            result[kept] = inputs[1][valid]
        else:
            SCALAR_OPS[self.combine].reference.at(result, kept, inputs[1][valid])  # type: ignore[attr-defined]
        return result

    def unchecked(self) -> Scatter:
        return replace(self, drop=True)

    def gradient(self, at: Backward, operand: int, grad: Value) -> Value | None:
        """As in torch, plain updates that collide each get the gradient, and equal extremes share it."""
        b, indices = at.b, at.inputs[2:]
        g, y, x, updates = (term(b, each) for each in (grad, at.results[0], *at.inputs[:2]))

        def merged(op: str | None, start: Term, moved: Term) -> Term:
            floats = (cast(b, each.value, g.value.dtype) for each in (start, moved))
            return term(b, b.emit(replace(self, combine=op), *floats, *indices))

        def taken(each: Term) -> Term:
            return term(b, b.emit(Gather(self.sources, self.wrap), each.value, *indices))

        if self.combine in (None, "add"):
            zeros = term(b, full(b, updates.value.shape, 0, g.value.dtype, grad.device))
            found = taken(g) if operand else g if self.combine else merged(None, g, zeros)
        elif self.combine == "mul":
            seen = taken if operand else lambda each: each
            found = seen(g) * product_of_others(
                updates if operand else x, lambda op, f: seen(merged(op, f(x), f(updates)))
            )
        else:
            own, moved = x.equals(y), updates.equals(taken(y))
            share = g / merged("add", own, moved)
            found = moved.where(taken(share), 0) if operand else own.where(share, 0)
        if operand and self.drop:
            extents = (n for n, source in zip(grad.shape, self.sources) if source is None)
            for index, n in zip((term(b, cast(b, each, DataType.INT64)) for each in indices), extents):
                found = ((index >= (-n if self.wrap else 0)) & (index < n)).where(found, 0)
        return cast(b, found.value, grad.dtype)

    def factors(self, *tensors: TensorType) -> Iterable[Factor]:
        for axis, n in enumerate(tensors[1].shape):
            moved = [axis] * (len(tensors) - 2)
            if self.sources.count(axis) == 1:
                yield factor(n, self.sources.index(axis), *moved, self.sources.index(axis))
            elif axis not in self.sources and self.combine == "add" and tensors[0].dtype is not DataType.BOOL:
                yield factor(n, PARTIAL, *moved, PARTIAL)

    def needs_storage(self, inputs: Sequence[TensorType]) -> bool:
        return True

    def write(self, out: Writing) -> None:
        report = not self.drop
        if report and out.checks_first:
            at, index = out.kernel(out.inputs[1].shape, collides=True)
            _locate(at, self.sources, index, first=2, report=True, wrap=self.wrap)
            report = False
        at, index = out.kernel(out.inputs[0].shape)
        at.store(index, at.read(0, index))
        at, index = out.kernel(out.inputs[1].shape, collides=True)
        place, valid = _locate(at, self.sources, index, first=2, report=report, wrap=self.wrap)
        at.store(place, at.read(1, index), None if K.as_dim(valid) == 1 else valid, self.combine)

    def memory_order(self, inputs: Sequence[TensorType], orders: Sequence[Order | None]) -> Order | None:
        return orders[0]


def _dealt(b: Builder, positions: Value, split: Split, rank: int, ranks: int) -> tuple[Value, Value]:
    """Whether each position along a split axis is in a rank's part, and its position there, or else 0."""

    def divided(x: Term, n: Dim) -> tuple[Term, Term]:
        quotient = x.apply("quotient", S.maximum(n, 1))
        return quotient, x - quotient * n

    blocks, within = divided(term(b, positions), split.inner)
    group, block = divided(blocks, split.count)
    turn, owner = divided(block, ranks)
    own = (group * split.share(rank, ranks) + turn) * split.inner + within
    return owner.equals(rank).value, owner.equals(rank).where(own, 0).value


def _counted_axes(index: Value) -> tuple[int, ...] | None:
    """The axis along which the index is 0, 1, 2 and so on, or none if it is all 0. None if it is anything else."""
    if uniform(index) == 0:
        return ()
    source = unbroadcast(index)
    axes = tuple(axis for axis, n in enumerate(source.shape) if n != 1)
    while source.made_by(views.Reshape):
        source = source.operands[0]
    is_range = source.contents is not None and source.contents == tuple(range(len(source.contents)))
    return axes if len(axes) == 1 and (is_range or source.made_by(Iota) is not None) else None


def _locate(at: Lowering, sources: Sources, index: Shape, first: int, report: bool, wrap: bool) -> tuple[Shape, Scalar]:
    """The position in the indexed tensor of the moved element at `index`, and whether it is in range."""
    operands, valid = itertools.count(first), K.const(True, DataType.BOOL)
    position: list[Dim] = []
    for source, extent in zip(sources, at.inputs[0].shape):
        if source is None:
            found, in_range = at.lookup(at.read(next(operands), index), extent, report, wrap)
            valid = in_range if K.as_dim(valid) == 1 else K.apply("and", valid, in_range)
        position.append(found if source is None else index[source])
    return tuple(position), valid


def pad(b: Builder, x: Value, before: Sequence[Dim], after: Sequence[Dim], fill: Value | float = 0) -> Value:
    """Pads with a constant. A negative amount crops."""
    if not isinstance(fill, Value):
        fill = full(b, (), fill, x.dtype, x.device)
    shape = [
        b.extent(n + low + high, "padding by ", low, " and ", high, " crops more than the extent ", n)
        for n, low, high in zip(x.shape, before, after, strict=True)
    ]
    grown = b.emit(Pad(*(tuple(S.maximum(n, 0) for n in side) for side in (before, after))), x, fill)
    return b.emit(views.Slice(tuple(S.maximum(-low, 0) for low in before), (1,) * x.rank, tuple(shape)), grown)


def concat(b: Builder, parts: Sequence[Value], axis: int) -> Value:
    if len({(part.rank, part.dtype) for part in parts}) > 1:
        raise ShapeError(f"{b.where}cannot concatenate {', '.join(str(part.type) for part in parts)}")
    common = [min(extents, key=lambda n: not isinstance(n, int)) for extents in zip(*(part.shape for part in parts))]
    problem = f"the parts to concatenate along axis {axis} differ on another axis"
    alike = (views.conform(b, part, views.replaced(common, axis, part.shape[axis]), problem) for part in parts)
    return b.emit(Concat(axis), *alike)


def take(b: Builder, x: Value, axis: int, indices: Value, wrap: bool = True) -> Value:
    """Replaces one axis of `x` by the axes of `indices`."""
    if indices.contents is not None and len(indices.contents) == 1:  # the host knows it, so this is a view
        (i,), n = indices.contents, x.shape[axis]
        problem = ("index ", i, f" is out of range for axis {axis}, of size ", n)
        b.require(S.ge(i, -n if wrap else 0) * S.lt(i, n), *problem, error=InputError)
        row = views.narrow(b, x, axis, i + n * S.lt(i, 0), 1)
        return views.reshape(b, row, x.shape[:axis] + indices.shape + x.shape[axis + 1 :])
    behind = x.rank - axis - 1
    shape = x.shape[:axis] + indices.shape + x.shape[axis + 1 :]
    spread = views.broadcast(b, views.reshape(b, indices, indices.shape + (1,) * behind), shape)
    return b.emit(Gather((*range(axis), None, *range(len(shape) - behind, len(shape))), wrap), x, spread)


def _positions(
    sources: Sources, shape: Sequence[int], indices: Sequence[Array], report: bool, wrap: bool
) -> tuple[tuple[Array, ...], Array]:
    moved = indices[0].shape
    grids, given = np.indices(moved, sparse=True), iter(indices)
    positions: list[Array] = []
    valid = np.ones(moved, bool)
    for source, extent in zip(sources, shape):
        if source is not None:
            positions.append(np.broadcast_to(grids[source], moved))
            continue
        position = next(given)
        inside = (position >= (-extent if wrap else 0)) & (position < extent)
        if report and not inside.all():
            raise InputError(f"index {position[~inside].flat[0]} is out of range for an axis of size {extent}")
        valid &= inside
        positions.append(np.where(inside, position, 0).astype(np.int64))
    return tuple(positions), valid
