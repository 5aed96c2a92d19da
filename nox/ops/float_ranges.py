"""The range of a scalar that is computed in floats from dims, in many boxes of the dims' values at once.

Rounding never reverses an order, so an op that is monotonic in the reals has its extremes at the corners of a box in
floats too. On a box of one point the range is the exact value.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from nox import symbolic as S
from nox.dtypes import DataType
from nox.ir import scalar as K
from nox.ir.scalar import Scalar
from nox.ir.scalar_ops import SCALAR_OPS
from nox.symbolic import Dim
from nox.symbolic.expr import terms

Range = tuple[Any, Any]
"""The least and the greatest value in each box, as float64. NaN is unknown. For points, both are the same object."""

_EXACT_UP_TO = 2**53
_BOXES = 1 << 16
_MONOTONIC = {  # in each operand, while the others stay fixed
    "add", "sub", "mul", "neg", "min", "max", "sqrt", "floor", "ceil", "round", "exp", "log", "tanh", "lt", "le",
    "where", "cast", "abs",  # but `abs` may also pass through 0
}  # fmt: skip


def dims_in(scalar: Scalar) -> list[S.Expr]:
    return S.ordered({dim for each in K.walk([scalar]) for dim in each.dims if isinstance(dim, S.Expr)})


def bounds(scalar: Scalar) -> tuple[int, int] | None:
    """A range that holds every value of an integer. The boxes grow with the dims, so each is as loose in proportion."""
    symbols = S.ordered(S.symbols(*dims_in(scalar)))
    if not symbols or any(s.hi - s.lo >= S.UNBOUNDED for s in symbols):
        return None
    count = round(_BOXES ** (1 / len(symbols)))
    starts = [np.unique(np.geomspace(1, s.hi - s.lo + 1, count).round()) + (s.lo - 1) for s in symbols]
    ends = [np.append(first[1:] - 1, s.hi) for first, s in zip(starts, symbols)]
    low, high = ranges(scalar, dict(zip(symbols, zip(np.meshgrid(*starts), np.meshgrid(*ends)))))
    return None if np.isnan(low + high).any() else (int(low.min()), int(high.max()))


def ranges(scalar: Scalar, given: Mapping[Any, Range]) -> Range:
    """`given` has the boxes: the range of each symbol, or of a formula in which alone its symbols occur."""
    found: dict[Scalar, Range] = {}
    with np.errstate(all="ignore"):
        for each in K.walk([scalar]):
            if isinstance(each, K.Apply):
                found[each] = _of_apply(each, [found[operand] for operand in each.args])
            elif isinstance(each, K.Index):
                found[each] = _of_dim(each.dim, given)
            else:
                assert isinstance(each, K.Const)
                found[each] = _point(_held(each.value, each.dtype))
    return found[scalar]


def _point(value: Any) -> Range:
    return value, value


def _held(values: Any, dtype: DataType) -> Any:
    """Values as `dtype` has them. An integer that wraps round, or that float64 may have rounded, is unknown."""
    values = np.asarray(values, np.float64)
    if dtype.is_float:
        return values.astype(dtype.value).astype(np.float64) if dtype is dtype.compute else values * np.nan
    low, high = dtype.limits
    return np.where((values >= low) & (values <= high) & (np.abs(values) < _EXACT_UP_TO), values, np.nan)


def _at_corners(function: Callable[..., Any], args: list[Range], is_monotonic: Any = True) -> Range:
    corners = [function(*corner) for corner in itertools.product(*(x[:1] if x[0] is x[1] else x for x in args))]
    if len(corners) == 1:
        return _point(corners[0])
    is_known = is_monotonic | functools.reduce(np.logical_and, (low == high for low, high in args))
    low, high = (np.where(is_known, functools.reduce(end, corners), np.nan) for end in (np.minimum, np.maximum))
    return low, high


def _of_apply(scalar: K.Apply, args: list[Range]) -> Range:
    op, (low, high), (least, most) = scalar.op, args[0], args[-1]
    is_truth = scalar.dtype is DataType.BOOL
    is_monotonic: Any = op in _MONOTONIC or (is_truth and scalar.args[0].dtype is DataType.BOOL)
    if op in ("div", "quotient"):
        is_monotonic = (least > 0) | (most < 0)
    elif op == "pow":
        is_monotonic = (low > 0) | ((low == 0) & (least > 0))
    elif op in ("eq", "ne"):
        is_monotonic = (high < least) | (most < low)
    elif op == "cast" and is_truth:
        is_monotonic = (low >= 0) | (high <= 0)
    result = _at_corners(functools.partial(_value, scalar), args, is_monotonic)
    if result[0] is result[1]:
        return result
    if op == "abs":
        return np.where(low * high < 0, 0, result[0]), result[1]
    if op == "remainder":  # it has the sign of the dividend, and is smaller than the divisor
        reach, is_point = np.where(least * most > 0, np.maximum(most, -least), np.nan), result[0] == result[1]
        return np.where(is_point, result[0], -reach * (low < 0)), np.where(is_point, result[1], reach * (high > 0))
    return (np.nan_to_num(result[0], nan=0), np.nan_to_num(result[1], nan=1)) if is_truth else result


def _value(scalar: K.Apply, *args: Any) -> Any:
    op, dtype = scalar.op, scalar.dtype
    if op == "where":
        return np.where(np.isnan(args[0]), np.nan, np.where(args[0] == 1, args[1], args[2]))
    if op == "bitcast":
        return args[0] * np.nan
    if op == "cast":
        result = args[0] != 0 if dtype is DataType.BOOL else args[0] if dtype.is_float else np.trunc(args[0])
    elif op == "pow":  # NumPy's may differ in the last bit from Python's, which is C's
        result = np.float_power(*args)
    elif op in ("not", "and", "or", "xor", "shl", "shr"):
        result = SCALAR_OPS[op].reference(*(x.astype(dtype.value if op == "not" else np.int64) for x in args))
    else:
        result = SCALAR_OPS[op].reference(*args)
    return _held(np.where(functools.reduce(np.logical_or, map(np.isnan, args)), np.nan, result), dtype)


_CALLS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "mul": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "div": lambda a, b: a // np.maximum(b, 1),
    "ge": lambda a: np.where(np.isnan(a), np.nan, a >= 0),
}


def _of_dim(dim: Dim, given: Mapping[Any, Range]) -> Range:
    def call(kind: str, *args: Range) -> Range:
        return _at_corners(lambda *corner: _held(_CALLS[kind](*corner), DataType.INT64), list(args))

    if isinstance(dim, int):
        return _point(_held(dim, DataType.INT64))
    if dim in given:
        return given[dim]
    if not isinstance(dim, S.CallAtom):
        factors = ([_of_dim(scale, given), *(_of_dim(x, given) for x in atoms)] for atoms, scale in terms(dim))
        products = (functools.reduce(functools.partial(call, "mul"), each) for each in factors)
        return functools.reduce(functools.partial(call, "add"), products)
    args = [_of_dim(arg, given) for arg in dim.args]
    negated = call("mul", args[-1], _of_dim(-1, given))
    if dim.kind == "eq":
        return call("mul", call("ge", *args), call("ge", negated))
    if dim.kind != "mod":
        return call(dim.kind, *args)
    divisor = call("max", args[1], _of_dim(1, given))  # as everywhere, a divisor of 0 counts as 1
    low, high = call("add", args[0], call("mul", call("div", *args), call("min", negated, _of_dim(-1, given))))
    return (low, high) if low is high else (np.maximum(low, 0), np.minimum(high, divisor[1] - 1))
