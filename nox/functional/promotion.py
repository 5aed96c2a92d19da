"""The type in which a factory computes, and the conversion of its operands to that type.

Numbers, dims and arrays are weak: they count only as bool, integer or float, and take the type of the tensors.
"""

from __future__ import annotations

import functools
import inspect
import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import torch

from nox.dtypes import DataType
from nox.errors import ShapeError
from nox.functional.support import Factory, P, builder, factory, tensor
from nox.graph import scope
from nox.graph.dims import is_dim
from nox.graph.tensor import Tensor
from nox.ops import elementwise

_NORMAL_IN_FLOAT16 = (2.0**-14, 65504.0)


def typed(x: Any, dtype: DataType, device: str | None = None) -> Tensor:
    """A tensor cast to `dtype`, or the constant of that type for a weak operand, which is rounded only once."""
    graph = scope.current()
    graph.require_fit(x, dtype)
    return Tensor.of(elementwise.cast(graph.builder, graph.value_of(x, dtype, device), dtype))


def holding(dtype: DataType, operands: Sequence[Any], compares: bool) -> DataType:
    """`dtype`, or a wider type where a weak operand would not survive in it: `half / 1e5` is not `half / inf`.

    Integers are widened only for a comparison, whose result needs no narrowing.
    """
    if dtype is DataType.FLOAT16:
        least, most = _NORMAL_IN_FLOAT16
        finite = (x for x in operands if not (isinstance(x, float) and math.isinf(x)))
        fits = all(n == 0 or least <= abs(n) <= most for x in finite for n in scope.current().extremes_of(x))
        return dtype if fits else DataType.FLOAT32
    if compares and dtype.is_integer and any(scope.current().out_of_range(x, dtype) for x in operands):
        return DataType.FLOAT64 if dtype.itemsize == 8 else DataType.INT64
    return dtype


def is_rounded_by(dtype: DataType, x: Any) -> bool:
    """Whether `x` is a number or a dim that would lose digits in `dtype`, if that is a 16-bit float."""
    if dtype is dtype.compute or isinstance(x, Tensor):
        return False
    if isinstance(x, numbers.Real):
        return torch.tensor(float(x)).to(dtype.torch).item() != x
    return is_dim(x) and max(map(abs, scope.current().extremes_of(x))) > 2 / torch.finfo(dtype.torch).eps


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


def in_float32(function: Callable[P, Tensor]) -> Factory[P, Tensor]:
    """A factory that computes on its first argument in at least float32, and rounds once."""

    @functools.wraps(function)
    def widened(input: Any, *args: Any, **kwargs: Any) -> Tensor:
        x = as_float(input)
        return typed(function(typed(x, x.dtype.compute), *args, **kwargs), x.dtype)  # type: ignore[arg-type]

    return factory(widened)


def both_in_float32(function: Callable[P, Tensor]) -> Factory[P, Tensor]:
    """Like `in_float32`, where the first two arguments are peers, and the result has their common type."""
    second = list(inspect.signature(function).parameters)[1]

    @functools.wraps(function)
    def widened(input: Any, *args: Any, **kwargs: Any) -> Tensor:
        dtype = promoted_type(input, args[0] if args else kwargs[second], at_least=DataType.FLOAT32)
        return typed(function(typed(input, dtype.compute), *args, **kwargs), dtype)  # type: ignore[arg-type]

    return factory(widened)


def _common_type(a: DataType, b: DataType) -> DataType:
    try:
        return a if a is b else DataType.of(torch.promote_types(a.torch, b.torch))
    except RuntimeError:
        raise ShapeError(f"{builder().where}{a} and {b} have no common type; cast one of them") from None


def _weak_type(x: Any) -> DataType:
    if is_dim(x):
        return DataType.INT64
    dtype = DataType.of(scope.current().data_of(x).dtype)
    return (DataType.BOOL, DataType.INT64, DataType.FLOAT32)[_kind(dtype)]


def _kind(dtype: DataType) -> int:
    return 2 if dtype.is_float else int(dtype.is_integer)
