"""Arranges a version's steps so that the host launches little and waits seldom."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence

from msgspec.structs import replace

from nox.codegen.triton import runs
from nox.codegen.triton.dim_tables import with_table
from nox.codegen.triton.look_ahead import in_rounds
from nox.limits import MAX_NESTED_LOOPS
from nox.runtime import program as P
from nox.runtime.program import Launch, Step, Version


def arrange(version: Version, device: str) -> Version:
    def lengthened(steps: Sequence[Step], loops: int = 0) -> tuple[Step, ...]:
        result: list[Step] = []
        for step in steps:
            depth = loops + isinstance(step, P.Repeat)
            inner, rounds = P.map_blocks(step, functools.partial(lengthened, loops=depth)), None
            if isinstance(inner, P.Repeat) and depth < MAX_NESTED_LOOPS:  # the rounds are one more
                inside = set(P.walk([step]))
                outside = {sym for each in P.walk(version.steps) if each not in inside for sym in P.binds(each)}
                rounds = in_rounds(inner, device, outside)
            result += rounds or [inner]
        return runs.lengthen(result, device)

    def with_tables(steps: Sequence[Step]) -> tuple[Step, ...]:
        result: list[Step] = []
        for is_own, group in itertools.groupby(steps, lambda step: P.device_of(step) == device):
            if not is_own:
                result += (P.map_blocks(step, with_tables) for step in group)
                continue
            for run, replay in runs.split(list(group)):
                has_table = any(isinstance(step, Launch) and step.kernel.table for step in P.walk(run))
                result += with_table(run, device) if replay == "at any dims" and not has_table else run
        return tuple(result)

    return replace(version, steps=with_tables(lengthened(version.steps)))
