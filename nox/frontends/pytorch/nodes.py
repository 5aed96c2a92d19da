"""Questions about the nodes of an FX graph, and the values that torch traced for them."""

from __future__ import annotations

import operator
from collections.abc import Hashable, Iterator
from typing import Any

import torch
from torch import fx

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


def calls(module: fx.GraphModule) -> Iterator[fx.Node]:
    """The nodes that call something, in the graph and its subgraphs."""
    for each in module.modules():
        if isinstance(each, fx.GraphModule):
            yield from (node for node in each.graph.nodes if node.op == "call_function")


def calls_and_parts(module: fx.GraphModule) -> Iterator[fx.Node]:
    """`calls`, and those of their decompositions."""
    for node in calls(module):
        yield node
        if (parts := node.meta.get("parts")) is not None:
            yield from calls_and_parts(parts)


def subgraphs(node: fx.Node) -> dict[fx.Node, fx.GraphModule]:
    """Those among the node's arguments."""
    attributes = (each for each in node.all_input_nodes if each.op == "get_attr")
    found = {each: operator.attrgetter(str(each.target))(node.graph.owning_module) for each in attributes}
    return {each: module for each, module in found.items() if isinstance(module, fx.GraphModule)}


def operands_of(node: fx.Node) -> list[fx.Node]:
    """The nodes that it reads, once each and without its subgraphs."""
    bodies = subgraphs(node)
    return [each for each in node.all_input_nodes if each not in bodies]


def traced_arguments(node: fx.Node) -> Any:
    """`(args, kwargs)` as torch traced them."""
    return fx.map_arg((node.args, node.kwargs), lambda each: each.meta.get("val"))


def signature(traced: Any) -> Hashable:
    """All that an operator can know of its arguments while it is traced. Reading it adds no guard."""
    if isinstance(traced, torch.Tensor):
        if traced.layout is not torch.strided or traced.is_nested:
            return id(traced)
        places = signature((*traced.shape, *traced.stride(), traced.storage_offset()))
        return places, traced.dtype, traced.device, traced.is_conj(), traced.is_neg(), traced.requires_grad
    if isinstance(traced, SYMBOLIC):
        return type(traced).__name__, traced.node.expr
    if isinstance(traced, list | tuple):
        return tuple(map(signature, traced))
    if isinstance(traced, dict):
        return tuple((key, signature(each)) for key, each in traced.items())
    return traced if type(traced) is int else repr(traced)  # 1, 1.0 and True differ, and so do 0.0 and -0.0


def describe(node: fx.Node, kind: str) -> str:
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values() if path]
    return f"{kind} {node.name!r}{f' of the module {paths[-1]!r}' if paths else ''}"
