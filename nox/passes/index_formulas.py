"""Replaces gathers, scatters and running sums by views and ranges, where their integers follow from positions alone.

Exporters write `mask[b, j]` and `mask[..., :n] = m` with tensors of indices, and `transformers` looks for packed
sequences by a running sum over a range. Each would be a kernel, and a mask behind it would have to lie in memory.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from nox import symbolic as S
from nox.dtypes import DataType
from nox.ir import scalar as K
from nox.ir.graph import Function, Node, TensorType, Value
from nox.ir.kernel import strides_of
from nox.ir.scalar import Scalar
from nox.ops import views
from nox.ops.builder import Builder
from nox.ops.elementwise import Iota, apply, full, iota, uniform
from nox.ops.indexing import Gather, Scatter, concat
from nox.ops.ordering import Scan
from nox.ops.primitive import Primitive, ints
from nox.passes.rewrite import Match, Rule, rewrite_nodes
from nox.symbolic import Dim, Shape
from nox.utils.blanks import is_blank

_MOST_STEPS = 200  # that are followed for one formula


class _Run(NamedTuple):
    """The positions `start`, `start + step` and so on, which these axes of the moved elements count through."""

    start: Dim
    step: int
    axes: tuple[int, ...]
    length: Dim


def simplify_indexing(function: Function) -> Function:
    computed: set[Value] = set()  # from no data

    def is_positional(value: Value) -> bool:
        return value in computed or value.is_literal

    rules: dict[Node, Rule] = {}
    for node in function.body.walk():
        op, inputs = node.op, node.inputs
        if isinstance(op, Primitive) and all(map(is_positional, inputs)):
            computed.update(node.outputs)
        if isinstance(op, Gather) and all(map(is_positional, inputs[1:])):
            rules[node] = _gather
        elif isinstance(op, Scatter) and op.combine is None and all(map(is_positional, inputs[2:])):
            rules[node] = _assign if is_positional(inputs[0]) else _overwrite
        elif op == Scan("add") and inputs[0].dtype is DataType.INT64 and is_positional(inputs[0]):
            rules[node] = _running_sum
    return rewrite_nodes(function, rules)


def _gather(b: Builder, match: Match) -> Value | None:
    x, *indices = match.inputs
    assert isinstance(match.op, Gather)
    shape, (_, positions) = indices[0].shape, _positions(match.op, indices)
    is_in_range = (at is not None and S.within(at, n) for at, n in zip(positions, x.shape))
    if (number := uniform(x)) is not None and all(is_in_range):
        return full(b, shape, number, x.dtype, x.device)
    if (runs := _runs(match.op, x, indices)) is None:
        return None
    starts, steps, axes, lengths = zip(*runs)
    x = views.transpose(b, b.emit(views.Slice(starts, steps, lengths), x), sorted(range(x.rank), key=axes.__getitem__))
    spread = [n if any(axis in each for each in axes) else 1 for axis, n in enumerate(shape)]
    return views.broadcast(b, views.reshape(b, x, spread), shape)


def _overwrite(b: Builder, match: Match) -> Value | None:
    """Only a scatter that leaves nothing of its first operand goes, because another may update a state in place."""
    found = _window(b, match)
    return found[0] if found and found[0].shape == match.inputs[0].shape else None


def _assign(b: Builder, match: Match) -> Value | None:
    """A window that is whole along all axes but one is the middle of a concat."""
    if (found := _window(b, match)) is None:
        return None
    x, (window, starts) = match.inputs[0], found
    partial = [axis for axis in range(x.rank) if window.shape[axis] != x.shape[axis]]
    if len(partial) != 1:
        return None if partial else window
    (axis,) = partial
    end = starts[axis] + window.shape[axis]
    before, after = views.narrow(b, x, axis, 0, starts[axis]), views.narrow(b, x, axis, end, x.shape[axis] - end)
    return concat(b, [before, window, after], axis)


def _window(b: Builder, match: Match) -> tuple[Value, Shape] | None:
    """A scatter's updates as a box within its first operand, and where that begins."""
    x, updates, *indices = match.inputs
    assert isinstance(match.op, Scatter)
    runs = _runs(match.op, x, indices)
    if runs is None or any(run.step != 1 for run in runs):
        return None
    order = [axis for run in runs for axis in run.axes]
    rest = [axis for axis in range(updates.rank) if axis not in order]
    if any(updates.shape[axis] != 1 for axis in rest):
        return None
    window = views.reshape(b, views.transpose(b, updates, order + rest), [run.length for run in runs])
    return window, tuple(run.start for run in runs)


