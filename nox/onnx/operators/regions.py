"""The operators of detection models: suppression of boxes, pooling of regions, and deformed or inverted windows."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import nox
from nox import symbolic as S
from nox.functional.creation import extents
from nox.functional.normalisation import per_channel
from nox.functional.sampling import Tap, neighbours, sample, weighted_corners
from nox.functional.selection import suppress
from nox.functional.support import as_dim, builder, emit, value
from nox.graph.tensor import Tensor
from nox.onnx.operator import ONNXNode, operator
from nox.onnx.operators.common import Windows, choice, optional_inputs, required_dims, windows_of
from nox.ops import conv, views
from nox.symbolic import Dim, Shape

_UNROLLED_SAMPLES = 4


@operator("NonMaxSuppression")
def non_max_suppression(node: ONNXNode, boxes: Tensor, scores: Tensor, *settings: Tensor | None) -> Tensor:
    limit, overlap, threshold = (None if s is None else s.reshape(()) for s in optional_inputs(settings, 3))
    builder().require(int(scores.ndim == 3), f"scores are [batch, classes, boxes], not of rank {scores.ndim}")
    batch, classes, count = scores.dims
    boxes = emit(views.conform, boxes, (batch, count, 4), "the boxes do not fit the scores")
    first, second = boxes.chunk(2, -1)
    if node["center_point_box"]:
        corners = nox.cat([first - second / 2, first + second / 2], -1)
    else:  # either diagonal may be given; that y comes before x changes no overlap
        corners = nox.cat([first.minimum(second), first.maximum(second)], -1)

    order, present = _ranked(scores, threshold)
    ranked = corners.index([nox.positions(order.dims, 0, boxes.device), order])
    most = nox.constant(0, device=boxes.device) if limit is None else limit.maximum(0)
    rows, labels = ranked.flatten(0, 1), present.flatten(0, 1).cast("int64") - 1
    kept = suppress(rows, labels, 0.0 if overlap is None else overlap, most).reshape(order.dims)
    sample_of, class_of, rank_of = kept.nonzero(as_tuple=True)
    chosen = nox.stack([sample_of, class_of, order[sample_of, class_of, rank_of]], 1)
    known = value(most).contents  # a known limit makes the result's storage far smaller
    return chosen if known is None else chosen.slice_axis(0, 0, batch * classes * S.minimum(known[0], count))


def _ranked(scores: Tensor, threshold: Tensor | None) -> tuple[Tensor, Tensor]:
    """The candidate boxes by falling score, padded to the longest row, and a mask of the real entries."""
    if threshold is None:
        return scores.argsort(-1, True), scores.ones_like(bool)
    passes = scores > threshold
    counts = passes.sum(-1, True)
    width = builder().read_dim(value(counts.amax().maximum(0)), (0, scores.dims[2]), "candidates")
    slots = nox.where(passes, passes.cumsum(-1) - 1, width)  # those that fail all land in a spare last place
    spread = nox.zeros(*scores.dims[:2], width + 1, dtype="int64", device=scores.device)
    candidates = spread.scatter(2, slots, nox.positions(scores.dims, 2, scores.device)).narrow(2, 0, width)
    present = nox.arange(width, device=scores.device) < counts
    order = nox.where(present, scores.gather(2, candidates), -math.inf).argsort(-1, True)
    return candidates.gather(2, order), present


@operator("RoiAlign")
def roi_align(node: ONNXNode, x: Tensor, rois: Tensor, samples: Tensor) -> Tensor:
    builder().require(int(x.ndim == 4), f"X is [N, C, H, W], not of rank {x.ndim}")
    modes = ("half_pixel", "output_half_pixel")
    centred = choice(node, "coordinate_transformation_mode", modes, "output_half_pixel") == "half_pixel"
    averages, ratio = choice(node, "mode", ("avg", "max")) == "avg", node["sampling_ratio"]
    rois = emit(views.conform, rois, (*samples.dims, 4), "each region has four corners and a batch index")
    corners = rois.cast(x.dtype.compute).reshape(*samples.dims, 1, 1, 1, 4) * node["spatial_scale"] - 0.5 * centred
    left, top, right, bottom = corners.unbind(-1)
    shape = extents(samples.dims[0], x.dims[1], node["output_height"], node["output_width"])

    def along(axis: int, start: Tensor, end: Tensor) -> tuple[Tensor, Dim, Callable[[Tensor], list[Tap]]]:
        """The samples in a bin of each region, the most of any, and the taps of a given sample."""
        n, size = x.dims[axis], (end - start if centred else (end - start).maximum(1)) / shape[axis]
        count = size.full_like(ratio) if ratio > 0 else nox.where(size > 0, size.ceil(), 0)
        bins = start + nox.positions(views.replaced((1,) * 4, axis, shape[axis]), axis, x.device) * size

        def taps(i: Tensor) -> list[Tap]:
            position = bins + (i.cast(size.dtype) + 0.5) * size / count
            near = (position >= -1) & (position <= n)  # up to a pixel outside, the edge is repeated
            return neighbours(nox.where(near, position.clamp(0, n - 1), -2))

        return count, ratio if ratio > 0 else S.maximum(as_dim(count.cast("int32").amax()), 0), taps

    (rows, most_rows, row_taps), (columns, most_columns, column_taps) = along(2, top, bottom), along(3, left, right)
    combine, neutral = (nox.add, 0.0) if averages else (nox.maximum, -math.inf)

    def with_sample(total: Tensor, k: Tensor) -> Tensor:
        i, j = k // S.maximum(most_columns, 1), k % S.maximum(most_columns, 1)
        found = functools.reduce(combine, weighted_corners(x, samples, [row_taps(i), column_taps(j)]))
        return combine(total, nox.where((i < rows) & (j < columns), found, neutral))

    total = _folded(with_sample, nox.full(shape, neutral, corners.dtype, x.device), most_rows * most_columns)
    return nox.where(rows * columns > 0, total / (rows * columns) if averages else total, 0).cast(x.dtype)


def _folded(step: Callable[[Tensor, Tensor], Tensor], start: Tensor, count: Dim) -> Tensor:
    """Applies `step(result, i)` for each `i` below `count`. As a Loop, its memory does not depend on the count."""
    if isinstance(count, int) and count <= _UNROLLED_SAMPLES:
        return functools.reduce(step, (nox.constant(i, device=start.device) for i in range(count)), start)
    loop = nox.Loop(count)
    loop.init_inputs = [start]
    with loop.body() as body:
        body.add_output(step(body.inputs[0], loop.iteration))
    return loop.output


def _tap_positions(windows: Windows, spatial: Shape, device: str) -> list[Tensor]:
    """For each spatial axis, where each tap of each window lies in the padded input, as `[*sizes, *counts]`."""
    padded = [n + sum(sides) for n, sides in zip(spatial, windows.padding)]
    shape = (*windows.sizes, *conv.window_counts(padded, windows.sizes, windows.strides, windows.dilations))
    return [
        nox.positions(shape, axis, device) * gap + nox.positions(shape, len(spatial) + axis, device) * step
        for axis, (gap, step) in enumerate(zip(windows.dilations, windows.strides))
    ]


@operator("DeformConv")
def deform_conv(
    node: ONNXNode, x: Tensor, w: Tensor, offsets: Tensor, bias: Tensor | None = None, mask: Tensor | None = None
) -> Tensor:
    windows, (batch, channels, *spatial) = windows_of(node, x.dims[2:], w.dims[2:]), x.dims
    regular, groups, sets = _tap_positions(windows, x.dims[2:], x.device), node["group"], node["offset_group"]
    rank, taps, counts = len(spatial), S.product(windows.sizes), regular[0].dims[len(spatial) :]
    offsets = emit(views.conform, offsets, (batch, sets * taps * rank, *counts), "the offsets do not fit")
    shifts = offsets.cast(x.dtype.compute).reshape(batch * sets, 1, taps, rank, *counts).unbind(3)
    places = (at.flatten(0, rank - 1) - sides[0] + shift for at, sides, shift in zip(regular, windows.padding, shifts))
    patches = sample(x.reshape(batch * sets, channels // sets, *spatial), [neighbours(place) for place in places])
    if mask is not None:
        patches = patches * mask.reshape(batch * sets, 1, taps, *counts)
    patches = patches.cast(x.dtype).reshape(batch, groups, w.dims[1] * taps, S.product(counts))
    y = (w.reshape(groups, w.dims[0] // groups, w.dims[1] * taps) @ patches).reshape(batch, w.dims[0], *counts)
    return y if bias is None else y + per_channel(y, bias)[0]


@operator("Col2Im")
def col2im(node: ONNXNode, x: Tensor, image_shape: Tensor, block_shape: Tensor) -> Tensor:
    spatial = extents(required_dims(node, "image_shape", image_shape))
    windows = windows_of(node, spatial, extents(required_dims(node, "block_shape", block_shape)))
    places, (batch, depth, _) = _tap_positions(windows, spatial, x.device), x.dims
    channels = depth // S.maximum(S.product(windows.sizes), 1)
    padded = [n + sum(sides) for n, sides in zip(spatial, windows.padding)]
    image = nox.zeros(batch, channels, *padded, dtype=x.dtype, device=x.device)
    image = image.index_put([None, None, *places], x.reshape(batch, channels, *places[0].dims), accumulate=True)
    for axis, (n, (before, _)) in enumerate(zip(spatial, windows.padding), 2):
        image = image.narrow(axis, before, n)
    return image


@operator("MaxUnpool")
def max_unpool(node: ONNXNode, x: Tensor, indices: Tensor, output_shape: Tensor | None = None) -> Tensor:
    if output_shape is None:
        windows = windows_of(node, x.dims[2:], node["kernel_shape"])
        axes = zip(x.dims[2:], windows.strides, windows.sizes, windows.padding)
        shape = extents(*x.dims[:2], *((n - 1) * step + size - sum(sides) for n, step, size, sides in axes))
    else:
        shape = extents(required_dims(node, "output_shape", output_shape, x.ndim))
    places = emit(views.conform, indices, x.dims, "there must be one index for each element").flatten()
    # Where indices collide the last one wins, so each place first finds the last element that names it.
    nobody = nox.zeros(S.product(shape), dtype="int64", device=x.device)
    winners = nobody.scatter(0, places, nox.arange(1, places.dims[0] + 1, device=x.device), "amax")
    return x.flatten().pad((1, 0))[winners].reshape(shape)
