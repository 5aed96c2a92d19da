"""Picking and placing by index. In torch only subscripts count a negative index from the end."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from nox import functional as F
from nox import symbolic as S
from nox.dtypes import DataType
from nox.frontends.pytorch.operators.table import aten, same_as_factory
from nox.frontends.pytorch.stand_ins import stands_in_for
from nox.functional.gradients import differentiated_as
from nox.graph.tensor import Tensor

same_as_factory("masked_select nonzero")
aten("masked_scatter")(lambda x, mask, source: F.masked_scatter(F.broadcast_tensors(x, mask)[0], mask, source))
aten("index _unsafe_index")(lambda x, indices: x.index(_keys(indices)))
aten("index_put _unsafe_index_put")(lambda x, indices, *args: x.index_put(_keys(indices), *args))
aten("repeat_interleave.Tensor")(lambda counts, output_size=None: F.arange(counts.dims[0]).repeat_interleave(counts))


@stands_in_for(torch.masked_select)
@stands_in_for(torch.Tensor.masked_select)
def _traced_masked_select(input: torch.Tensor, mask: torch.Tensor) -> Any:
    """A trace bounds the result by the size of `input`, which is too little if the mask is larger."""
    return torch.ops.aten.masked_select.default(*torch.ops.aten.broadcast_tensors.default([input, mask]))


def _keys(indices: Sequence[Tensor | None]) -> list[Tensor | None]:
    """To torch, a uint8 index is a mask."""
    return [key.cast("bool") if key is not None and key.dtype is DataType.UINT8 else key for key in indices]


def _at_least_1d(x: Any) -> Any:
    """To these operators, a tensor of rank 0 is a vector of one element."""
    return x.unsqueeze(0) if isinstance(x, Tensor) and not x.ndim else x


@aten("embedding")
def embedding(
    weight: Tensor, indices: Tensor, padding_idx: int = -1, scale_grad_by_freq: bool = False, sparse: bool = False
) -> Tensor:
    padding = None if padding_idx == -1 else padding_idx
    return F.embedding(indices, weight, padding, scale_grad_by_freq=scale_grad_by_freq, wrap=False)


@aten("gather")
def gather(x: Tensor, dim: int, index: Tensor, sparse_grad: bool = False) -> Tensor:
    if 0 in index.dims:  # it may then have any rank and type
        return F.zeros(index.dims, dtype=x.dtype)
    return F.gather(_at_least_1d(x), dim, _at_least_1d(index), wrap=False).reshape(index.dims)


@aten("index_select")
def index_select(x: Tensor, dim: int, index: Tensor) -> Tensor:
    picked = F.index_select(_at_least_1d(x), dim, index.flatten(), wrap=False)
    return picked if x.ndim else picked.reshape(())


@aten("scatter.reduce scatter.src scatter.value scatter.value_reduce")
def scatter(x: Tensor, dim: int, index: Tensor, src: Any, reduce: str | None = None) -> Tensor:
    if 0 in index.dims:
        return x
    return F.scatter(_at_least_1d(x), dim, _at_least_1d(index), src, reduce, wrap=False).reshape(x.dims)


aten("scatter_add")(lambda x, dim, index, src: scatter(x, dim, index, src, "sum"))


@aten("scatter_reduce.two")
def scatter_reduce(x: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, include_self: bool = True) -> Tensor:
    if include_self:
        return scatter(x, dim, index, src, reduce)
    if reduce == "mean":
        wide = x.dtype.compute if x.dtype.is_float else DataType.INT64
        counts = scatter(x.zeros_like(dtype=wide), dim, index, 1, "sum").clamp_min(1)
        sums = scatter_reduce(x.cast(wide), dim, index, src.cast(wide), "sum", False)
        return sums / counts if wide.is_float else sums // counts
    # Any one of the updates is as good a start for a maximum or a minimum as the identity is.
    result = scatter(scatter(x, dim, index, {"sum": 0, "prod": 1}.get(reduce, src)), dim, index, src, reduce)
    if reduce in ("sum", "prod") or not x.dtype.is_float:
        return result
    # torch counts an element that it leaves out among the equal extremes, and then drops its share of the gradient.
    left_out = F.where(x == result, F.detach(x), math.inf if reduce == "amin" else -math.inf)
    start = F.where(scatter(x.zeros_like(), dim, index, 1) == 1, left_out, x)
    return differentiated_as(result, scatter(start, dim, index, src, reduce))


# torch's decompositions of the rest accept other indices than the operators themselves do.
@aten("index_copy")
def put_slices(x: Tensor, dim: int, index: Tensor, source: Any, accumulate: bool = False, wrap: bool = False) -> Tensor:
    target: Tensor = _at_least_1d(x)
    keys = [*[None] * (dim % target.ndim), index.flatten()]
    return target.index_put(keys, source, accumulate, wrap=wrap).reshape(x.dims)


@aten("index_add")
def index_add(x: Tensor, dim: int, index: Tensor, source: Tensor, alpha: Any = 1) -> Tensor:
    return put_slices(x, dim, index, source if alpha is True or alpha == 1 else source * alpha, accumulate=True)


@aten("index_reduce")
def index_reduce(x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, include_self: bool = True) -> Tensor:
    target, source = _at_least_1d(x), _at_least_1d(source)
    spread = index.reshape(-1, *[1] * (target.ndim - 1 - dim % target.ndim)).expand(source.dims)
    return scatter_reduce(target, dim, spread, source, reduce, include_self).reshape(x.dims)


aten("take")(lambda x, index: x.flatten().index_select(0, index))


@aten("put")
def put(x: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    return x.flatten().index_put([index.flatten()], source.flatten(), accumulate).reshape(x.dims)


@aten("nonzero_static")
def nonzero_static(x: Tensor, size: Any, fill_value: int = -1) -> Tensor:
    found = x.nonzero()
    return F.cat([found, F.full((size, x.ndim), fill_value, "int64")]).narrow(0, 0, size)


@aten("embedding_renorm")
def embedding_renorm(weight: Tensor, indices: Tensor, max_norm: float, norm_type: float) -> Tensor:
    rows = weight.index([indices.flatten()])
    norms = rows.norm(norm_type, 1, True)
    return weight.index_put([indices.flatten()], F.where(norms > max_norm, rows * (max_norm / (norms + 1e-7)), rows))


@aten("index_fill.int_Scalar index_fill.int_Tensor")
def index_fill(x: Tensor, dim: int, index: Tensor, value: Any) -> Tensor:
    result = put_slices(x, dim, index, value, wrap=True)
    if not isinstance(value, Tensor) or not x.dtype.is_float:
        return result
    is_filled = put_slices(x.zeros_like(), dim, index, 1, wrap=True) == 1
    return differentiated_as(result, F.where(is_filled, value, x))  # a repeated index counts once


@aten("max_unpool2d max_unpool3d")
def max_unpool(x: Tensor, indices: Tensor, size: Sequence[Any], *stride_and_padding: Any) -> Tensor:
    planes = x.dims[: -len(size)]
    empty = F.full((*planes, S.product(size)), 0, x.dtype)
    return scatter(empty, -1, indices.flatten(len(planes)), x.flatten(len(planes))).reshape((*planes, *size))
