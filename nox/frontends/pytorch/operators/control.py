"""torch's higher-order operators. A subgraph arrives as a function that builds it from its operands."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from nox import functional as F
from nox.frontends.pytorch.operators.table import op_map, with_node
from nox.functional.support import as_dim, tensor
from nox.graph.control import If, Loop
from nox.graph.tensor import Tensor

Subgraph = Callable[..., list[Any]]


@with_node
def cond(node: fx.Node, predicate: Any, then: Subgraph, otherwise: Subgraph, operands: Sequence[Any]) -> list[Any]:
    branch = If(_truth(predicate))
    for opened, subgraph in ((branch.then, then), (branch.else_, otherwise)):
        with opened() as graph:
            for result in subgraph(*operands):
                graph.add_output(tensor(result))
    return _restored(branch.outputs, node)


@with_node
def while_loop(
    node: fx.Node, test: Subgraph, step: Subgraph, starts: Sequence[Any], others: Sequence[Any]
) -> list[Any]:
    loop = Loop(cond=_truth(test(*starts, *others)[0]))
    loop.init_inputs = list(map(tensor, starts))
    with loop.body() as body:
        following = step(*_restored(list(body.inputs), node), *others)
        for result in following:
            body.add_output(tensor(result))
        loop.continue_if(_truth(test(*following, *others)[0]))
    return _restored(loop.outputs, node)


def scan(step: Subgraph, starts: Sequence[Tensor], stacks: Sequence[Tensor], others: Sequence[Any]) -> list[Tensor]:
    """The last carries, and the stacks of the step's other results."""
    loop = Loop(stacks[0].dims[0])
    loop.init_inputs = list(starts)
    with loop.body() as body:
        results = step(*body.inputs, *(x[loop.iteration] for x in stacks), *others)
        for result in results[: len(starts)]:
            body.add_output(result)
        for result in results[len(starts) :]:
            loop.collect(result)
    return list(loop.outputs)


def associative_scan(combine: Subgraph, stacks: Sequence[Tensor], others: Sequence[Any]) -> list[Tensor]:
    later = scan(lambda *operands: combine(*operands) * 2, [x[0] for x in stacks], [x[1:] for x in stacks], others)
    return [F.cat([x[:1], rest]) for x, rest in zip(stacks, later[len(stacks) :])]


def _truth(predicate: Any) -> Any:
    return predicate.cast("bool") if isinstance(predicate, Tensor) else predicate


def _restored(tensors: Sequence[Tensor], node: fx.Node) -> list[Any]:
    """Only tensors pass in and out of a subgraph, so an integer travels as one."""
    return [x if isinstance(traced, torch.Tensor) else as_dim(x) for x, traced in zip(tensors, node.meta["val"])]


op_map.update({"higher_order.cond": cond, "higher_order.while_loop": while_loop})
op_map.update({"higher_order.scan": scan, "higher_order.associative_scan": associative_scan})
op_map["higher_order.map_impl"] = lambda step, stacks, others: scan(step, [], stacks, others)
op_map["higher_order.wrap_with_set_grad_enabled"] = lambda is_enabled, body, *operands: body(*operands)
# Where autocast is on, the model is traced again, which spells out its casts.
op_map["higher_order.wrap_with_autocast"] = lambda device, dtype, is_on, caches, body, *operands: body(*operands)
