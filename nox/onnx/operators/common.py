"""What the operators share: element types, parameters that are attributes or inputs, and the geometry of windows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import onnx
import torch

from nox import symbolic as S
from nox.dtypes import DataType
from nox.errors import ModelError, UnsupportedError
from nox.functional.spatial import same_padding
from nox.functional.support import as_dim, builder, value
from nox.graph.tensor import Tensor
from nox.onnx.operator import ONNXNode
from nox.onnx.tensors import ELEMENT_TYPES
from nox.ops.folding import constant_of
from nox.symbolic import Dim, Shape


def element_type(code: int) -> DataType:
    """The `DataType` for one of ONNX's numbered element types."""
    if code not in ELEMENT_TYPES:
        names = {number: name for name, number in onnx.TensorProto.DataType.items()}
        raise UnsupportedError(
            f"{builder().where}the element type {names.get(code, code)} is not supported; "
            f"nox has {', '.join(map(str, DataType))}"
        )
    return ELEMENT_TYPES[code]


def choice(node: ONNXNode, name: str, options: Sequence[Any], default: Any = None) -> Any:
    """An attribute that must be one of a few values."""
    found = node.get(name, default)
    if found not in options:
        raise ModelError(f"{node} has {name}={found!r}; expected one of {list(options)}")
    return found


def of_one_type(node: ONNXNode, *operands: Tensor | None) -> None:
    """ONNX never promotes, so operands that differ in type are a fault in the model."""
    dtypes = dict.fromkeys(str(x.dtype) for x in operands if x is not None)
    if len(dtypes) > 1:
        raise ModelError(f"{node} has inputs of types {' and '.join(dtypes)}; they must be of one type, so add a Cast")


def optional_inputs(given: Sequence[Tensor | None], count: int) -> list[Tensor | None]:
    """`count` inputs, with None for each that is left out. Older opsets write that as an empty tensor."""
    present = [None if x is None or 0 in x.dims else x for x in given]
    return present + [None] * (count - len(present))


def known(x: Tensor) -> torch.Tensor | None:
    """The elements of a tensor, if they are known at import."""
    return constant_of(value(x))


def not_static(node: ONNXNode, what: str) -> UnsupportedError:
    """The error for a parameter that must be known at import, and is not."""
    return UnsupportedError(
        f"{node} needs its {what} at import, but that depends on the model's inputs; "
        "pin the input that it comes from with load_onnx(..., constants={name: value})"
    )


def static_values(node: ONNXNode, name: str, given: Tensor | None = None) -> list[Any] | None:
    """The numbers of a parameter that is the input `given` or, in older opsets, the attribute `name`, if it is either.

    This is for what decides a rank or an axis. What only decides extents is read with `dim_values`.
    """
    if given is None:
        found = node.get(name)
        return None if found is None else list(found) if isinstance(found, Sequence) else [found]
    contents = () if 0 in given.dims else value(given).contents
    if contents is not None and all(isinstance(builder().simplify(n), int) for n in contents):
        return [builder().simplify(n) for n in contents]
    data = known(given)
    if data is None:
        raise not_static(node, name)
    return data.flatten().tolist()


def dim_values(node: ONNXNode, name: str, given: Tensor | None = None, expected: int | None = None) -> Shape | None:
    """Like `static_values` for integers, but they may be symbolic or read at run time. Only their count is fixed.

    Where the length of `given` is symbolic, the count is the `expected` one, and the run checks that.
    """
    if given is None:
        found = static_values(node, name)
        return None if found is None else tuple(found)
    contents, count = value(given).contents, builder().simplify(S.product(given.dims))
    if contents is not None:
        return contents
    if not isinstance(count, int):
        if expected is None:
            raise not_static(node, f"number of {name} values")
        builder().require(S.eq(count, expected), "there are ", count, f" {name} values; expected {expected}")
        count = expected
    return tuple(map(as_dim, given.reshape(count)))


def required_dims(node: ONNXNode, name: str, given: Tensor | None = None, expected: int | None = None) -> Shape:
    """`dim_values` for a parameter that the node must have."""
    found = dim_values(node, name, given, expected)
    return tuple(node[name]) if found is None else found


@dataclass(frozen=True)
class Windows:
    """How a conv or a pooling slides, with an entry for each spatial axis."""

    sizes: Shape
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    padding: tuple[tuple[Dim, Dim], ...]  # before and after


def per_spatial_axis(node: ONNXNode, name: str, count: int, default: int) -> tuple[int, ...]:
    """A list attribute that has `count` entries, if it is there."""
    found = tuple(node.get(name) or [default] * count)
    if len(found) != count:
        raise ModelError(f"{node} has {name}={list(found)}; expected {count} values")
    return found


def auto_pad(node: ONNXNode) -> str:
    """NOTSET, VALID, SAME_UPPER or SAME_LOWER."""
    return str(choice(node, "auto_pad", ("NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER"), "") or "NOTSET")


def split_padding(total: Dim, mode: str) -> tuple[Dim, Dim]:
    """Halves an amount. An odd element goes to the end under SAME_UPPER, and otherwise to the start."""
    half = total // 2
    return (half, total - half) if mode == "SAME_UPPER" else (total - half, half)


def windows_of(node: ONNXNode, spatial: Shape, sizes: Sequence[Dim]) -> Windows:
    """Reads `strides`, `dilations`, `pads` and `auto_pad`, for windows of `sizes` on an input of extents `spatial`."""
    rank, mode = len(spatial), auto_pad(node)
    if len(sizes) != rank or not rank:
        raise ModelError(
            f"{node} has a kernel in {len(sizes)} dims, but its input has {rank} axes after the batch and the channels"
        )
    strides, dilations = per_spatial_axis(node, "strides", rank, 1), per_spatial_axis(node, "dilations", rank, 1)
    if min(*strides, *dilations) < 1:
        raise ModelError(f"{node} needs positive strides and dilations")
    pads = per_spatial_axis(node, "pads", 2 * rank, 0) if mode == "NOTSET" else (0,) * 2 * rank
    padding: list[tuple[Dim, Dim]] = list(zip(pads[:rank], pads[rank:]))
    if mode.startswith("SAME"):
        padding = [split_padding(same_padding(*axis), mode) for axis in zip(spatial, sizes, strides, dilations)]
    return Windows(tuple(sizes), strides, dilations, tuple(padding))
