"""Elementwise ops, reductions, matmuls and checks."""

from __future__ import annotations

import functools
from typing import Any

from nox import functional as F
from nox import symbolic as S
from nox.frontends.tensorflow.operators.common import OPERATORS, ints, operator, require_all
from nox.frontends.tensorflow.structure import TFNode
from nox.functional.reductions import running_total
from nox.graph.tensor import Tensor

_SAME_NAME = (
    "Abs", "Acos", "Acosh", "Add", "Asin", "Asinh", "Atan", "Atan2", "Atanh", "Ceil", "Cos", "Cosh", "Elu", "Erf",
    "Exp", "Expm1", "Floor", "Greater", "IsFinite", "IsInf", "IsNan", "Less", "Log", "Log1p", "Maximum", "Minimum",
    "Mul", "Neg", "Reciprocal", "Relu", "Relu6", "Round", "Rsqrt", "Selu", "Sigmoid", "Sign", "Sin", "Sinh",
    "Softmax", "Softplus", "Softsign", "Sqrt", "Square", "Sub", "Tan", "Tanh",
)  # fmt: skip
_FACTORIES = {op: op.lower() for op in _SAME_NAME} | {
    "AddV2": "add", "BitwiseAnd": "bitwise_and", "BitwiseOr": "bitwise_or", "BitwiseXor": "bitwise_xor",
    "Equal": "eq", "GreaterEqual": "ge", "Inv": "reciprocal", "Invert": "bitwise_not", "LessEqual": "le",
    "LogSoftmax": "log_softmax", "LogicalAnd": "logical_and", "LogicalNot": "logical_not", "LogicalOr": "logical_or",
    "NotEqual": "ne", "OnesLike": "ones_like", "Rint": "round", "SelectV2": "where", "ZerosLike": "zeros_like",
}  # fmt: skip
_REDUCTIONS = {"Sum": "sum", "Prod": "prod", "Max": "amax", "Min": "amin", "All": "all", "Any": "any", "Mean": "mean"}
_DIVISION_BY_ZERO = "an integer is divided by 0"


@operator(*_FACTORIES)
def factory(node: TFNode, *operands: Tensor) -> Any:
    return getattr(F, _FACTORIES[node.op])(*operands)


OPERATORS.update(
    AddN=lambda node, *terms: functools.reduce(F.add, terms),
    Cast=lambda node, x: x.cast(node["DstT"]),
    ClipByValue=lambda node, x, low, high: x.minimum(high).maximum(low),
    DivNoNan=lambda node, a, b: F.where(b == 0, 0, a / b),
    Einsum=lambda node, *operands: F.einsum(node["equation"], *operands),
    Erfc=lambda node, x: F.erfc(x),
    LeakyRelu=lambda node, x: x.leaky_relu(node["alpha"]),
    MulNoNan=lambda node, a, b: F.where(b == 0, 0, a * b),
    SquaredDifference=lambda node, a, b: (a - b).square(),
)


@operator("Div", "RealDiv", "FloorDiv", "TruncateDiv")
def divide(node: TFNode, a: Tensor, b: Tensor) -> Tensor:
    """Floats round to their own type before they round to a whole number, so `1. // .1` is 10, and not Python's 9."""
    if not a.dtype.is_float:
        return _checked(F.div(a, b, "floor" if node.op == "FloorDiv" else "trunc"), b != 0, _DIVISION_BY_ZERO)
    return (a / b).floor() if node.op == "FloorDiv" else (a / b).trunc() if node.op == "TruncateDiv" else a / b


@operator("FloorMod", "Mod", "TruncateMod")
def modulo(node: TFNode, a: Tensor, b: Tensor) -> Tensor:
    rest = F.remainder(a, b) if node.op == "FloorMod" else F.fmod(a, b)
    return rest if a.dtype.is_float else _checked(rest, b != 0, _DIVISION_BY_ZERO)


@operator("Pow")
def power(node: TFNode, a: Tensor, b: Tensor) -> Tensor:
    problem = "an integer is raised to a negative power; cast it to a float first"
    return F.pow(a, b) if a.dtype.is_float else _checked(F.pow(a, b), b >= 0, problem)


def _checked(result: Tensor, is_valid: Tensor, problem: str) -> Tensor:
    """A bad operand fails the call, unless the result is empty."""
    require_all(is_valid | F.full((), S.eq(S.product(result.dims), 0), "bool", result.device), problem)
    return result


@operator("Select")
def select(node: TFNode, condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """Unlike SelectV2, it lines a vector of conditions up with the first axis."""
    return F.where(condition.reshape([*condition.dims, *[1] * (a.ndim - condition.ndim)]), a, b)


@operator(*_REDUCTIONS)
def reduce(node: TFNode, x: Tensor, axes: Tensor) -> Any:
    along = ints(axes)
    if node.op == "Mean" and not x.dtype.is_float:
        total = x.sum(along, node["keep_dims"], "int64")
        count = F.full((), S.product(x.dims[axis] for axis in along), "int64", x.device)
        return F.div(total, count, "trunc").cast(x.dtype)
    return getattr(F, _REDUCTIONS[node.op])(x, along, node["keep_dims"]).cast(x.dtype)


@operator("ArgMax", "ArgMin")
def position_of_extreme(node: TFNode, x: Tensor, axis: Tensor) -> Any:
    return getattr(F, node.op.lower())(x, *ints(axis)).cast(node["output_type"])


@operator("Cumsum", "Cumprod")
def accumulate(node: TFNode, x: Tensor, axis: Tensor) -> Any:
    (along,) = ints(axis)
    return running_total(getattr(F, node.op.lower()), x, along, node["exclusive"], node["reverse"])


@operator("MatMul", "BatchMatMul", "BatchMatMulV2", "BatchMatMulV3")
def matmul(node: TFNode, a: Tensor, b: Tensor) -> Tensor:
    flags = ("transpose_a", "transpose_b") if node.op == "MatMul" else ("adj_x", "adj_y")
    a, b = (x.transpose(-1, -2) if node[flag] else x for x, flag in zip((a, b), flags))
    dtype = node.get("Tout", a.dtype)
    return a.cast(dtype) @ b.cast(dtype)


@operator("Assert")
def assert_(node: TFNode, condition: Tensor) -> tuple[()]:
    require_all(condition, "the model's assertion fails")
    return ()


@operator("CheckNumerics")
def check_numerics(node: TFNode, x: Tensor) -> Tensor:
    require_all(x.isfinite(), f"{node['message']}: the tensor holds NaN or infinity")
    return x
