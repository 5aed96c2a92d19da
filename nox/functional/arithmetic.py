"""Elementwise arithmetic, comparisons and logic. Operands broadcast, and their types are promoted."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from nox.dtypes import DataType
from nox.errors import ShapeError
from nox.functional.gradients import stopped
from nox.functional.promotion import (
    as_float,
    both_in_float32,
    holding,
    in_float32,
    is_rounded_by,
    promote,
    promoted_type,
    typed,
)
from nox.functional.support import Factory, builder, emit, factory, named, one_of, tensor, value
from nox.graph.tensor import Tensor
from nox.ir.scalar_ops import SCALAR_OPS
from nox.ops import elementwise

__all__ = [
    "abs", "acos", "acosh", "add", "asin", "asinh", "atan", "atan2", "atanh", "bitcast", "bitwise_and",
    "bitwise_left_shift", "bitwise_not", "bitwise_or", "bitwise_right_shift", "bitwise_xor", "cast", "ceil", "clamp",
    "clamp_max", "clamp_min", "clip", "cos", "cosh", "div", "divide", "eq", "erf", "exp", "exp2", "expm1", "floor",
    "floor_divide", "fmax", "fmin", "fmod", "ge", "greater", "greater_equal", "gt", "hypot", "isfinite", "isinf",
    "isnan", "le", "lerp", "less", "less_equal", "log1p", "logaddexp", "logical_and", "logical_not", "logical_or",
    "logical_xor", "lt", "masked_fill", "maximum", "minimum", "mul", "multiply", "nan_to_num", "ne", "neg", "negative",
    "not_equal", "pow", "reciprocal", "remainder", "round", "rsqrt", "sign", "sin", "sinh", "sqrt", "square", "sub",
    "subtract", "tan", "tanh", "trunc", "type_as", "where",
]  # fmt: skip

_Unary = Factory[[Any], Tensor]
_Binary = Factory[[Any, Any], Tensor]


def scalar_op(op: str, *operands: Any, at_least: DataType | None = None, tie_winner: int | None = None) -> Tensor:
    """One scalar op, on promoted operands."""
    dtype = promoted_type(*operands, at_least=at_least)
    compares = SCALAR_OPS[op].compares
    wide = holding(dtype, operands, compares)
    if op in ("mul", "div") and any(is_rounded_by(dtype, x) for x in operands):
        wide = dtype.compute  # as in torch, which does round the number in a sum or a comparison
    device = next((x.device for x in operands if isinstance(x, Tensor)), None)
    result = emit(partial(elementwise.apply, tie_winner=tie_winner), op, *(typed(x, wide, device) for x in operands))
    return result if compares else typed(result, dtype)


def _unary(name: str, op: str | None = None, at_least: DataType | None = DataType.FLOAT32) -> _Unary:
    return named(name, f"Elementwise {name}.", lambda input: scalar_op(op or name, input, at_least=at_least))


def _binary(name: str, op: str | None = None, on_bools: str | None = None, swap: bool = False) -> _Binary:
    def function(a: Any, b: Any) -> Tensor:
        row = on_bools if on_bools and promoted_type(a, b) is DataType.BOOL else op or name
        return scalar_op(row, b, a) if swap else scalar_op(row, a, b)

    return named(name, f"Elementwise {name}.", function)


def _rounding(name: str) -> _Unary:
    def function(input: Any) -> Tensor:
        return scalar_op(name, input) if tensor(input).dtype.is_float else tensor(input)

    return named(name, f"Elementwise {name}; integers stay as they are.", function)


def _logical(name: str, op: str) -> _Binary:
    return named(
        name, f"Elementwise {op} of truth values.", lambda a, b: scalar_op(op, cast(a, "bool"), cast(b, "bool"))
    )


exp, expm1, log1p, sqrt, erf = map(_unary, ("exp", "expm1", "log1p", "sqrt", "erf"))
sin, cos, tan, asin, acos, atan = map(_unary, ("sin", "cos", "tan", "asin", "acos", "atan"))
sinh, cosh, tanh, asinh, acosh, atanh = map(_unary, ("sinh", "cosh", "tanh", "asinh", "acosh", "atanh"))
floor, ceil, round = map(_rounding, ("floor", "ceil", "round"))
neg, abs, bitwise_not = _unary("neg", None, None), _unary("abs", None, None), _unary("bitwise_not", "not", None)
add, sub, mul = _binary("add", on_bools="or"), _binary("sub"), _binary("mul", on_bools="and")
minimum, maximum = _binary("minimum", "min", "and"), _binary("maximum", "max", "or")
fmod = _binary("fmod", "remainder")
eq, ne, lt, le = map(_binary, ("eq", "ne", "lt", "le"))
gt, ge = _binary("gt", "lt", swap=True), _binary("ge", "le", swap=True)
greater, greater_equal = _binary("greater", "lt", swap=True), _binary("greater_equal", "le", swap=True)
less, less_equal, not_equal = _binary("less", "lt"), _binary("less_equal", "le"), _binary("not_equal", "ne")
bitwise_and, bitwise_or, bitwise_xor = (_binary(f"bitwise_{op}", op) for op in ("and", "or", "xor"))
bitwise_left_shift, bitwise_right_shift = _binary("bitwise_left_shift", "shl"), _binary("bitwise_right_shift", "shr")
logical_and, logical_or, logical_xor = (_logical(f"logical_{op}", op) for op in ("and", "or", "xor"))


@factory
def cast(input: Any, dtype: Any) -> Tensor:
    """Converts to another element type. A float loses its fraction on the way to an integer."""
    return typed(input, DataType.of(dtype))


@factory
def type_as(input: Any, other: Tensor) -> Tensor:
    """Converts to the element type of `other`."""
    return cast(input, other.dtype)


@factory
def bitcast(input: Tensor, dtype: Any) -> Tensor:
    """Reads the same bits as another type of the same size."""
    dtype = DataType.of(dtype)
    if dtype.itemsize != input.dtype.itemsize:
        raise ShapeError(f"{builder().where}cannot read {input.dtype} as {dtype}; both must be of one size")
    if dtype is input.dtype or DataType.BOOL in (dtype, input.dtype):  # a bool is the byte 0 or 1
        return cast(input, dtype)
    return Tensor.of(builder().emit(elementwise.Bitcast(dtype), value(input)))


@factory
def div(a: Any, b: Any, rounding_mode: str | None = None) -> Tensor:
    """True division, or with `rounding_mode` "trunc" or "floor" the rounded quotient. An integer over 0 gives 0."""
    if rounding_mode is None:
        return scalar_op("div", a, b, at_least=DataType.FLOAT32)
    one_of("rounding_mode", rounding_mode, (None, "trunc", "floor"))
    dtype, by_number = promoted_type(a, b), not (isinstance(b, Tensor) and b.ndim)
    if dtype is not dtype.compute and by_number:  # a number is not rounded to 16 bits: the result would jump
        device = next((x.device for x in (a, b) if isinstance(x, Tensor)), None)
        a, b = (typed(cast(x, dtype) if isinstance(x, Tensor) else x, dtype.compute, device) for x in (a, b))
        return cast(div(a, b, rounding_mode), dtype)
    a, b = promote(a, b)
    if a.dtype.is_integer and elementwise.uniform(value(b)) == 1:
        return mul(a, b)
    if rounding_mode == "trunc":
        return trunc(div(a, b)) if a.dtype.is_float else scalar_op("quotient", a, b)
    rest = fmod(a, b)
    borrowed = cast(_signs_differ(rest, b), a.dtype)
    if not a.dtype.is_float:
        return scalar_op("quotient", a, b) - borrowed
    # Once the remainder is gone the quotient is whole but for rounding, where flooring `a / b` can be off by one.
    quotient = _stored(_stored(_stored(a - rest) / b) - borrowed)
    below = floor(quotient)
    whole = where(quotient - below > 0.5, below + 1, below)
    return where(b == 0, a / b, where(quotient == 0, a / b * 0, whole))  # a zero has the sign of `a / b`


_POWERS: dict[float, Callable[[Tensor], Tensor]] = {
    0.5: sqrt,
    -0.5: lambda x: div(1, sqrt(x)),
    -1: lambda x: div(1, x),
    -2: lambda x: div(1, mul(x, x)),
}


@factory
def pow(a: Any, b: Any) -> Tensor:
    """`a` to the power `b`, as C's `pow`. As in torch, the numbers 0.5, -0.5, -1 and -2 take roots and reciprocals."""
    dtype = promoted_type(a, b)
    shortcut = _POWERS.get(float(b)) if isinstance(b, numbers.Real) and dtype.is_float else None
    if shortcut is None or dtype is DataType.FLOAT16:  # torch's CPU kernel for that type has no shortcuts
        return scalar_op("pow", a, b)
    return typed(shortcut(typed(a, dtype.compute)), dtype)


