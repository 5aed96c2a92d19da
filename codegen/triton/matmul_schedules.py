"""Which schedules a matmul gets, and at which sizes. A variant's tile is its rows, its columns and the K of a step.

- One row takes no tensor cores. A program reads a few columns of the weights, and its threads share K.
- Small tiles serve few rows, and any size at which large ones would leave processors idle. They read the weights once
  for all the rows of a tile.
- Large tiles serve the rest.

The first two split K among programs where there would still be too few.
"""

from __future__ import annotations

import math

from nox import symbolic as S
from nox.codegen.triton import matmul_operands, splitting, template
from nox.codegen.triton.quantised import DecodingMatmul, IntegerMatmul, TransposedDecodingMatmul
from nox.codegen.triton.schedule import coarsening
from nox.codegen.triton.spec import Settings, Variant
from nox.codegen.triton.tile import SMALLEST_SIDE, power_of_two
from nox.ir import scalar as K
from nox.ir.kernel import Kernel, extent
from nox.symbolic import Dim

FILLED = 0.75
"""The share of the processors that should have a program."""

_LEAST_QUANTISED_STEP = 32  # the K of an 8-bit instruction, and 16 bytes of 4-bit values
_SHORTEST_SPLIT = 512  # a shorter K takes a program less time than a meeting at the counter
_SHORTEST_PART = 128  # of K, below which a program's partial sums would be more traffic than its operands
# A step of one row is 4 to 16 KiB of weights. With two in flight for each program, and three programs, a processor has
# asked for more than DRAM can send it within its latency.
_ROW_STAGES, _ROW_PROGRAMS = 3, 3
_LONG_FUNCTIONS = ("erf", "exp", "log", "tanh")

# By the bytes of an element, the largest first. The last is the small tile.
_TILES = {
    1: [Variant((128, 128, 64), 8, 3), Variant((64, 128, 64), 4, 4), Variant((64, 64, 64), 4, 4)],
    2: [Variant((128, 128, 64), 8, 3), Variant((64, 128, 32), 4, 4), Variant((64, 64, 64), 4, 4)],
    4: [Variant((128, 64, 32), 8, 3), Variant((64, 64, 32), 4, 3), Variant((32, 64, 32), 4, 3)],
}
_DECODING_TILES = {
    2: [Variant((128, 64, 64), 4, 3), Variant((64, 64, 64), 4, 3), Variant((32, 64, 64), 4, 3)],
    4: [Variant((64, 64, 32), 4, 3), Variant((32, 64, 32), 4, 3)],
}
_NARROW_TILES = [Variant((32, 64, 32), 4, 2), Variant((32, 32, 32), 4, 2)]  # addresses take the registers


def is_by_row(variant: Variant) -> bool:
    return variant.tile[0] == 1


def variants(kernel: Kernel, settings: Settings) -> list[Variant]:
    """The schedule for the largest shape, and then the other tiles."""
    matmul = _Matmul(kernel, settings)
    return list(dict.fromkeys([matmul.by_size()[-1][1], *map(matmul.fitted, matmul.tiles)]))


def by_size(kernel: Kernel, settings: Settings) -> list[tuple[Dim, Variant]]:
    return _Matmul(kernel, settings).by_size()


def split(kernel: Kernel, settings: Settings, variant: Variant) -> splitting.Split | None:
    matmul, (height, width, step) = _Matmul(kernel, settings), variant.tile
    if matmul.most[2] < _SHORTEST_SPLIT or not (is_by_row(variant) or variant == matmul.fitted(matmul.tiles[-1])):
        return None
    most_parts = matmul.k_size // max(2 * step, _SHORTEST_PART)
    # Thin tiles only stream the weights, which takes more programs, and their partial sums cost little.
    per_processor = _ROW_PROGRAMS if height <= SMALLEST_SIDE else 2 * FILLED
    return splitting.split(matmul.programs(variant), most_parts, [(height, width)], settings, per_processor)


