"""Prints fused kernels that have no template: maps, transposes, scatters and reductions.

Variance is taken about the mean, in a sweep of its own. In a reduction of strided elements, each thread loops over a
short window, and threads share a long one.
"""

from __future__ import annotations

from collections.abc import Sequence

from nox import symbolic as S
from nox.codegen.render import indented
from nox.codegen.triton import schedule, spelling
from nox.codegen.triton.body import TritonBody, needs, store_roots
from nox.codegen.triton.frame import Frame, defined
from nox.codegen.triton.spec import PrintedKernel, Settings, Variant
from nox.codegen.triton.spelling import Text
from nox.codegen.triton.tile import ACROSS, DOWN, Side, Tile, spread
from nox.ir import scalar as K
from nox.ir.kernel import extent, flattened
from nox.ir.scalar import Scalar
from nox.ir.scalar_ops import identity
from nox.runtime.program import Launch
from nox.symbolic import Sym
from nox.utils.named import counted


def print_generic(launch: Launch, name: str, settings: Settings, variant: Variant) -> PrintedKernel:
    kernel, frame, size = launch.kernel, Frame(launch, settings), variant.tile[0]
    lies = (DOWN, ACROSS) if len(variant.tile) == 2 and min(variant.tile) > 1 else ("", "")
    if (ordered := schedule.ordered_axes(kernel)) is not None:
        sides = [Side(frame, "i", [axis for axis in kernel.rows if axis not in ordered], size)]
        # An update must see the one before it, whichever thread made that.
        lines = _nested(frame, ordered, [*_stores(Tile(frame, *sides)), "tl.debug_barrier()"])
        summary = "Merges updates in order where they may meet, as no atomic does this."
    elif kernel.columns:
        inner, group = schedule.contiguous_row(kernel, settings), schedule.group_of(kernel)
        sides = [Side(frame, "i", sorted(kernel.rows, key=lambda axis: axis is inner), size, lies[0])]
        alignment = (group, schedule.row_origin(kernel, settings)) if inner is None else (1, 0)
        reduction = Reduction(sides[0], Side(frame, "j", kernel.columns, variant.tile[1], lies[1], *alignment))
        lines, summary = reduction.lines(), reduction.summary()
    elif (count := schedule.divided_at(kernel, settings)) is not None:
        parts = zip("ij", (kernel.rows[:count], kernel.rows[count:]), variant.tile, lies)
        sides = [Side(frame, *part) for part in parts]
        lines = _stores(Tile(frame, *sides))
        summary = f"A program takes {size} by {variant.tile[1]} elements."
    else:
        sides = [Side(frame, "i", kernel.rows, size, group=schedule.group_of(kernel))]
        lines, summary = _stores(Tile(frame, *sides)), f"A program takes {counted(size, 'element')}."
    programs, definitions = spread(frame, sides)
    return frame.finish(name, summary, defined(definitions, lines), programs, variant)


def _stores(tile: Tile) -> list[str]:
    body = TritonBody(tile)
    body.store(tile.frame.kernel.stores)
    return body.lines


def _nested(frame: Frame, axes: Sequence[Sym], lines: list[str]) -> list[str]:
    """A plain loop for each axis."""
    for axis in reversed(axes):
        name = frame.name(axis)
        counter = frame.variable(("counter", axis), f"{name}_count") if frame.is_wide else name
        widening = [(name, frame.widened(counter))] if frame.is_wide else []
        lines = [f"for {counter} in nm.steps({frame.dim(extent(axis))}):", *indented(defined(widening, lines))]
    return lines


