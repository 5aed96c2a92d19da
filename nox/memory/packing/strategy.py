"""How the packer spends its budget: cheap heuristics first, then searches on whichever part sticks out most."""

import heapq
import math
from collections.abc import Iterator
from itertools import count
from random import Random

import numpy as np

from nox.memory.packing.heuristics import fit_in_order, sweep
from nox.memory.packing.presolve import decompose, fuse
from nox.memory.packing.problem import Budget, Ints, Problem
from nox.memory.packing.search import Search

# The search keeps a state for each level of its depth, so its memory grows with the square of this.
_MAX_SEARCHED_BUFFERS = 1500
_MAX_SWEPT_WIDTH = 24  # The mean number of live buffers.
_LONG = 500  # More buffers than this make a search dear, so a sweep goes before each one.
_EAGERNESS = (1, 1, 0.8, 0.5, 0.2, 0)  # Full fusion is quickest, and none rules nothing out.
_REFITS = 8
_RUNS_PER_SEARCH = 4
_DEAD_ENDS_PER_RUN = 20


def solve(problem: Problem, budget: Budget) -> Ints:
    """The lowest packing that is found within the budget."""
    peak = problem.peak()
    largest_first = np.argsort(-problem.size, kind="stable")
    plain = fit_in_order(problem, largest_first, Budget(math.inf, math.inf), tightest=True)
    if problem.height(plain) == peak or budget.exhausted:
        return plain

    offsets, parts = decompose(problem, budget)
    random = Random(0)
    improvers, highest = [], []
    for number, part in enumerate(parts):
        # The plain packing holds for each part alone too, so the result is never worse than it.
        subproblem = problem.select(part.members)
        start = _lowered(subproblem, plain[part.members])
        offsets[part.members] = part.base + start
        improvers.append(_improve(subproblem, start, peak - part.base, random, budget))
        highest.append((-part.base - subproblem.height(start), number))

    heapq.heapify(highest)
    while highest and -highest[0][0] > peak and not budget.exhausted:
        number = highest[0][1]
        members = parts[number].members
        offsets[members] = parts[number].base + next(improvers[number])
        heapq.heapreplace(highest, (-int((offsets[members] + problem.size[members]).max()), number))
    return min(plain, offsets, key=problem.height)


def _improve(problem: Problem, best: Ints, goal: int, random: Random, budget: Budget) -> Iterator[Ints]:
    """Yield the best packing so far after each attempt, without end. A height of `goal` is as good as any lower."""
    is_narrow = (problem.end - problem.first).sum() <= _MAX_SWEPT_WIDTH * problem.sections
    for attempt in count():
        # The goal may be out of reach, so every other attempt settles for a part of the way.
        excess = problem.height(best) - goal
        capacity = goal + int(excess * random.uniform(0.6, 0.95)) if attempt % 2 else goal
        sweeps = is_narrow and (attempt < 2 or len(problem) > _LONG)
        found = sweep(problem, capacity, random, budget) if sweeps else None
        if found is None:
            fused = fuse(problem, random, 1 if attempt < 3 else random.choice(_EAGERNESS), budget)
            method = _refit if attempt == 1 or len(fused.problem) > _MAX_SEARCHED_BUFFERS else _search
            packed = None if budget.exhausted else method(fused.problem, capacity, random, budget)
            found = best if packed is None else fused.expand(packed)
        best = min(best, _lowered(problem, found), key=problem.height)
        budget.steps -= len(problem) / 50
        yield best


def _search(problem: Problem, capacity: int, random: Random, budget: Budget) -> Ints | None:
    """A search that starts badly rarely recovers, so many short runs beat one long one."""
    search = Search(problem, random, budget)
    runs = (search.run(capacity, _DEAD_ENDS_PER_RUN) for _ in range(_RUNS_PER_SEARCH))
    return next((offsets for offsets in runs if offsets is not None), None)


def _refit(problem: Problem, capacity: int, random: Random, budget: Budget) -> Ints:
    """Fit greedily a few times, and each time move the buffers that ended above `capacity` ahead in the order."""
    priority = problem.size.astype(float)
    packings = []
    for _ in range(_REFITS):
        offsets = fit_in_order(problem, np.argsort(-priority, kind="stable"), budget, tightest=False)
        packings.append(offsets)
        above = (offsets + problem.size > capacity).nonzero()[0]
        if not len(above) or budget.exhausted:
            break
        priority[above] *= [random.uniform(1, 4) for _ in above]
    return min(packings, key=problem.height)


def _lowered(problem: Problem, offsets: Ints) -> Ints:
    """The same packing with no buffer left hanging, so that its height is its true one."""
    return np.array(problem.compact(offsets, problem.size.tolist()), np.int64)