class _Matmul:
    def __init__(self, kernel: Kernel, settings: Settings) -> None:
        assert kernel.template
        self.kernel, self.settings, self.form = kernel, settings, kernel.template
        *batch, self.rows, self.columns = map(extent, kernel.rows)
        self.batch, self.k_size = S.product(batch), matmul_operands.k_size_of(self.form)
        self.most_batch, *self.most = map(settings.domain.maximum, (self.batch, self.rows, self.columns, self.k_size))
        self.is_quantised = isinstance(self.form.op, IntegerMatmul | DecodingMatmul)
        self.is_narrow = self.is_quantised and matmul_operands.has_narrow_loads(self.form)
        tiles = _DECODING_TILES if isinstance(self.form.op, DecodingMatmul) else _TILES
        self.tiles = _NARROW_TILES if self.is_narrow else tiles[self.form.operands[0].dtype.itemsize]
        self.enough = math.ceil(FILLED * splitting.processors(settings))

    def by_size(self) -> list[tuple[Dim, Variant]]:
        """Only those that the domain reaches."""
        domain, small, large = self.settings.domain, self.fitted(self.tiles[-1]), self.large()
        fewest_rows, most_rows = domain.min_max(self.rows)
        has_row = fewest_rows <= 1 and self.form.op.label != "conv"
        has_row = has_row and not isinstance(self.form.op, TransposedDecodingMatmul)  # its words lie along the columns
        if has_row and most_rows <= 1:
            return [(1, self.by_row())]
        schedules: list[tuple[Dim, Variant]] = [(S.ge(1, self.rows), self.by_row())] if has_row else []
        is_short = S.ge(small.tile[0], self.rows) if small.tile[0] < large.tile[0] else 0
        is_sparse = S.lt(self.programs(large), self.enough)
        may_be_short = fewest_rows <= small.tile[0] < large.tile[0]
        if small != large and (may_be_short or domain.min_max(self.programs(large))[0] < self.enough):
            schedules.append((S.maximum(is_short, is_sparse), small))
        return [*schedules, (1, large)]

    def programs(self, variant: Variant) -> Dim:
        return self.batch * S.ceildiv(self.rows, variant.tile[0]) * S.ceildiv(self.columns, variant.tile[1])

    def most_programs(self, variant: Variant) -> int:
        return self.most_batch * -(-self.most[0] // variant.tile[0]) * -(-self.most[1] // variant.tile[1])

    def large(self) -> Variant:
        """The largest tile that gives every processor a program at the largest shape."""
        # A long epilogue needs the registers of a large tile, and so do the banked sums of a 16-bit one.
        dtype = self.form.operands[0].dtype
        is_banked = dtype.itemsize == 2 and template.section(dtype, self.most[2], 1) is not None
        tiles = self.tiles[1:] if self.has_long_epilogue() or is_banked else self.tiles
        filling = (each for each in tiles if self.most_programs(each) >= splitting.processors(self.settings))
        is_short = self.most[0] <= self.tiles[-1].tile[0]
        return self.fitted(self.tiles[-1] if is_short else next(filling, self.tiles[-1]))

    def has_long_epilogue(self) -> bool:
        """Many steps, or in 16 bits several functions beside a second tile, as in the gradient of a GELU."""
        kernel, scalars = self.kernel, self.kernel.scalars
        calls = sum(isinstance(x, K.Apply) and x.op in _LONG_FUNCTIONS for x in scalars)
        loads_tile = any(isinstance(x, K.Load) and kernel.axes_of(x) >= {*kernel.rows[-2:]} for x in scalars)
        return len(scalars) > 32 or (calls > 1 and loads_tile and self.form.operands[0].dtype.itemsize == 2)

    def fitted(self, variant: Variant) -> Variant:
        scale = coarsening(self.most_programs(variant), 4) if self.settings.interpreted else 1
        decodes, (height, width, step) = isinstance(self.form.op, DecodingMatmul), variant.tile
        if decodes and self.most[0] <= SMALLEST_SIDE and not self.is_narrow:  # for more bytes in flight
            step *= 2
        sides = zip((height, width, step), self.most)
        m, n, k = (max(min(side * scale, power_of_two(n)), SMALLEST_SIDE) for side, n in sides)
        warps = variant.num_warps if decodes or self.is_narrow else min(variant.num_warps, max(m * n // 512, 1))
        return Variant((m, n, max(k, _LEAST_QUANTISED_STEP) if self.is_quantised else k), warps, variant.num_stages)

    def by_row(self) -> Variant:
        """Few columns, for many programs."""
        _, columns, k_size = self.most
        weights, settings = self.form.operands[1], self.settings
        if self.is_quantised or weights.strides[-1] != 1 or matmul_operands.is_packed(self.form):
            programs = _ROW_PROGRAMS * splitting.processors(settings)
            width = min(max(power_of_two(self.most_batch * columns // programs + 1) // 2, 4), 16)
        else:  # a line of the cache holds neighbouring columns
            width = min(max(power_of_two(columns), 4), 128 // weights.dtype.itemsize)
        # With 32 weights each, the threads' loads are 16 bytes wide even at 4 bits. A short K gets fewer warps.
        per_warp = 32 * (16 if self.is_narrow else 32)
        width = max(width, min(per_warp // power_of_two(k_size), power_of_two(columns), 32))
        most_warps = 8 if weights.dtype.itemsize == 1 and not self.is_narrow else 4
        step = max(min(most_warps * per_warp // width, power_of_two(k_size)), _LEAST_QUANTISED_STEP)
        scale = coarsening(self.most_batch * columns // width * -(-k_size // step), 64) if settings.interpreted else 1
        stages = 1 if self.is_narrow or k_size <= step else _ROW_STAGES
        return Variant((1, width * scale, step), min(max(width * step // per_warp, 1), most_warps), stages)
