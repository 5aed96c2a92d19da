"""Views, joins, padding, and picking and placing by index."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import fx

from nox import symbolic as S
from nox.api import factories as F
from nox.api.factories.support import builder
from nox.api.tensor import Tensor
from nox.dtypes import DataType
from nox.errors import UnsupportedError
from nox.frontends.pytorch.operators.table import aten, same_as_factory, with_node
from nox.frontends.pytorch.sizes import formula

same_as_factory(
    "diagonal flip masked_scatter masked_select nonzero permute pixel_shuffle pixel_unshuffle repeat "
    "scatter.reduce scatter.src scatter.value scatter.value_reduce scatter_add select.int transpose.int tril triu "
    "unfold unsqueeze view"
)
aten("_unsafe_view")(F.reshape)
aten("index _unsafe_index")(lambda x, indices: x.index(_keys(indices)))
aten("index_put _unsafe_index_put")(lambda x, indices, *args: x.index_put(_keys(indices), *args))
aten("split_with_sizes")(F.split)
aten("expand")(lambda x, size, implicit=False: x.expand(size))
aten("slice")(lambda x, dim=0, start=None, end=None, step=1: x.slice_axis(dim, start, end, step))
aten("constant_pad_nd")(lambda x, pad, value=0: x.pad(pad, "constant", value))
aten("reflection_pad1d reflection_pad2d reflection_pad3d")(lambda x, pad: x.pad(pad, "reflect"))
aten("replication_pad1d replication_pad2d replication_pad3d")(lambda x, pad: x.pad(pad, "replicate"))
aten("roll")(lambda x, shifts, dims=(): x.roll(shifts, dims or None))
aten("gather")(lambda x, dim, index, sparse_grad=False: x.gather(dim, index))
aten("index_select")(lambda x, dim, index: x.index_select(dim, index.flatten()))
aten("embedding")(lambda weight, indices, *training_options: F.embedding(indices, weight))
aten("repeat_interleave.Tensor")(lambda counts, output_size=None: F.arange(counts.dims[0]).repeat_interleave(counts))


def _keys(indices: Sequence[Tensor | None]) -> list[Tensor | None]:
    """To torch, a uint8 index is a mask."""
    return [key.cast("bool") if key is not None and key.dtype is DataType.UINT8 else key for key in indices]


@aten("cat")
def cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """An empty vector joins tensors of any rank."""
    return F.cat([x for x in tensors if x.dims != (0,)] or tensors[:1], dim)


@aten("squeeze squeeze.dim squeeze.dims")
@with_node
def squeeze(node: fx.Node, x: Tensor, dim: Any = None) -> Tensor:
    """torch keeps an axis that it does not know to be 1, and records no guard for that."""
    named = range(x.ndim) if dim is None or not x.ndim else [dim] if isinstance(dim, int) else dim
    traced = node.all_input_nodes[0].meta["val"].shape
    dropped = [axis % x.ndim for axis in named if formula(traced[axis]) == 1]
    for axis in sorted({axis % x.ndim for axis in named} - {*dropped}):
        problem = f"axis {axis} is 1 here, so torch would squeeze it, but the model was traced with the axis kept"
        builder().require(S.negate(S.eq(x.dims[axis], 1)), problem, "; squeeze only axes that are always 1")
    return x.squeeze(dropped)


@aten("slice_scatter")
def slice_scatter(x: Tensor, source: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1) -> Tensor:
    source = source.cast(x.dtype)
    if step != 1:
        return x.index_copy(dim, F.arange(x.dims[dim]).slice_axis(0, start, end, step), source)
    before = x.slice_axis(dim, 0, 0 if start is None else start)
    return F.cat([before, source, x.slice_axis(dim, before.dims[dim] + source.dims[dim])], dim)


@aten("select_scatter")
def select_scatter(x: Tensor, source: Tensor, dim: int, index: Any) -> Tensor:
    return x.index_copy(dim, F.full([1], index, "int64"), source.unsqueeze(dim % x.ndim))


@aten("scatter_reduce.two")
def scatter_reduce(x: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, include_self: bool = True) -> Tensor:
    if include_self:
        return x.scatter_reduce(dim, index, src, reduce)
    if reduce == "mean":
        if not x.dtype.is_float:
            raise UnsupportedError("scatter_reduce has no integer mean with include_self=False; use floats")
        counts = x.zeros_like().scatter_add(dim, index, 1).clamp_min(1)
        return scatter_reduce(x, dim, index, src, "sum", False) / counts
    # Any one of the updates is as good a start for a maximum or a minimum as the identity is.
    return x.scatter(dim, index, {"sum": 0, "prod": 1}.get(reduce, src)).scatter_reduce(dim, index, src, reduce)
