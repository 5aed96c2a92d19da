"""Chooses how each value would lie in memory, and copies the operands that a template cannot use where they lie.

A layout follows the data: what is computed from a channels-last tensor is channels-last, so nothing is transposed
between two convs. `Copy` is the only way to force one, and fusion usually merges it into the producer.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

from nox import symbolic as S
from nox.ir.graph import Function, Value
from nox.ir.kernel import strides_of
from nox.ops.builder import Builder
from nox.ops.elementwise import Copy, uniform
from nox.ops.indexing import Pad
from nox.ops.primitive import Order, Primitive, Templated, ViewPrimitive, is_dense
from nox.ops.views import Reshape
from nox.ops.widen import folded
from nox.passes.rewrite import Match, rewrite
from nox.symbolic import Dim, Shape, Sym

_MAX_DIGIT_DEPTH = 4


@dataclass(frozen=True)
class Address:
    """Where the elements of a view lie in the storage of `base`, as expressions over one axis for each dim."""

    base: Value
    axes: tuple[Sym, ...]
    offset: Dim
    mask: Dim

    @property
    def strides(self) -> tuple[Dim | None, ...]:
        return strides_of(self.offset, self.axes)


def choose_layouts(function: Function) -> Function:
    """This must be the last pass that emits nodes, because a later one would fold its copies of literals."""
    return rewrite(function, Layouts().rule)


def is_intricate(view: ViewPrimitive, index: Shape) -> bool:
    """Whether to stop looking through views. Each reshape of a transpose can multiply the length of an index."""
    return isinstance(view, Reshape) and max(map(_digit_depth, index), default=0) >= _MAX_DIGIT_DEPTH


def _digit_depth(dim: Dim) -> int:
    """How many divisions of loop axes lie inside one another."""
    calls = (x for x in S.atoms(dim) if isinstance(x, S.CallAtom) and any(sym.kind == "axis" for sym in x.symbols))
    return max((max(map(_digit_depth, x.args)) + (x.kind in ("div", "mod")) for x in calls), default=0)


class Layouts:
    """The layout of every value, worked out on demand."""

    def __init__(self) -> None:
        self._preferred: dict[Value, Order | None] = {}
        self.address = cache(self._address)

    def order(self, value: Value) -> Order:
        """The axes of a value's storage, outermost first."""
        pending = [value]
        while pending:
            top = pending[-1]
            op = top.made_by(Primitive)
            if op is None or (top.producer and top is not top.producer.output):
                self._preferred.setdefault(top, None if top.is_literal else tuple(range(top.rank)))
            elif top not in self._preferred:
                if unknown := [operand for operand in top.operands if operand not in self._preferred]:
                    pending += unknown
                    continue
                orders = [self._preferred[operand] for operand in top.operands]
                self._preferred[top] = op.memory_order([operand.type for operand in top.operands], orders)
            pending.pop()
        return self._preferred[value] or tuple(range(value.rank))

    def strides(self, value: Value) -> Shape:
        return S.dense_strides(value.shape, self.order(value))

    def _address(self, value: Value, padding: float | None = None) -> Address:
        """Follows views down to a value that can have storage, and pads too if they fill with `padding`."""
        axes = tuple(S.axis(f"o{i}", n) for i, n in enumerate(value.shape))
        index: Shape = tuple(0 if n == 1 else axis for axis, n in zip(axes, value.shape))
        mask: Dim = 1
        while True:
            if (view := value.made_by(ViewPrimitive)) and not is_intricate(view, index):
                index = view.source_index(index, value.operands[0].shape)
            elif padding is not None and (pad := value.made_by(Pad)) and uniform(value.operands[1]) == padding:
                moved, inside = pad.source_index(index, value.operands[0].shape)
                if axes[-1] in S.symbols(inside):
                    break
                index, mask = moved, mask * inside
            else:
                break
            value = value.operands[0]
        return Address(value, axes, S.dot(index, self.strides(value)), mask)

    def rule(self, b: Builder, match: Match) -> Value | Sequence[Value] | None:
        """Drops a needless copy, and copies each operand that a node, or the host, cannot use where it lies."""
        op, inputs = match.op, match.inputs
        if isinstance(op, Copy) and self._suits(None, 0, inputs[0]):
            return inputs[0]
        if not op.addresses_operands:
            return None
        inputs = [folded(b, x, behind_any_view=True) for x in inputs]  # or each call would widen all of it
        template = op if isinstance(op, Templated) else None
        count = template.addressed(len(inputs)) if template else len(inputs)
        usable = [x if i >= count or self._suits(template, i, x) else _copy(b, x) for i, x in enumerate(inputs)]
        return match.keep(b, usable)

    def _suits(self, op: Templated | None, operand: int, value: Value) -> bool:
        address = self.address(value, op.padding(operand) if op else None)
        if address.base.constant is None and address.base.contents is not None:  # host integers lie in no buffer
            return False
        return op.accepts(operand, value.shape, address.strides) if op else is_dense(value.shape, address.strides)


def _copy(b: Builder, value: Value) -> Value:
    copy = b.emit(Copy(), value)
    return copy if copy.constant is not None or copy.producer else b.append(Copy(), [value], [value.type])[0]
