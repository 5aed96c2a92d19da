"""How each form of the matmul template reads a tile of its two operands, at one step along K.

A scale is loaded once for as many weights as the largest power of two that divides its block.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from nox import symbolic as S
from nox.codegen.triton import spelling, template
from nox.codegen.triton.body import loaded
from nox.codegen.triton.frame import Definition, Frame
from nox.codegen.triton.prologue import computed_tile
from nox.codegen.triton.quantised import DecodingMatmul, IntegerMatmul, TransposedDecodingMatmul
from nox.codegen.triton.schedule import VECTOR_BYTES
from nox.codegen.triton.tile import ACROSS, DOWN, Side, is_multiple
from nox.dtypes import DataType
from nox.ir.graph import TensorType
from nox.ir.kernel import Operand, Template
from nox.ops.primitive import Templated
from nox.symbolic import Dim

VARIABLES = ["k", "k_across", "k_down", "weight_k", "byte", "block", "quantised", "scale", "zero"]
_SHORTEST_RUN = 16  # of weights with one scale, for which large tiles still fit the registers


@dataclass(frozen=True)
class OperandTile:
    """A tile, and the variables that it needs once the loop has set `start`. `before` are lines ahead of the loop."""

    code: str
    definitions: list[Definition] = field(default_factory=list)
    before: list[str] = field(default_factory=list)


def k_size_of(form: Template) -> Dim:
    return S.product(form.operands[0].shape[-2 if isinstance(form.op, IntegerMatmul) else -1 :])


def is_packed(form: Template) -> bool:
    """Whether K is the last axis of the second operand."""
    y = form.operands[1]
    return isinstance(form.op, Templated) and form.op.packing(TensorType(y.shape, y.dtype, "cuda")) is not None


def has_narrow_loads(form: Template) -> bool:
    """Whether a quantised matmul has rows that are no whole 16-byte words, or a scale for every few weights."""

    def is_aligned(operand: Operand) -> bool:
        start = operand.at(*operand.axes[:-1], 0)
        return all(is_multiple(n * operand.dtype.itemsize, VECTOR_BYTES) for n in (start, operand.shape[-1]))

    has_blocks = any(parameter.shape[-1] != 1 for parameter in form.operands[2:])
    is_fine = has_blocks and isinstance(form.op, DecodingMatmul) and form.op.blocks[1] % _SHORTEST_RUN != 0
    return is_fine or not all(map(is_aligned, form.operands[:2]))


def left(frame: Frame, outer: Sequence[Side], name: str, step: int, lie: str) -> OperandTile:
    """`outer` are the sides of the batch and the rows. K lies as given, and is called `name`."""
    form = frame.kernel.template
    assert form
    x, k = form.operands[0], _along_k(frame, name, k_size_of(form), step, lie)
    if form.modifier:
        code, definitions, statistics = computed_tile(frame, form.modifier, outer, k)
        return OperandTile(code, [*k.enter(frame.widened("start")), *definitions], statistics)
    if not isinstance(form.op, IntegerMatmul):
        return OperandTile(template.load(x, *outer, k), k.enter(frame.widened("start")))
    # Past the end of K the fill meets weights of zero.
    index = [*template.index_of(outer), *S.unflatten(k.position, x.shape[-2:])]
    along = [each.position for each in (*outer, k)]
    access = template.tile_of(*outer, k).access(x.slot, x.at(*index), x.exists_at(*index), along=along)
    return OperandTile(access.load(str(form.op.fill)), k.enter(frame.widened("start")))


def right(frame: Frame, outer: Sequence[Side], name: str, step: int, lie: str) -> OperandTile:
    """The same for the batch and the columns. Decoded weights are float32, and their stored rows lie across."""
    form = frame.kernel.template
    assert form
    if isinstance(form.op, TransposedDecodingMatmul):
        assert lie == DOWN
        *batch, n = outer
        k, values = _along_k(frame, name, k_size_of(form), step, lie), form.operands[1]
        if form.op.bits == 16:
            tile = OperandTile(template.computed(values, template.load(values, *batch, k, n)))
        else:
            tile = _decoded(
                frame, form.op, form.operands[1:], [*batch, k], n.start and f"({n.start})", n.size, n.extent
            )
        return OperandTile(tile.code, [*k.enter(frame.widened("start")), *tile.definitions])
    if isinstance(form.op, DecodingMatmul):
        assert lie == ACROSS
        if form.op.bits == 16:
            halves, k = form.operands[1], _along_k(frame, "weight_k", form.operands[1].shape[-1], step, lie)
            return OperandTile(
                template.computed(halves, template.load(halves, *outer, k)), k.enter(frame.widened("start"))
            )
        return _decoded(frame, form.op, form.operands[1:], outer, frame.widened("start"), step, k_size_of(form))
    y = form.operands[1]
    k = _along_k(frame, name, y.shape[-1 if is_packed(form) else -2], step, lie)
    sides = (*outer, k) if is_packed(form) else (*outer[:-1], k, outer[-1])
    return OperandTile(template.load(y, *sides), k.enter(frame.widened("start")))


def _decoded(
    frame: Frame,
    op: DecodingMatmul,
    operands: Sequence[Operand],
    outer: Sequence[Side],
    start: str | None,
    step: int,
    length: Dim,
) -> OperandTile:
    """Each byte is loaded once, and each scale and zero point once for a run that lies in one block.

    The tile has `step` weights from `start` of each stored row, which has `length`.
    """
    (values, scale, zero), per_byte, (columns, k_block) = operands, 8 // op.bits, op.blocks
    byte = _along_k(frame, "byte", values.shape[-1], step // per_byte, ACROSS)
    run = math.gcd(k_block, step)
    block = _along_k(frame, "block", S.ceildiv(length, run), step // run, ACROSS)

    def parameter(operand: Operand) -> str:
        *batch, n = template.index_of(outer)
        n, k = (0 if count == 1 else i for count, i in zip(operand.shape[-2:], (n // columns, block.position)))
        access = template.tile_of(*outer, block).access(operand.slot, operand.at(*batch, n, k * run // k_block))
        value = loaded(access.load("0"), operand.dtype)
        text = spelling.convert(value, operand.dtype, DataType.FLOAT32).code
        return f"nm.repeated({text}, {run})" if k != 0 and 1 < run < step else text

    packed = template.load(values, *outer, byte)
    definitions = [
        *byte.enter(_divided(start, per_byte)),
        *block.enter(_divided(start, run)),
        ("quantised", f"nm.nibbles({packed})" if op.bits == 4 else packed),
        ("zero", parameter(zero)),
        ("scale", parameter(scale)),
    ]
    return OperandTile("nm.decoded(quantised, zero, scale)", definitions)


def _along_k(frame: Frame, name: str, length: Dim, size: int, lie: str) -> Side:
    return template.side(frame, name, S.axis(name, length), size, lie)


def _divided(start: str | None, divisor: int) -> str | None:
    return start if start is None or divisor == 1 else f"{start} // {divisor}"
