"""Linear quantisation, and products of quantised tensors. The products are taken in int32, so they are exact."""

from __future__ import annotations

import nox
from nox import symbolic as S
from nox.api.factories.support import as_axis, emit
from nox.api.tensor import Tensor
from nox.dtypes import DataType
from nox.errors import ModelError, UnsupportedError
from nox.onnx.operator import Node, operator
from nox.onnx.operators.common import element_type
from nox.onnx.operators.products import conv
from nox.ops import views


def _along(parameter: Tensor, x: Tensor, axis: int, block: int = 0) -> Tensor:
    """A scale or a zero point, to broadcast against `x`. It has one value, or one for each position or block."""
    if S.product(parameter.dims) == 1 and parameter.ndim <= 1:
        return parameter.reshape(())
    axis, problem = as_axis(axis, x.ndim), "a scale or a zero point does not fit its tensor"
    n = x.dims[axis]
    if block:
        blocks = emit(views.conform, parameter, views.replaced(x.dims, axis, S.ceildiv(n, block)), problem)
        return blocks.repeat_interleave(block, axis).narrow(axis, 0, n)
    return parameter.expand(n).reshape(n, *[1] * (x.ndim - 1 - axis))


def _quantised(scaled: Tensor, zero: Tensor | None, dtype: DataType) -> Tensor:
    """Rounds to the even neighbour, shifts and saturates."""
    whole = scaled.cast(scaled.dtype.compute).round()
    return (whole if zero is None else whole + zero).clamp(*dtype.limits).cast(dtype)


def _centred(x: Tensor, zero: Tensor | None) -> Tensor:
    return x.cast("int32") if zero is None else x.cast("int32") - zero.cast("int32")


@operator("QuantizeLinear")
def quantize_linear(node: Node, x: Tensor, scale: Tensor, zero: Tensor | None = None) -> Tensor:
    dtype = (
        element_type(node["output_dtype"])
        if node.get("output_dtype")
        else DataType.UINT8
        if zero is None
        else zero.dtype
    )
    if zero is not None and zero.dtype is not dtype:
        raise ModelError(f"the QuantizeLinear node {node.name!r} gives {dtype}, but its zero point is {zero.dtype}")
    if not dtype.is_integer or dtype.itemsize > 2:
        raise UnsupportedError(
            f"the QuantizeLinear node {node.name!r} gives {dtype}; nox has integers of 8 and 16 bits"
        )
    precision = element_type(node["precision"]) if node.get("precision") else scale.dtype
    precision = precision if precision.is_float else DataType.FLOAT64
    place = (x, node.get("axis", 1), node.get("block_size", 0))
    scaled = x.cast(precision) / _along(scale, *place).cast(precision)
    return _quantised(scaled, None if zero is None else _along(zero, *place), dtype)


@operator("DequantizeLinear")
def dequantize_linear(node: Node, x: Tensor, scale: Tensor, zero: Tensor | None = None) -> Tensor:
    dtype = element_type(node["output_dtype"]) if node.get("output_dtype") else scale.dtype
    place = (x, node.get("axis", 1), node.get("block_size", 0))
    steps = _centred(x, None if zero is None else _along(zero, *place)).cast(dtype.compute)
    return (steps * _along(scale, *place)).cast(dtype)


@operator("DynamicQuantizeLinear")
def dynamic_quantize_linear(node: Node, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    low, high = x.amin().minimum(0), x.amax().maximum(0)
    scale = nox.where(high == low, 1, (high - low) / 255)
    zero = _quantised(-low / scale, None, DataType.UINT8)
    return _quantised(x / scale, zero, DataType.UINT8), scale, zero


def _per_row(parameter: Tensor) -> Tensor:
    return parameter.unsqueeze(1) if parameter.ndim == 1 and parameter.dims != (1,) else parameter


@operator("MatMulInteger")
def mat_mul_integer(
    node: Node, a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None
) -> Tensor:
    return _centred(a, None if a_zero is None else _per_row(a_zero)) @ _centred(b, b_zero)


@operator("QLinearMatMul")
def q_linear_mat_mul(
    node: Node,
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    scale: Tensor,
    zero: Tensor,
) -> Tensor:
    sums = mat_mul_integer(node, a, b, a_zero, b_zero)
    factor = _per_row(a_scale).cast("float32") * b_scale / _per_row(scale)
    return _quantised(sums * factor, _per_row(zero), zero.dtype).reshape(sums.dims)


@operator("ConvInteger")
def conv_integer(
    node: Node, x: Tensor, w: Tensor, x_zero: Tensor | None = None, w_zero: Tensor | None = None
) -> Tensor:
    """The zero point is taken off first, so the padding stands for a real zero."""
    pixels = _centred(x, None if x_zero is None else x_zero.reshape(()))
    return conv(node, pixels, _centred(w, None if w_zero is None else _along(w_zero, w, 0)))


@operator("QLinearConv")
def q_linear_conv(
    node: Node,
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    w: Tensor,
    w_scale: Tensor,
    w_zero: Tensor,
    scale: Tensor,
    zero: Tensor,
    bias: Tensor | None = None,
) -> Tensor:
    sums = conv_integer(node, x, w, x_zero, w_zero)
    sums = sums if bias is None else sums + _along(bias, sums, 1)
    factor = x_scale.reshape(()) * _along(w_scale, sums, 1) / scale.reshape(())
    return _quantised(sums * factor, zero.reshape(()), zero.dtype)
