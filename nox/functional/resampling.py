"""Resizing, one axis at a time.

A source position is exact, a ratio of integers, unless the caller gives its own. Frameworks compute positions in
floats, each in its own way, and on the edge between two pixels the last bit decides which one a model was trained with.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from nox import symbolic as S
from nox.dtypes import DataType
from nox.errors import ShapeError
from nox.functional.arithmetic import add, where
from nox.functional.creation import arange, extents, full
from nox.functional.support import as_dim, builder
from nox.graph.tensor import Tensor
from nox.symbolic import Dim

Scale = tuple[Dim, Dim] | Tensor
"""Results for each source element: a ratio of dims, or a float scalar."""

_FINEST_EXACT_STEP = 16  # a scale in whole sixteenths multiplies an extent without rounding
_LONGEST_REPEATED = 1 << 21  # up to this extent, float32 errs by less than half the step between two positions
_RADII = {"nearest": 0, "linear": 1, "cubic": 2}
_ROUNDINGS = ("floor", "ceil", "round_prefer_floor", "round_prefer_ceil", "ceil_if_shrinking")
_SCALING_ALONE = ("asymmetric", "half_pixel", "pytorch_half_pixel", "tf_half_pixel_for_nn")  # these ignore the extents
_ALIGNMENTS = (*_SCALING_ALONE, "half_pixel_symmetric", "align_corners", "tf_crop_and_resize")
# The roundings with which the nearest neighbours at a whole scale are each element, repeated.
_REPEATING = {
    "asymmetric": ("floor", "ceil_if_shrinking"),
    "half_pixel": ("round_prefer_floor", "round_prefer_ceil"),
}


@dataclass(frozen=True)
class Stretch:
    """What happens to one axis."""

    axis: int
    size: Dim
    scale: Scale
    positions: Tensor | None = None  # of each result in the source, as floats; whole ones for nearest neighbours

    @classmethod
    def by(cls, x: Tensor, axis: int, factor: float | Tensor, precision: str = "float32") -> Stretch:
        """The new extent is `floor(n * factor)`, as floats of that `precision` give it."""
        n, scale = x.dims[axis], scale_of(x, axis, factor, precision)
        if isinstance(scale, Tensor):
            return cls(axis, extents([(scale * n).floor().cast("int64")])[0], scale)
        return cls(axis, n * scale[0] // scale[1], scale)

    @classmethod
    def to(cls, x: Tensor, axis: int, size: Any) -> Stretch:
        (size,) = extents([size])
        return cls(axis, size, (size, x.dims[axis]))


@dataclass(frozen=True)
class Filter:
    """How results are made from source elements. The names of the choices are those of ONNX's Resize."""

    mode: str
    alignment: str
    rounding: str = "floor"
    cubic_a: float = -0.75
    antialias: bool = False
    exclude_outside: bool = False  # taps beyond the edge get no weight, instead of repeating the edge

    def __post_init__(self) -> None:
        for given, known in ((self.mode, _RADII), (self.alignment, _ALIGNMENTS), (self.rounding, _ROUNDINGS)):
            if given not in known:
                raise ShapeError(f"{builder().where}cannot resize with {given!r}; use one of {list(known)}")


def scale_of(x: Tensor, axis: int, factor: float | Tensor, precision: str) -> Scale:
    if isinstance(factor, Tensor):
        return full((), factor, precision)
    if not 0 < factor < math.inf:
        raise ShapeError(f"{builder().where}the scale of axis {axis} is {factor}, but must be positive")
    p, q = float(factor).as_integer_ratio()
    return (p, q) if q <= _FINEST_EXACT_STEP or p == 1 else full((), float(factor), precision, x.device)


def cubic_weight(distance: Tensor, a: float) -> Tensor:
    """Keys's cubic convolution kernel, for distances that are not negative."""
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = a * (((distance - 5) * distance + 8) * distance - 4)
    return where(distance <= 1, near, where(distance >= 2, 0, far))  # a NaN stays


