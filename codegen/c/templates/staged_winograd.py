"""Winograd's algorithm for 3 by 3 convs whose filters change from call to call, as in training.

The filters are read where they lie. Of the two transformed operands only the smaller one is ever whole, in the
workspace. The other is made piece by piece, in the scratch of the thread that uses it.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from nox import symbolic as S
from nox.codegen.c.filler import Filler
from nox.codegen.c.template import TEMPLATES, CTemplate
from nox.codegen.c.templates import winograd
from nox.codegen.c.templates.winograd import PLANE_GAP, Winograd
from nox.ir.graph import TensorType
from nox.ops.primitive import ints
from nox.symbolic import Dim, Shape

_CHUNK = 64  # channels
_LONG_BLOCK = 66  # tiles, for each of which the filters are transformed anew
_TAP_STRIDES = ((3, 1), (-3, -1))


@dataclass(frozen=True)
class StagedWinograd(Winograd):
    """Its second and last operand is the filters `[filters, C, 3, 3]`, which it takes in panels of `width`."""

    width: int
    most_tiles: int

    @property
    def shares_filters(self) -> bool:
        """Whether the workspace holds the filters, and not the tiles."""
        return self.most_tiles > self.filters

    @property
    def block_tiles(self) -> int:
        return min(winograd.BLOCK_TILES if self.shares_filters else _LONG_BLOCK, max(self.most_tiles, 1))

    def chunk(self, channels: int) -> int:
        return channels if self.shares_filters else min(channels, _CHUNK)

    def accepts(self, operand: int, shape: Shape, strides: Sequence[Dim | None]) -> bool:
        if operand == 0:
            return super().accepts(operand, shape, strides)
        return None not in strides and tuple(strides[2:]) in _TAP_STRIDES

    def scratch_bytes(self, inputs: Sequence[TensorType]) -> Dim:
        """The planes, and a flag for each panel or tile."""
        (channels,), points = ints(inputs[0].shape[-1:]), (self.outputs + 2) ** 2
        if self.shares_filters:
            return -(-self.filters // self.width) * (points * (channels * self.width + PLANE_GAP) * 4 + 1)
        tiles, chunk = winograd.count_tiles(inputs[0].shape[0], self.counts, self.outputs), self.chunk(channels)
        planes = S.ceildiv(tiles, self.block_tiles) * -(-channels // chunk) * points
        return planes * (self.block_tiles * chunk + PLANE_GAP) * 4 + tiles


def fill(f: Filler) -> dict[str, Any]:
    op, (x, w) = f.template.op, f.template.operands
    assert isinstance(op, StagedWinograd)
    filter_step, channel_step, _, tap_step = (stride or 0 for stride in w.strides)
    lowest = 0 if tap_step == 1 else 2
    return winograd.geometry(f, op.width) | {
        "shares_filters": op.shares_filters,
        "block_tiles": op.block_tiles,
        "chunk": op.chunk(*ints(x.shape[-1:])),
        "filters_start": f.pointer(w, S.axis("begin", op.filters), 0, lowest, lowest, reach=9),
        "filter_step": f.body.dim(filter_step),
        "channel_step": f.body.dim(channel_step),
        "is_flipped": tap_step != 1,
    }


TEMPLATES.add(CTemplate("kernels/c/staged_winograd.c.j2", winograd.cycles, fill), StagedWinograd)
