"""The user's control edges, and the order of custom ops that follows from them.

Some ops emit no node: those that do nothing, repeat an earlier op, or are an If that the domain decides. A chain of
edges through such an op would break in the IR, so the order of custom ops is worked out on the user's graph instead.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator

from nox.graph.custom_op import Op
from nox.graph.graph import Graph
from nox.ops.external import Custom
from nox.passes.control_edges import Path, Place, regions_within

Event = tuple[int, str]
"""The start or the end of an op, by its id, since a user's op need not be hashable."""

Waits = dict[Event, list[tuple[Event, bool]]]
"""The events that each one follows, and whether a control edge says so."""


def placed_edges(graph: Graph) -> list[tuple[Place, Place]]:
    if not graph.control_edges:
        return []
    body = graph.builder.region([], [])
    owners = (getattr(node.op.external, "op", None) for node in body.walk() if isinstance(node.op, Custom))
    custom = [op for op in owners if isinstance(op, Op)]
    waits, ends = _waits(graph) if custom else {}, {_end(op): op for op in custom}
    implied = [(ends[event], op) for op in custom for event in _ordered_before(op, waits) if event in ends]
    paths = dict(_paths(graph, (), {path for path, _ in regions_within(body)}))

    def place(op: Op) -> Place:
        return paths.get(id(op), ()), op.name

    return list(dict.fromkeys((place(before), place(after)) for before, after in [*graph.control_edges, *implied]))


def _paths(graph: Graph, path: Path, existing: Collection[Path]) -> Iterator[tuple[int, Path]]:
    """Where the nodes of each op lie, by its id. Those of a subgraph that has no region lie in its parent's."""
    for op in graph.ops:
        yield id(op), path
        for role, part in op.subgraphs.items():
            inner = (*path, (op.name, int(role == "else")))
            yield from _paths(part, inner if inner in existing else path, existing)


def _start(op: Op) -> Event:
    return id(op), "start"


def _end(op: Op) -> Event:
    return id(op), "end"


def _waits(graph: Graph) -> Waits:
    waits: Waits = defaultdict(list)
    for op in (op for part in graph.walk() for op in part.ops):
        waits[_start(op)] += [(_end(x.producer), False) for x in op.inputs if x.producer]
        waits[_end(op)].append((_start(op), False))
        for part in op.subgraphs.values():
            waits[_end(op)] += [(_end(x.producer), False) for x in part.outputs if x.producer]
            for inner in part.ops:
                waits[_start(inner)].append((_start(op), False))
                waits[_end(op)].append((_end(inner), False))
    for before, after in graph.control_edges:
        waits[_start(after)].append((_end(before), True))
    return waits


def _ordered_before(op: Op, waits: Waits) -> Iterator[Event]:
    """The events from which a path with a control edge in it leads to this op."""
    pending = [(_start(op), False)]
    seen = set(pending)
    while pending:
        event, is_past_edge = pending.pop()
        if is_past_edge:
            yield event
        for earlier, is_edge in waits.get(event, ()):
            if (step := (earlier, is_past_edge or is_edge)) not in seen:
                seen.add(step)
                pending.append(step)
