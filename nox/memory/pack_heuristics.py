"""Packings that are built in one pass, with no backtracking."""

import numpy as np

from nox.memory.pack_problem import Ints, Problem


def fit_in_order(problem: Problem, order: Ints, *, tightest: bool) -> Ints:
    """Put each buffer in turn into the tightest, or else the lowest, gap that is free for its whole life."""
    offsets = np.zeros(len(problem), np.int64)
    # One column for each placed buffer, sorted by offset so that the gaps can be read off in one sweep.
    placed = np.zeros((4, len(problem)), np.int64)
    firsts, ends, bottoms, tops = placed
    rows = zip(*(column[order].tolist() for column in (problem.first, problem.end, problem.size)), strict=True)
    for count, (first, end, size) in enumerate(rows):
        rivals = ((firsts[:count] < end) & (ends[:count] > first)).nonzero()[0]
        offset = _find_gap(bottoms[rivals], tops[rivals], size, tightest)
        at = bottoms[:count].searchsorted(offset, "right")
        for row in (firsts, ends, bottoms, tops):
            row[at + 1 : count + 1] = row[at:count]
        placed[:, at] = first, end, offset, offset + size
        offsets[order[count]] = offset
    return offsets


def _find_gap(bottoms: Ints, tops: Ints, size: int, tightest: bool) -> int:
    starts = np.zeros(len(tops) + 1, np.int64)
    np.maximum.accumulate(tops, out=starts[1:])
    gaps = bottoms - starts[:-1]
    fitting = (gaps >= size).nonzero()[0]
    if not len(fitting):
        return int(starts[-1])
    return int(starts[fitting[gaps[fitting].argmin() if tightest else 0]])
