"""Resizing, one axis at a time.

A source position is kept as a numerator and a denominator. Both are integers wherever the scale is known or follows
from dims, so no rounding can move a pixel to its neighbour.
"""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

from nox import symbolic as S
from nox.api.factories.arithmetic import add, where
from nox.api.factories.creation import arange, extents, full
from nox.api.factories.spatial import adaptive_avg_pool
from nox.api.factories.support import as_dim, builder, factory, per_axis, value
from nox.api.tensor import Tensor
from nox.errors import ShapeError, UnsupportedError
from nox.symbolic import Dim

__all__ = ["interpolate"]

Scale = tuple[Dim, Dim] | Tensor
"""Results for each source element: a ratio of dims, or a float32 scalar that only the run knows."""

_MOST_SIZES_TRIED = 1 << 20
_RADII = {"nearest": 0, "linear": 1, "cubic": 2}
_ROUNDINGS = ("floor", "ceil", "round_prefer_floor", "round_prefer_ceil", "ceil_if_shrinking")
_ALIGNMENTS = (
    "asymmetric", "half_pixel", "pytorch_half_pixel", "half_pixel_symmetric", "align_corners", "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
)  # fmt: skip
# The roundings with which the nearest neighbours at a whole scale are each element, repeated.
_REPEATING = {
    "asymmetric": ("floor", "ceil_if_shrinking"),
    "half_pixel": ("round_prefer_floor", "round_prefer_ceil"),
}


