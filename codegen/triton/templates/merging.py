"""Sorts long rows, or selects their best elements, with many programs: a merge sort whose passes are launches.

A pass merges many runs at once. Each element counts those that precede it, by a binary search of every run, and goes to
that place. Top-k keeps only the first k of each run, so its later passes have little to do.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from nox import symbolic as S
from nox.codegen.triton import template
from nox.codegen.triton.body import loaded
from nox.codegen.triton.frame import Frame
from nox.codegen.triton.printer import TEMPLATES, TritonTemplate
from nox.codegen.triton.schedule import coarsening
from nox.codegen.triton.spec import PrintedKernel, Settings, Variant
from nox.codegen.triton.tile import ACROSS, Access, Tile, power_of_two, spread
from nox.dtypes import DataType
from nox.ir.graph import TensorType, Value
from nox.ir.kernel import Kernel, Operand, extent
from nox.ops.builder import Builder
from nox.ops.elementwise import cast
from nox.ops.ordering import Argsort
from nox.ops.primitive import Templated
from nox.passes.split_reductions import MANY_ROWS
from nox.runtime.program import Launch
from nox.symbolic import Dim, Shape
from nox.symbolic.domain import Domain
from nox.symbolic.printer import PRODUCT, SUM

LONGEST_UNMERGED = 2048  # a row that one program sorts
_LONGEST_MERGED = 2**29  # the lanes past the end of a row reach three times its length, in 32 bits
_FIRST_WAYS_LOG2, _WAYS_LOG2 = 7, 5  # the first pass needs no search, so it can afford more ways


@dataclass(frozen=True)
class MergeRuns(Templated):
    """Merges each `ways` consecutive runs of the rows `[rows, length]`, stably, and keeps the first `kept` elements.

    Runs are sorted, and only the last of a row may be shorter. The first pass takes the values, as runs of
    one. Later ones take the two results of the pass before: the int32 positions that the elements came from, and their
    keys. The last pass gives no keys.
    """

    descending: bool
    run_length: Dim
    ways: int
    kept: Dim
    length: Dim  # of the results
    is_last: bool

    @property
    def label(self) -> str:
        return "merge"

    def infer(self, *inputs: TensorType) -> TensorType:
        return inputs[0].with_dtype(DataType.INT32).with_shape((inputs[0].shape[0], self.length))

    def infer_all(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        origins = self.infer(*inputs)
        keys = origins.with_dtype(DataType.INT64 if inputs[-1].dtype.itemsize == 8 else DataType.INT32)
        return (origins,) if self.is_last else (origins, keys)

    def accepts(self, operand: int, shape: Shape, strides: Sequence[Dim | None]) -> bool:
        return True


def is_worth_merging(op: Argsort, x: Value, domain: Domain) -> bool:
    """Merging compares more often, so whole rows that always fill the GPU keep a program each."""
    rows, length = x.shape
    if op.count is None and domain.min_max(rows)[0] >= MANY_ROWS:
        return False
    return LONGEST_UNMERGED < domain.maximum(length) <= _LONGEST_MERGED


def merge_sort(b: Builder, op: Argsort, x: Value) -> Value:
    length, span = x.shape[1], 1
    passes = _ways_of_passes(b.context.domain.maximum(length))

    def kept(size: Dim) -> Dim:
        return size if op.count is None else S.minimum(op.count, size)

    operands: Sequence[Value] = [x]
    for index, ways in enumerate(passes):
        run, span, is_last = S.maximum(kept(span), 1), span * ways, index == len(passes) - 1
        if op.count is None:
            total = length
        else:
            total = op.count if is_last else length // span * kept(span) + kept(length % span)
        operands = b.emit_all(MergeRuns(op.descending, run, ways, kept(span), total, is_last), operands)
    return cast(b, operands[0], DataType.INT64)


def _ways_of_passes(length: int) -> list[int]:
    """Powers of two whose product covers the length: as few as may be, and after the first as equal."""
    doublings = max((length - 1).bit_length() - _FIRST_WAYS_LOG2, 1)
    count = -(-doublings // _WAYS_LOG2)
    return [1 << _FIRST_WAYS_LOG2, *(1 << (doublings + index) // count for index in range(count))]


def variants(kernel: Kernel, settings: Settings) -> list[Variant]:
    """Tiles of (runs, elements). Neighbouring elements probe neighbouring places, so they lie across a warp."""
    assert kernel.template and isinstance(kernel.template.op, MergeRuns)
    op, (rows, length) = kernel.template.op, kernel.template.operands[0].shape
    most = max(power_of_two(settings.domain.maximum(op.run_length * op.ways)), 2)
    points = 4096 if len(kernel.template.operands) == 1 else 1024
    if settings.interpreted:
        points *= coarsening(settings.domain.maximum(rows * length) * op.ways * 8 // points)
    sizes = dict.fromkeys(min(each // op.ways, most) for each in (points, points // 2, points * 2))
    return [Variant((op.ways, size), 4) for size in sizes]


def print_merge(launch: Launch, name: str, settings: Settings, variant: Variant) -> PrintedKernel:
    kernel, form = launch.kernel, launch.kernel.template
    assert form and isinstance(form.op, MergeRuns)
    variables = "row group member i j begin inside key other size ahead left half at probe rival precedes place origin"
    op, frame, (*origins, keys) = form.op, Frame(launch, settings, variables.split()), form.operands
    length, together = keys.shape[1], op.run_length * op.ways
    row = template.side(frame, "row", kernel.rows[0], 1)
    group = template.side(frame, "group", S.axis("group", S.ceildiv(length, together)), 1)
    member = template.side(frame, "member", S.axis("member", S.minimum(together, length)), variant.tile[1], ACROSS)
    programs, definitions = spread(frame, [row, group, member])
    # The epilogue runs at the place that an element has found, so its side is never entered.
    found = template.side(frame, "i", kernel.rows[1], variant.tile[1], ACROSS)
    found.inside = "inside"

    def element(operand: Operand, variable: str, mask: str) -> str:
        place = frame.alias(S.axis(variable, length), variable)
        offset = operand.at(row.position, place)
        pointer = frame.address(operand.slot, offset)
        if place not in S.symbols(offset):  # the operand is broadcast
            pointer = f"{pointer} + tl.zeros_like({variable})"
        load = Access(pointer, frame.mask(operand.slot, offset, [mask])).load()
        return template.computed(operand, loaded(load, operand.dtype).code)

    def key(variable: str, mask: str) -> str:
        if origins:
            return element(keys, variable, mask)
        return f"{'~' if op.descending else ''}nm.sort_key({element(keys, variable, mask)})"

    tile, place = Tile(frame, row, found), row.position * extent(kernel.rows[1]) + found.position
    lines = template.lines_of(
        "merge",
        definitions,
        begin=frame.dim(group.position * together),
        length=frame.dim(length, PRODUCT),
        member_inside=member.inside,
        ways=op.ways,
        run=frame.dim(op.run_length, PRODUCT),
        searches=op.run_length != 1,
        whole_run=frame.widened(frame.dim(op.run_length)),
        shape=list(variant.tile),
        index_type=f"tl.{frame.index_type}",
        key=key,
        origin=element(origins[0], "j", "inside") if origins else "j.to(tl.int32)",
        kept=frame.dim(op.kept, SUM),
        merged_begin=frame.dim(group.position * op.kept),
        stores=[tile.access(slot, place, along=[found.position]).store("key") for slot in form.others],
        epilogue=template.epilogue(tile, "origin", DataType.INT32),
    )
    summary = f"Merges {op.ways} runs at a time. An element's place is the number of those that precede it."
    return frame.finish(name, summary, lines, programs * S.ge(found.extent, 1), variant)


TEMPLATES.add(TritonTemplate(variants, print_merge), MergeRuns)
