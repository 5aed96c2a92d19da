"""Greedy packers. They infer nothing, so they stay cheap on problems that are too long to search."""

from random import Random

import numpy as np

from nox.memory.packing.problem import Budget, Ints, Problem

_SWEEP_RETRIES = 150
_SWEEP_NOISE = 0.4


def fit_in_order(problem: Problem, order: Ints, budget: Budget, *, tightest: bool) -> Ints:
    """Put each buffer in turn into the tightest, or else the lowest, gap that is free for its whole life.

    Once the budget is spent, the remaining buffers are simply piled on top.
    """
    offsets = np.zeros(len(problem), np.int64)
    # One column for each placed buffer, sorted by offset so that the gaps can be read off in one sweep.
    placed = np.zeros((4, len(problem)), np.int64)
    firsts, ends, bottoms, tops = placed
    rows = zip(*(column[order].tolist() for column in (problem.first, problem.end, problem.size)), strict=True)
    for count, (first, end, size) in enumerate(rows):
        if budget.exhausted:
            rest = order[count:]
            offsets[rest] = tops.max() + problem.size[rest].cumsum() - problem.size[rest]
            break
        rivals = ((firsts[:count] < end) & (ends[:count] > first)).nonzero()[0]
        budget.steps -= 0.07 + count / 200_000 + len(rivals) / 12_000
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


def sweep(problem: Problem, capacity: int, random: Random, budget: Budget) -> Ints | None:
    """Place buffers within `capacity` in order of birth. At one that does not fit, back up and choose at random.

    This suits networks, which have few buffers live at once: a mistake shows soon, and its repair is local.
    """
    order = np.lexsort((-problem.end, problem.first))
    first, end, size = (column[order].tolist() for column in (problem.first, problem.end, problem.size))
    # live[i] has (bottom, top, end) of buffer i, last, and of the earlier ones that it meets.
    live: list[list[tuple[int, int, int]]] = []
    frontier, retries, forever = -1, 0, problem.sections
    while (at := len(live)) < len(problem):
        rivals = [block for block in live[-1] if block[2] > first[at]] if live else []
        budget.steps -= 0.03 + len(rivals) / 400
        if budget.exhausted or retries > _SWEEP_RETRIES:
            return None
        places = _places(rivals, size[at], capacity, forever)
        if places:
            _, bottom = random.choice(places) if at <= frontier and random.random() < _SWEEP_NOISE else max(places)
            live.append([*rivals, (bottom, bottom + size[at], end[at])])
        else:
            frontier, retries = (at, 0) if at > frontier else (frontier, retries + 1)
            del live[max(0, at - random.randint(1, 4 + retries // 2)) :]
    offsets = np.zeros(len(problem), np.int64)
    offsets[order] = [blocks[-1][0] for blocks in live]
    return offsets


def _places(rivals: list[tuple[int, int, int]], size: int, capacity: int, forever: int) -> list[tuple[int, int]]:
    """Both ends of each gap that fits, as (when the neighbour there dies, offset). A lasting one leaves no hole."""
    places = []
    start, below_ends = 0, forever
    for bottom, top, above_ends in (*sorted(rivals), (capacity, capacity, forever)):
        if bottom - start >= size:
            places += [(below_ends, start), (above_ends, bottom - size)]
        start, below_ends = top, above_ends
    return places
