"""Packs quantised constants two to a byte if they span at most 16 values. nox has no 4-bit type: the data decides."""

from __future__ import annotations

from dataclasses import replace

from nox.dtypes import DataType
from nox.ir.graph import Function, Value
from nox.ops import views
from nox.ops.builder import Builder
from nox.ops.elementwise import Bitcast, apply
from nox.ops.indexing import pad
from nox.ops.primitive import ints
from nox.ops.quantised import Dequantize, Nibbles, Quantised, parts_of
from nox.passes.dead_code import remove_dead_code
from nox.passes.rewrite import Match, rewrite


def pack_int4(function: Function) -> Function:
    """It comes after the targets have lowered their matmuls, which pack weights in their own way."""
    is_quantised = any(isinstance(node.op, Dequantize) for node in function.body.walk())
    return remove_dead_code(rewrite(function, _packed)) if is_quantised else function


def _packed(b: Builder, match: Match) -> Value | None:
    op, inputs = match.op, match.inputs
    if not isinstance(op, Dequantize) or sum(n != 1 for n in inputs[0].shape) < 2:  # a vector is not worth it
        return None
    found = unsigned(b, parts_of(b, op, inputs))
    if found is None or found[1] != 4:
        return None
    q, axis = found[0], inputs[0].rank - 1
    values = b.emit(Nibbles(axis, *ints(q.values.shape[-1:])), two_to_a_byte(b, q.values, axis))
    return replace(q, values=values).emit(b, op.dtype)


def unsigned(b: Builder, q: Quantised) -> tuple[Quantised, int] | None:
    """A constant tensor with uint8 values, and the bits that they need: 4 or 8."""
    if (found := q.code_range()) is None:
        return None
    low, high = found
    if q.values.dtype is DataType.UINT8 and high - low >= 16:  # moving them would only copy them
        return q, 8

    def moved(values: Value) -> Value:
        return b.emit(Bitcast(DataType.UINT8), apply(b, "sub", values, b.scalar(low, values.dtype, values.device)))

    return replace(q, values=moved(q.values), zero=moved(q.zero)), 4 if high - low < 16 else 8


def two_to_a_byte(b: Builder, values: Value, axis: int) -> Value:
    """The inverse of `Nibbles`."""
    length, none = values.shape[axis], (0,) * values.rank
    padded = pad(b, values, none, views.replaced(none, axis, length % 2))
    low, high = (views.narrow(b, padded, axis, first, padded.shape[axis] // 2, 2) for first in (0, 1))
    return apply(b, "or", low, apply(b, "mul", high, b.scalar(16, values.dtype, values.device)))
