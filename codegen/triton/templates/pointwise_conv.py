"""A 1x1 conv is a matmul of pixels by filters, so it needs no library and takes its epilogue along.

Each pixel is a row, and a stride only moves where the rows begin. The result is channels-last, as cuDNN's are. One that
is padded, or that the matmul rule would refuse, stays with cuDNN.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from nox import symbolic as S
from nox.codegen.triton.printer import TEMPLATES
from nox.codegen.triton.schedule import VECTOR_BYTES
from nox.codegen.triton.templates import matmul
from nox.codegen.triton.tile import is_multiple
from nox.ir.graph import Value
from nox.ops import views
from nox.ops.builder import Builder
from nox.ops.conv import Conv
from nox.ops.elementwise import Copy
from nox.symbolic import Dim, Shape


@dataclass(frozen=True)
class PointwiseConv(matmul.TiledMatmul):
    """`plane` is the size of one channel of an image, if channels-first pixels can be read 16 bytes at a time."""

    plane: Dim | None = None

    @property
    def label(self) -> str:
        return "conv"

    def accepts(self, operand: int, shape: Shape, strides: Sequence[Dim | None]) -> bool:
        if operand:
            return super().accepts(operand, shape, strides)
        return strides[-1] is not None and strides[-1] in (1, self.plane)


def pointwise_conv(b: Builder, op: Conv, x: Value, w: Value) -> Value | None:
    """The conv as a matmul, or with groups as a stack of them, if it suits the template."""
    if set(w.shape[2:]) != {1} or set(op.before + op.after) != {0}:
        return None
    batch, channels, counts = x.shape[0], w.shape[1], op.counts(x.shape[2:], w.shape[2:])
    plane, stack = S.product(counts), () if op.groups == 1 else (op.groups,)
    is_whole = counts == x.shape[2:] and is_multiple(plane * x.dtype.itemsize, VECTOR_BYTES)
    product = matmul.TiledMatmul() if plane == 1 else PointwiseConv(plane=plane if is_whole else None)
    taken = b.emit(views.Slice((0,) * x.rank, (1, 1, *op.strides), (*x.shape[:2], *counts)), x)
    pixels = views.reshape(b, views.move_axis(b, taken, 1, -1), (batch * plane, *stack, channels))
    weights = views.move_axis(b, views.reshape(b, w, (*stack, w.shape[0] // op.groups, channels)), -1, -2)
    if (sums := matmul.tiled_matmul(b, product, views.move_axis(b, pixels, 0, -2), weights)) is None:
        return None
    result = views.reshape(b, views.move_axis(b, sums, -2, 0), (batch, *counts, w.shape[0]))
    return views.move_axis(b, b.emit(Copy(), result), -1, 1)


TEMPLATES.add(matmul.TEMPLATE, PointwiseConv)
