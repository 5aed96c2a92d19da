"""Views: the same elements, or some of them, in another shape or order."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from nox import symbolic as S
from nox.errors import ShapeError
from nox.functional.creation import extents
from nox.functional.support import (
    as_axes,
    as_axis,
    as_count,
    as_dim,
    as_dims,
    builder,
    emit,
    factory,
    named,
    per_axis,
    tensor,
    value,
)
from nox.graph.tensor import Tensor
from nox.ir.data_sizes import has_natural_bound
from nox.ops import conv, views
from nox.symbolic import Dim

__all__ = [
    "broadcast_tensors", "broadcast_to", "clone", "contiguous", "diagonal", "expand", "expand_as", "flatten",
    "flip", "moveaxis", "movedim", "narrow", "permute", "pixel_shuffle", "pixel_unshuffle", "reshape", "reshape_as",
    "select", "slice_axis", "squeeze", "swapaxes", "t", "transpose", "unflatten", "unfold", "unsqueeze", "view",
    "view_as",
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
    new = [n if has_natural_bound(n) or S.bounds(numel)[0] < 1 else _at_most(n, numel, problem) for n in new]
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
    b, ones = builder(), [builder().simplify(S.eq(n, 1)) for n in input.dims]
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
def unfold(input: Tensor, dimension: int, size: Any, step: int) -> Tensor:
    """Windows along one axis; each window's elements are a new last axis."""
    axis = as_axis(dimension, input.ndim)
    return movedim(
        emit(conv.windows, movedim(input, axis, -1), [as_dim(size)], [as_count("step", step)], [1]), -2, axis
    )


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
def clone(input: Tensor) -> Tensor:
    """The same tensor under a new name. Tensors never change, so nothing is copied."""
    return input


expand_as = named(
    "expand_as", "`expand` to the shape of `other`.", lambda input, other: expand(input, tensor(other).dims)
)
view_as = named(
    "view_as", "`reshape` to the shape of `other`.", lambda input, other: reshape(input, tensor(other).dims)
)
view, broadcast_to = reshape, expand
contiguous, reshape_as, moveaxis, swapaxes = clone, view_as, movedim, transpose
