"""Resize and Upsample, and sampling on a grid.

Positions that follow from `sizes` are exact. Those that follow from floats, `scales` or `roi`, are ONNX Runtime's.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace

import nox
from nox import symbolic as S
from nox.dtypes import DataType
from nox.errors import ModelError
from nox.functional.resampling import Filter, Stretch, along, as_pixels, as_ratio, placed, resize
from nox.functional.support import as_axes, value
from nox.graph.tensor import Tensor
from nox.onnx.operator import ONNXNode, operator
from nox.onnx.operators.common import choice, known, optional_inputs, required_dims
from nox.ops.indexing import Concat
from nox.symbolic import Dim

_TIE_WIDTH = 1e-6  # a position this near to the middle between two pixels counts as lying on it


@operator("Resize")
def resize_(node: ONNXNode, x: Tensor, *parameters: Tensor | None) -> Tensor:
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
    how = Filter(
        node["mode"],
        alignment,
        node["nearest_mode"],
        node["cubic_coeff_a"],
        bool(node.get("antialias")),
        bool(node["exclude_outside"]),
    )
    if alignment != "tf_crop_and_resize":
        return resize(x, stretches, how) if scales is None else _scaled(x, stretches, how)
    if roi is None:
        raise ModelError(f"{node} crops, so it needs its input roi")
    return _cropped(x, stretches, how, _numbers(node, "roi", roi, 2 * len(axes)), node["extrapolation_value"])


@operator("Upsample")
def upsample(node: ONNXNode, x: Tensor, scales: Tensor | None = None) -> Tensor:
    """Also the Resize of opset 10, whose nearest neighbour lies above the position where an axis shrinks."""
    factors = _numbers(node, "scales", nox.constant(node["scales"]) if scales is None else scales, x.ndim)
    mode = choice(node, "mode", ("nearest", "linear", "bilinear")).removeprefix("bi")
    how = Filter(mode, "asymmetric", "ceil_if_shrinking")
    return _scaled(x, [Stretch.by(x, axis, factor) for axis, factor in enumerate(factors)], how)


def _elements(node: ONNXNode, name: str, vector: Tensor, count: int) -> list[Tensor]:
    """The elements of a vector. A Concat is split up, so that its constant parts stay known at import."""
    if vector.ndim != 1 or S.eq(vector.dims[0], count) == 0:
        raise ModelError(f"{node} needs {count} {name} values, but has {vector!r}")
    whole = value(vector.reshape(count))
    return [element for part in (whole.operands if whole.made_by(Concat) else [whole]) for element in Tensor.of(part)]


def _numbers(node: ONNXNode, name: str, vector: Tensor, count: int) -> list[float | Tensor]:
    """The elements of a float vector, each as a number if it is known at import."""
    return [x if (number := known(x)) is None else number.item() for x in _elements(node, name, vector, count)]


def _to_sizes(node: ONNXNode, x: Tensor, axes: Sequence[int], sizes: Sequence[Tensor]) -> list[Stretch]:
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


def _position_type(x: Tensor, how: Filter) -> str:
    return "float64" if x.dtype is DataType.FLOAT64 and how.mode != "nearest" else "float32"


def _scaled(x: Tensor, stretches: list[Stretch], how: Filter) -> Tensor:
    """A result of the input's shape is a copy, whatever the scales. Antialiasing decides that for each axis."""
    same = [S.eq(stretch.size, x.dims[stretch.axis]) for stretch in stretches]
    located = []
    for stretch, is_same in zip(stretches, same):
        is_copy = is_same if how.antialias else functools.reduce(S.minimum, same)
        located.append(placed(x, stretch, how, functools.partial(_scaled_positions, x, stretch, how), is_copy))
    return resize(x, located, how)


def _scaled_positions(x: Tensor, stretch: Stretch, how: Filter, i: Tensor) -> Tensor:
    dtype, (p, q) = _position_type(x, how), as_ratio(stretch.scale, x.device)
    n, size = (nox.full((), extent, dtype, x.device) for extent in (x.dims[stretch.axis], stretch.size))
    i, scale = i.cast(dtype), p.cast(dtype) / q
    if how.alignment == "asymmetric":
        positions = i / scale
    elif how.alignment == "align_corners":
        positions = i * (n - 1) / (size - 1).maximum(1)
    elif how.alignment == "tf_half_pixel_for_nn":
        positions = (i + 0.5) / scale
    elif how.alignment == "half_pixel_symmetric":  # its sum alone is taken in float64
        offset = n / 2 * (1 - size / (scale * n))
        positions = (offset + (i.cast("float64") + 0.5) / scale - 0.5).cast(dtype)
    else:
        positions = (i + 0.5) / scale - 0.5
    if how.alignment == "pytorch_half_pixel":
        positions = nox.where(size > 1, positions, 0)
    if how.mode == "nearest" and how.rounding == "ceil_if_shrinking":
        positions = nox.where(scale < 1, positions.ceil(), positions.floor())
    else:
        positions = _picked(positions, how)
    return nox.where(scale == 1, i, positions)


def _picked(positions: Tensor, how: Filter) -> Tensor:
    """The nearest neighbours, if the filter takes those."""
    if how.mode != "nearest":
        return positions
    below = positions.floor()
    if how.rounding in ("floor", "ceil"):
        return below if how.rounding == "floor" else positions.ceil()
    past_middle = positions - below - 0.5
    goes_up = past_middle > _TIE_WIDTH if how.rounding == "round_prefer_floor" else past_middle >= -_TIE_WIDTH
    return nox.where(goes_up, below + 1, below)


def _cropped(x: Tensor, stretches: list[Stretch], how: Filter, edges: Sequence[float | Tensor], fill: float) -> Tensor:
    """`edges` has the starts and then the ends, as fractions of each extent. What lies outside of `x` is `fill`."""
    dtype, located, outside = _position_type(x, how), [], []
    for stretch, *ends in zip(stretches, edges, edges[len(stretches) :]):
        axis, size, last = stretch.axis, stretch.size, x.dims[stretch.axis] - 1
        if all(isinstance(end, float) for end in ends) and (*ends, size) == (0, 1, x.dims[axis]):
            continue
        start, end = (nox.full((), edge, dtype, x.device) for edge in ends)
        i = nox.arange(size, device=x.device).cast(dtype)
        spread = start * last + i * (end - start) * last / S.maximum(size - 1, 1)
        positions = nox.where(S.eq(size, 1), (start + end) / 2 * last, spread)
        located.append(replace(stretch, positions=_picked(positions, how)))
        outside.append(along((positions < 0) | (positions > last), x, axis))
    y = resize(x, located, how)
    if not outside:
        return y
    filler = nox.constant(fill, "float32", x.device)
    return y.masked_fill(functools.reduce(nox.logical_or, outside), as_pixels(filler, x.dtype))


@operator("GridSample")
def grid_sample(node: ONNXNode, x: Tensor, grid: Tensor) -> Tensor:
    return nox.grid_sample(x, grid, node["mode"], node["padding_mode"], bool(node["align_corners"]))


@operator("AffineGrid")
def affine_grid(node: ONNXNode, theta: Tensor, size: Tensor) -> Tensor:
    return nox.affine_grid(theta, required_dims(node, "size", size), bool(node["align_corners"]))
