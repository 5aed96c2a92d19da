"""For `debug=True`: fills a buffer with ones before its first use and after its last.

Such bytes read as NaN or -1, so a kernel that reads what it should not gives a result that cannot be overlooked.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from msgspec.structs import replace

from nox.dtypes import DataType
from nox.runtime import program as P
from nox.runtime.external import Poison
from nox.runtime.program import Buffer, Step, Version


def with_poison(version: Version) -> Version:
    total = P.mentions(version.steps)

    def fill(buffers: list[Buffer]) -> list[Step]:
        views = (P.View(buffer, DataType.UINT8, (buffer.planned_bytes,), (1,)) for buffer in buffers)
        return [P.Call(Poison(), (), (view,)) for view in views]

    def block(steps: Sequence[Step]) -> tuple[Step, ...]:
        """Only a plain step of the block that has all of a buffer's uses is sure to be its first or its last."""
        own = {buffer for buffer, count in P.mentions(steps).items() if count == total[buffer]}
        left, result = Counter({buffer: total[buffer] for buffer in own if buffer.kind == "temporary"}), []
        for step in steps:
            used = P.mentions([step])
            plain = [] if P.blocks(step) else [buffer for buffer in used if buffer in left]
            result += fill([buffer for buffer in plain if left[buffer] == total[buffer]])
            left.subtract({buffer: count for buffer, count in used.items() if buffer in left})
            inner = step if isinstance(step, P.Commit) else P.map_blocks(step, block)  # which may be repeated
            result += [inner, *fill([buffer for buffer in plain if not left[buffer]])]
        return tuple(result)

    return replace(version, steps=block(version.steps))
