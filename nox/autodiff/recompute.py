"""Chooses which of the forward pass's values the backward pass keeps, and which it computes again.

Keeping a value costs its bytes, and recomputing one costs its arithmetic. The cheapest choice is a minimum cut between
the two passes. It may also move a node of the backward pass forward, if its result is smaller than what it reads.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from nox import symbolic as S
from nox.autodiff.draft import Draft, edited
from nox.ir.graph import Node, Region, Value
from nox.ops.elementwise import Cast, Map
from nox.ops.primitive import Primitive, Templated, ViewPrimitive
from nox.passes.dead_code import without_dead_code
from nox.symbolic import Dim, Sym

# Costs are in additions of one element. A multiply-add counts as two.
_BYTE_COST = 16  # so by default a float is recomputed if that takes at most 64
_MOVED_BYTE_COST = 24  # a node that moves forward also needs a pass of its own
_UNSTORED_BYTE_COST = 20  # of a value that fusion would not have stored
_SWEEP_COST = 8  # of each element that a reduction reads, or that is looked up
_ORDERING_COST = 256  # of each element of a template that states no arithmetic, such as a sort
_LAUNCH_COST = 2**14  # of a template, of a single number, and of collecting one more value in each iteration


class Split(NamedTuple):
    forward: list[Node]
    backward: Region  # it takes the draft's parameters
    kept: list[Value]  # those of its captures that the forward nodes, or their region's parameters, give


def split(
    draft: Draft,
    nodes: Sequence[Node],
    params: Sequence[Value],
    results: Sequence[Value],
    unique: Collection[Value] = (),
) -> Split:
    """Divides the work between the forward `nodes` of a region and the part of their draft that `results` need.

    The `unique` values are never computed again.
    """
    forward = edited(nodes, draft.replaced)
    places = {node: i for i, node in enumerate(forward)}
    behind = without_dead_code(draft.b.region(draft.params, results))
    late = _late(behind, {node for node in behind.nodes if draft.sources.get(node) in places})
    early = [node for node in behind.nodes if node not in late]
    makers = {value: node for node in (*forward, *early) for value in node.outputs}
    needed = [x for x in (*(x for node in late for x in node.inputs), *results) if x in makers or x in params]

    cut = _Cut(draft, forward, early, params, needed, unique)
    again = cut.solve(0, ())
    if draft.pressure and forward:
        again = cut.solve(draft.pressure, cut.checkpoints(forward, again))

    done: set[Node] = set()
    ordered: list[Node] = []
    for node in late:
        ordered += [*_missing(node.inputs, makers, again, done), node]
    backward = Region(behind.params, (*ordered, *_missing(results, makers, again, done)), behind.results)
    kept = [x for x in backward.captures if x in makers or x in params]

    following: dict[int, list[Node]] = defaultdict(list)
    for node in _missing(kept, makers, set(early), set()):  # behind the node whose checks it relies on
        places[node] = max([places[draft.sources[node]], *(places[makers[x]] for x in node.inputs if x in makers)])
        following[places[node]].append(node)
    return Split([each for i, node in enumerate(forward) for each in (node, *following[i])], backward, kept)


def _late(behind: Region, movable: Collection[Node]) -> dict[Node, None]:
    """The nodes that must stay in the backward pass, in their order."""
    found: dict[Node, None] = {}
    given: set[Value | Sym] = set(behind.params)
    for node in behind.nodes:
        is_free = node in movable and isinstance(node.op, Primitive) and given.isdisjoint((*node.inputs, *node.symbols))
        if not is_free:
            found[node] = None
            given.update(node.outputs, node.op.binds)
    return found


def _missing(
    values: Iterable[Value], makers: dict[Value, Node], among: Collection[Node], done: set[Node]
) -> Iterator[Node]:
    """The nodes `among` some that these values still need, each after those that it needs."""
    pending = [makers[x] for x in values if x in makers][::-1]
    while pending:
        if (node := pending[-1]) in done or node not in among:
            pending.pop()
        elif first := [y for x in node.inputs if (y := makers.get(x)) and y in among and y not in done]:
            pending += first[::-1]
        else:
            done.add(node)
            yield node


def _has_no_storage(node: Node) -> bool:
    return isinstance(node.op, ViewPrimitive) or (isinstance(node.op, Primitive) and node.op.is_rematerialised)


class _Cut:
    """A node on the backward side runs there. A value on that side whose node is not is kept."""

    def __init__(
        self,
        draft: Draft,
        forward: Sequence[Node],
        early: Sequence[Node],
        params: Sequence[Value],
        needed: Sequence[Value],
        unique: Collection[Value],
    ) -> None:
        self._unique = unique
        self._domain, self._params, self._needed = draft.b.context.domain, params, needed
        self._early = set(early)
        # Of the pressure. It falls, so that like layers give way one by one, from the first on.
        self._shares = {node: 1 - i / len(forward) / 2 for i, node in enumerate(forward)}
        self._shares |= {node: self._shares[draft.sources[node]] for node in early}
        self._makers = {value: node for node in self._shares for value in node.outputs}
        self._nodes = list(_missing(needed, self._makers, self._shares, set()))
        self._users: dict[Value, list[Node]] = defaultdict(list)
        for node in (node for node in forward if not isinstance(node.op, ViewPrimitive)):
            for x in dict.fromkeys(map(self._base, node.inputs)):
                self._users[x].append(node)
        self._formulas: set[Value] = set()  # of numbers and positions, such as a dropout mask
        for node in self._nodes:
            is_simple = isinstance(node.op, Primitive) and node.op.recompute_cost is not None
            if is_simple and all(x in self._formulas or x.type.numel == 1 for x in node.inputs):
                self._formulas.update(x for x in node.outputs if x.type.numel != 1)

    def _size(self, value: Value) -> int:
        return self._largest(value.type.numel) * value.dtype.itemsize

    def checkpoints(self, forward: Sequence[Node], again: Collection[Node]) -> set[Value]:
        """The values that cross a few narrow places of the forward pass, or all could be recomputed at once.

        There are so many places that they take about as much memory as what is recomputed between two of them.
        """
        live = set(self._nodes)
        nodes = [node for node in forward if node in live and not _has_no_storage(node)]
        last = {self._base(x): i for i, node in enumerate(nodes) for x in node.inputs}
        spans = {
            x: (i, last[x])
            for i, node in enumerate(nodes)
            for x in node.outputs
            if x in last and x not in self._formulas
        }
        changes = [0] * (len(nodes) + 1)
        for x, (start, end) in spans.items():
            changes[start] += self._size(x)
            changes[end] -= self._size(x)
        sizes = list(itertools.accumulate(changes))
        read = {*self._needed, *(x for node in again for x in node.inputs)}
        kept = sum(self._size(x) for x in read if x in self._makers and self._makers[x] not in again)
        least = max(min(sizes[len(nodes) // 4 : len(nodes) * 3 // 4 + 1]), 1)
        parts = min(round(math.sqrt(2 * kept / least)), len(nodes) // 2)
        ends = [round((i + 0.5) * len(nodes) / parts) for i in range(parts)]
        narrowest = [min(range(start, end), key=sizes.__getitem__) for start, end in itertools.pairwise(ends)]
        return {x for x, (start, end) in spans.items() if any(start <= at < end for at in narrowest)}

    def solve(self, pressure: float, fixed: Collection[Value]) -> set[Node]:
        """The nodes that run in the backward pass. Those of the `fixed` values never run twice."""
        import networkx  # which takes as long to import as the op library

        graph = networkx.DiGraph()
        graph.add_nodes_from(("forward", "backward"))
        graph.add_edges_from((x, "backward") for x in self._needed)  # an edge with no capacity cannot be cut
        stack_cost = _LAUNCH_COST if self._params else 0
        for x in self._params:
            graph.add_edge("forward", x, capacity=self._size(x) * _BYTE_COST + stack_cost)
        last = min((self._shares[self._makers[x]] for x in fixed), default=0)  # what follows is needed again at once
        for node in self._nodes:
            graph.add_edges_from((x, node) for x in node.inputs if x in self._makers or x in self._params)
            is_unique = any(x in self._unique for x in node.outputs)
            if _has_no_storage(node) and not is_unique:
                graph.add_edge(node, node.output)  # it has no storage, so only its operands can be kept
                continue
            if is_unique or not isinstance(node.op, Primitive) or node.output in fixed:
                graph.add_edge("forward", node)
            elif node not in self._early:
                graph.add_edge("forward", node, capacity=self._work(node, node.op))
            share = self._shares[node] if self._shares[node] >= last else 0
            per_byte = self._byte_cost(node) * (1 + pressure * share)
            for x in node.outputs:
                graph.add_edge(node, x, capacity=round(self._size(x) * per_byte) + 1 + stack_cost)
        _, (_, backward) = networkx.minimum_cut(graph, "forward", "backward")
        return {node for node in self._nodes if node in backward}

    def _byte_cost(self, node: Node) -> int:
        if node in self._early:
            return _MOVED_BYTE_COST
        users = self._users[node.output]
        is_fused = len(users) == 1 and isinstance(users[0].op, Map | Cast) and not isinstance(node.op, Templated)
        return _UNSTORED_BYTE_COST if is_fused else _BYTE_COST

    def _base(self, value: Value) -> Value:
        while value in self._makers and isinstance(self._makers[value].op, ViewPrimitive):
            value = self._makers[value].inputs[0]
        return value

    def _work(self, node: Node, op: Primitive) -> int:
        if node.output in self._formulas:
            return 0
        elements = max(self._largest(x.type.numel) for x in (node.output, *node.inputs[: not op.moves_elements]))
        if not isinstance(op, Templated):
            return _LAUNCH_COST * (elements == 1) + elements * (
                _SWEEP_COST if op.recompute_cost is None else op.recompute_cost
            )
        arithmetic = self._largest(op.multiplications([x.shape for x in node.inputs], node.output.shape))
        return _LAUNCH_COST + (2 * arithmetic + elements * _SWEEP_COST if arithmetic else elements * _ORDERING_COST)

    def _largest(self, dim: Dim) -> int:
        return min(self._domain.maximum(dim), S.UNBOUNDED)
