"""Winograd's algorithm for 3 by 3 convs with constant weights: up to four times fewer multiplications.

Its rounding error is a few times that of the direct sum. A tile with an outlier, a NaN or an infinity, which the
transforms would spread over all its outputs, is summed directly.
"""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from nox import symbolic as S
from nox.codegen.c.filler import Filler
from nox.codegen.c.template import TEMPLATES, CTemplate
from nox.ir.graph import TensorType, Value
from nox.ir.kernel import Kernel, Operand, extent
from nox.ops.conv import Conv
from nox.ops.primitive import Templated, ints, is_dense
from nox.symbolic import Dim, Shape
from nox.symbolic.printer import PRODUCT

BLOCK_TILES = 30
PLANE_GAP = 16  # floats; the first gap holds a flag for each tile of the block

_POINTS = {2: (0, 1, -1), 4: (0, 0.625, -0.625, 1.5, -1.5)}  # as in kernels/c/winograd_points.h
_LEAST_CHANNELS = 16
_MOST_TAP_CONTRAST = 64
_ROWS_PER_TRANSFORM = 8  # transforming the weights takes about as long as using them for this many rows
_ROWS_PER_FETCH = 24  # fetching a weight from memory takes about as long as using it for this many rows


@dataclass(frozen=True)
class Winograd(Templated):
    """Padded `[N, H, W, C]` to `[N, *counts, filters]`.

    The filters come packed twice: transformed, as `[panels, points * C, width]`, and plain, with 9 taps for the points.
    The padding reaches to the end of the last tile of `outputs` by `outputs`.
    """

    outputs: int
    counts: Shape
    filters: int
    reads_padding, folds = True, False

    @property
    def label(self) -> str:
        return "conv"

    def infer(self, *inputs: TensorType) -> TensorType:
        return inputs[0].with_shape((inputs[0].shape[0], *self.counts, self.filters))

    def accepts(self, operand: int, shape: Shape, strides: Sequence[Dim | None]) -> bool:
        return is_dense(shape, strides) if operand else is_dense(shape[-1:], strides[-1:])

    def multiplications(self, operands: Sequence[Shape], result: Shape) -> Dim:
        return S.product(result) * 9 * operands[0][-1]

    def scratch_bytes(self, inputs: Sequence[TensorType]) -> Dim:
        batch, *_, channels = inputs[0].shape
        tiles = count_tiles(batch, self.counts, self.outputs)
        return S.ceildiv(tiles, BLOCK_TILES) * (self.outputs + 2) ** 2 * (BLOCK_TILES * channels + PLANE_GAP) * 4


def count_tiles(batch: Dim, counts: Sequence[Dim], outputs: int) -> Dim:
    return batch * S.product(S.ceildiv(n, outputs) for n in counts)