@dataclass(frozen=True)
class Stretch:
    """What happens to one axis. `crop` is the part of it that is read, as two fractions of its extent."""

    axis: int
    size: Dim
    scale: Scale
    crop: tuple[Tensor, Tensor] | None = None

    @classmethod
    def by(cls, x: Tensor, axis: int, factor: float | Tensor, precision: str = "float32") -> Stretch:
        """The new extent is `floor(n * factor)`, as floats of that `precision` give it."""
        n = x.dims[axis]
        if isinstance(factor, Tensor):
            return cls(axis, extents([(factor * n).floor().cast("int64")])[0], factor)
        if not 0 < factor < math.inf:
            raise ShapeError(f"{builder().where}the scale of axis {axis} is {factor}, but must be positive")
        p, q = _intended_ratio(factor)
        is_exact = q.bit_count() == 1
        return cls(axis, n * p // q if is_exact else _rounded_extent(n, factor, p, q, precision, x.device), (p, q))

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
    fill: float = 0.0  # for what a crop asks for beyond the edge

    def __post_init__(self) -> None:
        for given, known in ((self.mode, _RADII), (self.alignment, _ALIGNMENTS), (self.rounding, _ROUNDINGS)):
            if given not in known:
                raise ShapeError(f"{builder().where}cannot resize with {given!r}; use one of {list(known)}")


def _intended_ratio(factor: float) -> tuple[int, int]:
    """The simple fraction that a float stands for: the float nearest to 0.7 is a little less, yet makes 7 of 10."""
    exact = Fraction(factor)
    candidates = (exact.limit_denominator(1 << bits) for bits in range(0, 25, 4))
    simple = next((c for c in candidates if np.float32(float(c)) == np.float32(factor)), None)
    return (simple or Fraction(float(np.float32(factor)))).as_integer_ratio()


def _rounded_extent(n: Dim, factor: float, p: int, q: int, precision: str, device: str) -> Dim:
    """In float64, 0.7 makes 62 of 90. Unless `n * p // q` holds for every `n`, the run finds the extent."""
    low, high = S.bounds(n)
    sizes = np.arange(low, min(high, low + _MOST_SIZES_TRIED) + 1)
    products = (sizes.astype(precision) * np.array(factor, precision)).astype(np.int64)
    if low == high:
        return int(products[0])
    if high - low <= _MOST_SIZES_TRIED and (products == sizes * p // q).all():
        return n * p // q
    product = (full((), n, precision, device) * factor).cast("int64")
    return builder().read_dim(value(product), (0, n * p // q + 1), "extent")


def cubic_weight(distance: Tensor, a: float) -> Tensor:
    """Keys's cubic convolution kernel, for distances that are not negative."""
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = a * (((distance - 5) * distance + 8) * distance - 4)
    return where(distance <= 1, near, where(distance < 2, far, 0))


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
    return (y if x.dtype.is_float or y.dtype is x.dtype else y.round().clamp(*x.dtype.limits)).cast(x.dtype)


def _whole_factor(scale: Scale) -> int | None:
    factor = None if isinstance(scale, Tensor) or scale[1] == 0 else S.exact_quotient(*scale)
    return factor if isinstance(factor, int) else None


def _changes_nothing(x: Tensor, stretch: Stretch) -> bool:
    same = _whole_factor(stretch.scale) == 1 and stretch.size == x.dims[stretch.axis]
    return same and stretch.crop is None


def _resize_axis(x: Tensor, stretch: Stretch, how: Filter) -> Tensor:
    axis, factor = stretch.axis, _whole_factor(stretch.scale)
    if how.mode == "nearest" and factor and how.rounding in _REPEATING.get(how.alignment, ()):
        return x.repeat_interleave(factor, axis)  # a view, which needs no table of positions
    last = S.maximum(x.dims[axis] - 1, 0)
    top, bottom = _positions(x, stretch, how.alignment)
    if how.mode != "nearest":
        y = _blended(x, stretch, how, top, bottom)
    elif how.rounding == "ceil_if_shrinking":
        p, q = _as_ratio(stretch.scale, x.device)
        nearest = where(p < q, _rounded(top, bottom, "ceil"), _rounded(top, bottom, "floor"))
        y = x.index_select(axis, nearest.clamp(0, last))
    else:
        y = x.index_select(axis, _rounded(top, bottom, how.rounding).clamp(0, last))
    if stretch.crop is None:
        return y
    return y.masked_fill(_along((top < 0) | (top > bottom * last), x, axis), how.fill)


def _positions(x: Tensor, stretch: Stretch, alignment: str) -> tuple[Tensor, Tensor]:
    """Where each result lies in the source, as a vector of numerators and their positive denominator."""
    n, size = x.dims[stretch.axis], stretch.size
    i, gaps = arange(size, device=x.device), full((), S.maximum(size - 1, 1), "int64", x.device)
    if stretch.crop is not None:
        start, end = (edge.cast("float64") for edge in stretch.crop)
        return where(S.eq(size, 1), (start + end) / 2, start * (gaps - i) + end * i) * (n - 1), gaps.cast("float64")
    if alignment in ("align_corners", "tf_crop_and_resize"):
        return i * (n - 1), gaps
    p, q = _as_ratio(stretch.scale, x.device)
    if alignment == "asymmetric":
        return i * q, p
    if alignment == "half_pixel_symmetric":
        return (2 * i + (1 - size)) * q + p * (n - 1), 2 * p
    top = (2 * i + 1) * q if alignment == "tf_half_pixel_for_nn" else (2 * i + 1) * q - p
    return top * S.ge(size, 2) if alignment == "pytorch_half_pixel" else top, 2 * p


def _as_ratio(scale: Scale, device: str) -> tuple[Tensor, Dim]:
    return (scale, 1) if isinstance(scale, Tensor) else (full((), S.maximum(scale[0], 1), "int64", device), scale[1])


def _rounded(top: Tensor, bottom: Tensor, rounding: str) -> Tensor:
    if rounding.startswith("round"):  # to prefer the lower neighbour is to go half a step down, and round up from there
        lower = rounding == "round_prefer_floor"
        return _rounded(2 * top - bottom if lower else 2 * top + bottom, 2 * bottom, "ceil" if lower else "floor")
    if top.dtype.is_float or bottom.dtype.is_float:
        return ((top / bottom).ceil() if rounding == "ceil" else (top / bottom).floor()).cast("int64")
    # No position lies below -1. A numerator that is plainly not negative keeps the index a single division.
    return (top + (2 * bottom - 1 if rounding == "ceil" else bottom)).maximum(0).div(bottom, "trunc") - 1


def _blended(x: Tensor, stretch: Stretch, how: Filter, top: Tensor, bottom: Tensor) -> Tensor:
    axis, n = stretch.axis, x.dims[stretch.axis]
    below = _rounded(top, bottom, "floor")
    fraction = (top - below * bottom).cast(x.dtype) / bottom.cast(x.dtype)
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
        return (x.index_select(axis, taps) * _along(weights, x, axis)).sum(axis + 1)
    terms = (x.index_select(axis, at) * _along(weight, x, axis) for at, weight in zip(taps.T, weights.T))
    return functools.reduce(add, terms)


def _footprint(x: Tensor, stretch: Stretch, how: Filter) -> tuple[Dim, Tensor | int]:
    """The taps on each side of a result, and the factor on their distances. Antialiasing widens the filter."""
    radius = _RADII[how.mode]
    if not how.antialias:
        return radius, 1
    p, q = _as_ratio(stretch.scale, x.device)
    needed = as_dim((radius / p).ceil().cast("int64")) if p.dtype.is_float else S.ceildiv(radius * q, as_dim(p))
    widest = radius * 2 * S.maximum(x.dims[stretch.axis], 1)  # a smaller scale leaves no result
    return S.clamp(needed, radius, widest), (p.cast(x.dtype) / q).minimum(1)


def _along(values: Tensor, x: Tensor, axis: int) -> Tensor:
    """`values`, shaped to broadcast from one axis of `x` on."""
    return values.reshape([*values.dims, *[1] * (x.ndim - 1 - axis)])


@factory
def interpolate(
    input: Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    """Resizes the spatial axes of `[N, C, *spatial]`. Modes: nearest, nearest-exact, (bi, tri)linear, bicubic, area."""
    axes = range(2, input.ndim)
    if not axes or (size is None) == (scale_factor is None):
        raise ShapeError(f"{builder().where}interpolate takes [N, C, *spatial], and either size or scale_factor")
    if size is None:
        factors = per_axis(scale_factor, len(axes))
        stretches = [Stretch.by(input, axis, each, "float64") for axis, each in zip(axes, factors)]
        size = [stretch.size for stretch in stretches]
    if scale_factor is None or recompute_scale_factor:
        sizes = list(size) if isinstance(size, Tensor) and size.ndim else per_axis(size, len(axes))
        stretches = [Stretch.to(input, axis, each) for axis, each in zip(axes, sizes, strict=True)]
    if mode == "area":
        return adaptive_avg_pool(input, [stretch.size for stretch in stretches])
    if mode in ("nearest", "nearest-exact"):
        exact = Filter("nearest", "half_pixel", "round_prefer_ceil")
        return resize(input, stretches, Filter("nearest", "asymmetric") if mode == "nearest" else exact)
    if antialias and align_corners:
        raise UnsupportedError(f"{builder().where}antialias cannot be combined with align_corners; drop one of them")
    kind = {"bilinear": "linear", "trilinear": "linear", "bicubic": "cubic"}.get(mode, mode)
    alignment = "align_corners" if align_corners else "half_pixel"
    how = Filter(kind, alignment, cubic_a=-0.5 if antialias else -0.75, antialias=antialias, exclude_outside=antialias)
    return resize(input, stretches, how)
