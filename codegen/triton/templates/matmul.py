"""The matmul template, and the rule that chooses between it and cuBLAS. `matmul_schedules` chooses its tiles."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from nox import symbolic as S
from nox.codegen.triton import matmul_operands, matmul_schedules, spelling, splitting, template
from nox.codegen.triton.frame import Definition, Frame, defined
from nox.codegen.triton.library import CHUNK, is_too_long
from nox.codegen.triton.printer import TEMPLATES, TritonTemplate
from nox.codegen.triton.quantised import (
    DecodingMatmul,
    IntegerMatmul,
    TransposedDecodingMatmul,
    stacked_like,
    transposed,
    unstacked,
)
from nox.codegen.triton.schedule import VECTOR_BYTES
from nox.codegen.triton.spec import PrintedKernel, Settings, Variant
from nox.codegen.triton.tile import ACROSS, DOWN, Side, Tile, is_multiple
from nox.dtypes import DataType
from nox.ir.graph import TensorType, Value
from nox.ir.kernel import Kernel
from nox.ops.builder import Builder
from nox.ops.elementwise import Copy
from nox.ops.linear import Matmul
from nox.ops.primitive import Array, Packing
from nox.ops.views import Transpose
from nox.runtime.program import Launch
from nox.symbolic import Dim, Shape
from nox.symbolic.domain import Domain

LONG_K = 2048
BAND = 8  # rows of tiles whose programs run together, so that they find each other's operands in the cache
_VARIABLES = ["m", "n", "sums", "start", "tile", "band", "rows_of_band", "place", "a", "b", "other_sums"]


class _Schedule(NamedTuple):
    summary: str
    lines: list[str]
    programs: Dim


class _Loop(NamedTuple):
    """Along K. `lanes` of the running sums share the terms of one result."""

    shape: tuple[int, int]
    step: int
    a: matmul_operands.OperandTile
    b: matmul_operands.OperandTile
    multiply: str
    lanes: int = 1
    stages: int = 1


@dataclass(frozen=True)
class TiledMatmul(Matmul):
    """A matmul that a template computes, from operands that are contiguous along either of their last two axes.

    If `is_packed`, the second is constant weights `[..., N, K]`. Every schedule reads whole words of those along K.
    """

    is_packed: bool = False

    takes_prologue = pairs_columns = True

    @property
    def label(self) -> str:
        return "matmul"

    def packing(self, weights: TensorType) -> Packing | None:
        return Packing(width=1) if self.is_packed else None

    def infer(self, *inputs: TensorType) -> TensorType:
        return inputs[0].with_shape((*inputs[0].shape[:-1], inputs[1].shape[-2 if self.is_packed else -1]))

    def evaluate(self, *inputs: Array) -> Array:
        return super().evaluate(inputs[0], inputs[1].swapaxes(-1, -2) if self.is_packed else inputs[1])

    def accepts(self, operand: int, shape: Shape, strides: Sequence[Dim | None]) -> bool:
        return None not in strides[-2:] and 1 in strides[-2:]


def tiled_matmul(b: Builder, op: TiledMatmul, x: Value, y: Value) -> Value | None:
    """`x @ y` by the template, if it prefers that."""
    weights = unstacked(b, y)
    is_constant = weights.constant is not None and 0 not in y.shape
    if not prefers_template(x, y, b.context.domain, is_constant):
        return None
    if not is_constant:
        return b.emit(op, x, y)
    return b.emit(replace(op, is_packed=True), x, stacked_like(b, b.emit(Copy(), transposed(b, weights)), x))


def prefers_template(x: Value, y: Value, domain: Domain, is_packed: bool = False) -> bool:
    """Whether `x @ y` should go to the template, which takes its epilogue along, rather than to cuBLAS.

    The template saves a launch and the result's way to memory and back, and unlike a library call it can stay in one
    CUDA graph as shapes change. It needs rows of whole 16-byte words. Packed weights have those whatever N is, and take
    it at any K. Other operands go to cuBLAS if K is long and the result is narrow, as in the gradient of a layer's
    weights. It also takes a matmul that cuBLAS would be given in chunks, if their results would need much memory.
    """
    k_size, width = y.shape[-2:]
    if x.dtype.compute is not DataType.FLOAT32:
        return False
    if is_too_long(x.dtype, k_size, domain) and min(domain.maximum(n) for n in (x.shape[-2], width)) > CHUNK // 4:
        return True
    lengths = (k_size,) if is_packed else (k_size, width)
    is_aligned = _are_whole_words(lengths, x.dtype)
    if not is_packed and k_size != 0 and _is_transposed(x) and not _is_transposed(y):  # no row lies along K
        is_aligned |= _are_whole_words((x.shape[-2], width), x.dtype)
    return is_aligned and (is_packed or domain.maximum(k_size) <= max(LONG_K, domain.maximum(width)))


def _are_whole_words(lengths: Shape, dtype: DataType) -> bool:
    return all(is_multiple(n * dtype.itemsize, VECTOR_BYTES) and n != 0 for n in lengths)


def _is_transposed(matrix: Value) -> bool:
    view = matrix.made_by(Transpose)
    return view is not None and view.axes[-2] == matrix.rank - 1


def print_matmul(launch: Launch, name: str, settings: Settings, variant: Variant) -> PrintedKernel:
    reserved = [*_VARIABLES, *matmul_operands.VARIABLES, *template.BANKING_VARIABLES, *splitting.VARIABLES]
    frame = Frame(launch, settings, reserved)
    split = matmul_schedules.split(launch.kernel, settings, variant)
    schedule = _by_row if matmul_schedules.is_by_row(variant) else _by_tile
    summary, lines, programs = schedule(frame, splitting.Parts(frame, split), variant)
    if split:
        summary += " In a small grid, it takes a part of K."
    return frame.finish(name, summary, lines, programs, variant)


def _by_tile(frame: Frame, parts: splitting.Parts, variant: Variant) -> _Schedule:
    kernel, settings, (height, width, step) = frame.kernel, frame.settings, variant.tile
    assert kernel.template
    dtype = kernel.template.operands[0].dtype
    # Tensor cores take only their first operand from registers, so decoded weights go first and the tile is transposed.
    is_transposed = type(kernel.template.op) is DecodingMatmul
    batch = template.batch_sides(frame, kernel.rows[:-2])
    m = template.side(frame, "m", kernel.rows[-2], height, ACROSS if is_transposed else DOWN)
    n = template.side(frame, "n", kernel.rows[-1], width, DOWN if is_transposed else ACROSS)
    if is_banded := settings.domain.maximum(m.blocks) > BAND and settings.domain.maximum(n.blocks) > BAND:
        tile = frame.alias(S.axis("tile", m.blocks * n.blocks), "tile")
        programs, definitions = parts.spread([*batch, Side(frame, "tile", [tile], 1)])
        definitions += [
            ("band", frame.dim(tile // (n.blocks * BAND) * BAND)),
            ("rows_of_band", f"tl.minimum({frame.dim(m.blocks)} - band, {BAND})"),
            ("place", frame.dim(tile % (n.blocks * BAND))),
            *m.enter(f"(band + place % rows_of_band) * {height}"),
            *n.enter(f"place // rows_of_band * {width}"),
        ]
    else:
        programs, definitions = parts.spread([*batch, m, n])
    across, down = ("k_across", step, ACROSS), ("k_down", step, DOWN)
    if is_transposed:
        a, b = matmul_operands.right(frame, [*batch, n], *across), matmul_operands.left(frame, [*batch, m], *down)
        a = _narrowed(a, dtype)
    else:
        a, b = matmul_operands.left(frame, [*batch, m], *across), matmul_operands.right(frame, [*batch, n], *down)
        b = _narrowed(b, dtype) if isinstance(kernel.template.op, TransposedDecodingMatmul) else b
    result = Tile(frame, n, m) if is_transposed else Tile(frame, m, n)
    multiply = f"nm.dot(a, b, sums{template.dot_options(dtype, settings)})"
    if is_transposed and any(gpu.has_asynchronous_dots for gpu in settings.gpus):
        multiply = f"nm.awaited({multiply})"
    sums = splitting.Partial("sums", (width, height) if is_transposed else (height, width), m.inside, _sum_type(kernel))
    loop = _Loop(sums.shape, step, a, b, f"sums = {multiply}")
    lines = _lines(frame, parts, definitions, loop, _ending(parts, sums, result))
    order = f" Programs go down bands of {BAND} tiles, to share operands in the cache." if is_banded else ""
    return _Schedule(f"A program multiplies a tile of {height} by {width}.{order}", lines, programs)


def _narrowed(decoded: matmul_operands.OperandTile, dtype: DataType) -> matmul_operands.OperandTile:
    return replace(decoded, code=spelling.convert(spelling.Text(decoded.code), DataType.FLOAT32, dtype).code)


def _by_row(frame: Frame, parts: splitting.Parts, variant: Variant) -> _Schedule:
    kernel, (_, width, step) = frame.kernel, variant.tile
    assert kernel.template
    x, y = kernel.template.operands[:2]
    batch = template.batch_sides(frame, kernel.rows[:-2])
    m = template.side(frame, "m", kernel.rows[-2], 1)
    n = template.side(frame, "n", kernel.rows[-1], width, DOWN)
    programs, definitions = parts.spread([*batch, n, m])
    a = matmul_operands.left(frame, [*batch, m], "k", step, ACROSS)
    b = matmul_operands.right(frame, [*batch, n], "k" if y.shape[-1] == x.shape[-1] else "weight_k", step, ACROSS)
    a = replace(a, code=template.computed(x, a.code))
    if not isinstance(kernel.template.op, IntegerMatmul | DecodingMatmul):
        b = replace(b, code=template.computed(y, b.code))
    multiply = "sums = tl.fma(a, b, sums)" if x.dtype.is_float else "sums += a.to(tl.int32) * b.to(tl.int32)"
    loop = _Loop((width, step), step, a, b, multiply, lanes=step, stages=variant.num_stages)
    ending = _ending(parts, splitting.Partial("sums", (width, 1), dtype=_sum_type(kernel)), Tile(frame, m, n))
    lines = _lines(frame, parts, definitions, loop, ["sums = nm.reduce_add(sums, 1, keep_dims=True)", *ending])
    return _Schedule(f"A program takes {width} columns of one row, and its threads share K.", lines, programs)


def _sum_type(kernel: Kernel) -> DataType:
    return DataType.INT32 if kernel.template and isinstance(kernel.template.op, IntegerMatmul) else DataType.FLOAT32


def _ending(parts: splitting.Parts, sums: splitting.Partial, result: Tile) -> list[str]:
    return parts.merged([sums], ["sums += other_sums"], template.epilogue(result, "sums", sums.dtype))


def _lines(
    frame: Frame, parts: splitting.Parts, definitions: Sequence[Definition], loop: _Loop, ending: Sequence[str]
) -> list[str]:
    form = frame.kernel.template
    assert form
    k_size, a, b = matmul_operands.k_size_of(form), loop.a, loop.b
    sharing, begin, stop = parts.span(0, frame.dim(k_size), loop.step)
    # Triton multiplies in the threads that hold the last operand, so for one row the weights must come last.
    loads = [*a.definitions, ("a", a.code), *b.definitions, ("b", b.code)]
    return template.lines_of(
        "matmul",
        definitions,
        shape=list(loop.shape),
        dtype=spelling.type_name(_sum_type(frame.kernel)),
        sharing=[*a.before, *b.before, *sharing],
        begin=begin,
        stop=stop,
        step=loop.step,
        stages=loop.stages,
        section=template.section(form.operands[0].dtype, frame.settings.domain.maximum(k_size), loop.step, loop.lanes),
        multiplying=defined(list(dict.fromkeys(loads)), [loop.multiply]),
        epilogue=ending,
    )


TEMPLATE = TritonTemplate(matmul_schedules.variants, print_matmul, matmul_schedules.by_size, matmul_schedules.split)
TEMPLATES.add(TEMPLATE, TiledMatmul, IntegerMatmul, DecodingMatmul, TransposedDecodingMatmul)
