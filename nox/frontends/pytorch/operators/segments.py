"""Operators over runs of rows whose ends are data: embedding bags, and the experts of a mixture."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from nox import functional as F
from nox import symbolic as S
from nox.errors import InputError, UnsupportedError
from nox.frontends.pytorch.operators.table import aten, op_map
from nox.functional.gradients import differentiated_as
from nox.functional.support import as_dim, builder, value
from nox.graph.control import Loop
from nox.graph.tensor import Tensor
from nox.ops.segments import SegmentReduce


@aten("_embedding_bag _embedding_bag_forward_only embedding_bag")
def embedding_bag(
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool = False,
    mode: int = 0,
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int = -1,
) -> list[Tensor | None]:
    """An empty bag gives zeros."""
    reduce, indices = ("sum", "mean", "max")[mode], indices.flatten()
    starts = offsets[:-1] if include_last_offset else offsets
    offsets = F.cat([starts.long(), F.full([1], indices.dims[0], "int64")])
    rows, counts = weight.index_select(0, indices, wrap=False).cast(weight.dtype.compute), offsets.diff()
    if per_sample_weights is not None:
        rows = rows * per_sample_weights.reshape(indices.dims[0], 1)
    if padding_idx >= 0:
        rows = rows.masked_fill((indices == padding_idx).unsqueeze(1), -math.inf if reduce == "max" else 0)
        counts = F.segment_reduce(indices != padding_idx, offsets, "sum")
    bags, counts = F.segment_reduce(rows, offsets, "max" if reduce == "max" else "sum"), counts.unsqueeze(1)
    if reduce == "max":
        bags = differentiated_as(
            bags, Tensor.of(builder().emit(SegmentReduce("max", "first"), value(rows), value(offsets)))
        )
    return [(bags / counts if reduce == "mean" else bags).masked_fill(counts == 0, 0), None, None, None]


@aten("embedding_bag.padding_idx")
def embedding_bag_with_padding(weight: Tensor, *rest: Any) -> list[Tensor | None]:
    """Here a negative `padding_idx` counts from the end."""
    settings: list[Any] = [*rest[:-1], -1 if rest[-1] is None else rest[-1] % weight.dims[0]]
    return embedding_bag(weight, *settings)


@aten("segment_reduce")
def segment_reduce(
    data: Tensor, reduce: str, *, lengths: Any = None, offsets: Any = None, axis: int = 0, initial: Any = None, **_: Any
) -> Tensor:
    """The axes before `axis` each have offsets of their own. What lies between their runs is a segment to drop."""
    axis, offsets = axis % data.ndim, lengths.cumsum(-1).pad((1, 0)) if offsets is None else offsets
    rows, (*stack, n) = data.flatten(0, axis), data.dims[: axis + 1]
    starts = offsets.long() + (F.arange(S.product(stack)) * n).reshape(*stack, 1)
    joined = F.cat([F.zeros(1, dtype="int64"), starts.flatten(), F.full([1], rows.dims[0], "int64")])
    results = F.segment_reduce(rows, joined, "sum" if reduce == "mean" and initial is not None else reduce)
    results = results[1:].unflatten(0, offsets.dims).slice_axis(axis, 0, -1)
    if initial is None:
        return results
    if reduce == "mean":
        return F.div(results + initial, offsets.diff().clamp_min(1).unsqueeze(range(axis + 1, data.ndim)))
    combine: dict[str, Callable[..., Tensor]] = {"sum": F.add, "prod": F.mul, "max": F.clamp_min, "min": F.clamp_max}
    return combine[reduce](results, initial)


@aten("_grouped_mm")
def grouped_matmul(a: Tensor, b: Tensor, offs: Tensor | None = None, bias: Any = None, out_dtype: Any = None) -> Tensor:
    """Each matrix of a stack multiplies its own run of the other operand's rows or columns. `offs` ends the runs."""
    if bias is not None or a.ndim == b.ndim == 2:
        raise UnsupportedError("nox has no grouped matmul with a bias, or with groups along K")
    if offs is None:
        return a @ b
    return _by_expert(a, b, offs) if a.ndim == 2 else _by_expert(b.T, a.transpose(1, 2), offs).T


def _by_expert(rows: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    """A loop over the experts that have rows, so the others' weights are never read. Rows that are left give zeros."""
    total, counts = rows.dims[0], ends.pad((1, 0)).diff()
    problem = "the offsets of a grouped matmul must rise from 0 to at most its number of rows, "
    builder().require(as_dim(((counts >= 0) & (ends <= total)).all().long()), problem, total, error=InputError)
    (used,) = counts.nonzero(as_tuple=True)
    loop = Loop(used.dims[0])
    loop.init_inputs = [F.zeros((0, weights.dims[2]), dtype=rows.dtype)]
    loop.grow(0, 0, total)
    with loop.body() as body:
        (done,) = body.inputs
        expert = as_dim(used[loop.iteration])
        own = rows.narrow(0, done.dims[0], S.clamp(as_dim(counts[expert]), 0, total - done.dims[0]))
        body.add_output(F.cat([done, own @ weights[expert]]))
    (done,) = loop.outputs
    return done.pad((0, 0, 0, total - done.dims[0])).narrow(0, 0, total)


op_map["transformers.grouped_mm_fallback"] = grouped_matmul
