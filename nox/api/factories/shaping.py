"""Views, joins, splits and padding."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from nox import symbolic as S
from nox.api.factories.creation import arange, extents, full, positions
from nox.api.factories.support import (
    as_axes,
    as_axis,
    as_dim,
    as_dims,
    builder,
    emit,
    factory,
    promote,
    tensor,
    value,
)
from nox.api.tensor import Tensor
from nox.errors import ShapeError
from nox.ops import indexing, linear, views
from nox.symbolic import Dim

__all__ = [
    "broadcast_tensors", "broadcast_to", "cat", "chunk", "clone", "concat", "concatenate", "contiguous", "expand",
    "flatten", "flip", "movedim", "narrow", "pad", "permute", "repeat", "repeat_interleave", "reshape", "roll",
    "select", "slice_axis", "split", "squeeze", "stack", "tile", "transpose", "tril", "triu", "unbind", "unflatten",
    "unfold", "unsqueeze", "view",
]  # fmt: skip


@factory
def reshape(input: Tensor, *shape: Any) -> Tensor:
    """The same elements in another shape. One dim may be -1, for whatever is left."""
    b, new, numel = builder(), list(as_dims(*shape)), value(input).type.numel
    problem = ("cannot reshape ", *views.spell(tensor(input).dims), " to ", *views.spell(new))
    flags = [S.eq(n, -1) for n in new]  # symbolic where data decides the dim
    b.require(S.le(S.total(flags), 1) * S.product(S.ge(n, -1) for n in new), *problem)
    if any(flag != 0 for flag in flags):
        known = S.product(S.maximum(n, 0) + flag for n, flag in zip(new, flags))
        rest = S.exact_quotient(numel, known)
        if rest is None:
            b.require(S.either(S.ge(known, 1), S.eq(S.total(flags), 0)), *problem)
            rest = numel // S.maximum(known, 1)
        new = [S.maximum(n, 0) + flag * rest for n, flag in zip(new, flags)]
    # No dim exceeds the element count unless that is 0, which bounds the dims that come from data.
    new = [n if b.has_natural_bound(n) or S.bounds(numel)[0] < 1 else _at_most(n, numel, problem) for n in new]
    return emit(views.reshape, tensor(input), extents(new))


def _at_most(n: Dim, limit: Dim, problem: Sequence[str | Dim]) -> Dim:
    builder().require(S.le(n, limit), *problem)
    return S.minimum(n, limit)


@factory
def flatten(input: Tensor, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    """Merges the axes from `start_dim` to `end_dim`, both included."""
    dims = input.dims or (1,)
    start, end = as_axis(start_dim, len(dims)), as_axis(end_dim, len(dims)) + 1
    return reshape(input, (*dims[:start], S.product(dims[start:end]), *dims[end:]))


@factory
def unflatten(input: Tensor, dim: int, sizes: Any) -> Tensor:
    """Splits one axis into several."""
    axis = as_axis(dim, input.ndim)
    return reshape(input, (*input.dims[:axis], *as_dims(sizes), *input.dims[axis + 1 :]))


@factory
def squeeze(input: Tensor, dim: Any = None) -> Tensor:
    """Drops axes of extent 1: those named, or all. A symbolic extent that may be 1 must be named, and is checked."""
    b, ones = builder(), [builder().settle(S.eq(n, 1)) for n in input.dims]
    if dim is None and not all(isinstance(one, int) for one in ones):
        raise ShapeError(f"{b.where}the rank of {value(input).type} squeezed depends on its dims; name the axes to drop")
    axes = [axis for axis in as_axes(dim, input.ndim) if ones[axis] != 0]
    for axis in axes:
        b.require(ones[axis], f"cannot squeeze axis {axis}, whose extent is ", input.dims[axis])
    return reshape(input, [n for axis, n in enumerate(input.dims) if axis not in axes])


@factory
def unsqueeze(input: Tensor, dim: Any) -> Tensor:
    """Adds axes of extent 1, at these positions of the result."""
    rank = input.ndim + (len(dim) if isinstance(dim, Sequence) else 1)
    axes, old = as_axes(dim, rank), iter(input.dims)
    return reshape(input, [1 if axis in axes else next(old) for axis in range(rank)])


@factory
def permute(input: Tensor, *dims: Any) -> Tensor:
    """Reorders the axes."""
    return emit(views.transpose, input, [as_axis(dim, input.ndim) for dim in as_dims(*dims)])


@factory
def transpose(input: Tensor, dim0: int, dim1: int) -> Tensor:
    """Swaps two axes."""
    a, b = as_axis(dim0, input.ndim), as_axis(dim1, input.ndim)
    return permute(input, [{a: b, b: a}.get(axis, axis) for axis in range(input.ndim)])


@factory
def movedim(input: Tensor, source: int, destination: int) -> Tensor:
    """Moves one axis."""
    return emit(views.move_axis, input, as_axis(source, input.ndim), as_axis(destination, input.ndim))


@factory
def expand(input: Tensor, *sizes: Any) -> Tensor:
    """Repeats along the axes of extent 1. A size of -1 keeps the extent."""
    wanted = as_dims(*sizes)
    old = (-1,) * (len(wanted) - input.ndim) + input.dims
    return emit(views.broadcast, input, extents([kept if n == -1 else n for n, kept in zip(wanted, old)]))


@factory
def broadcast_tensors(*tensors: Any) -> list[Tensor]:
    """The tensors in their common shape."""
    shape = views.broadcast_shape(builder(), *(tensor(x).dims for x in tensors))
    return [emit(views.broadcast, tensor(x), shape) for x in tensors]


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
    """Repeats each element the same number of times."""
    x, axis = (flatten(input), 0) if dim is None else (input, as_axis(dim, input.ndim))
    spread = unsqueeze(x, axis + 1)
    return flatten(expand(spread, views.replaced(spread.dims, axis + 1, as_dim(repeats))), axis, axis + 1)


@factory
def narrow(input: Tensor, dim: int, start: Any, length: Any) -> Tensor:
    """`length` elements along one axis, from `start`. They must all exist."""
    axis = as_axis(dim, input.ndim)
    first, count, n = as_dim(start), as_dim(length), input.dims[axis]
    first = first + n * S.lt(first, 0)
    problem = ("cannot take ", count, " elements from ", first, f" on axis {axis}, of size ", n)
    builder().require(S.ge(first, 0) * S.ge(count, 0) * S.le(first + count, n), *problem)
    return emit(views.narrow, input, axis, first, S.clamp(count, 0, n))


@factory
def slice_axis(input: Tensor, dim: int, start: Any = None, end: Any = None, step: Any = None) -> Tensor:
    """`start:end:step` along one axis, by Python's rules."""
    b, axis = builder(), as_axis(dim, input.ndim)
    n, stride = input.dims[axis], 1 if step is None else as_dim(step)
    b.require(S.negate(S.eq(stride, 0)), "the step of a slice is 0")
    backward = S.lt(stride, 0)

    def position(given: Any, default: Dim) -> Dim:
        if given is None:
            return default
        i = as_dim(given)
        if isinstance(i, int):  # exporters write "to the end" as the extreme of an integer type
            i = max(-S.UNBOUNDED - 1, min(i, S.UNBOUNDED))
        return S.clamp(i + n * S.lt(i, 0), -backward, n - backward)

    first, last = position(start, backward * (n - 1)), position(end, S.select(backward, -1, n))
    span = S.maximum(S.select(backward, first - last, last - first), 0)
    count = S.minimum(S.ceildiv(span, S.maximum(S.maximum(stride, -stride), 1)), n)
    return emit(views.narrow, input, axis, first, count, 1 if S.at_most(count, 1) else stride)


