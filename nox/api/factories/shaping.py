"""Views, joins, splits and padding."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from nox import limits
from nox import symbolic as S
from nox.api.factories.creation import arange, extents, full, positions
from nox.api.factories.support import (
    as_axes,
    as_axis,
    as_count,
    as_dim,
    as_dims,
    builder,
    emit,
    factory,
    named,
    one_of,
    per_axis,
    promote,
    tensor,
    value,
)
from nox.api.tensor import Tensor
from nox.errors import ShapeError
from nox.ops import indexing, linear, views
from nox.symbolic import Dim

__all__ = [
    "broadcast_tensors", "broadcast_to", "cat", "chunk", "clone", "concat", "concatenate", "contiguous", "detach",
    "diagonal", "expand", "expand_as", "flatten", "flip", "moveaxis", "movedim", "narrow", "pad", "permute",
    "pixel_shuffle", "pixel_unshuffle", "repeat", "repeat_interleave", "reshape", "reshape_as", "roll", "select",
    "slice_axis", "split", "squeeze", "stack", "swapaxes", "t", "tile", "transpose", "tril", "triu", "unbind",
    "unflatten", "unfold", "unsqueeze", "view", "view_as",
]  # fmt: skip


@factory
def reshape(input: Tensor, *shape: Any) -> Tensor:
    """The same elements in another shape. One dim may be -1, for whatever is left."""
    b, new, numel = builder(), list(as_dims(*shape)), value(input).type.numel
    problem = ("cannot reshape ", *views.spell(input.dims), " to ", *views.spell(new))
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
    return emit(views.reshape, input, extents(new))


def _at_most(n: Dim, limit: Dim, problem: Sequence[str | Dim]) -> Dim:
    builder().require(S.le(n, limit), *problem)
    return S.minimum(n, limit)


@factory
def flatten(input: Tensor, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    """Merges the axes from `start_dim` to `end_dim`, both included."""
    dims = input.dims or (1,)
    start, end = as_axis(start_dim, len(dims)), as_axis(end_dim, len(dims)) + 1
    if start >= end:
        raise ShapeError(f"{builder().where}start_dim is {start_dim}, which lies after the end_dim {end_dim}")
    return reshape(input, (*dims[:start], S.product(dims[start:end]), *dims[end:]))


@factory
def unflatten(input: Tensor, dim: int, sizes: Any) -> Tensor:
    """Splits one axis into several."""
    axis, parts = as_axis(dim, input.ndim), as_dims(sizes)
    n, known = input.dims[axis], S.product(size for size in parts if size != -1)
    parts = tuple(n // S.maximum(known, 1) if size == -1 else size for size in parts) if parts.count(-1) == 1 else parts
    builder().require(
        S.eq(S.product(parts), n), "cannot split an extent of ", n, " into ", *views.spell(as_dims(sizes))
    )
    return reshape(input, extents(*input.dims[:axis], *parts, *input.dims[axis + 1 :]))


@factory
def squeeze(input: Tensor, dim: Any = None) -> Tensor:
    """Drops axes of extent 1: those named, or all. A symbolic extent that may be 1 must be named, and is checked."""
    b, ones = builder(), [builder().settle(S.eq(n, 1)) for n in input.dims]
    if dim is None and not all(isinstance(one, int) for one in ones):
        raise ShapeError(
            f"{b.where}the rank of {value(input).type} squeezed depends on its dims; name the axes to drop"
        )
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
def movedim(input: Tensor, source: Any, destination: Any) -> Tensor:
    """Moves one axis, or several. The others keep their order."""
    moved = as_axes(source, input.ndim)
    placed = dict(zip(as_axes(per_axis(destination, len(moved)), input.ndim), moved))
    others = (axis for axis in range(input.ndim) if axis not in moved)
    return permute(input, [placed[axis] if axis in placed else next(others) for axis in range(input.ndim)])


@factory
def t(input: Tensor) -> Tensor:
    """Transposes a matrix."""
    if input.ndim > 2:
        raise ShapeError(f"{builder().where}t takes a matrix, not {input!r}; use transpose or permute")
    return input.T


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
    backward, reach = S.lt(stride, 0), max(S.bounds(n)[1], 1)
    stride = S.clamp(stride, -reach, reach)  # a longer step takes the same one element, and could overflow an index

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
    return input.index_select(dim, reshape(index, ()))


@factory
def flip(input: Tensor, dims: Any, *more: int) -> Tensor:
    """Reverses along the given axes."""
    for axis in as_axes([dims, *more] if more else dims, input.ndim):
        input = emit(views.narrow, input, axis, input.dims[axis] - 1, input.dims[axis], -1)
    return input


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


@factory
def unfold(input: Tensor, dimension: int, size: Any, step: int) -> Tensor:
    """Windows along one axis; each window's elements are a new last axis."""
    axis = as_axis(dimension, input.ndim)
    return movedim(
        emit(linear.windows, movedim(input, axis, -1), [as_dim(size)], [as_count("step", step)], [1]), -2, axis
    )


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
    count = builder().settle(n)
    if not isinstance(count, int):
        raise ShapeError(f"{builder().where}the number of results, {n}, is not fixed; walk the axis with a Loop")
    limits.require_nodes(count, builder().where)
    return count


