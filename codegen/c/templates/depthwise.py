"""Convs along one or two axes whose groups have few channels. Depthwise ones with few taps are fused reductions.

Each input channel of a group counts as further taps of a depthwise conv.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from nox import symbolic as S
from nox.codegen.c.filler import Filler
from nox.codegen.c.schedule import cost_per_element
from nox.codegen.c.template import TEMPLATES, CTemplate
from nox.codegen.c.templates.winograd import pixel_of
from nox.codegen.c.toolchain import PATCH_CHANNELS, STRIP
from nox.dtypes import DataType
from nox.ir.graph import TensorType, Value
from nox.ir.kernel import Kernel, extent
from nox.ops import views
from nox.ops.builder import Builder
from nox.ops.conv import Conv
from nox.ops.elementwise import Copy
from nox.ops.indexing import pad
from nox.ops.primitive import Templated, ints, is_dense
from nox.ops.quantised import quantised
from nox.symbolic import Dim, Shape
from nox.symbolic.printer import PRODUCT

_LEAST_TERMS, _MOST_TERMS = 15, 1024
_PATCH_PIXELS = 208  # with the weights, they fit into the first cache
_MOST_PATCH_PIXELS = 2048
_MOST_INPUTS = 8  # of a group


@dataclass(frozen=True)
class Depthwise(Templated):
    """Padded `[N, H, W, C]` and weights `[blocks of filters, terms, filters]`, to `[N, *counts, groups * outputs]`."""

    counts: Shape
    inputs: int  # channels of each group
    outputs: int
    taps: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    reads_padding, folds = True, False

    @property
    def label(self) -> str:
        return "conv"

    def infer(self, *inputs: TensorType) -> TensorType:
        batch, *_, channels = inputs[0].shape
        return inputs[0].with_shape((batch, *self.counts, channels // self.inputs * self.outputs))

    def accepts(self, operand: int, shape: Shape, strides: Sequence[Dim | None]) -> bool:
        return is_dense(shape, strides) if operand else is_dense(shape[-1:], strides[-1:])

    def multiplications(self, operands: Sequence[Shape], result: Shape) -> Dim:
        return S.product(result) * math.prod(self.taps) * self.inputs

    def reach(self, axis: int, outputs: int) -> int:
        """How many inputs along an axis so many neighbouring outputs need."""
        return (outputs - 1) * self.strides[axis] + (self.taps[axis] - 1) * self.dilations[axis] + 1


def depthwise(b: Builder, op: Conv, x: Value, w: Value, lanes: int) -> Value | None:
    """The conv of a channels-last `x`, if the template suits it. A group that fills a vector suits a matmul."""
    if x.dtype is not DataType.FLOAT32 or x.rank > 4 or S.symbols(*w.shape) or x.is_literal or quantised(b, w):
        return None
    (filters, inputs, *taps), flat = ints(w.shape), (1,) * (4 - x.rank)
    counts, outputs, terms = op.counts(x.shape[2:], w.shape[2:]), filters // op.groups, inputs * math.prod(taps)
    template = Depthwise(
        (*flat, *counts), inputs, outputs, (*flat, *taps), (*flat, *op.strides), (*flat, *op.dilations)
    )
    if (
        filters < PATCH_CHANNELS // 2
        or lanes // 2 % outputs
        or inputs > _MOST_INPUTS
        or S.at_most(counts[-1], STRIP // 2)
    ):
        return None
    pixels = template.reach(0, 1) * template.reach(1, STRIP) * inputs
    if not _LEAST_TERMS <= terms <= _MOST_TERMS or pixels > _MOST_PATCH_PIXELS:
        return None
    padded = views.move_axis(b, pad(b, x, (0, 0, *op.before), (0, 0, *op.after)), 1, -1)
    filled = pad(b, views.reshape(b, w, (filters, terms)), (0, 0), (-filters % PATCH_CHANNELS, 0))
    blocks = views.reshape(b, filled, (-(-filters // PATCH_CHANNELS), PATCH_CHANNELS, terms))
    images = views.reshape(b, padded, (x.shape[0], *flat, *padded.shape[1:]))
    result = b.emit(template, images, b.emit(Copy(), views.move_axis(b, blocks, 1, 2)))
    return views.move_axis(b, views.reshape(b, result, (x.shape[0], *counts, filters)), -1, 1)


def cycles(kernel: Kernel) -> Dim:
    assert kernel.template is not None
    return S.product(map(extent, kernel.rows)) * (kernel.template.operands[1].shape[1] + cost_per_element(kernel)) // 16


def fill(f: Filler) -> dict[str, Any]:
    op, (x, w), (image, line, _, channel) = f.template.op, f.template.operands, f.body.kernel.rows
    assert isinstance(op, Depthwise)
    span = op.reach(1, STRIP)
    band = min(max((_PATCH_PIXELS // span - op.reach(0, 1)) // op.strides[0] + 1, 4), line.hi + 1)
    plane = op.reach(0, max(band, 1)) * span * PATCH_CHANNELS
    rows, columns = (range(0, op.reach(axis, 1), op.dilations[axis]) for axis in range(2))
    return {
        "band": max(band, 1),
        "span": span,
        "strides": op.strides,
        "window_height": op.reach(0, 1),
        "offsets": [
            i * plane + (y * span + x) * PATCH_CHANNELS for i in range(op.inputs) for y in rows for x in columns
        ],
        "inputs": op.inputs,
        "outputs": op.outputs,
        "plane": plane,
        "whole_groups": S.exact_quotient(extent(channel), PATCH_CHANNELS) is not None,
        "image": image.name,
        "line": line.name,
        "images": f.body.dim(extent(image), PRODUCT),
        "height": f.body.dim(extent(line)),
        "padded_breadth": f.body.dim(x.shape[2]),
        "pixel_start": f.row_or(x, pixel_of(x), "0"),
        "weights": f.pointer(w, S.axis("group", w.shape[0]), 0, 0, reach=S.product(w.shape[1:])),
    }


TEMPLATES.add(CTemplate("kernels/c/depthwise.c.j2", cycles, fill), Depthwise)
