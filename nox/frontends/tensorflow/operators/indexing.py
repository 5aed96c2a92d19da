"""Slices, gathers, scatters, and the ops that pick by value."""

from __future__ import annotations

from nox import functional as F
from nox import symbolic as S
from nox.errors import InputError
from nox.frontends.tensorflow.operators.common import dims, ints, operator
from nox.frontends.tensorflow.structure import TFNode
from nox.functional.support import as_axis, builder
from nox.graph.tensor import Tensor


@operator("Slice")
def slice_(node: TFNode, x: Tensor, begin: Tensor, size: Tensor) -> Tensor:
    for axis, (n, start, length) in enumerate(zip(x.dims, dims(begin), dims(size), strict=True)):
        builder().require(S.ge(start, 0), f"a slice of axis {axis} begins at ", start, ", below 0", error=InputError)
        x = x.narrow(axis, start, S.select(S.eq(length, -1), n - start, length))
    return x


@operator("StridedSlice")
def strided_slice(node: TFNode, x: Tensor, begin: Tensor, end: Tensor, strides: Tensor) -> Tensor:
    """A Python subscript. Bit `i` of each mask says something about its entry `i`."""
    entries = list(zip(dims(begin), dims(end), dims(strides), strict=True))

    def is_set(mask: str, i: int) -> bool:
        return bool(node[f"{mask}_mask"] >> i & 1)

    axis = 0
    for i, (start, stop, step) in enumerate(entries):
        if is_set("ellipsis", i):
            axis = x.ndim - sum(not is_set("new_axis", later) for later in range(i + 1, len(entries)))
        elif is_set("new_axis", i):
            x, axis = x.unsqueeze(axis), axis + 1
        elif is_set("shrink_axis", i):
            x = x.select(axis, start)
        else:
            x = x.slice_axis(axis, None if is_set("begin", i) else start, None if is_set("end", i) else stop, step)
            axis += 1
    return x


@operator("Gather", "GatherV2", "ResourceGather")
def gather(node: TFNode, x: Tensor, indices: Tensor, axis: Tensor | None = None) -> Tensor:
    batch = node.get("batch_dims", 0)
    batch = batch + indices.ndim if batch < 0 else batch
    along = batch if axis is None else as_axis(ints(axis)[0], x.ndim)
    if not batch:
        return x.index_select(along, indices, wrap=False)
    samples = [F.positions(indices.dims, i, x.device) for i in range(batch)]
    picked = x.movedim(along, batch).index([*samples, indices], wrap=False)
    between = range(along - batch)  # the axes after the batch and before the one that is gathered
    return picked.movedim([indices.ndim + i for i in between], [batch + i for i in between])


@operator("GatherNd", "ResourceGatherNd")
def gather_nd(node: TFNode, x: Tensor, indices: Tensor) -> Tensor:
    return x.index(list(indices.unbind(-1)), wrap=False)


@operator("TensorScatterUpdate", "TensorScatterAdd")
def scatter_into(node: TFNode, x: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    return x.index_put(list(indices.unbind(-1)), updates, node.op == "TensorScatterAdd", wrap=False)


@operator("ScatterNd")
def scatter_nd(node: TFNode, indices: Tensor, updates: Tensor, shape: Tensor) -> Tensor:
    zeros = F.full(dims(shape), 0, updates.dtype, updates.device)
    return zeros.index_put(list(indices.unbind(-1)), updates, True, wrap=False)


@operator("OneHot")
def one_hot(node: TFNode, indices: Tensor, depth: Tensor, on: Tensor, off: Tensor) -> Tensor:
    is_hot = indices.unsqueeze(-1) == F.arange(dims(depth)[0], device=indices.device)
    return F.where(is_hot, on, off).movedim(-1, node["axis"])


@operator("TopKV2")
def top_k(node: TFNode, x: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
    values, positions = F.topk(x, dims(k)[0])
    return values, positions.cast(node.get("index_type", "int32"))


@operator("Where")
def where(node: TFNode, x: Tensor) -> Tensor:
    return x.nonzero()  # type: ignore[no-any-return]


@operator("MatrixBandPart")
def band(node: TFNode, x: Tensor, lower: Tensor, upper: Tensor) -> Tensor:
    """A negative limit keeps that whole triangle."""
    below = F.positions(x.dims[-2:], 0, x.device) - F.positions(x.dims[-2:], 1, x.device)
    return F.where(((lower < 0) | (below <= lower)) & ((upper < 0) | (-below <= upper)), x, F.zeros_like(x))
