"""The matmul template, and the rule that chooses between it and cuBLAS.

In a transformer the widening matmuls (merged QKV, and the first of the feed-forward block) always fuse their bias and
activation. The other two are followed by a normalisation, which takes their bias and residual, so a layer is 7 launches
either way. With few rows, a program takes 4 to 16 columns of one row, and its threads share K.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from nox import symbolic as S
from nox.codegen.render import indented
from nox.codegen.triton import matmul_operands, spelling, splitting, template
from nox.codegen.triton.frame import Definition, Frame, defined
from nox.codegen.triton.library import CHUNK, is_too_long
from nox.codegen.triton.printer import TEMPLATES, TritonTemplate
from nox.codegen.triton.quantised import DecodingMatmul, IntegerMatmul
from nox.codegen.triton.schedule import VECTOR_BYTES, coarsening, longest
from nox.codegen.triton.spec import PrintedKernel, Settings, Variant
from nox.codegen.triton.tile import ACROSS, DOWN, Side, Tile, is_multiple, power_of_two, spread
from nox.dtypes import DataType
from nox.ir.graph import TensorType
from nox.ir.kernel import Kernel, extent
from nox.ops.linear import Matmul
from nox.runtime.program import Launch
from nox.symbolic import Dim, Shape
from nox.symbolic.domain import Domain

LONG_K = 2048
BAND = 8  # rows of tiles whose programs run together, so that they find each other's operands in the cache
SMALLEST_SIDE = 16  # of an operand of `tl.dot`
FEW_ROWS = 8
_LEAST_QUANTISED_STEP = 32  # the K of an 8-bit instruction, and 16 bytes of 4-bit values
_VARIABLES = ["m", "n", "sums", "start", "tile", "band", "rows_of_band", "place", "a", "b"]

# Rows, columns and K of a step, for elements of 1, 2 and 4 bytes, the largest first.
_TILES = {
    1: [Variant((128, 128, 64), 8, 3), Variant((64, 128, 64), 4, 4), Variant((64, 64, 64), 4, 4)],
    2: [Variant((128, 128, 32), 8, 4), Variant((64, 128, 32), 4, 4), Variant((64, 64, 64), 4, 3)],
    4: [Variant((128, 64, 32), 8, 3), Variant((64, 64, 32), 4, 3), Variant((32, 64, 32), 4, 3)],
}
_DECODING_TILES = {
    2: [Variant((128, 64, 64), 4, 3), Variant((64, 64, 64), 4, 3), Variant((32, 64, 64), 4, 3)],
    4: [Variant((64, 64, 32), 4, 3), Variant((32, 64, 32), 4, 3)],
}
_NARROW_TILES = [Variant((32, 64, 32), 4, 2), Variant((32, 32, 32), 4, 2)]  # addresses take the registers


class _Schedule(NamedTuple):
    summary: str
    lines: list[str]
    programs: Dim


@dataclass(frozen=True)
class TiledMatmul(Matmul):
    """A matmul that a template computes, from operands that are contiguous along either of their last two axes."""

    takes_prologue = pairs_columns = True

    @property
    def label(self) -> str:
        return "matmul"

    def accepts(self, operand: int, shape: Shape, strides: Sequence[Dim | None]) -> bool:
        return None not in strides[-2:] and 1 in strides[-2:]


def prefers_template(x: TensorType, y: TensorType, domain: Domain) -> bool:
    """Whether `x @ y` should go to the template, which takes its epilogue along, rather than to cuBLAS.

    The template saves a launch, and the result's way to memory and back. That outweighs a better inner loop unless K
    is long and the result is narrow, where cuBLAS can also split K among programs. It needs tensor cores, and
    rows of whole 16-byte words to feed them. It also takes a matmul that cuBLAS would be given in chunks, if their
    results would need much memory.
    """
    k_size, width = y.shape[-2:]
    if x.dtype.compute is not DataType.FLOAT32:
        return False
    if is_too_long(x.dtype, k_size, domain) and min(domain.maximum(n) for n in (x.shape[-2], width)) > CHUNK // 4:
        return True
    is_aligned = all(is_multiple(n * x.dtype.itemsize, VECTOR_BYTES) and n != 0 for n in (k_size, width))
    return is_aligned and domain.maximum(k_size) <= max(LONG_K, domain.maximum(width))


def variants(kernel: Kernel, settings: Settings) -> list[Variant]:
    """The default is the largest tile that gives every processor a program at the largest shape.

    A quantised matmul that may have few rows has two more sides: the columns and the K of a step for one row.
    """
    form = kernel.template
    assert form
    sizes = [settings.domain.maximum(n) for n in (*map(extent, kernel.rows[-2:]), matmul_operands.k_size_of(form))]
    batch = longest(kernel.rows[:-2], settings)
    is_quantised = not isinstance(form.op, TiledMatmul)
    is_narrow = is_quantised and matmul_operands.has_narrow_loads(form)

    def programs(variant: Variant) -> int:
        return batch * -(-sizes[0] // variant.tile[0]) * -(-sizes[1] // variant.tile[1])

    def fitted(variant: Variant) -> Variant:
        scale = coarsening(programs(variant), 4) if settings.interpreted else 1
        m, n, k = (max(min(side * scale, power_of_two(n)), SMALLEST_SIDE) for side, n in zip(variant.tile, sizes))
        tile = m, n, max(k, _LEAST_QUANTISED_STEP) if is_quantised else k
        if has_few_rows(kernel) == 0:
            warps = variant.num_warps if is_narrow else min(variant.num_warps, max(m * n // 512, 1))
            return Variant(tile, warps, variant.num_stages)
        elements = 32 * variant.num_warps * (16 if is_narrow else 32)
        return replace(variant, tile=(*tile, *_row_tile(elements, batch, sizes[1], sizes[2], settings)))

    options = (_DECODING_TILES if isinstance(form.op, DecodingMatmul) else _TILES)[form.operands[0].dtype.itemsize]
    options = _NARROW_TILES if is_narrow else options
    # A long epilogue needs the registers of a large tile, and so do the banked sums of a 16-bit one.
    dtype = form.operands[0].dtype
    is_heavy = len(kernel.scalars) > 32 or (dtype.itemsize == 2 and template.section(dtype, sizes[2], 1) is not None)
    filling = (each for each in options[is_heavy:] if programs(each) >= settings.gpus[0].processors)
    return list(dict.fromkeys(map(fitted, [next(filling, options[-1]), *options])))


def has_few_rows(kernel: Kernel) -> Dim:
    """The condition under which reading the weights dominates, and tiles would give too few programs to do it."""
    assert kernel.template
    op = kernel.template.op
    return 0 if isinstance(op, TiledMatmul) or op.label == "conv" else S.ge(FEW_ROWS, extent(kernel.rows[-2]))


def _row_tile(elements: int, batch: int, columns: int, k_size: int, settings: Settings) -> tuple[int, int]:
    """A tile narrow enough to give each processor a program for one row, with a K that makes up `elements`."""
    filling = power_of_two(batch * columns // settings.gpus[0].processors + 1) // 2
    width = min(max(filling, 4), 16)
    step = max(min(elements // width, power_of_two(k_size)), _LEAST_QUANTISED_STEP)
    scale = coarsening(FEW_ROWS * batch * columns // width * -(-k_size // step), 64) if settings.interpreted else 1
    return width * scale, step


def split(kernel: Kernel, settings: Settings, variant: Variant) -> splitting.Split | None:
    assert kernel.template
    if has_few_rows(kernel) != 0:
        return None
    (height, width, step), (*batch, rows, columns) = variant.tile, map(extent, kernel.rows)
    groups = S.product([*batch, S.ceildiv(rows, height), S.ceildiv(columns, width)])
    most_parts = matmul_operands.k_size_of(kernel.template) // (8 * step)
    return splitting.split(groups, most_parts, [(height, width)], settings)


def print_matmul(launch: Launch, name: str, settings: Settings, variant: Variant) -> PrintedKernel:
    frame = Frame(
        launch, settings, [*_VARIABLES, *matmul_operands.VARIABLES, *template.BANKING_VARIABLES, *splitting.VARIABLES]
    )
    few = has_few_rows(launch.kernel)
    if isinstance(few, int):
        summary, lines, programs = (
            _by_row(frame, *variant.tile[3:])
            if few
            else _by_tile(frame, *variant.tile, split(launch.kernel, settings, variant))
        )
        return frame.finish(name, summary, lines, programs, variant)
    row, tile = _by_row(frame, *variant.tile[3:]), _by_tile(frame, *variant.tile[:3])
    lines = [f"if {frame.dim.condition(few)}:", *indented([f"# {row.summary}", *row.lines, "return"]), *tile.lines]
    return frame.finish(name, tile.summary, lines, few * row.programs + (1 - few) * tile.programs, variant)


def _by_tile(frame: Frame, height: int, width: int, step: int, shared: splitting.Split | None = None) -> _Schedule:
    kernel, settings, parts = frame.kernel, frame.settings, splitting.Parts(frame, shared)
    assert kernel.template
    dtype = kernel.template.operands[0].dtype
    # Tensor cores take only their first operand from registers, so decoded weights go first and the tile is transposed.
    is_transposed = isinstance(kernel.template.op, DecodingMatmul)
    batch = template.batch_sides(frame, kernel.rows[:-2])
    m = template.side(frame, "m", kernel.rows[-2], height, ACROSS if is_transposed else DOWN)
    n = template.side(frame, "n", kernel.rows[-1], width, DOWN if is_transposed else ACROSS)
    if is_banded := settings.domain.maximum(m.blocks) > BAND and settings.domain.maximum(n.blocks) > BAND:
        tile = frame.alias(S.axis("tile", m.blocks * n.blocks), "tile")
        programs, definitions = parts.spread([*batch, Side(frame, "tile", [tile], 1)])
        definitions += [
            ("band", frame.dim(tile // (n.blocks * BAND) * BAND)),
            ("rows_of_band", f"tl.minimum({frame.dim(m.blocks)} - band, {BAND})"),
            ("place", frame.dim(tile % (n.blocks * BAND))),
            *m.enter(f"(band + place % rows_of_band) * {height}"),
            *n.enter(f"place // rows_of_band * {width}"),
        ]
    else:
        programs, definitions = parts.spread([*batch, m, n])
    across, down = ("k_across", step, ACROSS), ("k_down", step, DOWN)
    if is_transposed:
        a, b = matmul_operands.right(frame, [*batch, n], *across), matmul_operands.left(frame, [*batch, m], *down)
        a = replace(a, code=spelling.convert(spelling.Text(a.code), DataType.FLOAT32, dtype).code)
    else:
        a, b = matmul_operands.left(frame, [*batch, m], *across), matmul_operands.right(frame, [*batch, n], *down)
    result = Tile(frame, n, m) if is_transposed else Tile(frame, m, n)
    multiply = f"nm.dot(a, b, sums{template.dot_options(dtype, settings)})"
    if is_transposed and any(gpu.has_asynchronous_dots for gpu in settings.gpus):
        multiply = f"nm.awaited({multiply})"
    shape = [each.size for each in result.sides]
    lines = _loop(frame, parts, definitions, shape, step, a, b, f"sums = {multiply}", [], result)
    order = f" Programs go down bands of {BAND} tiles, to share operands in the cache." if is_banded else ""
    return _Schedule(f"A program multiplies a tile of {height} by {width}.{order}", lines, programs)


def _by_row(frame: Frame, width: int, step: int) -> _Schedule:
    """Without tensor cores. The programs of the same columns are neighbours, and find the weights in the cache."""
    kernel = frame.kernel
    assert kernel.template
    x, y = kernel.template.operands[:2]
    batch = template.batch_sides(frame, kernel.rows[:-2])
    m = template.side(frame, "m", kernel.rows[-2], 1)
    n = template.side(frame, "n", kernel.rows[-1], width, DOWN)
    programs, definitions = spread(frame, [*batch, n, m])
    a = matmul_operands.left(frame, [*batch, m], "k", step, ACROSS)
    b = matmul_operands.right(frame, [*batch, n], "k" if y.shape[-1] == x.shape[-1] else "weight_k", step, ACROSS)
    a = replace(a, code=template.computed(x, a.code))
    multiply = "sums = tl.fma(a, b, sums)" if x.dtype.is_float else "sums += a.to(tl.int32) * b.to(tl.int32)"
    total = "sums = nm.reduce_add(sums, 1, keep_dims=True)"
    lines = _loop(
        frame,
        splitting.Parts(frame, None),
        definitions,
        [width, step],
        step,
        a,
        b,
        multiply,
        [total],
        Tile(frame, m, n),
        lanes=step,
    )
    return _Schedule(f"A program takes {width} columns of one row, and its threads share K.", lines, programs)


def _loop(
    frame: Frame,
    parts: splitting.Parts,
    definitions: Sequence[Definition],
    shape: Sequence[int],
    step: int,
    a: matmul_operands.OperandTile,
    b: matmul_operands.OperandTile,
    multiply: str,
    total: Sequence[str],
    result: Tile,
    lanes: int = 1,
) -> list[str]:
    form = frame.kernel.template
    assert form
    dtype = DataType.INT32 if isinstance(form.op, IntegerMatmul) else DataType.FLOAT32
    k_size = matmul_operands.k_size_of(form)
    # Triton multiplies in the threads that hold the last operand, so for one row the weights must come last.
    loads = [*a.definitions, ("a", a.code), *b.definitions, ("b", b.code)]
    sharing, begin, stop = parts.span(0, frame.dim(k_size), step)
    partial = splitting.Partial("sums", (shape[0], shape[1]), dtype=dtype)
    return template.lines_of(
        "matmul",
        definitions,
        shape=shape,
        dtype=spelling.type_name(dtype),
        sharing=[*a.before, *b.before, *sharing],
        begin=begin,
        stop=stop,
        step=step,
        section=template.section(form.operands[0].dtype, frame.settings.domain.maximum(k_size), step, lanes),
        multiplying=defined(list(dict.fromkeys(loads)), [multiply]),
        epilogue=[*total, *parts.merged([partial], ["sums += other_sums"], template.epilogue(result, "sums", dtype))],
    )


TEMPLATES.add(TritonTemplate(variants, print_matmul, split=split), TiledMatmul, IntegerMatmul, DecodingMatmul)
