"""Chooses the loop nest of a generic kernel: which axis is vectorised, and in what blocks."""

from __future__ import annotations

from dataclasses import dataclass

from nox import symbolic as S
from nox.ir import scalar as K
from nox.ir.kernel import Kernel, extent, strides_of
from nox.ir.scalar_ops import SCALAR_OPS
from nox.symbolic import Dim, Sym

_STREAM_BLOCK = 4096
_TRANSPOSE_BLOCK = 32
_LANE_BLOCKS = (64, 96, 48, 80, 32)
_SHORT = 4
_SHORT_SWEEP = 32


@dataclass(frozen=True)
class Schedule:
    """Threads share the `outer` loops. In them, None stands for the blocks of `lane`, the row axis that is vectorised.

    Without a lane the last column is vectorised. `unrolled` are short axes inside the vector loop.
    """

    outer: tuple[Sym | None, ...]
    lane: Sym | None
    block: int  # the most lanes at once
    unrolled: tuple[Sym, ...] = ()


def schedule(kernel: Kernel) -> Schedule:
    rows = list(kernel.rows)
    loads = [scalar for scalar in kernel.scalars if isinstance(scalar, K.Load)]

    def contiguous(axis: Sym, among: list[K.Load]) -> int:
        return sum(strides_of(load.offset, [axis]) == (1,) for load in among)

    def beats(lane: Sym, last: Sym, among: list[K.Load]) -> bool:
        if contiguous(lane, among) != contiguous(last, among):
            return contiguous(lane, among) > contiguous(last, among)
        # In a weighted sum down the columns of a matrix, the weights are contiguous one way and the matrix the other.
        strided = [sum(strides_of(load.offset, [axis])[0] not in (0, 1) for load in among) for axis in (lane, last)]
        return strided[0] == 0 < strided[1] and lane.hi >= 2 * _SHORT

    if kernel.columns:
        last = kernel.columns[-1]
        swept = [load for load in loads if kernel.axes_of(load).intersection(kernel.columns)]
        lane = max(reversed(rows), key=lambda axis: contiguous(axis, swept) if axis.hi >= _SHORT else 0, default=None)
        # Each sweep of a short row ends in scalar steps, which cost more than gathering the rows into lanes once.
        sweeps = sum(isinstance(scalar, K.Reduce) for scalar in kernel.scalars)
        is_short = last.hi < 2 * _SHORT or (len(kernel.columns) == 1 and sweeps > 1 and last.hi + 1 < _SHORT_SWEEP)
        if lane is None or not ((is_short and lane.hi >= 2 * _SHORT) or beats(lane, last, swept)):
            return Schedule(tuple(rows), None, 0)
        size = lane.hi + 1
        block = size if size <= 96 else next((n for n in _LANE_BLOCKS if size % n == 0), _LANE_BLOCKS[0])
        others = tuple(axis for axis in rows if axis is not lane)
        return Schedule((*others, None) if size > block else others, lane, block)

    unrolled: list[Sym] = []
    if len(rows) > 1 and isinstance(rows[-1].limit, int) and rows[-1].hi < _SHORT and rows[-2].hi >= 2 * _SHORT:
        unrolled.append(rows.pop())
    if not rows:
        return Schedule((), None, 0)
    lane = rows.pop()
    outer: list[Sym | None] = [*rows]
    across = [load for load in loads if strides_of(load.offset, [lane])[0] not in (0, 1, -1, None)]
    partner = next((axis for axis in rows if contiguous(axis, across)), None)
    if partner is not None and lane.hi >= _TRANSPOSE_BLOCK and not kernel.collides:
        # The cache lines of a few strided elements serve the next rows too, if those come before the next block.
        outer.insert(outer.index(partner), None)
        return Schedule(tuple(outer), lane, _TRANSPOSE_BLOCK, tuple(unrolled))
    if lane.hi >= _STREAM_BLOCK:
        outer.append(None)
    return Schedule(tuple(outer), lane, _STREAM_BLOCK, tuple(unrolled))


def cost_of(scalar: K.Scalar) -> int:
    """Of this node alone, in additions."""
    op = scalar.op.removeprefix("one_plus_") if isinstance(scalar, K.Apply) else ""
    return SCALAR_OPS[op].cost if op in SCALAR_OPS else 1


def cost_per_element(kernel: Kernel) -> int:
    """In additions, roughly."""
    applied = [s for s in kernel.scalars if isinstance(s, K.Apply)]
    accesses = len(kernel.stores) + sum(isinstance(scalar, K.Load) for scalar in kernel.scalars)
    return sum(map(cost_of, applied)) + 4 * accesses


def cycles(kernel: Kernel) -> Dim:
    """A rough count for one thread, which only decides how many threads are used."""
    return S.product(map(extent, (*kernel.rows, *kernel.columns))) * cost_per_element(kernel) // 16
