"""Prints a matmul's prologue: the statistics of a program's rows first, and then a tile of them at each step of K."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from nox import symbolic as S
from nox.codegen.triton import spelling, template
from nox.codegen.triton.body import TritonBody
from nox.codegen.triton.frame import Definition, Frame, defined
from nox.codegen.triton.generic import Reduction
from nox.codegen.triton.spelling import Text
from nox.codegen.triton.tile import ACROSS, DOWN, Side, Tile, power_of_two
from nox.ir import scalar as K
from nox.ir.kernel import Kernel, ScoreModifier, Store, extent
from nox.ir.scalar import Scalar
from nox.symbolic import Dim, Sym

# Longer rows are read in steps, or they would take registers from the matmul. The loads of several steps overlap.
_HELD_ELEMENTS, _STEP_ELEMENTS, _UNROLLED_STEPS = 4096, 2048, 4


class ComputedTile(NamedTuple):
    code: str
    definitions: list[Definition]  # at each step
    statistics: list[str]  # before the first


def computed_tile(frame: Frame, prologue: ScoreModifier, outer: Sequence[Side], k: Side) -> ComputedTile:
    """`outer` are the sides of the batch and the rows. The tile is zero past the end of K."""
    m, dtype = outer[-1], prologue.value.dtype
    shared = _shared_by_row(frame.kernel, prologue)
    statistics, names = _statistics(frame, prologue, outer, shared)
    step, moved = _placed(frame, prologue, template.index_of(outer), k.position)
    body = TritonBody(Tile(step, *sorted((m, k), key=lambda each: each.lie)))
    body.known.update(zip(map(moved, shared), names))
    value = body.text(moved(prologue.value))
    if k.inside:
        zero = f"tl.zeros_like({k.name}).to({spelling.type_name(dtype)})"
        value = Text(f"tl.where({k.inside}, {value.code}, {zero})")
    if body.tile.sides_of(step.kernel.axes_of(moved(prologue.value))) != body.tile.vectors:
        value = Text(f"tl.broadcast_to({value.code}, {body.tile.shape(body.tile.vectors)})")
    definitions = [(name, code) for name, _, code in (line.partition(" = ") for line in body.lines)]
    return ComputedTile(value.code, definitions, statistics)


def _statistics(
    frame: Frame, prologue: ScoreModifier, outer: Sequence[Side], shared: Sequence[Scalar]
) -> tuple[list[str], list[Text]]:
    """The lines that compute the shared values, and a variable for each that lies as the rows do."""
    m, row_axis, length = outer[-1], prologue.axes[-2], extent(prologue.axes[-1])
    index, column, row = template.index_of(outer), S.axis("column", length), S.axis("row", m.extent)
    has_rows = m.size > 1 and any(row_axis in frame.kernel.axes_of(each) for each in shared)
    part, moved = _placed(frame, prologue, [*index[:-1], row] if has_rows else index, column)
    # All rows lie in the matmul's first tile, which tensor cores make higher than they need.
    height = max(power_of_two(frame.settings.domain.maximum(m.extent)), 2) if has_rows else 1
    assert height <= m.size
    rows = Side(part, "row", [row] if has_rows else [], height, DOWN if has_rows else "")
    whole = power_of_two(S.bounds(length)[1])
    width = whole if whole * height <= _HELD_ELEMENTS else _STEP_ELEMENTS // height
    reduction = Reduction(rows, Side(part, "column", [column], width, ACROSS if has_rows else ""), _UNROLLED_STEPS)
    lines = reduction.keeping(list(map(moved, shared)))
    names = [reduction.body.text(moved(each)) for each in shared]
    for i, each in enumerate(shared if has_rows else ()):
        if any(isinstance(x, K.Reduce) for x in K.walk([each])) or row_axis in frame.kernel.axes_of(each):
            values, names[i] = names[i].code, Text(frame.fresh(f"{names[i].code}_of_{m.name}"))
            lines.append(f"{names[i].code} = nm.picked({values}, {rows.name}, {m.name})")
    return defined(rows.enter() if has_rows else [], lines), names


def _shared_by_row(kernel: Kernel, prologue: ScoreModifier) -> list[Scalar]:
    """The values that are the same all along a row, and that its elements use."""
    shared: dict[Scalar, None] = {}
    pending, seen = [prologue.value], set()
    while pending:
        if (scalar := pending.pop()) in seen or isinstance(scalar, K.Const | K.Index):
            continue
        seen.add(scalar)
        if prologue.axes[-1] in kernel.axes_of(scalar):
            pending += scalar.operands
        else:
            shared[scalar] = None
    return list(shared)


def _placed(
    frame: Frame, prologue: ScoreModifier, rows: Sequence[Dim], column: Sym
) -> tuple[Frame, Callable[[Scalar], Scalar]]:
    """A frame whose kernel is the prologue at this index, and what turns its scalars into those of that kernel."""
    places = dict(zip(prologue.axes, (*rows, column), strict=True))
    moved = K.dim_rewriter(lambda dim: S.substitute(dim, places))
    axes, stores = tuple(S.ordered(S.symbols(*rows))), (Store(0, 0, moved(prologue.value)),)
    return frame.around(
        replace(frame.kernel, rows=axes, columns=(column,), stores=stores, lookups=(), template=None)
    ), moved
