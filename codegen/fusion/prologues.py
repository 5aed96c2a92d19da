"""Finds the norms that a matmul of few rows computes as its prologue, in each of its programs.

A norm is any reduction over K with cheap elementwise steps around it. Reading a few rows again takes less time than a
launch, but the work grows with the rows, so a matmul that may have many reads its operand from memory.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cached_property

from nox import symbolic as S
from nox.codegen.fusion.group import Demand, Fuser, Group, Site, all_axes
from nox.dtypes import DataType
from nox.ir import scalar as K
from nox.ir.graph import Node, Region, Value
from nox.ir.kernel import ScoreModifier
from nox.ir.scalar import Scalar
from nox.ir.scalar_ops import SCALAR_OPS
from nox.ir.users import Users
from nox.ops.elementwise import Cast, Copy, Map, unbroadcast
from nox.ops.primitive import Order, Templated, ViewPrimitive
from nox.ops.reduction import Reduce
from nox.symbolic import Shape

MOST_ROWS = 8
LONGEST_ROW = 16384
_MOST_NODES = 64
_MOST_REDUCTIONS = 3
_MOST_COST = 20  # in additions for each element, which leaves out a softmax


@dataclass(frozen=True)
class Prologue:
    computation: ScoreModifier
    nodes: Collection[Node]
    loaded: Collection[Value]


class Prologues:
    def __init__(self, fuser: Fuser, body: Region, stored: Collection[Value], epilogues: Collection[Value]) -> None:
        """`epilogues` are the values that a template could compute and store."""
        self._fuser, self._body, self._stored, self._epilogues = fuser, body, stored, epilogues

    @cached_property
    def _users(self) -> Users:
        return Users(self._body)

    def of(self, node: Node, op: Templated, region: Region) -> Prologue | None:
        """How the template computes its first operand, if it should."""
        if not op.takes_prologue:
            return None
        x = node.inputs[0]
        length = x.shape[-1]
        if not (isinstance(length, int) and 1 < length <= LONGEST_ROW and S.at_most(x.type.numel, MOST_ROWS * length)):
            return None
        members = self._members(node, length)
        axes, index = all_axes("h", x.shape)
        trial, group = _Trial(self._fuser, members), Group(node, region, 0, axes[:-1], columns=axes[-1:])
        value = K.cast(_RowSite(trial, group, node).read(0, index), x.dtype)
        reductions = sum(isinstance(scalar, K.Reduce) for scalar in K.walk([value]))
        if trial.leaves_row or group.lookups or not 0 < reductions <= _MOST_REDUCTIONS:
            return None
        along = _along(value, axes[-1])
        if value not in along or sum(map(_cost, along)) > _MOST_COST:
            return None
        statistics = (x for scalar in along for x in scalar.operands if x not in along)
        if not all(x.dtype is DataType.FLOAT32 or isinstance(x, K.Const | K.Index) for x in statistics):
            return None
        return Prologue(ScoreModifier(axes, value), group.nodes, trial.loaded)

    def _members(self, node: Node, length: int) -> set[Value]:
        """The values that only the first operand needs, back to those that the template before can store itself."""
        private: dict[Value, None] = {}  # each before its operands
        inside, pending = {node}, [node.inputs[0]] if node.inputs.count(node.inputs[0]) == 1 else []
        while pending and len(private) < _MOST_NODES:
            value = pending.pop()
            is_free = value not in private and value not in self._stored and inside.issuperset(self._users.of(value))
            if is_free and value.producer and value not in node.inputs[1:] and _suits_row(value, length):
                private[value] = None
                inside.add(value.producer)
                pending += value.operands
        members, reduced = set[Value](), set[Value]()
        for value in reversed(private):
            if value.made_by(Reduce) or not reduced.isdisjoint(value.operands):
                reduced.add(value)
            sources = {x for x in map(unbroadcast, value.operands) if not x.is_literal}
            if value in reduced or len(sources) < 2 or value not in self._epilogues:
                members.add(value)
        return members


def _suits_row(value: Value, length: int) -> bool:
    if op := value.made_by(Reduce):
        return S.product(value.operands[0].shape[axis] for axis in op.axes) == length
    return value.producer is not None and isinstance(value.producer.op, Map | Cast | Copy | ViewPrimitive)


def _along(value: Scalar, axis: S.Sym) -> set[Scalar]:
    """The scalars that are computed for each element of a row, and not once for the row."""
    found: set[Scalar] = set()
    for scalar in K.walk([value]):
        dims = (*scalar.index, scalar.mask) if isinstance(scalar, K.Read) else scalar.dims
        if not isinstance(scalar, K.Reduce) and (axis in S.symbols(*dims) or not found.isdisjoint(scalar.operands)):
            found.add(scalar)
    return found


def _cost(scalar: Scalar) -> int:
    return SCALAR_OPS[scalar.op].cost if isinstance(scalar, K.Apply) and scalar.op in SCALAR_OPS else 0


@dataclass
class _Trial:
    """Stands in for the fuser while a prologue is lowered, so that one that is refused leaves no trace."""

    fuser: Fuser
    members: Collection[Value]
    loaded: dict[Value, None] = field(default_factory=dict)
    lowered: dict[tuple[Node, Shape, S.Dim], Scalar] = field(default_factory=dict)
    leaves_row: bool = False  # a reduction's result differs from one element of the row to the next

    def is_rematerialised(self, value: Value) -> bool:
        return value in self.members or self.fuser.is_rematerialised(value)

    def is_mask(self, value: Value, in_mask: bool) -> bool:
        return False

    def bands(self, value: Value) -> None:
        return None

    def order(self, value: Value) -> Order:
        return self.fuser.order(value)

    def demand(self, demand: Demand) -> None:
        self.loaded[demand.read.value] = None


class _RowSite(Site):
    def lower(self, index: Shape) -> Scalar:
        trial, key = self.fuser, (self.node, index, self.mask)
        assert isinstance(trial, _Trial)
        if isinstance(self.node.op, Reduce) and (self.mask != 1 or self.group.columns[0] in S.symbols(*index)):
            trial.leaves_row = True
        if key not in trial.lowered:
            trial.lowered[key] = super().lower(index)
        return trial.lowered[key]
