"""Distinct elements, membership and histograms."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import fx

from nox import functional as F
from nox.frontends.pytorch.operators.table import aten, same_as_factory, with_node
from nox.frontends.pytorch.sizes import formula
from nox.functional.histograms import range_of, tally
from nox.graph.tensor import Tensor

same_as_factory("bincount histc isin nonzero_static")


def _as_asked(node: fx.Node, results: Sequence[Tensor]) -> list[Tensor]:
    """torch gives an empty vector in the place of an inverse or of counts that nobody asked for."""
    unasked = (list(map(formula, traced.shape)) == [0] for traced in node.meta["val"])
    return [F.full([0], 0, x.dtype) if is_unasked else x for x, is_unasked in zip(results, unasked)]


@aten("_unique _unique2")
@with_node
def unique(node: fx.Node, x: Tensor, *options: bool) -> list[Tensor]:
    return _as_asked(node, F.unique(x, True, True, True))


@aten("unique_dim")
@with_node
def unique_slices(node: fx.Node, x: Tensor, dim: int, *options: bool) -> list[Tensor]:
    return _as_asked(node, F.unique(x, True, True, True, dim))


@aten("unique_consecutive")
@with_node
def unique_consecutive(
    node: fx.Node, x: Tensor, return_inverse: bool = False, return_counts: bool = False, dim: int | None = None
) -> list[Tensor]:
    return _as_asked(node, F.unique_consecutive(x, True, True, dim))


@aten("unique_dim_consecutive")
@with_node
def unique_consecutive_slices(node: fx.Node, x: Tensor, dim: int, *options: bool) -> list[Tensor]:
    return _as_asked(node, F.unique_consecutive(x, True, True, dim))


@aten("histogram.bins_tensor")
def histogram(x: Tensor, edges: Tensor, weight: Tensor | None = None, density: bool = False) -> tuple[Tensor, Tensor]:
    count = edges.dims[0] - 1
    place = (edges.searchsorted(x, right=True) - 1).minimum(count - 1)  # the last bin holds its right edge too
    totals = tally(F.where((x >= edges[0]) & (x <= edges[-1]), place, count), count + 1, weight)[:count].cast(x.dtype)
    return totals / totals.sum() / edges.diff() if density else totals, edges


@aten("histogram.bin_ct")
def histogram_of_equal_bins(x: Tensor, bins: int = 100, range: Any = None, **options: Any) -> tuple[Tensor, Tensor]:
    low, high = range_of(x if range is None else F.constant(range, "float64"), 0.5)
    return histogram(x, F.linspace(low, high, bins + 1, x.dtype), **options)
