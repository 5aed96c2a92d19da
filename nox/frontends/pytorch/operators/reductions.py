"""Reductions, scans and sorting."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from nox import functional as F
from nox import symbolic as S
from nox.errors import InputError
from nox.frontends.pytorch.operators.table import aten, same_as_factory
from nox.functional.support import as_axes, builder
from nox.graph.tensor import Tensor

same_as_factory(
    "all all.dim all.dims any any.dim any.dims argmax argmin cumprod cumsum max.dim min.dim prod prod.dim_int sort "
    "topk cummax cummin kthvalue logcumsumexp median median.dim mode nanmedian nanmedian.dim "
    "quantile quantile.scalar nanquantile nanquantile.scalar"
)
aten("_logcumsumexp")(F.logcumsumexp)
aten("_is_all_true")(F.all)
aten("_is_any_true")(F.any)
aten("_cdist_forward")(lambda a, b, p, compute_mode: F.cdist(a, b, p))
aten("_pdist_forward")(F.pdist)
aten("sort.stable")(lambda x, stable=None, dim=-1, descending=False: x.sort(dim, descending))
aten("_softmax")(lambda x, dim, half_to_float: (x.cast("float32") if half_to_float else x).softmax(dim))
aten("_log_softmax")(lambda x, dim, half_to_float: (x.cast("float32") if half_to_float else x).log_softmax(dim))
aten("bucketize")(lambda x, boundaries, out_int32=False, right=False: F.bucketize(x, boundaries, right=right))


def _axes(dim: Any) -> Any:
    """In ATen an empty list names all axes."""
    return dim if isinstance(dim, int) else dim or None


def _over_axes(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, dim=None, keepdim=False, **options: function(x, _axes(dim), keepdim=keepdim, **options)


def _non_empty(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """torch refuses the maximum or minimum of an empty axis, for which the factories give the type's limit."""

    def reduce(x: Tensor, dim: Any, keepdim: bool) -> Tensor:
        if not x.ndim:
            return x
        count = S.product(x.dims[axis] for axis in as_axes(dim, x.ndim))
        builder().require(S.ge(count, 1), "there are no elements to take the extreme of", error=InputError)
        return function(x, dim, keepdim)

    return reduce


aten("sum sum.dim_IntList")(_over_axes(F.sum))
aten("mean mean.dim")(_over_axes(F.mean))
aten("amax max")(_over_axes(_non_empty(F.amax)))
aten("amin min")(_over_axes(_non_empty(F.amin)))
aten("logsumexp")(_over_axes(F.logsumexp))
aten("var.correction")(_over_axes(F.var))
aten("std.correction")(_over_axes(F.std))


@aten("var_mean.correction")
def var_mean(x: Tensor, dim: Any = None, correction: Any = None, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    return x.var(_axes(dim), keepdim=keepdim, correction=correction), x.mean(_axes(dim), keepdim)


@aten("std_mean.correction")
def std_mean(x: Tensor, dim: Any = None, correction: Any = None, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    return x.std(_axes(dim), keepdim=keepdim, correction=correction), x.mean(_axes(dim), keepdim)


@aten("linalg_vector_norm")
def vector_norm(x: Tensor, ord: float = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    return x.cast(dtype or x.dtype).norm(ord, _axes(dim), keepdim)


@aten("searchsorted")
def searchsorted(
    edges: Tensor, x: Any, out_int32: bool = False, right: bool = False, side: Any = None, sorter: Any = None
) -> Tensor:
    return F.searchsorted(edges, x, right=right, side=side, sorter=sorter)
