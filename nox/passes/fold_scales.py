"""Folds constant scales of each channel, such as batch norm's, into the weights of the conv or matmul before them.

What is left is at most one addition. It applies where the weights are constant, and nothing else reads them or any
value on the way.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from nox.dtypes import DataType
from nox.ir.graph import Function, Node, Value
from nox.ir.users import Users
from nox.ops import views
from nox.ops.builder import Builder
from nox.ops.conv import Conv
from nox.ops.elementwise import Cast, Map, apply
from nox.ops.linear import Matmul
from nox.passes.patterns import per_channel
from nox.passes.rewrite import Match, Rule, passing_on, rewrite_nodes
from nox.passes.transposed_weights import sharing_transposed
from nox.utils.blanks import computed, is_blank
from nox.utils.chunks import chunks

_HEADROOM = 64  # how far above the smallest normal number a channel's largest weight must stay


@dataclass(frozen=True)
class _ChannelOp:
    """A node that combines the running value, its operand at `place`, with one number for each channel."""

    node: Node
    op: str
    place: int
    numbers: torch.Tensor


def fold_scales(function: Function) -> Function:
    users, shared = Users(function), sharing_transposed(function)
    rules: dict[Node, Rule] = {}
    for node in function.body.walk():
        if isinstance(node.op, Conv) or (isinstance(node.op, Matmul) and node.output.rank == 2):
            weight = node.inputs[1]
            if weight.constant is not None and weight.constant.numel() and weight.dtype.is_float:
                rules |= _fold(node, users) if users.only(weight) and node not in shared else {}
    return rewrite_nodes(function, rules)


def _fold(node: Node, users: Users) -> dict[Node, Rule]:
    data = node.inputs[1].constant
    assert data is not None
    axis, weight_axis = (1, 0) if isinstance(node.op, Conv) else (-1, 1)
    steps = list(_steps(node.output, axis, users))
    if not any(step.op in ("mul", "div") for step in steps):
        return {}
    last = steps[-1]
    if not _ends_as(last.node.output, node.output.dtype, users):
        return {}
    scale, shift = torch.ones_like(steps[0].numbers), torch.zeros_like(steps[0].numbers)
    for step in steps:
        combine = getattr(torch, step.op)
        scale, shift = (
            combine(scale, step.numbers) if step.op in ("mul", "div") else scale,
            combine(shift, step.numbers),
        )
    weights, bias = _scaled(data, scale, weight_axis), shift.to(last.node.output.dtype.torch)
    if weights is None or not (is_blank(bias) or bias.isfinite().all()):
        return {}
    has_bias = any(step.op in ("add", "sub") for step in steps) if is_blank(bias) else bias.any()

    def scaled(b: Builder, match: Match) -> Sequence[Value]:
        x, old = match.inputs
        return match.keep(b, [x, b.constant(weights, old.device, old.name)])

    def shifted(b: Builder, match: Match) -> Value:
        x = match.inputs[last.place]
        lined_up = bias.reshape([-1 if i == axis % x.rank else 1 for i in range(x.rank)])
        return apply(b, "add", x, b.constant(lined_up, x.device)) if has_bias else x

    return {node: scaled, **{step.node: passing_on(step.place) for step in steps}, last.node: shifted}


def _scaled(data: torch.Tensor, scale: torch.Tensor, axis: int) -> torch.Tensor | None:
    """The weights times each channel's scale, rounded once, unless a channel would leave the type's range."""
    if is_blank(data) or is_blank(scale):
        return computed(("scaled", axis), [data, scale], data.shape, data.dtype)
    weights, channels = torch.empty_like(data), data.movedim(axis, 0)
    factors = scale.reshape(-1, *[1] * (data.ndim - 1))
    for chunk, factor, place in chunks(channels, factors, weights.movedim(axis, 0)):
        exact = chunk.double() * factor
        peaks = exact.abs().flatten(1).amax(1)
        underflows = ((peaks > 0) & (peaks < _HEADROOM * torch.finfo(data.dtype).tiny)).any()
        if underflows or not place.copy_(exact).isfinite().all():
            return None
    return weights


def _ends_as(value: Value, dtype: DataType, users: Users) -> bool:
    """Whether the value has this type, or is only rounded to it. A wider one may hold what the matmul cannot."""
    if value.dtype is dtype:
        return True
    node = users.only(value)
    if node is None or not (node.op == Cast(dtype) or isinstance(node.op, views.Reshape)):
        return False
    return _ends_as(node.output, dtype, users)


def _steps(value: Value, axis: int, users: Users) -> Iterator[_ChannelOp]:
    """The affine steps that follow a value. They may lie behind a widening, or reshapes that keep the channels."""
    while node := users.only(value):
        op, result = node.op, node.outputs[0] if node.outputs else value
        if isinstance(op, Map) and op.op in ("add", "sub", "mul", "div"):
            place = node.inputs.index(value)
            numbers = per_channel(node.inputs[1 - place], axis)
            if numbers is None or (place == 1 and op.op in ("sub", "div")):
                return
            yield _ChannelOp(node, op.op, place, numbers)
        elif isinstance(op, views.Reshape):
            kept = slice(2) if axis == 1 else slice(-1, None)
            if result.shape[kept] != value.shape[kept]:
                return
        elif op != Cast(value.dtype.compute):
            return
        value = result
