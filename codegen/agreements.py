"""Lets the ranks of a split program agree wherever one of them could raise an error of its own.

Those are the places at which faults are checked: around each effect, in a loop that data ends, and before the commit.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from nox.runtime import program as P
from nox.runtime.collectives import Agreement
from nox.runtime.program import Step, Version


def add_agreements(version: Version) -> Version:
    has_commit = bool(version.steps) and isinstance(version.steps[-1], P.Commit)
    before, commit = (version.steps[:-1], version.steps[-1:]) if has_commit else (version.steps, ())
    return replace(version, steps=(*_agreeing(before), _agreement(is_last=True), *commit))


def has_agreements(version: Version) -> bool:
    return any(isinstance(step, P.Call) and isinstance(step.external, Agreement) for step in version.steps)


def effects_of(steps: Sequence[Step]) -> Iterator[object]:
    """The collectives, agreements and other effects, nested as their blocks are. All ranks must have the same."""
    for step in steps:
        inner = [list(effects_of(block)) for block in P.blocks(step)]
        if isinstance(step, P.Call) and step.external.has_effect:
            yield step.name, [str(x.dtype) for x in step.inputs]
        elif isinstance(step, P.Branch | P.Repeat | P.Commit) and any(inner):
            yield type(step).__name__, inner
        else:
            yield from (each for block in inner for each in block)


def _agreeing(steps: Sequence[Step]) -> Iterator[Step]:
    for step in steps:
        step = P.map_blocks(step, lambda block: tuple(_agreeing(block)))
        if isinstance(step, P.Call) and step.external.has_effect and not step.external.is_collective:
            yield from (_agreement(), step, _agreement())
        elif isinstance(step, P.Repeat) and (step.trips is None or step.condition != 1) and _is_on_every_rank(step):
            yield replace(step, body=(*step.body, _agreement()))
        else:
            yield step


def _is_on_every_rank(step: Step) -> bool:
    """A rank may have dropped a loop that has no effect, if its own part needs nothing of it."""
    return any(isinstance(inner, P.Call) and inner.external.has_effect for inner in P.walk([step]))


def _agreement(is_last: bool = False) -> P.Call:
    return P.Call(Agreement(is_last), (), ())
