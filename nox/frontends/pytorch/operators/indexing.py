"""Picking and placing by index. In torch only subscripts count a negative index from the end."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from nox import functional as F
from nox import symbolic as S
from nox.dtypes import DataType
from nox.errors import UnsupportedError
from nox.frontends.pytorch.operators.table import aten, same_as_factory
from nox.graph.tensor import Tensor

same_as_factory("masked_scatter masked_select nonzero")
aten("index _unsafe_index")(lambda x, indices: x.index(_keys(indices)))
aten("index_put _unsafe_index_put")(lambda x, indices, *args: x.index_put(_keys(indices), *args))
aten("gather")(lambda x, dim, index, sparse_grad=False: x.gather(dim, index, wrap=False))
aten("index_select")(lambda x, dim, index: x.index_select(dim, index.flatten(), wrap=False))
aten("embedding")(lambda weight, indices, *training_options: weight.index_select(0, indices, wrap=False))
aten("repeat_interleave.Tensor")(lambda counts, output_size=None: F.arange(counts.dims[0]).repeat_interleave(counts))


def _keys(indices: Sequence[Tensor | None]) -> list[Tensor | None]:
    """To torch, a uint8 index is a mask."""
    return [key.cast("bool") if key is not None and key.dtype is DataType.UINT8 else key for key in indices]


@aten("scatter.reduce scatter.src scatter.value scatter.value_reduce")
def scatter(x: Tensor, dim: int, index: Tensor, src: Any, reduce: str | None = None) -> Tensor:
    return x.scatter(dim, index, src, reduce, wrap=False)


aten("scatter_add")(lambda x, dim, index, src: scatter(x, dim, index, src, "sum"))


@aten("scatter_reduce.two")
def scatter_reduce(x: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, include_self: bool = True) -> Tensor:
    if include_self:
        return scatter(x, dim, index, src, reduce)
    if reduce == "mean":
        if not x.dtype.is_float:
            raise UnsupportedError("scatter_reduce has no integer mean with include_self=False; use floats")
        counts = scatter(x.zeros_like(), dim, index, 1, "sum").clamp_min(1)
        return scatter_reduce(x, dim, index, src, "sum", False) / counts
    # Any one of the updates is as good a start for a maximum or a minimum as the identity is.
    return scatter(scatter(x, dim, index, {"sum": 0, "prod": 1}.get(reduce, src)), dim, index, src, reduce)


# torch's decompositions of the rest accept other indices than the operators themselves do.
@aten("index_copy")
def put_slices(x: Tensor, dim: int, index: Tensor, source: Any, accumulate: bool = False, wrap: bool = False) -> Tensor:
    target = x if x.ndim else x.unsqueeze(0)
    keys = [*[None] * (dim % target.ndim), index.flatten()]
    return target.index_put(keys, source, accumulate, wrap=wrap).reshape(x.dims)


@aten("index_add")
def index_add(x: Tensor, dim: int, index: Tensor, source: Tensor, alpha: Any = 1) -> Tensor:
    return put_slices(x, dim, index, source if alpha is True or alpha == 1 else source * alpha, accumulate=True)


aten("index_fill.int_Scalar index_fill.int_Tensor")(partial(put_slices, wrap=True))


@aten("max_unpool2d max_unpool3d")
def max_unpool(x: Tensor, indices: Tensor, size: Sequence[Any], *stride_and_padding: Any) -> Tensor:
    planes = x.dims[: -len(size)]
    empty = F.full((*planes, S.product(size)), 0, x.dtype)
    return scatter(empty, -1, indices.flatten(len(planes)), x.flatten(len(planes))).reshape((*planes, *size))


@aten("multilabel_margin_loss_forward")
def multilabel_margin_loss(x: Tensor, target: Tensor, reduction: int) -> tuple[Tensor, Tensor]:
    """The classes end at the first -1, but torch's decomposition counts those after it too."""
    is_listed = (target == -1).cumsum(-1) == 0
    classes = F.where(is_listed, target, 0)
    is_target = scatter(is_listed.zeros_like(), -1, classes, is_listed, "amax")
    margins = (1 - x.gather(-1, classes, wrap=False).unsqueeze(-1) + x.unsqueeze(-2)).relu()
    losses = F.where(is_listed.unsqueeze(-1) & ~is_target.unsqueeze(-2), margins, 0).sum((-2, -1)) / x.dims[-1]
    return losses if reduction == 0 else losses.mean() if reduction == 1 else losses.sum(), is_target
