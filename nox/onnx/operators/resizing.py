"""Resize and Upsample, and sampling on a grid."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import nox
from nox import symbolic as S
from nox.api.factories.resampling import Filter, Stretch, resize
from nox.api.factories.support import as_axes, value
from nox.api.tensor import Tensor
from nox.errors import ModelError
from nox.onnx.operator import Node, operator
from nox.onnx.operators.common import choice, known, optional_inputs, required_dims
from nox.ops.indexing import Concat
from nox.symbolic import Dim


@operator("Resize")
def resize_(node: Node, x: Tensor, *parameters: Tensor | None) -> Tensor:
    if node.opset < 11:
        return upsample(node, x, *parameters)
    roi, scales, sizes = optional_inputs(parameters, 3)
    axes, alignment = as_axes(node.get("axes") or None, x.ndim), node["coordinate_transformation_mode"]
    if sizes is not None and scales is None:
        stretches = _to_sizes(node, x, axes, _elements(node, "sizes", sizes, len(axes)))
    elif scales is not None and sizes is None:
        stretches = [
            Stretch.by(x, axis, factor) for axis, factor in zip(axes, _numbers(node, "scales", scales, len(axes)))
        ]
    else:
        raise ModelError(f"{node} needs either scales or sizes, and not both")
    if alignment == "tf_crop_and_resize":
        if roi is None:
            raise ModelError(f"{node} crops, so it needs its input roi")
        edges = _numbers(node, "roi", roi, 2 * len(axes))
        stretches = [_cropped(x, *each) for each in zip(stretches, edges, edges[len(axes) :])]
    how = Filter(
        node["mode"],
        alignment,
        node["nearest_mode"],
        node["cubic_coeff_a"],
        bool(node.get("antialias")),
        bool(node["exclude_outside"]),
        node["extrapolation_value"],
    )
    return resize(x, stretches, how)


@operator("Upsample")
def upsample(node: Node, x: Tensor, scales: Tensor | None = None) -> Tensor:
    """Also the Resize of opset 10, whose nearest neighbour lies above the position where an axis shrinks."""
    factors = _numbers(node, "scales", nox.constant(node["scales"]) if scales is None else scales, x.ndim)
    mode = choice(node, "mode", ("nearest", "linear", "bilinear")).removeprefix("bi")
    how = Filter(mode, "asymmetric", "ceil_if_shrinking")
    return resize(x, [Stretch.by(x, axis, factor) for axis, factor in enumerate(factors)], how)


def _elements(node: Node, name: str, vector: Tensor, count: int) -> list[Tensor]:
    """Exporters join what is known, for the batch and the channels, to what they compute; this keeps the two apart."""
    if vector.ndim != 1 or S.eq(vector.dims[0], count) == 0:
        raise ModelError(f"{node} needs {count} {name} values, but has {vector!r}")
    whole = value(vector.reshape(count))
    return [element for part in (whole.operands if whole.made_by(Concat) else [whole]) for element in Tensor.of(part)]


def _numbers(node: Node, name: str, vector: Tensor, count: int) -> list[float | Tensor]:
    """The elements of a float vector, each as a number if it is known at import."""
    return [x if (number := known(x)) is None else number.item() for x in _elements(node, name, vector, count)]


def _to_sizes(node: Node, x: Tensor, axes: Sequence[int], sizes: Sequence[Tensor]) -> list[Stretch]:
    policy = choice(node, "keep_aspect_ratio_policy", ("stretch", "not_larger", "not_smaller"), "stretch")
    stretches = [Stretch.to(x, axis, size) for axis, size in zip(axes, sizes)]
    if policy == "stretch":
        return stretches

    def preferred(a: tuple[Dim, Dim], b: tuple[Dim, Dim]) -> tuple[Dim, Dim]:
        first = (S.le if policy == "not_larger" else S.ge)(a[0] * b[1], b[0] * a[1])
        return S.select(first, a[0], b[0]), S.select(first, a[1], b[1])

    ratios = [(stretch.size, S.maximum(x.dims[stretch.axis], 1)) for stretch in stretches]
    pick = S.minimum if policy == "not_larger" else S.maximum
    rounded = [functools.reduce(pick, ((2 * x.dims[axis] * p + q) // (2 * q) for p, q in ratios)) for axis in axes]
    return [Stretch(axis, size, functools.reduce(preferred, ratios)) for axis, size in zip(axes, rounded)]


def _cropped(x: Tensor, stretch: Stretch, start: float | Tensor, end: float | Tensor) -> Stretch:
    if (
        isinstance(start, float)
        and isinstance(end, float)
        and (start, end, stretch.size) == (0, 1, x.dims[stretch.axis])
    ):
        return Stretch.to(x, stretch.axis, stretch.size)
    first, last = (nox.full((), edge, "float64", x.device) for edge in (start, end))
    return Stretch(stretch.axis, stretch.size, stretch.scale, (first, last))


@operator("GridSample")
def grid_sample(node: Node, x: Tensor, grid: Tensor) -> Tensor:
    return nox.grid_sample(x, grid, node["mode"], node["padding_mode"], bool(node["align_corners"]))


@operator("AffineGrid")
def affine_grid(node: Node, theta: Tensor, size: Tensor) -> Tensor:
    return nox.affine_grid(theta, required_dims(node, "size", size), bool(node["align_corners"]))
