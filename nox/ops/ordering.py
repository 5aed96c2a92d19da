"""Primitives that go along a row in order (scan, sort, greedy suppression), and the compaction built on them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from nox import symbolic as S
from nox.dtypes import DataType
from nox.ir.graph import TensorType, Value
from nox.ir.scalar_ops import SCALAR_OPS
from nox.ir.terms import Term
from nox.ops import views
from nox.ops.builder import Builder
from nox.ops.elementwise import apply, cast, full, iota, term
from nox.ops.indexing import Scatter
from nox.ops.primitive import Array, Backward, Templated
from nox.ops.reduction import reduce
from nox.ops.splits import Factor, common_axes
from nox.symbolic import Dim, Shape


@dataclass(frozen=True)
class Scan(Templated):
    """The running total along each row of `[rows, length]`, the element included."""

    op: str
    """add, mul, or for integers max."""

    def infer(self, *inputs: TensorType) -> TensorType:
        return inputs[0]

    def evaluate(self, *inputs: Array) -> Array:
        (x,) = inputs
        accumulate = SCALAR_OPS[self.op].reference.accumulate  # type: ignore[attr-defined]
        return np.asarray(accumulate(x, axis=1, dtype=np.float64 if x.dtype.kind == "f" else x.dtype))

    def gradient(self, at: Backward, operand: int, grad: Value) -> Value | None:
        b = at.b
        g, y, x = (term(b, each) for each in (grad, at.results[0], at.inputs[0]))

        def running(op: str, each: Term) -> Term:
            return term(b, b.emit(Scan(op), each.value))

        def from_the_end(each: Term) -> Term:
            return term(b, views.flip(b, b.emit(Scan("add"), views.flip(b, each.value, 1)), 1))

        if self.op == "add":
            return cast(b, from_the_end(g).value, grad.dtype)
        # As in `product_of_others`, for each start of the row. One with more than two zeros adds nothing.
        is_zero = x.equals(0)
        safe, zero = is_zero.where(1, x), is_zero.where(x, 0)
        count, zeros = running("add", is_zero.where(1, 0)), running("add", zero)
        weighted = g * running("mul", safe)
        with_one, with_two = (count.equals(n).where(weighted, 0) for n in (1, 2))
        at_zero = from_the_end(with_one + with_two * zeros) - zero * from_the_end(with_two)
        return cast(b, is_zero.where(at_zero, from_the_end(g * y) / safe).value, grad.dtype)

    def factors(self, *tensors: TensorType) -> Iterable[Factor]:
        return common_axes(tensors, [0])

    def accepts(self, operand: int, shape: Shape, strides: Sequence[Dim | None]) -> bool:
        return True


@dataclass(frozen=True)
class Argsort(Templated):
    """The positions that sort each row of `[rows, length]`. Equal elements keep their order; NaN is the greatest."""

    descending: bool
    count: Dim | None = None
    """Only so many of the first positions, and at most `length`."""

    def infer(self, *inputs: TensorType) -> TensorType:
        rows, length = inputs[0].shape
        return inputs[0].with_dtype(DataType.INT64).with_shape((rows, length if self.count is None else self.count))

    def evaluate(self, *inputs: Array) -> Array:
        (x,) = inputs
        if not self.descending:
            return np.argsort(x, axis=1, kind="stable")[:, : self.count]
        return np.asarray(x.shape[1] - 1 - np.argsort(x[:, ::-1], axis=1, kind="stable")[:, ::-1])[:, : self.count]

    def factors(self, *tensors: TensorType) -> Iterable[Factor]:
        return common_axes(tensors, [0])

    def accepts(self, operand: int, shape: Shape, strides: Sequence[Dim | None]) -> bool:
        return True

    def scratch_bytes(self, inputs: Sequence[TensorType]) -> Dim:
        return inputs[0].numel * 32  # two copies of a 64-bit key and position


@dataclass(frozen=True)
class Suppress(Templated):
    """Greedy non-maximum suppression in each row: whether each box is kept, going from the first to the last.

    The operands are float32 boxes `[rows, length, 4]` as x1, y1, x2, y2; int64 labels `[rows, length]`; a float32
    threshold `[]` and an int64 limit `[]`. A box is kept if its label is not negative, fewer than `limit` are kept so
    far, and no kept box with its label has `intersection / union > threshold` with it.
    """

    def infer(self, *inputs: TensorType) -> TensorType:
        return inputs[1].with_dtype(DataType.BOOL)

    def evaluate(self, *inputs: Array) -> Array:
        all_boxes, all_labels, threshold, limit = inputs
        keep = np.zeros(all_labels.shape, bool)
        for boxes, labels, kept in zip(all_boxes, all_labels, keep):
            areas = (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])
            alive = labels >= 0
            while alive.any() and kept.sum() < limit:
                i = alive.argmax()
                kept[i], alive[i] = True, False
                sides = np.minimum(boxes[:, 2:], boxes[i, 2:]) - np.maximum(boxes[:, :2], boxes[i, :2])
                shared = np.maximum(sides, 0).prod(axis=1)
                alive &= ~((shared / (areas[i] + areas - shared) > threshold) & (labels == labels[i]))
        return keep

    def scratch_bytes(self, inputs: Sequence[TensorType]) -> Dim:
        return inputs[1].numel * 32  # the corners, area and label of each kept box


def along_rows(b: Builder, op: Scan | Argsort, x: Value, axis: int) -> Value:
    """Applies a primitive on `[rows, length]` along any axis."""
    moved = views.move_axis(b, x, axis, -1)
    result = b.emit(op, views.reshape(b, moved, (S.product(moved.shape[:-1]), moved.shape[-1])))
    return views.move_axis(b, views.reshape(b, result, (*moved.shape[:-1], result.shape[-1])), x.rank - 1, axis)


def true_positions(b: Builder, mask: Value) -> Value:
    """The positions at which a bool vector holds, in order. Data decides how many there are."""
    ones = cast(b, mask, DataType.INT64)
    count = b.read_dim(reduce(b, "add", ones, [0]), (0, mask.shape[0]), "count")
    places = apply(b, "sub", along_rows(b, Scan("add"), ones, 0), ones)
    places = apply(b, "where", mask, places, full(b, (), count, DataType.INT64, mask.device))
    empty = full(b, (count,), 0, DataType.INT64, mask.device)
    return b.emit(Scatter((None,), drop=True), empty, iota(b, mask.shape, 0, mask.device), places)
