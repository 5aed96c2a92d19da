"""Completes the program: each buffer gets its place, and each straight run of launches its target's schedule."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from nox.codegen.agreements import has_agreements
from nox.codegen.poison import with_poison
from nox.codegen.target import Target
from nox.memory.planner import Placement
from nox.runtime import program as P
from nox.runtime.program import Program, Step, Version
from nox.runtime.signature import Signature
from nox.utils.named import Namer


def schedule(
    name: str,
    signature: Signature,
    versions: Sequence[Version],
    placement: Placement,
    targets: Mapping[str, Target],
    debug: bool,
) -> Program:
    namer, sizes = Namer(), placement.sizes
    placed = {b: replace(b, data=None, offset_bytes=at, planned_bytes=sizes[b]) for b, at in placement.offsets.items()}

    def device_of(step: Step) -> str | None:
        device = P.device_of(step)
        return None if device and isinstance(step, P.Branch) and not targets[device].takes_branches else device

    def finished(version: Version) -> Version:
        fault_checks = (P.CheckFaults(),) if version.faults else ()

        def block(steps: Sequence[Step]) -> Iterator[Step]:
            for device, group in itertools.groupby(steps, device_of):
                run: list[Any] = list(group)
                yield from (
                    targets[device].schedule(run, namer) if device else (x for step in run for x in on_host(step))
                )

        def on_host(step: Step) -> Iterator[Step]:
            """Data that follows from a bad index is meaningless: no effect may see it, and it may never end a loop."""
            step = P.map_blocks(step, lambda inner: tuple(block(inner)))
            if isinstance(step, P.Call) and step.external.has_effect and not step.external.is_collective:
                yield from fault_checks
            is_endless = isinstance(step, P.Repeat) and step.trips is None and not has_agreements(version)
            yield P.map_blocks(step, lambda body: (*body, *fault_checks)) if is_endless else step

        version = with_poison(version.renamed(placed)) if debug else version.renamed(placed)
        for target in targets.values():
            target.begin(version, signature)
        return replace(version, steps=tuple(_checking_once(block(version.steps))))

    return Program(name, signature, tuple(map(finished, versions)), placement.plan.thread_scratch_bytes, debug)


def _checking_once(steps: Iterable[Step]) -> Iterator[Step]:
    """Of two checks in a row the second finds nothing, but would make the host wait for a GPU again."""
    for before, step in itertools.pairwise((None, *steps)):
        if step and not (isinstance(before, P.CheckFaults) and before.may_wait and isinstance(step, P.CheckFaults)):
            yield step
