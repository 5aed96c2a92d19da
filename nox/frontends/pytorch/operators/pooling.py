"""Pooling, and the windows of `nn.Unfold` and `nn.Fold`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from nox import functional as F
from nox import symbolic as S
from nox.frontends.pytorch.operators.table import aten, same_as_factory
from nox.functional.phases import overlap_add
from nox.functional.spatial import located_maxima, pooling_windows
from nox.functional.support import per_axis
from nox.graph.tensor import Tensor
from nox.ops.conv import window_counts

same_as_factory(" ".join(f"{kind}_pool{n}d" for kind in ("max", "adaptive_avg") for n in (1, 2, 3)))
same_as_factory("avg_pool1d")
for _rank in (1, 2, 3):
    aten(f"max_pool{_rank}d_with_indices")(partial(getattr(F, f"max_pool{_rank}d"), return_indices=True))
    aten(f"adaptive_max_pool{_rank}d")(partial(getattr(F, f"adaptive_max_pool{_rank}d"), return_indices=True))
aten("_adaptive_avg_pool2d")(F.adaptive_avg_pool2d)
aten("_adaptive_avg_pool3d")(F.adaptive_avg_pool3d)


def _average(pool: Callable[..., Tensor], x: Tensor, *settings: Any) -> Tensor:
    """torch also takes a negative divisor."""
    divisor = settings[5] if settings[5:] else None
    return pool(x, *settings) if divisor is None or divisor > 0 else -pool(x, *settings[:5], -divisor)


aten("avg_pool2d")(partial(_average, F.avg_pool2d))
aten("avg_pool3d")(partial(_average, F.avg_pool3d))


@aten("fractional_max_pool2d fractional_max_pool3d")
def fractional_max_pool(x: Tensor, kernel_size: Sequence[int], output_size: Sequence[Any], samples: Tensor) -> Any:
    """A plane's sample shifts the starts of its windows along one axis. In two dims the width's comes first."""
    rank = len(output_size)
    planes = x.dims[:-rank]
    shifts = samples.narrow(0, 0, planes[0]) if len(planes) == 2 else samples[0]
    shifts = shifts.cast(x.dtype).flip(-1) if rank == 2 else shifts.cast(x.dtype)
    places = F.full((*planes, *[1] * 2 * rank), 0, "int64")
    for axis, (n, size, count) in enumerate(zip(x.dims[-rank:], kernel_size, output_size)):
        shift, steps = shifts.narrow(-1, axis, 1), F.arange(count)
        pace = F.full((), n - size, x.dtype) / F.full((), S.maximum(count - 1, 1), x.dtype)
        starts = ((steps + shift) * pace).long() - (shift * pace).long()
        taps = F.where(steps == count - 1, n - size, starts).unsqueeze(-1) + F.arange(size)
        places = places * n + taps.reshape(
            *planes, *[1] * axis, count, *[1] * (rank - 1), size, *[1] * (rank - 1 - axis)
        )
    windows = x.flatten(-rank).gather(-1, places.flatten(len(planes)), wrap=False).reshape(places.dims)
    return located_maxima(windows, places, range(-rank, 0))


@aten("im2col")
def unfold(x: Tensor, kernel_size: Any, dilation: Any, padding: Any, stride: Any) -> Tensor:
    windows = pooling_windows(x if x.ndim == 4 else x.unsqueeze(0), 0, kernel_size, stride, padding, dilation)
    columns = windows.permute(0, 1, 4, 5, 2, 3).flatten(4).flatten(1, 3)
    return columns if x.ndim == 4 else columns.squeeze(0)


@aten("col2im")
def fold(x: Tensor, output_size: Any, *settings: Any) -> Tensor:
    sizes, dilations, paddings, strides = (per_axis(each, 2) for each in settings)
    counts = window_counts([n + 2 * pad for n, pad in zip(output_size, paddings)], sizes, strides, dilations)
    terms = (x if x.ndim == 3 else x.unsqueeze(0)).unflatten(2, counts).unflatten(1, (-1, *sizes))
    images = overlap_add(terms, tuple(output_size), strides, dilations, tuple(paddings))
    return images if x.ndim == 3 else images.squeeze(0)
