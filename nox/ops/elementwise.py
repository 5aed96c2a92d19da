"""Elementwise primitives, and those that make a tensor from nothing."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from nox import symbolic as S
from nox.dtypes import DataType
from nox.errors import ShapeError
from nox.ir import scalar as K
from nox.ir.graph import TensorType, Value
from nox.ir.scalar import Scalar
from nox.ir.scalar_ops import SCALAR_OPS
from nox.ir.terms import Term
from nox.ops import views
from nox.ops.builder import Builder
from nox.ops.primitive import Array, Backward, Lowering, Order, Primitive, ints
from nox.ops.splits import Factor, common_axes
from nox.ops.widen import Widen, stays_narrow
from nox.symbolic import Dim, Shape
from nox.utils.blanks import is_blank

# The operand that changes nothing, and on which sides. The sign of a float zero counts: -0.0 + 0.0 is 0.0.
_NEUTRAL = {"add": (-0.0, (0, 1)), "sub": (0, (1,)), "mul": (1, (0, 1)), "div": (1, (1,)), "pow": (1, (1,))}
_TO_WHOLE_NUMBERS = {"floor", "ceil", "round"}


@dataclass(frozen=True)
class Map(Primitive):
    """Applies a scalar op to operands of one shape."""

    op: str
    tie_winner: int | None = None
    """For min and max: the operand that gets the whole gradient where the two are equal, as in relu and clamp."""

    is_elementwise = True

    @property
    def label(self) -> str:
        return self.op

    @property
    def recompute_cost(self) -> int | None:
        return SCALAR_OPS[self.op].cost

    def infer(self, *inputs: TensorType) -> TensorType:
        return inputs[-1].with_dtype(DataType.BOOL) if SCALAR_OPS[self.op].compares else inputs[-1]

    def evaluate(self, *inputs: Array) -> Array:
        return np.asarray(SCALAR_OPS[self.op].reference(*inputs))

    def gradient(self, at: Backward, operand: int, grad: Value) -> Value | None:
        g, y, *operands = (term(at.b, x) for x in (grad, at.results[0], *at.inputs))
        if self.tie_winner is not None:
            wins = y.equals(operands[self.tie_winner])  # so relu needs only its result
            found = wins.where(g, 0) if operand == self.tie_winner else wins.where(0, g)
        elif rule := SCALAR_OPS[self.op].gradients[operand]:
            found = rule(g, y, *operands)
        else:
            return None
        return grad if found is g else cast(at.b, found.value, grad.dtype)

    def lower(self, at: Lowering, index: Shape) -> Scalar:
        operands = [at.read(i, index) for i in range(len(at.inputs))]
        if SCALAR_OPS[self.op].compares or self.op in _TO_WHOLE_NUMBERS:
            operands = [x if isinstance(x, K.Const) else _as_stored(x, at.inputs[0].dtype) for x in operands]
        return K.apply(self.op, *operands)

    def simplify(self, b: Builder, *inputs: Value) -> Value | None:
        numbers = [uniform(value) for value in inputs]
        neutral, sides = _NEUTRAL.get(self.op, (0, ()))
        for side in sides:
            if _is_same(numbers[side], neutral):
                return inputs[1 - side]
        if self.op == "where" and numbers[0] is not None:
            return inputs[1 if numbers[0] else 2]
        if self.op == "pow" and numbers[1] in (2, 3, 4):
            square = apply(b, "mul", inputs[0], inputs[0])
            return square if numbers[1] == 2 else apply(b, "mul", square, inputs[0] if numbers[1] == 3 else square)
        return _before_broadcast(b, self, inputs)


@dataclass(frozen=True)
class Cast(Primitive):
    """Converts to `dtype`. A float that does not fit an integer type gives an unspecified value."""

    dtype: DataType
    is_elementwise = True

    @property
    def recompute_cost(self) -> int | None:
        return 1

    def reads_narrow(self, operand: int) -> bool:
        return True

    def infer(self, *inputs: TensorType) -> TensorType:
        return inputs[0].with_dtype(self.dtype)

    def evaluate(self, *inputs: Array) -> Array:
        return inputs[0].astype(self.dtype.compute.value)

    def gradient(self, at: Backward, operand: int, grad: Value) -> Value | None:
        return cast(at.b, grad, at.inputs[0].dtype)

    def lower(self, at: Lowering, index: Shape) -> Scalar:
        operand = at.read(0, index)
        return _as_stored(operand if self.dtype.is_float else _as_stored(operand, at.inputs[0].dtype), self.dtype)

    def simplify(self, b: Builder, *inputs: Value) -> Value | None:
        (x,) = inputs
        if x.dtype is self.dtype:
            return x
        if x.made_by(Widen):
            return b.emit(self, x.operands[0])
        if self.dtype is DataType.FLOAT32 and stays_narrow(x):
            return b.emit(Widen(), x)
        return _before_broadcast(b, self, inputs)


@dataclass(frozen=True)
class Bitcast(Primitive):
    """Reads the same bits as another type of the same size."""

    dtype: DataType
    is_elementwise = True

    def infer(self, *inputs: TensorType) -> TensorType:
        return inputs[0].with_dtype(self.dtype)

    def run(self, results: Sequence[TensorType], inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        return [inputs[0].view(self.dtype.torch)]

    def lower(self, at: Lowering, index: Shape) -> Scalar:
        bits = K.Apply(self.dtype, "bitcast", (K.cast(at.read(0, index), at.inputs[0].dtype),))
        return K.cast(bits, self.dtype.compute)


@dataclass(frozen=True)
class Copy(Primitive):
    """The operand, in row-major storage of its own."""

    moves_elements = True

    def infer(self, *inputs: TensorType) -> TensorType:
        return inputs[0]

    def run(self, results: Sequence[TensorType], inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        return [inputs[0]]  # a constant is laid out when it is copied into the weights

    def gradient(self, at: Backward, operand: int, grad: Value) -> Value | None:
        return grad

    def factors(self, *tensors: TensorType) -> Iterable[Factor]:
        return common_axes(tensors)

    def lower(self, at: Lowering, index: Shape) -> Scalar:
        return at.read(0, index)

    def memory_order(self, inputs: Sequence[TensorType], orders: Sequence[Order | None]) -> Order | None:
        return tuple(range(len(inputs[0].shape)))


@dataclass(frozen=True)
class Iota(Primitive):
    """0, 1, ..., length - 1, as int64."""

    length: Dim
    device: str
    stays_lazy = True

    @property
    def recompute_cost(self) -> int | None:
        return 0

    def placed_on(self, device: str) -> Iota:
        return Iota(self.length, device)

    def infer(self, *inputs: TensorType) -> TensorType:
        return TensorType((self.length,), DataType.INT64, self.device)

    def evaluate(self, *inputs: Array) -> Array:
        return np.arange(*ints([self.length]), dtype=np.int64)

    def lower(self, at: Lowering, index: Shape) -> Scalar:
        return K.index(index[0])


def apply(b: Builder, op: str, *operands: Value, tie_winner: int | None = None) -> Value:
    """A scalar op on operands of one type, which are broadcast together."""
    typed = operands[1:] if op == "where" else operands
    if len({value.dtype for value in typed}) > 1 or not SCALAR_OPS[op].accepts(typed[0].dtype):
        raise ShapeError(f"{b.where}{op} cannot take {' and '.join(str(v.dtype) for v in typed)}; cast them first")
    shape = views.broadcast_shape(b, *(value.shape for value in operands))
    return b.emit(Map(op, tie_winner), *(views.broadcast(b, value, shape) for value in b.on_one_device(operands)))


def term(b: Builder, x: Value) -> Term:
    """`x` in its compute type, for formulas. A number in one takes the type of the operand beside it."""

    def do(op: str, *operands: Value | Dim | float) -> Value:
        like = next((each for each in operands[op == "where" :] if isinstance(each, Value)), None)
        dtype = like.dtype if like else x.dtype.compute
        return apply(
            b, op, *(each if isinstance(each, Value) else b.scalar(each, dtype, x.device) for each in operands)
        )

    return Term(cast(b, x, x.dtype.compute), do)


def cast(b: Builder, x: Value, dtype: DataType) -> Value:
    return b.emit(Cast(dtype), x)


def full(b: Builder, shape: Sequence[Dim], number: float | Dim, dtype: DataType, device: str) -> Value:
    if isinstance(number, S.Expr) and not (dtype.is_integer and K.fits(number, dtype)):
        return views.broadcast(b, cast(b, b.scalar(number, DataType.INT64, device), dtype), shape)
    return views.broadcast(b, b.scalar(number, dtype, device), shape)


def iota(b: Builder, shape: Sequence[Dim], axis: int, device: str) -> Value:
    """Each element's own position along one axis."""
    line = views.reshape(b, b.emit(Iota(shape[axis], device)), views.replaced((1,) * len(shape), axis, shape[axis]))
    return views.broadcast(b, line, shape)


