"""What a name in a model can stand for, besides a tensor.

A sequence whose length is known is a Python list. An optional is its element, or `Nothing`.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import onnx

from nox.api.tensor import Tensor
from nox.onnx.tensors import ELEMENT_CODES


@dataclass(frozen=True, eq=False)
class Stacked:
    """A sequence whose length only the run decides. Its elements have one shape, and lie along the first axis."""

    tensor: Tensor


@dataclass(frozen=True)
class Nothing:
    """An optional with no element."""


def tensors_in(value: Any) -> list[Tensor]:
    """The tensors that make up a value, or a list of values."""
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value.tensor] if isinstance(value, Stacked) else []


def rebuilt(value: Any, tensors: Iterator[Tensor]) -> Any:
    """A value like this one, made of other tensors."""
    if isinstance(value, Tensor):
        return next(tensors)
    if isinstance(value, list | tuple):
        return [rebuilt(item, tensors) for item in value]
    return Stacked(next(tensors)) if isinstance(value, Stacked) else value


def form(value: Any) -> str:
    """Says in words all that two values must share, besides element types, to take each other's place at run time."""
    if isinstance(value, Tensor):
        return f"a tensor of rank {value.ndim}"
    if isinstance(value, list):
        return f"a sequence with elements of ranks {[item.ndim for item in value]}" if value else "an empty sequence"
    return f"a sequence of rank {value.tensor.ndim - 1} tensors" if isinstance(value, Stacked) else "an empty optional"


def type_proto(value: Any) -> onnx.TypeProto:
    """The type of a value, as the standard's function bodies are given it."""
    if isinstance(value, Tensor):
        shape = [n if isinstance(n, int) else None for n in value.dims]
        return onnx.helper.make_tensor_type_proto(ELEMENT_CODES[value.dtype], shape)
    if parts := tensors_in(value):
        element = onnx.helper.make_tensor_type_proto(ELEMENT_CODES[parts[0].dtype], None)
        return onnx.helper.make_sequence_type_proto(element)
    return onnx.TypeProto()
