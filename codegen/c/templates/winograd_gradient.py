"""The gradient of 3 by 3 filters by Winograd's algorithm, transposed: up to four times fewer multiplications.

Both operands are transformed a chunk of tiles at a time, in each thread's scratch. A tile with an outlier in the input,
or with anything that is not finite, is summed directly. The rounding error of each tap follows the largest of the nine.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from nox import symbolic as S
from nox.codegen.c.filler import Filler
from nox.codegen.c.template import TEMPLATES, CTemplate
from nox.codegen.c.templates import winograd
from nox.codegen.c.toolchain import LONG_SUM
from nox.ir.graph import TensorType
from nox.ir.kernel import Kernel, extent
from nox.ops.primitive import Templated, ints, is_dense
from nox.symbolic import Dim, Shape
from nox.symbolic.printer import PRODUCT

_CHUNK = 32  # tiles
_BLOCK_FILTERS, _BLOCK_CHANNELS = 128, 64
_ENOUGH_TASKS = 16
_LEAST_PART = 128  # tiles


@dataclass(frozen=True)
class WinogradGradient(Templated):
    """Padded `[N, H, W, C]` and the gradient `[N, *counts, filters]` to `[parts, filters, C * 9]`.

    Each part sums its share of the tiles. The padding reaches to the end of the last tile of `outputs` by `outputs`.
    """

    outputs: int
    parts: Dim
    reads_padding, folds = True, False

    @property
    def label(self) -> str:
        return "conv_weight_gradient"

    def infer(self, *inputs: TensorType) -> TensorType:
        return inputs[0].with_shape((self.parts, inputs[1].shape[-1], inputs[0].shape[-1] * 9))

    def accepts(self, operand: int, shape: Shape, strides: Sequence[Dim | None]) -> bool:
        return is_dense(shape[-1:], strides[-1:])

    def multiplications(self, operands: Sequence[Shape], result: Shape) -> Dim:
        return S.product(operands[1]) * result[-1]


def parts_of_sum(tiles: Dim, filters: int, channels: int) -> Dim:
    """Enough for threads to share, and none so long that it loses digits. Threads do not change the result."""
    blocks = -(-filters // _BLOCK_FILTERS) * -(-channels // _BLOCK_CHANNELS)
    pairs = S.minimum(tiles // (2 * _LEAST_PART), _ENOUGH_TASKS // (2 * blocks))
    return S.maximum(S.maximum(2 * pairs, S.ceildiv(tiles, LONG_SUM)), 1)


def _even_block(size: int, most: int) -> int:
    return -(-size // (16 * -(-size // most))) * 16


def cycles(kernel: Kernel) -> Dim:
    assert kernel.template is not None
    return (S.product(kernel.template.operands[1].shape[:-1]) + 32) * S.product(map(extent, kernel.rows[1:])) // 64


def fill(f: Filler) -> dict[str, Any]:
    op, (x, grad), dim = f.template.op, f.template.operands, f.body.dim
    assert isinstance(op, WinogradGradient)
    (images, *counts), (filters, channels) = grad.shape[:-1], ints((grad.shape[-1], x.shape[-1]))
    return {
        "outputs": op.outputs,
        "channels": channels,
        "block_filters": _even_block(filters, _BLOCK_FILTERS),
        "block_channels": _even_block(channels, _BLOCK_CHANNELS),
        "chunk": min(_CHUNK, max(S.bounds(winograd.count_tiles(images, counts, op.outputs))[1], 1)),
        "gap": winograd.PLANE_GAP,
        "images": dim(images, PRODUCT),
        "height": dim(counts[0]),
        "breadth": dim(counts[1]),
        "part": dim(f.stack[0]),
        "pixel_start": f.row_or_zeros(x, *winograd.pixel_of(x)),
        "gradient_start": f.pointer(grad, *winograd.pixel_of(grad), reach=filters),
    }


TEMPLATES.add(CTemplate("kernels/c/winograd_gradient.c.j2", cycles, fill), WinogradGradient)
