"""Splits a long reduction into one over chunks and one over their results.

The chunks can then be shared among threads or programs however few the rows are, and a float sum loses fewer digits.
"""

from __future__ import annotations

from collections.abc import Sequence

from nox import symbolic as S
from nox.ir.graph import Operation, Value
from nox.ir.vocabulary import identity
from nox.ops import views
from nox.ops.builder import Builder
from nox.ops.elementwise import cast
from nox.ops.indexing import pad
from nox.ops.reduction import Reduce, reduce

LONGEST_ROW = 1 << 15
CHUNK = 1 << 12


def split_long_reduction(b: Builder, op: Operation, inputs: Sequence[Value]) -> Value | None:
    """A rule for `rebuild`."""
    if not isinstance(op, Reduce):
        return None
    (x,) = inputs
    longest = {axis: b.context.domain.maximum(x.shape[axis]) for axis in op.axes}
    if b.context.domain.maximum(S.product(x.shape[axis] for axis in op.axes)) <= LONGEST_ROW:
        return None
    wide = cast(b, x, x.dtype.compute)
    inner = list(op.axes[-1:])
    for axis in reversed(op.axes[:-1]):  # whole axes make a chunk without any padding
        if S.bounds(S.product(longest[each] for each in (axis, *inner)))[1] > LONGEST_ROW:
            break
        inner.append(axis)
    if len(inner) == len(op.axes) and len(inner) > 1:
        return None
    if longest[inner[0]] <= LONGEST_ROW:
        partial = reduce(b, op.op, wide, inner)
    else:
        axis, none = inner[0], (0,) * x.rank
        chunks = S.ceildiv(x.shape[axis], CHUNK)
        missing = views.replaced(none, axis, S.maximum(chunks * CHUNK - x.shape[axis], 0))
        padded = pad(b, wide, none, missing, identity(op.op, wide.dtype))
        split = b.emit(views.Reshape((*x.shape[:axis], chunks, CHUNK, *x.shape[axis + 1 :])), padded)
        partial = b.emit(views.Reshape(views.replaced(x.shape, axis, chunks)), reduce(b, op.op, split, [axis + 1]))
    rest = Reduce(op.op, tuple(axis for axis in op.axes if partial.shape[axis] != 1))
    again = split_long_reduction(b, rest, [partial]) if rest.axes else None
    return cast(b, again or b.emit(rest, partial), x.dtype)
