"""16-bit weights of a float32 model, which stay 16-bit in memory."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

from nox.dtypes import DataType
from nox.ir.graph import TensorType, Value
from nox.ir.scalar import Scalar
from nox.ops.primitive import Array, Decoder, Lowering, ViewPrimitive
from nox.symbolic import Shape

if TYPE_CHECKING:
    from nox.ops.builder import Builder

_LEAST_ELEMENTS = 4096


@dataclass(frozen=True)
class Widen(Decoder):
    """The cast of a large 16-bit constant to float32.

    It lasts only for the operands that a primitive `reads_narrow`. The builder gives all others a float32 constant.
    """

    stays_lazy = True

    def infer(self, *inputs: TensorType) -> TensorType:
        return inputs[0].with_dtype(DataType.FLOAT32)

    def evaluate(self, *inputs: Array) -> Array:
        return inputs[0]

    def lower(self, at: Lowering, index: Shape) -> Scalar:
        return at.read(0, index)

    def simplify(self, b: Builder, *inputs: Value) -> Value | None:
        (x,) = inputs
        return None if x.constant is None or stays_narrow(x) else _float32_copy(b, x)


def stays_narrow(x: Value) -> bool:
    is_large = x.constant is not None and x.rank > 1 and x.constant.numel() >= _LEAST_ELEMENTS
    return is_large and x.dtype is not x.dtype.compute


def stored(x: Value) -> torch.Tensor | None:
    """The elements of a constant, or of a widened one, in the type that they are stored in."""
    return (x.operands[0] if x.made_by(Widen) else x).constant


def folded(b: Builder, x: Value, behind_any_view: bool = False) -> Value:
    """A float32 constant in place of a widened one, also behind a broadcast. Any other value is returned as it is."""
    source, steps = x, []
    while (view := source.made_by(ViewPrimitive)) and (view.stays_lazy or behind_any_view):
        source = source.operands[0]
        steps.append(view)
    if not source.made_by(Widen) or stored(source) is None:
        return x
    return functools.reduce(lambda y, view: b.emit(view, y), reversed(steps), _float32_copy(b, source.operands[0]))


def _float32_copy(b: Builder, narrow: Value) -> Value:
    """One for all users, in whichever region."""
    assert narrow.constant is not None
    if (key := (Widen, narrow)) not in b.context.literals:
        kind = narrow.type.with_dtype(DataType.FLOAT32)
        b.context.literals[key] = b.folded(Widen(), [narrow.constant], kind, narrow.name)
    return b.context.literals[key]