@factory
def pad(input: Tensor, pad: Any, mode: str = "constant", value: Any = 0) -> Tensor:
    """Pads by (before, after) pairs, from the last axis backwards. Modes: constant, reflect, replicate, circular."""
    amounts = as_dims(pad)
    one_of("mode", mode, ("constant", "reflect", "replicate", "circular"))
    if len(amounts) % 2 or len(amounts) > 2 * input.ndim:
        raise ShapeError(f"{builder().where}expected up to {input.ndim} (before, after) pairs, not {list(amounts)}")
    amounts += (0,) * (2 * input.ndim - len(amounts))
    before, after = amounts[-2::-2], amounts[::-2]
    if mode == "constant":
        fill = full((), 0 if value is None else value, input.dtype, input.device)
        return emit(indexing.pad, input, before, after, fill)
    for axis, (low, high) in enumerate(zip(before, after)):
        if low != 0 or high != 0:
            input = _continued(input, axis, low, high, mode)
    return input


def _continued(x: Tensor, axis: int, low: Dim, high: Dim, mode: str) -> Tensor:
    """Pads one axis with its own elements: as views where one pass over them is enough, and otherwise by index."""
    n, b = x.dims[axis], builder()
    size = b.extent(low + n + high, "padding by ", low, " and ", high, " crops more than the extent ", n)
    b.require(S.either(S.ge(n, 1), S.eq(size, 0)), f"axis {axis} is empty, so it has nothing to pad with")
    if all(S.within(amount, n) for amount in (low, high)):
        starts = {"reflect": (low, n - 2), "replicate": (0, n - 1), "circular": (n - low, 0)}[mode]
        if mode == "replicate":
            sides = [
                expand(narrow(x, axis, at, 1), views.replaced(x.dims, axis, k)) for at, k in zip(starts, (low, high))
            ]
        else:
            sides = [
                emit(views.narrow, x, axis, at, k, -1 if mode == "reflect" else 1) for at, k in zip(starts, (low, high))
            ]
        return cat([sides[0], x, sides[1]], axis)
    i = arange(size, device=x.device) - low
    if mode == "reflect":
        folded = i % S.maximum(2 * n - 2, 1)
        i = folded.minimum(2 * n - 2 - folded)
    return x.index_select(axis, i % S.maximum(n, 1) if mode == "circular" else i.clamp(0, S.maximum(n - 1, 0)))


@factory
def pixel_shuffle(input: Tensor, upscale_factor: int) -> Tensor:
    """Spreads each run of `k * k` channels of `[..., C, H, W]` over a block of `k` by `k` pixels."""
    k, axis = as_count("upscale_factor", upscale_factor), as_axis(-3, input.ndim)
    blocks = movedim(unflatten(input, axis, (-1, k, k)), (-4, -3), (-3, -1))
    return flatten(flatten(blocks, -2), -3, -2)


@factory
def pixel_unshuffle(input: Tensor, downscale_factor: int) -> Tensor:
    """The inverse of `pixel_shuffle`."""
    k, axis = as_count("downscale_factor", downscale_factor), as_axis(-3, input.ndim)
    blocks = unflatten(unflatten(input, -1, (-1, k)), -3, (-1, k))
    return flatten(movedim(blocks, (-3, -1), (-4, -3)), axis, axis + 2)


@factory
def diagonal(input: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    """A diagonal of two axes, as the last axis. A positive offset is above the main one."""
    planes = movedim(input, (dim1, dim2), (-2, -1))
    corner = slice_axis(slice_axis(planes, -2, max(-offset, 0)), -1, max(offset, 0))
    rows, columns = corner.dims[-2:]
    return emit(views.narrow, flatten(corner, -2), input.ndim - 2, 0, S.minimum(rows, columns), columns + 1)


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
    return input


expand_as = named(
    "expand_as", "`expand` to the shape of `other`.", lambda input, other: expand(input, tensor(other).dims)
)
view_as = named(
    "view_as", "`reshape` to the shape of `other`.", lambda input, other: reshape(input, tensor(other).dims)
)
view, broadcast_to, tile, concat, concatenate = reshape, expand, repeat, cat, cat
contiguous, detach, reshape_as, moveaxis, swapaxes = clone, clone, view_as, movedim, transpose
