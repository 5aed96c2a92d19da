"""Turns dataflow control (Enter, Merge, Switch, NextIteration, Exit) back into `While` and `If` nodes with bodies.

TensorFlow 1 writes control flow in that form, and freezing a TensorFlow 2 function lowers it to that form.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence

from nox.errors import ModelError, UnsupportedError
from nox.frontends.tensorflow.structure import Ref, TFBody, TFNode, identity, needed

Nodes = dict[str, TFNode]
Guards = frozenset[tuple[Ref, int]]
"""The predicates, each with its value, under which a tensor is computed."""


def structured(
    nodes: Mapping[str, TFNode], params: Sequence[Ref], results: Sequence[Ref], effects: Sequence[str] = ()
) -> TFBody:
    """The body that computes `results` from `params` and runs `effects`, with no dataflow control left in it."""
    roots, given = [*(ref.node for ref in results), *effects], {ref.node for ref in params}
    live = needed(nodes, roots, given)
    while replacements := _outermost_loop(live) or _first_branch(live):
        live = needed(live | replacements, roots, given)
    return TFBody(tuple(params), tuple(live.values()), tuple(results))


def _outermost_loop(nodes: Nodes) -> Nodes:
    """The nodes that replace one loop, if there is any."""
    frames: dict[str, list[TFNode]] = defaultdict(list)
    users: dict[str, list[TFNode]] = defaultdict(list)
    for node in nodes.values():
        if node.op == "Enter":
            frames[node["frame_name"]].append(node)
        for source in node.sources:
            users[source].append(node)
    if not frames:
        return {}
    return max((_Frame(name, enters, users) for name, enters in frames.items()), key=len).as_while()


class _Frame:
    """A loop. Each carry runs from an Enter through a Merge and a Switch to an Exit, or on to a NextIteration."""

    def __init__(self, name: str, enters: list[TFNode], users: Mapping[str, list[TFNode]]) -> None:
        def reading(node: TFNode, op: str) -> list[TFNode]:
            return [each for each in users[node.name] if each.op == op and each.inputs[0].node == node.name]

        self.name = name
        self.constants = [enter for enter in enters if enter.get("is_constant")]
        self.starts = [enter for enter in enters if not enter.get("is_constant")]
        self.merges = [merge for enter in self.starts for merge in reading(enter, "Merge")]
        self.conditions = {
            switch.inputs[1].node
            for merge in self.merges
            for switch in reading(merge, "Switch")
            if any(reading(switch, "Exit"))
        }
        self.switches = {
            switch.name: i
            for i, merge in enumerate(self.merges)
            for switch in reading(merge, "Switch")
            if switch.inputs[1].node in self.conditions
        }
        self.exits = {n.name: i for name, i in self.switches.items() for n in users[name] if n.op == "Exit"}
        self.members: Nodes = {}
        frontier = list(enters)
        while frontier:
            node = frontier.pop()
            if node.name not in self.members and node.name not in self.exits:
                self.members[node.name] = node
                frontier += users[node.name]

    def __len__(self) -> int:
        return len(self.members)

    def as_while(self) -> Nodes:
        if len(self.conditions) != 1 or len(self.merges) != len(self.starts):
            raise ModelError(f"the loop {self.name!r} must have one LoopCond, and one Merge after each carried Enter")
        inner = dict(self.members)
        for name, node in self.members.items():
            if name in self.switches:
                inner[name] = identity(name, [node.inputs[0]] * 2, node.after)
            elif name in self.conditions:
                inner[name] = identity(name, node.inputs, node.after)
        steps = [self.members[merge.inputs[1].node] for merge in self.merges]
        inner |= {step.name: identity(step.name, step.inputs, step.after) for step in steps}
        passed = [Ref(enter.name) for enter in self.constants]
        params = [*(Ref(merge.name) for merge in self.merges), *passed]
        bodies = {
            "cond": structured(inner, params, [Ref(name) for name in self.conditions]),
            "body": structured(inner, params, [*(Ref(step.name) for step in steps), *passed]),
        }
        enters, name = [*self.starts, *self.constants], f"{self.name}/While"
        after = tuple(source for enter in enters for source in enter.after)
        loop = TFNode(name, "While", tuple(enter.inputs[0] for enter in enters), after, bodies)
        return {name: loop} | {end: identity(end, [Ref(name, i)]) for end, i in self.exits.items()}


def _first_branch(nodes: Nodes) -> Nodes:
    """The nodes that replace the first conditional of a graph with no loops, if there is any."""
    if not any(node.op == "Merge" for node in nodes.values()):
        return {}
    flow = _Guarded(nodes)
    first, (predicate, _) = next(iter(flow.choices.items()))
    # Merges of one predicate share an If, so that their branches run once, unless one of them needs another.
    merges: list[TFNode] = []
    later: set[str] = set()
    for name, node in nodes.items():
        if later.intersection(node.sources):
            later.add(name)
        elif name in flow.choices and flow.choices[name][0] == predicate and flow.guards[name] == flow.guards[first]:
            merges.append(node)
            later.add(name)
    inner = {name: node for name, node in nodes.items() if any(p == predicate for p, _ in flow.guards[name])}
    for name, node in nodes.items():
        if node.op == "Switch" and flow.predicate(node) == predicate:
            inner[name] = identity(name, [node.inputs[0]] * 2, node.after)
    sides = [[flow.choices[merge.name][1][truth] for merge in merges] for truth in (0, 1)]
    # A Merge awaits the effects of both branches, of which only those that are taken run.
    awaited = [source for merge in merges for source in merge.after]
    effects = [[source for source in awaited if (predicate, truth) in flow.guards.get(source, ())] for truth in (0, 1)]
    outside = {source for node in inner.values() for source in node.sources} - inner.keys()
    used = needed(inner, [*(ref.node for side in sides for ref in side), *effects[0], *effects[1]], outside).values()
    params = list(dict.fromkeys(ref for node in used for ref in node.inputs if ref.node in outside))
    after = [source for node in used for source in node.after if source in outside]
    inner |= {source: TFNode(source, "NoOp") for source in after}
    otherwise, then = (structured(inner, params, *branch) for branch in zip(sides, effects))
    after += [source for source in awaited if source not in effects[0] + effects[1]]
    name = f"{first}/If"
    branch = TFNode(name, "If", (predicate, *params), tuple(after), {"then_branch": then, "else_branch": otherwise})
    return {name: branch} | {merge.name: identity(merge.name, [Ref(name, i)]) for i, merge in enumerate(merges)}


class _Guarded:
    """The guards of every node, and for each Merge its predicate and what it gives when that is false and true."""

    def __init__(self, nodes: Nodes) -> None:
        self._nodes = nodes
        self.guards: dict[str, Guards] = {}
        self.choices: dict[str, tuple[Ref, tuple[Ref, Ref]]] = {}
        for name, node in nodes.items():
            incoming = [self._of(ref) for ref in node.inputs]
            if node.op == "Merge":
                self.choices[name] = self._choice(node, incoming)
                self.guards[name] = incoming[0] & incoming[1]
            else:
                self.guards[name] = frozenset().union(*incoming, *(self.guards.get(n, ()) for n in node.after))

    def predicate(self, switch: TFNode) -> Ref:
        ref = switch.inputs[1]
        while (node := self._nodes.get(ref.node)) and node.op == "Identity" and not node.after:
            ref = node.inputs[0]
        return ref

    def _of(self, ref: Ref) -> Guards:
        node, guards = self._nodes.get(ref.node), self.guards.get(ref.node, frozenset())
        return guards | {(self.predicate(node), ref.port)} if node and node.op == "Switch" else guards

    def _choice(self, merge: TFNode, incoming: list[Guards]) -> tuple[Ref, tuple[Ref, Ref]]:
        if len(incoming) == 2 and len(differing := incoming[0] - incoming[1]) == 1:
            ((predicate, truth),) = differing
            if incoming[1] - incoming[0] == {(predicate, 1 - truth)}:
                return predicate, (merge.inputs[truth], merge.inputs[1 - truth])
        raise UnsupportedError(
            f"{merge} does not join the two sides of one Switch; export a SavedModel, "
            "or freeze the function with lower_control_flow=False"
        )
