"""Linear quantisation, and matmuls and convs of quantised tensors. They sum in int32, so they are exact."""

from __future__ import annotations

from typing import Any

import nox
from nox import symbolic as S
from nox.dtypes import DataType
from nox.errors import ModelError, UnsupportedError
from nox.graph.tensor import Tensor
from nox.onnx.narrow import NARROW_TYPES, bits_of, with_bits
from nox.onnx.operator import ONNXNode, operator
from nox.onnx.operators.common import element_type
from nox.onnx.operators.linear import conv


def _place(node: ONNXNode, scale: Tensor) -> dict[str, Any]:
    is_blocked = node.get("block_size") and (scale.ndim > 1 or S.product(scale.dims) != 1)
    return {"axis": node.get("axis", 1), "block_size": node["block_size"] if is_blocked else None}


@operator("QuantizeLinear")
def quantize_linear(node: ONNXNode, x: Tensor, scale: Tensor, zero: Tensor | None = None) -> Tensor:
    dtype, bits = (DataType.UINT8, None) if zero is None else (zero.dtype, bits_of(zero))
    if code := node.get("output_dtype"):
        dtype, bits = NARROW_TYPES.get(code) or (element_type(code), None)
    if zero is not None and (zero.dtype, bits_of(zero)) != (dtype, bits):
        found, wanted = (str(t).replace("8", str(n or 8)) for t, n in ((zero.dtype, bits_of(zero)), (dtype, bits)))
        raise ModelError(f"the QuantizeLinear node {node.name!r} gives {wanted}, but its zero point is {found}")
    if not dtype.is_integer or dtype.itemsize > 2:
        raise UnsupportedError(f"the QuantizeLinear node {node.name!r} gives {dtype}; nox has integers of 2 to 16 bits")
    precision = element_type(node["precision"]) if node.get("precision") else scale.dtype
    precision = precision if precision.is_float else DataType.FLOAT64
    x, scale = x.cast(precision), scale.cast(precision)
    return with_bits(nox.quantize_linear(x, scale, zero, dtype=dtype, bits=bits, **_place(node, scale)), bits)


@operator("DequantizeLinear")
def dequantize_linear(node: ONNXNode, x: Tensor, scale: Tensor, zero: Tensor | None = None) -> Tensor:
    dtype = element_type(node["output_dtype"]) if node.get("output_dtype") else scale.dtype
    return nox.dequantize_linear(x, scale, zero, dtype=dtype, **_place(node, scale))


@operator("DynamicQuantizeLinear")
def dynamic_quantize_linear(node: ONNXNode, x: Tensor) -> tuple[Tensor, ...]:
    return tuple(nox.dynamic_quantize_linear(x))


def lined_up(parameter: Tensor, x: Tensor, axis: int) -> Tensor:
    """A scale or a zero point with the rank of `x`. A vector lies along `axis`."""
    if parameter.ndim == 1 and S.product(parameter.dims) != 1:
        parameter = parameter.reshape(parameter.dims[0], *[1] * (x.ndim - 1 - axis % x.ndim))
    elif S.product(parameter.dims) == 1:
        parameter = parameter.reshape(())
    return parameter.reshape((1,) * (x.ndim - parameter.ndim) + parameter.dims)


def centred(quantised: Tensor, zero: Tensor | None, axis: int) -> Tensor:
    """The quantised values less their zero point, in int32. A matmul of two such tensors runs on an integer kernel."""
    return nox.dequantize_linear(quantised, 1, None if zero is None else lined_up(zero, quantised, axis), dtype="int32")


def rounded(steps: Tensor, zero: Tensor) -> Tensor:
    """The quantised values for a tensor that is already in steps of its scale."""
    return nox.quantize_linear(steps, 1.0, lined_up(zero, steps, -2))


@operator("MatMulInteger")
def mat_mul_integer(
    node: ONNXNode, a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None
) -> Tensor:
    return centred(a, a_zero, -2) @ centred(b, b_zero, -1)


@operator("QLinearMatMul")
def q_linear_mat_mul(
    node: ONNXNode,
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    scale: Tensor,
    zero: Tensor,
) -> Tensor:
    # The scales lie along the rows and the columns, so a vector is a matrix until they are applied.
    left, right = a.unsqueeze(0) if a.ndim == 1 else a, b.unsqueeze(1) if b.ndim == 1 else b
    sums = mat_mul_integer(node, left, right, a_zero, b_zero)
    factor = lined_up(a_scale, sums, -2).cast("float32") * lined_up(b_scale, sums, -1) / lined_up(scale, sums, -2)
    *batch, rows, columns = sums.dims
    kept = [n for n, operand in ((rows, a), (columns, b)) if operand.ndim > 1]
    return rounded(sums * factor, zero).reshape([*batch, *kept])


@operator("ConvInteger")
def conv_integer(
    node: ONNXNode, x: Tensor, w: Tensor, x_zero: Tensor | None = None, w_zero: Tensor | None = None
) -> Tensor:
    """The zero point is taken off first, so the padding stands for a real zero."""
    return conv(node, centred(x, None if x_zero is None else x_zero.reshape(()), 0), centred(w, w_zero, 0))


@operator("QLinearConv")
def q_linear_conv(
    node: ONNXNode,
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
    sums = sums if bias is None else sums + lined_up(bias, sums, 1)
    factor = x_scale.reshape(()) * lined_up(w_scale, sums, 1) / scale.reshape(())
    return rounded(sums * factor, zero.reshape(()))