def _running_sum(b: Builder, match: Match) -> Value | None:
    """Of rows that hold one number, perhaps after another at their start."""
    (x,) = match.inputs
    row, later = S.axis("row", x.shape[0]), S.axis("later", S.maximum(x.shape[1] - 1, 1)) + 1
    first, rest = (_formula(x, (row, position)) for position in (0, later))
    if not (isinstance(first, int) and isinstance(rest, int)):
        return None
    start, step = (full(b, (), number, x.dtype, x.device) for number in (first, rest))
    sums = start if rest == 0 else apply(b, "add", apply(b, "mul", iota(b, x.shape, 1, x.device), step), start)
    return views.broadcast(b, sums, x.shape)


def _runs(op: Gather | Scatter, x: Value, indices: Sequence[Value]) -> list[_Run] | None:
    """The run along each axis of `x`, if all are in range and each has neighbouring axes of its own."""
    (index, positions), runs = _positions(op, indices), []
    for position, extent in zip(positions, x.shape):
        run = None if position is None else _run(position, index, indices[0].shape)
        if run is None or not _fits(run, extent):
            return None
        runs.append(run)
    used = [axis for axes in sorted(run.axes for run in runs) for axis in axes]
    return runs if used == sorted(set(used)) else None


def _positions(op: Gather | Scatter, indices: Sequence[Value]) -> tuple[Shape, list[Dim | None]]:
    """An index of the moved elements, and where that element lies along each axis of the indexed tensor."""
    index = tuple(0 if n == 1 else S.axis(f"moved{axis}", n) for axis, n in enumerate(indices[0].shape))
    given = iter(indices)
    return index, [_formula(next(given), index) if source is None else index[source] for source in op.sources]


def _run(position: Dim, index: Shape, shape: Shape) -> _Run | None:
    counting = {axis: sym for axis, sym in enumerate(index) if isinstance(sym, S.Sym) and sym in S.symbols(position)}
    counters, extents = list(counting.values()), [shape[axis] for axis in counting]
    step = strides_of(position, counters)[-1] if counters else 1
    if not isinstance(step, int) or step < 1:
        return None
    start = position - step * S.flatten(counters, extents)
    return None if S.symbols(start) & set(counters) else _Run(start, step, tuple(counting), S.product(extents))


def _fits(run: _Run, extent: Dim) -> bool:
    return S.nonnegative(run.start) and S.at_most(run.start + (run.length - 1) * run.step + 1, extent)


def _formula(value: Value, index: Shape) -> Dim | None:
    """An element of an integer tensor as an expression, if it is one."""
    with contextlib.suppress(NotImplementedError):
        return K.as_dim(_Formulas([value], value.type).read(0, index))
    return None


@dataclass
class _Formulas:
    """A `Lowering` that follows integers back to ranges and literals. It raises NotImplementedError at all else."""

    values: Sequence[Value]
    result: TensorType
    followed: list[Value] = field(default_factory=list)

    @property
    def inputs(self) -> list[TensorType]:
        return [value.type for value in self.values]

    def read(self, operand: int, index: Shape, mask: Dim = 1) -> Scalar:
        value, op = self.values[operand], self.values[operand].made_by(Primitive)
        if mask == 0:
            return K.const(0, value.dtype)
        if value.dtype.is_float or value.type.numel == 0 or len(self.followed) == _MOST_STEPS:
            raise NotImplementedError
        self.followed.append(value)
        if value.is_literal:
            return K.index(_affine(value, index), value.dtype)
        if op is None or not (op.is_elementwise or op.moves_elements or isinstance(op, Iota)):
            raise NotImplementedError
        return op.lower(_Formulas(value.operands, value.type, self.followed), index)

    def lookup(self, position: Scalar, extent: Dim, report: bool, wrap: bool) -> tuple[Dim, Scalar]:
        raise NotImplementedError

    def reduce(self, op: str, axes: Sequence[int], body: Callable[[Shape], Scalar]) -> Scalar:
        raise NotImplementedError


def _affine(value: Value, index: Shape) -> Dim:
    """An element of a literal that changes evenly along each axis, as the folded range of a static dim does."""
    if value.constant is None:
        data = np.array(value.contents, object).reshape(ints(value.shape))
    elif is_blank(value.constant):
        raise NotImplementedError
    else:
        data = value.constant.numpy()
        if not -(2**31) <= int(data.min()) <= int(data.max()) < 2**31:  # or the check below could overflow
            raise NotImplementedError
        data = data.astype(np.int64)
    origin = (0,) * value.rank
    start: Dim = data.item(origin)
    steps = [data.item(ints(views.replaced(origin, i, min(n - 1, 1)))) - start for i, n in enumerate(data.shape)]
    grids = (grid.astype(data.dtype) for grid in np.indices(data.shape, sparse=True))
    if value.rank and (data - sum(grid * np.array(step) for grid, step in zip(grids, steps)) != np.array(start)).any():
        raise NotImplementedError
    return start + S.dot(index, steps)
