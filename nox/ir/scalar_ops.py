"""The one table of scalar operations, with their derivatives. Each back end adds a spelling per row."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from nox import symbolic as S
from nox.dtypes import DataType
from nox.ir.terms import Term
from nox.symbolic import Dim


@dataclass(frozen=True)
class ScalarOp:
    kinds: str  # the operand types that it takes: f for float, i for integer, b for bool
    reference: Callable[..., Any]  # on NumPy arrays
    symbolic: Callable[..., Dim | None] | None = None  # on host integers; None where it cannot say
    cost: int = 1  # in additions, roughly
    compares: bool = False  # the result is bool
    gradients: tuple[Callable[..., Term] | None, ...] = ()
    """For each operand, its gradient from that of the result, the result and the operands. None is zero."""
    definition: Callable[[Term], Term] | None = None
    """The other ops that kernels compute it with. Such a row is there for its derivative, and has no spelling."""

    @property
    def arity(self) -> int:
        return self.reference.nin if isinstance(self.reference, np.ufunc) else self.reference.__code__.co_argcount

    def accepts(self, dtype: DataType) -> bool:
        return ("f" if dtype.is_float else "i" if dtype.is_integer else "b") in self.kinds


def _quotient(a: Any, b: Any) -> Any:
    return (a - np.fmod(a, b)) // b


def _power(a: Any, b: Any) -> Any:
    if a.dtype.kind == "f":  # for one exponent of 0.5 NumPy takes a square root, which differs at -0 and -inf
        return np.power(np.where((b == 0.5) & ((a == 0) | np.isinf(a)), np.abs(a), a), b)
    return np.where(b < 0, np.where(np.abs(a) == 1, np.power(a, b & 1), 0), np.power(a, np.maximum(b, 0)))


def _symbolic_quotient(a: Dim, b: Dim) -> Dim | None:
    if isinstance(b, int) and b < 0:
        return _symbolic_quotient(-a, -b)
    if b == 0 or not S.nonnegative(b):
        return None
    return (S.maximum(a, 0) // b - S.maximum(-a, 0) // b) * S.ge(b, 1)


def _symbolic_remainder(a: Dim, b: Dim) -> Dim | None:
    if not S.nonnegative(b - 1):
        return None
    return S.maximum(a, 0) % b - S.maximum(-a, 0) % b


def _on_booleans(function: Callable[..., Dim]) -> Callable[..., Dim | None]:
    return lambda *args: function(*args) if all(S.within(arg, 2) for arg in args) else None


def _extreme(loses: Callable[[Term, Term], Term]) -> tuple[Callable[..., Term], ...]:
    """Equal operands share the gradient."""

    def share(g: Term, own: Term, other: Term) -> Term:
        return own.equals(other).where(g * 0.5, loses(own, other).where(0, g))

    return lambda g, y, a, b: share(g, a, b), lambda g, y, a, b: share(g, b, a)


def _over_squared_radius(g: Term, a: Term, b: Term) -> Term:
    square = a * a + b * b
    return square.equals(0).where(0, g / square)


_POWER = (
    lambda g, y, a, b: b.equals(0).where(0, g * (b * a ** (b - 1))),
    lambda g, y, a, b: g * (a.equals(0) & (b >= 0)).where(0, y * a.apply("log")),
)

_TRANSCENDENTAL: dict[str, tuple[Callable[..., Any], ...]] = {
    "exp": (np.exp, lambda g, y, x: g * y),
    "expm1": (np.expm1, lambda g, y, x: g * (y + 1)),
    "log": (np.log, lambda g, y, x: g / x),
    "log1p": (np.log1p, lambda g, y, x: g / (x + 1)),
    "tanh": (np.tanh, lambda g, y, x: g * (1 - y * y)),
    "erf": (
        lambda x: torch.erf(torch.from_numpy(np.array(x))).numpy(),
        lambda g, y, x: g * (2 / math.sqrt(math.pi) * (-(x * x)).apply("exp")),
    ),
    "sin": (np.sin, lambda g, y, x: g * x.apply("cos")),
    "cos": (np.cos, lambda g, y, x: -(g * x.apply("sin"))),
    "tan": (np.tan, lambda g, y, x: g * (1 + y * y)),
    "asin": (np.arcsin, lambda g, y, x: g / (1 - x * x).apply("sqrt")),
    "acos": (np.arccos, lambda g, y, x: -g / (1 - x * x).apply("sqrt")),
    "atan": (np.arctan, lambda g, y, x: g / (1 + x * x)),
    "atan2": (
        np.arctan2,
        lambda g, y, a, b: b * _over_squared_radius(g, a, b),
        lambda g, y, a, b: -a * _over_squared_radius(g, a, b),
    ),
    "sinh": (np.sinh, lambda g, y, x: g * x.apply("cosh")),
    "cosh": (np.cosh, lambda g, y, x: g * x.apply("sinh")),
    "asinh": (np.arcsinh, lambda g, y, x: g / (x * x + 1).apply("sqrt")),
    "acosh": (np.arccosh, lambda g, y, x: g / (x * x - 1).apply("sqrt")),
    "atanh": (np.arctanh, lambda g, y, x: g / (1 - x * x)),
}


def _defined(definition: Callable[[Term], Term], cost: int, gradient: Callable[..., Term]) -> ScalarOp:
    def reference(x: Any) -> Any:
        def do(op: str, *operands: Any) -> Any:
            numbers = (np.asarray(each, x.dtype) if type(each) in (int, float) else each for each in operands)
            return SCALAR_OPS[op].reference(*numbers)

        return definition(Term(x, do)).value

    return ScalarOp("f", reference, cost=cost, gradients=(gradient,), definition=definition)


def _silu_gradient(g: Term, y: Term, x: Term) -> Term:
    gate = x.apply("sigmoid")
    return g * (gate * (1 + x * (1 - gate)))


def _twice_normal_cdf(x: Term) -> Term:
    return 1 + (x * math.sqrt(0.5)).apply("erf")


def _gelu_gradient(g: Term, y: Term, x: Term) -> Term:
    return g * (0.5 * _twice_normal_cdf(x) + x * ((x * x * -0.5).apply("exp") * math.sqrt(0.5 / math.pi)))


_GELU_SLOPE, _GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715


def _gelu_tanh(x: Term) -> Term:
    return (_GELU_SLOPE * (x + _GELU_CUBIC * (x * x * x))).apply("tanh")


def _gelu_tanh_gradient(g: Term, y: Term, x: Term) -> Term:
    t, slope = _gelu_tanh(x), _GELU_SLOPE + 3 * _GELU_SLOPE * _GELU_CUBIC * (x * x)
    return g * (0.5 * (1 + t + x * (1 - t * t) * slope))


# Integers wrap. Dividing one by zero gives 0, and a shift by the width or more shifts everything out.
# `min` and `max` pass a NaN on. `round` goes to the even neighbour. `where` takes a bool and then two like operands.
SCALAR_OPS: dict[str, ScalarOp] = {
    "add": ScalarOp("fi", np.add, operator.add, gradients=(lambda g, *_: g, lambda g, *_: g)),
    "sub": ScalarOp("fi", np.subtract, operator.sub, gradients=(lambda g, *_: g, lambda g, *_: -g)),
    "mul": ScalarOp("fi", np.multiply, operator.mul, gradients=(lambda g, y, a, b: g * b, lambda g, y, a, b: g * a)),
    "div": ScalarOp("f", np.divide, cost=4, gradients=(lambda g, y, a, b: g / b, lambda g, y, a, b: -(g * y) / b)),
    "quotient": ScalarOp("i", _quotient, _symbolic_quotient, cost=16),  # towards zero
    "remainder": ScalarOp(  # with the sign of the dividend
        "fi",
        np.fmod,
        _symbolic_remainder,
        cost=16,
        gradients=(lambda g, *_: g, lambda g, y, a, b: g * ((y - a) / b).apply("round")),
    ),
    "pow": ScalarOp("fi", _power, cost=32, gradients=_POWER),
    "neg": ScalarOp("fi", np.negative, operator.neg, gradients=(lambda g, *_: -g,)),
    "abs": ScalarOp(
        "fi", np.abs, lambda a: S.maximum(a, -a), gradients=(lambda g, y, x: (x > 0).where(g, (x < 0).where(-g, 0)),)
    ),
    "min": ScalarOp("fi", np.minimum, S.minimum, gradients=_extreme(operator.gt)),
    "max": ScalarOp("fi", np.maximum, S.maximum, gradients=_extreme(operator.lt)),
    "sqrt": ScalarOp("f", np.sqrt, cost=4, gradients=(lambda g, y, x: g / (2 * y),)),
    "floor": ScalarOp("f", np.floor, gradients=(None,)),
    "ceil": ScalarOp("f", np.ceil, gradients=(None,)),
    "round": ScalarOp("f", np.rint, gradients=(None,)),
    "not": ScalarOp("ib", np.invert),
    "and": ScalarOp("ib", np.bitwise_and, _on_booleans(operator.mul)),
    "or": ScalarOp("ib", np.bitwise_or, _on_booleans(S.either)),
    "xor": ScalarOp("ib", np.bitwise_xor, _on_booleans(lambda a, b: S.negate(S.eq(a, b)))),
    "shl": ScalarOp("i", np.left_shift),
    "shr": ScalarOp("i", np.right_shift),
    "eq": ScalarOp("fib", np.equal, S.eq, compares=True),
    "ne": ScalarOp("fib", np.not_equal, lambda a, b: S.negate(S.eq(a, b)), compares=True),
    "lt": ScalarOp("fib", np.less, S.lt, compares=True),
    "le": ScalarOp("fib", np.less_equal, S.le, compares=True),
    "where": ScalarOp(
        "fib",
        lambda c, a, b: np.where(c, a, b),
        S.select,
        gradients=(None, lambda g, y, c, *_: c.where(g, 0), lambda g, y, c, *_: c.where(0, g)),
    ),
    **{name: ScalarOp("f", row[0], cost=16, gradients=row[1:]) for name, row in _TRANSCENDENTAL.items()},
    "sigmoid": _defined(lambda x: 1 / (1 + (-x).apply("exp")), 22, lambda g, y, x: g * ((1 - y) * y)),
    "silu": _defined(lambda x: x / (1 + (-x).apply("exp")), 22, _silu_gradient),
    "gelu": _defined(lambda x: 0.5 * x * _twice_normal_cdf(x), 20, _gelu_gradient),
    "gelu_tanh": _defined(lambda x: 0.5 * x * (1 + _gelu_tanh(x)), 24, _gelu_tanh_gradient),
    # A term of a log-sum-exp. Those of the peaks are counted apart, and a count has no gradient.
    "exp_off_peak": _defined(lambda x: x.equals(0).where(0, x.apply("exp")), 18, lambda g, y, x: g * x.apply("exp")),
}


def identity(op: str, dtype: DataType) -> float:
    """The result of reducing no elements with `op`: add, mul, min, max, and or or."""
    if op in ("min", "max"):
        low, high = (-np.inf, np.inf) if dtype.is_float else dtype.limits
        return high if op == "min" else low
    return 1 if op in ("mul", "and") else 0
