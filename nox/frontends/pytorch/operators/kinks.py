"""Operators whose decomposition in torch has at some points not the operator's value, or not its gradient."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from torch import fx

from nox import functional as F
from nox.dtypes import DataType
from nox.frontends.pytorch.operators.table import aten, keep_whole, with_node
from nox.functional.gradients import differentiated_as, stopped
from nox.functional.promotion import as_float, typed
from nox.functional.selection import checked
from nox.graph.tensor import Tensor

_LEAST_LOG, _LEAST_VARIANCE = -100, 1e-12  # as in torch's binary cross-entropy


def _reduced(losses: Tensor, reduction: int) -> Tensor:
    return losses.mean() if reduction == 1 else losses.sum() if reduction == 2 else losses


def _widened(x: Tensor) -> Tensor:
    return x.cast(as_float(x).dtype.compute)


def _times_logarithm(logarithm: Callable[[Tensor], Tensor], pole: int) -> Callable[..., Tensor]:
    @with_node
    def function(node: fx.Node, *operands: Any) -> Tensor:
        dtype = DataType.of(node.meta["val"].dtype).compute
        a, b = (typed(x, dtype) for x in operands)
        result = F.where(b.isnan(), math.nan, F.where(a == 0, 0, a * logarithm(b)))
        return differentiated_as(result, a * logarithm(F.where((a == 0) & (b <= pole), pole + 1, b)))

    return function


aten("xlogy xlogy.Scalar_Self xlogy.Scalar_Other")(_times_logarithm(F.log, 0))
aten("special_xlog1py special_xlog1py.self_scalar special_xlog1py.other_scalar")(_times_logarithm(F.log1p, -1))


@aten("sinc")
def sinc(x: Tensor) -> Tensor:
    angle = _widened(x) * math.pi
    divisor = stopped(angle, angle == 0)
    ratio = divisor.sin() / divisor
    return differentiated_as(F.where(angle == 0, 1, ratio), F.where(angle == 0, angle * angle / -6, ratio))


@aten("_safe_softmax")
def safe_softmax(x: Tensor, dim: int, dtype: Any = None) -> Tensor:
    is_masked = (x == -math.inf).all(dim, True)
    return F.where(is_masked, 0, stopped(x.cast(dtype or x.dtype), is_masked).softmax(dim))


@aten("binary_cross_entropy")
def binary_cross_entropy(x: Tensor, target: Tensor, weight: Tensor | None = None, reduction: int = 1) -> Tensor:
    """The gradient is `(x - target) / (x * (1 - x))`, with a least divisor, which a saturated sigmoid needs."""
    problem = "the inputs and the targets of binary cross-entropy must lie between 0 and 1"
    x, target = (checked(each, (each >= 0) & (each <= 1), problem) for each in (_widened(x), _widened(target)))
    is_saturated = x * (1 - x) < _LEAST_VARIANCE
    inner = stopped(x, is_saturated)
    losses = (target - 1) * (-inner).log1p().maximum(_LEAST_LOG) - target * inner.log().maximum(_LEAST_LOG)
    parabola = (x - F.detach(target)).square() * (0.5 / _LEAST_VARIANCE)
    losses = differentiated_as(losses, losses + F.where(is_saturated, parabola, 0))
    return _reduced(losses if weight is None else losses * weight, reduction)


@aten("multi_margin_loss")
@with_node
def multi_margin_loss(
    node: fx.Node, x: Tensor, target: Tensor, p: Any = 1, margin: Any = 1, weight: Any = None, reduction: int = 1
) -> Tensor:
    """A margin that is met exactly has no gradient."""
    scores = _widened(x if x.ndim == 2 else x.reshape(1, *x.dims or [1]))
    labels = target.flatten().unsqueeze(1)
    terms = (margin - scores.gather(1, labels, wrap=False) + scores).relu()
    terms = terms if p == 1 else terms * terms
    if weight is not None:
        terms = terms * weight.flatten().index_select(0, labels, wrap=False)
    losses = _reduced(F.where(labels == F.arange(scores.dims[1], device=x.device), 0, terms).mean(1), reduction)
    return losses if node.meta["val"].ndim else losses.reshape(())


@aten("multilabel_margin_loss_forward")
def multilabel_margin_loss(x: Tensor, target: Tensor, reduction: int = 1) -> tuple[Tensor, Tensor]:
    """The loss, and which classes are labels. A sample's labels end at its first negative one."""
    scores, labels = (each if each.ndim else each.unsqueeze(0) for each in (_widened(x), target))
    is_used, count = (labels < 0).cumsum(-1) == 0, scores.dims[-1]
    own = F.gather(scores, -1, F.where(is_used, labels, 0), wrap=False).unsqueeze(-1)
    is_label = (is_used.unsqueeze(-1) & (labels.unsqueeze(-1) == F.arange(count, device=x.device))).any(-2, True)
    terms = F.where(is_used.unsqueeze(-1) & ~is_label, (1 - own + scores.unsqueeze(-2)).relu(), 0)
    return _reduced(terms.sum((-2, -1)) / count, reduction), is_label.reshape_as(target)


keep_whole("multilabel_margin_loss", "default")  # torch's decomposition counts each unused label as class 0
aten("multilabel_margin_loss")(lambda *args, **options: multilabel_margin_loss(*args, **options)[0])
