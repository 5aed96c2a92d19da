"""Joins, splits and repetitions."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from nox import limits
from nox import symbolic as S
from nox.errors import ShapeError
from nox.functional.creation import extents, full
from nox.functional.promotion import promote
from nox.functional.shaping import expand, flatten, narrow, reshape, select, unsqueeze
from nox.functional.support import (
    as_axes,
    as_axis,
    as_count,
    as_dim,
    as_dims,
    builder,
    emit,
    factory,
    per_axis,
    tensor,
    value,
)
from nox.graph.tensor import Tensor
from nox.ops import indexing, views
from nox.symbolic import Dim

__all__ = [
    "cat", "chunk", "concat", "concatenate", "repeat", "repeat_interleave", "roll", "split", "stack", "tile", "unbind",
]  # fmt: skip


@factory
def cat(tensors: Sequence[Any], dim: int = 0) -> Tensor:
    """Joins along an axis."""
    if not len(tensors):
        raise ShapeError(f"{builder().where}there is nothing to concatenate")
    parts = promote(*tensors)
    return emit(indexing.concat, [value(part) for part in parts], as_axis(dim, parts[0].ndim))


@factory
def stack(tensors: Sequence[Any], dim: int = 0) -> Tensor:
    """Joins along a new axis."""
    return cat([unsqueeze(part, dim) for part in promote(*tensors)] if len(tensors) else [], dim)


@factory
def split(input: Tensor, split_size_or_sections: Any, dim: int = 0) -> tuple[Tensor, ...]:
    """Parts of one size, the last maybe smaller, or of the given sizes."""
    n, given = input.dims[as_axis(dim, input.ndim)], split_size_or_sections
    if isinstance(given, Sequence) or getattr(given, "ndim", 0) > 0:
        sizes = as_dims(given)
    else:
        size = as_dim(given)
        builder().require(S.ge(size, 1), "cannot split into parts of size ", size)
        sizes = tuple(S.minimum(size, n - i * size) for i in range(max(1, _count(S.ceildiv(n, size)))))
    builder().require(S.eq(S.total(sizes), n), "the parts ", *views.spell(sizes), " do not add up to ", n)
    return tuple(narrow(input, dim, start, size) for start, size in zip(itertools.accumulate(sizes, initial=0), sizes))


@factory
def chunk(input: Tensor, chunks: int, dim: int = 0) -> tuple[Tensor, ...]:
    """Up to this many parts of one size, the last maybe smaller. A symbolic extent gives them all, even if empty."""
    n = input.dims[as_axis(dim, input.ndim)]
    size = S.ceildiv(n, as_count("chunks", chunks))
    if isinstance(n, int) and n:
        return split(input, size, dim)
    ends = [S.minimum(size * i, n) for i in range(_count(chunks))] + [n]
    return split(input, [b - a for a, b in itertools.pairwise(ends)], dim)


@factory
def unbind(input: Tensor, dim: int = 0) -> tuple[Tensor, ...]:
    """Each position along an axis of fixed extent."""
    return tuple(select(input, dim, i) for i in range(_count(input.dims[as_axis(dim, input.ndim)])))


def _count(n: Dim) -> int:
    count = builder().simplify(n)
    if not isinstance(count, int):
        raise ShapeError(f"{builder().where}the number of results, {n}, is not fixed; walk the axis with a Loop")
    limits.require_nodes(count, builder().where)
    return count


@factory
def repeat(input: Tensor, *repeats: Any) -> Tensor:
    """Tiles the whole tensor along each axis."""
    counts = extents(*repeats)
    counts, dims = (1,) * (input.ndim - len(counts)) + counts, (1,) * (len(counts) - input.ndim) + input.dims
    spread = reshape(input, [n for dim in dims for n in (1, dim)])
    tiled = expand(spread, [n for pair in zip(counts, dims) for n in pair])
    return reshape(tiled, [count * dim for count, dim in zip(counts, dims)])


@factory
def repeat_interleave(input: Tensor, repeats: Any, dim: int | None = None) -> Tensor:
    """Repeats each element, all equally often or each as often as a vector says."""
    x, axis = (flatten(input), 0) if dim is None else (input, as_axis(dim, input.ndim))
    counts = tensor(repeats)
    if S.product(counts.dims) != 1:
        counts = emit(views.conform, counts, [x.dims[axis]], "there must be one count for each element")
        builder().require(S.ge(as_dim(counts.amin()), 0), "a count of repeats is negative")
        (total,) = extents(counts.sum())
        steps = full([total + 1], 0, "int64", x.device).index_add(0, counts.cumsum(0), 1)
        return x.index_select(axis, narrow(steps, 0, 0, total).cumsum(0))
    spread = unsqueeze(x, axis + 1)
    return flatten(expand(spread, views.replaced(spread.dims, axis + 1, extents(counts)[0])), axis, axis + 1)


@factory
def roll(input: Tensor, shifts: Any, dims: Any = None) -> Tensor:
    """Shifts along the given axes, and brings round what falls off the end."""
    if dims is None:
        return reshape(roll(flatten(input), shifts, 0), input.dims)
    axes = as_axes(dims, input.ndim)
    for shift, axis in zip(per_axis(as_dims(shifts), len(axes)), axes):
        n = input.dims[axis]
        moved = shift % S.maximum(n, 1)
        input = emit(views.narrow, cat([input, input], axis), axis, n - moved, n)
    return input


concat, concatenate, tile = cat, cat, repeat
