"""ONNX's integers of 4 and 2 bits. nox holds each in a byte, and remembers the declared width while it imports."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from onnx import SparseTensorProto, TensorProto

from nox.dtypes import DataType
from nox.errors import UnsupportedError
from nox.graph import scope
from nox.graph.tensor import Tensor

NARROW_TYPES: dict[int, tuple[DataType, int]] = {
    code: (DataType.UINT8 if name[0] == "U" else DataType.INT8, int(name[-1]))
    for name, code in TensorProto.DataType.items()
    if name in ("INT4", "UINT4", "INT2", "UINT2")
}
"""The type that holds each, and its bits."""

_MOVING = {"Identity", "Reshape", "Transpose", "Squeeze", "Unsqueeze", "Flatten", "Pad", "Expand", "Tile", "Slice"}
_MOVING |= {"Split", "Concat", "Gather"}
_AWARE = {"QuantizeLinear", "DequantizeLinear", "GatherBlockQuantized", "Cast", "CastLike", "Shape", "Size"}


class Narrow(Tensor):
    """The width belongs to the handle and not to the value, since equal constants of two widths are one value."""

    bits: int


def bits_of(x: Any) -> int | None:
    return x.bits if isinstance(x, Narrow) else None


def bits_of_proto(proto: TensorProto | SparseTensorProto) -> int | None:
    code = (proto.values if isinstance(proto, SparseTensorProto) else proto).data_type
    return NARROW_TYPES[code][1] if code in NARROW_TYPES else None


def with_bits(x: Tensor, bits: int | None) -> Tensor:
    """A handle on `x` that has this declared width. None stands for that of its type."""
    if bits == bits_of(x):
        return x
    handle = (Narrow if bits else Tensor).of(x.value or scope.current().value_of(x), x.name)
    vars(handle).update({"bits": bits} if bits else {})
    handle.graph = x.graph
    return handle


def wrapped(x: Tensor, dtype: DataType, bits: int | None) -> Tensor:
    """A cast, which keeps the lowest bits."""
    if bits is None:
        return with_bits(x.cast(dtype), None)
    least = 0 if dtype.is_unsigned else -(1 << bits - 1)
    return with_bits((((x.cast("int32") - least) & (1 << bits) - 1) + least).cast(dtype), bits)


def passed_on(op_type: str, inputs: Sequence[Any]) -> int | None:
    """The bit width that an operator's results inherit from its inputs. Refuses an operator that would drop it."""
    widths = [bits for bits in map(bits_of, inputs) if bits]
    if widths and op_type not in _MOVING | _AWARE:
        raise UnsupportedError(
            f"{op_type} cannot have integers of {widths[0]} bits in nox; cast them to 8 bits, or dequantise them first"
        )
    return widths[0] if widths and op_type in _MOVING else None
