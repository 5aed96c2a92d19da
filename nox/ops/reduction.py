"""Reductions, and what is made of them: softmax and the position of an extreme."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from nox import symbolic as S
from nox.dtypes import DataType
from nox.ir.graph import TensorType, Value
from nox.ir.scalar import Scalar
from nox.ir.scalar_ops import SCALAR_OPS, identity
from nox.ir.terms import Term
from nox.ops import views
from nox.ops.builder import Builder
from nox.ops.elementwise import apply, cast, full, iota, term
from nox.ops.primitive import Array, Backward, Lowering, Primitive
from nox.ops.splits import PARTIAL, Factor, factor
from nox.symbolic import Shape

Ties = Literal["shared", "first", "none"]
"""Which of the equal extremes get the gradient. None do where the extreme cancels out, as in softmax."""


@dataclass(frozen=True)
class Reduce(Primitive):
    """Combines along `axes`, which are kept with extent 1. `op` is add, mul, min or max, or for bool and or or."""

    op: str
    axes: tuple[int, ...]
    ties: Ties = "shared"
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

    def passes_gradient(self, operand: int) -> bool:
        return self.ties != "none"

    def gradient(self, at: Backward, operand: int, grad: Value) -> Value | None:
        b, shape = at.b, at.inputs[0].shape
        if self.op == "add":
            return b.emit(views.Broadcast(shape), grad)
        g, y, x = (term(b, each) for each in (grad, at.results[0], at.inputs[0]))

        def total(op: str, each: Term) -> Term:
            return term(b, reduce(b, op, cast(b, each.value, x.value.dtype), self.axes))

        if self.op == "mul":
            return cast(b, (g * product_of_others(x, lambda op, f: total(op, f(x)))).value, grad.dtype)
        is_extreme = x.equals(y) | x.apply("ne", x)
        if self.ties == "shared":
            return cast(b, is_extreme.where(g / total("add", is_extreme), 0).value, grad.dtype)
        swept = [n if axis in self.axes else 1 for axis, n in enumerate(shape)]
        count = S.product(swept)
        small = DataType.UINT8 if S.at_most(count, 255) else DataType.INT64  # it is what the forward pass keeps
        places = term(b, b.emit(views.Reshape(tuple(swept)), cast(b, iota(b, [count], 0, grad.device), small)))
        first = reduce(b, "min", is_extreme.where(places, small.limits[1]).value, self.axes)
        return cast(b, places.equals(first).where(g, 0).value, grad.dtype)

    def factors(self, *tensors: TensorType) -> Iterable[Factor]:
        """A sum in 16 bits is rounded only once. Its parts might even overflow where it does not."""
        has_parts = self.op == "add" and tensors[0].dtype not in (DataType.FLOAT16, DataType.BFLOAT16)
        for axis, n in enumerate(tensors[0].shape):
            if axis not in self.axes or has_parts:
                yield factor(n, axis, PARTIAL if axis in self.axes else axis)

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
        return b.emit(replace(self, axes=axes), x) if axes != self.axes else None


def reduce(b: Builder, op: str, x: Value, axes: Sequence[int], ties: Ties = "shared") -> Value:
    if x.dtype is DataType.BOOL:
        op = {"add": "or", "max": "or", "mul": "and", "min": "and"}.get(op, op)
    return b.emit(Reduce(op, tuple(sorted(set(axes))), ties), x)


def product_of_others(x: Term, total: Callable[[str, Callable[[Term], Term]], Term]) -> Term:
    """For each factor, the product of the others in its group. Zeros are kept apart, so that none is divided by.

    `total(op, f)` combines `f` of all the factors of the group.
    """

    def safe(each: Term) -> Term:
        return each.equals(0).where(1, each)

    def count(each: Term) -> Term:
        return each.equals(0).where(1, 0)

    def zero(each: Term) -> Term:  # which has a gradient of its own
        return each.equals(0).where(each, 0)

    others = total("add", count) - count(x)
    zeros = others.equals(0).where(1, others.equals(1).where(total("add", zero) - zero(x), 0))
    return total("mul", safe) / safe(x) * zeros


def softmax(b: Builder, x: Value, axis: int) -> Value:
    wide = cast(b, x, x.dtype.compute)
    powers = apply(b, "exp", apply(b, "sub", wide, reduce(b, "max", wide, [axis], "none")))
    return cast(b, apply(b, "div", powers, reduce(b, "add", powers, [axis])), x.dtype)


def position_of_extreme(b: Builder, op: str, x: Value, axis: int, last: bool = False) -> Value:
    """Where the min or max along an axis first, or last, occurs. A NaN is the extreme."""
    hit = apply(b, "eq", x, reduce(b, op, x, [axis]))
    if x.dtype.is_float:
        hit = apply(b, "or", hit, apply(b, "ne", x, x))
    elsewhere = full(b, (), -1 if last else x.shape[axis], DataType.INT64, x.device)
    candidates = apply(b, "where", hit, iota(b, x.shape, axis, x.device), elsewhere)
    return reduce(b, "max" if last else "min", candidates, [axis])
