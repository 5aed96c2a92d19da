"""Convolution, pooling, normalisation and resizing. Factories take channels first, which is only a view of NHWC."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from nox import functional as F
from nox import symbolic as S
from nox.errors import UnsupportedError
from nox.frontends.tensorflow.operators.common import dims, operator
from nox.frontends.tensorflow.structure import TFNode
from nox.functional.resampling import Filter, Stretch, placed, resize
from nox.functional.spatial import same_padding
from nox.graph.tensor import Tensor
from nox.symbolic import Dim


def _is_channels_last(node: TFNode) -> bool:
    layout = node.get("data_format", "NHWC")
    if layout not in ("NHWC", "NDHWC", "NCHW", "NCDHW"):
        raise UnsupportedError(f"{node} has the data_format {layout}; export the model with NHWC or NCHW")
    return bool(layout.endswith("C"))


def _channels_first(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Lets a function take and give `[N, C, *spatial]`, whatever the node's `data_format`."""

    @functools.wraps(function)
    def in_any_format(node: TFNode, x: Tensor, *operands: Tensor) -> Tensor:
        if _is_channels_last(node):
            return function(node, x.movedim(-1, 1), *operands).movedim(1, -1)
        return function(node, x, *operands)

    return in_any_format


def _spatial(node: TFNode, per_axis: Sequence[Any]) -> list[Any]:
    return list(per_axis[1:-1] if _is_channels_last(node) else per_axis[2:])


def _steps(node: TFNode, name: str) -> list[int]:
    """The spatial entries of `strides`, `dilations` or `ksize`."""
    steps = _spatial(node, node[name])
    if S.product(steps) != S.product(node[name]):
        raise UnsupportedError(f"{node} has {name}={node[name]}; nox needs 1 for the batch and the channels")
    return steps


def _padding(node: TFNode, extents: Sequence[Dim], sizes: Sequence[Dim]) -> list[tuple[Dim, Dim]]:
    if node["padding"] == "EXPLICIT":
        flat = node["explicit_paddings"]
        return _spatial(node, list(zip(flat[::2], flat[1::2])))
    if node["padding"] == "VALID":
        return [(0, 0)] * len(sizes)
    gaps = _steps(node, "dilations") if "dilations" in node.attributes else [1] * len(sizes)
    totals = (same_padding(*axis) for axis in zip(extents, sizes, _steps(node, "strides"), gaps, strict=True))
    return [(total // 2, total - total // 2) for total in totals]


@operator("Conv2D", "Conv3D", "DepthwiseConv2dNative")
@_channels_first
def conv(node: TFNode, x: Tensor, filters: Tensor) -> Tensor:
    *taps, per_group, count = filters.dims
    if node.op == "DepthwiseConv2dNative":
        filters, groups = filters.reshape(*taps, 1, per_group * count), per_group
    else:
        groups = x.dims[1] // per_group
    padding = _padding(node, x.dims[2:], taps)
    weight = filters.movedim([-1, -2], [0, 1])
    return x.conv(weight, None, _steps(node, "strides"), padding, _steps(node, "dilations"), groups)


@operator("Conv2DBackpropInput", "Conv3DBackpropInputV2")
def conv_transpose(node: TFNode, shape: Tensor, filters: Tensor, x: Tensor) -> Any:
    """The padding is that of the conv which would take the result back to `x`."""
    taps, wanted = filters.dims[:-2], dims(shape)
    extents = wanted if len(wanted) == len(taps) else _spatial(node, wanted)
    strides, gaps, padding = _steps(node, "strides"), _steps(node, "dilations"), _padding(node, extents, taps)
    channels = filters.dims[-2] if len(wanted) == len(taps) else wanted[-1 if _is_channels_last(node) else 1]
    extra = [
        n + sum(sides) - (k - 1) * step - (size - 1) * gap - 1
        for n, sides, k, step, size, gap in zip(extents, padding, _spatial(node, x.dims), strides, taps, gaps)
    ]
    weight, groups = filters.movedim([-1, -2], [0, 1]), channels // filters.dims[-2]
    return _channels_first(lambda _, x: x.conv_transpose(weight, None, strides, padding, extra, groups, gaps))(node, x)


@operator("MaxPool", "MaxPool3D", "AvgPool", "AvgPool3D")
@_channels_first
def pool(node: TFNode, x: Tensor) -> Tensor:
    sizes = _steps(node, "ksize")
    window = (sizes, _steps(node, "strides"), _padding(node, x.dims[2:], sizes))
    return x.max_pool(*window) if node.op.startswith("Max") else x.avg_pool(*window, count_include_pad=False)


@operator("BiasAdd")
def bias_add(node: TFNode, x: Tensor, bias: Tensor) -> Tensor:
    return x + (bias if _is_channels_last(node) else bias.reshape([*bias.dims, *[1] * (x.ndim - 2)]))


@operator("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3")
@_channels_first
def batch_norm(node: TFNode, x: Tensor, scale: Tensor, offset: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
    """Keras also writes layer normalisation with it, as training with the batch's own statistics."""
    wide = x.cast(scale.dtype)
    if node["is_training"]:
        axes = [0, *range(2, x.ndim)]
        mean, variance = wide.mean(axes), wide.var(axes, unbiased=False)
    return F.batch_norm(wide, mean, variance, scale, offset, eps=node["epsilon"]).cast(x.dtype)


@operator("DepthToSpace")
@_channels_first
def depth_to_space(node: TFNode, x: Tensor) -> Tensor:
    k = node["block_size"]
    return x.unflatten(1, (k * k, x.dims[1] // (k * k))).transpose(1, 2).reshape(x.dims).pixel_shuffle(k)


@operator("SpaceToDepth")
@_channels_first
def space_to_depth(node: TFNode, x: Tensor) -> Tensor:
    y = x.pixel_unshuffle(k := node["block_size"])
    return y.unflatten(1, (x.dims[1], k * k)).transpose(1, 2).reshape(y.dims)


@operator("ResizeBilinear", "ResizeNearestNeighbor")
def resize_image(node: TFNode, x: Tensor, size: Tensor) -> Tensor:
    alignment = (
        "align_corners" if node["align_corners"] else "half_pixel" if node["half_pixel_centers"] else "asymmetric"
    )
    if node.op == "ResizeBilinear":
        x, how = x.cast("float32"), Filter("linear", alignment)
    else:
        how = Filter("nearest", alignment, "floor" if alignment == "asymmetric" else "round_prefer_ceil")
    stretches = []
    for axis, extent in zip((1, 2), dims(size), strict=True):
        stretch, n = Stretch.to(x, axis, extent), x.dims[axis]
        is_copy = int(stretch.size == n)
        stretches.append(placed(x, stretch, how, functools.partial(_source_positions, n, stretch.size, how), is_copy))
    return resize(x, stretches, how)


def _source_positions(n: Dim, size: Dim, how: Filter, i: Tensor) -> Tensor:
    """TensorFlow multiplies by a step that is already rounded to float32."""
    if how.alignment == "align_corners":
        n, size = n - 1, size - 1
    step = F.full((), n, "float32", i.device) / S.maximum(size, 1)
    positions = (i.cast("float32") + (0.5 if how.alignment == "half_pixel" else 0)) * step
    if how.mode != "nearest":
        return positions - 0.5 if how.alignment == "half_pixel" else positions
    below = positions.floor()
    return F.where(positions - below >= 0.5, below + 1, below) if how.alignment == "align_corners" else below
