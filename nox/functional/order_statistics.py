"""Elements that are picked by their place in sorted order. Equal elements keep their order, and NaN is the greatest."""

from __future__ import annotations

import math
from typing import Any

from nox import symbolic as S
from nox.errors import ShapeError
from nox.functional.arithmetic import ceil, floor, round, where
from nox.functional.creation import positions
from nox.functional.promotion import as_float, typed
from nox.functional.reductions import Picked
from nox.functional.selection import checked
from nox.functional.support import along_axis, as_axes, as_axis, as_dim, builder, factory, one_of
from nox.graph.tensor import Tensor

__all__ = ["kthvalue", "median", "mode", "nanmedian", "nanquantile", "quantile"]

_ROUNDINGS = {"lower": floor, "higher": ceil, "nearest": round}


def _picked(x: Tensor, axis: int, indices: Tensor, keepdim: bool) -> Picked:
    values = x.gather(axis, indices, wrap=False)
    return Picked(values, indices) if keepdim else Picked(values.squeeze(axis), indices.squeeze(axis))


def _filled_axis(x: Tensor, dim: int, statistic: str) -> int:
    axis = as_axis(dim, x.ndim)
    builder().require(S.ge(x.dims[axis], 1), f"axis {axis} is empty, so it has no {statistic}")
    return axis


@along_axis
def kthvalue(input: Tensor, k: Any, dim: int = -1, keepdim: bool = False) -> Picked:
    """The `k`-th smallest along an axis, counted from 1, and its position."""
    axis, count = as_axis(dim, input.ndim), as_dim(k)
    builder().require(S.ge(count, 1), "k is ", count, ", but the smallest element is number 1")
    return _picked(input, axis, input.topk(count, axis, largest=False).indices.narrow(axis, count - 1, 1), keepdim)


@along_axis
def mode(input: Tensor, dim: int = -1, keepdim: bool = False) -> Picked:
    """The smallest of the most frequent values along an axis, and its last position."""
    axis = _filled_axis(input, dim, "mode")
    ordered, order = input.sort(axis)
    place = positions(input.dims, axis, input.device)
    run_start = where(ordered != ordered.roll(1, axis), place, 0).cummax(axis).values
    return _picked(input, axis, order.gather(axis, (place - run_start).argmax(axis, True), wrap=False), keepdim)


@factory
def median(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    """The lower median of all elements; along an axis, also its position. It is NaN if any element is."""
    return _median_of_all(input, False) if dim is None else _median_along(input, dim, keepdim, False)


@factory
def nanmedian(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    """The `median` of the elements that are not NaN."""
    return _median_of_all(input, True) if dim is None else _median_along(input, dim, keepdim, True)


def _median_of_all(x: Tensor, skips_nan: bool) -> Tensor:
    flat = x.flatten()
    if x.dtype.is_float:  # the median of nothing is NaN
        flat = flat.pad((0, S.eq(flat.dims[0], 0)), value=math.nan)
    return _median_along(flat, 0, False, skips_nan).values


@along_axis
def _median_along(input: Tensor, dim: int, keepdim: bool, skips_nan: bool) -> Picked:
    axis = _filled_axis(input, dim, "median")
    count = (~input.isnan()).sum(axis, True)  # also the place of the first NaN
    middle = (count - 1).maximum(0) >> 1
    place = middle if skips_nan else where(count < input.dims[axis], count, middle)
    return _picked(input, axis, input.argsort(axis).gather(axis, place, wrap=False), keepdim)


@factory
def quantile(
    input: Any, q: Any, dim: int | None = None, keepdim: bool = False, *, interpolation: str = "linear"
) -> Tensor:
    """The value below which the share `q` of the elements lies. For a vector of shares, they come as the first axis."""
    return _quantile(as_float(input), q, dim, keepdim, interpolation, False)


@factory
def nanquantile(
    input: Any, q: Any, dim: int | None = None, keepdim: bool = False, *, interpolation: str = "linear"
) -> Tensor:
    """The `quantile` of the elements that are not NaN."""
    return _quantile(as_float(input), q, dim, keepdim, interpolation, True)


def _quantile(x: Tensor, q: Any, dim: int | None, keepdim: bool, interpolation: str, skips_nan: bool) -> Tensor:
    one_of("interpolation", interpolation, ("linear", "midpoint", *_ROUNDINGS))
    shares, axes = typed(q, x.dtype.compute, x.device), as_axes(dim, x.ndim)
    if shares.ndim > 1:
        raise ShapeError(f"{builder().where}q is a number or a vector, not of rank {shares.ndim}")
    rows = x.movedim(axes[0], -1) if len(axes) == 1 else x.flatten()
    n = rows.dims[_filled_axis(rows, -1, "quantile")]
    count = (~rows.isnan()).sum(-1, True)
    ranks = checked(shares, (shares >= 0) & (shares <= 1), "q must lie between 0 and 1") * (count - 1).maximum(0)
    ranks = ranks if skips_nan else where(count < n, n - 1, ranks)
    ordered = rows.sort().values

    def at(places: Tensor) -> Tensor:  # a float32 may round the last place of a long row up
        return ordered.gather(-1, places.cast("int64").minimum(n - 1), wrap=False)

    if interpolation in _ROUNDINGS:
        result = at(_ROUNDINGS[interpolation](ranks))
    else:
        result = at(ranks.floor()).lerp(at(ranks.ceil()), ranks - ranks.floor() if interpolation == "linear" else 0.5)
    kept = [1 if axis in axes else extent for axis, extent in enumerate(x.dims) if keepdim or axis not in axes]
    return result.movedim(-1, 0).reshape((*shares.dims, *kept))
