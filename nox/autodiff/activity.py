"""Finds the values that need a gradient."""

from __future__ import annotations

from collections.abc import Iterable

from nox.ir.graph import Node, Value
from nox.ops.primitive import Primitive


def mark_varying(nodes: Iterable[Node], found: set[Value]) -> None:
    """Adds every float that is a function of those in `found`, at every depth."""
    for node in nodes:
        op = node.op
        if found.isdisjoint(node.inputs):
            continue
        for region in op.regions:
            nexts = node.inputs  # what starts a loop's carries, and then what each iteration leaves in them
            while True:
                found.update(param for param, value in zip(region.params, nexts) if value in found)
                mark_varying(region.nodes, found)
                nexts = region.results
                if all(param in found or value not in found for param, value in zip(region.params, nexts)):
                    break
            for values in (region.params, region.results):
                found.update(output for output, value in zip(node.outputs, values) if value in found)
        if not op.regions and any(x in found and passes_gradient(node, i) for i, x in enumerate(node.inputs)):
            found.update(output for output in node.outputs if output.dtype.is_float)


def passes_gradient(node: Node, operand: int) -> bool:
    return not isinstance(node.op, Primitive) or node.op.passes_gradient(operand)
