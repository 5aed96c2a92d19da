"""Computes statistics of groups of channels, as in a group norm, by way of those of each channel.

With the channels innermost, a group is a few elements in each of many places, which neither vectors nor caches suit.
So all channels are reduced side by side first, and a group's result is stored for each of its channels.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from functools import partial
from itertools import takewhile

from nox import symbolic as S
from nox.ir.graph import Function, Node, Value
from nox.ops.builder import Builder
from nox.ops.elementwise import Copy, cast
from nox.ops.indexing import Pad
from nox.ops.primitive import Primitive, ViewPrimitive
from nox.ops.reduction import Reduce, reduce
from nox.ops.views import FEW_REPETITIONS, Broadcast
from nox.passes.layouts import Layouts
from nox.passes.rewrite import Match, Rule, rewrite_nodes

_LARGEST_GROUP = 128
_LEAST_PLACES = 8


def reduce_by_channel(function: Function, wide_devices: Collection[str]) -> Function:
    """On `wide_devices` the further launches would cost more than they save."""
    layouts, rules, inner_axes = Layouts(), dict[Node, Rule](), dict[Value, Sequence[int]]()
    for node in function.body.walk():
        op = node.op
        if isinstance(op, Reduce):
            if len(op.axes) > 1 and node.output.device not in wide_devices and (stages := _stages(node, op, layouts)):
                rules[node], inner_axes[node.output] = partial(_in_stages, stages), stages[-1]
        elif isinstance(op, Primitive) and (statistic := next((x for x in node.inputs if x in inner_axes), None)):
            if isinstance(op, Broadcast):
                rules[node] = partial(_for_each_channel, inner_axes[statistic])
            elif op.is_elementwise and node.output.shape == statistic.shape:
                inner_axes[node.output] = inner_axes[statistic]
    return rewrite_nodes(function, rules)


def _stages(node: Node, op: Reduce, layouts: Layouts) -> list[list[int]]:
    """The axes to reduce in turn, if in memory a kept one lies between a few reduced elements and many."""
    (x,) = node.inputs
    inside_out = [axis for axis in layouts.order(x)[::-1] if x.shape[axis] != 1]
    inner = list(takewhile(op.axes.__contains__, inside_out))
    outer = [axis for axis in inside_out[len(inner) :] if axis in op.axes]
    group, places = (S.product(x.shape[axis] for axis in axes) for axes in (inner, outer))
    if not inner or not S.at_most(group, _LARGEST_GROUP) or S.at_most(places, _LEAST_PLACES - 1):
        return []
    # One axis at a time, so that the others give the threads rows to share.
    return [*([axis] for axis in outer), inner] if _has_own_elements(x) else []


def _has_own_elements(x: Value) -> bool:
    """Not only repeated ones, as the products of a conv have. Its partial results could dwarf every other tensor."""
    pending, seen = [x], {x}
    while pending:
        value = pending.pop()
        op = value.made_by(Primitive)
        if op and op.stays_lazy and not any(_is_about_as_large(each, value) for each in value.operands):
            continue
        if not (op and (op.is_elementwise or isinstance(op, ViewPrimitive | Pad))):
            return True
        pending += {*value.operands} - seen
        seen.update(value.operands)
    return False


def _is_about_as_large(source: Value, view: Value) -> bool:
    return S.at_most(view.type.numel, FEW_REPETITIONS * source.type.numel)


def _in_stages(stages: Sequence[Sequence[int]], b: Builder, match: Match) -> Value:
    op, (x,) = match.op, match.inputs
    assert isinstance(op, Reduce)
    result = cast(b, x, x.dtype.compute)
    for axes in stages:
        result = reduce(b, op.op, result, axes)
    return cast(b, result, x.dtype)


def _for_each_channel(inner: Sequence[int], b: Builder, match: Match) -> Value:
    op, (x,) = match.op, match.inputs
    assert isinstance(op, Broadcast)
    shape = tuple(op.shape[axis] if axis in inner else n for axis, n in enumerate(x.shape))
    return b.emit(op, b.emit(Copy(), b.emit(Broadcast(shape), x)))
