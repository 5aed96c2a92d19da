"""Functions of a float's sign, exponent and significand."""

from __future__ import annotations

from typing import Any, NamedTuple

from nox.dtypes import DataType
from nox.functional.arithmetic import where
from nox.functional.gradients import differentiated_as
from nox.functional.promotion import as_float, promote
from nox.functional.support import factory
from nox.graph.tensor import Tensor

__all__ = ["copysign", "frexp", "ldexp", "nextafter", "signbit"]

_FRACTION_BITS, _BIAS = 52, 1023  # of float64, in which every narrower float is a normal number


class Split(NamedTuple):
    mantissa: Tensor
    exponent: Tensor


def _bits(x: Tensor) -> Tensor:
    return x.bitcast(f"int{8 * x.dtype.itemsize}")


def _power_of_two(exponent: Tensor) -> Tensor:
    return ((exponent + _BIAS) << _FRACTION_BITS).bitcast("float64")


def sort_key(x: Tensor) -> Tensor:
    """For floats, integers in the same order. The two zeros are equal, and NaN is the greatest."""
    if not x.dtype.is_float:
        return x
    magnitude = _bits(x.abs())
    return where(x.isnan(), magnitude.dtype.limits[1], where(x < 0, -magnitude, magnitude))


@factory
def signbit(input: Tensor) -> Tensor:
    """Whether the sign is set, as it is in -0.0."""
    return (_bits(input.cast(input.dtype.compute)) if input.dtype.is_float else input) < 0


@factory
def copysign(input: Any, other: Any) -> Tensor:
    """The magnitude of `input` with the sign of `other`."""
    x, y = promote(input, other, at_least=DataType.FLOAT32)
    return where(signbit(y), -x.abs(), x.abs())


@factory
def nextafter(input: Any, other: Any) -> Tensor:
    """The neighbour of `input` in the direction of `other`."""
    x, goal = promote(input, other, at_least=DataType.FLOAT32)
    magnitude, grows = _bits(x.abs()), (x == 0) | ((goal > x) == (x > 0))
    moved = copysign(where(grows, magnitude + 1, magnitude - 1).bitcast(x.dtype), where(x == 0, goal, x))
    result = where(x.isnan(), x, where(goal.isnan() | (x == goal), goal, moved))
    return differentiated_as(result, where(x == goal, 0, x))


@factory
def frexp(input: Any) -> Split:
    """A mantissa of magnitude 0.5 up to 1, and an int32 exponent of 2. Zero, infinity and NaN get the exponent 0."""
    x = as_float(input)
    wide = x.cast("float64")
    shift = (wide.abs() < 2.0**-1022).cast("int64") * 64  # makes a subnormal number normal
    bits = _bits(wide * _power_of_two(shift))
    exponent = ((bits >> _FRACTION_BITS) & 0x7FF) - (_BIAS - 1)
    mantissa = (bits - (exponent << _FRACTION_BITS)).bitcast("float64").cast(x.dtype)
    splits = x.isfinite() & (x != 0)
    exponent = where(splits, exponent - shift, 0).cast("int32")
    return Split(differentiated_as(where(splits, mantissa, x), ldexp(x, -exponent)), exponent)


@factory
def ldexp(input: Tensor, other: Tensor) -> Tensor:
    """`input * 2**other`. For a float and an integer it is exact, even where the power alone would overflow."""
    if other.dtype.is_float or not input.dtype.is_float:
        return input * other.exp2()
    exponent = other.cast("int64").clamp(-2 * _BIAS - 64, 2 * _BIAS + 64)
    third = exponent.div(3, "trunc")
    factor = _power_of_two(third)
    return (input.cast("float64") * factor * factor * _power_of_two(exponent - 2 * third)).cast(input.dtype)
