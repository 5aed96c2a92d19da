"""The exchange between ranks, and the changes of placement that are made of it."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

from nox import symbolic as S
from nox.dtypes import DataType
from nox.ir.graph import Function, Operation, TensorType, Value
from nox.ops import views
from nox.ops.builder import Builder
from nox.ops.elementwise import cast, full
from nox.ops.indexing import Concat, Pad
from nox.ops.reduction import reduce
from nox.ops.splits import PARTIAL, WHOLE, Placement, Split
from nox.runtime.collectives import Exchange
from nox.runtime.program import Call, View
from nox.symbolic import Dim, Shape

Kind: TypeAlias = Literal["all_reduce", "reduce_scatter", "all_gather", "all_to_all"]


@dataclass(frozen=True, eq=False)
class Collective(Operation):
    """An all-reduce with `op`. With none, row `i` of the operand `[ranks, n]` goes to rank `i`.

    It counts as an effect, so that every rank keeps it and keeps its order, whatever its own part makes of the result.
    """

    kind: Kind
    op: str | None
    is_late: bool = False
    """Nothing that can fail needs it, so it may lie among the updates in place."""

    has_effect = addresses_operands = is_external = True
    __eq__, __hash__ = object.__eq__, object.__hash__

    @property
    def label(self) -> str:
        return self.kind

    @property
    def external(self) -> Exchange:
        return Exchange(self.kind, self.op, self.is_late)

    def call(self, inputs: tuple[View, ...], outputs: tuple[View, ...], function: Function) -> Call:
        return Call(self.external, inputs, outputs, is_started=True)


def kind_of(source: Placement, target: Placement) -> Kind:
    if source == PARTIAL:
        return "all_reduce" if target == WHOLE else "reduce_scatter"
    return "all_gather" if target == WHOLE else "all_to_all"


def sent_share(kind: Kind, ranks: int) -> float:
    """The bytes that each rank sends, as a share of the whole tensor's."""
    return {"all_reduce": 2, "all_to_all": 1 / ranks}.get(kind, 1) * (ranks - 1) / ranks


def sent_type(dtype: DataType, source: Placement) -> DataType:
    """Sums are in a type that every back end of torch can add, and that rounds no more than one device would."""
    if source != PARTIAL or dtype is DataType.INT32:
        return dtype
    return dtype.compute if dtype.is_float else DataType.INT64


class Move(NamedTuple):
    """A tensor that changes its placement. An all-to-all is between splits of different axes."""

    own: Value  # this rank's part
    whole: TensorType
    source: Placement
    target: Placement