def best_tile(op: Conv, x: Value, w: Value) -> int | None:
    """The side of the output tile that is fastest for one image of the largest size, if any gains enough."""
    if not suits(op, w.shape) or w.constant is None or x.constant is not None:
        return None
    sizes = [S.bounds(n)[1] for n in op.counts(x.shape[2:], (3, 3))]

    def cost(outputs: int) -> float:
        tiles = math.prod(-(-n // outputs) for n in sizes)
        return (outputs + 2) ** 2 * (max(tiles, _ROWS_PER_FETCH) + tiles * _transform_cost(w.shape))

    best = min(_POINTS, key=cost)
    gains = cost(best) < 0.7 * 9 * max(math.prod(sizes), _ROWS_PER_FETCH)
    return best if gains and _is_even(w.constant) else None


def best_tile_at_run_time(op: Conv, x: Shape, weight: Shape) -> int | None:
    """The same if each call transforms the weights or their gradient: for the largest batch and few sizes."""
    if not suits(op, weight):
        return None
    batch, ranges = S.bounds(x[0])[1], [S.bounds(n) for n in op.counts(x[2:], (3, 3))]
    sizes = [[max(high - less, low) for low, high in ranges] for less in range(max(_POINTS))]

    def cost_at(outputs: int, size: Sequence[int]) -> float:
        tiles = [-(-n // outputs) for n in size]
        points = math.prod(max(n, (outputs - 1) * count) + 2 * count for n, count in zip(size, tiles))
        transforms = _ROWS_PER_TRANSFORM + batch * math.prod(tiles) * _transform_cost(weight)
        return batch * points + (outputs + 2) ** 2 * transforms

    def cost(outputs: int) -> float:
        return statistics.fmean(cost_at(outputs, each) for each in sizes)

    best, pixels = min(_POINTS, key=cost), batch * statistics.fmean(map(math.prod, sizes))
    return best if cost(best) < 0.85 * 9 * (pixels + 2 * _ROWS_PER_TRANSFORM) else None  # the direct sum packs them


def suits(op: Conv, weight: Shape) -> bool:
    plain = op.strides == op.dilations == (1, 1) and op.groups == 1 and weight[2:] == (3, 3)
    return plain and not S.symbols(*weight) and min(ints(weight[:2])) >= _LEAST_CHANNELS and weight[1] % 16 == 0


def _transform_cost(weight: Shape) -> float:
    """Of a tile's two transforms, as a share of its multiplications."""
    return sum(16 / n for n in ints(weight[:2]))


def _is_even(filters: torch.Tensor) -> bool:
    """Whether all taps are finite, and none is so large that it would spoil an output for which it meets padding."""
    norms = torch.linalg.vector_norm(filters, dim=1)
    in_corners = norms.unfold(1, 2, 1).unfold(2, 2, 1).amax((3, 4)).amin((1, 2))
    return bool(norms.sum().isfinite() and (norms.amax((1, 2)) <= _MOST_TAP_CONTRAST * in_corners).all())


def transformed(taps: torch.Tensor, outputs: int) -> torch.Tensor:
    """Filters `[9 * C, O]` as the matrix `[points * C, O]`. Unlike torch, NumPy never lowers the precision."""
    points = _POINTS[outputs]
    rows = [[p**k / math.prod(p - q for q in points if q != p) for k in range(3)] for p in points]
    line = torch.tensor([*rows, [0, 0, 1]], dtype=torch.float64)
    return torch.from_numpy(torch.kron(line, line).float().numpy() @ taps.view(9, -1).numpy()).view(-1, taps.shape[1])


def cycles(kernel: Kernel) -> Dim:
    assert kernel.template is not None
    return S.product(map(extent, kernel.rows)) * kernel.template.operands[0].shape[-1] // 8


def pixel_of(images: Operand) -> Shape:
    """The index of the pixel at the template's `image`, `y` and `x`."""
    return (*(S.axis(name, n) for name, n in zip(("image", "y", "x"), images.shape)), 0)


def geometry(f: Filler, width: int) -> dict[str, Any]:
    """The values that do not depend on where the filters come from."""
    op, x, (image, line) = f.template.op, f.template.operands[0], f.body.kernel.rows[:2]
    assert isinstance(op, Winograd)
    return {
        "outputs": op.outputs,
        "channels": x.shape[-1],
        "width": width,
        "whole_panels": op.filters % width == 0,
        "gap": PLANE_GAP,
        "image": image.name,
        "line": line.name,
        "images": f.body.dim(extent(image), PRODUCT),
        "height": f.body.dim(extent(line)),
        "pixel_start": f.row_or_zeros(x, *pixel_of(x)),
    }


def fill(f: Filler) -> dict[str, Any]:
    op, (x, w, plain) = f.template.op, f.template.operands
    assert isinstance(op, Winograd)
    channels, width = x.shape[-1], S.bounds(w.shape[-1])[1]
    point, panel = S.axis("point", (op.outputs + 2) ** 2), S.axis("panel", w.shape[0])
    return geometry(f, width) | {
        "block_tiles": BLOCK_TILES,
        "panel_start": f.pointer(w, panel, point * channels, 0, reach=channels * width),
        "direct_start": f.pointer(plain, panel, 0, 0, reach=9 * channels * width),
    }


TEMPLATES.add(CTemplate("kernels/c/winograd.c.j2", cycles, fill), Winograd)
