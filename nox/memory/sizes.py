"""The most bytes that a buffer holds, over the domain and over the ways through the program's branches."""

from __future__ import annotations

import contextlib
import heapq
import itertools
from collections.abc import Sequence

from nox import symbolic as S
from nox.errors import UnsupportedError
from nox.runtime import program as P
from nox.runtime.program import Buffer, Step, Version
from nox.symbolic import Dim, Sym
from nox.symbolic.domain import Domain

_MOST_SPLITS = 32  # for one size; the ways through a row of branches are too many to try them all


class Sizes:
    """An If binds its lengths together: after `(n, 2)` or `(2, n)`, a buffer holds `2 * n` elements and not `n * n`."""

    def __init__(self, version: Version, domain: Domain) -> None:
        self._domain = domain
        self._sides: list[list[dict[Sym, Dim]]] = []  # of each If, in the order in which they end
        self._bound_by: dict[Sym, int] = {}
        self._most: dict[Dim, int] = {}
        self._visit(version.steps)

    def max_bytes(self, buffer: Buffer) -> int:
        if buffer.numel not in self._most:
            self._most[buffer.numel] = max(self._search(buffer.numel), 0)
        return self._most[buffer.numel] * buffer.dtype.itemsize

    def _visit(self, steps: Sequence[Step]) -> None:
        for step in steps:
            for block in P.blocks(step):
                self._visit(block)
            if isinstance(step, P.Branch):
                sides = [_assignments(block) for block in P.blocks(step)]
                merged = sides[0].keys() & sides[1].keys()
                self._bound_by.update(dict.fromkeys(merged, len(self._sides)))
                self._sides.append([{sym: side[sym] for sym in merged} for side in sides])

    def _search(self, numel: Dim) -> int:
        """Splits the case with the highest bound at its latest If. The highest bound is sound wherever this stops."""
        order = itertools.count()
        cases = [(-self._domain.maximum(numel), next(order), numel)]
        with contextlib.suppress(UnsupportedError):  # a formula that grows past the limit
            for _ in range(_MOST_SPLITS):
                bound, _, dim = cases[0]
                context = dim.context if isinstance(dim, S.Expr) else ()
                if not (branches := [self._bound_by[sym] for sym in context if sym in self._bound_by]):
                    break
                parts = [S.substitute(dim, side) for side in self._sides[max(branches)]]
                first, second = ((max(bound, -self._domain.maximum(part)), -next(order), part) for part in parts)
                heapq.heapreplace(cases, first)
                heapq.heappush(cases, second)
        return -cases[0][0]


def _assignments(block: Sequence[Step]) -> dict[Sym, Dim]:
    return {sym: dim for step in block if isinstance(step, P.Bind) for sym, dim in zip(step.symbols, step.values)}
