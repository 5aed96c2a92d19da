"""Moves the work that every iteration of a Loop would repeat to just before the loop."""

from __future__ import annotations

from dataclasses import replace

from nox import symbolic as S
from nox.ir.control import Check, Loop
from nox.ir.graph import Function, Node, Region, Value
from nox.ops.primitive import Primitive
from nox.symbolic import Sym


def hoist_invariants(function: Function) -> Function:
    return replace(function, body=_hoist(function.body))


def _hoist(region: Region) -> Region:
    nodes: list[Node] = []
    for node in region.nodes:
        node = node.map_regions(_hoist)
        if isinstance(node.op, Loop):
            moved, kept = _partition(node.op)
            nodes += moved
            node = node.map_regions(lambda body, kept=kept: replace(body, nodes=tuple(kept)))  # type: ignore[misc]
        nodes.append(node)
    return replace(region, nodes=tuple(nodes))


def _partition(loop: Loop) -> tuple[list[Node], list[Node]]:
    """A node that can fail moves only if it surely runs before any effect. None moves past a check on its dims."""
    entered = S.substitute(loop.condition, {merge.symbol: merge.first for merge in loop.merges})
    may_fail_early = entered == 1 and (loop.iterations is None or S.at_most(1, loop.iterations))
    pinned: set[Value | Sym] = {*loop.body.params, loop.counter, *loop.binds, *_vouched_for(loop.counter)}
    moved: list[Node] = []
    kept: list[Node] = []
    for node in loop.body.nodes:
        may_fail_early &= not node.has_effect
        movable = isinstance(node.op, Check | Primitive) and (may_fail_early or not node.op.can_fail)
        if movable and pinned.isdisjoint(node.inputs) and pinned.isdisjoint(node.symbols):
            moved.append(node)
        else:
            kept.append(node)
            pinned.update(node.outputs, node.op.binds, node.symbols if isinstance(node.op, Check) else ())
    return moved, kept


def _vouched_for(counter: Sym) -> set[Sym]:
    """The dims of which the body knows more because an iteration is under way, and may so have needed no check.

    In a loop of `N` iterations, `x[: i + 1][0]` is `x[0]`, which exists only because `i < N`.
    """
    found: set[Sym] = set()
    last = counter.limit
    while not S.nonnegative(last) and (new := S.symbols(last) - found):
        found |= new
        last = S.ceiling(last, new.__contains__)
    return found
