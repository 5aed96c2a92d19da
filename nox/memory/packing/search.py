"""A backtracking search for a packing within a given capacity.

Some best packing has every buffer resting on another or on the ground, so the arena is filled from the bottom up.
Each node picks a section in a dip of the skyline, and branches on which buffer lies there, or that none does.
Inference per section and splitting into independent parts follow "MiniMalloc" (Moffitt, ASPLOS 2023).

The search skips branches that are unlikely to help, so a failure does not prove that no packing exists.
"""

from collections.abc import Generator, Iterator
from random import Random

import numpy as np

from nox.memory.packing.problem import Budget, Ints, Mask, Problem, coverage, independent_groups

# A state has one column for each unplaced buffer, the preferred first, and these rows. LOW is the lowest offset
# that the buffer can still get. RESTS is 1 if it may be put there, and 0 if it waits for an unplaced one to lie on.
_INDEX, _FIRST, _END, _SIZE, _LOW, _RESTS = range(6)

# A node yields (state, capacity) where it would recurse, and is sent the answer: Python's own stack is too shallow.
_Node = Generator[tuple[Ints, int], bool, bool]


class Search:
    """Short runs in differing orders. Each starts with the sections where the earlier ones got stuck."""

    def __init__(self, problem: Problem, random: Random, budget: Budget) -> None:
        self._problem = problem
        self._random = random
        self._budget = budget
        self._offsets = np.zeros(len(problem), np.int64)
        self._blame = np.zeros(problem.sections)
        self._solved: dict[tuple[int, bytes], Ints | None] = {}
        self._dead_ends = 0
        self._stuck_at = 0

    def run(self, capacity: int, dead_ends: int) -> Ints | None:
        """Return offsets within `capacity`, or None after that many dead ends or when the budget is spent."""
        self._dead_ends = 0
        self._blame *= 0.8
        stack = [self._visit(self._start(), capacity)]
        answer: bool | None = None
        while stack:
            try:
                state, room = next(stack[-1]) if answer is None else stack[-1].send(answer)
            except StopIteration as finished:
                stack.pop()
                answer = finished.value
                continue
            if self._dead_ends > dead_ends or self._budget.exhausted:
                return None
            stack.append(self._visit(state, room))
            answer = None
        return self._offsets.copy() if answer else None

    def _start(self) -> Ints:
        problem = self._problem
        length = (problem.end - problem.first).astype(float)
        weight = self._random.choice([length, length * problem.size, problem.size])
        noise = np.array([self._random.uniform(1, 2.5) for _ in range(len(problem))])
        order = np.argsort(-weight * noise, kind="stable")
        columns = problem.first[order], problem.end[order], problem.size[order]
        return np.stack([order, *columns, np.zeros_like(order), np.ones_like(order)])

    def _visit(self, state: Ints, capacity: int) -> _Node:
        if not state.size:
            return True
        start, stop = int(state[_FIRST].min()), int(state[_END].max())
        first, end, size = state[_FIRST] - start, state[_END] - start, state[_SIZE]

        # In every section, the buffers that cannot start below a level must fit between it and the capacity.
        levels = np.unique(state[_LOW])
        row = levels.searchsorted(state[_LOW]) * (stop - start)
        at_level = coverage(row + first, row + end, len(levels) * (stop - start), size).reshape(len(levels), -1)
        from_level = at_level[::-1].cumsum(axis=0)[::-1]
        overfull = (from_level + levels[:, None]).max(axis=0) > capacity
        self._budget.steps -= 1 + len(size) / 1500 + at_level.size / 10_000
        if overfull.any():
            self._blame[start:stop] += overfull / overfull.sum()
            return self._dead_end(start + int(overfull.argmax()))

        groups = independent_groups(first, end)
        if len(groups) > 1:
            return (yield from self._visit_each([state[:, group] for group in groups], capacity))

        # A buffer that is live throughout can go to the very top at no loss, whatever the skyline.
        lifelong = end - first == stop - start
        if lifelong.any():
            offsets = capacity - size[lifelong].cumsum()
            self._offsets[state[_INDEX, lifelong]] = offsets
            return (yield state[:, ~lifelong], int(offsets[-1]))

        floor = levels[(at_level > 0).argmax(axis=0)]
        return (yield from self._branch(state, capacity, floor, has_slack=floor + from_level[0] < capacity))

    def _visit_each(self, parts: list[Ints], capacity: int) -> _Node:
        """Solve independent parts, the most troublesome first. The same part comes up often, so answers are kept."""
        parts.sort(key=lambda part: -self._blame[part[_FIRST].min() : part[_END].max()].max())
        for part in parts:
            canonical = part[:, part[_INDEX].argsort()]
            key = capacity, canonical[[_INDEX, _LOW, _RESTS]].tobytes()
            if key not in self._solved:
                self._solved[key] = self._offsets[canonical[_INDEX]] if (yield part, capacity) else None
            offsets = self._solved[key]
            if offsets is None:
                return self._dead_end(self._stuck_at)
            self._offsets[canonical[_INDEX]] = offsets
        return True

    def _branch(self, state: Ints, capacity: int, floor: Ints, has_slack: Mask) -> _Node:
        """Decide what lies on the floor of the section that has the fewest choices for its blame."""
        start = int(state[_FIRST].min())
        first, end, size, low = state[_FIRST] - start, state[_END] - start, state[_SIZE], state[_LOW]
        ready = (low == floor[first]) & (state[_RESTS] > 0)
        choices = coverage(first[ready], end[ready], len(floor))
        score = (choices + has_slack) * (choices > 0) / (1 + self._blame[start : start + len(floor)])
        section = int(np.where(_in_dip(floor), score, np.inf).argmin())
        lowest = (first <= section) & (end > section) & (low == floor[section])

        for column in _best_first(first, end, size, floor, (lowest & ready).nonzero()[0]):
            top = low[column] + size[column]
            lifted = (first < end[column]) & (end > first[column]) & (low <= top)
            self._offsets[state[_INDEX, column]] = low[column]
            if (yield _place(state, column, lifted), capacity):
                return True
            # Another choice here is unlikely to cure a failure in a section that this one did not touch.
            if not first[lifted].min() <= self._stuck_at - start < end[lifted].max():
                return False

        supports = (first < end[lowest].max()) & (end > first[lowest].min()) & ~lowest
        if not has_slack[section] or not supports.any():
            return self._dead_end(start + section)
        # The floor stays empty here, so the lowest of these buffers will lie on one of the others.
        child = state.copy()
        child[_LOW, lowest] = (low + size)[supports].min()
        child[_RESTS, lowest] = 0
        return (yield child, capacity)

    def _dead_end(self, section: int) -> bool:
        self._dead_ends += 1
        self._stuck_at = section
        return False


