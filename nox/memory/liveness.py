"""When each buffer of the arena is live, on the line of steps as they are printed."""

from __future__ import annotations

from collections.abc import Sequence

from nox.runtime import program as P
from nox.runtime.program import Buffer, Step, Version


def lifetimes(version: Version) -> dict[Buffer, tuple[int, int]]:
    """Half-open intervals of steps.

    The branches of an If follow each other on the line, so they share their workspace. A loop's body reuses its own,
    and a buffer that is also used outside the loop is live throughout it.
    """
    spans: dict[Buffer, tuple[int, int]] = {}
    loops: list[tuple[int, int]] = []  # inner ones first

    def visit(steps: Sequence[Step], time: int) -> int:
        for step in steps:
            start = time
            for buffer in (*P.reads(step), *P.writes(step)):
                spans[buffer] = spans.get(buffer, (time,))[0], time + 1
            time += isinstance(step, P.Launch | P.Call | P.Wait | P.Fetch)
            for block in P.blocks(step):
                time = visit(block, time)
            if isinstance(step, P.Repeat):
                loops.append((start, time))
        return time

    end = max(visit(version.steps, 0), 1)
    found = {buffer: (0, end) for buffer in version.buffers() if buffer.kind in P.LASTING}
    for buffer, (first, last) in spans.items():
        if buffer.kind == "temporary":
            for start, stop in loops:
                if first < stop and start < last and (first < start or stop < last):
                    first, last = min(first, start), max(last, stop)
            found[buffer] = first, last
    return found
