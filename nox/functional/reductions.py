"""Reductions and scans. `dim` is one axis, several, or None for all."""

from __future__ import annotations

import math
from collections.abc import Callable
from numbers import Real
from typing import Any, Concatenate, NamedTuple

import numpy as np
import torch

from nox import symbolic as S
from nox.dtypes import DataType
from nox.errors import ShapeError
from nox.functional.arithmetic import where
from nox.functional.creation import positions
from nox.functional.float_bits import sort_key
from nox.functional.gradients import stopped
from nox.functional.logarithms import log_of_shifted_sum
from nox.functional.promotion import as_float, typed
from nox.functional.support import Factory, along_axis, as_axes, as_axis, as_count, builder, emit, factory, named
from nox.graph.tensor import Tensor
from nox.ops import ordering, reduction

__all__ = [
    "all", "amax", "amin", "any", "argmax", "argmin", "count_nonzero", "cummax", "cummin", "cumprod", "cumsum", "diff",
    "log_softmax", "logcumsumexp", "logsumexp", "max", "mean", "min", "norm", "prod", "softmax", "std", "sum", "var",
]  # fmt: skip


class Picked(NamedTuple):
    values: Tensor
    indices: Tensor


def reduce(op: str, x: Tensor, dim: Any = None, keepdim: bool = False, ties: reduction.Ties = "shared") -> Tensor:
    """Combines along axes with a scalar op. With no elements it gives the op's identity."""
    axes = as_axes(dim, x.ndim)
    return _kept(emit(reduction.reduce, op, x, axes, ties), axes, keepdim)


def _kept(x: Tensor, axes: list[int], keepdim: bool) -> Tensor:
    return x if keepdim else x.reshape([n for axis, n in enumerate(x.dims) if axis not in axes])


def _widened(x: Tensor, dtype: Any) -> Tensor:
    """Integers add up in 64 bits, as in torch."""
    return x.cast(dtype or (x.dtype if x.dtype.is_float or x.dtype is DataType.UINT64 else DataType.INT64))


def _wide_float(x: Any) -> tuple[Tensor, DataType]:
    x = as_float(x)
    return x.cast(x.dtype.compute), x.dtype


def _count(x: Tensor, dim: Any) -> S.Dim:
    return S.product(x.dims[axis] for axis in as_axes(dim, x.ndim))