class Reduction:
    """A row that fits the tile is read once. A longer one is swept once for each reduction that needs another."""

    def __init__(self, rows: Side, columns: Side, unrolled: int = 1) -> None:
        self.frame, self.kernel, self.rows, self.columns = rows.frame, rows.frame.kernel, rows, columns
        self.tile, self.unrolled = Tile(self.frame, rows, columns), unrolled
        self.body = TritonBody(self.tile)
        self.is_held = 1 < columns.size >= self.frame.settings.domain.maximum(columns.reach)

    def summary(self) -> str:
        way = "whole and in registers" if self.is_held else f"{counted(self.columns.size, 'column')} at a time"
        return f"A program takes {counted(self.rows.size, 'row')}, {way}."

    def lines(self) -> list[str]:
        kernel, body = self.kernel, self.body
        self._reduce()
        if self.is_held:
            body.store(kernel.stores)
            return defined(self.columns.enter(), body.lines)
        wide = [store for store in kernel.stores if self._varies(kernel.axes_of(store))]
        if wide:
            inner = self._open(store_roots(kernel, wide))
            inner.store(wide)
            body.lines += self._loop(inner.lines)
        body.store([store for store in kernel.stores if store not in wide])
        return body.lines

    def keeping(self, values: Sequence[Scalar]) -> list[str]:
        """The lines that put these values of each row into variables, and store nothing."""
        self._reduce()
        for value in values:
            self.body.compute([value])
            self.body.keep(value)
        return defined(self.columns.enter() if self.is_held else [], self.body.lines)

    def _reduce(self) -> None:
        kernel, body = self.kernel, self.body
        pending = [scalar for scalar in kernel.scalars if isinstance(scalar, K.Reduce)]
        if self.is_held:
            for reduce in pending:
                body.supply(reduce, self._across(reduce, self._term(body, reduce)))
            return
        while pending:
            ready = [each for each in pending if set(pending).isdisjoint(needs(kernel, [each.body], body.known))]
            pairs = {each: peak for each in pending if (peak := _peak_of(each)) in ready and self.columns.size > 1}
            self._sweep([each for each in ready if each not in pairs.values()], pairs)
            pending = [each for each in pending if each not in body.known]

    def _sweep(self, reductions: Sequence[K.Reduce], softmaxes: dict[K.Reduce, K.Reduce]) -> None:
        """One loop over the row. Each lane keeps its own partial result, and the lanes are combined afterwards."""
        body, everything = self.body, self.tile.shape(self.tile.vectors)
        inner = self._open([each.body for each in (*reductions, *softmaxes.values())])
        partials = {each: self.frame.fresh(f"{body.variable(each)}_so_far") for each in (*reductions, *softmaxes)}
        for each, partial in partials.items():
            start = spelling.literal(identity(each.op, each.dtype), each.dtype)
            body.lines.append(f"{partial} = tl.full({everything}, {start}, {spelling.type_name(each.dtype)})")
        for each in reductions:
            step = self._step(inner, each, Text(partials[each]))
            inner.lines.append(f"{partials[each]} = {step.code}")
        for total, peak in softmaxes.items():
            self._softmax_step(inner, partials[total], peak)
        body.lines += self._loop(inner.lines)
        for each in reductions:
            body.supply(each, self._across(each, Text(partials[each])))
        for total, peak in softmaxes.items():
            body.supply(peak, Text(body.variable(peak)))
            # A row that is all -inf has exp(-inf - -inf) for its terms.
            tests = [f'{body.variable(peak)} == float("-inf")', *self.frame.conditions(S.ge(self.columns.extent, 1))]
            undefined = " & ".join(f"({test})" for test in tests) if len(tests) > 1 else tests[0]
            sums = self._across(total, Text(partials[total])).code
            body.supply(total, Text(f'tl.where({undefined}, float("nan"), {sums})'))

    def _step(self, inner: TritonBody, reduce: K.Reduce, partial: Text) -> Text:
        """The partial result with one more term. A product is added without being rounded first."""
        term = reduce.body
        if reduce.op != "add" or not K.is_product(term) or term in inner.known:
            return spelling.apply(reduce.op, reduce.dtype, [partial, self._term(inner, reduce, spread=False)])
        step = spelling.apply("fma", reduce.dtype, [*map(inner.text, term.args), partial])
        inside = self.columns.inside
        return spelling.apply("where", reduce.dtype, [Text(inside), step, partial]) if inside else step

    def _softmax_step(self, inner: TritonBody, total: str, peak: K.Reduce) -> None:
        """Online softmax: the sum of `exp(x - peak)` is rescaled whenever the running maximum rises."""
        name, (term, higher, shift) = inner.variable(peak), map(self.frame.fresh, ("term", "higher", "shift"))
        shape = self.tile.shape([self.rows]) if self.rows.size > 1 else "()"
        self.body.lines.append(f'{name} = tl.full({shape}, float("-inf"), {spelling.type_name(peak.dtype)})')
        value = self._term(inner, peak).code
        inner.lines += [
            f"{term} = {value}",
            f"{higher} = nm.maximum({name}, {self._across(peak, Text(term)).code})",
            f'{shift} = tl.where({higher} == float("-inf"), 0.0, {higher})',
            f"{total} = {total} * nm.exp({name} - {shift}) + nm.exp({term} - {shift})",
            f"{name} = {higher}",
        ]

    def _open(self, roots: Sequence[Scalar]) -> TritonBody:
        """The scope of a loop that computes the roots, after all that is the same in each of its steps."""
        wanted = needs(self.kernel, roots, self.body.known)
        steady = [scalar for scalar in wanted if not self._varies(self.kernel.axes_of(scalar))]
        self.body.compute(steady)
        used_inside = {operand for scalar in wanted if scalar not in steady for operand in scalar.operands}
        for scalar in steady:
            if scalar in used_inside:
                self.body.keep(scalar)
        return TritonBody(self.tile, outer=self.body)

    def _loop(self, lines: list[str]) -> list[str]:
        columns = self.columns
        if columns.size == 1:
            flat = flattened(columns.axes)
            position = [(columns.name, self.frame.dim(flat))] if len(columns.axes) > 1 else []
            return _nested(self.frame, columns.axes, defined(position, lines))
        start = self.frame.variable("start", "start")
        steps = f"0, {self.frame.dim(columns.reach)}, {columns.size}"
        if self.unrolled > 1:
            head = f"for {start} in tl.range({steps}, loop_unroll_factor={self.unrolled}):"
        else:
            head = f"for {start} in range({steps}):"
        return [head, *indented(defined(columns.enter(self.frame.widened(start)), lines))]

    def _term(self, body: TritonBody, reduce: K.Reduce, spread: bool = True) -> Text:
        """What the reduction takes in, which is neutral past the end of the row. `spread` makes it fill the tile."""
        term, sides = body.text(reduce.body), self.tile.sides_of(self.kernel.axes_of(reduce.body))
        if self.columns.inside:
            neutral = identity(reduce.op, reduce.dtype)
            term = spelling.apply("where", reduce.dtype, [Text(self.columns.inside), term, neutral])
            sides = [side for side in self.tile.vectors if side in sides or side is self.columns]
        if spread and sides != self.tile.vectors:
            return Text(f"tl.broadcast_to({term.code}, {self.tile.shape(self.tile.vectors)})")
        return term

    def _across(self, reduce: K.Reduce, lanes: Text) -> Text:
        if self.columns.size == 1:
            return lanes
        return spelling.reduce(reduce.op, reduce.dtype, lanes, len(self.tile.vectors))

    def _varies(self, axes: frozenset[Sym]) -> bool:
        return not axes.isdisjoint(self.kernel.columns)


def _peak_of(total: K.Reduce) -> K.Reduce | None:
    """The maximum of `x`, if this is the sum of `exp(x - maximum)`."""
    match total:
        case K.Reduce(op="add", body=K.Apply(op="exp", args=(K.Apply(op="sub", args=(x, K.Reduce() as peak)),))):
            return peak if peak.op == "max" and peak.body is x else None
    return None
