"""Searching sorted sequences."""

from __future__ import annotations

import math
from typing import Any

from nox import symbolic as S
from nox.errors import ShapeError
from nox.functional.arithmetic import where
from nox.functional.creation import arange, full
from nox.functional.promotion import promote
from nox.functional.selection import as_indices, gather, index_select
from nox.functional.support import as_axis, builder, emit, factory, one_of
from nox.graph.tensor import Tensor
from nox.ops import views

__all__ = ["bucketize", "isin", "searchsorted"]

_MOST_COMPARED = 64  # up to here, comparing with every candidate is quicker than sorting them


@factory
def searchsorted(
    sorted_sequence: Tensor,
    input: Any,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Any = None,
) -> Tensor:
    """Where each element would go in the sorted last axis: before its equals, or with `right` after them.

    `side="right"` is `right=True`. `sorter` holds the positions that sort a sequence which is not in order.
    """
    one_of("side", side, [None, "left", "right"])
    if right and side == "left":
        raise ShapeError(f"{builder().where}right is True, but side is 'left'; give one of them")
    edges, x = promote(sorted_sequence, input)
    as_axis(-1, edges.ndim)
    if sorter is not None:
        order = emit(views.conform, as_indices(sorter), edges.dims, "sorter must have the shape of the sequence")
        edges = gather(edges, -1, order, wrap=False)
    return _bisected(edges, x, right or side == "right").cast("int32" if out_int32 else "int64")


@factory
def bucketize(input: Any, boundaries: Any, *, out_int32: bool = False, right: bool = False) -> Tensor:
    """`searchsorted` in a vector of boundaries."""
    return searchsorted(promote(input, boundaries)[1], input, out_int32=out_int32, right=right)


@factory
def isin(elements: Any, test_elements: Any, *, assume_unique: bool = False, invert: bool = False) -> Tensor:
    """Whether each of `elements` equals one of `test_elements`."""
    x, candidates = promote(elements, test_elements)
    candidates = candidates.flatten()
    (count,) = candidates.dims
    if builder().context.domain.min_max(count)[1] <= _MOST_COMPARED:
        found = (x.unsqueeze(-1) == candidates).any(-1)
    else:
        ordered = candidates.sort().values
        edges = ordered.masked_fill(ordered.isnan(), math.inf) if x.dtype.is_float else ordered
        place = _bisected(edges, x, right=False)
        found = (place < count) & (index_select(ordered.pad((0, 1)), 0, place, wrap=False) == x)
    return ~found if invert else found


def _bisected(edges: Tensor, x: Tensor, right: bool) -> Tensor:
    """A binary search, unrolled for the longest sequence of the domain. A search that has ended stays where it is.

    It probes where torch does, and goes up wherever a NaN is compared, so the two agree on any sequence.
    """
    (*rows, length), domain = edges.dims, builder().context.domain
    # A search that has ended may stand just behind its row. As a vector, no pass takes this for a table of weights.
    table = edges.pad((0, 1)).flatten()
    dtype = "int32" if domain.min_max(table.dims[0])[1] < 2**30 else "int64"
    first = (arange(S.product(rows), device=x.device) * (length + 1)).reshape((*rows, 1) if rows else ()).cast(dtype)
    low = first + full(x.dims, 0, dtype, x.device)
    high = low + length
    for _ in range(domain.min_max(length)[1].bit_length()):
        middle = (low + high) >> 1
        probe = index_select(table, 0, middle, wrap=False)
        is_below = probe > x if right else probe >= x
        low, high = where(is_below, low, (middle + 1).minimum(high)), where(is_below, middle, high)
    return low - first
