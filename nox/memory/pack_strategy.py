"""How the packer spends its budget: cheap heuristics first, then searches on whichever part sticks out most."""

import heapq
from collections.abc import Iterator
from itertools import count
from random import Random

import numpy as np

from nox.memory.pack_heuristics import fit_in_order
from nox.memory.pack_problem import Budget, Ints, Problem
from nox.memory.pack_reduce import decompose, fuse
from nox.memory.pack_search import Search

# The search keeps a state for each level of its depth, so its memory grows with the square of this.
_MAX_SEARCHED_BUFFERS = 1500
_RUNS_PER_SEARCH = 4
_DEAD_ENDS_PER_RUN = 20


def solve(problem: Problem, budget: Budget) -> Ints:
    """The lowest packing that is found within the budget."""
    peak = problem.peak()
    plain = fit_in_order(problem, np.argsort(-problem.size, kind="stable"), tightest=True)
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
    for attempt in count():
        fused = fuse(problem, random, 1 if attempt < 2 else random.choice(EAGER), budget)
        blocks = fused.problem
        if budget.exhausted:
            found = None
        elif attempt == 0 or len(blocks) > _MAX_SEARCHED_BUFFERS:
            found = _refit(blocks, goal, random, budget)
        else:
            # The goal may be out of reach, so every other search settles for a part of the way.
            excess = problem.height(best) - goal
            capacity = goal if attempt % 2 else goal + int(excess * random.uniform(0.2, 0.9))
            search = Search(blocks, random, budget)
            runs = (search.run(capacity, _DEAD_ENDS_PER_RUN) for _ in range(_RUNS_PER_SEARCH))
            found = next((offsets for offsets in runs if offsets is not None), None)
        if found is not None:
            best = min(best, _lowered(problem, fused.expand(found)), key=problem.height)
        yield best


def _refit(problem: Problem, goal: int, random: Random, budget: Budget) -> Ints:
    """Fit greedily a few times, and each time move the buffers that ended above the goal ahead in the order."""
    priority = problem.size.astype(float)
    packings = []
    for _ in range(REFITS):
        offsets = fit_in_order(problem, np.argsort(-priority, kind="stable"), tightest=False)
        packings.append(offsets)
        budget.steps -= len(problem) / 8
        above = (offsets + problem.size > goal).nonzero()[0]
        if not len(above) or budget.exhausted:
            break
        priority[above] *= [random.uniform(1, 4) for _ in above]
    return min(packings, key=problem.height)


def _lowered(problem: Problem, offsets: Ints) -> Ints:
    return np.array(problem.settle(offsets, problem.size.tolist()), np.int64)
EAGER=[1,1,0.8,0.5,0.2,0]
REFITS=8
