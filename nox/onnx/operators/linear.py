"""Matmuls and convolutions."""

from __future__ import annotations

import nox
from nox import symbolic as S
from nox.errors import ModelError, UnsupportedError
from nox.graph.tensor import Tensor
from nox.onnx.operator import ONNXNode, operator
from nox.onnx.operators.common import Windows, auto_pad, of_one_type, per_spatial_axis, split_padding, windows_of


@operator("MatMul")
def mat_mul(node: ONNXNode, a: Tensor, b: Tensor) -> Tensor:
    of_one_type(node, a, b)
    return nox.matmul(a, b)


@operator("Gemm")
def gemm(node: ONNXNode, a: Tensor, b: Tensor, c: Tensor | None = None) -> Tensor:
    of_one_type(node, a, b, c)
    if b.ndim != 2 or (a.ndim != 2 and node.opset < 29):
        raise ModelError(f"{node} multiplies matrices, not {a!r} and {b!r}")
    y = nox.matmul(a.transpose(-1, -2) if node["transA"] and a.ndim > 1 else a, b.T if node["transB"] else b)
    y = _scaled(y, node["alpha"])
    if c is not None and node["beta"] != 0:
        y = y + _scaled(c, node["beta"]).expand(y.dims)
    return y.cast(a.dtype)


def _scaled(x: Tensor, factor: float) -> Tensor:
    if x.dtype.is_float:
        return x * factor
    return x * int(factor) if float(factor).is_integer() else x.cast("float64") * factor


def _windows(node: ONNXNode, x: Tensor, w: Tensor) -> Windows:
    if x.ndim > 5:
        raise UnsupportedError(f"{node} has {x.ndim - 2} spatial dims; nox has 1 to 3")
    declared = node.get("kernel_shape") or w.dims[2:]
    if len(declared) != w.ndim - 2 or any(S.eq(a, b) == 0 for a, b in zip(declared, w.dims[2:])):
        raise ModelError(f"{node} has kernel_shape={declared}, but its weight is {w!r}")
    return windows_of(node, x.dims[2:], w.dims[2:])


@operator("Conv")
def conv(node: ONNXNode, x: Tensor, w: Tensor, bias: Tensor | None = None) -> Tensor:
    of_one_type(node, x, w, bias)
    windows = _windows(node, x, w)
    return nox.conv(x, w, bias, windows.strides, windows.padding, windows.dilations, node["group"])


@operator("ConvTranspose")
def conv_transpose(node: ONNXNode, x: Tensor, w: Tensor, bias: Tensor | None = None) -> Tensor:
    of_one_type(node, x, w, bias)
    windows, spatial, mode = _windows(node, x, w), x.dims[2:], auto_pad(node)
    extra, padding = per_spatial_axis(node, "output_padding", len(spatial), 0), list(windows.padding)
    wanted = node.get("output_shape") or (mode.startswith("SAME") and [n * k for n, k in zip(spatial, windows.strides)])
    if wanted:
        if len(wanted) not in (len(spatial), x.ndim):
            raise ModelError(f"{node} has output_shape={wanted}, for the input {x!r}")
        for i, size in enumerate(wanted[-len(spatial) :]):
            span = (windows.sizes[i] - 1) * windows.dilations[i] + 1
            total = (spatial[i] - 1) * windows.strides[i] + span + extra[i] - size
            before = split_padding(S.maximum(total, 0), mode)[0]  # a larger result grows at its end
            padding[i] = (before, total - before)
    return nox.conv_transpose(x, w, bias, windows.strides, padding, extra, node["group"], windows.dilations)
