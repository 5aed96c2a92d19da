"""Reading a tensor at positions that data gives, between its elements."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from nox import symbolic as S
from nox.errors import ShapeError
from nox.functional.arithmetic import add, clamped, logical_and, mul, where
from nox.functional.creation import arange
from nox.functional.resampling import cubic_weight
from nox.functional.support import as_dims, builder, emit, factory
from nox.graph.tensor import Tensor
from nox.ops import views
from nox.symbolic import Dim

__all__ = ["affine_grid", "grid_sample"]

_MODES = {"nearest": "nearest", "linear": "linear", "bilinear": "linear", "cubic": "cubic", "bicubic": "cubic"}
_PADDINGS = ("zeros", "border", "reflection")


class Tap(NamedTuple):
    """One neighbour of each sample along one axis. Its position is a whole number, still held as a float."""

    position: Tensor
    weight: Tensor | int


def neighbours(position: Tensor, mode: str = "linear") -> list[Tap]:
    """The elements that make up a sample at each position, in pixels."""
    if mode == "nearest":
        return [Tap(position.round(), 1)]
    below = position.floor()
    fraction = position - below
    if mode == "linear":
        return [Tap(below, 1 - fraction), Tap(below + 1, fraction)]
    return [Tap(below + offset, cubic_weight((fraction - offset).abs(), -0.75)) for offset in (-1, 0, 1, 2)]


def weighted_corners(x: Tensor, samples: Tensor, taps: Sequence[Sequence[Tap]]) -> Iterator[Tensor]:
    """The terms that add up to samples of `x[N, C, *spatial]`, each `[rows, C, *points]`. Outside of `x` lie zeros.

    Row `i` is taken from `x[samples[i]]`. `taps` has an entry for each spatial axis, which broadcasts to
    `[rows, 1, *points]`.
    """
    ones = [1] * (taps[0][0].position.ndim - 2)
    pixels, rows = x.movedim(1, -1), samples.reshape(samples.dims[0], *ones)
    for corner in itertools.product(*taps):
        axes = [(tap.position, n) for tap, n in zip(corner, x.dims[2:])]
        inside = [(position >= 0) & (position < n) for position, n in axes]
        indices = [where(holds, position, 0).cast("int64").squeeze(1) for holds, (position, _) in zip(inside, axes)]
        found = where(functools.reduce(logical_and, inside), pixels.index([rows, *indices]).movedim(-1, 1), 0)
        yield found * functools.reduce(mul, (tap.weight for tap in corner))


def sample(x: Tensor, taps: Sequence[Sequence[Tap]]) -> Tensor:
    """The sum of `weighted_corners`, with a row for each of `x`."""
    return functools.reduce(add, weighted_corners(x, arange(x.dims[0], device=x.device), taps))


def _brought_inside(position: Tensor, n: Dim, padding_mode: str, align_corners: bool) -> Tensor:
    if padding_mode == "reflection":
        edge, period = (0.0, 2 * S.maximum(n - 1, 1)) if align_corners else (-0.5, 2 * n)
        phase = (position - edge).abs().fmod(period)
        position = phase.minimum(-phase + period) + edge
    return position if padding_mode == "zeros" else clamped(position, 0, n - 1, passes_at_bounds=False)


@factory
def grid_sample(
    input: Tensor, grid: Tensor, mode: str = "bilinear", padding_mode: str = "zeros", align_corners: bool | None = None
) -> Tensor:
    """Samples `[N, C, *spatial]` at the points `[N, *size, len(spatial)]`, each (x, y, ...) from -1 to 1."""
    for given, known in ((mode, _MODES), (padding_mode, _PADDINGS)):
        if given not in known:
            raise ShapeError(f"{builder().where}cannot sample with {given!r}; use one of {list(known)}")
    if input.ndim < 3 or grid.ndim != input.ndim:
        raise ShapeError(f"{builder().where}the input and the grid need one rank, of 3 or more: {input!r}, {grid!r}")
    grid = emit(
        views.conform, grid, (input.dims[0], *grid.dims[1:-1], input.ndim - 2), "the grid does not fit the input"
    )
    taps, mode = [], _MODES[mode]
    for n, unit in zip(input.dims[2:], reversed(grid.cast(grid.dtype.compute).unsqueeze(1).unbind(-1))):
        position = (unit + 1) / 2 * (n - 1) if align_corners else ((unit + 1) * n - 1) / 2
        inside = functools.partial(_brought_inside, n=n, padding_mode=padding_mode, align_corners=bool(align_corners))
        if mode == "cubic":  # its taps reach beyond the edge even from a position inside
            taps.append([Tap(inside(tap.position), tap.weight) for tap in neighbours(position, mode)])
        elif mode == "nearest" and padding_mode != "zeros":  # as torch documents, a NaN counts as -1
            taps.append(neighbours(inside(position).nan_to_num(), mode))
        else:
            taps.append(neighbours(inside(position), mode))
    return sample(input, taps).cast(input.dtype)


@factory
def affine_grid(theta: Tensor, size: Any, align_corners: bool | None = None) -> Tensor:
    """The grid for `grid_sample` that applies the matrices `[N, rank, rank + 1]` to a result `[N, C, *spatial]`."""
    batch, _, *spatial = as_dims(size)
    rank = len(spatial)
    matrices = emit(views.conform, theta, (batch, rank, rank + 1), "theta does not fit the size")
    *columns, points = matrices.cast(theta.dtype.compute).reshape(batch, *[1] * rank, rank, rank + 1).unbind(-1)
    for behind, (column, n) in enumerate(zip(columns, reversed(spatial)), 1):
        doubled = 2 * arange(n, device=theta.device).cast(points.dtype) + (1 - n)
        unit = doubled / (S.maximum(n - 1, 1) if align_corners else n)
        points = points + column * unit.reshape(n, *[1] * behind)
    return points.cast(theta.dtype)
