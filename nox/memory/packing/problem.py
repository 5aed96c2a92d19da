"""The packing problem in the form that the heuristics and the search share, and the budget that bounds them."""

from __future__ import annotations

import time
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Mask = NDArray[np.bool_]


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
        deaths = sorted({upper for _, upper in lifetimes})
        closings = sorted({deaths[bisect_right(deaths, lower)] for lower, _ in lifetimes})
        first = [bisect_right(closings, lower) for lower, _ in lifetimes]
        end = [bisect_right(closings, upper) for _, upper in lifetimes]
        return Problem(np.array(first, np.int64), np.array(end, np.int64), np.array(sizes, np.int64))

    def __len__(self) -> int:
        return len(self.size)

    @property
    def sections(self) -> int:
        return int(self.end.max())

    def select(self, members: Ints) -> Problem:
        """The problem of these buffers alone."""
        lifetimes = list(zip(self.first[members].tolist(), self.end[members].tolist(), strict=True))
        return Problem.from_lifetimes(lifetimes, self.size[members].tolist())

    def peak(self) -> int:
        """The most units that are live in one section."""
        return int(coverage(self.first, self.end, self.sections, self.size).max())

    def height(self, offsets: Ints) -> int:
        """The units of arena that these offsets need."""
        return int((offsets + self.size).max())

    def compact(self, offsets: Ints, sizes: list[int]) -> list[int]:
        """Drop the buffers, lowest first and at these sizes, onto what lies below.

        The result never overlaps, whatever `offsets` holds: a fault in a heuristic or the search can only cost space.
        """
        skyline = np.zeros(self.sections, np.int64 if sum(sizes) < 2**63 else object)
        compacted = [0] * len(sizes)
        for index in np.argsort(offsets, kind="stable").tolist():
            below = skyline[self.first[index] : self.end[index]]
            compacted[index] = int(below.max())
            below[:] = compacted[index] + sizes[index]
        return compacted


def coverage(first: Ints, end: Ints, sections: int, weights: Ints | None = None) -> Ints:
    """For each section, the total weight of the spans that cover it. Exact while the total is below 2**53."""
    change = np.bincount(first, weights, sections + 1) - np.bincount(end, weights, sections + 1)
    return change[:-1].astype(np.int64).cumsum()


def independent_groups(first: Ints, end: Ints) -> list[Ints]:
    """Cut time wherever no span crosses, and return the indices of the spans in each piece, in ascending order."""
    crossing = coverage(first + 1, end, int(end.max()))
    group = (crossing == 0).cumsum()[first]
    if group.min() == group.max():
        return [np.arange(len(first))]
    order = group.argsort(kind="stable")
    return np.split(order, np.diff(group[order]).nonzero()[0] + 1)


@dataclass
class Budget:
    """What is left to spend. A limit that does not apply is infinite.

    A step is the work of one search node on a small problem, and all other work is charged in proportion.
    """

    steps: float
    deadline: float

    @property
    def exhausted(self) -> bool:
        return self.steps <= 0 or time.monotonic() >= self.deadline
