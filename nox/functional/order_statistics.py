"""Elements that are picked by their place in sorted order. Equal elements keep their order, and NaN is the greatest."""

from __future__ import annotations

import math
from typing import Any

from nox import symbolic as S
from nox.functional.arithmetic import where
from nox.functional.creation import positions
from nox.functional.reductions import Picked
from nox.functional.support import along_axis, as_axis, as_dim, builder, factory
from nox.graph.tensor import Tensor

__all__ = ["kthvalue", "median", "mode", "nanmedian"]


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
