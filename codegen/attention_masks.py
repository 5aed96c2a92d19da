"""Finds the keys that an attention's mask hides, which its kernel can then skip.

Each comparison of positions in the score modifier is supposed false, and then true. If interval arithmetic shows that
the score is then hugely negative whatever the data, the opposite holds for every key that counts.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce

import numpy as np
import torch

from nox import symbolic as S
from nox.dtypes import DataType
from nox.ir import scalar as K
from nox.ir.kernel import ScoreModifier
from nox.ir.scalar import Scalar
from nox.ir.scalar_ops import SCALAR_OPS
from nox.symbolic import Dim, Sym

LARGEST_ELEMENT = 2.0**40  # below it a number is *moderate*, as in C's `nox_are_moderate`
LARGEST_SCORE = 2.0**89  # of a moderate query and key
_HIDING_SCORE = -1024.0  # the exponential of half of it is exactly 0
_MONOTONE = ("add", "sub", "mul", "div", "min", "max", "neg", "tanh", "log")  # in each operand, if the others are fixed
_LOGICAL = ("and", "or", "not")
_LAST_BITS = 2.0**-12  # more than a kernel's tanh or log can differ from NumPy's

Interval = tuple[float, float] | None
"""The least and the greatest value. None also allows NaN."""


@dataclass(frozen=True)
class VisibleKeys:
    """A query sees no key before `begin`, and none from `end` on. Either may be None, or lie outside the keys."""

    begin: Dim | None
    end: Dim | None
    ceiling: float  # no hidden key's score is above it
    needs_moderate_scores: bool  # a mask that is added does not hide a NaN or a huge score
    unless: tuple[Scalar, bool] | None = None
    """A part of the modifier that is the same for all keys, and its value for a query from which nothing is hidden."""
    biases: tuple[Scalar, ...] = ()
    """Parts that are the same for all queries. Nothing is hidden if one is NaN or above `LARGEST_SCORE` for any key."""

    @property
    def least_peak(self) -> float | None:
        """Under a finite mask, the hidden keys have no weight only if a query's highest score is at least this."""
        return self.ceiling / 2 if self.ceiling > -math.inf else None


def visible_keys(modifier: ScoreModifier, queries: Sequence[Sym]) -> VisibleKeys | None:
    """The keys outside of which all scores are -inf, or if that leaves fewer, as low as a finite mask makes them.

    `queries` are the axes along a block of queries.
    """
    flags = (None, *itertools.product(_row_conditions(modifier), (False, True)))
    for biases, flag in itertools.product(dict.fromkeys([(), _key_biases(modifier, queries)]), flags):
        supposed: dict[Scalar, Interval] = dict.fromkeys(biases, (-math.inf, LARGEST_SCORE))
        if flag:
            supposed[flag[0]] = (not flag[1], not flag[1])
        wholly = _visible(modifier, None, -math.inf, supposed)
        nearly = _visible(modifier, (-LARGEST_SCORE, LARGEST_SCORE), _HIDING_SCORE, supposed)
        if found := max(filter(None, (wholly, nearly)), key=_limited_sides, default=None):
            return replace(found, unless=flag, biases=biases)
    return None


def _key_biases(modifier: ScoreModifier, queries: Sequence[Sym]) -> tuple[Scalar, ...]:
    """The floats that are loaded for each key, such as an additive padding mask."""
    found = []
    for scalar in K.walk([modifier.value]):
        load = scalar.args[0] if isinstance(scalar, K.Apply) and scalar.op == "cast" else scalar
        if isinstance(load, K.Load) and load.mask == 1 and scalar.dtype is load.dtype.compute is DataType.FLOAT32:
            axes = S.symbols(load.offset)
            found += [scalar] if modifier.axes[-1] in axes and axes.isdisjoint(queries) else []
    return tuple(found)


def _limited_sides(visible: VisibleKeys) -> int:
    return sum(limit is not None for limit in (visible.begin, visible.end))


def _row_conditions(modifier: ScoreModifier) -> list[Scalar]:
    """The largest conditions that come from data and not from the key, as in a step that unmasks wholly masked rows."""
    of_data: set[Scalar] = set()
    of_key: set[Scalar] = set()
    found = []
    for scalar in K.walk([modifier.value]):
        is_score = isinstance(scalar, K.Hole)
        if is_score or modifier.axes[-1] in S.symbols(*scalar.dims) or not of_key.isdisjoint(scalar.operands):
            of_key.add(scalar)
        elif isinstance(scalar, K.Load) or not of_data.isdisjoint(scalar.operands):
            of_data.add(scalar)
        if scalar in of_key or scalar.dtype is not DataType.BOOL:
            found += [x for x in scalar.operands if x in of_data and x.dtype is DataType.BOOL]
    return list(dict.fromkeys(found))


