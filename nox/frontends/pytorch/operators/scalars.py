"""Python's arithmetic on sizes and on `.item()`, and the run-time asserts about them.

An integer is a dim, and a bool is a dim that is 0 or 1. A float that is not a constant is a float64 tensor of rank 0.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from nox import functional as F
from nox import symbolic as S
from nox.errors import InputError, UnsupportedError
from nox.frontends.pytorch.operators.table import aten, op_map, with_node
from nox.functional.support import as_dim, builder
from nox.graph.tensor import Tensor
from nox.symbolic import Dim

aten("sym_size.int")(lambda x, dim: x.dims[dim])
aten("sym_numel")(lambda x: S.product(x.dims))
aten("_local_scalar_dense")(lambda x: F.detach(x).reshape(()).cast("float64") if x.dtype.is_float else as_dim(x))
aten("_assert_tensor_metadata")(lambda *args, **kwargs: None)  # about types and devices, which tracing has checked
op_map["python.sym_sum"] = S.total


@aten("_assert_scalar _assert_async.msg")
def require(condition: Any, message: str) -> None:
    holds = as_dim(condition.cast("bool") if isinstance(condition, Tensor) else condition)
    builder().require(holds, f"an assertion of the model fails: {message}", error=InputError)


@aten("sym_constrain_range")
def constrain_range(n: Dim, min: int | None = None, max: int | None = None) -> None:
    holds = (1 if min is None else S.ge(n, min)) * (1 if max is None else S.le(n, max))
    require(holds, f"a size must lie between {min} and {max}")


@aten("sym_constrain_range_for_size")
def constrain_size(n: Dim, min: int | None = None, max: int | None = None) -> None:
    constrain_range(n, min or 0, max)


op_map["python.getitem"] = operator.getitem


def _floor_divide(a: Dim, b: Dim) -> Dim:
    builder().require(S.negate(S.eq(b, 0)), "the model divides a size by 0", error=InputError)
    sign = 1 - 2 * S.lt(b, 0)
    return a * sign // S.maximum(b * sign, 1)


def _power(base: Dim, exponent: Any) -> Dim:
    return S.product([base] * exponent) if isinstance(exponent, int) else as_dim(F.pow(base, exponent))


_MATH = ("sqrt", "log2", "sin", "cos", "tan", "sinh", "cosh", "tanh", "asin", "acos", "atan")
_RULES: dict[str, tuple[Callable[..., Any] | None, Callable[..., Any] | None]] = {
    "add": (operator.add, F.add),
    "sub": (operator.sub, F.sub),
    "mul": (operator.mul, F.mul),
    "neg": (operator.neg, F.neg),
    "pos": (lambda a: a, F.clone),
    "abs": (lambda a: S.maximum(a, -a), F.abs),
    "floordiv": (_floor_divide, F.floor_divide),
    "mod": (lambda a, b: a - b * _floor_divide(a, b), F.remainder),
    "pow": (_power, F.pow),
    "truediv": (None, F.div),
    "sym_float": (None, F.clone),
    "sym_int": (None, F.trunc),
    "sym_max": (S.maximum, F.maximum),
    "sym_min": (S.minimum, F.minimum),
    "sym_ite": (S.select, F.where),
    "sym_not": (S.negate, None),
    "and_": (lambda a, b: _bitwise(S.minimum, F.bitwise_and, a, b), None),
    "or_": (lambda a, b: _bitwise(S.maximum, F.bitwise_or, a, b), None),
    "eq": (S.eq, F.eq),
    "ne": (lambda a, b: S.negate(S.eq(a, b)), F.ne),
    "lt": (S.lt, F.lt),
    "le": (S.le, F.le),
    "gt": (lambda a, b: S.lt(b, a), F.gt),
    "ge": (S.ge, F.ge),
    "xor": (lambda a, b: as_dim(F.bitwise_xor(a, b)), None),
    "lshift": (lambda a, b: a * _power(2, b), None),
    "rshift": (lambda a, b: a // _power(2, b), None),
    **{name: (lambda a: a, getattr(F, name)) for name in ("floor", "ceil", "trunc")},
    **{f"_sym_{name}": (None, getattr(F, name)) for name in _MATH},
}
"""Each function on dims, and on float64 scalars."""


def _bitwise(on_bools: Callable[[Dim, Dim], Dim], on_tensors: Callable[..., Tensor], a: Dim, b: Dim) -> Dim:
    are_bools = all(0 <= end <= 1 for n in (a, b) for end in S.bounds(n))
    return on_bools(a, b) if are_bools else as_dim(on_tensors(a, b))


def _arithmetic(on_dims: Any, on_floats: Any, node: fx.Node, *args: Any) -> Any:
    gives_float = isinstance(node.meta.get("val"), float | torch.SymFloat)
    if on_dims and not gives_float and all(isinstance(x, int | S.Expr) for x in args):
        return on_dims(*(int(x) if isinstance(x, bool) else x for x in args))
    result = on_floats(*(F.full((), x, "float64") for x in args))
    return result if gives_float else as_dim(result.cast("int64"))


op_map.update({f"python.{name}": with_node(functools.partial(_arithmetic, *rule)) for name, rule in _RULES.items()})


@with_node
def round_number(node: fx.Node, number: Any, digits: int | None = None) -> Any:
    """As in Python, a tie is one of the number itself: 2.675 is a little less, though 2.675 * 100 gives 267.5."""
    if not digits:
        return _arithmetic(lambda n: n, F.round, node, number)
    if not isinstance(digits, int) or not 0 < digits <= 10:
        raise UnsupportedError(f"nox rounds a number that depends on sizes to at most 10 decimals, not {digits}")
    if not isinstance(number, Tensor | float):
        return number
    x, scale = F.full((), number, "float64"), 10.0**digits
    head = x.cast("float32").cast("float64")  # it and the rest are short, so that their products are exact
    scaled = x * scale
    lost = (head * scale - scaled) + (x - head) * scale
    return F.where(scaled - scaled.floor() == 0.5, scaled + lost.sign() / 4, scaled).round() / scale


op_map["python.round"] = round_number
