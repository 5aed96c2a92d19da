"""The templates that go along a row in order: scan, sort and greedy suppression.

A row belongs to one program, unless it is long. Then a scan is done in chunks, and a sort by `merging.py`.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from nox import symbolic as S
from nox.codegen.triton import spelling, template
from nox.codegen.triton.frame import Frame, conjunction
from nox.codegen.triton.printer import TEMPLATES, TritonTemplate
from nox.codegen.triton.schedule import coarsening, group_of, longest, row_origin
from nox.codegen.triton.spec import PrintedKernel, Settings, Variant
from nox.codegen.triton.spelling import Text
from nox.codegen.triton.templates import merging
from nox.codegen.triton.tile import ACROSS, DOWN, Access, Tile, power_of_two, spread
from nox.dtypes import DataType
from nox.ir.graph import Value
from nox.ir.kernel import Kernel, Operand
from nox.ir.scalar_ops import identity
from nox.ops import views
from nox.ops.builder import Builder
from nox.ops.elementwise import cast
from nox.ops.ordering import Argsort, Scan, Suppress
from nox.ops.primitive import Array
from nox.ops.reduction import reduce
from nox.passes.rewrite import Match
from nox.passes.split_reductions import LONGEST_ROW, MANY_ROWS
from nox.runtime.program import Launch
from nox.symbolic.printer import PRODUCT, SUM

_KEPT_AT_ONCE = 8  # how many kept boxes meet a block of candidates in one step
LONGEST_SCAN = 4096  # of a row that one program scans, where rows are few
LEAST_CHUNK, _MOST_CHUNKS = 1024, 1024


@dataclass(frozen=True)
class ChunkedScan(Scan):
    """Its second operand has the total of each chunk but the last, so a program can begin at any chunk."""

    chunk: int

    def evaluate(self, *inputs: Array) -> Array:
        return super().evaluate(inputs[0])

    def simplify(self, b: Builder, *inputs: Value) -> Value | None:
        return b.emit(Scan(self.op), inputs[0]) if inputs[1].shape[1] == 0 else None


def variants(kernel: Kernel, settings: Settings) -> list[Variant]:
    """Tiles of (rows, elements of a row in one step)."""
    assert kernel.template
    rows, length = (longest([axis], settings) for axis in kernel.rows)
    if isinstance(kernel.template.op, Suppress):
        return [Variant((1, max(min(power_of_two(length), most), 32)), 4) for most in (256, 128)]
    options, each = [], max(group_of(kernel), 4) if isinstance(kernel.template.op, Scan) else 4
    if isinstance(kernel.template.op, ChunkedScan):  # a step never crosses the end of a chunk
        rows, length = 1, kernel.template.op.chunk
    for points in (1024, 512, 2048):
        across = max(min(power_of_two(length), points), 2)
        down = points // across * (coarsening(rows * across // points) if settings.interpreted else 1)
        down = min(down, power_of_two(rows))
        options.append(Variant((down, across), min(max(down * across // (32 * each), 1), 16)))
    return list(dict.fromkeys(options))


class _Rows:
    """The frame and the tile of a template over `[rows, length]`."""

    def __init__(self, launch: Launch, settings: Settings, variant: Variant, variables: str) -> None:
        assert launch.kernel.template
        self.template, (down, across) = launch.kernel.template, variant.tile
        self.frame = frame = Frame(launch, settings, ["row", "i", "start", *variables.split()])
        self.row = template.side(frame, "row", launch.kernel.rows[0], down, DOWN)
        op, sides = self.template.op, [self.row]
        origin = row_origin(launch.kernel, settings) if type(op) is Scan else 0
        alignment = (group_of(launch.kernel), origin) if isinstance(op, Scan) else (1, 0)
        self.column = template.side(frame, "i", launch.kernel.rows[1], across, ACROSS if down > 1 else "", *alignment)
        self.tile = Tile(frame, self.row, self.column)
        self.begin: S.Dim = 0  # of what a program takes of the row
        self.end = self.column.reach
        if isinstance(op, ChunkedScan):
            sides.append(template.side(frame, "chunk", S.axis("chunk", S.ceildiv(self.end, op.chunk)), 1))
            self.begin = sides[-1].position * op.chunk
            self.end = S.minimum(self.begin + op.chunk, self.end)
        self.programs, self.definitions = spread(frame, sides)
        self.programs *= S.ge(self.column.extent, 1)  # the epilogue loads what is the same along a row with no mask
        self.inside = [side.inside for side in self.tile.vectors if side.inside]

    def lines(self, file: str, uses: Sequence[str] = (), **values: object) -> list[str]:
        """`uses` is the code of the loop along the row, where it may need more than the position and its mask."""
        uses = [*uses, self.column.name, self.column.inside or ""]
        return template.lines_of(
            file,
            self.definitions,
            begin=self.frame.dim(self.begin),
            length=self.frame.dim(self.end, SUM),
            step=self.column.size,
            indices=template.assignments(self.column.enter(self.frame.widened("start")), *uses),
            **values,
        )

    def scratch(self, offset: str, *conditions: str) -> Access:
        """Words of the workspace."""
        slot = self.template.scratch
        assert slot is not None
        return Access(self.frame.address(slot, offset), self.frame.mask(slot, offset, conditions))


def print_scan(launch: Launch, name: str, settings: Settings, variant: Variant) -> PrintedKernel:
    rows = _Rows(launch, settings, variant, "terms running carry chunk earlier")
    (x, *totals), op, column = rows.template.operands, rows.template.op, rows.column
    assert isinstance(op, Scan)
    wide = _running_type(x.dtype)
    load = template.computed(x, template.load(x, rows.row, column, padded=False))
    terms = spelling.convert(Text(load), x.dtype.compute, wide)
    if column.origin != 0 and column.inside:  # the first lanes lie before the row
        terms = spelling.apply("where", wide, [Text(column.inside), terms, identity(op.op, wide)])
    epilogue = template.epilogue(rows.tile, "running", wide)
    rank = len(rows.tile.vectors)
    taken = op.chunk if isinstance(op, ChunkedScan) else settings.domain.maximum(column.reach)
    last = Text(f"tl.where({rows.frame.name(column.lane)} == start + {column.size - 1}, running, 0)")
    lines = rows.lines(
        "scan",
        [terms.code, *epilogue],
        before=_chunks_before(rows, op.op, totals[0]) if totals else None,
        is_looped=taken > column.size,
        start=f"tl.full({[rows.row.size, 1] if rank > 1 else ()}, {identity(op.op, wide)}, {spelling.type_name(wide)})",
        terms=terms.code,
        op=op.op,
        axis=rank - 1,
        last=spelling.reduce("add", wide, last, rank).code,
        epilogue=epilogue,
    )
    summary = f"A program runs along {'a chunk of a row' if totals else 'its rows'}, {column.size} elements at a time."
    return rows.frame.finish(name, summary, lines, rows.programs, variant)


def _running_type(dtype: DataType) -> DataType:
    """Floats run in float64, so that a long row loses no digits."""
    return DataType.FLOAT64 if dtype.is_float else dtype if dtype.itemsize >= 4 else DataType.INT32


def _chunks_before(rows: _Rows, op: str, totals: Operand) -> dict[str, object]:
    """How many lanes take the totals of the chunks before the program's own, and what those come to."""
    frame, count = rows.frame, totals.shape[1]
    offset = totals.at(rows.row.position, frame.alias(S.axis("earlier", count), "earlier"))
    size = max(power_of_two(frame.settings.domain.maximum(count)), 2)
    pointer = f"tl.broadcast_to({frame.address(totals.slot, offset)}, [{size}])"  # the offset may lack `earlier`
    neutral = spelling.literal(identity(op, totals.dtype), totals.dtype)
    load = Access(pointer, frame.mask(totals.slot, offset, ["earlier < chunk"])).load(neutral)
    return {"size": size, "total": spelling.reduce(op, totals.dtype, Text(load), 1).code}