@dataclass(frozen=True)
class Member:
    """One rank of several, which emits its side of each change of placement."""

    rank: int
    ranks: int

    def type(self, whole: TensorType, placement: Placement) -> TensorType:
        is_split = isinstance(placement, Split)
        return whole.with_shape(placement.part(whole.shape, self.rank, self.ranks)) if is_split else whole  # type: ignore[union-attr]

    def taken(self, b: Builder, whole: Value, placement: Placement) -> Value:
        """This rank's part of a tensor that it has whole, which needs no exchange."""
        if not isinstance(placement, Split):
            is_zero = placement == PARTIAL and self.rank > 0
            return (
                full(b, whole.shape, -0.0 if whole.dtype.is_float else 0, whole.dtype, whole.device)
                if is_zero
                else whole
            )
        axis, shape = placement.axis, self.type(whole.type, placement).shape
        if (share := placement.share(self.rank, self.ranks)) == 0:
            return views.narrow(b, whole, axis, 0, 0)
        if placement.outer == 1 and (share == 1 or placement.inner == 1):
            return views.narrow(
                b, whole, axis, self.rank * placement.inner, shape[axis], 1 if share == 1 else self.ranks
            )
        blocks = _unflattened(b, whole, placement, placement.count)
        return b.emit(views.Reshape(shape), views.narrow(b, blocks, axis + 1, self.rank, share, self.ranks))

    def start(self, b: Builder, moves: Sequence[Move]) -> Callable[[], list[Value]]:
        """Emits one collective for moves of one kind and type. The function that it returns emits their results."""
        first = moves[0]
        kind = kind_of(first.source, first.target)
        parts = [self._sent(b, move) for move in moves]
        outer = () if kind in ("all_reduce", "all_gather") else (self.ranks,)
        sizes = [S.product(x.shape[len(outer) :]) for x in parts]
        flat = [b.emit(views.Reshape((*outer, size)), x) for x, size in zip(parts, sizes)]
        sent = b.emit(Concat(len(outer)), *flat)
        if kind == "all_gather":
            sent = views.broadcast(b, sent, (self.ranks, *sent.shape))
        (received,) = b.append(Collective(kind, "sum" if kind == "all_reduce" else None), [sent], [sent.type])

        def finish() -> list[Value]:
            results = []
            for move, part, start, size in zip(moves, parts, itertools.accumulate(sizes, initial=0), sizes):
                shape = (self.ranks, *part.shape) if kind == "all_gather" else part.shape
                own = b.emit(views.Reshape(shape), views.narrow(b, received, -1, start, size))
                results.append(cast(b, self._received(b, move, own), move.whole.dtype))
            return results

        return finish

    def _sent(self, b: Builder, move: Move) -> Value:
        """Parts are padded to one size. For a split target, the first axis is the rank that gets each."""
        x = cast(b, move.own, sent_type(move.own.dtype, move.source))
        if isinstance(source := move.source, Split):
            x = self._resized(b, x, source, source.share(self.rank, self.ranks), self._most(source))
        if not isinstance(target := move.target, Split):
            return x
        axis, most = target.axis, self._most(target)
        x = self._resized(b, x, target, target.count, most * self.ranks)
        dealt = b.emit(views.Reshape(_spliced(x.shape, axis, target.outer, most, self.ranks, target.inner)), x)
        shape = (self.ranks, *views.replaced(x.shape, axis, target.outer * most * target.inner))
        return b.emit(views.Reshape(shape), views.move_axis(b, dealt, axis + 2, 0))

    def _received(self, b: Builder, move: Move, x: Value) -> Value:
        if isinstance(source := move.source, Split):
            axis, most, shape = source.axis, self._most(source), x.shape[1:]
            x = b.emit(views.Reshape((self.ranks, *_spliced(shape, axis, source.outer, most, source.inner))), x)
            shape = views.replaced(shape, axis, shape[axis] * self.ranks)
            x = b.emit(views.Reshape(shape), views.move_axis(b, x, 0, axis + 2))
            x = self._resized(b, x, source, most * self.ranks, source.count)
        elif move.target != WHOLE:
            x = b.emit(views.Reshape(x.shape[1:]), reduce(b, "add", x, [0]))
        if isinstance(target := move.target, Split):
            x = self._resized(b, x, target, self._most(target), target.share(self.rank, self.ranks))
        return x

    def _most(self, split: Split) -> Dim:
        return split.share(0, self.ranks)

    def _resized(self, b: Builder, x: Value, split: Split, old: Dim, new: Dim) -> Value:
        """From `old` blocks along the split's axis to `new`, by cutting or by padding with zeros."""
        if old == new:
            return x
        blocks, axis = _unflattened(b, x, split, old), split.axis + 1
        if not S.at_most(new, old):
            none = (0,) * blocks.rank
            op = Pad(none, views.replaced(none, axis, S.maximum(new - old, 0)))
            blocks = b.emit(op, blocks, b.scalar(0, x.dtype, x.device))
        shape = views.replaced(x.shape, split.axis, split.outer * new * split.inner)
        return b.emit(views.Reshape(shape), views.narrow(b, blocks, axis, 0, new))


def agreed(b: Builder, number: Value) -> Value:
    """The least of the ranks' integers. Rounding could make them differ, and send the ranks down different paths."""
    wide = cast(b, number, DataType.INT64)
    return cast(b, b.append(Collective("all_reduce", "min"), [wide], [wide.type])[0], number.dtype)


def _spliced(shape: Shape, axis: int, *extents: Dim) -> Shape:
    return (*shape[:axis], *extents, *shape[axis + 1 :])


def _unflattened(b: Builder, x: Value, split: Split, count: Dim) -> Value:
    return b.emit(views.Reshape(_spliced(x.shape, split.axis, split.outer, count, split.inner)), x)
