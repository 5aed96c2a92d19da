"""Counting elements by their values."""

from __future__ import annotations

import math
from typing import Any

from nox import symbolic as S
from nox.dtypes import DataType
from nox.errors import ShapeError
from nox.functional.arithmetic import where
from nox.functional.creation import extents, full
from nox.functional.promotion import as_float
from nox.functional.selection import as_indices, checked
from nox.functional.support import as_count, as_dim, builder, emit, factory, tensor
from nox.graph.tensor import Tensor
from nox.ops import views
from nox.symbolic import Dim

__all__ = ["bincount", "histc"]


def tally(bins: Tensor, count: Dim, weights: Tensor | None = None) -> Tensor:
    """How many elements, or how much of their weight, each of `count` bins gets."""
    totals = full([count], 0, "int64" if weights is None else weights.dtype, bins.device)
    return totals.scatter(0, bins.flatten(), 1 if weights is None else weights.flatten(), "sum", wrap=False)


def range_of(x: Tensor, margin: float) -> tuple[Tensor, Tensor]:
    """The least and the greatest element, or if they are equal `margin` to either side. With none, 0 and 1."""
    is_empty = full((), S.eq(S.product(x.dims), 0), "int64", x.device)
    low, high = where(is_empty, 0, x.amin()), where(is_empty, 1, x.amax())
    low = checked(low, low.isfinite() & high.isfinite(), "a histogram of infinite or NaN elements needs a given range")
    return where(low == high, low - margin, low), where(low == high, high + margin, high)


@factory
def bincount(input: Tensor, weights: Any = None, minlength: Any = 0) -> Tensor:
    """How often each whole number from 0 to the greatest occurs in a vector, or the sum of its `weights`."""
    bins = as_indices(input).cast("int64")
    if bins.ndim != 1:
        raise ShapeError(f"{builder().where}bincount takes a vector, not rank {bins.ndim}; flatten it")
    if weights is not None:
        weights = emit(views.conform, tensor(weights), bins.dims, "there must be one weight for each element")
        weights = weights if weights.dtype is DataType.FLOAT32 else weights.cast("float64")
    greatest = S.minimum(as_dim(input.amax()), S.UNBOUNDED - 1)
    (count,) = extents([S.maximum((greatest + 1) * S.ge(bins.dims[0], 1), *extents([minlength]))])
    return tally(bins, count, weights)


@factory
def histc(input: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    """The counts in equal bins from `min` to `max`, or if these are equal over the range of the elements."""
    count, x = as_count("bins", bins), as_float(input)
    if not -math.inf < min <= max < math.inf:
        raise ShapeError(f"{builder().where}the range is {min} to {max}, but must be finite and rise")
    low, high = range_of(x, 1) if min == max else (full((), end, x.dtype, x.device) for end in (min, max))
    place = ((x - low) * count / (high - low)).nan_to_num().clamp(0, count).cast("int64").minimum(count - 1)
    return tally(where((x >= low) & (x <= high), place, count), count + 1)[:count].cast(input.dtype)
