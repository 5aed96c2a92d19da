"""`interpolate`, with the source positions of torch's CPU kernels, to the last bit."""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import Any

from nox import symbolic as S
from nox.dtypes import DataType
from nox.errors import ShapeError
from nox.functional.arithmetic import where
from nox.functional.creation import full
from nox.functional.resampling import Filter, Scale, Stretch, as_ratio, placed, resize
from nox.functional.spatial import adaptive_avg_pool
from nox.functional.support import builder, factory, per_axis
from nox.graph.tensor import Tensor

__all__ = ["interpolate"]

_NEAREST = {
    "nearest": Filter("nearest", "asymmetric"),
    "nearest-exact": Filter("nearest", "half_pixel", "round_prefer_ceil"),
}
_SMALL_IMAGE = 128  # the height plus the width of a result, up to which torch runs its channels-last kernel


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
    stretches = stretches_of(input, size, scale_factor)
    if recompute_scale_factor:
        stretches = [Stretch.to(input, stretch.axis, stretch.size) for stretch in stretches]
    if mode == "area":
        return adaptive_avg_pool(input, [stretch.size for stretch in stretches])
    if mode in _NEAREST:
        return nearest(input, stretches, mode)
    return blended(input, stretches, mode, bool(align_corners), antialias)


def stretches_of(x: Tensor, size: Any, scale_factor: Any) -> list[Stretch]:
    axes = range(2, x.ndim)
    if not axes or (size is None) == (scale_factor is None):
        raise ShapeError(f"{builder().where}interpolate takes [N, C, *spatial], and either size or scale_factor")
    if size is None:
        return [Stretch.by(x, axis, each, "float64") for axis, each in zip(axes, per_axis(scale_factor, len(axes)))]
    sizes = list(size) if isinstance(size, Tensor) and size.ndim else per_axis(size, len(axes))
    return [Stretch.to(x, axis, each) for axis, each in zip(axes, sizes, strict=True)]


def nearest(x: Tensor, stretches: list[Stretch], mode: str, is_channels_last: bool = False) -> Tensor:
    """torch has two kernels, which round differently. It picks one by the layout and the size of the result."""
    is_small = S.le(S.total(stretch.size for stretch in stretches), _SMALL_IMAGE) if x.ndim == 4 else 0
    by_channels_last = builder().simplify(S.either(is_small, S.ge(x.dims[1], 4) if is_channels_last else 0))
    is_exact, how = mode == "nearest-exact", _NEAREST[mode]

    def locate(stretch: Stretch, i: Tensor) -> Tensor:
        step = _step(stretch.scale, _position_type(x), x.device)
        general = (_centres(i, step) + 0.5 if is_exact else i * step).cast("float32")
        narrow_step = _step(stretch.scale, "float32", x.device)
        if is_exact:
            return where(by_channels_last, (i + 0.5) * narrow_step, general).floor()
        n = x.dims[stretch.axis]
        special = where(S.eq(stretch.size, 2 * n), i * 0.5, where(S.eq(stretch.size, n), i, i * narrow_step))
        return where(by_channels_last, special, general).floor()

    return resize(x, [placed(x, each, how, functools.partial(locate, each)) for each in stretches], how)


def blended(x: Tensor, stretches: list[Stretch], mode: str, align_corners: bool, antialias: bool) -> Tensor:
    kind = {"bilinear": "linear", "trilinear": "linear", "bicubic": "cubic"}.get(mode, mode)
    from_corner = align_corners and not antialias  # antialiasing takes only its step from the corners
    alignment = "align_corners" if from_corner else "half_pixel"
    how = Filter(kind, alignment, cubic_a=-0.5 if antialias else -0.75, antialias=antialias, exclude_outside=antialias)

    def locate(stretch: Stretch, i: Tensor) -> Tensor:
        step = _step(stretch.scale, _position_type(x), x.device)
        if antialias:
            return (i.cast(step.dtype) + 0.5) * step - 0.5
        return i * step if from_corner else _centres(i, step)

    located = []
    for stretch in stretches:
        n, size = x.dims[stretch.axis], stretch.size
        if align_corners:
            stretch = replace(stretch, scale=(S.maximum(size - 1, 1), S.maximum(n - 1, 0) * S.ge(size, 2)))
        # An axis that keeps its extent is copied, whatever its factor. Only plain bicubic still applies the factor.
        is_copy = S.eq(size, n) if kind == "linear" or antialias or align_corners else 0
        located.append(placed(x, stretch, how, functools.partial(locate, stretch), is_copy))
    if x.dtype is DataType.UINT8:  # torch rounds and saturates after each axis, from the last to the first
        return functools.reduce(lambda y, stretch: resize(y, [stretch], how), reversed(located), x)
    return resize(x, located, how)


def _position_type(x: Tensor) -> str:
    return "float64" if x.dtype is DataType.FLOAT64 else "float32"


def _step(scale: Scale, dtype: str, device: str) -> Tensor:
    """The distance in the source from one result to the next. A factor is inverted in float64, and then rounded."""
    if isinstance(scale, Tensor):
        return scale.reciprocal().cast(dtype)
    results, sources = as_ratio(scale, device)
    return full((), sources, dtype, device) / results


def _centres(i: Tensor, step: Tensor) -> Tensor:
    """`(i + 0.5) * step - 0.5`. torch fuses the multiply and the add, so float32 is rounded only once."""
    return ((i.cast("float64") + 0.5) * step - 0.5).cast(step.dtype)