@factory
def sum(input: Tensor, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    """The sum."""
    return reduce("add", _widened(input, dtype), dim, keepdim)


@factory
def prod(input: Tensor, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    """The product."""
    return reduce("mul", _widened(input, dtype), dim, keepdim)


def _extreme(name: str, doc: str, op: str, dtype: DataType | None = None) -> Factory[Concatenate[Any, ...], Tensor]:
    def function(input: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
        return reduce(op, input.cast(dtype or input.dtype), dim, keepdim)

    return named(name, doc, function)


amax, amin = _extreme("amax", "The maximum.", "max"), _extreme("amin", "The minimum.", "min")
any = _extreme("any", "Whether any holds.", "max", DataType.BOOL)
all = _extreme("all", "Whether all hold.", "min", DataType.BOOL)


@factory
def count_nonzero(input: Tensor, dim: Any = None) -> Tensor:
    """How many elements are not zero."""
    return sum(input.cast(bool), dim)


@factory
def mean(input: Tensor, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    """The mean."""
    x, dtype = _wide_float(input.cast(dtype or input.dtype))
    return (sum(x, dim, keepdim) / _count(x, dim)).cast(dtype)


@factory
def var(input: Any, dim: Any = None, unbiased: bool = True, keepdim: bool = False, correction: Any = None) -> Tensor:
    """The variance, from the deviations from the mean."""
    x, dtype = _wide_float(input)
    degrees = (typed(_count(x, dim), x.dtype, x.device) - (unbiased if correction is None else correction)).maximum(0)
    return (sum((x - mean(x, dim, True)).square(), dim, keepdim) / degrees).cast(dtype)


@factory
def std(input: Any, dim: Any = None, unbiased: bool = True, keepdim: bool = False, correction: Any = None) -> Tensor:
    """The standard deviation."""
    x, dtype = _wide_float(input)
    return _flat_at_zero(var(x, dim, unbiased, keepdim, correction)).sqrt().cast(dtype)


def _flat_at_zero(x: Tensor) -> Tensor:
    """For the operand of a root, whose slope there is infinite. A norm of zeros has the gradient 0, as in torch."""
    return stopped(x, x == 0)


@factory
def norm(input: Any, p: Any = 2, dim: Any = None, keepdim: bool = False) -> Tensor:
    """The p-norm of the elements, taken as a vector."""
    x, dtype = _wide_float(input)
    p = 2 if p == "fro" else p
    if not isinstance(p, Real):
        raise ShapeError(f"{builder().where}p is {p!r}; use a number or 'fro'")
    if math.isinf(p):
        return (amax if float(p) > 0 else amin)(x.abs(), dim, keepdim).cast(dtype)
    if p == 0:
        return sum(x != 0, dim, keepdim).cast(dtype)
    total = _flat_at_zero(sum((x if p == 2 else x.abs()) ** p, dim, keepdim))
    return (total.sqrt() if p == 2 else total ** (1 / p)).cast(dtype)


@factory
def logsumexp(input: Any, dim: Any = None, keepdim: bool = False) -> Tensor:
    """`log(sum(exp(x)))`, without overflow."""
    x, dtype = _wide_float(input)
    peak = reduce("max", x, dim, True, "none")
    peak = peak.masked_fill(peak.isinf(), 0)
    return _kept(sum((x - peak).exp(), dim, True).log() + peak, as_axes(dim, x.ndim), keepdim).cast(dtype)


@along_axis
def softmax(input: Any, dim: int = -1) -> Tensor:
    """Exponentials that add up to 1 along an axis."""
    x = as_float(input)
    return emit(reduction.softmax, x, as_axis(dim, x.ndim))


@along_axis
def log_softmax(input: Any, dim: int = -1) -> Tensor:
    """The logarithm of `softmax`."""
    x, dtype = _wide_float(input)
    shifted = x - reduce("max", x, dim, True, "none")
    return (shifted - log_of_shifted_sum(shifted, as_axis(dim, x.ndim))).cast(dtype)


def position_of_extreme(op: str, x: Tensor, dim: int | None, keepdim: bool = False, last: bool = False) -> Tensor:
    """Where the "min" or "max" first, or last, occurs."""
    if dim is None:
        return position_of_extreme(op, x.flatten(), 0, last=last).reshape([1] * x.ndim if keepdim else [])
    axis = as_axis(dim, x.ndim)
    builder().require(S.ge(x.dims[axis], 1), f"axis {axis} is empty, so it has no {op}")
    return _kept(emit(reduction.position_of_extreme, op, x, axis, last), [axis], keepdim)


@along_axis
def argmax(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    """The first position of the maximum."""
    return position_of_extreme("max", input, dim, keepdim)


@along_axis
def argmin(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    """The first position of the minimum."""
    return position_of_extreme("min", input, dim, keepdim)


@factory
def max(input: Tensor, dim: Any = None, keepdim: bool = False) -> Any:
    """The maximum of all elements; along an axis, also its position; or with a second tensor, the larger of each."""
    if isinstance(dim, Tensor | torch.Tensor | np.ndarray):
        return input.maximum(dim)
    if dim is None:
        return amax(input, None, keepdim)
    return Picked(reduce("max", input, dim, keepdim, "first"), argmax(input, dim, keepdim))


@factory
def min(input: Tensor, dim: Any = None, keepdim: bool = False) -> Any:
    """The counterpart of `max`."""
    if isinstance(dim, Tensor | torch.Tensor | np.ndarray):
        return input.minimum(dim)
    if dim is None:
        return amin(input, None, keepdim)
    return Picked(reduce("min", input, dim, keepdim, "first"), argmin(input, dim, keepdim))


@along_axis
def cumsum(input: Tensor, dim: int, dtype: Any = None) -> Tensor:
    """The running sum."""
    return _running("add", _widened(input, dtype), as_axis(dim, input.ndim))


@along_axis
def cumprod(input: Tensor, dim: int, dtype: Any = None) -> Tensor:
    """The running product."""
    return _running("mul", _widened(input, dtype), as_axis(dim, input.ndim))


def running_total(scan: Callable[..., Tensor], x: Tensor, axis: int, exclusive: bool, reverse: bool) -> Tensor:
    """`cumsum` or `cumprod` in the type of `x`, maybe without each element's own term, and maybe from the end."""
    flipped = [axis] if reverse else []
    terms = x.flip(flipped)
    if exclusive:
        terms = terms.pad([0, 0] * (x.ndim - 1 - as_axis(axis, x.ndim)) + [1, -1], value=int(scan is cumprod))
    return scan(terms, axis, x.dtype).flip(flipped)


def _running(op: str, x: Tensor, axis: int) -> Tensor:
    if x.dtype is DataType.BOOL:
        raise ShapeError(f"{builder().where}a running total cannot be a bool; ask for an integer type")
    return emit(ordering.along_rows, ordering.Scan(op), x, axis)


@along_axis
def cummax(input: Tensor, dim: int) -> Picked:
    """The running maximum, and where it last occurred. A NaN is the maximum from there on."""
    return _running_extreme(input, as_axis(dim, input.ndim), sort_key(input))


@along_axis
def cummin(input: Tensor, dim: int) -> Picked:
    """The counterpart of `cummax`."""
    return _running_extreme(input, as_axis(dim, input.ndim), sort_key(-input) if input.dtype.is_float else ~input)


def _running_extreme(x: Tensor, axis: int, keys: Tensor) -> Picked:
    keys = keys.cast("int32") if keys.dtype is DataType.BOOL else keys
    is_record = keys == _running("max", keys, axis)
    indices = _running("max", where(is_record, positions(x.dims, axis, x.device), 0), axis)
    return Picked(x.gather(axis, indices, wrap=False), indices)


@along_axis
def logcumsumexp(input: Any, dim: int) -> Tensor:
    """`log(cumsum(exp(x)))`, without overflow or underflow. Each step doubles the run that an element covers."""
    x, dtype = _wide_float(input)
    axis = as_axis(dim, x.ndim)
    n, behind = x.dims[axis], [0, 0] * (x.ndim - 1 - axis)
    for step in range(builder().context.domain.min_max(S.maximum(n - 1, 0))[1].bit_length()):
        x = x.logaddexp(x.pad([*behind, 2**step, 0], value=-math.inf).narrow(axis, 0, n))
    return x.cast(dtype)


@factory
def diff(input: Tensor, n: int = 1, dim: int = -1) -> Tensor:
    """The differences between neighbours, taken `n` times."""
    for _ in range(0 if n == 0 else as_count("n", n)):
        later, earlier = input.slice_axis(dim, 1), input.slice_axis(dim, 0, -1)
        input = later ^ earlier if input.dtype is DataType.BOOL else later - earlier
    return input
