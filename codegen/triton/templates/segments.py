"""Ragged batches: how a program finds the rows of its segment, and the reduction by segment.

A program finds its segment by a binary search of the offsets. Attention's blocks have as few as 16 queries where the
bound on `total` is small beside that on `count`.
"""

from __future__ import annotations

from nox import symbolic as S
from nox.codegen.triton import spelling, template
from nox.codegen.triton.frame import Definition, Frame
from nox.codegen.triton.printer import TEMPLATES, TritonTemplate
from nox.codegen.triton.schedule import longest
from nox.codegen.triton.spec import PrintedKernel, Settings, Variant
from nox.codegen.triton.spelling import Text
from nox.codegen.triton.tile import ACROSS, DOWN, Side, Tile, power_of_two, spread
from nox.dtypes import DataType
from nox.ir.kernel import Kernel, Operand
from nox.ir.scalar_ops import identity
from nox.ops.segments import SegmentReduce
from nox.runtime.program import Launch
from nox.symbolic import Dim, Sym

VARIABLES = ("block", "segment", "left", "probe", "probed", "begin", "stop", "first")


class Span(Side):
    """A side along one axis that ends with its segment, at the variable `stop`."""

    def __init__(self, frame: Frame, name: str, axis: Sym, size: int, lie: str, stop: str) -> None:
        super().__init__(frame, name, [frame.alias(axis, name)], size, lie)
        self.inside, self.stop = self.inside or frame.fresh(f"{name}_inside"), stop

    def enter(self, start: str | None = None) -> list[Definition]:
        assert self.inside
        return [super().enter(start)[0], (self.inside, f"{self.name} < {self.stop}")]


def bounds(frame: Frame, offsets: Operand, segment: Sym, total: Dim, begin: str, stop: str) -> list[str]:
    """Sets two variables to the ends of a segment."""
    return [f"{name} = {_offset(frame, offsets, segment + i, total)}" for i, name in enumerate((begin, stop))]


def find_segment(frame: Frame, offsets: Operand, total: Dim, height: int) -> tuple[Side, Sym, list[str]]:
    """Cuts each segment into blocks of rows. Returns a side over the blocks, and a block's segment with the code that
    finds it. The code also sets `first`, the block's first row, and `stop`, the segment's end."""
    count = S.maximum(offsets.shape[0] - 1, 0)
    block = template.side(frame, "block", S.axis("block", (total // height + count) * S.ge(count, 1)), 1)
    segment, probe = (frame.alias(S.axis(name, S.maximum(count, 1)), name) for name in ("segment", "probe"))
    lines = template.lines_of(
        "find_segment",
        height=height,
        count=frame.dim(count),
        index_type=spelling.type_name(frame.index_type),
        probed=_offset(frame, offsets, probe, total),
        bounds=bounds(frame, offsets, segment, total, "begin", "stop"),
    )
    return block, segment, lines


def _offset(frame: Frame, offsets: Operand, index: Dim, total: Dim) -> str:
    """An offset as an index, clamped so that it cannot lead outside a buffer."""
    load = Tile(frame).access(offsets.slot, offsets.at(index)).load()
    return f"tl.minimum(tl.maximum({load}, 0), {frame.dim(total)}).to({spelling.type_name(frame.index_type)})"


def variants(kernel: Kernel, settings: Settings) -> list[Variant]:
    """Tiles of (rows in one step, columns)."""
    widths = (max(min(power_of_two(longest(kernel.rows[1:], settings)), most), 2) for most in (64, 32, 128))
    return [Variant((min(1024 // width, 128), width), 4) for width in dict.fromkeys(widths)]


def print_reduce(launch: Launch, name: str, settings: Settings, variant: Variant) -> PrintedKernel:
    kernel, (step, width) = launch.kernel, variant.tile
    assert kernel.template and isinstance(kernel.template.op, SegmentReduce)
    (x, offsets), op = kernel.template.operands, kernel.template.op.op
    variables = ["row", "column", "across", "start", "terms", "running", "result"]
    frame = Frame(launch, settings, [*VARIABLES, *template.BANKING_VARIABLES, *variables])
    segment = template.side(frame, "segment", kernel.rows[0], 1)
    column = template.side(frame, "column", kernel.rows[1], width)
    across = template.side(frame, "across", S.axis("across", column.extent), width, ACROSS)
    row = Span(frame, "row", S.axis("row", x.shape[0]), step, DOWN, "stop")
    programs, definitions = spread(frame, [segment, column])
    definitions += [("across", f"column{ACROSS}"), *across.enter()[1:]]

    wide = x.dtype.compute if x.dtype.compute.itemsize >= 4 else DataType.INT32
    neutral = identity(op, x.dtype.compute)
    load = spelling.convert(Text(template.load(x, row, across, padded=False)), x.dtype, wide)
    terms = spelling.apply("where", wide, [Text(str(row.inside)), Text("terms"), neutral])
    lines = template.lines_of(
        "segment_reduce",
        definitions,
        bounds=bounds(frame, offsets, segment.position, x.shape[0], "begin", "stop"),
        shape=[step, width],
        start=spelling.literal(neutral, wide),
        running_type=spelling.type_name(wide),
        step=step,
        section=template.section(x.dtype, settings.domain.maximum(x.shape[0]), step, step) if op == "add" else None,
        indices=template.assignments(row.enter(frame.widened("start")), load.code, terms.code),
        terms=load.code,
        combined=spelling.apply(op, wide, [Text("running"), terms]).code,
        op=op,
        epilogue=template.epilogue(Tile(frame, segment, column), "result", wide),
    )
    summary = f"A program goes down {width} columns of one segment, {step} rows at a time."
    return frame.finish(name, summary, lines, programs, variant)


TEMPLATES.add(TritonTemplate(variants, print_reduce), SegmentReduce)
