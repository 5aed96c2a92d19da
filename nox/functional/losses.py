"""Losses."""

from __future__ import annotations

from typing import Any

from nox.functional.arithmetic import where
from nox.functional.creation import positions
from nox.functional.gradients import differentiated_as
from nox.functional.logarithms import log_of_shifted_sum
from nox.functional.promotion import both_in_float32, in_float32, promote, typed
from nox.functional.reductions import reduce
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
    labels = _Labels(input, target, weight, ignore_index)
    return labels.reduced(-labels.picked(input) * labels.weights, reduction)


@in_float32
def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Any = None,
    *,
    ignore_index: int | None = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """`nll_loss` of the `log_softmax` over the classes. A float `target` holds the probability of each class."""
    axis = _class_axis(input)
    shifted = input - reduce("max", input, axis, True, "none")
    log_total, count = log_of_shifted_sum(shifted, axis), input.dims[axis]

    def weighted_sum(terms: Tensor) -> Tensor:
        if weight is not None:
            terms = terms * _class_weights(input, weight).reshape(count, *[1] * (input.ndim - 1 - axis))
        return terms.sum(axis)

    if target.dtype.is_float:
        shares = emit(views.conform, target.cast(input.dtype), input.dims, "the target does not fit")
        if label_smoothing:
            shares = shares * (1 - label_smoothing) + typed(label_smoothing, input.dtype, input.device) / count
        return _reduced(weighted_sum((log_total - shifted) * shares), reduction)
    labels = _Labels(input, target, weight, ignore_index)
    # Picking before subtracting spares the backward pass a sum over the classes.
    losses = (log_total.squeeze(axis) - labels.picked(shifted)) * labels.weights
    if label_smoothing:
        losses = losses * (1 - label_smoothing) + weighted_sum(log_total - shifted) * label_smoothing / count
    return labels.reduced(losses, reduction)


def _class_axis(scores: Tensor) -> int:
    return as_axis(min(scores.ndim - 1, 1), scores.ndim)


def _class_weights(scores: Tensor, weight: Any) -> Tensor:
    count = scores.dims[_class_axis(scores)]
    return emit(views.conform, promote(scores, weight)[1], (count,), "expected one weight for each class")


class _Labels:
    """The class and the weight of each sample."""

    def __init__(self, scores: Tensor, target: Tensor, weight: Any, ignore_index: int | None) -> None:
        self._axis = axis = _class_axis(scores)
        others = scores.dims[:axis] + scores.dims[axis + 1 :]
        classes = emit(views.conform, as_indices(target).cast("int64"), others, "the target does not fit")
        self._ignored = classes.zeros_like(dtype=bool) if ignore_index is None else classes == ignore_index
        self._classes = where(self._ignored, 0, classes)
        if weight is None:
            self.weights = classes.ones_like(dtype=scores.dtype)
        else:
            self.weights = index_select(_class_weights(scores, weight), 0, self._classes, wrap=False)

    def picked(self, scores: Tensor) -> Tensor:
        """Each sample's score for its class. Its gradient is elementwise and so fuses, where a scatter would not."""
        axis, classes = self._axis, self._classes.unsqueeze(self._axis)
        is_own = positions(scores.dims, axis, scores.device).cast("int32") == classes.cast("int32")
        own = gather(scores, axis, classes, wrap=False).squeeze(axis)
        return differentiated_as(own, where(is_own, scores, 0).sum(axis))

    def reduced(self, losses: Tensor, reduction: str) -> Tensor:
        losses = where(self._ignored, 0, losses)
        if reduction == "mean":
            return losses.sum() / where(self._ignored, 0, self.weights).sum()
        return _reduced(losses, reduction)
