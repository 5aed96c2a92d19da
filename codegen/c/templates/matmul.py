"""Fills the C template of a `Gemm`, and chooses how many rows go into a block.

The tile is 6 rows by 4 vectors (AVX-512, NEON) or 2 (AVX2, portable). The next weights are prefetched, and the epilogue
runs on each block while it is in the cache. Up to three rows decode quantised or 16-bit weights in registers.
"""

from __future__ import annotations

from typing import Any

from nox import symbolic as S
from nox.codegen.c import spelling
from nox.codegen.c.filler import Filler
from nox.codegen.c.gemm import LEAST_PAIRED_ROWS, WORD_BYTES, BlockwiseGemm, Gemm, IntegerGemm, QuantisedGemm, WideningGemm
from nox.codegen.c.schedule import cost_per_element
from nox.codegen.c.template import TEMPLATES, CTemplate
from nox.codegen.c.toolchain import LONG_SUM, PAIRED_LINES, TILE_ROWS
from nox.dtypes import DataType
from nox.ir.kernel import Kernel, Template, extent
from nox.ops.linear import ROW_BLOCK
from nox.symbolic import Dim

_MOST_BLOCK_ROWS = 252
_ROW_BLOCK_VECTORS = 8192  # a block's rows stay in the second-level cache, which is larger where vectors are wider
_NEAR_WEIGHT_BYTES = 1 << 18  # weights that stay in the cache are better served by short blocks, whose sums do too
_NEAR_BLOCK_ROWS = 24
_MOST_POINTERS = 12288
_MOST_QUANTISED_ROWS = 132  # threads that share a block each quantise it, so there should be several
_FORMS = {
    Gemm: "floats",
    IntegerGemm: "integers",
    QuantisedGemm: "quantised",
    WideningGemm: "widening",
    BlockwiseGemm: "blockwise",
}


def cycles(kernel: Kernel) -> Dim:
    """Few rows cost as much as several, because the weights must still be fetched."""
    assert kernel.template is not None
    left = kernel.template.operands[0]
    *stack, rows, taps, k_size = left.shape
    steps = taps * k_size // (WORD_BYTES // left.dtype.itemsize) + cost_per_element(kernel)
    return S.product(stack) * extent(kernel.rows[-1]) * (rows + 3) * steps // 24


def fill(f: Filler) -> dict[str, Any]:
    op, (a, w, *_), dim, row = f.template.op, f.template.operands, f.body.dim, f.body.kernel.rows[-2]
    taps, k_size, columns = *a.shape[-2:], extent(f.body.kernel.rows[-1])
    assert isinstance(op, Gemm)
    width = S.bounds(w.shape[-2])[1]
    most_taps, most_k = (max(S.bounds(n)[1], 1) for n in (taps, k_size * a.dtype.itemsize // WORD_BYTES))
    is_blockwise = isinstance(op, BlockwiseGemm)
    # A block of a row or of a column is that many bytes, and two floats.
    row_floats = -(-most_k // ROW_BLOCK) * (ROW_BLOCK // WORD_BYTES + 2) if is_blockwise else most_k
    row_floats *= most_taps if has_tables(f.template) else 1
    block_rows = min(
        _MOST_QUANTISED_ROWS if is_blockwise else _MOST_BLOCK_ROWS,
        max(_ROW_BLOCK_VECTORS * f.architecture.lanes // row_floats, 48),
        _MOST_POINTERS // most_taps,
        row.hi + TILE_ROWS,
    )
    is_decoded = isinstance(op, QuantisedGemm | WideningGemm)  # again for each block, so their blocks stay long
    if S.at_most(S.product(w.shape[-4:]) * w.dtype.itemsize, _NEAR_WEIGHT_BYTES) and not is_decoded:
        block_rows = min(block_rows, 60 if has_tables(f.template) else _NEAR_BLOCK_ROWS)
    decoded_floats = min(f.architecture.decoded_floats, most_taps * most_k * width)
    at = (*f.stack, row, 0 if taps == 1 else S.axis("tap", taps), 0)
    panel = S.axis("panel", w.shape[-4])
    return {
        "op": op,
        "form": _FORMS[type(op)],
        "row_type": spelling.storage_type(a.dtype),
        "sum_type": "float" if a.dtype.is_float else "int32_t",
        "taps": dim(taps),
        "k_size": dim(k_size),
        "columns": dim(columns),
        "width": width,
        "whole_panels": S.exact_quotient(columns, width) is not None,
        "most_taps": most_taps,
        "decoded_floats": row_floats * width if is_blockwise else decoded_floats if is_decoded else 0,
        "row_floats": row_floats,
        "is_long": a.dtype.is_float and not is_blockwise and most_taps * most_k > LONG_SUM,
        "block_rows": block_rows - block_rows % TILE_ROWS,
        "row_start": f.row_or_zeros(a, *at),
        "pairs": _pairs(f, panel, most_taps * most_k) if has_tables(f.template) else None,
        "panels": panel_pointers(f, panel),
        "quantised": quantised_panel(f, op, panel) if is_decoded else None,
    }


def has_tables(template: Template) -> bool:
    return isinstance(template.op, Gemm) and template.op.takes_tables and len(template.operands) > 2


def _pairs(f: Filler, panel: Dim, k_size: int) -> dict[str, Any]:
    table, sizes = f.template.operands[-2:]
    return {
        "condition": f"team.traits & NOX_SPARE_ADDERS && NOX_LANES == 16 && rows >= {LEAST_PAIRED_ROWS}",
        "k_size": -(-k_size // PAIRED_LINES) * PAIRED_LINES,
        "lines": PAIRED_LINES,
        "table": f.pointer(table, *f.stack, panel, 0, 0, 0, reach=S.product(table.shape[-3:])),
        "sizes": f.pointer(sizes, *f.stack, 0, 0, 0, 0, reach=sizes.shape[-2]),
    }


def panel_pointers(f: Filler, panel: Dim) -> list[str]:
    """Where one panel begins in each operand that holds the weights."""
    parts = f.template.operands[1 : -2 if has_tables(f.template) else None]
    return [f.pointer(each, *f.stack, panel, 0, 0, 0, reach=S.product(each.shape[-3:])) for each in parts]


def quantised_panel(f: Filler, form: Gemm, panel: Dim) -> str:
    """The initialiser of a `nox_quantised_panel`, which decodes into the array `decoded`."""
    words, *parameters = panel_pointers(f, panel)
    if isinstance(form, QuantisedGemm):
        zero = f".zeros = {parameters[1]}" if form.zero is None else f".zero = {form.zero}"
        fields = f".words = {words}, .bits = {form.bits}, .block = {form.block}, .scales = {parameters[0]}, {zero}"
    else:
        fields = f".words = (const uint8_t *)({words}), .bits = 16"
    is_bfloat16 = any(each.dtype is DataType.BFLOAT16 for each in f.template.operands)
    return f"{{{fields}, .is_bfloat16 = {str(is_bfloat16).lower()}, .decoded = decoded}}"


TEMPLATES.add(CTemplate("kernels/c/gemm.c.j2", cycles, fill), *_FORMS)
