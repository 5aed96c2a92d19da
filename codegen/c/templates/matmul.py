"""Fills the C template of a `Gemm`, and chooses how many rows go into a block.

The tile is 6 rows by 4 vectors (AVX-512, NEON) or 2 (AVX2, portable). The next weights are prefetched, and the epilogue
runs on each block while it is in the cache. Up to three rows decode quantised or 16-bit weights in registers.
"""

from __future__ import annotations

from typing import Any

from nox import symbolic as S
from nox.codegen.c import spelling
from nox.codegen.c.filler import Filler
from nox.codegen.c.gemm import (
    LEAST_PAIRED_ROWS,
    WORD_BYTES,
    Bfloat16Gemm,
    BlockwiseGemm,
    Gemm,
    IntegerGemm,
    QuantisedGemm,
    WideningGemm,
)
from nox.codegen.c.schedule import cost_per_element
from nox.codegen.c.template import TEMPLATES, CTemplate
from nox.codegen.c.toolchain import LONG_SUM, PAIRED_LINES, TILE_ROWS
from nox.dtypes import DataType
from nox.ir.kernel import Kernel, Template, extent, strides_of
from nox.ops.linear import ROW_BLOCK
from nox.symbolic import Dim
from nox.symbolic.printer import PRODUCT

_MOST_BLOCK_ROWS = 252
_LEAST_BLOCK_ROWS = 48  # also where the weights stay in the cache, so that the sums do too
_ROWS_SHARE, _NEAR_WEIGHTS_SHARE = 1 / 2, 1 / 4  # of the second cache: a block's rows, and weights that stay
_MOST_POINTERS = 12288
_MOST_QUANTISED_ROWS = 132  # threads that share a block each quantise it, so there should be several
FORMS = {
    Gemm: "floats",
    IntegerGemm: "integers",
    Bfloat16Gemm: "bfloat16",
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
    return S.product(stack) * extent(kernel.rows[-1]) * (rows + 5) * steps // 24


def fill(f: Filler) -> dict[str, Any]:
    op, (a, w, *_), dim, row = f.template.op, f.template.operands, f.body.dim, f.body.kernel.rows[-2]
    taps, k_size, columns = *a.shape[-2:], extent(f.body.kernel.rows[-1])
    assert isinstance(op, Gemm)
    width = S.bounds(w.shape[-2])[1]
    most_taps, most_k = (max(S.bounds(n)[1], 1) for n in (taps, k_size * a.dtype.itemsize // WORD_BYTES))
    is_blockwise = isinstance(op, BlockwiseGemm)
    # A block of a row or of a column is that many bytes, and two floats.
    row_floats = -(-most_k // ROW_BLOCK) * (ROW_BLOCK // WORD_BYTES + 2) if is_blockwise else most_k
    pairs = has_tables(f.template) and f.architecture.processor.has_spare_adders is not False
    row_floats *= most_taps if pairs else 1
    cache_bytes = f.architecture.processor.cache_bytes
    is_decoded = isinstance(op, QuantisedGemm | WideningGemm)  # again for each block, so their blocks stay long
    weight_bytes = S.bounds(S.product(w.shape[-4:]))[1] * w.dtype.itemsize
    is_near = not is_decoded and weight_bytes <= cache_bytes * _NEAR_WEIGHTS_SHARE
    block_rows = min(
        _MOST_QUANTISED_ROWS if is_blockwise else _MOST_BLOCK_ROWS,
        max(0 if is_near else int(cache_bytes * _ROWS_SHARE) // (4 * row_floats), _LEAST_BLOCK_ROWS),
        _MOST_POINTERS // most_taps,
        row.hi + TILE_ROWS,
    )
    block_rows -= block_rows % TILE_ROWS
    fitting_rows = cache_bytes // (4 * (most_k + max(S.bounds(columns)[1], 1)))
    may_stream = is_near and type(op) is Gemm and not pairs and row.hi >= fitting_rows
    decoded_floats = min(f.architecture.decoded_floats, most_taps * most_k * width)
    at = (*f.stack, row, 0 if taps == 1 else S.axis("tap", taps), 0)
    panel = S.axis("panel", w.shape[-4])
    return {
        "op": op,
        "form": FORMS[type(op)],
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
        "block_rows": block_rows,
        "is_banded": bool(f.body.banded),
        "streaming": _streaming(f, fitting_rows, block_rows) if may_stream else None,
        "row_start": f.row_or_zeros(a, *at),
        "pairs": _pairs(f, panel, most_taps * most_k) if pairs else None,
        "panels": panel_pointers(f, panel),
        "quantised": quantised_panel(f, op, panel) if is_decoded else None,
    }


def _streaming(f: Filler, fitting_rows: int, block_rows: int) -> dict[str, Any] | None:
    """What to prefetch for the next block: its rows, and the places that the epilogue will store to."""
    kernel, banded = f.body.kernel, f.body.banded
    row, column = kernel.rows[-2:]
    plain = (s for s in kernel.stores if s.slot not in banded and strides_of(s.offset, [column]) == (1,))
    ahead = [
        (f.body.slots[s.slot], S.substitute(s.offset, {row: row + block_rows})) for s in plain if not kernel.lookups
    ]
    results = [f"__builtin_prefetch({name} + {f.body.dim(offset, PRODUCT)}, 1, 2)" for name, offset in ahead]
    reads = f.template.operands[0].slot not in banded
    return {"rows": fitting_rows, "reads": reads, "results": results} if reads or results else None


def has_tables(template: Template) -> bool:
    return isinstance(template.op, Gemm) and template.op.takes_tables and len(template.operands) > 2


def _pairs(f: Filler, panel: Dim, k_size: int) -> dict[str, Any]:
    (table, sizes), rows = f.template.operands[-2:], "all_rows" if f.body.banded else "rows"
    tile = f"NOX_LANES == {f.architecture.lanes} && NOX_VECTORS == {f.architecture.vectors}"  # that the panels fit
    asks = "" if f.architecture.processor.has_spare_adders else "team.traits & NOX_SPARE_ADDERS && "
    return {
        "condition": f"{asks}{tile} && {rows} >= {LEAST_PAIRED_ROWS}",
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


TEMPLATES.add(CTemplate("kernels/c/gemm.c.j2", cycles, fill), *FORMS)
