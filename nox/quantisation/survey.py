"""Finds the weights of a function: the constants that matmuls and convs multiply by, and embedding tables."""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import dataclass, field

import torch

from nox.dtypes import DataType
from nox.ir.graph import Function, Node, Value
from nox.ops import views
from nox.ops.builder import Builder
from nox.ops.conv import Conv
from nox.ops.elementwise import Cast, unbroadcast
from nox.ops.indexing import Gather
from nox.ops.linear import Matmul, matmul
from nox.ops.primitive import ViewPrimitive
from nox.ops.quantised import Dequantize
from nox.ops.widen import stored
from nox.passes.rewrite import Match, rewrite_nodes

_LEAST_ELEMENTS, _LEAST_K = 256, 8  # below these, the scales eat up the gain
_LEAST_PEAKS = 4
_LEAST_TABLE_ELEMENTS, _LEAST_ROW = 4096, 16


@dataclass(frozen=True)
class Use:
    """A matmul, a conv or a lookup, and its weight."""

    node: Node
    user: Node  # of the constant itself: the node, or a view on the way to it
    weight: Value
    axis: int  # of the weight: a matmul's K, a conv's input channels, or the rows of a table
    taps: tuple[int, ...] = ()  # its other axes that are summed over

    @property
    def is_matmul(self) -> bool:
        """A conv counts as a matmul too."""
        return not isinstance(self.node.op, Gather)

    @property
    def data(self) -> torch.Tensor:
        data = stored(self.weight)
        assert data is not None
        return data


@dataclass
class Survey:
    uses: list[Use] = field(default_factory=list)
    left: dict[Node, str] = field(default_factory=dict)  # in float, and why


def is_among(node: Node, names: Collection[str]) -> bool:
    return any(name in names for name in node.origin)


def survey(function: Function, skip: Collection[str]) -> Survey:
    """Matmuls come before lookups, so that a table which is also a matmul's weight is rounded to suit that."""
    found = Survey()
    for node in sorted(function.body.walk(), key=lambda node: isinstance(node.op, Gather)):
        if isinstance(node.op, Matmul | Conv) and node.output.dtype.is_float:
            use = _weight_of(node, 1)
        elif not (use := _table_of(node)):
            continue
        reason = "named in skip" if is_among(node, skip) else _refusal(use) if use else _why_no_weight(node)
        if reason:
            found.left[node] = reason
        elif use:
            found.uses.append(use)
    return found


def with_weights_on_the_right(function: Function, skip: Collection[str]) -> Function:
    """Turns `W @ x` into `(x.T @ W.T).T`, since back ends look for weights in the second operand."""

    def swapped(b: Builder, match: Match) -> Value:
        w, x = (views.move_axis(b, each, -1, -2) for each in (unbroadcast(match.inputs[0]), match.inputs[1]))
        return views.move_axis(b, matmul(b, x, w), -1, -2)

    matmuls = (node for node in function.body.walk() if isinstance(node.op, Matmul) and not is_among(node, skip))
    uses = (_weight_of(node, 0) for node in matmuls if node.output.dtype.is_float and not _weight_of(node, 1))
    return rewrite_nodes(function, {use.node: swapped for use in uses if use and not _refusal(use)})


def _weight_of(node: Node, place: int) -> Use | None:
    """The constant may lie behind views that folding had to leave, as when a Loop takes one layer of a stack."""
    value, user = node.inputs[place], node
    axes = list(range(1, value.rank)) if isinstance(node.op, Conv) else [value.rank - 1 - place]
    while stored(value) is None:
        view = value.made_by(ViewPrimitive)
        if isinstance(view, views.Transpose):
            axes = [view.axes[axis] for axis in axes]
        elif isinstance(view, views.Reshape):
            runs = views.matching_runs(value.operands[0].shape, view.shape)
            kept = {new[0]: old[0] for old, new in runs if len(old) == len(new) == 1}
            if axes[0] not in kept:
                return None
            axes = [kept[axis] for axis in axes if axis in kept]
        elif not isinstance(view, views.Slice | views.Broadcast):
            return None
        value, user = value.operands[0], value.producer or user
    return Use(node, user, value, axes[0], tuple(axes[1:]))


def _table_of(node: Node) -> Use | None:
    if not isinstance(node.op, Gather) or (data := stored(node.inputs[0])) is None or not data.is_floating_point():
        return None
    if data.ndim != 2 or node.op.sources.count(None) != 1:
        return None
    axis = 1 - node.op.sources.index(None)
    is_large = data.numel() >= _LEAST_TABLE_ELEMENTS and data.shape[axis] >= _LEAST_ROW
    return Use(node, node, node.inputs[0], axis) if is_large else None


def _refusal(use: Use) -> str | None:
    op, data = use.node.op, use.data
    if isinstance(op, Conv) and op.groups > 1 and data.shape[use.axis] == 1:
        return "a depthwise conv, which would lose much and gain little"
    if data.numel() < _LEAST_ELEMENTS or math.prod(data.shape[axis] for axis in (use.axis, *use.taps)) < _LEAST_K:
        return "too small to gain"
    if use.weight.dtype is DataType.FLOAT64:
        return "float64"
    peak = max(abs(float(data.amin())), abs(float(data.amax())))  # `min` would copy a transposed weight
    if not math.isfinite(peak):
        return "its weights are not all finite"
    # Among 16-bit numbers, the peak of learned weights is often 1 by chance. A table of sines reaches it many times.
    is_table = peak == 1 and int((data.abs() == 1).sum()) >= _LEAST_PEAKS
    if is_table or not any(part.frac().any() for part in data.chunk(16)):
        return "whole numbers or a peak of exactly 1: a mask, a selection or sines rather than learned weights"
    return None


def _why_no_weight(node: Node) -> str:
    if any(value.behind(ViewPrimitive, Cast).made_by(Dequantize) for value in node.inputs):
        return "already quantised"
    use = _weight_of(node, 0) if isinstance(node.op, Matmul) else None
    return (use and _refusal(use)) or "it has no constant weights"