def print_argsort(launch: Launch, name: str, settings: Settings, variant: Variant) -> PrintedKernel:
    variables = "source target width key origin other size ahead stride probe rival precedes place order"
    rows = _Rows(launch, settings, variant, variables)
    (x,), op, frame, inside = rows.template.operands, rows.template.op, rows.frame, rows.inside
    assert isinstance(op, Argsort)
    length = frame.dim(rows.column.extent, PRODUCT)
    if rows.template.scratch is None:  # there are no elements
        return frame.finish(name, "Sorts nothing.", ["pass"], 0, variant)
    lines = rows.lines(
        "argsort",
        descending=op.descending,
        x=template.computed(x, template.load(x, rows.row, rows.column, padded=False)),
        first=frame.dim(rows.row.position * rows.column.extent * 4),
        second=frame.dim((rows.row.position * 2 + 1) * rows.column.extent * 2),
        one=frame.widened("1"),
        shape=rows.tile.shape(rows.tile.vectors),
        index_type=spelling.type_name(frame.index_type),
        searching=conjunction([*inside, "ahead + stride <= size"]),
        keys=lambda offset, *mask: rows.scratch(f"({offset})", *(mask or inside)),
        origins=lambda offset: rows.scratch(f"({offset} + {length})", *inside),
        epilogue=template.epilogue(rows.tile, "order", DataType.INT64),
    )
    summary = "A stable merge sort: each element finds its place in the merged run by a binary search of the other."
    return frame.finish(name, summary, lines, rows.programs, variant)


