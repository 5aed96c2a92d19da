"""Pooling over windows, over whole planes and over regions."""

from __future__ import annotations

import math
from typing import Any

import nox
from nox import symbolic as S
from nox.errors import ModelError
from nox.functional.spatial import pooling_windows
from nox.functional.support import emit
from nox.graph.tensor import Tensor
from nox.onnx.operator import ONNXNode, operator
from nox.onnx.operators.common import auto_pad, choice, per_spatial_axis, windows_of
from nox.ops import views


def _settings(node: ONNXNode, x: Tensor) -> dict[str, Any]:
    """The arguments of a pooling factory. `auto_pad` fixes the number of windows, so `ceil_mode` then has no say."""
    windows = windows_of(node, x.dims[2:], node["kernel_shape"])
    return {
        "kernel_size": windows.sizes,
        "stride": windows.strides,
        "padding": windows.padding,
        "dilation": windows.dilations,
        "ceil_mode": bool(node.get("ceil_mode")) and auto_pad(node) == "NOTSET",
    }


@operator("MaxPool")
def max_pool(node: ONNXNode, x: Tensor) -> tuple[Tensor, ...] | Tensor:
    if not any(node.wanted[1:]):
        return x.max_pool(**_settings(node, x))  # type: ignore[no-any-return]
    y, within = nox.max_pool(x, **_settings(node, x), return_indices=True)
    spatial = x.dims[2:]
    if choice(node, "storage_order", (0, 1)):  # column-major within each plane
        digits = [within.div(stride, "trunc").fmod(n) for stride, n in zip(S.dense_strides(spatial), spatial)]
        within = sum(digit * S.product(spatial[:i]) for i, digit in enumerate(digits))
    plane = nox.arange(S.product(x.dims[:2]), device=x.device).reshape(*x.dims[:2], *[1] * len(spatial))
    return y, plane * S.product(spatial) + within


@operator("AveragePool")
def average_pool(node: ONNXNode, x: Tensor) -> Tensor:
    """Whether what hangs over the padding under `ceil_mode` counts as padding is not specified.

    The standard's own test of a dilated pooling counts it. torch has no dilation here and does not count it, and the
    models that it exports rely on that. Each is followed where it speaks.
    """
    settings, counts_padding = _settings(node, x), bool(node["count_include_pad"])
    whole = math.prod(node["kernel_shape"]) if counts_padding and max(settings["dilation"]) > 1 else None
    return x.avg_pool(**settings, count_include_pad=counts_padding, divisor_override=whole)


@operator("LpPool")
def lp_pool(node: ONNXNode, x: Tensor) -> Tensor:
    windows = pooling_windows(x, 0, **_settings(node, x))
    return windows.norm(node["p"], range(x.ndim, windows.ndim))


@operator("GlobalAveragePool")
def global_average_pool(node: ONNXNode, x: Tensor) -> Tensor:
    return x.mean(range(2, x.ndim), True)


@operator("GlobalMaxPool")
def global_max_pool(node: ONNXNode, x: Tensor) -> Tensor:
    return x.amax(range(2, x.ndim), True)


@operator("GlobalLpPool")
def global_lp_pool(node: ONNXNode, x: Tensor) -> Tensor:
    return x.norm(node["p"], range(2, x.ndim), True)


@operator("MaxRoiPool")
def max_roi_pool(node: ONNXNode, x: Tensor, rois: Tensor) -> Tensor:
    """The maximum over a bin is that over its columns of that over its rows. An empty bin gives 0."""
    if x.ndim != 4 or not node["pooled_shape"]:
        raise ModelError(f"{node} takes [N, C, H, W] and a pooled_shape, not {x!r}")
    rois = emit(views.conform, rois, (*rois.dims[:1], 5), "a region is a sample's index and two corners")
    scaled = rois[:, 1:].cast(rois.dtype.compute) * node["spatial_scale"]
    corners = (scaled + scaled.sign() * 0.5).trunc()
    y, filled = x.index_select(0, rois[:, 0].cast("int64")), []
    for bins, column in zip(per_spatial_axis(node, "pooled_shape", 2, 1), (1, 0)):
        start, end = corners[:, column, None, None], corners[:, column + 2, None, None]
        size, index = (end - start + 1).maximum(1) / bins, nox.arange(bins, device=x.device).unsqueeze(1)
        at = nox.arange(y.dims[2], device=x.device)
        inside = (at >= (index * size).floor() + start) & (at < ((index + 1) * size).ceil() + start)
        y = nox.where(inside[:, None, None], y.movedim(2, 3).unsqueeze(3), -math.inf).amax(-1)
        filled.append(inside.any(-1))
    return nox.where(filled[0][:, None, :, None] & filled[1][:, None, None, :], y, 0)
