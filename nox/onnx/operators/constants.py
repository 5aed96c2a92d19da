"""Constants, casts, and tensors made from a shape."""

from __future__ import annotations

import torch

import nox
from nox import symbolic as S
from nox.errors import ModelError, UnsupportedError
from nox.functional.support import as_axis, as_dim, builder
from nox.graph.tensor import Tensor
from nox.onnx.narrow import NARROW_TYPES, bits_of, wrapped
from nox.onnx.operator import ONNXNode, operator
from nox.onnx.operators.common import element_type, of_one_type, required_dims

_LITERALS = {
    "value": None,
    "sparse_value": None,
    "value_float": torch.float32,
    "value_floats": torch.float32,
    "value_int": torch.int64,
    "value_ints": torch.int64,
}


@operator("Constant")
def constant(node: ONNXNode) -> Tensor:
    if "value_string" in node.attributes or "value_strings" in node.attributes:
        raise UnsupportedError(f"{node} holds text, and nox has only numbers and bools")
    given = [name for name in _LITERALS if name in node.attributes]
    if len(given) != 1:
        raise ModelError(f"{node} has {given}; expected exactly one of {list(_LITERALS)}")
    return Tensor.of(builder().constant(torch.as_tensor(node[given[0]], dtype=_LITERALS[given[0]]), node.device))


@operator("ConstantOfShape")
def constant_of_shape(node: ONNXNode, shape: Tensor) -> Tensor:
    fill = nox.constant(node.get("value", 0.0), device=node.device)
    return nox.full(required_dims(node, "shape", shape), fill)


@operator("EyeLike")
def eye_like(node: ONNXNode, x: Tensor) -> Tensor:
    if x.ndim != 2:
        raise ModelError(f"{node} takes a matrix, not {x!r}")
    rows, columns = (nox.positions(x.dims, axis, x.device) for axis in (0, 1))
    return nox.cast(columns - rows == node["k"], element_type(node["dtype"]) if node.get("dtype") else x.dtype)


@operator("Range")
def range_(node: ONNXNode, start: Tensor, limit: Tensor, delta: Tensor) -> Tensor:
    of_one_type(node, start, limit, delta)
    return nox.arange(start, limit, delta)


@operator("OneHot")
def one_hot(node: ONNXNode, indices: Tensor, depth: Tensor, values: Tensor) -> Tensor:
    count, index = as_dim(depth.cast("int64")), indices.cast("int64")
    index = nox.where(index < 0, index + count, index) if node.opset >= 11 else index
    hot = index.unsqueeze(-1) == nox.positions([count], 0, indices.device)
    off, on = nox.unbind(values.reshape(2))
    return nox.where(hot, on, off).movedim(-1, as_axis(node["axis"], hot.ndim))


@operator("Shape")
def shape(node: ONNXNode, x: Tensor) -> Tensor:
    return nox.shape_of(x).slice_axis(0, node.get("start"), node.get("end"))


@operator("Size")
def size(node: ONNXNode, x: Tensor) -> Tensor:
    return nox.full((), S.product(x.dims), "int64", x.device)


@operator("Identity")
def identity(node: ONNXNode, x: object) -> object:
    return x


@operator("Cast")
def cast(node: ONNXNode, x: Tensor) -> Tensor:
    return wrapped(x, *(NARROW_TYPES.get(node["to"]) or (element_type(node["to"]), None)))


@operator("CastLike")
def cast_like(node: ONNXNode, x: Tensor, target: Tensor) -> Tensor:
    return wrapped(x, target.dtype, bits_of(target))


@operator("BitCast")
def bit_cast(node: ONNXNode, x: Tensor) -> Tensor:
    return x.bitcast(element_type(node["to"]))
