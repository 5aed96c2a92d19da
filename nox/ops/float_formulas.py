"""Integer formulas for the float arithmetic on dims whose rounding matters: in float64, `int(90 * 0.7)` is 62.

The arithmetic is tried at every size. A line is fitted to the results, and the formula lists where they leave it. A
condition on several dims, or on a very wide one, is found by halving its domain until each box is decided.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from nox import symbolic as S
from nox.dtypes import DataType
from nox.ir.scalar import Scalar
from nox.ops import float_dims, float_ranges
from nox.symbolic import Dim

_MOST_SIZES = 1 << 21
_MOST_STEPS = 256  # each is a comparison in the formula
_MOST_OPEN_BOXES = 1 << 16
_DENOMINATORS = (1, 3, 10, 30, 100, 300, 1000, 10_000, 100_000)


class _Fit(NamedTuple):
    """The line `(i * p + r) // q`. From each key of `steps` on, every `period`-th result is that much further off."""

    p: int
    q: int
    r: int
    period: int
    steps: dict[int, int]


@functools.lru_cache(maxsize=256)
def formula(scalar: Scalar) -> Dim | None:
    """A formula that equals an integer or boolean scalar wherever its dims are in range, if one is short enough."""
    if (proved := float_dims.as_dim(scalar)) is not None:
        return proved
    dims = float_ranges.dims_in(scalar)
    symbols = S.ordered(S.symbols(*dims))
    variables: Sequence[S.Expr] = dims if len(dims) == 1 < len(symbols) else symbols
    if math.prod(n.hi - n.lo + 1 for n in variables) <= _MOST_SIZES:
        sizes = np.meshgrid(*(np.arange(n.lo, n.hi + 1, dtype=np.float64) for n in variables), sparse=True)
        results = float_ranges.ranges(scalar, {n: (each, each) for n, each in zip(variables, sizes)})[0]
        if np.isnan(results).any():
            return None
        if results.min() == results.max():
            return int(results.min())
        if len(variables) == 1:
            return _tabulated(variables[0], results.astype(np.int64))
    return _by_halving(scalar, symbols) if scalar.dtype is DataType.BOOL else None


def _tabulated(n: S.Expr, results: Any) -> Dim | None:
    fit = min(_fits(results), key=lambda fit: len(fit.steps) + (2 if fit.p else 0), default=None)
    if fit is None:
        return None
    p, q, r, period, steps = fit
    corrections = (
        S.eq(n % period, (n.lo + i) % period) * (S.ge(n, n.lo + i) if i >= period else 1) * step
        for i, step in steps.items()
    )
    fitted, least = ((n - n.lo) * p + r) // q + S.total(corrections), int(results.min())
    return S.maximum(fitted, least) if S.bounds(fitted)[0] < min(least, 1) else fitted  # so that it is plainly a size


def _fits(results: Any) -> Iterator[_Fit]:
    i, half = np.arange(len(results)), len(results) // 2
    slope = Fraction(float((results[-half:] - results[:half]).mean()) / (len(results) - half))
    is_small = 4 * int(np.abs(results).max()) * _DENOMINATORS[-1] < 2**62
    for line in dict.fromkeys([Fraction(0), *map(slope.limit_denominator, _DENOMINATORS if is_small else ())]):
        p, q = line.as_integer_ratio()
        lowest = results * q - i * p  # the line meets a result if r lies between this and q - 1 more
        for r in dict.fromkeys([int(lowest.max()), int(lowest.min()) + q - 1]) if p else [0]:
            errors = results - (i * p + r) // q
            for period in (q, 2 * q):  # halves go to the even neighbour, so every other one is off
                steps = errors - np.concatenate([np.zeros(period, np.int64), errors])[: len(errors)]
                if np.count_nonzero(steps) <= _MOST_STEPS:
                    yield _Fit(p, q, r, period, {int(at): int(steps[at]) for at in np.flatnonzero(steps)})


def _by_halving(condition: Scalar, symbols: list[S.Sym]) -> Dim | None:
    low, high = (np.array([[getattr(s, end) for s in symbols]], np.float64) for end in ("lo", "hi"))
    decided: tuple[list[Any], list[Any]] = [], []  # the boxes in which it fails, and those in which it holds
    while len(low):
        surely, possibly = float_ranges.ranges(condition, dict(zip(symbols, zip(low.T, high.T))))
        for truth, boxes in enumerate(decided):
            found = np.broadcast_to((surely == truth) & (possibly == truth), len(low))
            boxes += np.stack([low[found], high[found]], -1).astype(np.int64).tolist()
        is_open = np.broadcast_to(surely != possibly, len(low))
        low, high = low[is_open], high[is_open]
        if len(low) > _MOST_OPEN_BOXES or (low == high).all(1).any():
            return None
        is_widest = np.arange(len(symbols)) == ((high - low) / (abs(high) + abs(low) + 1)).argmax(1)[:, None]
        middle = (low + high) // 2
        low = np.concatenate([low, np.where(is_widest, middle + 1, low)])
        high = np.concatenate([np.where(is_widest, middle, high), high])
    truth = min((0, 1), key=lambda truth: len(decided[truth]))
    joined = functools.reduce(_joined, [*range(len(symbols))] * 2, decided[truth])
    if len(joined) * len(symbols) > _MOST_STEPS:
        return None
    inside = S.total(S.product(S.ge(s, a) * S.le(s, b) for s, (a, b) in zip(symbols, box)) for box in joined)
    return S.ge(inside, 1) if truth else S.le(inside, 0)


def _joined(boxes: list[Any], axis: int) -> list[Any]:
    """The same points, with each row of boxes that touch along `axis` as one box."""

    def others(box: Any) -> Any:
        return box[:axis] + box[axis + 1 :]

    joined: list[Any] = []
    for box in sorted(boxes, key=lambda box: (others(box), box[axis])):
        if joined and others(joined[-1]) == others(box) and joined[-1][axis][1] + 1 == box[axis][0]:
            joined[-1][axis][1] = box[axis][1]
        else:
            joined.append(box)
    return joined
