"""Distances between the rows of matrices."""

from __future__ import annotations

import math

from nox.errors import ShapeError
from nox.functional.creation import arange
from nox.functional.gradients import differentiated_as
from nox.functional.promotion import both_in_float32, in_float32
from nox.functional.support import builder, emit
from nox.graph.tensor import Tensor
from nox.ops import views

__all__ = ["cdist", "pdist"]


def _length(differences: Tensor, p: float) -> Tensor:
    if not p >= 0:
        raise ShapeError(f"{builder().where}p is {p}, but a distance needs 0 or more")
    length = differences.norm(p, -1)
    if not math.isinf(p):
        return length
    sizes = differences.abs()
    largest = sizes.masked_fill(sizes < length.unsqueeze(-1), 0)  # in torch each of them gets the whole gradient
    return differentiated_as(length.maximum(0), largest.sum(-1))  # the maximum of no differences would be -inf


@both_in_float32
def cdist(input: Tensor, x2: Tensor, p: float = 2.0) -> Tensor:
    """The p-norm of the difference between each row of `input` and each row of `x2`. Batch axes broadcast."""
    if min(input.ndim, x2.ndim) < 2:
        raise ShapeError(f"{builder().where}cdist takes matrices, not ranks {input.ndim} and {x2.ndim}")
    x2 = emit(views.conform, x2, (*x2.dims[:-1], input.dims[-1]), "the rows must be of one length")
    return _length(input.unsqueeze(-2) - x2.unsqueeze(-3), p)


@in_float32
def pdist(input: Tensor, p: float = 2.0) -> Tensor:
    """The part of `cdist(x, x)` above its diagonal, as a vector."""
    if input.ndim != 2:
        raise ShapeError(f"{builder().where}pdist takes a matrix, not rank {input.ndim}")
    n = input.dims[0]
    # Counted from the end, the rows of the triangle hold 1, 2, 3, ... pairs.
    pair = arange(n * (n - 1) // 2, device=input.device).flip(0)
    row = (((8 * pair + 1).cast("float64").sqrt() - 1) / 2).cast("int64")
    column = pair - (row * (row + 1) >> 1)
    return _length(input[-row + (n - 2)] - input[-column + (n - 1)], p)