def uniform(value: Value) -> float | None:
    """The number in every element of a value that is one constant, repeated."""
    source = unbroadcast(value)
    if source.contents and len(set(source.contents)) == 1 and isinstance(source.contents[0], int):
        return source.contents[0]
    data = source.constant
    return data.item() if data is not None and source.type.numel == 1 and not is_blank(data) else None


def unbroadcast(value: Value) -> Value:
    """The value before it was broadcast, if it was."""
    return value.operands[0] if value.made_by(views.Broadcast) else value


def _is_same(number: float | None, other: float) -> bool:
    return number == other and (not isinstance(number, float) or math.copysign(1, number) == math.copysign(1, other))


def _as_stored(scalar: Scalar, dtype: DataType) -> Scalar:
    """The scalar as it would be read back from a tensor of this type.

    A 16-bit float is rounded only if it passes through memory, and one user may load what another computes. So an op
    that turns the last bit into a decision rounds first, or a row's stored maximum would equal none of its elements.
    """
    return K.cast(K.cast(scalar, dtype), dtype.compute)


def _before_broadcast(b: Builder, op: Primitive, inputs: Sequence[Value]) -> Value | None:
    """Computes on the small operands and repeats the result, where all operands repeat along an axis."""
    sources, shape = [unbroadcast(value) for value in inputs], inputs[0].shape
    small = tuple(1 if all(source.shape[i] == 1 for source in sources) else n for i, n in enumerate(shape))
    if small == shape:
        return None
    return b.emit(views.Broadcast(shape), b.emit(op, *(b.emit(views.Broadcast(small), source) for source in sources)))
