"""Edits to the operands and results of a function's nodes, which are collected first and then made in one pass."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial

from nox.ir.graph import Function, Node, Value
from nox.ops.builder import Builder
from nox.ops.primitive import Primitive
from nox.passes.rewrite import Match, rewrite_nodes

Change = Callable[[Builder, Value], Value]
RESULT = -1


class Changes(defaultdict[Node, dict[int, Change]]):
    """For each node, what becomes of the operand at a place, or of its `RESULT`, and which `ops` replace its own."""

    def __init__(self) -> None:
        super().__init__(dict)
        self.ops: dict[Node, Primitive] = {}

    def applied_to(self, function: Function) -> Function:
        nodes = {**self, **self.ops}
        return rewrite_nodes(function, {node: partial(_changed, self[node], self.ops.get(node)) for node in nodes})


def _changed(changes: Mapping[int, Change], new: Primitive | None, b: Builder, match: Match) -> Value:
    op, inputs = new or match.op, match.inputs
    assert isinstance(op, Primitive)
    result = b.emit(op, *(changes[i](b, x) if i in changes else x for i, x in enumerate(inputs)))
    return changes[RESULT](b, result) if RESULT in changes else result
