"""Finds the keys that an attention's mask hides, which its kernel can then skip.

Each comparison of positions in the score modifier is supposed false, and then true. If interval arithmetic shows that
the score is then hugely negative whatever the data, the opposite holds for every key that counts.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial, reduce

import numpy as np
import torch

from nox import symbolic as S
from nox.dtypes import DataType
from nox.ir import scalar as K
from nox.ir.kernel import ScoreModifier
from nox.ir.scalar import Scalar
from nox.ir.scalar_ops import SCALAR_OPS
from nox.symbolic import Dim

_LARGEST_SCORE = 2.0**89  # of a query and a key that `nox_are_moderate` accepts
_HIDING_SCORE = -(2.0**100)
_MONOTONE = ("add", "sub", "mul", "div", "min", "max", "neg", "tanh")  # in each operand, while the others are fixed

Interval = tuple[float, float] | None
"""The least and the greatest value. None also allows NaN."""


@dataclass(frozen=True)
class VisibleKeys:
    """A query sees no key before `begin`, and none from `end` on. Either may be None, or lie outside the keys."""

    begin: Dim | None
    end: Dim | None
    ceiling: float  # no hidden key's score is above it
    needs_moderate_scores: bool  # a mask that is added does not hide a NaN or a huge score


def visible_keys(modifier: ScoreModifier) -> VisibleKeys | None:
    """The keys outside of which all scores are -inf, or failing that, as low as masks of `finfo.min` make them."""
    moderate = (-_LARGEST_SCORE, _LARGEST_SCORE)
    return _visible(modifier, None, -math.inf, False) or _visible(modifier, moderate, _HIDING_SCORE, False)


def visible_keys_if_finite(modifier: ScoreModifier) -> VisibleKeys | None:
    """The keys outside of which all scores are -inf, if all that is computed from data is finite."""
    return _visible(modifier, None, -math.inf, True)


def _visible(modifier: ScoreModifier, score: Interval, most: float, assume_finite: bool) -> VisibleKeys | None:
    key, ceiling = modifier.axes[-1], -math.inf
    limits: dict[Dim, list[Dim]] = {1: [], -1: []}
    tests = S.calls(*(dim for scalar in K.walk([modifier.value]) for dim in scalar.dims))
    for test, holds in itertools.product(S.ordered(tests), (0, 1)):
        if test.kind != "ge" or key not in test.symbols:
            continue
        supposed: dict[S.Atom, Dim] = {test: holds}
        value = K.dim_rewriter(partial(S.substitute, mapping=supposed))(modifier.value)
        if (found := _interval(value, score, assume_finite)) is None or found[1] > most:
            continue
        for margin in _conjuncts(-1 - test.args[0] if holds else test.args[0]):
            step, rest = S.split(margin, key)
            if step in limits and key not in S.symbols(rest):
                limits[step].append(-rest if step == 1 else rest + 1)
                ceiling = max(ceiling, found[1])
    begin = reduce(S.maximum, limits[1]) if limits[1] else None
    end = reduce(S.minimum, limits[-1]) if limits[-1] else None
    return None if begin is None and end is None else VisibleKeys(begin, end, ceiling, score is not None)


def _conjuncts(margin: Dim) -> Iterator[Dim]:
    """Expressions that are all non-negative where this one is: `w - max(a, b)` gives `w - a` and `w - b`."""
    for atom in S.ordered(S.atoms(margin)):
        factor, rest = S.split(margin, atom)
        if isinstance(atom, S.CallAtom) and (atom.kind, factor) in (("max", -1), ("min", 1)):
            for argument in atom.args:
                yield from _conjuncts(factor * argument + rest)
            return
    yield margin


def _interval(value: Scalar, score: Interval, assume_finite: bool) -> Interval:
    known: dict[Scalar, Interval] = {}
    for scalar in K.walk([value]):
        if isinstance(scalar, K.Const):
            found = None if math.isnan(scalar.value) else (scalar.value, scalar.value)
        elif isinstance(scalar, K.Apply):
            found = _applied(scalar, [known[argument] for argument in scalar.args])
        else:
            found = score if isinstance(scalar, K.Hole) else None
        if not scalar.dtype.is_float:
            found = found or scalar.dtype.limits
        elif assume_finite and (found is None or found[0] != found[1]):
            found = (-1.0, 1.0)  # stands for any finite number
        known[scalar] = found
    return known[value]


def _applied(scalar: K.Apply, operands: list[Interval]) -> Interval:
    op, dtype = scalar.op, scalar.dtype
    if op == "where" and operands[0] in ((0, 0), (1, 1)):
        return operands[1 if operands[0] == (1, 1) else 2]
    ends = [each for each in operands if each is not None]
    if len(ends) < len(operands):
        return None
    if op == "where":
        return min(ends[1][0], ends[2][0]), max(ends[1][1], ends[2][1])
    if op == "cast" and (dtype.is_float or scalar.args[0].dtype is DataType.BOOL):
        low, high = torch.tensor(ends[0], dtype=torch.float64).to(dtype.torch).tolist()
        return low, high
    if not (op in _MONOTONE if dtype.is_float else dtype is DataType.BOOL and op in ("and", "or", "not")):
        return None
    has_zero = [low <= 0 <= high for low, high in ends]
    is_unbounded = not np.isfinite(np.array(ends, float)).all()
    if (op == "div" and has_zero[1]) or (op == "mul" and any(has_zero) and is_unbounded):
        return None
    with np.errstate(all="ignore"):
        corners = SCALAR_OPS[op].reference(*np.array(list(itertools.product(*ends)), dtype.compute.value).T)
    return None if np.isnan(corners).any() else (float(corners.min()), float(corners.max()))
