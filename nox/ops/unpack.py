"""Reads a table out of the packed weights of a matmul."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from nox.dtypes import DataType
from nox.ir import scalar as K
from nox.ir.graph import TensorType
from nox.ir.scalar import Scalar
from nox.ops.primitive import Array, Decoder, Lowering
from nox.ops.quantised import Nibbles, nibble
from nox.symbolic import Shape


@dataclass(frozen=True)
class Unpack(Decoder):
    """`[panels, lines, width, interleaved]`, as `Packing` describes them, to the table `[N, K]` in `dtype`.

    Integers may have been moved into another range, which adding `offset` undoes.
    """

    shape: tuple[int, ...]
    dtype: DataType
    has_nibbles: bool
    offset: int
    is_elementwise = False

    def infer(self, *inputs: TensorType) -> TensorType:
        return inputs[0].with_shape(self.shape).with_dtype(self.dtype)

    def evaluate(self, *inputs: Array) -> Array:
        (count, _, width, _), (rows, k) = inputs[0].shape, self.shape
        stored = inputs[0].swapaxes(1, 2).reshape(count * width, -1)[:rows]
        table = Nibbles(1, k).evaluate(stored) if self.has_nibbles else stored[:, :k]
        return np.asarray(table.astype(np.int64) + self.offset if self.offset else table)

    def lower(self, at: Lowering, index: Shape) -> Scalar:
        (row, k), (_, _, width, interleaved) = index, at.inputs[0].shape
        place = k // 2 if self.has_nibbles else k
        element = at.read(0, (row // width, place // interleaved, row % width, place % interleaved))
        element = nibble(element, k) if self.has_nibbles else element
        if self.offset:
            element = K.apply("add", K.cast(element, DataType.INT64), K.const(self.offset, DataType.INT64))
        return K.cast(K.cast(element, self.dtype), self.dtype.compute)
