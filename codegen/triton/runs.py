"""Finds the runs of steps that a GPU can replay as one graph, and makes them long."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Literal

from msgspec.structs import replace

from nox import symbolic as S
from nox.runtime import program as P
from nox.runtime.cuda.graphs import LEAST_NODES
from nox.runtime.program import Step

Replay = Literal["never", "at the same dims", "at any dims"]
_LEAST_BETWEEN_CALLS = 8  # fewer launches are better left in a graph with the library calls around them


def split(steps: Sequence[Step]) -> Iterator[tuple[list[Step], Replay]]:
    """Cuts consecutive steps of one device into runs. A library's kernels are fixed to their shapes and addresses."""
    for is_fixed, group in itertools.groupby(steps, _has_fixed_addresses):
        run = list(group)
        if not is_fixed or launch_count(run) < LEAST_NODES:
            yield run, "never"
        elif not any(isinstance(step, P.Call) for step in run):
            yield run, "at any dims"
        elif not used(run):
            yield run, "at the same dims"
        else:
            stretches = (list(each) for _, each in itertools.groupby(run, lambda step: isinstance(step, P.Call)))
            for is_long, parts in itertools.groupby(stretches, _is_long):
                own = [step for part in parts for step in part]
                yield own, "at any dims" if is_long else "at the same dims" if len(own) >= LEAST_NODES else "never"


def launch_count(steps: Sequence[Step]) -> int:
    return sum(map(P.is_launch, P.walk(steps)))


def _has_fixed_addresses(step: Step) -> bool:
    """A graph can be told new addresses for our own kernels, but not for a library's."""
    return not isinstance(step, P.Call) or not any(each.is_argument for each in (*P.reads(step), *P.writes(step)))


def _is_long(stretch: Sequence[Step]) -> bool:
    return not isinstance(stretch[0], P.Call) and launch_count(stretch) >= _LEAST_BETWEEN_CALLS


def lengthen(steps: Sequence[Step], device: str) -> tuple[Step, ...]:
    """Moves checks, assignments and allocations in front of the device's earlier steps, which they would cut off."""
    done: list[Step] = []
    run: list[Step] = []
    waiting: list[Step] = []  # they move only if the run goes on
    for step in (part for each in steps for part in _separated(each, device)):
        if P.device_of(step) == device:
            if (assigned := bound(waiting)) and not assigned.isdisjoint(used(run)):
                done, run = [*done, *run], []
            done += waiting
            run.append(step)
            waiting = []
        elif is_arithmetic(step) or isinstance(step, P.Allocate):
            waiting.append(step)
        else:
            done += [*run, *waiting, step]
            run, waiting = [], []
    return (*done, *run, *waiting)


def is_arithmetic(step: Step) -> bool:
    """Whether it only computes and checks host integers."""
    return all(isinstance(each, P.Bind | P.Require | P.Branch) for each in P.walk([step]))


def _separated(step: Step, device: str) -> list[Step]:
    """A branch of launches and host arithmetic as two, of which the second can lie within a run."""
    if not isinstance(step, P.Branch):
        return [step]
    host = P.map_blocks(step, lambda block: tuple(filter(is_arithmetic, block)))
    launching = P.map_blocks(step, lambda block: tuple(itertools.filterfalse(is_arithmetic, block)))
    if P.device_of(launching) != device or not bound([host]).isdisjoint(used([launching])):
        return [step]
    return [replace(host, origin=()), launching] if any(P.blocks(host)) else [step]


def bound(steps: Sequence[Step]) -> set[S.Sym]:
    return {sym for step in P.walk(steps) for sym in P.binds(step)}


def used(steps: Sequence[Step]) -> frozenset[S.Sym]:
    return S.symbols(*(dim for step in P.walk(steps) for dim in P.dims_of(step)))
