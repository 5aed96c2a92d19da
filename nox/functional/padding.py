"""Padding, and the triangles of a matrix."""

from __future__ import annotations

from typing import Any

from nox import symbolic as S
from nox.errors import ShapeError
from nox.functional.creation import arange, full, positions
from nox.functional.joining import cat
from nox.functional.shaping import expand, narrow
from nox.functional.support import (
    as_axis,
    as_dims,
    builder,
    emit,
    factory,
    one_of,
)
from nox.graph.tensor import Tensor
from nox.ops import indexing, views
from nox.symbolic import Dim

__all__ = ["pad", "tril", "triu"]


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
    if mode == "circular":  # as in torch, what is cropped does not come round again
        crops = ([S.minimum(n, 0) for n in side] for side in (before, after))
        input = emit(indexing.pad, input, *crops, full((), 0, input.dtype, input.device))
        before, after = (tuple(S.maximum(n, 0) for n in side) for side in (before, after))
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

        def side(start: Dim, count: Dim) -> Tensor:
            if mode == "replicate":
                return expand(narrow(x, axis, start, 1), views.replaced(x.dims, axis, count))
            return emit(views.narrow, x, axis, start, count, -1 if mode == "reflect" else 1)

        return cat([side(starts[0], low), x, side(starts[1], high)], axis)
    i = arange(size, device=x.device) - low
    if mode == "reflect":
        folded = i % S.maximum(2 * n - 2, 1)
        i = folded.minimum(2 * n - 2 - folded)
    return x.index_select(axis, i % S.maximum(n, 1) if mode == "circular" else i.clamp(0, S.maximum(n - 1, 0)))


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