@factory
def select(input: Tensor, dim: int, index: Any) -> Tensor:
    """One position along an axis, which is dropped."""
    where = index if isinstance(index, Tensor) else promote(as_dim(index))[0]
    return emit(indexing.take, input, as_axis(dim, input.ndim), where.reshape(()))


@factory
def flip(input: Tensor, dims: Any) -> Tensor:
    """Reverses along the given axes."""
    for axis in as_axes(dims, input.ndim):
        input = emit(views.narrow, input, axis, input.dims[axis] - 1, input.dims[axis], -1)
    return input


@factory
def roll(input: Tensor, shifts: Any, dims: Any = None) -> Tensor:
    """Shifts along the given axes, and brings round what falls off the end."""
    if dims is None:
        return reshape(roll(flatten(input), shifts, 0), input.dims)
    for shift, axis in zip(as_dims(shifts), as_axes(dims, input.ndim), strict=True):
        n = input.dims[axis]
        moved = shift % S.maximum(n, 1)
        input = emit(views.narrow, cat([input, input], axis), axis, n - moved, n)
    return input


@factory
def unfold(input: Tensor, dimension: int, size: Any, step: int) -> Tensor:
    """Windows along one axis; each window's elements are a new last axis."""
    axis = as_axis(dimension, input.ndim)
    return movedim(emit(linear.windows, movedim(input, axis, -1), [as_dim(size)], [step], [1]), -2, axis)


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
    if isinstance(given, Sequence) or getattr(given, "ndim", 0):
        sizes = as_dims(given)
    else:
        size = as_dim(given)
        builder().require(S.ge(size, 1), "cannot split into parts of size ", size)
        sizes = tuple(S.minimum(size, n - i * size) for i in range(max(1, _count(S.ceildiv(n, size)))))
    builder().require(S.eq(S.total(sizes), n), "the parts ", *views.spell(sizes), " do not add up to ", n)
    return tuple(narrow(input, dim, start, size) for start, size in zip(itertools.accumulate(sizes, initial=0), sizes))


