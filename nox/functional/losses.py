"""Losses."""

from __future__ import annotations

from typing import Any

from nox.functional.arithmetic import where
from nox.functional.promotion import both_in_float32, in_float32, promote
from nox.functional.selection import as_indices, gather, index_select
from nox.functional.support import as_axis, emit, one_of
from nox.graph.tensor import Tensor
from nox.ops import views

__all__ = ["cross_entropy", "l1_loss", "mse_loss", "nll_loss"]


def _reduced(losses: Tensor, reduction: str) -> Tensor:
    one_of("reduction", reduction, ("none", "mean", "sum"))
    return losses if reduction == "none" else losses.sum() if reduction == "sum" else losses.mean()


@both_in_float32
def mse_loss(input: Tensor, target: Any, *, reduction: str = "mean") -> Tensor:
    """The squared differences."""
    return _reduced((input - target).square(), reduction)


@both_in_float32
def l1_loss(input: Tensor, target: Any, *, reduction: str = "mean") -> Tensor:
    """The absolute differences."""
    return _reduced((input - target).abs(), reduction)


@in_float32
def nll_loss(
    input: Tensor, target: Tensor, weight: Any = None, *, ignore_index: int | None = -100, reduction: str = "mean"
) -> Tensor:
    """Minus the element of `[N, C, ...]` that each class of `[N, ...]` names. The mean is weighted."""
    axis = as_axis(min(input.ndim - 1, 1), input.ndim)
    others = input.dims[:axis] + input.dims[axis + 1 :]
    classes = emit(views.conform, as_indices(target).cast("int64"), others, "the target does not fit")
    ignored = classes.zeros_like(dtype=bool) if ignore_index is None else classes == ignore_index
    classes = where(ignored, 0, classes)
    if weight is None:
        weights = classes.ones_like(dtype=input.dtype)
    else:
        weights = index_select(promote(input, weight)[1], 0, classes, wrap=False)
    losses = where(ignored, 0, -gather(input, axis, classes.unsqueeze(axis), wrap=False).squeeze(axis) * weights)
    return losses.sum() / where(ignored, 0, weights).sum() if reduction == "mean" else _reduced(losses, reduction)


@in_float32
def cross_entropy(
    input: Tensor, target: Tensor, weight: Any = None, *, ignore_index: int | None = -100, reduction: str = "mean"
) -> Tensor:
    """`nll_loss` of the `log_softmax` over the classes."""
    logarithms = input.log_softmax(min(input.ndim - 1, 1))
    return nll_loss(logarithms, target, weight, ignore_index=ignore_index, reduction=reduction)
