"""Rewrites matmuls of quantised tensors into forms of the matmul template. In their weights K is innermost.

Zero-point corrections, scales, bias, activation and requantising are the epilogue. A conv has 1 to 3 dims, and its
padding is a masked load unless the zero point is known only at run time.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from nox import symbolic as S
from nox.codegen.triton.schedule import VECTOR_BYTES
from nox.dtypes import DataType
from nox.ir.graph import TensorType, Value
from nox.ops import views
from nox.ops.builder import Builder
from nox.ops.conv import Conv, conv_as_reduction
from nox.ops.elementwise import Copy, cast, unbroadcast, uniform
from nox.ops.indexing import Pad, pad
from nox.ops.linear import Matmul, matmul_as_reduction
from nox.ops.primitive import Array, Packing, Templated, ints, is_dense
from nox.ops.quantised import Dequantize, Nibbles, quantised
from nox.ops.widen import Widen
from nox.passes.pack_int4 import two_to_a_byte, unsigned
from nox.symbolic import Dim, Shape

_MAX_K = (2**31 - 1) // 128**2  # beyond which tensor cores could saturate a sum that must wrap round


@dataclass(frozen=True)
class IntegerMatmul(Templated):
    """int8 `[..., M, taps, channels]` times int8 `[..., N, K]`, to int32 `[..., M, N]`.

    K is `taps * channels`, and may be followed by zeros. A plain matmul has one tap.
    """

    name: str
    fill: int = 0

    @property
    def label(self) -> str:
        return self.name

    def padding(self, operand: int) -> float | None:
        return None if operand else self.fill

    def packing(self, weights: TensorType) -> Packing:
        return Packing(width=1)

    def infer(self, *inputs: TensorType) -> TensorType:
        return inputs[0].with_shape((*inputs[0].shape[:-2], inputs[1].shape[-2])).with_dtype(DataType.INT32)

    def evaluate(self, *inputs: Array) -> Array:
        x, weights = (each.astype(np.int32) for each in inputs)
        k_size = x.shape[-2] * x.shape[-1]
        return Matmul().evaluate(x.reshape(*x.shape[:-2], k_size), weights[..., :k_size].swapaxes(-1, -2))

    def multiplications(self, operands: Sequence[Shape], result: Shape) -> Dim:
        return S.product(operands[0]) * result[-1]

    def accepts(self, operand: int, shape: Shape, strides: Sequence[Dim | None]) -> bool:
        return is_dense(shape[-1:], strides[-1:])


@dataclass(frozen=True)
class DecodingMatmul(Templated):
    """Floats `[..., M, K]` times weights that it decodes from uint8 values `[..., N, bytes]`, a scale and a zero point.

    Those two have an element for each block of `blocks` columns and steps along K, or one along either axis.
    With 16 bits the values are floats, and have neither.
    """

    bits: int
    blocks: tuple[int, ...]
    takes_prologue = pairs_columns = True

    @property
    def label(self) -> str:
        return "matmul"

    def packing(self, weights: TensorType) -> Packing:
        return Packing(width=1, has_nibbles=self.bits == 4)

    def infer(self, *inputs: TensorType) -> TensorType:
        return inputs[0].with_shape((*inputs[0].shape[:-1], inputs[1].shape[-2]))

    def evaluate(self, *inputs: Array) -> Array:
        return Matmul().evaluate(inputs[0], self.decoded(inputs[0].shape[-1], *inputs[1:]).swapaxes(-1, -2))

    def decoded(self, length: int, packed: Array, *parameters: Array) -> Array:
        """The weights as they lie, in rows of that length."""
        weights = Nibbles(packed.ndim - 1, length).evaluate(packed) if self.bits == 4 else packed[..., :length]
        if not parameters:
            return weights
        return Dequantize((1,) * (packed.ndim - 2) + self.blocks, DataType.FLOAT32).evaluate(weights, *parameters)

    def multiplications(self, operands: Sequence[Shape], result: Shape) -> Dim:
        return S.product(operands[0]) * result[-1]

    def accepts(self, operand: int, shape: Shape, strides: Sequence[Dim | None]) -> bool:
        return is_dense(shape[-1:], strides[-1:])


@dataclass(frozen=True)
class TransposedDecodingMatmul(DecodingMatmul):
    """Multiplies by the transpose of the same operands: the values are `[..., K, bytes]`, in `columns` columns."""

    columns: Dim
    takes_prologue = pairs_columns = False

    def infer(self, *inputs: TensorType) -> TensorType:
        return inputs[0].with_shape((*inputs[0].shape[:-1], self.columns))

    def evaluate(self, *inputs: Array) -> Array:
        return Matmul().evaluate(inputs[0], self.decoded(ints([self.columns])[0], *inputs[1:]))


def multiply(b: Builder, op: Matmul | Conv, x: Value, y: Value) -> Value:
    """The matmul of int8 values, for `IntegerMatmuls`."""
    if not S.at_most(S.product(y.shape[1:]) if isinstance(op, Conv) else y.shape[-2], _MAX_K):
        wide = [cast(b, each, DataType.INT32) for each in (x, y)]
        return conv_as_reduction(b, op, *wide) if isinstance(op, Conv) else matmul_as_reduction(b, *wide)
    if isinstance(op, Conv):
        return _conv(b, op, x, y)
    weights = _whole_words(b, transposed(b, unstacked(b, y)))
    rows = views.reshape(b, x, (*x.shape[:-1], 1, x.shape[-1]))
    return b.emit(IntegerMatmul("matmul"), rows, stacked_like(b, weights, x))


def decoding_matmul(b: Builder, x: Value, y: Value) -> Value | None:
    """`x @ y`, if either is a constant with values of 8 bits or fewer, or `y` is a widened one."""
    if x.dtype.compute is not DataType.FLOAT32 or 0 in (*x.shape, *y.shape):
        return None
    if result := _decoding_right(b, x, y):
        return result
    result = _decoding_right(b, transposed(b, y), transposed(b, unstacked(b, x))) if quantised(b, x) else None
    return result and transposed(b, result)


def _decoding_right(b: Builder, x: Value, y: Value) -> Value | None:
    if (source := unstacked(b, y)).made_by(Widen):
        halves = _whole_words(b, transposed(b, source.operands[0]))
        return b.emit(DecodingMatmul(16, (1, 1)), x, stacked_like(b, halves, x))
    parts = quantised(b, source)
    found = parts and unsigned(b, parts)
    if not found or max(found[0].blocks[:-2], default=1) > 1:
        return None
    q, bits = found
    values, scale, zero = (transposed(b, each) for each in (q.values, q.scale, q.zero))
    values = _whole_words(b, two_to_a_byte(b, values, values.rank - 1) if bits == 4 else values)
    scale = scale if scale.dtype.compute is DataType.FLOAT32 else cast(b, scale, DataType.FLOAT32)
    op = DecodingMatmul(bits, (q.blocks[-1], q.blocks[-2]))
    return b.emit(op, x, *(stacked_like(b, each, x) for each in (values, scale, zero)))


def _conv(b: Builder, op: Conv, x: Value, w: Value) -> Value:
    """A matmul of the windows. Both they and a constant padding are views of the channels-last pixels."""
    before, after, fill = (0, 0, *op.before), (0, 0, *op.after), 0
    around = x.made_by(Pad) if set(before + after) == {0} else None
    if around and around.before[1] == around.after[1] == 0 and (number := uniform(x.operands[1])) is not None:
        x, before, after, fill = x.operands[0], around.before, around.after, int(number)
    pixels = views.move_axis(b, b.emit(Copy(), views.move_axis(b, x, 1, -1)), -1, 1)
    pixels, none = pad(b, pixels, before, after, fill), (0,) * len(op.before)
    (filters, channels), taps, batch = w.shape[:2], w.shape[2:], pixels.shape[0]
    counts = replace(op, before=none, after=none).counts(pixels.shape[2:], taps)
    windows = views.move_axis(b, b.emit(views.Window(counts, taps, op.strides, op.dilations), pixels), 1, -1)
    grouped = views.reshape(b, windows, (batch * S.product(counts), S.product(taps), op.groups, channels))
    weights = views.reshape(b, views.move_axis(b, w, 1, -1), (op.groups, filters // op.groups, S.product(w.shape[1:])))
    sums = b.emit(IntegerMatmul("conv", fill), views.move_axis(b, grouped, 2, 0), _whole_words(b, weights))
    result = views.reshape(b, views.move_axis(b, sums, 0, 1), (batch, *counts, filters))
    return views.move_axis(b, b.emit(Copy(), result), -1, 1)


def transposed(b: Builder, x: Value) -> Value:
    return views.move_axis(b, x, -1, -2)


def unstacked(b: Builder, y: Value) -> Value:
    """Matrices that are repeated along the stack, each once."""
    source = unbroadcast(y)
    return views.broadcast(b, source, (*source.shape[:-2], *y.shape[-2:]))


def stacked_like(b: Builder, y: Value, x: Value) -> Value:
    return views.broadcast(b, y, (*x.shape[:-2], *y.shape[-2:]))


def _whole_words(b: Builder, values: Value) -> Value:
    """In row-major order. The rows of a constant are filled up with zeros, for 16-byte loads."""
    if values.constant is not None:
        none = (0,) * values.rank
        values = pad(
            b, values, none, views.replaced(none, -1, -values.shape[-1] % (VECTOR_BYTES // values.dtype.itemsize))
        )
    return b.emit(Copy(), values)
