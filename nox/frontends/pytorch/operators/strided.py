"""Operators that address a tensor's memory, and so depend on the strides that torch traced.

Only `torch.compile` guards strides, so only it uses them. It makes them itself, where a graph writes to an input that
shares memory with another.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch._prims_common import is_non_overlapping_and_dense_or_false

from nox import functional as F
from nox import symbolic as S
from nox.errors import UnsupportedError
from nox.frontends.pytorch.operators.table import op_map, with_node
from nox.graph.tensor import Tensor
from nox.symbolic import Dim


def memory_order(traced: torch.Tensor) -> list[int]:
    """The axes from the outermost in memory to the innermost."""
    strides = [n.node.hint if isinstance(n, torch.SymInt) else n for n in traced.stride()]
    return sorted(range(traced.ndim), key=lambda axis: -(strides[axis] or S.UNBOUNDED))


@with_node
def strided_view(
    node: fx.Node, x: Tensor, size: Sequence[Dim], stride: Sequence[Dim], storage_offset: Dim | None = None
) -> Tensor:
    order, places = _layout(node, size, stride, storage_offset)
    return x.permute(order).flatten().index_select(0, places, wrap=False)


@with_node
def strided_scatter(
    node: fx.Node, x: Tensor, src: Tensor, size: Sequence[Dim], stride: Sequence[Dim], storage_offset: Dim | None = None
) -> Tensor:
    order, places = _layout(node, size, stride, storage_offset)
    stored = x.permute(order)
    written = stored.flatten().index_put([places], src.cast(x.dtype), wrap=False)
    return written.reshape(stored.dims).movedim(sorted(order), order)


def _layout(node: fx.Node, size: Sequence[Dim], stride: Sequence[Dim], offset: Dim | None) -> tuple[list[int], Tensor]:
    """The memory order of the node's first operand, and the place in that order of each element of the view."""
    traced = node.all_input_nodes[0].meta["val"]
    start = traced.storage_offset()
    if not is_non_overlapping_and_dense_or_false(traced) or (offset is not None and not isinstance(start, int)):
        raise UnsupportedError("as_strided needs a tensor with no gaps or overlaps, at a fixed offset; clone it first")
    places = F.full(size, 0 if offset is None else offset - start, "int64")
    for axis, step in enumerate(stride):
        places = places + F.positions(size, axis) * step
    return memory_order(traced), places


STRIDED_OPS: dict[Any, Callable[..., Tensor]] = {
    torch.ops.aten.as_strided.default: strided_view,
    torch.ops.aten.as_strided_scatter.default: strided_scatter,
}
op_map.update({f"python.{function.__name__}": function for function in STRIDED_OPS.values()})


def allow_strided_ops(traced: fx.GraphModule) -> None:
    for node in traced.graph.nodes:
        node.target = STRIDED_OPS.get(node.target, node.target)
