"""Two ways to make a packing problem smaller: one that loses nothing, and one that guesses."""

from dataclasses import dataclass
from random import Random

import numpy as np

from nox.memory.packing.problem import Budget, Ints, Problem, independent_groups


@dataclass(frozen=True)
class Part:
    """Buffers that can be packed with no regard to the others, anywhere from `base` upward."""

    members: Ints
    base: int


def decompose(problem: Problem, budget: Budget) -> tuple[Ints, list[Part]]:
    """Split into independent parts, and return them with the offsets of the buffers that are in none.

    A buffer that is live throughout its part can go to the bottom at no loss, and the rest may then fall apart.
    """
    offsets = np.zeros(len(problem), np.int64)
    parts, pending = [], [Part(np.arange(len(problem)), 0)]
    while pending:
        whole = pending.pop()
        for group in independent_groups(problem.first[whole.members], problem.end[whole.members]):
            members = whole.members[group]
            first, end = problem.first[members], problem.end[members]
            lifelong = (first == first.min()) & (end == end.max())
            budget.steps -= 0.2 + len(members) / 4000
            if budget.exhausted or not lifelong.any():
                parts.append(Part(members, whole.base))
                continue
            sizes = problem.size[members[lifelong]]
            offsets[members[lifelong]] = whole.base + sizes.cumsum() - sizes
            if not lifelong.all():
                pending.append(Part(members[~lifelong], whole.base + int(sizes.sum())))
    return offsets, parts


@dataclass(frozen=True)
class Fused:
    """A problem whose buffers are blocks: original buffer `i` lies `inset[i]` units into block `block[i]`."""

    problem: Problem
    block: Ints
    inset: Ints

    def expand(self, offsets: Ints) -> Ints:
        """The original buffers' offsets, given the blocks'."""
        return offsets[self.block] + self.inset


def fuse(problem: Problem, random: Random, eagerness: float, budget: Budget) -> Fused:
    """Join buffers that together form a rectangle, again and again, taking each chance with odds `eagerness`.

    This keeps the peak and leaves far less to search, but may rule out the best packing, so callers try many.
    """
    fused = Fused(problem, np.arange(len(problem)), np.zeros(len(problem), np.int64))
    while True:
        before = len(fused.problem)
        budget.steps -= 1 + before / 20
        for join in (_chain, _stack):
            step = join(fused.problem, random, eagerness)
            fused = Fused(step.problem, step.block[fused.block], step.inset[fused.block] + fused.inset)
        if len(fused.problem) == before or budget.exhausted:
            return fused


def _chain(problem: Problem, random: Random, eagerness: float) -> Fused:
    """Let a buffer take over the place of one of its size that has just died."""
    block = np.zeros(len(problem), np.int64)
    lifetimes: list[tuple[int, int]] = []
    sizes: list[int] = []
    vacated: dict[tuple[int, int], list[int]] = {}
    for first, _, end, size, index in sorted((row[0], random.random(), *row[1:]) for row in _rows(problem)):
        if (places := vacated.get((first, size))) and random.random() < eagerness:
            place = places.pop()
            lifetimes[place] = lifetimes[place][0], end
        else:
            place = len(sizes)
            lifetimes.append((first, end))
            sizes.append(size)
        block[index] = place
        vacated.setdefault((end, size), []).append(place)
    return Fused(Problem.from_lifetimes(lifetimes, sizes), block, np.zeros_like(block))


def _stack(problem: Problem, random: Random, eagerness: float) -> Fused:
    """Put a buffer on top of one with the same lifetime."""
    block, inset = np.zeros((2, len(problem)), np.int64)
    lifetimes: list[tuple[int, int]] = []
    sizes: list[int] = []
    stacks: dict[tuple[int, int], int] = {}
    for first, end, size, index in _rows(problem):
        if (first, end) not in stacks or random.random() >= eagerness:
            stacks[first, end] = len(sizes)
            lifetimes.append((first, end))
            sizes.append(0)
        stack = stacks[first, end]
        block[index], inset[index] = stack, sizes[stack]
        sizes[stack] += size
    return Fused(Problem.from_lifetimes(lifetimes, sizes), block, inset)


def _rows(problem: Problem) -> list[tuple[int, int, int, int]]:
    columns = problem.first.tolist(), problem.end.tolist(), problem.size.tolist()
    return list(zip(*columns, range(len(problem)), strict=True))
