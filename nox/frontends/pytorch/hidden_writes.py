"""Refuses the writes of a training trace that autograd does not record.

Earlier operators' gradients would read the new values in torch, and the written tensor would keep its old gradient.
"""

from __future__ import annotations

import operator
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import fx

from nox.errors import UnsupportedError
from nox.frontends.pytorch.nodes import calls, describe
from nox.frontends.pytorch.operators import name_of

_DETACHES = (torch.ops.aten.detach.default, torch.ops.aten.detach_.default)


def refuse_hidden_switches(module: fx.GraphModule) -> None:
    """Dynamo traces the branches of `torch.cond` and its like, where no operand is detached."""
    if any(name_of(node.target).endswith("set_grad_enabled") for node in calls(module)):
        raise UnsupportedError("the model uses no_grad in a branch or a loop of torch's; use detach() there")


def refuse_hidden_writes(graph: fx.Graph, parameters: Collection[fx.Node]) -> None:
    """For a graph that still has its writes. `parameters` are the placeholders that require a gradient."""
    varying = set(parameters)
    for node in graph.nodes:
        is_varying = node.target not in _DETACHES and not varying.isdisjoint(node.all_input_nodes)
        if is_varying and _holds_floats(node):
            varying.add(node)
        for written in _written_by(node):
            chain = list(_aliases(written))
            hidden = (each.args[0] for each in chain if each.target in _DETACHES)
            if chain[-1] not in parameters and not varying.isdisjoint(hidden):
                raise UnsupportedError(
                    f"{describe(node, 'the write')} changes a tensor that needs a gradient, under no_grad or through "
                    "detach() or .data; write to a clone, and for a straight-through gradient use x + (y - x).detach()"
                )
            if is_varying:
                varying.update(each for each in chain if _holds_floats(each))


def _holds_floats(node: fx.Node) -> bool:
    traced = node.meta.get("val")
    if isinstance(traced, torch.Tensor):
        return traced.is_floating_point() or traced.is_complex()
    return isinstance(traced, list | tuple)


def _written_by(node: fx.Node) -> list[fx.Node]:
    found: list[fx.Node] = []
    if isinstance(node.target, torch._ops.OpOverload) and torch.Tag.inplace_view not in node.target.tags:
        for i, each in enumerate(node.target._schema.arguments):
            if each.alias_info and each.alias_info.is_write:
                fx.map_arg(node.args[i] if i < len(node.args) else node.kwargs.get(each.name), found.append)
    return found


def _aliases(node: Any) -> Iterator[fx.Node]:
    """The node, and those whose memory it may share."""
    while isinstance(node, fx.Node):
        yield node
        if node.target is not operator.getitem and not _may_alias(node):
            return
        node = node.args[0]


def _may_alias(node: fx.Node) -> bool:
    if not isinstance(node.target, torch._ops.OpOverload) or not node.all_input_nodes:
        return False
    result, operand = (each.meta.get("val") for each in (node, node.all_input_nodes[0]))
    is_converted = isinstance(result, torch.Tensor) and result.dtype != getattr(operand, "dtype", None)
    return any(each.alias_info for each in node.target._schema.returns) and not is_converted
