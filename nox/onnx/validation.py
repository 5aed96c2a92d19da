"""Checks the control flow of a finished graph, independently of the checks that were made while it was built."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from nox import symbolic as S
from nox.graph.graph import Graph
from nox.ir.control import If, Loop
from nox.ir.graph import Node, Value


@dataclass(frozen=True)
class Validation:
    """What is wrong with a graph's control flow. It is true if nothing is."""

    errors: list[str]

    @property
    def ok(self) -> bool:
        return not self.errors

    def __bool__(self) -> bool:
        return self.ok


def validate_control_flow(graph: Graph) -> Validation:
    """Checks at every depth that branches agree, that carries keep their types and that conditions are boolean."""
    nodes = graph.builder.region([], []).walk()
    return Validation([f"{', '.join(node.origin)}: {problem}" for node in nodes for problem in _problems(node)])


def _problems(node: Node) -> Iterator[str]:
    op = node.op
    if isinstance(op, If | Loop) and not S.within(op.condition, 2):
        yield f"the condition {op.condition} is not boolean"
    if isinstance(op, If):
        yield from _differences("the then branch", op.then.results, "the else branch", op.otherwise.results)
        yield from _differences("the then branch", op.then.results, "the If", node.outputs)
    if isinstance(op, Loop):
        carries = op.body.params
        yield from _differences("the body's input", carries, "the Loop's input", node.inputs[: len(carries)])
        yield from _differences("the body's input", carries, "its output", op.body.results[: len(carries)])
        if len(op.body.results) != len(node.outputs):
            yield f"the body has {len(op.body.results)} outputs, but the Loop has {len(node.outputs)}"


def _differences(here: str, ours: Sequence[Value], there: str, theirs: Sequence[Value]) -> Iterator[str]:
    if len(ours) != len(theirs):
        yield f"{here} has {len(ours)} values, but {there} has {len(theirs)}"
    for i, (a, b) in enumerate(zip(ours, theirs)):
        if (a.rank, a.dtype, a.device) != (b.rank, b.dtype, b.device):
            yield f"value {i} is {a.type} in {here}, but {b.type} in {there}"
