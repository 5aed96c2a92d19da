"""Checks a placement against the version, sharing nothing with the planner.

The planner reasons with intervals on a line. This follows the paths of the program instead: it writes buffers into a
model of the arena, and checks at each read that nothing else has been written over them since.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence

from nox.errors import CompileError
from nox.memory.planner import Placement
from nox.memory.units import ALIGNMENT_BYTES
from nox.runtime import program as P
from nox.runtime.program import Buffer, Step, Version

_IN_ARENA = ("temporary", *P.LASTING)


def validate(version: Version, placement: Placement) -> None:
    """Raises CompileError if a buffer is misaligned, leaves the arena, or can be overwritten while it is needed."""
    ranges = {}
    for buffer in version.buffers():
        if buffer.kind in _IN_ARENA:
            start = placement.offsets[buffer]
            ranges[buffer] = start, start + placement.sizes[buffer]
            if start % ALIGNMENT_BYTES or start < 0 or ranges[buffer][1] > placement.plan.arena_bytes[buffer.device]:
                raise CompileError(f"the plan puts {buffer.name!r} at bytes {ranges[buffer]}, which is no place for it")
    lasting = {buffer for buffer in ranges if buffer.kind != "temporary"}
    arena = _Arena(ranges, P.mentions(version.steps))
    for buffer in lasting:
        arena.write(buffer)
    arena.run(version.steps)
    arena.require_intact(list(lasting))


class _Arena:
    def __init__(self, ranges: Mapping[Buffer, tuple[int, int]], mentions: Counter[Buffer]) -> None:
        self.mentions = mentions
        self.ranges = {buffer: span for buffer, span in ranges.items() if span[0] < span[1]}
        self.intact: set[Buffer] = set()  # written on some path, and overwritten on none
        self.spoiled: dict[Buffer, Buffer] = {}  # by what

    def run(self, steps: Sequence[Step]) -> None:
        for step in steps:
            for buffer in P.writes(step):
                self.write(buffer)
            self.require_intact([*P.reads(step), *P.writes(step)])
            if isinstance(step, P.Branch):
                self._either(step.then, step.otherwise)
            elif isinstance(step, P.Repeat):
                # A second iteration shows what the first leaves it. Only what no step outside mentions starts afresh.
                own = {b for b, n in P.mentions(step.body).items() if n == self.mentions[b] and b.kind == "temporary"}
                for _ in range(2):
                    before = set(self.intact), dict(self.spoiled)
                    self.run(step.body)
                    self.intact -= own
                    self.spoiled = {buffer: by for buffer, by in self.spoiled.items() if buffer not in own}
                    if before == (self.intact, self.spoiled):
                        break

    def write(self, buffer: Buffer) -> None:
        """A spoiled buffer stays so: a write may fill just a part of it."""
        if buffer in self.ranges:
            start, end = self.ranges[buffer]
            for other in list(self.intact):
                low, high = self.ranges[other]
                if other is not buffer and other.device == buffer.device and low < end and start < high:
                    self.intact.remove(other)
                    self.spoiled[other] = buffer
            if buffer not in self.spoiled:
                self.intact.add(buffer)

    def require_intact(self, buffers: Sequence[Buffer]) -> None:
        for buffer in buffers:
            if buffer in self.spoiled:
                raise CompileError(
                    f"the plan lets {self.spoiled[buffer].name!r} overwrite {buffer.name!r} while it is live"
                )

    def _either(self, first: Sequence[Step], second: Sequence[Step]) -> None:
        before = set(self.intact), dict(self.spoiled)
        self.run(first)
        (intact, spoiled), (self.intact, self.spoiled) = (self.intact, self.spoiled), before
        self.run(second)
        self.spoiled |= spoiled
        self.intact = (self.intact | intact) - set(self.spoiled)