def _in_dip(floor: Ints) -> Mask:
    """Whether each section lies in a level stretch with nothing lower on either side."""
    rise = floor[1:] - floor[:-1]
    goes_up = rise[rise != 0] > 0
    is_dip = np.ones(len(goes_up) + 1, bool)
    is_dip[1:] = ~goes_up
    is_dip[:-1] &= goes_up
    return np.repeat(is_dip, np.diff(np.concatenate(([-1], rise.nonzero()[0], [len(rise)]))))


def _best_first(first: Ints, end: Ints, size: Ints, floor: Ints, columns: Ints) -> Iterator[int]:
    """One column of each shape. Those that leave the fewest corners in the skyline come first."""
    skyline = [-1, *floor.tolist(), -1]
    shapes: dict[tuple[int, int, int], int] = {}
    for column in columns.tolist():
        shapes.setdefault((int(first[column]), int(end[column]), int(size[column])), column)

    def corners(shape: tuple[int, int, int]) -> int:
        bottom = skyline[shape[0] + 1]
        sides = skyline[shape[0]], skyline[shape[1] + 1]
        return sum((side == bottom) - (side == bottom + shape[2]) for side in sides)

    return (shapes[shape] for shape in sorted(shapes, key=corners))


def _place(state: Ints, column: int, lifted: Mask) -> Ints:
    """The state after the buffer in `column` is put at its lowest offset, underneath the `lifted` ones."""
    _, first, end, size, low, _ = state[:, column].tolist()
    child = state.copy()
    child[_LOW, lifted] = low + size
    child[_RESTS, lifted] = 1
    # Neighbours with the same lifetime can swap places, so only the order with the preferred one below is tried.
    preferred = child[:, :column]
    preferred[_RESTS, (preferred[_FIRST] == first) & (preferred[_END] == end) & (preferred[_SIZE] != size)] = 0
    child[:, column:-1] = child[:, column + 1 :]
    return child[:, :-1]
