"""Splits a long reduction into one over chunks and one over their results.

The chunks can then be shared among threads or programs however few the rows are, and a float sum loses fewer digits.
"""

from __future__ import annotations

from nox import symbolic as S
from nox.ir.graph import Function, Value
from nox.ir.scalar_ops import identity
from nox.ops import views
from nox.ops.builder import Builder
from nox.ops.elementwise import cast
from nox.ops.indexing import pad
from nox.ops.reduction import Reduce, reduce
from nox.passes.rewrite import Match, rewrite_nodes
from nox.symbolic.domain import Domain

LONGEST_ROW = 1 << 15
CHUNK = 1 << 12
_LEAST_CHUNK = 64  # the results of smaller ones would take much memory


def split_long_reductions(function: Function) -> Function:
    sums = ((node, node.op) for node in function.body.walk() if isinstance(node.op, Reduce))
    return rewrite_nodes(function, {node: _rule for node, op in sums if _is_long(op, node.inputs[0], function.domain)})


def _is_long(op: Reduce, x: Value, domain: Domain) -> bool:
    return domain.maximum(S.product(x.shape[axis] for axis in op.axes)) > LONGEST_ROW


def _rule(b: Builder, match: Match) -> Value | None:
    assert isinstance(match.op, Reduce)
    return _split(b, match.op, match.inputs[0])


def _split(b: Builder, op: Reduce, x: Value) -> Value | None:
    longest = {axis: b.context.domain.maximum(x.shape[axis]) for axis in op.axes}
    if not _is_long(op, x, b.context.domain):
        return None
    wide = cast(b, x, x.dtype.compute)
    outer, inner, size = list(op.axes), list[int](), 1
    while outer and size * longest[outer[-1]] <= LONGEST_ROW:  # whole axes make a chunk without any padding
        size *= longest[outer[-1]]
        inner.append(outer.pop())
    if not outer:
        return None
    if size >= _LEAST_CHUNK:
        partial = reduce(b, op.op, wide, inner)
    else:
        axis, none, length = outer[-1], (0,) * x.rank, CHUNK // size
        chunks = S.ceildiv(x.shape[axis], length)
        missing = views.replaced(none, axis, S.maximum(chunks * length - x.shape[axis], 0))
        padded = pad(b, wide, none, missing, identity(op.op, wide.dtype))
        split = b.emit(views.Reshape((*x.shape[:axis], chunks, length, *x.shape[axis + 1 :])), padded)
        sums = reduce(b, op.op, split, [each + 1 for each in (axis, *inner)])
        partial = b.emit(views.Reshape((*sums.shape[: axis + 1], *sums.shape[axis + 2 :])), sums)
    rest = Reduce(op.op, tuple(axis for axis in op.axes if partial.shape[axis] != 1))
    again = _split(b, rest, partial) if rest.axes else None
    return cast(b, again or b.emit(rest, partial), x.dtype)
