"""Gives each started call its `Wait`, as late as possible, so that the kernels between the two overlap with it."""

from __future__ import annotations

from collections.abc import Sequence

from msgspec.structs import replace

from nox.runtime import program as P
from nox.runtime.program import Step, Version


def place_waits(version: Version) -> Version:
    return replace(version, steps=_with_waits(version.steps))


def _with_waits(steps: Sequence[Step]) -> tuple[Step, ...]:
    placed: list[Step] = []
    pending: list[P.Wait] = []  # oldest first, which is the order in which they are awaited
    for step in steps:
        due = max((i + 1 for i, wait in enumerate(pending) if _must_follow(step, wait)), default=0)
        placed += [*pending[:due], P.map_blocks(step, _with_waits)]
        del pending[:due]
        if isinstance(step, P.Call) and step.is_started:
            pending.append(P.Wait(tuple(P.reads(step)), tuple(P.writes(step))))
    return (*placed, *pending)


def _must_follow(step: Step, wait: P.Wait) -> bool:
    """Effects keep their order, except that several calls may be under way. No call outlasts its block."""
    if P.blocks(step) or (isinstance(step, P.Call) and step.external.has_effect and not step.is_started):
        return True
    written = set(P.writes(step))
    return not (written.isdisjoint(wait.inputs) and written.union(P.reads(step)).isdisjoint(wait.outputs))
