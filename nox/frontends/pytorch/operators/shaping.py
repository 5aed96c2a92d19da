"""Views, joins, padding, and writes through views."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import fx

from nox import functional as F
from nox import symbolic as S
from nox.dtypes import DataType
from nox.frontends.pytorch.operators.table import ModelRefused, aten, same_as_factory, with_node
from nox.frontends.pytorch.sizes import formula
from nox.functional.support import builder
from nox.graph.tensor import Tensor
from nox.ops.views import replaced

same_as_factory("diagonal flip permute pixel_shuffle pixel_unshuffle repeat select.int tril triu unsqueeze view")
aten("transpose.int")(lambda x, dim0, dim1: x.transpose(dim0, dim1) if x.ndim else x)
aten("_unsafe_view _reshape_copy reshape")(F.reshape)
aten("contiguous")(lambda x: x)
aten("split_with_sizes")(F.split)
aten("expand")(lambda x, size, implicit=False: x.expand(size))
aten("slice")(lambda x, dim=0, start=None, end=None, step=1: x.slice_axis(dim, start, end, step))
aten("constant_pad_nd")(lambda x, pad, value=0: x.pad(pad, "constant", value))
aten("reflection_pad1d reflection_pad2d reflection_pad3d")(lambda x, pad: x.pad(pad, "reflect"))
aten("replication_pad1d replication_pad2d replication_pad3d")(lambda x, pad: x.pad(pad, "replicate"))
aten("roll")(lambda x, shifts, dims=(): x.roll(shifts, dims or None))


@aten("split.Tensor unsafe_split.Tensor")
@with_node
def split(node: fx.Node, x: Tensor, size: Any, dim: int = 0) -> Any:
    """The trace guards the number of parts."""
    whole = len(node.meta["val"]) - 1
    return x.split([*[size] * whole, x.dims[dim] - size * whole], dim)


@aten("chunk unsafe_chunk")
@with_node
def chunk(node: fx.Node, x: Tensor, chunks: int, dim: int = 0) -> Any:
    return split(node, x, S.ceildiv(x.dims[dim], chunks), dim)


@aten("unfold")
def unfold(x: Tensor, dim: int, size: Any, step: int) -> Tensor:
    if not x.ndim:
        return x.flatten().narrow(0, 0, size)
    if size == 0:
        return F.zeros((*replaced(x.dims, dim, x.dims[dim] // step + 1), 0), dtype=x.dtype)
    return x.unfold(dim, size, step)


@aten("view.dtype")
def view_as_type(x: Tensor, dtype: Any) -> Tensor:
    """To another element size, the last axis grows or shrinks. The low bytes come first."""
    dtype = DataType.of(dtype)
    old, new = 8 * x.dtype.itemsize, 8 * dtype.itemsize
    if old == new:
        return x.bitcast(dtype)
    bits, shifts = x.bitcast(f"int{old}").long(), F.arange(0, max(old, new), min(old, new))
    if new < old:
        words = (bits.unsqueeze(-1) >> shifts).flatten(-2)
    else:
        words = ((bits & (1 << old) - 1).unflatten(-1, (-1, new // old)) << shifts).sum(-1)
    return words.cast(f"int{new}").bitcast(dtype)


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


@aten("diagonal_scatter")
def diagonal_scatter(x: Tensor, source: Tensor, offset: Any = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    steps = F.arange(source.dims[-1])
    rows, columns = steps + S.maximum(-offset, 0), steps + S.maximum(offset, 0)
    matrices = x.movedim((dim1, dim2), (-2, -1))
    written = matrices.index_put([*[None] * (x.ndim - 2), rows, columns], source.cast(x.dtype))
    return written.movedim((-2, -1), (dim1, dim2))


def written_windows(windows: Tensor, shape: Sequence[Any], dim: int, size: Any, step: Any) -> Tensor:
    """torch traces a write through `unfold` as this, which would zero the elements that are in no window."""
    if step != size or windows.dims[dim % len(shape)] * size != shape[dim]:
        raise ModelRefused("the model writes through unfold, whose windows may overlap or leave gaps; use slices")
    return windows.movedim(-1, dim % len(shape) + 1).reshape(shape)
