"""Splits a long reduction into one over chunks and one over their results.

The chunks can then be shared among threads or programs however few the rows are, and a float sum loses fewer digits.
"""

from __future__ import annotations

from collections.abc import Collection
from functools import partial

from nox import symbolic as S
from nox.ir.graph import Function, Node, Value
from nox.ir.scalar_ops import identity
from nox.ops import views
from nox.ops.builder import Builder
from nox.ops.elementwise import cast
from nox.ops.indexing import Concat, pad
from nox.ops.reduction import Reduce, reduce
from nox.passes.rewrite import Match, Rule, rewrite_nodes
from nox.symbolic import Dim
from nox.symbolic.domain import Domain

LONGEST_ROW = 1 << 15
CHUNK = 1 << 12
MANY_ROWS = 128  # so many fill a GPU with one program each
LONGEST_OF_FEW_ROWS, _CHUNK_OF_FEW_ROWS = 1 << 14, 1 << 10
_LEAST_CHUNK = 64  # the results of smaller ones would take much memory
_LEAST_SAMPLES, _LEAST_SAMPLE_LENGTH, _LEAST_SPLIT_ELEMENTS = 2, 16, 1 << 16


def split_long_reductions(function: Function, wide_devices: Collection[str] = ()) -> Function:
    """On `wide_devices`, few rows leave most processors idle, so they are split sooner and more finely."""
    domain, rules = function.domain, dict[Node, Rule]()
    for node in function.body.walk():
        if isinstance(node.op, Reduce):
            are_few = node.output.device in wide_devices and has_few_rows(node.op, node.inputs[0], domain)
            if is_long(node.op, node.inputs[0], domain, are_few):
                rules[node] = partial(_rule, are_few)
            if _crosses_batch(node.op, node.inputs[0], domain):
                rules[node] = partial(_by_sample, are_few)
    return rewrite_nodes(function, rules)


def has_few_rows(op: Reduce, x: Value, domain: Domain) -> bool:
    return domain.maximum(op.infer(x.type).numel) < MANY_ROWS


def is_long(op: Reduce, x: Value, domain: Domain, are_few: bool) -> bool:
    length = domain.maximum(S.product(x.shape[axis] for axis in op.axes))
    return length > (LONGEST_OF_FEW_ROWS if are_few else LONGEST_ROW)


def _crosses_batch(op: Reduce, x: Value, domain: Domain) -> bool:
    """As the statistics of a batch norm and the gradient of a bias do. They have too few rows to share."""
    if op.axes[0] != 0 or not 1 < len(op.axes) < x.rank or domain.maximum(x.shape[0]) < _LEAST_SAMPLES:
        return False
    length = domain.maximum(S.product(x.shape[axis] for axis in op.axes[1:]))
    return length >= _LEAST_SAMPLE_LENGTH and domain.maximum(x.type.numel) > _LEAST_SPLIT_ELEMENTS


def _by_sample(are_few: bool, b: Builder, match: Match) -> Value:
    op, (x,) = match.op, match.inputs
    assert isinstance(op, Reduce)
    within, across, wide = Reduce(op.op, op.axes[1:]), Reduce(op.op, (0,)), cast(b, x, x.dtype.compute)
    samples = _split(b, within, wide, are_few) or b.emit(within, wide)
    return cast(b, _split(b, across, samples, are_few) or b.emit(across, samples), x.dtype)


def _rule(are_few: bool, b: Builder, match: Match) -> Value | None:
    assert isinstance(match.op, Reduce)
    return _split(b, match.op, match.inputs[0], are_few)


def _split(b: Builder, op: Reduce, x: Value, are_few: bool) -> Value | None:
    longest = {axis: b.context.domain.maximum(x.shape[axis]) for axis in op.axes}
    if not is_long(op, x, b.context.domain, are_few):
        return None
    wide = cast(b, x, x.dtype.compute)
    outer, inner, size = list(op.axes), list[int](), 1
    # Whole axes make a chunk without any padding.
    while outer and size * longest[outer[-1]] <= (LONGEST_OF_FEW_ROWS if are_few else LONGEST_ROW):
        size *= longest[outer[-1]]
        inner.append(outer.pop())
    if not outer:
        return None
    axis, length = outer[-1], (_CHUNK_OF_FEW_ROWS if are_few else CHUNK) // size
    if size >= _LEAST_CHUNK:
        results = reduce(b, op.op, wide, inner)
    elif are_few and len(op.axes) == 1:
        results = _chunks_and_tail(b, op.op, wide, axis, length)
    else:
        none, chunks = (0,) * x.rank, S.ceildiv(x.shape[axis], length)
        missing = views.replaced(none, axis, S.maximum(chunks * length - x.shape[axis], 0))
        padded = pad(b, wide, none, missing, identity(op.op, wide.dtype))
        results = _reduce_chunks(b, op.op, padded, axis, chunks, length, inner)
    rest = Reduce(op.op, tuple(axis for axis in op.axes if results.shape[axis] != 1))
    again = _split(b, rest, results, are_few) if rest.axes else None
    return cast(b, again or b.emit(rest, results), x.dtype)


def _reduce_chunks(b: Builder, op: str, x: Value, axis: int, chunks: Dim, length: int, inner: Collection[int]) -> Value:
    split = b.emit(views.Reshape((*x.shape[:axis], chunks, length, *x.shape[axis + 1 :])), x)
    sums = reduce(b, op, split, [each + 1 for each in (axis, *inner)])
    return b.emit(views.Reshape((*sums.shape[: axis + 1], *sums.shape[axis + 2 :])), sums)


def _chunks_and_tail(b: Builder, op: str, x: Value, axis: int, length: int) -> Value:
    """The results of whole chunks, and then the elements left over. So a row that is short in a call is one launch."""
    n = x.shape[axis]
    results = _reduce_chunks(b, op, views.narrow(b, x, axis, 0, n // length * length), axis, n // length, length, ())
    return b.emit(Concat(axis), results, views.narrow(b, x, axis, n // length * length, n % length))
