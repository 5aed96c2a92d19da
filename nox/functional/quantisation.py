"""Linear quantisation. A quantised tensor is the result of `dequantize_linear`: only its integers are ever stored."""

from __future__ import annotations

from typing import Any, NamedTuple

from nox import symbolic as S
from nox.dtypes import DataType
from nox.errors import ShapeError
from nox.functional.arithmetic import where
from nox.functional.promotion import typed
from nox.functional.support import as_axis, as_count, builder, emit, factory, tensor, value
from nox.graph.tensor import Tensor
from nox.ops import views
from nox.ops.elementwise import uniform
from nox.ops.quantised import Dequantize

__all__ = ["dequantize_linear", "dynamic_quantize_linear", "quantize_linear"]

_QUANTISED_TYPES = (DataType.INT8, DataType.UINT8, DataType.INT16, DataType.UINT16)


class DynamicQuantisation(NamedTuple):
    codes: Tensor
    scale: Tensor
    zero_point: Tensor


@factory
def dequantize_linear(
    codes: Tensor,
    scale: Any,
    zero_point: Any = None,
    axis: int = 1,
    block_size: int | None = None,
    dtype: Any = None,
) -> Tensor:
    """`(codes - zero_point) * scale`, in `dtype` or else the scale's type. With int32 it is exact.

    The scale and the zero point are one number, a vector along `axis`, or have the rank of `codes`. They then
    broadcast, or with `block_size` have one element for each block along `axis`.
    """
    scale = tensor(scale)
    result = DataType.of(dtype) if dtype else scale.dtype if scale.dtype.is_float else DataType.FLOAT32
    if codes.dtype not in (*_QUANTISED_TYPES, DataType.INT32):
        raise ShapeError(
            f"{builder().where}the quantised values are {codes.dtype}; use integers of 8 or 16 bits, or int32"
        )
    if not result.is_float and (result is not DataType.INT32 or scale.dtype.is_float):
        raise ShapeError(f"{builder().where}the result is a float, or int32 with an integer scale, not {result}")
    zero = _zero_point(zero_point, codes.dtype, codes.device)
    grids = [_on_grid(each, codes, axis, block_size) for each in (scale, zero)]
    blocks = [1] * codes.ndim
    if block_size is not None:
        blocks[as_axis(axis, codes.ndim)] = as_count("block_size", block_size)
    return Tensor.of(builder().emit(Dequantize(tuple(blocks), result), *map(value, (codes, *grids))))


@factory
def quantize_linear(
    input: Tensor,
    scale: Any,
    zero_point: Any = None,
    axis: int = 1,
    block_size: int | None = None,
    dtype: Any = None,
    bits: int | None = None,
) -> Tensor:
    """The quantised values `round(input / scale) + zero_point`. Halves go to the even neighbour, and values saturate.

    They are of `dtype`, or else the zero point's type, or uint8, and use only its lowest `bits`. The scale and the zero
    point are as in `dequantize_linear`.
    """
    kind = DataType.of(dtype) if dtype else tensor(zero_point).dtype if hasattr(zero_point, "dtype") else DataType.UINT8
    bits = 8 * kind.itemsize if bits is None else as_count("bits", bits)
    if kind not in _QUANTISED_TYPES or not 2 <= bits <= 8 * kind.itemsize:
        raise ShapeError(
            f"{builder().where}quantised values are integers of 8 or 16 bits, of which 2 or more are used, not {kind}"
        )

    def spread(parameter: Tensor) -> Tensor:
        grid = _on_grid(parameter, input, axis, block_size)
        if block_size is None or grid.dims[axis] == 1:
            return grid
        return grid.repeat_interleave(block_size, axis).narrow(axis, 0, input.dims[axis])

    ratio = input / spread(tensor(scale))
    whole, zero = typed(ratio, ratio.dtype.compute).round(), spread(_zero_point(zero_point, kind, input.device))
    if uniform(value(zero)) != 0:  # adding 0.0 would cost an instruction, for the sign of a zero
        whole = whole + zero
    low = 0 if kind.is_unsigned else -(2 ** (bits - 1))
    return typed(whole.clamp(low, low + 2**bits - 1), kind)


@factory
def dynamic_quantize_linear(input: Tensor, dim: Any = None) -> DynamicQuantisation:
    """Quantised uint8 values, with the scale and the zero point that span the input's range and 0.

    With `dim`, each line along those axes has its own, and they keep the input's rank.
    """
    x, keep = typed(input, DataType.FLOAT32), dim is not None
    low, high = x.amin(dim, keep).minimum(0), x.amax(dim, keep).maximum(0)
    scale = where(high == low, 1, (high - low) / 255)
    zero = quantize_linear(-low, scale, axis=0)
    return DynamicQuantisation(quantize_linear(x, scale, zero, axis=0), scale, zero)


def _zero_point(given: Any, dtype: DataType, device: str) -> Tensor:
    if given is None or isinstance(given, int):
        return typed(given or 0, dtype, device)
    if (zero := tensor(given)).dtype is not dtype:
        raise ShapeError(
            f"{builder().where}the zero point is {zero.dtype}, but the quantised values are {dtype}; cast it"
        )
    return zero


def _on_grid(parameter: Tensor, x: Tensor, axis: int, block_size: int | None) -> Tensor:
    """A scale or a zero point with the rank of `x`: on each axis it has one element, or one for each block."""
    if S.product(parameter.dims) == 1:
        return parameter.reshape([1] * x.ndim)
    if parameter.ndim == 1 and block_size is None:
        parameter = parameter.reshape(views.replaced((1,) * x.ndim, as_axis(axis, x.ndim), parameter.dims[0]))
    grid = x.dims
    if block_size is not None:
        axis = as_axis(axis, x.ndim)
        grid = views.replaced(grid, axis, S.ceildiv(grid[axis], as_count("block_size", block_size)))
    problem = "a scale or a zero point does not fit its tensor"
    if parameter.ndim != x.ndim:
        return emit(views.conform, parameter, grid, problem)
    grid = tuple(1 if given == 1 else n for given, n in zip(parameter.dims, grid))
    # A symbolic extent may turn out to be 1 in a call, and then stands for the whole axis too.
    fits = S.product(S.either(S.eq(given, n), S.eq(given, 1)) for given, n in zip(parameter.dims, grid))
    builder().require(fits, problem, ": found ", *views.spell(parameter.dims), ", expected ", *views.spell(grid))
    return emit(views.broadcast, parameter, grid)
