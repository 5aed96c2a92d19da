"""Finds the keys that an attention's mask hides, which its kernel can then skip."""

from __future__ import annotations

import math
from functools import partial

from nox import symbolic as S
from nox.dtypes import DataType
from nox.ir import scalar as K
from nox.ir.kernel import ScoreModifier
from nox.ir.scalar import Scalar
from nox.symbolic import Dim


def visible_keys(modifier: ScoreModifier, assume_finite: bool = False) -> Dim | None:
    """How many keys a query sees, if the scores of all later ones are -inf whatever the data, as in a causal mask.

    A mask that is added hides a score only if that is neither NaN nor +inf, so it counts only with `assume_finite`.
    """
    key = modifier.axes[-1]
    for test in S.ordered(S.calls(*(dim for scalar in K.walk([modifier.value]) for dim in scalar.dims))):
        step, rest = S.split(test.args[0], key)
        if test.kind == "ge" and step in (1, -1) and key not in S.symbols(rest):
            late: dict[S.Atom, Dim] = {test: int(step == 1)}
            beyond = K.dim_rewriter(partial(S.substitute, mapping=late))
            if _known_value(beyond(modifier.value), assume_finite) == -math.inf:
                return -rest if step == 1 else rest + 1
    return None


def _known_value(scalar: Scalar, assume_finite: bool) -> float | None:
    """The value, if it is the same for all scores and biases."""
    if isinstance(scalar, K.Const):
        return scalar.value
    if not isinstance(scalar, K.Apply):
        return None
    match scalar.op, [_known_value(argument, assume_finite) for argument in scalar.args]:
        case "where", [condition, a, b]:
            return (a if a == b else None) if condition is None else a if condition else b
        case "and", [a, b] if 0 in (a, b):
            return 0
        case "or", [a, b] if scalar.dtype is DataType.BOOL and 1 in (a, b):
            return 1
        case "not", [a] if scalar.dtype is DataType.BOOL and a is not None:
            return 1 - a
        case "cast", [a] if a == -math.inf and scalar.dtype.is_float:
            return a
        case "add" | "min", [a, b] if -math.inf in (a, b):
            return -math.inf if all(assume_finite if x is None else x < math.inf for x in (a, b)) else None
        case "mul", [a, b] if a is not None and b is not None and a * b == -math.inf:
            return -math.inf
        case "div", [a, b] if a == -math.inf and b is not None and 0 < b < math.inf:
            return -math.inf
    return None
