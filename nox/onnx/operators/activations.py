"""Activations and the softmax family. Each computes in at least float32 and rounds once."""

from __future__ import annotations

from collections.abc import Callable

import nox
from nox import symbolic as S
from nox.functional.support import as_axis, emit
from nox.graph.tensor import Tensor
from nox.onnx.operator import ONNXNode, operator
from nox.onnx.operators.common import choice, of_one_type
from nox.ops.reduction import position_of_extreme

_ACTIVATIONS: dict[str, Callable[[ONNXNode, Tensor], Tensor]] = {
    "Celu": lambda node, x: x.celu(node["alpha"]),
    "Elu": lambda node, x: x.elu(node["alpha"]),
    "Gelu": lambda node, x: x.gelu(choice(node, "approximate", ("none", "tanh"))),
    "HardSigmoid": lambda node, x: (x * node["alpha"] + node["beta"]).clamp(0, 1),
    "HardSwish": lambda node, x: x.hardswish(),
    "LeakyRelu": lambda node, x: x.leaky_relu(node["alpha"]),
    "Mish": lambda node, x: x.mish(),
    "Relu": lambda node, x: x.relu(),
    "Selu": lambda node, x: x.elu(node["alpha"]) * node["gamma"],
    "Sigmoid": lambda node, x: x.sigmoid(),
    "Softplus": lambda node, x: x.softplus(),
    "Softsign": lambda node, x: x.softsign(),
    "Swish": lambda node, x: x / (1 + (x * -node["alpha"]).exp()),
    "ThresholdedRelu": lambda node, x: nox.where(x > node["alpha"], x, 0),
}


@operator(*_ACTIVATIONS)
def activation(node: ONNXNode, x: Tensor) -> Tensor:
    return _ACTIVATIONS[node.op_type](node, x.cast(x.dtype.compute)).cast(x.dtype)


@operator("PRelu")
def prelu(node: ONNXNode, x: Tensor, slope: Tensor) -> Tensor:
    of_one_type(node, x, slope)
    return x.leaky_relu(slope.expand(x.dims))


@operator("Shrink")
def shrink(node: ONNXNode, x: Tensor) -> Tensor:
    wide, limit, bias = x.cast(x.dtype.compute if x.dtype.is_float else "float64"), node["lambd"], node["bias"]
    return nox.where(wide < -limit, wide + bias, nox.where(wide > limit, wide - bias, 0)).cast(x.dtype)


def _hardmax(x: Tensor, axis: int) -> Tensor:
    """Unlike ArgMax, this has a result for an empty axis."""
    peak = emit(position_of_extreme, "max", x, axis)
    return nox.eq(nox.positions(x.dims, axis, x.device), peak).cast(x.dtype)


_ALONG_AN_AXIS: dict[str, Callable[..., Tensor]] = {
    "Softmax": nox.softmax,
    "LogSoftmax": nox.log_softmax,
    "Hardmax": _hardmax,
}


@operator(*_ALONG_AN_AXIS)
def softmax(node: ONNXNode, x: Tensor) -> Tensor:
    """Before opset 13, `axis` and all the axes after it count as one."""
    function, axis = _ALONG_AN_AXIS[node.op_type], as_axis(node["axis"], x.ndim)
    if node.opset >= 13 or S.product(x.dims[axis + 1 :]) == 1:
        return function(x, axis)
    return function(x.flatten(axis), axis).reshape(x.dims)
