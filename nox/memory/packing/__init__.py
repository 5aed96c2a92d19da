"""Give offsets to buffers with known lifetimes, so that the arena that holds them all is as small as possible."""

import math
import operator
import time
from collections.abc import Iterable, Sequence
from itertools import accumulate
from numbers import Integral, Real

from nox.errors import InputError
from nox.memory.packing.problem import Budget, Problem
from nox.memory.packing.strategy import solve

COMPILER_STEPS = 3500
"""The compiler's budget: about half a second when it is all spent, and nothing when a heuristic reaches the peak."""

# The search adds sizes as float64, which is exact below 2**53.
_MAX_TOTAL_UNITS = 2**50


def pack(buffers: Iterable[Sequence[int]], time_limit: float = 1.0, *, steps: int | None = None) -> list[int]:
    """Return an offset for each `(lower, upper, size)`, such that buffers that are live together never overlap.

    A buffer is live on `[lower, upper)`. One that is empty or never live gets offset 0. Every offset is a sum of
    sizes, so sizes that are multiples of an alignment give aligned offsets.

    Work stops when the arena equals `peak_bytes(buffers)`, or after `time_limit` seconds; one heuristic always runs
    to its end. With `steps`, that many steps replace the clock, and the same buffers always get the same offsets.
    """
    budget = _budget(time_limit, steps)
    triples = _checked(buffers)
    offsets = [0] * len(triples)
    live = [index for index, (lower, upper, size) in enumerate(triples) if size and lower < upper]
    if live:
        sizes = [triples[index][2] for index in live]
        problem = Problem.from_lifetimes([triples[index][:2] for index in live], _in_units(sizes))
        for index, offset in zip(live, problem.compact(solve(problem, budget), sizes), strict=True):
            offsets[index] = offset
    return offsets


def peak_bytes(buffers: Iterable[Sequence[int]]) -> int:
    """The most bytes that are live at once. No packing is smaller."""
    changes = [change for lower, upper, size in _checked(buffers) for change in ((lower, size), (upper, -size))]
    return max(accumulate((size for _, size in sorted(changes)), initial=0))


def _in_units(sizes: list[int]) -> list[int]:
    """Sizes small enough for machine arithmetic. They are rounded up only when no common divisor makes them so."""
    unit = max(math.gcd(*sizes), sum(sizes) // _MAX_TOTAL_UNITS + 1)
    return [-(-size // unit) for size in sizes]


def _budget(time_limit: object, steps: object) -> Budget:
    if not isinstance(time_limit, Real) or not 0 <= float(time_limit) < math.inf:
        raise InputError(f"time_limit is {time_limit!r}; pass a finite number of seconds, 0 or more")
    if steps is None:
        return Budget(steps=math.inf, deadline=time.monotonic() + float(time_limit))
    if not isinstance(steps, Integral) or int(steps) < 0:
        raise InputError(f"steps is {steps!r}; pass an integer, 0 or more, or None to stop at time_limit")
    return Budget(steps=int(steps), deadline=math.inf)


def _checked(buffers: Iterable[Sequence[int]]) -> list[tuple[int, int, int]]:
    if not isinstance(buffers, Iterable):
        raise InputError(f"buffers is {buffers!r}; pass a list of (lower, upper, size) triples")
    triples = []
    for index, buffer in enumerate(buffers):
        try:
            lower, upper, size = map(operator.index, buffer)
        except (TypeError, ValueError):
            raise InputError(f"buffer {index} is {buffer!r}; expected three integers, (lower, upper, size)") from None
        if upper < lower:
            raise InputError(f"buffer {index} is live on [{lower}, {upper}); expected lower <= upper")
        if size < 0:
            raise InputError(f"buffer {index} has size {size}; expected 0 or more bytes")
        triples.append((lower, upper, size))
    return triples
