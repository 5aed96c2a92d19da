"""The forms of the C matmul template: of floats, of 8-bit integers, and of floats by 16-bit or quantised weights.

Weights are packed by ordinary views and a copy, so constant ones are folded at compile time, and run-time ones get a
fused kernel, which is hoisted out of loops. Two forms pack as they go instead, from a plain matrix or from the packed
weights of another matmul.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

import numpy as np

from nox import symbolic as S
from nox.codegen.c import inner_products
from nox.codegen.c.toolchain import LONG_SUM, Architecture
from nox.dtypes import DataType
from nox.ir.graph import TensorType, Value
from nox.ops import views
from nox.ops.builder import Builder
from nox.ops.elementwise import Cast, Copy, cast, unbroadcast, uniform
from nox.ops.indexing import Pad, pad
from nox.ops.linear import ROW_BLOCK, rounded_by_block
from nox.ops.primitive import Array, Packing, Templated, ints, is_dense
from nox.ops.quantised import Dequantize, Nibbles, Quantised, quantised
from nox.ops.widen import Widen, stored
from nox.passes.pack_int4 import two_to_a_byte, unsigned
from nox.passes.transposed_weights import KeptMatrices, StoredMatrix
from nox.symbolic import Dim, Shape
from nox.utils.blanks import is_blank

WORD_BYTES = 4  # a vector lane: one float, or that many bytes of one column's quantised values
LEAST_PAIRED_ROWS = 48  # fewer are bound by reading the weights
_LEAST_PAIRED_K, _LEAST_PAIRED_COLUMNS = 192, 192  # of a matmul that repays the preparation of its rows


@dataclass(frozen=True)
class Gemm(Templated):
    """`[..., M, taps, K]` times packed weights `[..., panels, lines, width, interleaved]`, to `[..., M, columns]`.

    Weights that are floats may be followed by the two tables of `inner_products`.
    """

    columns: Dim
    name: str
    reads_padding = True

    @property
    def label(self) -> str:
        return self.name

    @property
    def takes_tables(self) -> bool:
        return type(self) in (Gemm, WideningGemm)

    def infer(self, *inputs: TensorType) -> TensorType:
        return inputs[0].with_shape((*inputs[0].shape[:-2], self.columns))

    def evaluate(self, *inputs: Array) -> Array:
        rows = inputs[0].reshape(*inputs[0].shape[:-2], inputs[0].shape[-2] * inputs[0].shape[-1])
        return np.asarray(rows @ self.matrix(rows.shape[-1], *inputs[1:]))

    def matrix(self, k_size: int, *parts: Array) -> Array:
        """The weights `[..., K, columns]`, from the operands that hold them."""
        return _unpacked(parts[0], self.columns)[..., :k_size, :]

    def packing(self, weights: TensorType) -> Packing | None:
        width, interleaved = ints(weights.shape[-2:])
        return Packing(width, interleaved)

    def multiplications(self, operands: Sequence[Shape], result: Shape) -> Dim:
        return S.product(operands[0]) * self.columns

    def accepts(self, operand: int, shape: Shape, strides: Sequence[Dim | None]) -> bool:
        inner = 3 if operand else 1
        return is_dense(shape[-inner:], strides[-inner:])


@dataclass(frozen=True)
class IntegerGemm(Gemm):
    """8-bit integers times int8 weights, summed in int32. K is a whole number of words."""

    pairs_fit: bool  # no two neighbouring products can leave 16 bits

    def infer(self, *inputs: TensorType) -> TensorType:
        return super().infer(*inputs).with_dtype(DataType.INT32)

    def matrix(self, k_size: int, *parts: Array) -> Array:
        return super().matrix(k_size, *parts).astype(np.int32)


@dataclass(frozen=True)
class Bfloat16Gemm(Gemm):
    """Both operands in bfloat16, summed in float32. K is even."""

    def infer(self, *inputs: TensorType) -> TensorType:
        return super().infer(*inputs).with_dtype(DataType.FLOAT32)


@dataclass(frozen=True)
class WideningGemm(Gemm):
    """Floats times 16-bit floats."""


@dataclass(frozen=True)
class QuantisedGemm(Gemm):
    """Floats times unsigned values. Their packed scales follow, and unless all are `zero` their zero points."""

    bits: int
    block: int  # lines that share a scale
    zero: int | None

    def packing(self, weights: TensorType) -> Packing:
        width, interleaved = ints(weights.shape[-2:])
        return Packing(width, interleaved, has_nibbles=self.bits == 4)

    def matrix(self, k_size: int, *parts: Array) -> Array:
        values, scale = (_unpacked(each, self.columns) for each in parts[:2])
        values = Nibbles(values.ndim - 2, k_size).evaluate(values) if self.bits == 4 else values[..., :k_size, :]
        zero = _unpacked(parts[2], self.columns) if self.zero is None else np.full((1,) * values.ndim, self.zero)
        return Dequantize((*[1] * (values.ndim - 2), self.block, 1), DataType.FLOAT32).evaluate(values, scale, zero)


@dataclass(frozen=True)
class BlockwiseGemm(QuantisedGemm):
    """The same on integers: it quantises its rows. They have one tap, and the weights are padded to whole blocks."""

    def evaluate(self, *inputs: Array) -> Array:
        return super().evaluate(rounded_by_block(inputs[0]), *inputs[1:])


@dataclass(frozen=True)
class StagedGemm(Gemm):
    """Rows of one tap times float weights `[..., K, columns]` whose rows or whose columns are contiguous."""

    reads_padding = False

    def matrix(self, k_size: int, *parts: Array) -> Array:
        return parts[0]

    def packing(self, weights: TensorType) -> Packing | None:
        return None

    def accepts(self, operand: int, shape: Shape, strides: Sequence[Dim | None]) -> bool:
        if operand == 0:
            return super().accepts(operand, shape, strides)
        return 1 in strides[-2:] and all(stride is not None and S.nonnegative(stride) for stride in strides[-2:])


@dataclass(frozen=True)
class TransposedGemm(Gemm):
    """Rows of one tap times the transpose of the weights that are packed for `form`. It never quantises its rows."""

    form: Gemm
    reads_padding = False

    def matrix(self, k_size: int, *parts: Array) -> Array:
        return self.form.matrix(ints([self.columns])[0], *parts).swapaxes(-1, -2)

    def packing(self, weights: TensorType) -> Packing | None:
        return self.form.packing(weights)


Form = tuple[Gemm, list[Value]]
"""The template for some weights, and its operands that hold them."""


@dataclass
class Packer:
    """Emits the templates of one compilation. Quantised weights are packed once, whichever regions use them.

    A matmul by the transpose of weights that are packed already reads those.
    """

    target: Architecture
    pairs_lines: bool  # whether matmuls get the tables for Winograd's inner product
    _done: dict[Hashable, tuple[Quantised, Form | None]] = field(default_factory=dict)
    _kept: KeptMatrices[Form] = field(default_factory=KeptMatrices)

    def matmul(self, b: Builder, rows: Value, y: Value, quantises_rows: bool) -> Value:
        """`gemm` for rows of one tap that are not padded, which may meet the packed weights of the transpose."""
        chosen = _chosen_from_stack(b, y)
        if form := self._transposed_form(b, chosen[0] if chosen else y, rows.shape[-3]):
            return b.emit(form[0], rows, *_taken(b, form[1], chosen))
        return self.gemm(b, "matmul", rows, y, quantises_rows)

    def gemm(self, b: Builder, name: str, rows: Value, y: Value, quantises_rows: bool = False) -> Value:
        """`[..., M, taps, K]` times `[..., taps * K, N]`, in the form that suits their types."""
        chosen = _chosen_from_stack(b, y)
        weights = chosen[0] if chosen else y
        op, parts = self._form(b, name, weights, quantises_rows)
        if (
            y.dtype is DataType.FLOAT32
            and all(unbroadcast(x).is_literal for x in parts)
            and (matrix := StoredMatrix.of(b, weights))
        ):
            self._kept.add(matrix, (op, list(map(unbroadcast, parts))))
        tables = [] if chosen else self._tables(b, op, rows, y, parts[0])
        return b.emit(op, rows, *_taken(b, parts, chosen), *tables)

    def _tables(self, b: Builder, op: Gemm, rows: Value, y: Value, panels: Value) -> list[Value]:
        """Those for Winograd's inner product, if the processor, the sizes and the weights suit it."""
        data, width = stored(unbroadcast(y)), ints(panels.shape[-2:])[0]
        if not self.pairs_lines or not op.takes_tables or data is None or is_blank(data):
            return []
        k_size, columns = data.shape[-2:]
        is_large = _LEAST_PAIRED_K <= k_size <= LONG_SUM and columns >= _LEAST_PAIRED_COLUMNS
        fills_tile = width >= self.target.lanes * (self.target.vectors - 1)
        if not is_large or not fills_tile or data.numel() != k_size * columns or y.shape[-2:] != (k_size, columns):
            return []
        if S.at_most(rows.shape[-3], LEAST_PAIRED_ROWS - 1) or rows.is_literal:
            return []
        found = inner_products.tables(data.reshape(k_size, columns), width) or ()
        return [views.broadcast(b, b.constant(each, y.device), (*y.shape[:-2], *each.shape)) for each in found]

    def _transposed_form(self, b: Builder, y: Value, rows: Dim) -> Form | None:
        """Also for weights that are quantised in blocks along their columns, which can only be packed transposed."""
        matrix = StoredMatrix.of(b, y) if y.dtype is DataType.FLOAT32 else None
        if matrix is None:
            return None
        form = self._kept.transpose_of(matrix, rows)
        if form is None and matrix.blocks[-1] > 1 and (q := quantised(b, views.move_axis(b, y, -1, -2))):
            form = self._quantised_form(b, "matmul", q, False)
        if form is None:
            return None
        parts = [views.broadcast(b, x, (*y.shape[:-2], *x.shape[-4:])) for x in form[1]]
        return TransposedGemm(y.shape[-1], "matmul", form[0]), parts

    def _form(self, b: Builder, name: str, y: Value, quantises_rows: bool) -> Form:
        if y.dtype is DataType.INT8:
            return IntegerGemm(y.shape[-1], name, _pairs_fit(y)), [packed(b, self.target, y)]
        if y.dtype is DataType.BFLOAT16:
            return Bfloat16Gemm(y.shape[-1], name), [packed(b, self.target, y)]
        if (q := quantised(b, y)) and (form := self._quantised_form(b, name, q, quantises_rows)):
            return form
        if unbroadcast(y).made_by(Widen):
            narrow = views.broadcast(b, unbroadcast(y).operands[0], y.shape)
            return WideningGemm(y.shape[-1], name), [packed(b, self.target, narrow, interleaved=1)]
        return Gemm(y.shape[-1], name), [packed(b, self.target, y)]

    def _quantised_form(self, b: Builder, name: str, q: Quantised, quantises_rows: bool) -> Form | None:
        datas = [data for each in (q.values, q.scale, q.zero) if (data := each.constant) is not None]
        if len(datas) < 3 or max(q.blocks[:-2] + q.blocks[-1:]) > 1:
            return None
        key = (name, quantises_rows, q.blocks, *((x.data_ptr(), x.dtype, x.shape, x.stride()) for x in datas))
        if key not in self._done:
            scratch = b.child()  # it alone holds the steps of the packing, each as large as the weights
            found = unsigned(scratch, q)
            form = found and _packed_quantised(scratch, self.target, name, *found, quantises_rows)
            if form and not all(part.is_literal for part in form[1]):  # a step was too large to fold
                b.nodes += scratch.nodes
                return form
            self._done[key] = q, form  # with the constants, so that their addresses stay theirs
        return self._done[key][1]


