"""The one table of scalar operations. Each back end adds a spelling per row."""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from nox import symbolic as S
from nox.dtypes import DataType
from nox.symbolic import Dim


@dataclass(frozen=True)
class ScalarOp:
    kinds: str  # the operand types that it takes: f for float, i for integer, b for bool
    reference: Callable[..., Any]  # on NumPy arrays
    symbolic: Callable[..., Dim | None] | None = None  # on host integers; None where it cannot say
    cost: int = 1  # in additions, roughly
    compares: bool = False  # the result is bool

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


_TRANSCENDENTAL: dict[str, Callable[..., Any]] = {
    "exp": np.exp,
    "expm1": np.expm1,
    "log": np.log,
    "log1p": np.log1p,
    "tanh": np.tanh,
    "erf": lambda x: torch.erf(torch.from_numpy(np.array(x))).numpy(),
    "sin": np.sin,
    "cos": np.cos,
    "tan": np.tan,
    "asin": np.arcsin,
    "acos": np.arccos,
    "atan": np.arctan,
    "atan2": np.arctan2,
    "sinh": np.sinh,
    "cosh": np.cosh,
    "asinh": np.arcsinh,
    "acosh": np.arccosh,
    "atanh": np.arctanh,
}

# Integers wrap. Dividing one by zero gives 0, and a shift by the width or more shifts everything out.
# `min` and `max` pass a NaN on. `round` goes to the even neighbour. `where` takes a bool and then two like operands.
SCALAR_OPS: dict[str, ScalarOp] = {
    "add": ScalarOp("fi", np.add, operator.add),
    "sub": ScalarOp("fi", np.subtract, operator.sub),
    "mul": ScalarOp("fi", np.multiply, operator.mul),
    "div": ScalarOp("f", np.divide, cost=4),
    "quotient": ScalarOp("i", _quotient, _symbolic_quotient, cost=16),  # towards zero
    "remainder": ScalarOp("fi", np.fmod, _symbolic_remainder, cost=16),  # with the sign of the dividend
    "pow": ScalarOp("fi", _power, cost=32),
    "neg": ScalarOp("fi", np.negative, operator.neg),
    "abs": ScalarOp("fi", np.abs, lambda a: S.maximum(a, -a)),
    "min": ScalarOp("fi", np.minimum, S.minimum),
    "max": ScalarOp("fi", np.maximum, S.maximum),
    "sqrt": ScalarOp("f", np.sqrt, cost=4),
    "floor": ScalarOp("f", np.floor),
    "ceil": ScalarOp("f", np.ceil),
    "round": ScalarOp("f", np.rint),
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
    "where": ScalarOp("fib", lambda c, a, b: np.where(c, a, b), S.select),
    **{name: ScalarOp("f", function, cost=16) for name, function in _TRANSCENDENTAL.items()},
}


def identity(op: str, dtype: DataType) -> float:
    """The result of reducing no elements with `op`: add, mul, min, max, and or or."""
    if op in ("min", "max"):
        low, high = (-np.inf, np.inf) if dtype.is_float else dtype.limits
        return high if op == "min" else low
    return 1 if op in ("mul", "and") else 0
