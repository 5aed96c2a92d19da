"""The largest value of an expression under constraints, by branch and bound over boxes of the symbols' values."""

from __future__ import annotations

import bisect
import heapq
import itertools
from collections import deque
from collections.abc import Iterator, Mapping, Sequence

from nox.symbolic.expr import Dim, Sym, interval, symbols

Box = dict[Sym, Sequence[int]]
"""The values that each symbol may still take, sorted. A `range` keeps a wide one cheap."""

MAX_SPLITS = 4096
"""The search is exact if it ends within this many splits, as it must on a domain with no more points."""


def maximise(dim: Dim, box: Box, conditions: Sequence[Dim]) -> int | None:
    """A value that `dim` never exceeds where all conditions hold, or None if they hold nowhere."""
    order = itertools.count()
    frontier: list[tuple[int, int, int, Box]] = []

    def push(candidate: Box, depth: int) -> None:
        if (kept := _tighten(candidate, conditions)) is not None:
            # Among equal bounds the smallest box goes first, so a plateau is descended and not swept.
            heapq.heappush(frontier, (-interval(dim, _hull(kept))[1], -depth, next(order), kept))

    push(box, 0)
    for _ in range(MAX_SPLITS):
        if not frontier:
            return None
        bound, depth, _, best = frontier[0]
        corners = ({sym: (values[end], values[end]) for sym, values in best.items()} for end in (-1, 0))
        if any(interval(dim, at)[1] == -bound and all(interval(c, at)[1] for c in conditions) for at in corners):
            break
        heapq.heappop(frontier)
        sym = max(best, key=lambda s: (best[s][-1] - best[s][0]) / (abs(best[s][-1]) + abs(best[s][0]) + 1))
        half = len(best[sym]) // 2
        for part in filter(None, (best[sym][half:], best[sym][:half])):  # a single point is judged again, exactly
            push({**best, sym: part}, 1 - depth)
    return -frontier[0][0] if frontier else None


def points(box: Box, conditions: Sequence[Dim]) -> Iterator[dict[Sym, int]]:
    """Every point at which the conditions hold, in lexicographic order."""
    for part in _valid_boxes(box, conditions):
        yield from _walk(list(part.items()))


def witness(box: Box, conditions: Sequence[Dim]) -> dict[Sym, int] | None:
    """A point at which the conditions hold, the middle of a box where possible. None if `MAX_SPLITS` find none."""
    pending = deque([box])
    for _ in range(MAX_SPLITS):
        if not pending:
            break
        part = pending.popleft()
        if all(interval(condition, _hull(part))[1] for condition in conditions):
            middle = {sym: values[len(values) // 2] for sym, values in part.items()}
            if all(interval(condition, {sym: (n, n) for sym, n in middle.items()})[0] for condition in conditions):
                return middle
            sym = max(symbols(*conditions) & part.keys(), key=lambda each: (len(part[each]), each.name))
            half = len(part[sym]) // 2
            pending += [{**part, sym: part[sym][:half]}, {**part, sym: part[sym][half:]}]
    return None


def count(box: Box, conditions: Sequence[Dim]) -> int:
    """The number of points at which the conditions hold."""
    tied = symbols(*conditions)
    free = _volume({sym: values for sym, values in box.items() if sym not in tied})
    return free * sum(map(_volume, _valid_boxes({sym: box[sym] for sym in box if sym in tied}, conditions)))


def _walk(axes: list[tuple[Sym, Sequence[int]]]) -> Iterator[dict[Sym, int]]:
    """`itertools.product`, but without listing the ranges first."""
    if not axes:
        yield {}
        return
    for value in axes[0][1]:
        for rest in _walk(axes[1:]):
            yield {axes[0][0]: value, **rest}


def _valid_boxes(box: Box, conditions: Sequence[Dim]) -> Iterator[Box]:
    pending = [box]
    while pending:
        part = pending.pop()
        verdicts = [interval(condition, _hull(part)) for condition in conditions]
        if all(lo for lo, _ in verdicts):
            yield part
        elif all(hi for _, hi in verdicts):
            sym = next(sym for sym, values in part.items() if len(values) > 1)
            half = len(part[sym]) // 2
            pending += [{**part, sym: part[sym][half:]}, {**part, sym: part[sym][:half]}]


def _tighten(box: Box, conditions: Sequence[Dim]) -> Box | None:
    """Cuts from the top of each symbol the values that no point can have; None if no point is left."""
    box, hull = dict(box), _hull(box)
    for condition in conditions:
        surely, possibly = interval(condition, hull)
        if not possibly:
            return None
        for sym in () if surely else [s for s in box if s in symbols(condition)]:
            values = box[sym]

            def is_excluded_from(value: int, sym: Sym = sym, condition: Dim = condition) -> bool:
                return not interval(condition, {**hull, sym: (value, hull[sym][1])})[1]

            box[sym] = values[: bisect.bisect_left(values, True, key=is_excluded_from)]
            if not box[sym]:
                return None
            hull[sym] = box[sym][0], box[sym][-1]
    return box


def _hull(box: Mapping[Sym, Sequence[int]]) -> dict[Sym, tuple[int, int]]:
    return {sym: (values[0], values[-1]) for sym, values in box.items()}


def _volume(box: Box) -> int:
    size = 1
    for values in box.values():
        size *= len(values)
    return size