def _visible(
    modifier: ScoreModifier, score: Interval, most: float, supposed: Mapping[Scalar, Interval]
) -> VisibleKeys | None:
    key, ceiling = modifier.axes[-1], -math.inf
    limits: dict[Dim, list[Dim]] = {1: [], -1: []}
    calls = S.calls(*(dim for scalar in K.walk([modifier.value]) for dim in scalar.dims))
    tests = [call for call in S.ordered(calls) if call.kind == "ge" and key in call.symbols]
    for test, holds in itertools.product(tests, (0, 1)):
        hiding = _margin(test, holds)
        value = K.dim_rewriter(partial(S.substitute, mapping=_implied(hiding, tests) | {test: holds}))(modifier.value)
        if (found := _interval(value, score, supposed)) is None or found[1] > most:
            continue
        for margin in _conjuncts(-1 - hiding):
            step, rest = S.split(margin, key)
            if step in limits and key not in S.symbols(rest):
                limits[step].append(-rest if step == 1 else rest + 1)
                ceiling = max(ceiling, found[1])
    begin = reduce(S.maximum, limits[1]) if limits[1] else None
    end = reduce(S.minimum, limits[-1]) if limits[-1] else None
    return None if begin is None and end is None else VisibleKeys(begin, end, ceiling, score is not None)


def _margin(test: S.CallAtom, holds: int) -> Dim:
    """What is not negative just where the comparison has this outcome."""
    return test.args[0] if holds else -1 - test.args[0]


def _implied(margin: Dim, tests: Sequence[S.CallAtom]) -> dict[S.Atom, Dim]:
    """The outcome of each comparison that is decided where `margin` is not negative."""
    outcomes = ((test, holds) for test in tests for holds in (0, 1))
    return {test: holds for test, holds in outcomes if S.at_most(margin, _margin(test, holds))}


def _conjuncts(margin: Dim) -> Iterator[Dim]:
    """Expressions that are all non-negative where this one is: `w - max(a, b)` gives `w - a` and `w - b`."""
    for atom in S.ordered(S.atoms(margin)):
        factor, rest = S.split(margin, atom)
        if isinstance(atom, S.CallAtom) and (atom.kind, factor) in (("max", -1), ("min", 1)):
            for argument in atom.args:
                yield from _conjuncts(factor * argument + rest)
            return
    yield margin


def _interval(value: Scalar, score: Interval, supposed: Mapping[Scalar, Interval]) -> Interval:
    known: dict[Scalar, Interval] = {}
    for scalar in K.walk([value]):
        if scalar in supposed:
            found = supposed[scalar]
        elif isinstance(scalar, K.Const):
            found = None if math.isnan(scalar.value) else (scalar.value, scalar.value)
        elif isinstance(scalar, K.Apply):
            found = _applied(scalar, [known[argument] for argument in scalar.args])
        else:
            found = score if isinstance(scalar, K.Hole) else None
        known[scalar] = found if scalar.dtype.is_float else found or scalar.dtype.limits
    return known[value]


def _applied(scalar: K.Apply, operands: list[Interval]) -> Interval:
    op, dtype = scalar.op, scalar.args[-1].dtype
    if op == "where" and operands[0] in ((0, 0), (1, 1)):
        return operands[1 if operands[0] == (1, 1) else 2]
    ends = [each for each in operands if each is not None]
    if len(ends) < len(operands):
        return None
    if op == "where":
        return min(ends[1][0], ends[2][0]), max(ends[1][1], ends[2][1])
    if op == "cast":
        return _converted(ends[0], scalar.dtype)
    if op in ("eq", "ne"):
        left, right = np.array(ends, dtype.compute.value).tolist()
        return _equality(left, right, outcome=op == "eq")
    if dtype.is_integer and op in ("add", "sub", "mul"):
        exact = SCALAR_OPS[op].reference(*np.array(list(itertools.product(*ends)), object).T)
        return _converted((min(exact), max(exact)), dtype)
    if not (op in ("lt", "le") or op in (_MONOTONE if dtype.is_float else _LOGICAL if dtype is DataType.BOOL else ())):
        return None
    has_zero = [low <= 0 <= high for low, high in ends]
    is_unbounded = not np.isfinite(np.array(ends, float)).all()
    if (op == "div" and has_zero[1]) or (op == "mul" and any(has_zero) and is_unbounded):
        return None
    with np.errstate(all="ignore"):
        corners = SCALAR_OPS[op].reference(*np.array(list(itertools.product(*ends)), dtype.compute.value).T)
    if np.isnan(corners).any():
        return None
    low, high = float(corners.min()), float(corners.max())
    return (low - _LAST_BITS, high + _LAST_BITS) if op in ("tanh", "log") else (low, high)


def _converted(ends: tuple[float, float], dtype: DataType) -> Interval:
    if dtype is DataType.BOOL:
        return _equality(ends, (0, 0), outcome=False)
    if dtype.is_float:
        low, high = torch.tensor(ends, dtype=torch.float64).to(dtype.torch).tolist()
        return low, high
    return (int(ends[0]), int(ends[1])) if dtype.limits[0] <= ends[0] and ends[1] <= dtype.limits[1] else None


def _equality(a: Sequence[float], b: Sequence[float], outcome: bool) -> Interval:
    """Of a comparison that gives `outcome` for equal operands."""
    if a[0] == a[1] == b[0] == b[1]:
        return outcome, outcome
    return (not outcome, not outcome) if a[1] < b[0] or b[1] < a[0] else None