def _chosen_from_stack(b: Builder, y: Value) -> tuple[Value, Dim] | None:
    """The constant stack of which `y` is one matrix, such as an expert's, and its position. All are packed at once."""
    picked = y.operands[0] if y.made_by(Cast) else y
    if picked.made_by(views.Transpose):
        chosen = _chosen_from_stack(b, cast(b, picked.operands[0], y.dtype))
        return chosen and (views.move_axis(b, chosen[0], -1, -2), chosen[1])
    if y.rank != 2 or not picked.made_by(views.Reshape) or not (cut := picked.operands[0].made_by(views.Slice)):
        return None
    stack = picked.operands[0].operands[0]
    if stack.shape[1:] != y.shape or cut.shape[1:] != y.shape or cut.steps[1:] != (1, 1) or not is_fixed(b, stack):
        return None
    return cast(b, stack, y.dtype), cut.starts[0]


def _taken(b: Builder, parts: Sequence[Value], chosen: tuple[Value, Dim] | None) -> Sequence[Value]:
    """The operands that hold one matrix, out of those that hold its stack."""
    if chosen is None:
        return parts
    return [views.reshape(b, views.narrow(b, x, 0, chosen[1], 1), x.shape[1:]) for x in parts]


def is_fixed(b: Builder, y: Value) -> bool:
    q = quantised(b, y)
    return (q.values if q else y.operands[0] if y.made_by(Widen) else y).is_literal


