"""Searching sorted sequences."""

from __future__ import annotations

from typing import Any

from nox.api.factories.promotion import promote
from nox.api.factories.support import as_axis, factory
from nox.api.tensor import Tensor

__all__ = ["bucketize", "searchsorted"]


@factory
def searchsorted(sorted_sequence: Tensor, input: Any, *, right: bool = False) -> Tensor:
    """Where each element would go in the sorted last axis: before its equals, or with `right` after them."""
    edges, x = promote(sorted_sequence, input)
    as_axis(-1, edges.ndim)
    edges, x = edges.unsqueeze(-2) if edges.ndim > 1 else edges, x.unsqueeze(-1)
    return ((edges <= x if right else edges < x) | x.isnan()).sum(-1)


@factory
def bucketize(input: Any, boundaries: Any, *, right: bool = False) -> Tensor:
    """`searchsorted` in a vector of boundaries."""
    return searchsorted(promote(input, boundaries)[1], input, right=right)