def print_suppress(launch: Launch, name: str, settings: Settings, variant: Variant) -> PrintedKernel:
    variables = "threshold limit count label box alive kept first slot present earlier rival hidden best winner"
    rows = _Rows(launch, settings, variant, variables)
    frame, (boxes, labels, threshold, limit) = rows.frame, rows.template.operands
    if rows.template.scratch is None:  # there are no boxes
        return frame.finish(name, "Suppresses nothing.", ["pass"], 0, variant)
    row, length = rows.row.position, rows.column.extent

    def element(operand: Operand, variable: str, mask: str | None, *corner: int) -> str:
        place = frame.alias(S.axis(variable, length), variable)
        offset = operand.at(row, place, *corner)
        pointer = frame.address(operand.slot, offset)
        if place not in S.symbols(offset):  # there is one box, or the operand is broadcast
            pointer = f"{pointer} + tl.zeros_like({variable})"
        return Access(pointer, frame.mask(operand.slot, offset, [mask] if mask else [])).load()

    lines = rows.lines(
        "suppress",
        threshold=rows.tile.access(threshold.slot, threshold.offset).load(),
        limit=rows.tile.access(limit.slot, limit.offset).load(),
        inside=rows.column.inside,
        at_once=_KEPT_AT_ONCE,
        label=lambda variable, mask=None: element(labels, variable, mask),
        corners=lambda variable, mask=None: [element(boxes, variable, mask, corner) for corner in range(4)],
        chosen=lambda slot, *mask: rows.scratch(f"({frame.dim(row * length)} + {slot})", *mask),
        epilogue=template.epilogue(rows.tile, "kept", DataType.BOOL),
    )
    summary = "A program takes a row. Each block of boxes first meets all that are kept so far, and then itself."
    return frame.finish(name, summary, lines, rows.programs, variant)


def _scan_in_chunks(b: Builder, match: Match) -> Value | None:
    """A float product keeps its order, because the product of a chunk may overflow where no running one does."""
    if not isinstance(op := match.op, Scan) or (op.op == "mul" and match.inputs[0].dtype.is_float):
        return None
    (x,), domain = match.inputs, b.context.domain
    (rows, length), (fewest, most) = x.shape, domain.min_max(x.shape[0])
    if fewest >= MANY_ROWS or domain.maximum(length) <= (LONGEST_SCAN if most < MANY_ROWS else LONGEST_ROW):
        return None
    chunk = max(power_of_two(domain.maximum(length)) // _MOST_CHUNKS, LEAST_CHUNK)
    count = S.maximum(length - 1, 0) // chunk  # so a short row has no totals, and their launch no programs
    chunks = b.emit(views.Reshape((rows, count, chunk)), views.narrow(b, x, 1, 0, count * chunk))
    totals = reduce(b, op.op, cast(b, chunks, _running_type(x.dtype)), [2])
    return b.emit(ChunkedScan(op.op, chunk), x, views.reshape(b, totals, (rows, count)))


def _choose_sort(b: Builder, match: Match) -> Value | None:
    """The kernel for short rows cannot select, so their top-k is the start of a sort."""
    if not isinstance(op := match.op, Argsort):
        return None
    if merging.is_worth_merging(op, match.inputs[0], b.context.domain):
        return merging.merge_sort(b, op, match.inputs[0])
    return None if op.count is None else views.narrow(b, b.emit(Argsort(op.descending), *match.inputs), 1, 0, op.count)


TEMPLATES.add(TritonTemplate(variants, print_scan), Scan, ChunkedScan, rule=_scan_in_chunks)
TEMPLATES.add(TritonTemplate(variants, print_argsort), Argsort, rule=_choose_sort)
TEMPLATES.add(TritonTemplate(variants, print_suppress), Suppress)
