"""The packing problem in the form that the heuristics and the search share, and the budget that bounds them."""

from __future__ import annotations

import time
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]


@dataclass(frozen=True)
class Problem:
    """Buffer `i` takes `size[i] > 0` units in the sections `first[i] <= s < end[i]`.

    A section is a largest set of buffers that are live together. No other moment adds a constraint.
    """

    first: Ints
    end: Ints
    size: Ints

    @staticmethod
    def from_lifetimes(lifetimes: Sequence[tuple[int, int]], sizes: Sequence[int]) -> Problem:
        """Number the sections: each ends at the first death that follows a birth."""
        closings: list[int] = []
        for lower, upper in sorted(lifetimes, key=lambda lifetime: lifetime[1]):
            if not closings or lower >= closings[-1]:
                closings.append(upper)
        first = [bisect_left(closings, lower + 1) for lower, _ in lifetimes]
        end = [bisect_left(closings, upper + 1) for _, upper in lifetimes]
        return Problem(np.array(first, np.int64), np.array(end, np.int64), np.array(sizes, np.int64))

    def __len__(self) -> int:
        return len(self.size)

    @property
    def sections(self) -> int:
        return int(self.end.max())

    def loads(self) -> Ints:
        """The live units in each section."""
        change = np.zeros(self.sections + 1, np.int64)
        np.add.at(change, self.first, self.size)
        np.subtract.at(change, self.end, self.size)
        return change.cumsum()[:-1]

    def height(self, offsets: Ints) -> int:
        """The units of arena that these offsets need."""
        return int((offsets + self.size).max())


@dataclass
class Budget:
    """What is left to spend. A limit that does not apply is infinite."""

    steps: float
    deadline: float

    @property
    def exhausted(self) -> bool:
        return self.steps <= 0 or time.monotonic() >= self.deadline
