"""Reductions, and what is made of them: softmax and the position of an extreme."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nox.dtypes import DataType
from nox.ir.graph import TensorType, Value
from nox.ir.scalar import Scalar
from nox.ir.scalar_ops import SCALAR_OPS, identity
from nox.ops.builder import Builder
from nox.ops.elementwise import apply, cast, full, iota
from nox.ops.primitive import Array, Lowering, Primitive
from nox.symbolic import Shape


@dataclass(frozen=True)
class Reduce(Primitive):
    """Combines along `axes`, which are kept with extent 1. `op` is add, mul, min or max, or for bool and or or."""

    op: str
    axes: tuple[int, ...]
    suits_score_modifier = False

    @property
    def label(self) -> str:
        return {"add": "sum", "mul": "prod", "and": "all", "or": "any"}.get(self.op, f"a{self.op}")

    def infer(self, *inputs: TensorType) -> TensorType:
        return inputs[0].with_shape([1 if axis in self.axes else n for axis, n in enumerate(inputs[0].shape)])

    def evaluate(self, *inputs: Array) -> Array:
        (x,) = inputs
        wide, start = np.float64 if x.dtype.kind == "f" else x.dtype, identity(self.op, DataType.of(x.dtype))
        combine = SCALAR_OPS[self.op].reference.reduce  # type: ignore[attr-defined]
        return np.asarray(combine(x, axis=self.axes, dtype=wide, keepdims=True, initial=start))

    def lower(self, at: Lowering, index: Shape) -> Scalar:
        def element(inner: Shape) -> Scalar:
            swept = dict(zip(self.axes, inner))
            return at.read(0, tuple(swept.get(axis, i) for axis, i in enumerate(index)))

        return at.reduce(self.op, self.axes, element)

    def simplify(self, b: Builder, *inputs: Value) -> Value | None:
        (x,) = inputs
        if any(x.shape[axis] == 0 for axis in self.axes):
            return full(b, self.infer(x.type).shape, identity(self.op, x.dtype), x.dtype, x.device)
        axes = tuple(axis for axis in self.axes if x.shape[axis] != 1)
        if not axes:
            return x
        return b.emit(Reduce(self.op, axes), x) if axes != self.axes else None


def reduce(b: Builder, op: str, x: Value, axes: Sequence[int]) -> Value:
    if x.dtype is DataType.BOOL:
        op = {"add": "or", "max": "or", "mul": "and", "min": "and"}.get(op, op)
    return b.emit(Reduce(op, tuple(sorted(set(axes)))), x)


def softmax(b: Builder, x: Value, axis: int) -> Value:
    wide = cast(b, x, x.dtype.compute)
    powers = apply(b, "exp", apply(b, "sub", wide, reduce(b, "max", wide, [axis])))
    return cast(b, apply(b, "div", powers, reduce(b, "add", powers, [axis])), x.dtype)


def position_of_extreme(b: Builder, op: str, x: Value, axis: int, last: bool = False) -> Value:
    """Where the min or max along an axis first, or last, occurs. A NaN is the extreme."""
    hit = apply(b, "eq", x, reduce(b, op, x, [axis]))
    if x.dtype.is_float:
        hit = apply(b, "or", hit, apply(b, "ne", x, x))
    elsewhere = full(b, (), -1 if last else x.shape[axis], DataType.INT64, x.device)
    candidates = apply(b, "where", hit, iota(b, x.shape, axis, x.device), elsewhere)
    return reduce(b, "max" if last else "min", candidates, [axis])
