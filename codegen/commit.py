"""Puts the updates in place of state, and all that follows from them, behind every step that can fail."""

from __future__ import annotations

import graphlib
import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from nox import symbolic as S
from nox.errors import UnsupportedError
from nox.ir.graph import Function, Node, Region, Value
from nox.ops.elementwise import Cast, Map
from nox.ops.primitive import ViewPrimitive
from nox.runtime import program as P
from nox.runtime.program import Buffer, Step, Version

_GROUP = "the process group"  # which each collective writes, so that they keep their order


def computed_before_updates(function: Function) -> set[Value]:
    """What reads the old value of such a state and is used after the update. Fusion must not put it off until then."""
    body, count = function.body, len(function.state_names)
    states = zip(function.state_names, body.params[-count:], body.results[-count:])
    updates = {old: new for name, old, new in states if name in function.updated_in_place}
    earlier = list(
        itertools.takewhile(lambda node: {*updates.values()}.isdisjoint(node.outputs), body.nodes if updates else ())
    )
    leading, reading = set(updates.values()), set(updates)
    for node in reversed(body.nodes if updates else ()):
        leading.update(() if leading.isdisjoint(node.outputs) else node.inputs)
    for node in earlier:
        reading.update(() if reading.isdisjoint(node.inputs) else node.outputs)
    needed = reading & {*body.results, *(x for node in body.nodes[len(earlier) :] for x in node.inputs)}
    return {value.behind(ViewPrimitive) for value in needed} - leading - updates.keys()


def in_order_of_writing(function: Function, places: Sequence[int]) -> list[int]:
    """These states, with each that is updated in place after those whose next value reads it, if that is possible."""
    body, count = function.body, len(function.state_names)
    if not function.updated_in_place:
        return list(places)
    olds, news = body.params[-count:], body.results[-count:]
    updated = [i for i in places if function.state_names[i] in function.updated_in_place]
    sources: dict[Value, set[int]] = {olds[i]: {i} for i in updated}
    for node in body.nodes:
        read = set[int]().union(*(sources.get(x, ()) for x in node.inputs))
        sources.update(dict.fromkeys(node.outputs, read))
    sorter = graphlib.TopologicalSorter[int](dict.fromkeys(places, ()))
    for reader in places:
        for i in sorted(sources.get(news[reader], set()) - {reader}):
            sorter.add(i, reader)
    try:
        return list(sorter.static_order())
    except graphlib.CycleError:
        return list(places)


def with_updates_in_position(body: Region, updates: Sequence[Value]) -> tuple[Region, dict[Node, Node]]:
    """Moves the copies that give these values up from the end, so that what each needs is freed early.

    Those with elementwise work in common, as a parameter and its moments have, share the kernel of the last of them.
    Also returns that last one for each of the others.
    """
    copies = {value.producer: None for value in updates if value.producer}
    others = [node for node in body.nodes if node not in copies]
    places = {value: i for i, node in enumerate(others) for value in node.outputs}
    families: dict[Value, list[Node]] = {}  # by each value that they compute
    for copy in copies:
        family, cone, pending = [copy], set[Value](), list(copy.inputs)
        while pending:
            if (value := pending.pop()) in places and value not in cone and not value.made_by(ViewPrimitive):
                cone.add(value)
                pending += value.operands if value.made_by(Map) or value.made_by(Cast) else ()
        for related in {id(each): each for value in cone if (each := families.get(value))}.values():
            family[:0] = related
            cone.update(value for value, each in families.items() if each is related)
        families.update(dict.fromkeys((*cone, copy.output), family))
    following: dict[int, list[Node]] = defaultdict(list)
    joining: dict[Node, Node] = {}
    for family in (families[copy.output] for copy in copies if families[copy.output][-1] is copy):
        following[max(places.get(copy.inputs[0], len(others) - 1) for copy in family)] += family
        joining.update(dict.fromkeys(family[:-1], family[-1]))
    nodes = (*following[-1], *(each for i, node in enumerate(others) for each in (node, *following[i])))
    return Region(body.params, nodes, body.results), joining


