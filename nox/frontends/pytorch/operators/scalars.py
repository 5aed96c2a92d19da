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

import nox
from nox import symbolic as S
from nox.api.factories.support import as_dim, builder
from nox.api.tensor import Tensor
from nox.errors import InputError, UnsupportedError
from nox.frontends.pytorch.operators.table import aten, name_of, op_map, with_node
from nox.symbolic import Dim

aten("sym_size.int")(lambda x, dim: x.dims[dim])
aten("sym_numel")(lambda x: S.product(x.dims))
aten("_local_scalar_dense")(lambda x: x.reshape(()).cast("float64") if x.dtype.is_float else as_dim(x))
aten("_assert_tensor_metadata")(lambda *args, **kwargs: None)  # about types and devices, which tracing has checked
aten("sym_constrain_range_for_size")(lambda n, min=None, max=None: constrain_range(n, min or 0, max))
op_map["python.sym_sum"] = S.total


@aten("_assert_scalar _assert_async.msg")
def require(condition: Any, message: str) -> None:
    holds = as_dim(condition.cast("bool") if isinstance(condition, Tensor) else condition)
    builder().require(holds, f"an assertion of the model fails: {message}", error=InputError)


@aten("sym_constrain_range")
def constrain_range(n: Dim, min: int | None = None, max: int | None = None) -> None:
    holds = (1 if min is None else S.ge(n, min)) * (1 if max is None else S.le(n, max))
    require(holds, f"a size must lie between {min} and {max}")


@with_node
def getitem(node: fx.Node, results: Any, position: int) -> Any:
    if results[position] is None and node.users:
        raise UnsupportedError(f"nox does not compute result {position} of {name_of(node.all_input_nodes[0].target)}")
    return results[position]


op_map["python.getitem"] = getitem


def _floor_divide(a: Dim, b: Dim) -> Dim:
    builder().require(S.negate(S.eq(b, 0)), "the model divides a size by 0", error=InputError)
    sign = 1 - 2 * S.lt(b, 0)
    return a * sign // S.maximum(b * sign, 1)


def _power(base: Dim, exponent: Any) -> Dim:
    return S.product([base] * exponent) if isinstance(exponent, int) else as_dim(nox.pow(base, exponent))


_RULES: dict[str, tuple[Callable[..., Any] | None, Callable[..., Any] | None]] = {
    "add": (operator.add, nox.add),
    "sub": (operator.sub, nox.sub),
    "mul": (operator.mul, nox.mul),
    "neg": (operator.neg, nox.neg),
    "pos": (lambda a: a, nox.clone),
    "abs": (lambda a: S.maximum(a, -a), nox.abs),
    "floordiv": (_floor_divide, nox.floor_divide),
    "mod": (lambda a, b: a - b * _floor_divide(a, b), nox.remainder),
    "pow": (_power, nox.pow),
    "truediv": (None, nox.div),
    "sym_float": (None, nox.clone),
    "sym_int": (None, nox.trunc),
    "sym_max": (S.maximum, nox.maximum),
    "sym_min": (S.minimum, nox.minimum),
    "sym_ite": (S.select, nox.where),
    "sym_not": (S.negate, None),
    "and_": (lambda a, b: _bitwise(S.minimum, nox.bitwise_and, a, b), None),
    "or_": (lambda a, b: _bitwise(S.maximum, nox.bitwise_or, a, b), None),
    "eq": (S.eq, nox.eq),
    "ne": (lambda a, b: S.negate(S.eq(a, b)), nox.ne),
    "lt": (S.lt, nox.lt),
    "le": (S.le, nox.le),
    "gt": (lambda a, b: S.lt(b, a), nox.gt),
    "ge": (S.ge, nox.ge),
    **{name: (None, getattr(nox, name)) for name in ("floor", "ceil", "trunc", "round")},
    **{f"_sym_{name}": (None, getattr(nox, name)) for name in ("sqrt", "log2", "sin", "cos", "tanh")},
}
"""Each function on dims, and on float64 scalars."""


def _bitwise(on_bools: Callable[[Dim, Dim], Dim], on_tensors: Callable[..., Tensor], a: Dim, b: Dim) -> Dim:
    are_bools = all(0 <= end <= 1 for n in (a, b) for end in S.bounds(n))
    return on_bools(a, b) if are_bools else as_dim(on_tensors(a, b))


def _arithmetic(on_dims: Any, on_floats: Any, node: fx.Node, *args: Any) -> Any:
    gives_float = isinstance(node.meta.get("val"), float | torch.SymFloat)
    if on_dims and not gives_float and all(isinstance(x, int | S.Expr) for x in args):
        return on_dims(*(int(x) if isinstance(x, bool) else x for x in args))
    result = on_floats(*(nox.full((), x, "float64") for x in args))
    return result if gives_float else as_dim(result.cast("int64"))


op_map.update({f"python.{name}": with_node(functools.partial(_arithmetic, *rule)) for name, rule in _RULES.items()})