@factory
def floor_divide(a: Any, b: Any) -> Tensor:
    """The quotient, rounded down."""
    return div(a, b, "floor")


@factory
def remainder(a: Any, b: Any) -> Tensor:
    """The remainder with the sign of the divisor, as Python's `%`."""
    a, b = promote(a, b)
    rest = fmod(a, b)
    return where(_signs_differ(rest, b), rest + b, rest)


def _stored(x: Tensor) -> Tensor:
    """`x`, rounded to its type. A fused kernel would keep a 16-bit float in float32."""
    return cast(cast(x, x.dtype.compute), x.dtype)


def _signs_differ(rest: Tensor, divisor: Tensor) -> Tensor:
    return ((rest < 0) & (divisor > 0)) | ((rest > 0) & (divisor < 0))


@factory
def where(condition: Any, a: Any, b: Any) -> Tensor:
    """`a` where the condition holds, else `b`."""
    return emit(elementwise.apply, "where", cast(condition, DataType.BOOL), *promote(a, b))


@factory
def masked_fill(input: Tensor, mask: Any, value: Any) -> Tensor:
    """`value` where the mask holds, else `input`."""
    return where(mask, typed(value, input.dtype, input.device), input)


@factory
def clamp(input: Any, min: Any = None, max: Any = None) -> Tensor:
    """Raises to `min` and then lowers to `max`."""
    result = clamped(input, min, max, passes_at_bounds=True)
    if isinstance(min, Tensor) and isinstance(max, Tensor) and result.dtype.is_float:
        return stopped(result, (min == max) & lt(input, min))  # torch gives that gradient to neither bound
    return result