def placed(x: Tensor, stretch: Stretch, how: Filter, locate: Callable[[Tensor], Tensor], is_copy: Dim = 0) -> Stretch:
    """The stretch with a framework's own positions, which `locate` makes of 0, 1, 2 and so on.

    Where the condition `is_copy` holds, the framework leaves the axis as it is, whatever the scale.
    """
    if (is_copy := builder().simplify(is_copy)) == 1:
        return Stretch.to(x, stretch.axis, x.dims[stretch.axis])
    if _changes_nothing(x, stretch) or _floats_are_exact(x, stretch, how):
        return stretch
    i = arange(stretch.size, device=x.device)
    return replace(stretch, positions=where(is_copy, i, locate(i)))


def _floats_are_exact(x: Tensor, stretch: Stretch, how: Filter) -> bool:
    """Whether any framework's floats give what integers give. Those are cheaper, and may need no table."""
    if isinstance(stretch.scale, Tensor) or how.alignment not in _SCALING_ALONE:
        return False
    n, factor, divisor = x.dims[stretch.axis], _whole_factor(stretch.scale), _whole_factor(stretch.scale[::-1])
    if factor and factor.bit_count() == 1:
        return stretch.size == n * factor
    if divisor and divisor.bit_count() == 1:
        return stretch.size == n // divisor
    if not factor or not _repeats(x, stretch, how):
        return False
    falls_short = np.float32(factor) * np.float32(1 / factor) < 1  # as 41 does
    return not falls_short and S.bounds(stretch.size)[1] <= _LONGEST_REPEATED


def resize(x: Tensor, stretches: list[Stretch], how: Filter) -> Tensor:
    """Applies the stretches in turn. Integers are blended as floats, and rounded once at the end."""
    stretches = [s for s in stretches if not _changes_nothing(x, s)]
    if not stretches:
        return x
    blend = x.dtype.compute if x.dtype.is_float else "float32" if x.dtype.itemsize < 4 else "float64"
    y = x if how.mode == "nearest" else x.cast(blend)
    for stretch in reversed(stretches):  # the innermost axis needs a gather, so it goes first, while there are few rows
        n = y.dims[stretch.axis]
        builder().require(
            S.either(S.ge(n, 1), S.eq(stretch.size, 0)), f"cannot enlarge axis {stretch.axis}: it is empty"
        )
        y = _resize_axis(y, stretch, how)
    return as_pixels(y, x.dtype)


def as_pixels(y: Tensor, dtype: DataType) -> Tensor:
    """A cast that rounds and saturates on the way to integers."""
    return (y if dtype.is_float or y.dtype is dtype else y.round().clamp(*dtype.limits)).cast(dtype)


def _whole_factor(scale: Scale) -> int | None:
    factor = None if isinstance(scale, Tensor) or scale[1] == 0 else S.exact_quotient(*scale)
    return factor if isinstance(factor, int) else None


def _changes_nothing(x: Tensor, stretch: Stretch) -> bool:
    same = _whole_factor(stretch.scale) == 1 and stretch.size == x.dims[stretch.axis]
    return same and stretch.positions is None


def _repeats(x: Tensor, stretch: Stretch, how: Filter) -> bool:
    """Whether exact positions pick each element a whole number of times."""
    factor = _whole_factor(stretch.scale)
    is_whole = factor and stretch.size == factor * x.dims[stretch.axis]
    return bool(is_whole) and how.mode == "nearest" and how.rounding in _REPEATING.get(how.alignment, ())


def _resize_axis(x: Tensor, stretch: Stretch, how: Filter) -> Tensor:
    axis, last = stretch.axis, S.maximum(x.dims[stretch.axis] - 1, 0)
    if (positions := stretch.positions) is not None:
        below = positions.floor()
        if how.mode == "nearest":
            return x.index_select(axis, below.cast("int64").clamp(0, last))
        return _blended(x, stretch, how, below.cast("int64"), (positions - below).cast(x.dtype))
    if _repeats(x, stretch, how):
        return x.repeat_interleave(_whole_factor(stretch.scale), axis)  # a view, which needs no table of positions
    top, bottom = _exact_positions(x, stretch, how.alignment)
    if how.mode != "nearest":
        below = _rounded(top, bottom, "floor")
        return _blended(x, stretch, how, below, (top - below * bottom).cast(x.dtype) / bottom.cast(x.dtype))
    if how.rounding == "ceil_if_shrinking":
        p, q = as_ratio(stretch.scale, x.device)
        nearest = where(p < q, _rounded(top, bottom, "ceil"), _rounded(top, bottom, "floor"))
    else:
        nearest = _rounded(top, bottom, how.rounding)
    return x.index_select(axis, nearest.clamp(0, last))


