"""Float arithmetic on dims that ends in an integer, such as `int(floor(float(height) * 0.5))`, as host integers.

Exporters write sizes for Resize and for padding this way. Each float is followed as a ratio of integers, for as long as
rounding provably cannot move it across an integer anywhere in the domain. `float_formulas` takes the other cases.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from fractions import Fraction

import numpy as np

from nox import symbolic as S
from nox.dtypes import DataType
from nox.ir import scalar as K
from nox.ir.scalar import Scalar
from nox.ir.scalar_ops import SCALAR_OPS
from nox.symbolic import Dim

_EXACT_UP_TO = {DataType.FLOAT32: 2**24, DataType.FLOAT64: 2**53}
_MAX_ENUMERATED = 2**20


@dataclass(frozen=True)
class _Ratio:
    """A float that equals this ratio wherever that is an integer, and elsewhere lies between the same two integers."""

    numerator: Dim
    denominator: Dim = 1  # positive
    error: Fraction = Fraction(0)  # the most that the float is off, in units of 1 / denominator; less than 1

    @property
    def is_integer(self) -> bool:
        return self.denominator == 1


def as_dim(scalar: Scalar) -> Dim | None:
    """The expression that an integer or boolean scalar equals, even if floats lie on the way to it."""
    if (dim := K.as_dim(scalar)) is not None:
        return dim
    ratios: dict[Scalar, _Ratio] = {}
    for each in K.walk([scalar]):
        ratio = _follow(each, [ratios[operand] for operand in each.operands])
        if ratio is None:
            return None
        ratios[each] = ratio
    return ratios[scalar].numerator


def _follow(scalar: Scalar, args: list[_Ratio]) -> _Ratio | None:
    dtype = scalar.dtype
    if dtype.is_float and dtype not in _EXACT_UP_TO:
        return None
    if isinstance(scalar, K.Const):
        return _Ratio(*scalar.value.as_integer_ratio()) if math.isfinite(scalar.value) else None
    if isinstance(scalar, K.Index):
        return _stored(_Ratio(scalar.dim), dtype) if dtype.is_float else _Ratio(scalar.dim)
    if not isinstance(scalar, K.Apply):
        return None
    if dtype.is_float:
        return _float_result(scalar.op, args, dtype)
    if not any(arg.dtype.is_float for arg in scalar.args):
        known = [K.index(ratio.numerator, arg.dtype) for ratio, arg in zip(args, scalar.args)]
        if scalar.op == "bitcast":
            return None
        dim = K.as_dim(K.cast(known[0], dtype) if scalar.op == "cast" else K.apply(scalar.op, *known))
    elif scalar.op == "cast":
        top, bottom = args[0].numerator, args[0].denominator
        whole = S.maximum(top, 0) // bottom - S.maximum(-top, 0) // bottom
        dim = S.negate(S.eq(top, 0)) if dtype is DataType.BOOL else whole if K.fits(whole, dtype) else None
    else:
        pair = _aligned(*args) if scalar.op != "bitcast" else None
        dim = _on_integers(scalar.op, pair[0].numerator, pair[1].numerator) if pair else None
    return None if dim is None else _Ratio(dim)


def _float_result(op: str, args: list[_Ratio], dtype: DataType) -> _Ratio | None:
    x = args[0]
    if op == "cast":
        return _stored(x, dtype)
    if op in ("floor", "ceil"):
        return _Ratio(x.numerator // x.denominator if op == "floor" else S.ceildiv(x.numerator, x.denominator))
    if op == "round" and not x.error:  # a half goes up, and back down if that is odd
        raised, whole = 2 * x.numerator + x.denominator, 2 * x.denominator
        return _Ratio(raised // whole - S.eq(raised % (2 * whole), whole))
    if op in ("neg", "abs"):
        return replace(x, numerator=-x.numerator if op == "neg" else S.maximum(x.numerator, -x.numerator))
    if op in ("add", "sub", "min", "max", "where") and (pair := _aligned(*args[-2:])):
        conditions = [x.numerator] if op == "where" else []
        numerator = _on_integers(op, *conditions, pair[0].numerator, pair[1].numerator)
        assert numerator is not None
        return _stored(_Ratio(numerator, pair[0].denominator, pair[0].error + pair[1].error), dtype)
    if op not in ("mul", "div") or x.error or args[1].error:
        return None
    y = args[1]
    if op == "div":
        if not S.nonnegative(y.numerator - 1):
            return None
        return _stored(_Ratio(x.numerator * y.denominator, x.denominator * y.numerator), dtype)
    product = _stored(_Ratio(x.numerator * y.numerator, x.denominator * y.denominator), dtype)
    return product or _scaled(x, y, dtype) or _scaled(y, x, dtype)


def _on_integers(op: str, *args: Dim) -> Dim | None:
    rule = SCALAR_OPS[op].symbolic
    return rule(*args) if rule else None


def _aligned(x: _Ratio, y: _Ratio) -> tuple[_Ratio, _Ratio] | None:
    """The two over one denominator. A rounded float is only known in relation to integers."""
    if (x.error and not y.is_integer) or (y.error and not x.is_integer):
        return None
    if x.denominator == y.denominator:
        return x, y
    common = x.denominator * y.denominator
    return _Ratio(x.numerator * y.denominator, common, x.error), _Ratio(y.numerator * x.denominator, common, y.error)


def _stored(ratio: _Ratio, dtype: DataType) -> _Ratio | None:
    """The ratio once it has been rounded to `dtype`."""
    low, high = S.bounds(ratio.numerator)
    rounding = Fraction(max(-low, high), _EXACT_UP_TO[dtype])
    if rounding > 1 or S.bounds(ratio.denominator)[1] > 2**100:  # the second keeps clear of underflow
        return None
    if not ratio.error and isinstance(ratio.denominator, int) and ratio.denominator.bit_count() == 1:
        return ratio
    error = ratio.error + rounding + Fraction(1, _EXACT_UP_TO[dtype])
    return replace(ratio, error=error) if error < 1 else None


def _scaled(count: _Ratio, factor: _Ratio, dtype: DataType) -> _Ratio | None:
    """An integer times a constant that stands for a simple fraction, such as 0.1. Every case is tried."""
    low, high = S.bounds(count.numerator)
    if not (count.is_integer and isinstance(factor.numerator, int) and isinstance(factor.denominator, int)):
        return None
    if max(-low, high) > _MAX_ENUMERATED or abs(factor.numerator) > _MAX_ENUMERATED * factor.denominator:
        return None
    given = Fraction(factor.numerator, factor.denominator)
    meant, counts = given.limit_denominator(1000), np.arange(low, high + 1)
    floats, tops = counts.astype(dtype.value) * np.array(float(given), dtype.value), counts * meant.numerator
    if (np.floor(floats) != tops // meant.denominator).any() or (
        np.ceil(floats) != -(-tops // meant.denominator)
    ).any():
        return None
    unknown = 1 - Fraction(1, 2**64)  # the trial shows on which side of each integer it lies, but not how far
    return _Ratio(
        count.numerator * meant.numerator, meant.denominator, unknown if meant.denominator > 1 else Fraction(0)
    )