def _packed_quantised(
    b: Builder, target: Architecture, name: str, q: Quantised, bits: int, quantises_rows: bool
) -> Form:
    (*batch, k_size, columns), axis = ints(q.values.shape), q.values.rank - 2
    block = q.blocks[axis] if axis in q.varying else -(-k_size // ROW_BLOCK) * ROW_BLOCK
    is_blockwise = quantises_rows and block % ROW_BLOCK == 0
    grid, zero, none = (*batch, -(-k_size // block), columns), uniform(q.zero), (0,) * q.values.rank
    values = pad(b, q.values, none, views.replaced(none, axis, -k_size % ROW_BLOCK)) if is_blockwise else q.values
    parts = [packed(b, target, two_to_a_byte(b, values, axis) if bits == 4 else values)]
    scale = q.scale if q.scale.dtype is DataType.BFLOAT16 else cast(b, q.scale, DataType.FLOAT32)
    for each in [scale, q.zero] if zero is None else [scale]:
        parts.append(packed(b, target, b.emit(Copy(), views.broadcast(b, each, grid)), interleaved=1))
    kind = BlockwiseGemm if is_blockwise else QuantisedGemm
    return kind(columns, name, bits, block, None if zero is None else int(zero)), parts


def packed(b: Builder, target: Architecture, y: Value, interleaved: int | None = None) -> Value:
    """`[..., K, N]` as `[..., panels, lines, width, interleaved]`: by default a column has a word in each line.

    A matrix that is repeated along the stack is packed once. A constant that needs no padding stays a view of its
    source, until it is copied into the module's weights.
    """
    batch, (k_size, columns) = y.shape[:-2], y.shape[-2:]
    if y.made_by(views.Broadcast):
        y = views.broadcast(b, y.operands[0], (*y.operands[0].shape[:-2], k_size, columns))
    width, each = _panel_width(target, columns), interleaved or WORD_BYTES // y.dtype.itemsize
    lines, panels = S.ceildiv(k_size, each), S.ceildiv(columns, width)
    missing = (S.maximum(lines * each - k_size, 0), S.maximum(panels * width - columns, 0))
    stack, none, n = y.shape[:-2], (0,) * y.rank, y.rank - 2
    split = b.emit(views.Reshape((*stack, lines, each, panels, width)), pad(b, y, none, (*none[2:], *missing)))
    ordered = b.emit(Copy(), views.transpose(b, split, [*range(n), n + 2, n, n + 3, n + 1]))
    return views.broadcast(b, ordered, (*batch, panels, lines, width, each))


def in_words(b: Builder, x: Value, axis: int, groups: int = 1) -> Value:
    """Pads each group of an axis of narrow values with zeros, to whole words."""
    axis, each = axis % x.rank, WORD_BYTES // x.dtype.itemsize
    size = x.shape[axis] // groups
    if (whole := S.ceildiv(size, each) * each) == size:
        return x
    none = (0,) * (x.rank + 1)
    grouped = b.emit(views.Reshape((*x.shape[:axis], groups, size, *x.shape[axis + 1 :])), x)
    padded = b.emit(Pad(none, views.replaced(none, axis + 1, whole - size)), grouped, b.scalar(0, x.dtype, x.device))
    return b.emit(views.Reshape(views.replaced(x.shape, axis, groups * whole)), padded)


def _unpacked(panels: Array, columns: Dim) -> Array:
    *batch, count, lines, width, each = panels.shape
    return np.moveaxis(panels, (-4, -2), (-2, -1)).reshape(*batch, lines * each, count * width)[..., :columns]


def _panel_width(target: Architecture, columns: Dim) -> int:
    full, most = target.lanes * target.vectors, max(S.bounds(columns)[1], 1)
    if most < full:
        return -(-most // target.lanes) * target.lanes
    narrower = full - target.lanes  # better than a last panel that is mostly empty
    return narrower if target.vectors > 2 and columns == most and most % full and most % narrower == 0 else full


def _pairs_fit(weights: Value) -> bool:
    """Whether any uint8 values, times two weights that are neighbours in a word, add up to an int16."""
    data = unbroadcast(weights).constant
    if data is None or data.shape[-2] != weights.shape[-2]:
        return False
    even, odd = data.numpy()[..., 0::2, :], data.numpy()[..., 1::2, :]
    # If the two weights have opposite signs, the worst case is a single product, which always fits.
    return bool(np.abs(even.astype(np.int16) + odd).max(initial=0) <= 128)