@factory
def chunk(input: Tensor, chunks: int, dim: int = 0) -> tuple[Tensor, ...]:
    """This many parts, all but the last of one size."""
    n = input.dims[as_axis(dim, input.ndim)]
    size = S.ceildiv(n, chunks)
    return split(input, size if isinstance(n, int) else [*[size] * (chunks - 1), n - size * (chunks - 1)], dim)


@factory
def unbind(input: Tensor, dim: int = 0) -> tuple[Tensor, ...]:
    """Each position along an axis of fixed extent."""
    return tuple(select(input, dim, i) for i in range(_count(input.dims[as_axis(dim, input.ndim)])))


def _count(n: Dim) -> int:
    count = builder().settle(n)
    if not isinstance(count, int):
        raise ShapeError(f"{builder().where}the number of results, {n}, is not fixed; walk the axis with a Loop")
    return count


@factory
def pad(input: Tensor, pad: Any, mode: str = "constant", value: Any = 0) -> Tensor:
    """Pads by (before, after) pairs, from the last axis backwards. Modes: constant, reflect, replicate, circular."""
    amounts = as_dims(pad)
    if len(amounts) % 2 or len(amounts) > 2 * input.ndim or mode not in ("constant", "reflect", "replicate", "circular"):
        raise ShapeError(f"{builder().where}cannot pad a tensor of rank {input.ndim} by {list(amounts)} in mode {mode!r}")
    amounts += (0,) * (2 * input.ndim - len(amounts))
    before, after = amounts[-2::-2], amounts[::-2]
    if mode == "constant":
        fill = full((), value, input.dtype, input.device)
        return emit(indexing.pad, input, before, after, fill)
    for axis, (low, high) in enumerate(zip(before, after)):
        if low != 0 or high != 0:
            n = input.dims[axis]
            i = arange(-low, n + high, device=input.device)
            if mode == "reflect":
                folded = i % S.maximum(2 * n - 2, 1)
                i = folded.minimum(2 * n - 2 - folded)
            i = i % S.maximum(n, 1) if mode == "circular" else i.clamp(0, S.maximum(n - 1, 0))
            input = emit(indexing.take, input, axis, i)
    return input


@factory
def tril(input: Tensor, diagonal: Any = 0) -> Tensor:
    """Zeros above a diagonal of the last two axes."""
    return input.masked_fill(_diagonals(input) > diagonal, 0)


@factory
def triu(input: Tensor, diagonal: Any = 0) -> Tensor:
    """Zeros below a diagonal of the last two axes."""
    return input.masked_fill(_diagonals(input) < diagonal, 0)


def _diagonals(x: Tensor) -> Tensor:
    size = x.dims[as_axis(-2, x.ndim) :]
    return positions(size, 1, x.device) - positions(size, 0, x.device)


@factory
def clone(input: Tensor) -> Tensor:
    """The same tensor under a new name. Tensors never change, so nothing is copied."""
    return tensor(input)


view, broadcast_to, tile, concat, concatenate, contiguous = reshape, expand, repeat, cat, cat, clone
