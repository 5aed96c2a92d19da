"""The matmul template, and the rule that chooses between it and cuBLAS."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from nox import symbolic as S
from nox.codegen.triton import template
from nox.codegen.triton.frame import Frame
from nox.codegen.triton.schedule import VECTOR_BYTES, coarsening, longest
from nox.codegen.triton.spec import PrintedKernel, Settings, Variant
from nox.codegen.triton.tile import ACROSS, DOWN, Side, Tile, is_multiple, power_of_two, spread
from nox.dtypes import DataType
from nox.ir.graph import TensorType
from nox.ir.kernel import Kernel
from nox.ir.program import Launch
from nox.ops.linear import Matmul
from nox.symbolic import Dim, Shape
from nox.symbolic.domain import Domain

DEEP = 2048
BAND = 8  # rows of tiles whose programs run together, so that they find each other's operands in the cache
SMALLEST_SIDE = 16  # of an operand of `tl.dot`

# Rows, columns and depth of a step, for elements of 2 and of 4 bytes, the largest first.
_TILES = {
    2: [Variant((128, 128, 32), 8, 4), Variant((64, 128, 32), 4, 4), Variant((64, 64, 64), 4, 3)],
    4: [Variant((128, 64, 32), 8, 3), Variant((64, 64, 32), 4, 3), Variant((32, 64, 32), 4, 3)],
}


@dataclass(frozen=True)
class TiledMatmul(Matmul):
    """A matmul that a template computes, from operands that are contiguous along either of their last two axes."""

    @property
    def label(self) -> str:
        return "matmul"

    def accepts(self, operand: int, shape: Shape, strides: Sequence[Dim | None]) -> bool:
        return None not in strides[-2:] and 1 in strides[-2:]


def prefers_template(x: TensorType, y: TensorType, domain: Domain) -> bool:
    """Whether `x @ y` should go to the template, which takes its epilogue along, rather than to cuBLAS.

    The template saves a launch and one trip of the result through memory. That outweighs a better inner loop unless
    the product is deep and narrow, where cuBLAS can also split the depth among programs. It needs tensor cores, and
    rows of whole 16-byte words to feed them.
    """
    depth, width = y.shape[-2:]
    if x.dtype.compute is not DataType.FLOAT32:
        return False
    is_aligned = all(is_multiple(n * x.dtype.itemsize, VECTOR_BYTES) and n != 0 for n in (depth, width))
    return is_aligned and domain.maximum(depth) <= max(DEEP, domain.maximum(width))


def variants(kernel: Kernel, settings: Settings) -> list[Variant]:
    """The default is the largest tile that gives every processor a program at the largest shape."""
    assert kernel.template
    left = kernel.template.operands[0]
    sizes = [longest([axis], settings) for axis in (*kernel.rows[-2:], left.axes[-1])]
    batch = longest(kernel.rows[:-2], settings)

    def programs(variant: Variant) -> int:
        return batch * -(-sizes[0] // variant.tile[0]) * -(-sizes[1] // variant.tile[1])

    def fitted(variant: Variant) -> Variant:
        scale = coarsening(programs(variant), 4) if settings.interpreted else 1
        m, n, k = (max(min(side * scale, power_of_two(n)), SMALLEST_SIDE) for side, n in zip(variant.tile, sizes))
        return Variant((m, n, k), min(variant.num_warps, max(m * n // 512, 1)), variant.num_stages)

    options = _TILES[left.dtype.itemsize]
    is_heavy = len(kernel.scalars) > 32  # such an epilogue needs the registers of a large tile
    filling = (each for each in options[is_heavy:] if programs(each) >= settings.cards[0].processors)
    return list(dict.fromkeys(map(fitted, [next(filling, options[-1]), *options])))


def print_matmul(launch: Launch, name: str, settings: Settings, variant: Variant) -> PrintedKernel:
    kernel, (height, width, step) = launch.kernel, variant.tile
    assert kernel.template
    left, right = kernel.template.operands
    variables = "m n k_across k_down sums start tile band rows_of_band place a b"
    frame = Frame(launch, settings, variables.split())
    batch = template.batch_sides(frame, kernel.rows[:-2])
    m = template.side(frame, "m", kernel.rows[-2], height, DOWN)
    n = template.side(frame, "n", kernel.rows[-1], width, ACROSS)
    depth = left.shape[-1]
    across, down = (
        template.side(frame, stem, S.axis(stem, depth), step, lie)
        for stem, lie in (("k_across", ACROSS), ("k_down", DOWN))
    )
    if is_banded := settings.domain.maximum(m.blocks) > BAND and settings.domain.maximum(n.blocks) > BAND:
        tile = frame.alias(S.axis("tile", m.blocks * n.blocks), "tile")
        programs, definitions = spread(frame, [*batch, Side(frame, "tile", [tile], 1)])
        definitions += [
            ("band", frame.dim(tile // (n.blocks * BAND) * BAND)),
            ("rows_of_band", f"tl.minimum({frame.dim(m.blocks)} - band, {BAND})"),
            ("place", frame.dim(tile % (n.blocks * BAND))),
            *m.enter(f"(band + place % rows_of_band) * {height}"),
            *n.enter(f"place // rows_of_band * {width}"),
        ]
    else:
        programs, definitions = spread(frame, [*batch, m, n])
    a, b = template.load(left, *batch, m, across), template.load(right, *batch, down, n)
    start = frame.widened("start")
    lines = template.lines_of(
        "matmul",
        definitions,
        shape=[height, width],
        depth=frame.dim(depth),
        step=step,
        indices=template.assignments([*across.enter(start), *down.enter(start)], a, b),
        a=a,
        b=b,
        options=template.dot_options(left.dtype, settings),
        epilogue=template.epilogue(Tile(frame, m, n), "sums", DataType.FLOAT32),
    )
    order = f" Programs go down bands of {BAND} tiles, to share operands in the cache." * is_banded
    return frame.finish(name, f"A program multiplies a tile of {height} by {width}.{order}", lines, programs, variant)
