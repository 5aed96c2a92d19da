"""Finds the shapes at which torch gives a parameter a gradient, even one of zero. At others it skips the update."""

from __future__ import annotations

from collections.abc import Sequence

from nox import symbolic as S
from nox.autodiff.activity import passes_gradient
from nox.ir.control import If
from nox.ir.graph import Node, Value
from nox.symbolic import Dim


def conditions_of_use(nodes: Sequence[Node], results: dict[Value, Dim]) -> dict[Value, Dim]:
    """For each float that leads to these results, the condition on the dims under which it does."""
    found = dict(results)

    def note(value: Value, condition: Dim) -> None:
        if value.dtype.is_float:
            earlier = found.get(value, condition)
            found[value] = condition if earlier == condition else S.either(earlier, condition)

    for node in reversed(nodes):
        op = node.op
        for place, condition in ((i, found[x]) for i, x in enumerate(node.outputs) if x in found):
            if isinstance(op, If) and all(sym.kind == "dim" for sym in S.symbols(op.condition)):
                sides = [(op.then, condition * op.condition), (op.otherwise, condition * S.negate(op.condition))]
            else:
                sides = [(region, condition) for region in op.regions]
            for region, taken in sides:
                ends = [region.results[place], *region.results[: len(region.params)]]
                inner = conditions_of_use(region.nodes, dict.fromkeys(ends, taken))
                for value in (x for x in region.captures if x in inner):
                    note(value, inner[value])
            operands = node.inputs[: len(op.regions[0].params)] if op.regions else node.inputs
            for value in (x for i, x in enumerate(operands) if passes_gradient(node, i)):
                note(value, condition)
    return found
