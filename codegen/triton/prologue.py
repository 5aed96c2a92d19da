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

_HELD_ELEMENTS = 4096  # of the rows at a time; more would take registers from the matmul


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
    index, column = template.index_of(outer), S.axis("column", length)
    has_rows = m.size > 1 and any(row_axis in frame.kernel.axes_of(each) for each in shared)
    if has_rows:
        index[-1] = S.axis("row", m.extent)
    part, moved = _placed(frame, prologue, index, column)
    rows = Side(part, "row", [S.axis("row", m.extent)], m.size, DOWN) if has_rows else Side(part, "row", [], 1)
    width = min(power_of_two(S.bounds(length)[1]), _HELD_ELEMENTS // rows.size)
    reduction = Reduction(rows, Side(part, "column", [column], width, ACROSS if has_rows else ""))
    lines = reduction.keeping(list(map(moved, shared)))
    names = [reduction.body.text(moved(each)) for each in shared]
    for i, each in enumerate(shared):
        is_spread = any(isinstance(x, K.Reduce) for x in K.walk([each])) or row_axis in frame.kernel.axes_of(each)
        if has_rows and m.lie == ACROSS and is_spread:
            lines.append(f"{(across := frame.fresh(f'{names[i].code}_across'))} = tl.trans({names[i].code})")
            names[i] = Text(across)
    return defined(rows.enter(m.start) if has_rows else [], lines), names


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
