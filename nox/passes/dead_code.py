"""Removes what no result, check or effect depends on: nodes, the outputs of an If, and the carries of a Loop."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from nox import symbolic as S
from nox.ir.control import Check, If, Loop
from nox.ir.graph import Function, Node, Region, Value
from nox.symbolic import Sym

Live = set[Value | Sym]
Pruned = dict[Node, tuple[Live, Node]]
"""What each loop was last found to need, and its form then. Needs only grow, so nested loops need not start over."""


def remove_dead_code(function: Function) -> Function:
    return replace(function, body=without_dead_code(function.body))


def without_dead_code(region: Region) -> Region:
    return _prune(region, region.params, region.results, set(), {})


def _prune(region: Region, params: Sequence[Value], results: Sequence[Value], live: Live, pruned: Pruned) -> Region:
    """The part of a region that these results, and the symbols already in `live`, need. `live` gains what it uses."""
    live.update(results, *(value.symbols for value in results))
    kept: list[Node] = []
    for node in reversed(region.nodes):
        if _must_run(node) or not live.isdisjoint((*node.outputs, *node.op.binds)):
            if isinstance(node.op, If):
                node = _prune_if(node, node.op, live, pruned)
            elif isinstance(node.op, Loop):
                node = _prune_loop(node, node.op, live, pruned)
            live.update(node.inputs, node.symbols)
            kept.append(node)
    return Region(tuple(params), tuple(reversed(kept)), tuple(results))


def _must_run(node: Node) -> bool:
    inner = (each for region in node.op.regions for each in region.walk())
    may_fail = any(isinstance(each.op, Check) and not each.op.is_known for each in inner)
    return node.has_effect or isinstance(node.op, Check) or may_fail


def _prune_if(node: Node, op: If, live: Live, pruned: Pruned) -> Node:
    used = [i for i, output in enumerate(node.outputs) if output in live]
    needed = live.intersection(op.binds).union(*(node.outputs[i].symbols for i in used))
    merges = tuple(merge for merge in op.merges if merge.symbol in needed)
    symbols = S.symbols(*(dim for merge in merges for dim in (merge.first, merge.second)))
    then, otherwise = (_prune(each, [], [each.results[i] for i in used], set(symbols), pruned) for each in op.regions)
    return node.with_regions(If(op.condition, then, otherwise, merges), [], [node.outputs[i] for i in used])


def _prune_loop(node: Node, op: Loop, live: Live, pruned: Pruned) -> Node:
    old = op.body
    inner: Live = live.intersection((*op.binds, *node.outputs)) | S.symbols(op.condition)
    if node in pruned:
        if inner <= pruned[node][0]:
            return pruned[node][1]
        inner |= pruned[node][0]
    used = [
        i for i, output in enumerate(node.outputs) if output in inner or not inner.isdisjoint(old.params[i : i + 1])
    ]
    while True:  # what one iteration needs, the iteration before must provide
        size = len(inner)
        merges = tuple(merge for merge in op.merges if merge.symbol in inner)
        inner.update(S.symbols(*(merge.second for merge in merges)), *(node.outputs[i].symbols for i in used))
        carried = [i for i in used if i < len(old.params)]
        body = _prune(old, [old.params[i] for i in carried], [old.results[i] for i in used], inner, pruned)
        used = sorted({*used, *(i for i, param in enumerate(old.params) if param in inner)})
        if len(inner) == size:
            break
    loop = replace(op, body=body, merges=merges, length=op.length if len(used) > len(carried) else 0)
    pruned[node] = inner, node.with_regions(loop, [node.inputs[i] for i in carried], [node.outputs[i] for i in used])
    return pruned[node][1]
