"""Elementwise operators and activations."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from nox import functional as F
from nox import symbolic as S
from nox.dtypes import DataType
from nox.frontends.pytorch.operators.table import aten, same_as_factory, with_node
from nox.functional.promotion import as_float, promoted_type, typed
from nox.functional.selection import checked
from nox.functional.support import tensor, value
from nox.graph import scope
from nox.graph.control import Loop
from nox.graph.tensor import Tensor
from nox.ops.elementwise import uniform

same_as_factory(
    "abs acos acosh asin asinh atan atanh bitwise_not ceil cos cosh erf exp exp2 expm1 floor isfinite isinf isnan log "
    "log10 log1p log2 logical_and logical_not logical_or logical_xor neg reciprocal round rsqrt sin sinh "
    "sqrt tan tanh trunc celu gelu glu hardsigmoid hardswish hardtanh leaky_relu mish prelu relu selu sigmoid silu "
    "digamma erfc erfinv frexp lgamma signbit"
)
for _name in ("erfcx", "log_ndtr", "ndtri"):
    aten(f"special_{_name}")(getattr(F, _name))


def wrapped(x: Any, dtype: DataType) -> Any:
    """An int or a dim as torch reads it in an integer type, which keeps only its low bits. Anything else stays."""
    if not dtype.is_integer or not isinstance(x, int | S.Expr) or not scope.current().out_of_range(x, dtype):
        return x
    least, most = dtype.limits
    return (x - least) % (most - least + 1) + least if isinstance(x, int) else F.full((), x, "int64").cast(dtype)


def _in_result_type(function: Callable[..., Tensor], scales: bool = False) -> Callable[..., Tensor]:
    """Promotion is torch's, which unlike nox's lets a tensor of rank 0 count only for its kind.

    An operator that `scales` 16-bit floats by such a tensor reads it as float32.
    """

    @with_node
    def promoted(node: fx.Node, *args: Any, **kwargs: Any) -> Tensor:
        dtype = DataType.of(node.meta["val"].dtype)
        operands = [x.cast(dtype) if isinstance(x, Tensor) else wrapped(x, dtype) for x in args]
        if scales and isinstance(args[1], Tensor) and not args[1].ndim:
            operands[1] = args[1].cast(dtype.compute)
        return function(*operands, **{key: wrapped(x, dtype) for key, x in kwargs.items()})

    return promoted


def _in_common_type(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """torch first rounds or wraps a scalar to the type of the other operand, so a float16 0.1 equals 0.1."""

    @with_node
    def promoted(node: fx.Node, *args: Any) -> Tensor:
        traced = [each.meta["val"] if isinstance(each, fx.Node) else each for each in node.args]
        dtype = torch.result_type(*map(_stand_in, traced))
        return function(*(_converted(x, dtype) for x in args))

    return promoted


def _converted(x: Any, dtype: torch.dtype) -> Any:
    x = wrapped(x, DataType.of(dtype))
    if isinstance(x, int | float):
        return F.constant(torch.tensor(x, dtype=torch.float64 if isinstance(x, float) else None).to(dtype))
    return x.cast(dtype) if isinstance(x, Tensor) else x


def _stand_in(traced: Any) -> Any:
    """A plain value that counts in promotion as `traced` does."""
    if isinstance(traced, torch.Tensor):
        return torch.empty([0] * traced.ndim, dtype=traced.dtype)
    return {torch.SymInt: 0, torch.SymFloat: 0.0, torch.SymBool: False}.get(type(traced), traced)


def _with_alpha(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def combine(a: Any, b: Any, alpha: Any = 1) -> Tensor:
        if isinstance(alpha, int | float) and alpha == 1:
            return function(a, b)
        dtype = promoted_type(a, b)
        return function(a, typed(b, dtype).cast(dtype.compute) * alpha)

    return _in_result_type(combine)


def dividing(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """torch refuses to divide an integer by 0, where the factories give 0."""

    def divide(a: Any, b: Any, **options: Any) -> Tensor:
        dtype = promoted_type(a, b)
        if dtype.is_integer and uniform(value(holds := tensor(b) != 0)) != 1:
            b = checked(typed(b, dtype), holds, "an integer is divided by 0")
        return function(a, b, **options)

    return divide


_ARITHMETIC = (
    "atan2 bitwise_and bitwise_left_shift bitwise_or bitwise_right_shift bitwise_xor clamp clamp_max clamp_min "
    "copysign fmax fmin hypot lerp maximum minimum nextafter pow"
)
for _name in _ARITHMETIC.split():
    aten(_name)(_in_result_type(getattr(F, _name)))
for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    aten(_name)(_in_common_type(getattr(F, _name)))
aten("mul")(_in_result_type(F.mul, scales=True))
aten("div")(_in_result_type(F.div, scales=True))
aten("div.Scalar_mode div.Tensor_mode")(_in_result_type(dividing(F.div), scales=True))
aten("floor_divide")(_in_result_type(dividing(F.floor_divide), scales=True))
aten("fmod")(_in_common_type(dividing(F.fmod)))
aten("remainder")(_in_common_type(dividing(F.remainder)))
aten("add")(_with_alpha(F.add))
aten("sub")(_with_alpha(F.sub))
aten("__lshift__")(_in_result_type(F.bitwise_left_shift))
aten("__rshift__")(_in_result_type(F.bitwise_right_shift))
aten("ldexp")(F.ldexp)
aten("addcmul")(_in_result_type(lambda x, a, b, value=1: x + a.cast(a.dtype.compute) * value * b))
aten("addcdiv")(_in_result_type(lambda x, a, b, value=1: x + a.cast(a.dtype.compute) * value / b))
aten("angle")(lambda x: F.where(x.isnan(), x, (x < 0).cast(as_float(x).dtype) * math.pi))
aten("frac")(lambda x: x - x.trunc())
aten("masked_fill")(lambda x, mask, value: x.masked_fill(mask, wrapped(value, x.dtype)))
aten("sign")(lambda x: x.sign().masked_fill(x.isnan(), 0))


@aten("where.self")
@with_node
def where(node: fx.Node, condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return F.where(condition, a.cast(node.meta["val"].dtype), b.cast(node.meta["val"].dtype))


@aten("isclose")
def isclose(a: Tensor, b: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> Tensor:
    is_same = (a == b) | (a.isnan() & b.isnan() & equal_nan)
    if rtol == atol == 0:  # floats could not tell large integers apart
        return is_same
    gap = (as_float(a) - as_float(b)).abs()
    return is_same | (gap.isfinite() & (gap <= (as_float(b) * rtol).abs() + atol))


@aten("gcd")
@_in_result_type
def gcd(x: Tensor, y: Tensor) -> Tensor:
    """Euclid's algorithm, until every element is done."""
    loop = Loop()
    loop.init_inputs = F.broadcast_tensors(x.abs(), y.abs())
    with loop.body() as body:
        a, b = body.inputs
        rest = b.fmod(F.where(a == 0, 1, a))
        body.add_output(rest)
        body.add_output(F.where(a == 0, b, a))
        loop.continue_if(rest.any())
    return loop.outputs[1]


@aten("round.decimals")
def round_to_decimals(x: Tensor, decimals: int) -> Tensor:
    wide, scale = x.cast(x.dtype.compute), 10.0 ** abs(decimals)  # scaling would overflow 16 bits
    return (wide * scale).round() / scale if decimals >= 0 else (wide / scale).round() * scale


@aten("elu")
def elu(x: Tensor, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Tensor:
    wide = x.cast(x.dtype.compute)
    return F.where(wide > 0, wide, F.where(wide > 0, 0, wide * input_scale).expm1() * alpha) * scale
