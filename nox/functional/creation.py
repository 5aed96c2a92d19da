"""Tensors from nothing, and copies between devices."""

from __future__ import annotations

import math
from typing import Any

import torch

from nox import symbolic as S
from nox.dtypes import DataType
from nox.errors import ShapeError
from nox.functional.promotion import promoted_type, typed
from nox.functional.support import (
    as_axis,
    as_dim,
    as_dims,
    builder,
    emit,
    factory,
    listed,
    named,
    one_of,
    tensor,
    value,
)
from nox.graph import scope
from nox.graph.dims import is_dim
from nox.graph.tensor import Tensor
from nox.ir.scalar import fits
from nox.ops import elementwise
from nox.ops.external import Transfer
from nox.symbolic import Dim, Shape
from nox.utils.devices import device_name

__all__ = [
    "arange", "constant", "copy_to", "eye", "full", "full_like", "linspace", "meshgrid", "ones", "ones_like",
    "positions", "shape_of", "to", "zeros", "zeros_like",
]  # fmt: skip

_LONGEST_RANGE = 2**62  # between ends that come from data


def extents(*size: Any) -> Shape:
    """The shape of a new tensor."""
    return tuple(builder().extent(n, "the extent ", n, " is negative") for n in as_dims(*size))


def _device(device: Any) -> str:
    return scope.current().default_device if device is None else device_name(device)


@factory
def constant(data: Any, dtype: Any = None, device: Any = None) -> Tensor:
    """A copy of a number, an array or a torch tensor."""
    if dtype is None:
        return Tensor.of(scope.current().value_of(data, None, _device(device)))
    return typed(data, DataType.of(dtype), _device(device))


@factory
def full(size: Any, fill_value: Any, dtype: Any = None, device: Any = None) -> Tensor:
    """A tensor with one number, dim or one-element tensor everywhere."""
    if isinstance(fill_value, Tensor):
        return fill_value.reshape(()).cast(dtype or fill_value.dtype).expand(extents(size))
    if is_dim(fill_value):
        dtype = DataType.of(dtype or "int64")
        scope.current().require_fit(fill_value, dtype)
        return emit(elementwise.full, extents(size), as_dim(fill_value), dtype, _device(device))
    return constant(fill_value, dtype, device).expand(extents(size))


@factory
def full_like(input: Tensor, fill_value: Any, dtype: Any = None) -> Tensor:
    """`full` with the shape, device and by default the type of `input`."""
    return full(input.dims, fill_value, dtype or input.dtype, input.device)


zeros = named("zeros", "Zeros.", lambda *size, dtype=None, device=None: full(as_dims(*size), 0.0, dtype, device))
ones = named("ones", "Ones.", lambda *size, dtype=None, device=None: full(as_dims(*size), 1.0, dtype, device))
zeros_like = named("zeros_like", "Zeros in the shape of `input`.", lambda input, dtype=None: full_like(input, 0, dtype))
ones_like = named("ones_like", "Ones in the shape of `input`.", lambda input, dtype=None: full_like(input, 1, dtype))


@factory
def arange(start: Any, end: Any = None, step: Any = 1, dtype: Any = None, device: Any = None) -> Tensor:
    """`start, start + step, ...` up to but without `end`. Each may be a number, a dim or a one-element tensor."""
    limits = [0, start, step] if end is None else [start, end, step]
    tensors = [x for x in limits if isinstance(x, Tensor)]
    device = tensors[0].device if tensors and device is None else _device(device)
    floats = any(tensor(x).dtype.is_float for x in limits)
    own = promoted_type(*limits) if floats or tensors else DataType.INT64
    b = builder()
    if not floats:
        first, last, stride = map(as_dim, limits)
        b.require(S.negate(S.eq(stride, 0)), "the step of a range is 0")
        span = S.select(S.ge(stride, 0), last - first, first - last)
        reach = max(S.bounds(span)[1], 1)  # a longer step gives the same count, and could overflow on the way
        longest = min(max(map(abs, S.bounds(stride))), reach)
        if S.symbols(span, stride) and not fits(span + longest - 1, DataType.INT64):  # kernels count in 64 bits
            reach = _LONGEST_RANGE
            problem = ("the ends of a range, ", first, " and ", last, ", lie more than 2**62 apart")
            b.require(S.le(S.maximum(span, -span), reach), *problem)
        short = stride if fits(-stride, DataType.INT64) else S.maximum(stride, -reach)
        count = S.ceildiv(S.maximum(span, 0), S.clamp(S.maximum(short, -short), 1, reach))
        return (_iota(count, device) * stride + first).cast(dtype or own)
    low, high, delta = (
        x.reshape(()).cast("float64") if isinstance(x, Tensor) else full((), x, torch.float64, device) for x in limits
    )
    # As in torch, integers start and step by whole numbers, and those of int64 are also counted so.
    kind = DataType.of(dtype or own)
    if kind is DataType.INT64:
        low, high, delta = low.trunc(), high.trunc(), delta.trunc()
    count = range_length((high - low) / delta, *limits)
    if not kind.is_float:
        low, delta = low.trunc(), delta.trunc()
    return (_iota(count, device).cast("float64") * delta + low).cast(kind)


