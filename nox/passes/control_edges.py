"""Reorders nodes so that the user's control edges hold. Later passes never reorder what has an effect."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from nox.errors import ModelError
from nox.ir.control import Check
from nox.ir.graph import Node, Region, Value
from nox.symbolic import Sym

Path = tuple[tuple[str, int], ...]
"""The way to a region: the name of each If or Loop around it, and which of its regions is entered."""

Place = tuple[Path, str]
"""An op. Its name is unique only within its own graph."""


def regions_within(region: Region, path: Path = ()) -> Iterator[tuple[Path, Region]]:
    """The region and all that it holds, at every depth."""
    yield path, region
    for node in region.nodes:
        for way, inner in zip(_paths_into(node, path), node.op.regions):
            yield from regions_within(inner, way)


def _paths_into(node: Node, path: Path) -> list[Path]:
    return [(*path, (next(iter(node.origin), ""), i)) for i in range(len(node.op.regions))]


def respect_edges(region: Region, edges: Sequence[tuple[Place, Place]], path: Path = ()) -> Region:
    """An op that lies in a subgraph stands, seen from outside, for its whole If or Loop."""
    if not edges:
        return region
    nodes = []
    covering: dict[Place, set[int]] = defaultdict(set)
    for i, node in enumerate(region.nodes):
        ways = iter(_paths_into(node, path))
        nodes.append(node.map_regions(lambda inner, ways=ways: respect_edges(inner, edges, next(ways))))  # type: ignore[misc]
        for way, part in regions_within(Region((), (node,), ()), path):
            for name in (name for each in part.nodes for name in each.origin):
                covering[way, name].add(i)
    waits_for = _dependences(nodes)
    for before, after in edges:
        for i in covering[after]:
            waits_for[i] |= covering[before] - covering[after]

    followers: dict[int, list[int]] = defaultdict(list)
    for i, earlier in enumerate(waits_for):
        for j in earlier:
            followers[j].append(i)
    ready, order = [i for i, earlier in enumerate(waits_for) if not earlier], []
    while ready:
        order.append(heapq.heappop(ready))
        for i in followers[order[-1]]:
            waits_for[i].remove(order[-1])
            if not waits_for[i]:
                heapq.heappush(ready, i)
    if len(order) < len(nodes):
        stuck = {place for place, held in covering.items() if any(waits_for[i] for i in held)}
        culprits = ", ".join(f"{a[1]!r} before {b[1]!r}" for a, b in edges if a in stuck and b in stuck)
        raise ModelError(f"the control edges ({culprits}) form a cycle with each other or with the flow of data")
    return replace(region, nodes=tuple(nodes[i] for i in order))


def _dependences(nodes: Sequence[Node]) -> list[set[int]]:
    """For each node, those that make its operands, and those that bind or check its symbols."""
    sources: dict[Value | Sym, set[int]] = defaultdict(set)
    found = []
    for i, node in enumerate(nodes):
        needs: list[Value | Sym] = [*node.inputs, *node.symbols]
        gives: list[Value | Sym] = [*node.outputs, *node.op.binds]
        found.append(set[int]().union(*(sources[item] for item in needs)))
        for item in [*gives, *node.symbols] if isinstance(node.op, Check) else gives:
            sources[item].add(i)
    return found