def postpone_updates(version: Version) -> Version:
    """Moves the step that makes a state's next value, and what follows from it, behind the last that reads the old."""
    steps = list(version.steps)
    copies = [
        x for x in steps if isinstance(x, P.Launch) and x.buffers[-1].is_updated_in_place and x.kernel.slots[-1].written
    ]
    if not copies:
        return version
    reads, writes = {x: _reads(x, version) for x in steps}, {x: _writes(x) for x in steps}
    for following, state in (copy.buffers for copy in copies):
        first = next(i for i, step in enumerate(steps) if following in writes[step])
        last = max((i for i, step in enumerate(steps) if state in reads[step]), default=first)
        moved, stayed = [steps[first]], list[Step]()
        used, changed = set(reads[steps[first]]), set(writes[steps[first]])
        for step in steps[first + 1 : last + 1]:
            if changed.isdisjoint(reads[step]) and writes[step].isdisjoint(used) and writes[step].isdisjoint(changed):
                stayed.append(step)
            else:
                moved.append(step)
                used |= reads[step]
                changed |= writes[step]
        if last > first and all(isinstance(step, P.Launch) for step in moved):
            steps[first : last + 1] = [*stayed, *moved]
    return replace(version, steps=tuple(steps))


def commit_updates(version: Version, may_copy: bool) -> Version:
    """It comes after `coalesce`, which has merged the next value of each such state into the state where it could."""
    updated = {buffer for buffer in version.state if buffer.is_updated_in_place}
    starts = (i for i, step in enumerate(version.steps) if _is_late(step) or not updated.isdisjoint(_writes(step)))
    first = next(starts, None)
    if first is None:
        return version
    steps = list(version.steps)
    late = list(steps.pop().steps) if isinstance(steps[-1], P.Commit) else []  # type: ignore[union-attr]
    early: list[Step] = []
    # What the early steps use, and what they change. The state's new shapes are needed before the commit.
    used: set[Any] = {*S.symbols(*(dim for shape in version.state_shapes for dim in shape))}
    changed: set[Any] = set()
    for step in reversed(steps[first:]):
        reads, writes = _reads(step, version), _writes(step)
        state = next(iter(writes & updated), None)
        if (
            state
            and not may_copy
            and isinstance(step, P.Launch)
            and step.kernel.copied is not None
            and P.reads(step)[0].kind == "temporary"
        ):
            raise _refusal(state, "its old value is still needed once the new one is being written")
        if not any(map(_can_fail, P.walk([step]))) and writes.isdisjoint(used | changed) and reads.isdisjoint(changed):
            late.insert(0, step)
        elif state:
            raise _refusal(state, "a check, an index from data or a custom op depends on its new value")
        elif _is_late(step):  # the other ranks may have it in their commits
            raise _refusal(next(iter(updated)), "a step that can fail depends on a collective behind the update")
        else:
            early.insert(0, step)
            used, changed = used | reads, changed | writes
    return replace(version, steps=(*steps[:first], *early, P.Commit(tuple(late), is_repeatable=False)))


def _reads(outer: Step, version: Version) -> set[Any]:
    """The buffers and the host integers."""
    steps = list(P.walk([outer]))
    checks_faults = any(isinstance(step, P.CheckFaults) for step in steps)
    faults = [each.buffer for each in version.faults] if checks_faults else []
    return {*faults, *(item for step in steps for item in (*P.reads(step), *S.symbols(*P.dims_of(step))))}


def _writes(outer: Step) -> set[Any]:
    steps = list(P.walk([outer]))
    group = [_GROUP for step in steps if isinstance(step, P.Call) and step.external.is_collective]
    return {*group, *(item for step in steps for item in (*P.writes(step), *P.binds(step)))}


def _is_late(outer: Step) -> bool:
    return any(isinstance(step, P.Call) and step.external.is_late for step in P.walk([outer]))


def _can_fail(step: Step) -> bool:
    """An endless loop counts, because Ctrl-C waits for the commit."""
    if isinstance(step, P.Call):
        return step.external.has_effect and not step.external.is_late
    return isinstance(step, P.Require | P.CheckFaults | P.Allocate) or (
        isinstance(step, P.Repeat) and step.trips is None
    )


def _refusal(state: Buffer, reason: str) -> UnsupportedError:
    return UnsupportedError(
        f"the state {state.name!r} cannot be updated in place: {reason}; use set_state, which copies"
    )