def range_length(steps: Tensor, start: Any, end: Any, step: Any) -> Dim:
    """The number of elements in a range of floats. `steps` is its span over its step, in the caller's arithmetic."""
    known = elementwise.uniform(value(steps))
    if known is not None and not math.isfinite(known):
        raise ShapeError(f"{builder().where}a range from {start} to {end} in steps of {step} never ends")
    return S.maximum(as_dim(steps.ceil().cast("float64").clamp(0, S.UNBOUNDED).cast("int64")), 0)


@factory
def linspace(start: Any, end: Any, steps: Any, dtype: Any = None, device: Any = None) -> Tensor:
    """`steps` evenly spaced numbers, with both ends among them."""
    (count,) = extents([steps])
    device = next((x.device for x in (start, end) if isinstance(x, Tensor) and device is None), _device(device))
    kind = DataType.of(dtype or "float32")

    def rounded(x: Tensor) -> Tensor:
        return x.cast(kind).cast("float64") if kind.is_float else x

    # Each rounding is torch's, because models cut these numbers to indices: 4.9999995 is not 5.
    low, high = (rounded(full((), x, "float64", device)) for x in (start, end))
    if not kind.is_float:
        low, high = low.trunc(), high.trunc()
    step = rounded(rounded(high - low) / rounded(full((), S.maximum(count - 1, 1), "float64", device)))
    i = _iota(count, device)
    from_start = i < S.maximum(count // 2, 1)
    nearer_end, steps_away = from_start.where(low, high), rounded(from_start.where(i, i - (count - 1)).cast("float64"))
    if kind is DataType.FLOAT32:  # float64 holds the product exactly
        return (nearer_end + steps_away * step).cast(kind)
    if kind is not kind.compute:
        return (nearer_end + rounded(steps_away * step)).cast(kind)
    return _fused_multiply_add(steps_away, step, nearer_end).cast(kind)


def _fused_multiply_add(count: Tensor, step: Tensor, start: Tensor) -> Tensor:
    """`count * step + start` in float64, with the product not rounded, for whole counts below 2**26."""
    head = (step.bitcast("int64") & -(1 << 27)).bitcast("float64")
    product = count * head
    total = start + product
    added = total - start
    lost = (start - (total - added)) + (product - added)
    return total + (lost + count * (step - head))


@factory
def meshgrid(*tensors: Any, indexing: str = "ij") -> tuple[Tensor, ...]:
    """Each vector, spread along its own axis of a common grid. "xy" swaps the first two axes."""
    one_of("indexing", indexing, ("ij", "xy"))
    vectors = [tensor(x).flatten() for x in listed(tensors)]
    shape = [x.dims[0] for x in vectors]
    grids = [x.reshape(n, *[1] * (len(shape) - 1 - i)).expand(shape) for i, (x, n) in enumerate(zip(vectors, shape))]
    return tuple(grid.transpose(0, 1) if indexing == "xy" and len(grids) > 1 else grid for grid in grids)


def _iota(count: Dim, device: str) -> Tensor:
    return emit(elementwise.iota, extents([count]), 0, device)


@factory
def positions(size: Any, dim: int, device: Any = None) -> Tensor:
    """An int64 tensor of this size in which each element is its own position along `dim`."""
    shape = extents(size)
    return emit(elementwise.iota, shape, as_axis(dim, len(shape)), _device(device))


@factory
def eye(n: Any, m: Any = None, dtype: Any = "float32", device: Any = None) -> Tensor:
    """Ones on the diagonal."""
    size = (n, n if m is None else m)
    return (positions(size, 0, device) == positions(size, 1, device)).cast(dtype)


@factory
def shape_of(input: Tensor) -> Tensor:
    """The shape as an int64 vector. Arithmetic on it is done by the host and launches nothing."""
    kind = value(input).type.with_shape([input.ndim]).with_dtype(DataType.INT64)
    return Tensor.of(builder().dims(input.dims, kind))


@factory
def copy_to(input: Tensor, target_device: Any) -> Tensor:
    """The same tensor on another device."""
    return Tensor.of(builder().emit(Transfer(device_name(target_device)), value(input)))


@factory
def to(input: Tensor, *targets: Any, device: Any = None, dtype: Any = None) -> Tensor:
    """Converts to an element type, moves to a device, or takes both from another tensor."""
    for target in targets:
        if isinstance(target, Tensor):
            device, dtype = target.device, target.dtype
        elif isinstance(target, torch.device) or (isinstance(target, str) and target.startswith(("cpu", "cuda"))):
            device = target
        else:
            dtype = target
    converted = input if dtype is None else input.cast(dtype)
    return converted if device is None or device_name(device) == input.device else copy_to(converted, device)
