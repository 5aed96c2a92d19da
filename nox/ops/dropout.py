"""The factors of dropout. Each is a hash of its position, so every user computes it again and no mask is stored."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nox import symbolic as S
from nox.dtypes import DataType
from nox.ir import scalar as K
from nox.ir.graph import TensorType
from nox.ir.scalar import Scalar
from nox.ops.primitive import Array, Lowering, Order, Primitive, ints
from nox.symbolic import Shape

_GOLDEN, _FIRST_MIX, _SECOND_MIX = 0x9E3779B9, 0x21F0AAAD, 0x735A2D97
_GOLDEN_64 = 0x9E3779B97F4A7C15
_COMPARED_BITS = 24  # a float32 holds them exactly


@dataclass(frozen=True)
class DropoutFactors(Primitive):
    """0 with the probability p, and else `1 / (1 - p)`. The operands are a uint64 key and the float p, both of rank 0.

    The hash has 32 bits, since most vector units cannot multiply 64. One half of the key enters before its first
    round and the other before its second, so two keys do not give shifts of one sequence. Each 2**32 elements have a
    key of their own.
    """

    shape: Shape
    is_rematerialised = stays_lazy = True

    @property
    def label(self) -> str:
        return "dropout"

    def infer(self, *inputs: TensorType) -> TensorType:
        return inputs[1].with_shape(self.shape)

    def evaluate(self, *inputs: Array) -> Array:
        return factors_at(np.arange(math.prod(ints(self.shape)), dtype=np.uint64), *inputs).reshape(ints(self.shape))

    def passes_gradient(self, operand: int) -> bool:
        return False

    def lower(self, at: Lowering, index: Shape) -> Scalar:
        def by(op: str, x: Scalar, number: float) -> Scalar:
            return K.apply(op, x, K.const(number, x.dtype))

        position, key, p = S.flatten(index, self.shape), at.read(0, ()), at.read(1, ())
        if S.bounds(position)[1] >= 2**32:
            key = K.apply("add", key, by("mul", K.cast(K.index(position // 2**32), key.dtype), _GOLDEN_64))
        low, high, bits = (K.cast(x, DataType.UINT32) for x in (key, by("shr", key, 32), K.index(position)))
        bits = K.apply("add", by("mul", bits, _GOLDEN), low)
        bits = K.apply("xor", by("mul", K.apply("xor", bits, by("shr", bits, 16)), _FIRST_MIX), high)
        bits = by("mul", K.apply("xor", bits, by("shr", bits, 15)), _SECOND_MIX)
        drawn = K.cast(K.cast(by("shr", bits, 32 - _COMPARED_BITS), DataType.INT32), p.dtype)
        one, zero = K.const(1, p.dtype), K.const(0, p.dtype)
        is_kept = K.apply("le", by("mul", p, 2**_COMPARED_BITS), drawn)
        return K.apply("where", is_kept, K.apply("div", one, K.apply("sub", one, p)), zero)

    def memory_order(self, inputs: Sequence[TensorType], orders: Sequence[Order | None]) -> Order | None:
        return None


def factors_at(positions: Array, key: Array, p: Array) -> Array:
    """The factors at these uint64 positions in row-major order."""
    keys = key + (positions >> np.uint64(32)) * np.uint64(_GOLDEN_64)
    low, high, bits = (x.astype(np.uint32) for x in (keys, keys >> np.uint64(32), positions))
    bits = bits * np.uint32(_GOLDEN) + low
    bits = ((bits ^ (bits >> 16)) * np.uint32(_FIRST_MIX)) ^ high
    bits = (bits ^ (bits >> 15)) * np.uint32(_SECOND_MIX)
    return np.where(bits >> (32 - _COMPARED_BITS) >= p * 2**_COMPARED_BITS, 1 / (1 - p), 0).astype(p.dtype)
