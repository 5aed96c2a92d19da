"""What the hand-scheduled C kernels share: their operands' addresses, and the code that is fused into them."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from nox import symbolic as S
from nox.codegen.c import spelling
from nox.codegen.c.body import CBody, Scope
from nox.codegen.c.toolchain import Architecture
from nox.codegen.render import indented
from nox.dtypes import DataType
from nox.ir import scalar as K
from nox.ir.kernel import Kernel, Operand, Template, extent
from nox.symbolic import Dim, Sym
from nox.symbolic.printer import PRIMARY, PRODUCT

_SHORTEST_RUN = 4


@dataclass(frozen=True)
class Filler:
    body: CBody
    template: Template
    architecture: Architecture

    @property
    def stack(self) -> tuple[Dim, ...]:
        """The index of one matrix in the stack."""
        return tuple(0 if axis.limit == 0 else axis for axis in self.body.kernel.rows[:-2])

    def batch(self, position: str) -> list[str]:
        """Gives the leading axes their values from a matrix's position in the stack."""
        axes = [axis for axis in self.stack if isinstance(axis, Sym)]
        extents = [extent(axis) for axis in axes]
        digits = S.unflatten(S.axis(f"({position})", S.product(extents)), extents)
        return [f"const int64_t {axis.name} = {self.body.dim(digit)};" for axis, digit in zip(axes, digits)]

    def pointer(self, operand: Operand, *index: Dim, reach: Dim = 1) -> str:
        """The address of an element, from which the kernel goes on for `reach` elements."""
        name, offset = self.body.slots[operand.slot], operand.at(*index)
        if self.body.debug:
            return f"{name} + nox_checked_span({self.body.dim(offset)}, {self.body.dim(reach)}, {name}_size)"
        return name if offset == 0 else f"{name} + {self.body.dim(offset, PRODUCT)}"

    def row_or_zeros(self, operand: Operand, *index: Dim) -> str:
        """The address of a row along the last axis, which may be padding."""
        if operand.exists_at(*index) != 1:
            length = max(S.bounds(operand.shape[-1])[1], 1)
            self.body.line(f"static const {spelling.storage_type(operand.dtype)} zeros[{length}] = {{0}};")
        return self.row_or(operand, index, "zeros")

    def row_or(self, operand: Operand, index: Sequence[Dim], padding: str) -> str:
        exists, row = operand.exists_at(*index), self.pointer(operand, *index, reach=operand.shape[-1])
        return row if exists == 1 else f"{self.body.dim.condition(exists, PRIMARY)} ? {row} : {padding}"

    def element(self, operand: Operand, *index: Dim) -> str:
        """An element in its compute type."""
        text = self.body.element(operand.slot, operand.at(*index))
        return (
            text
            if operand.dtype is operand.dtype.compute
            else spelling.conversion(text, operand.dtype, DataType.FLOAT32)
        )

    def store(self, begin: str, end: str, result: str, ordered: bool = False) -> str:
        """The epilogue for a run of the last axis, where the other axes have their values."""
        kernel = self.body.kernel
        if not ordered and (period := _period(kernel)):
            return self._store_in_runs(period, begin, end, result)
        return self._store((begin, end), result, ordered)

    def store_across(self, begin: str, end: str, result: str) -> str:
        """The same for a run of the axis before the last."""
        return self._store((begin, end), result, along=-2)

    def _store(self, span: tuple[str, str], result: str, ordered: bool = False, along: int = -1) -> str:
        kernel = self.body.kernel
        hole = next((s for s in kernel.scalars if isinstance(s, K.Hole) and s.name == "result"), None)
        return self.spliced(
            kernel.rows, kernel.rows[along], span, hole, result, lambda: self.body.stores(kernel.stores), ordered
        )

    def _store_in_runs(self, period: int, begin: str, end: str, result: str) -> str:
        """Cuts the last axis where its indices jump, as between heads or pixels, so that each run is contiguous."""
        kernel = self.body.kernel
        column = kernel.rows[-1]
        run, place = S.axis("run", S.ceildiv(extent(column), period)), S.axis("in_run", period)
        split = kernel.map_dims(lambda dim: S.substitute(dim, {column: run * period + place}))
        body = CBody(replace(split, rows=(*kernel.rows[:-1], run, place)), self.body.debug)
        span = f"nox_max({begin} - run * {period}, 0)", f"nox_min({end} - run * {period}, {period})"
        result = re.sub(rf"\b{column.name}\b", f"(run * {period} + in_run)", result)
        lines = replace(self, body=body)._store(span, result).splitlines()
        header = f"for (int64_t run = {begin} / {period}; run * {period} < {end}; run++) {{"
        return "\n".join([header, *indented(lines), "}"])

    def spliced(
        self,
        axes: Sequence[Sym],
        inner: Sym,
        span: tuple[str, str],
        hole: K.Hole | None,
        value: str,
        finish: Callable[[], None],
        ordered: bool = False,
    ) -> str:
        body = self.body
        outer, body.scopes = body.scopes, [Scope(frozenset(axes) - {inner})]
        with body.loop(inner, *span, pragma=None if ordered else "omp simd") as scope:
            if hole is not None:
                body.line(f"const {spelling.value_type(hole.dtype)} {hole.name} = {value};")
                scope.names[hole] = hole.name
            finish()
        text, body.scopes = "\n".join(body.scopes[0].lines), outer
        return text


def _period(kernel: Kernel) -> int | None:
    """The length of the runs along the last axis within which no division of it changes, if it has any."""
    column = kernel.rows[-1]
    calls = (call for dim in kernel.index_expressions() for call in S.calls(dim))
    divisors = [call.args[1] for call in calls if call.kind in ("div", "mod") and call.args[0] is column]
    period = math.gcd(*(divisor for divisor in divisors if isinstance(divisor, int)))
    return period if period >= _SHORTEST_RUN and S.exact_quotient(extent(column), period) is not None else None
