"""A matmul that sums over the outer axis of both operands, as the gradient of a weight does.

Both are read where they lie, and packed a chunk at a time into each thread's scratch. A task is a block of the result,
which stays there until the whole sum is done, and then goes to the epilogue.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from nox import symbolic as S
from nox.codegen.c.filler import Filler
from nox.codegen.c.gemm import is_fixed
from nox.codegen.c.schedule import cost_per_element
from nox.codegen.c.template import TEMPLATES, CTemplate
from nox.codegen.c.toolchain import LONG_SUM, TILE_ROWS
from nox.dtypes import DataType
from nox.ir.graph import TensorType, Value
from nox.ir.kernel import Kernel, extent
from nox.ops import views
from nox.ops.builder import Builder
from nox.ops.elementwise import Cast, cast
from nox.ops.linear import Matmul, matrix_product
from nox.ops.primitive import Array, Templated, ints, is_dense
from nox.ops.quantised import quantised
from nox.ops.reduction import reduce
from nox.passes.rewrite import Match
from nox.symbolic import Dim, Shape

_CHUNK = 128  # terms that are packed at a time
_BLOCK_ROWS, _BLOCK_COLUMNS = 288, 576
_MOST_POINTERS = 12288
_ENOUGH_ELEMENTS = 1 << 17  # a result of this size has blocks enough for the threads
_LEAST_PART, _MOST_PARTS = 2048, 32
_LEAST_SIDE = 4


@dataclass(frozen=True)
class OuterProducts(Templated):
    """`[..., K, M]` and `[..., K, taps, C]` to `[parts, ..., M, C * taps]`. Each part sums its share of K."""

    parts: Dim
    name: str

    @property
    def label(self) -> str:
        return self.name

    def infer(self, *inputs: TensorType) -> TensorType:
        left, right = inputs
        return left.with_shape((self.parts, *left.shape[:-2], left.shape[-1], right.shape[-1] * right.shape[-2]))

    def evaluate(self, *inputs: Array) -> Array:
        left, right, (parts,) = inputs[0].swapaxes(-1, -2), inputs[1].swapaxes(-1, -2), ints([self.parts])
        right = right.reshape(*right.shape[:-2], right.shape[-2] * right.shape[-1])
        ends = [left.shape[-1] * part // parts for part in range(parts + 1)]
        return np.stack([matrix_product(left[..., i:j], right[..., i:j, :]) for i, j in pairwise(ends)])

    def padding(self, operand: int) -> float | None:
        return 0 if operand else None

    def accepts(self, operand: int, shape: Shape, strides: Sequence[Dim | None]) -> bool:
        return is_dense(shape[-1:], strides[-1:])

    def multiplications(self, operands: Sequence[Shape], result: Shape) -> Dim:
        return S.product(operands[0]) * result[-1]


def outer_products(b: Builder, name: str, left: Value, right: Value) -> Value:
    """`[..., M, C * taps]`. A long sum with a small result is cut into parts, so that threads can share it."""
    shape = OuterProducts(1, name).infer(left.type, right.type).shape[1:]
    parts = parts_of_sum(left.shape[-2], S.product(shape))
    return sum_of_parts(b, b.emit(OuterProducts(parts, name), left, right))


def parts_of_sum(terms: Dim, elements: Dim) -> Dim:
    """It follows from the sizes alone, so the result is the same for any number of threads."""
    most = min(_ENOUGH_ELEMENTS // max(S.bounds(elements)[1], 1), _MOST_PARTS)
    return S.maximum(S.minimum(terms // _LEAST_PART, most), 1)


def sum_of_parts(b: Builder, parts: Value) -> Value:
    return b.emit(views.Reshape(parts.shape[1:]), parts if parts.shape[0] == 1 else reduce(b, "add", parts, [0]))


def _rule(b: Builder, match: Match) -> Value | None:
    """Takes a matmul whose left operand is a transposed view, unless its right one is packed at compile time."""
    if type(match.op) is not Matmul or match.inputs[0].dtype.compute is not DataType.FLOAT32:
        return None
    x, y = match.inputs
    if not _is_transposed(x) or _is_transposed(y) or is_fixed(b, y) or quantised(b, x):
        return None
    if any(S.at_most(n, _LEAST_SIDE - 1) for n in (*x.shape[-2:], y.shape[-1])):  # a reduction reads them in place
        return None
    left, right = (cast(b, each, DataType.FLOAT32) for each in (views.move_axis(b, x, -1, -2), y))
    lines = views.reshape(b, right, (*y.shape[:-1], 1, y.shape[-1]))
    return cast(b, outer_products(b, "matmul", left, lines), x.dtype)


def _is_transposed(x: Value) -> bool:
    """Whether the axis before the last is the last one of the value that `x` is a view of."""
    while x.made_by(Cast) or (
        (x.made_by(views.Reshape) or x.made_by(views.Broadcast)) and x.operands[0].shape[-2:] == x.shape[-2:]
    ):
        x = x.operands[0]
    return (op := x.made_by(views.Transpose)) is not None and op.axes[-2] == x.rank - 1


def cycles(kernel: Kernel) -> Dim:
    assert kernel.template is not None
    elements = S.product(map(extent, kernel.rows[1:-2])) * (extent(kernel.rows[-2]) + 8) * extent(kernel.rows[-1])
    return elements * (kernel.template.operands[0].shape[-2] + cost_per_element(kernel)) // 16


def fill(f: Filler) -> dict[str, Any]:
    (left, right), dim, rows = f.template.operands, f.body.dim, f.body.kernel.rows
    k_size, taps, channels = right.shape[-3:]
    most_k, most_taps, most_channels = (max(S.bounds(n)[1], 1) for n in (k_size, taps, channels))
    unit = f.architecture.lanes * f.architecture.vectors
    unit = unit if unit * most_taps <= 2 * _BLOCK_COLUMNS else 1
    block_channels = unit * max(min(_BLOCK_COLUMNS // most_taps // unit, -(-most_channels // unit)), 1)
    k, tap = S.axis("k", k_size), 0 if taps == 1 else S.axis("tap", taps)
    return {
        "k_size": dim(k_size),
        "taps": dim(taps),
        "channels": dim(channels),
        "parts": dim(extent(rows[0])),
        "part": dim(f.stack[0]),
        "most_taps": most_taps,
        "chunk": min(_CHUNK, _MOST_POINTERS // most_taps, most_k),
        "unit": unit,
        "block_rows": min(_BLOCK_ROWS, (rows[-2].hi // TILE_ROWS + 1) * TILE_ROWS),
        "block_channels": block_channels,
        "width": (-(-min(block_channels, most_channels) * most_taps // 16) | 1) * 16,  # an odd count of cache lines
        "is_long": most_k > LONG_SUM,
        "left_start": f.pointer(left, *f.stack[1:], k, 0, reach=left.shape[-1]),
        "right_start": f.row_or_zeros(right, *f.stack[1:], k, tap, 0),
    }


TEMPLATES.add(CTemplate("kernels/c/outer_products.c.j2", cycles, fill), OuterProducts, rule=_rule)
