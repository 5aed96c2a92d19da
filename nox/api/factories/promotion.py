"""The type in which a factory computes, and the conversion of its operands to that type.

Numbers, dims and arrays are weak: they count only as bool, integer or float, and take the type of the tensors.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from nox.api import scope
from nox.api.factories.support import builder, factory, tensor, value
from nox.api.tensor import Tensor
from nox.dtypes import DataType, as_torch
from nox.errors import ShapeError
from nox.ops import elementwise


def typed(x: Any, dtype: DataType, device: str | None = None) -> Tensor:
    """A tensor cast to `dtype`, or the constant of that type for a number or an array, which is rounded only once."""
    if dtype.is_integer and isinstance(x, int | float) and not fits(x, dtype):
        raise ShapeError(f"{builder().where}the number {x} does not fit {dtype}; cast the tensor to a wider type")
    graph = scope.current()
    return Tensor.of(elementwise.cast(graph.builder, graph.value_of(x, dtype, device), dtype))


def fits(number: float, dtype: DataType) -> bool:
    """Whether a number lies in the range of an integer type."""
    return dtype.limits[0] <= number <= dtype.limits[1]


def promote(*operands: Any, at_least: DataType | None = None) -> list[Tensor]:
    """The operands in one type, by torch's rules. Numbers and arrays only count for their kind: bool, int or float."""
    dtype = promoted_type(*operands, at_least=at_least)
    device = next((x.device for x in operands if isinstance(x, Tensor)), None)
    return [typed(x, dtype, device) for x in operands]


def promoted_type(*operands: Any, at_least: DataType | None = None) -> DataType:
    """The type that `promote` gives."""
    tensors = [x for x in operands if isinstance(x, Tensor)] or [tensor(operands[0])]
    dtype = functools.reduce(_common_type, (x.dtype for x in tensors))
    for weak in [*(_weak_type(x) for x in operands if not isinstance(x, Tensor)), *([at_least] if at_least else [])]:
        dtype = weak if _kind(weak) > _kind(dtype) else dtype
    return dtype


def as_float(x: Any) -> Tensor:
    return promote(x, at_least=DataType.FLOAT32)[0]


def in_float32(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """A factory that computes on its first argument in at least float32, and rounds once."""

    @functools.wraps(function)
    def widened(input: Any, *args: Any, **kwargs: Any) -> Tensor:
        x = as_float(input)
        return typed(function(typed(x, x.dtype.compute), *args, **kwargs), x.dtype)

    return factory(widened)


def _common_type(a: DataType, b: DataType) -> DataType:
    try:
        return a if a is b else DataType.of(torch.promote_types(a.torch, b.torch))
    except RuntimeError:
        raise ShapeError(f"{builder().where}{a} and {b} have no common type; cast one of them") from None


def _weak_type(x: Any) -> DataType:
    if hasattr(x, "free_symbols") or hasattr(x, "terms"):
        return DataType.INT64
    try:
        dtype = DataType.of(as_torch(x).dtype)
    except (TypeError, ValueError, NotImplementedError):
        dtype = value(x).dtype  # which says what is wrong
    return (DataType.BOOL, DataType.INT64, DataType.FLOAT32)[_kind(dtype)]


def _kind(dtype: DataType) -> int:
    return 2 if dtype.is_float else int(dtype.is_integer)
