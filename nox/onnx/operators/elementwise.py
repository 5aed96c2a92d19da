"""Elementwise arithmetic, comparisons and logic."""

from __future__ import annotations

import functools
import math

import nox
from nox.graph.tensor import Tensor
from nox.onnx.operator import ONNXNode, operator
from nox.onnx.operators.common import choice, of_one_type

_SAME_NAME = (
    "Abs", "Acos", "Acosh", "Add", "Asin", "Asinh", "Atan", "Atanh", "Ceil", "Cos", "Cosh", "Exp", "Expm1", "Floor",
    "Greater", "IsNaN", "Less", "Log", "Log1p", "Mul", "Neg", "Reciprocal", "Round", "Sign", "Sin", "Sinh", "Sqrt",
    "Sub", "Tan", "Tanh",
)  # fmt: skip
_FACTORIES = {name: name.lower() for name in _SAME_NAME} | {
    "And": "logical_and",
    "BitwiseAnd": "bitwise_and",
    "BitwiseNot": "bitwise_not",
    "BitwiseOr": "bitwise_or",
    "BitwiseXor": "bitwise_xor",
    "Equal": "eq",
    "GreaterOrEqual": "ge",
    "LessOrEqual": "le",
    "Not": "logical_not",
    "Or": "logical_or",
    "Xor": "logical_xor",
}
_VARIADIC = {"Max": nox.maximum, "Min": nox.minimum, "Sum": nox.add}


@operator(*_FACTORIES)
def as_factory(node: ONNXNode, *operands: Tensor) -> Tensor:
    of_one_type(node, *operands)
    result: Tensor = getattr(nox, _FACTORIES[node.op_type])(*operands)
    return result


@operator(*_VARIADIC)
def variadic(node: ONNXNode, first: Tensor, *others: Tensor) -> Tensor:
    of_one_type(node, first, *others)
    return functools.reduce(_VARIADIC[node.op_type], others, first)


@operator("Mean")
def mean(node: ONNXNode, first: Tensor, *others: Tensor) -> Tensor:
    of_one_type(node, first, *others)
    total = functools.reduce(nox.add, others, first.cast(first.dtype.compute))
    return (total / (1 + len(others))).cast(first.dtype)


@operator("Erf")
def erf(node: ONNXNode, x: Tensor) -> Tensor:
    return x.erf().cast(x.dtype)  # integers were allowed before opset 13


@operator("Div")
def div(node: ONNXNode, a: Tensor, b: Tensor) -> Tensor:
    of_one_type(node, a, b)
    return nox.div(a, b, None if a.dtype.is_float else "trunc")


@operator("Mod")
def mod(node: ONNXNode, a: Tensor, b: Tensor) -> Tensor:
    of_one_type(node, a, b)
    if choice(node, "fmod", (0, 1)):
        return nox.fmod(a, b)
    rest = nox.remainder(a, b)
    return nox.where(rest == 0, nox.where(b < 0, -0.0, 0.0).cast(a.dtype), rest) if a.dtype.is_float else rest


@operator("Pow")
def pow_(node: ONNXNode, base: Tensor, exponent: Tensor) -> Tensor:
    """The result has the type of the base, whatever that of the exponent."""
    if base.dtype is exponent.dtype:
        return nox.pow(base, exponent)
    if base.dtype.is_float:
        wide = "float64" if exponent.dtype is nox.DataType.FLOAT64 else base.dtype.compute.value
    else:
        wide = "float64" if exponent.dtype.is_float else "int64"
    return nox.pow(base.cast(wide), exponent.cast(wide)).cast(base.dtype)


@operator("BitShift")
def bit_shift(node: ONNXNode, x: Tensor, amount: Tensor) -> Tensor:
    of_one_type(node, x, amount)
    return x << amount if choice(node, "direction", ("LEFT", "RIGHT")) == "LEFT" else x >> amount


@operator("IsInf")
def is_inf(node: ONNXNode, x: Tensor) -> Tensor:
    if node["detect_positive"] and node["detect_negative"]:
        return x.isinf()
    if node["detect_positive"] or node["detect_negative"]:
        return nox.eq(x, math.inf if node["detect_positive"] else -math.inf)
    return x.zeros_like(dtype=bool)


@operator("Where")
def where(node: ONNXNode, condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    of_one_type(node, a, b)
    return nox.where(condition, a, b)


@operator("Clip")
def clip(node: ONNXNode, x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    if node.opset < 11:
        return x.clamp(node.get("min"), node.get("max"))
    of_one_type(node, x, low, high)
    return x.clamp(*(limit if limit is None else limit.reshape(()) for limit in (low, high)))
