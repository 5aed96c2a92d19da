"""Scans the rows that an attention would skip, in a launch before it.

A hidden value counts if it is NaN or infinite, since its weight of 0 then gives NaN. Under a mask that is added, so
does a hidden key that is NaN or huge. Each block of queries would read all that it saves if it looked for those itself.
So one pass leaves a few flags for each head, and a head with a flag skips nothing.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce

from msgspec import structs

from nox import symbolic as S
from nox.codegen.attention_masks import LARGEST_ELEMENT
from nox.codegen.triton.frame import Frame
from nox.codegen.triton.tile import Side, Tile, power_of_two
from nox.dtypes import DataType
from nox.ir import scalar as K
from nox.ir.kernel import Kernel, Operand, Slot, Store, extent, flattened
from nox.ir.scalar import Scalar
from nox.runtime.program import Buffer, Launch
from nox.symbolic import Dim, Shape, Sym

_FLAG = DataType.INT32
_FLAGGED_ELEMENTS = 4096  # for each flag, up to the most flags of a head
_FEWEST_FLAGS, _MOST_FLAGS = 4, 64


@dataclass(frozen=True)
class Scan:
    """Of the operands' matrices at `head`, from the row `first` on. They have equally many rows."""

    operands: tuple[Operand, ...]
    head: Shape
    first: Dim = 0

    def before(self, launch: Launch) -> tuple[Launch, Launch]:
        """The scan's own launch, and the attention's with a slot for the flags."""
        numel = launch.on_host(S.product(map(extent, self._axes)))
        flags, kernel = Buffer("flags", "temporary", _FLAG, launch.device, numel), launch.kernel
        buffers = (*(launch.buffers[each.slot] for each in self.operands), flags)
        own = structs.replace(launch, kernel=self._kernel(kernel.dims), buffers=buffers, label="attention_scan")
        assert kernel.template
        form = replace(kernel.template, flags=len(kernel.slots))
        kernel = replace(kernel, template=form, slots=(*kernel.slots, Slot(_FLAG)))
        return own, structs.replace(launch, kernel=kernel, buffers=(*launch.buffers, flags))

    def is_flagged(self, frame: Frame) -> tuple[list[str], str]:
        """In the attention's kernel: the lines that it needs, and the condition for its head."""
        assert frame.kernel.template and frame.kernel.template.flags is not None, "the launch has no scan"
        side = Side(frame, "flag", self._axes[-1:], self._count)
        flags = Tile(frame, side).access(frame.kernel.template.flags, flattened(self._axes)).load()
        return [f"{variable} = {value}" for variable, value in side.enter()], f"(tl.max({flags}) > 0)"

    @cached_property
    def _rows(self) -> Dim:
        return self.operands[0].shape[-2] - self.first

    @cached_property
    def _width(self) -> Dim:
        return reduce(S.maximum, (each.shape[-1] for each in self.operands))

    @cached_property
    def _count(self) -> int:
        wanted = power_of_two(S.bounds(self._rows * self._width)[1] // _FLAGGED_ELEMENTS)
        return min(max(wanted, _FEWEST_FLAGS), _MOST_FLAGS)

    @cached_property
    def _axes(self) -> tuple[Sym, ...]:
        """Those of the flags. Heads that share their matrices share their flags, unless there may be no such head."""
        moving = S.symbols(*(each.at(*self.head, 0, 0) for each in self.operands))
        stack = [axis for dim in self.head for axis in S.ordered(S.symbols(dim)) if axis.kind == "axis"]
        kept = (axis for axis in stack if axis in moving or not S.at_most(1, extent(axis)))
        return (*kept, S.axis("flag", self._count))

    def _kernel(self, dims: tuple[Sym, ...]) -> Kernel:
        turn, column = S.axis("turn", S.ceildiv(self._rows, self._count)), S.axis("column", self._width)
        row = self.first + turn * self._count + self._axes[-1]

        def is_extreme(slot: int, operand: Operand) -> Scalar:
            inside = S.lt(row, operand.shape[-2]) * S.lt(column, operand.shape[-1])
            element = K.cast(K.Load(operand.dtype, slot, operand.at(*self.head, row, column), inside), DataType.FLOAT32)
            is_moderate = K.apply("lt", K.apply("abs", element), K.const(LARGEST_ELEMENT, DataType.FLOAT32))
            return K.apply("and", K.index(inside, DataType.BOOL), K.apply("not", is_moderate))

        found = reduce(partial(K.apply, "or"), (is_extreme(*each) for each in enumerate(self.operands)))
        store = Store(len(self.operands), flattened(self._axes), K.Reduce(_FLAG, "max", K.cast(found, _FLAG)))
        slots = (*(Slot(each.dtype) for each in self.operands), Slot(_FLAG, written=True))
        return Kernel(self._axes, (turn, column), (store,), (), slots, dims)
