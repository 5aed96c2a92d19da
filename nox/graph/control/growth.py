"""Finds how far an axis of a Loop's carry can grow, from a trial of the body in which it has any length."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping

from nox import symbolic as S
from nox.errors import DomainError
from nox.ir.data_sizes import has_natural_bound
from nox.ops.builder import Builder
from nox.symbolic import Dim, Sym

ANY_LENGTH = S.symbol("any length", 0, 2**24)
"""The bound of a growing axis on trial. An estimate that mentions it is no bound."""

_SHORT = 16

Place = tuple[int, int]
"""A carried tensor, counted through all carries, and one of its axes."""


def growth_limits(
    b: Builder, iterations: Dim | None, extents: Mapping[Place, tuple[Dim, Dim, Dim]], name: str, way_out: str
) -> dict[Place, Dim]:
    """A bound of each axis. `extents` has each growing axis at the start, and before and after an iteration."""
    most_iterations = S.maximum(S.ceiling(S.UNBOUNDED if iterations is None else iterations), 0)

    def is_bound(dim: Dim) -> bool:
        return ANY_LENGTH not in S.symbols(dim) and has_natural_bound(dim)

    def is_close(dim: Dim) -> bool:
        """A ceiling may be a plain number that only reflects the range of the trial."""
        return is_bound(dim) and S.bounds(dim)[1] < ANY_LENGTH.hi // 2

    def limit_of(place: Place) -> Dim:
        groups = [extents[place]], list(extents.values())  # on its own, or else as one of several that swap
        for (will_do, short), group in itertools.product([(is_close, _SHORT), (is_bound, 0)], groups):
            floors = [S.ceiling(start) for start, _, _ in group]
            steps: list[Dim] = [0]
            for _, _, after in group:
                rises = (_rise(n, after, short) for _, n, _ in group)
                if will_do(top := S.ceiling(after)):
                    floors.append(top)
                else:
                    steps.append(next(filter(will_do, rises), ANY_LENGTH))
            limit = functools.reduce(S.maximum, floors) + most_iterations * functools.reduce(S.maximum, steps)
            if will_do(limit):
                return limit
        start, before, after = extents[place]
        if b.context.max_data_dim is None:
            raise DomainError(
                f"{name}: axis {place[1]} of a carry goes from {before} to {after} in each iteration, "
                f"and nothing bounds it; {way_out} a max_data_dim, or bound the number of iterations"
            )
        start = S.ceiling(start)
        return S.maximum(start if is_bound(start) else 0, b.context.max_data_dim)

    return {place: limit_of(place) for place in extents}


def _rise(before: Dim, after: Dim, short: int) -> Dim:
    """The most that an extent gains in an iteration. First tries to prove that its gain when large is the most."""
    assert isinstance(before, Sym)
    guess = S.maximum(S.ceiling(S.substitute(after - before, {before: ANY_LENGTH.hi // 2})), 0)
    if S.at_most(after, before + guess):
        return guess
    # Slices clamp a short axis, so each length below `short` is a case of its own.
    cases = [*range(before.lo, short), S.symbol(before.name, max(before.lo, short), before.limit, before.kind)]
    return functools.reduce(S.maximum, (S.ceiling(S.substitute(after - before, {before: n})) for n in cases))