def _exact_positions(x: Tensor, stretch: Stretch, alignment: str) -> tuple[Tensor, Tensor]:
    """Where each result lies in the source, as a vector of integer numerators and their positive denominator."""
    assert not isinstance(stretch.scale, Tensor)
    n, size = x.dims[stretch.axis], stretch.size
    i = arange(size, device=x.device)
    if alignment in ("align_corners", "tf_crop_and_resize"):
        return i * (n - 1), full((), S.maximum(size - 1, 1), "int64", x.device)
    p, q = as_ratio(stretch.scale, x.device)
    if alignment == "asymmetric":
        return i * q, p
    if alignment == "half_pixel_symmetric":
        return (2 * i + (1 - size)) * q + p * (n - 1), 2 * p
    top = (2 * i + 1) * q if alignment == "tf_half_pixel_for_nn" else (2 * i + 1) * q - p
    return top * S.ge(size, 2) if alignment == "pytorch_half_pixel" else top, 2 * p


def as_ratio(scale: Scale, device: str) -> tuple[Tensor, Dim]:
    """The numerator, which is positive, and the denominator."""
    return (scale, 1) if isinstance(scale, Tensor) else (full((), S.maximum(scale[0], 1), "int64", device), scale[1])


def _rounded(top: Tensor, bottom: Tensor, rounding: str) -> Tensor:
    if rounding.startswith("round"):  # to prefer the lower neighbour is to go half a step down, and round up from there
        lower = rounding == "round_prefer_floor"
        return _rounded(2 * top - bottom if lower else 2 * top + bottom, 2 * bottom, "ceil" if lower else "floor")
    # No position lies below -1. A numerator that is plainly not negative keeps the index a single division.
    return (top + (2 * bottom - 1 if rounding == "ceil" else bottom)).maximum(0).div(bottom, "trunc") - 1


def _blended(x: Tensor, stretch: Stretch, how: Filter, below: Tensor, fraction: Tensor) -> Tensor:
    axis, n = stretch.axis, x.dims[stretch.axis]
    radius, shrink = _footprint(x, stretch, how)
    offsets = arange(1 - radius, radius + 1, device=x.device)
    taps = below.unsqueeze(1) + offsets
    distance = (offsets - fraction.unsqueeze(1)).abs() * shrink
    weights = cubic_weight(distance, how.cubic_a) if how.mode == "cubic" else (1 - distance).relu()
    if how.exclude_outside:
        weights = weights.masked_fill((taps < 0) | (taps >= n), 0)
    if how.exclude_outside or how.antialias:
        total = weights.sum(1, True)
        weights = weights / total.masked_fill(total == 0, 1)
    taps = taps.clamp(0, S.maximum(n - 1, 0))
    if radius not in _RADII.values():
        return (x.index_select(axis, taps) * along(weights, x, axis)).sum(axis + 1)
    terms = (x.index_select(axis, at) * along(weight, x, axis) for at, weight in zip(taps.T, weights.T))
    return functools.reduce(add, terms)


def _footprint(x: Tensor, stretch: Stretch, how: Filter) -> tuple[Dim, Tensor | int]:
    """The taps on each side of a result, and the factor on their distances. Antialiasing widens the filter."""
    radius = _RADII[how.mode]
    if not how.antialias:
        return radius, 1
    p, q = as_ratio(stretch.scale, x.device)
    needed = as_dim((radius / p).ceil().cast("int64")) if p.dtype.is_float else S.ceildiv(radius * q, as_dim(p))
    widest = radius * 2 * S.maximum(x.dims[stretch.axis], 1)  # a smaller scale leaves no result
    return S.clamp(needed, radius, widest), (p.cast(x.dtype) / q).minimum(1)


def along(values: Tensor, x: Tensor, axis: int) -> Tensor:
    """`values`, shaped to broadcast from one axis of `x` on."""
    return values.reshape([*values.dims, *[1] * (x.ndim - 1 - axis)])