def clamped(x: Any, low: Any, high: Any, passes_at_bounds: bool) -> Tensor:
    """`clamp`, where an element that equals a bound gets all of the gradient or none."""
    for op, on_bools, bound in (("max", "or", low), ("min", "and", high)):
        if bound is not None:
            row = on_bools if promoted_type(x, bound) is DataType.BOOL else op
            x = scalar_op(row, x, bound, tie_winner=0 if passes_at_bounds else 1)
    return tensor(x)


@factory
def fmax(input: Any, other: Any) -> Tensor:
    """`maximum` that takes a number over a NaN."""
    a, b = promote(input, other)
    return where((a >= b) | isnan(b), a, b)


@factory
def fmin(input: Any, other: Any) -> Tensor:
    """`minimum` that takes a number over a NaN."""
    a, b = promote(input, other)
    return where((a <= b) | isnan(b), a, b)


@both_in_float32
def hypot(input: Tensor, other: Any) -> Tensor:
    """`sqrt(input**2 + other**2)`, without overflow or underflow."""
    a, b = (typed(x, DataType.FLOAT64, input.device) for x in (input, other))
    scale = typed(1, a.dtype, a.device)
    if input.dtype is DataType.FLOAT64:  # the squares of narrower floats fit as they are
        larger = maximum(abs(a), abs(b))
        scale = where(larger > 2.0**500, 2.0**-600, where(larger < 2.0**-500, 2.0**600, scale))
    return where(isinf(a) | isinf(b), math.inf, sqrt(square(a * scale) + square(b * scale)) / scale)


@factory
def atan2(a: Any, b: Any) -> Tensor:
    """The angle of the point (b, a)."""
    return scalar_op("atan2", a, b, at_least=DataType.FLOAT32)


@factory
def logical_not(input: Any) -> Tensor:
    """Elementwise negation of truth values."""
    return ~cast(input, DataType.BOOL)


@factory
def trunc(input: Tensor) -> Tensor:
    """Rounds towards zero."""
    return where(input < 0, ceil(input), floor(input)) if input.dtype.is_float else input


@factory
def sign(input: Tensor) -> Tensor:
    """-1, 0 or 1; a NaN stays."""
    if input.dtype is DataType.BOOL:
        return input
    return where(input > 0, 1, input if input.dtype.is_unsigned else where(input < 0, -1, abs(input)))


@factory
def isnan(input: Tensor) -> Tensor:
    """Whether each element is NaN."""
    return ne(input, input)


@factory
def isinf(input: Tensor) -> Tensor:
    """Whether each element is infinite."""
    return abs(as_float(input)) == math.inf


@factory
def isfinite(input: Tensor) -> Tensor:
    """Whether each element is neither infinite nor NaN."""
    return abs(as_float(input)) < math.inf


@factory
def nan_to_num(input: Tensor, nan: float = 0.0, posinf: float | None = None, neginf: float | None = None) -> Tensor:
    """Replaces NaN and the infinities, the latter by default with the extremes of the type."""
    if not input.dtype.is_float:
        return input
    largest = torch.finfo(input.dtype.torch).max
    result = masked_fill(input, input == math.inf, largest if posinf is None else posinf)
    result = masked_fill(result, input == -math.inf, -largest if neginf is None else neginf)
    return masked_fill(result, isnan(input), nan)


@both_in_float32
def lerp(input: Tensor, end: Any, weight: Any) -> Tensor:
    """`input + weight * (end - input)`, from the nearer end, so that a weight of 1 gives `end` itself."""
    span = sub(end, input)
    if isinstance(weight, int | float):
        return input + span * weight if -0.5 < weight < 0.5 else end - span * (1 - weight)
    share = typed(weight, span.dtype, input.device)
    return where(abs(share) < 0.5, input + span * share, end - span * (1 - share))


@both_in_float32
def logaddexp(input: Tensor, other: Any) -> Tensor:
    """`log(exp(input) + exp(other))`, without overflow."""
    gap = where(input == other, 0, abs(input - other))  # equal infinities are no distance apart
    return maximum(input, other) + log1p(exp(-gap))


@in_float32
def rsqrt(input: Tensor) -> Tensor:
    """`1 / sqrt(x)`."""
    return div(1, sqrt(input))


exp2 = named("exp2", "2 to the power x.", lambda input: pow(2, as_float(input)))
clamp_min = named("clamp_min", "Raises to `min`.", lambda input, min: clamp(input, min))
clamp_max = named("clamp_max", "Lowers to `max`.", lambda input, max: clamp(input, None, max))
reciprocal = named("reciprocal", "1 / x.", lambda input: div(1, input))
square = named("square", "x * x.", lambda input: mul(input, input))
clip, subtract, multiply, divide, negative = clamp, sub, mul, div, neg
