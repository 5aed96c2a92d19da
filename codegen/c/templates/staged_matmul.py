"""Fills the C template of the matmuls that pack their weights as they go, and chooses the size of a chunk.

A chunk stays in the second-level cache while a long block of rows passes it, so packing it costs little for each row.
"""

from __future__ import annotations

from typing import Any

from nox import symbolic as S
from nox.codegen.c.filler import Filler
from nox.codegen.c.gemm import Gemm, StagedGemm, TransposedGemm
from nox.codegen.c.template import TEMPLATES, CTemplate
from nox.codegen.c.templates.matmul import cycles, panel_pointers, quantised_panel
from nox.codegen.c.toolchain import LONG_SUM, TILE_ROWS
from nox.ir.kernel import extent

_MOST_BLOCK_ROWS = 504
_MOST_LINES = 512  # that are summed one after another, as in kernels/c/tiling.h
_CHUNK_VECTORS = 6144
_MOST_COLUMNS = 768  # a tile's sums stay in the first-level cache


def fill(f: Filler) -> dict[str, Any]:
    op, (a, w, *_), (*_, row, column) = f.template.op, f.template.operands, f.body.kernel.rows
    lanes, panel_width = f.architecture.lanes, f.architecture.lanes * f.architecture.vectors
    k_size = a.shape[-1]
    most_k, most_columns = (max(S.bounds(n)[1], 1) for n in (k_size, extent(column)))
    run = S.bounds(w.shape[-2])[1] if isinstance(op, TransposedGemm) else lanes
    chunk_lines = _in_equal_parts(most_k, _MOST_LINES, run)
    most_width = min(_CHUNK_VECTORS * lanes // chunk_lines, _MOST_COLUMNS)
    width = _in_equal_parts(most_columns, max(most_width, panel_width), panel_width)
    is_decoded = isinstance(op, TransposedGemm) and type(op.form) is not Gemm
    return {
        "k_size": f.body.dim(k_size),
        "panel_width": panel_width,
        "width": width,
        "tile_rows": TILE_ROWS,
        "block_rows": min(_MOST_BLOCK_ROWS, (max(row.hi, 0) // TILE_ROWS + 1) * TILE_ROWS),
        "chunk_lines": chunk_lines,
        "has_chunks": most_k > chunk_lines,
        "is_long": most_k > LONG_SUM,
        "section_lines": LONG_SUM - LONG_SUM % chunk_lines,
        "row_start": f.pointer(a, *f.stack, row, 0, 0, reach=k_size),
        "weights": _in_panels(f, is_decoded) if isinstance(op, TransposedGemm) else _in_matrix(f, chunk_lines),
        "quantised": quantised_panel(f, op.form, 0) if isinstance(op, TransposedGemm) and is_decoded else None,
        "decoded_floats": run * width,
    }


def _in_equal_parts(total: int, most: int, unit: int) -> int:
    """The size of a part, in whole units, that cuts `total` into as few as `most` allows, and about equal ones."""
    units = -(-total // unit)
    parts = -(-units // (most // unit))
    return -(-units // parts) * unit


def _in_matrix(f: Filler, chunk_lines: int) -> str:
    """The fields of a `nox_weights` for a plain matrix. If its columns are contiguous, each chunk is one run."""
    w = f.template.operands[1]
    (k_size, columns), (down, across) = w.shape[-2:], w.strides[-2:]
    assert down is not None and across is not None
    reach = ((k_size - 1) * down + (columns - 1) * across + 1) * S.ge(k_size, 1)
    start = f".floats = {f.pointer(w, *f.stack, 0, 0, reach=reach)}"
    if across == 1:
        return f"{start}, .stride = {f.body.dim(down)}"
    return f"{start}, .stride = {f.body.dim(across)}, .run = {chunk_lines}, .run_stride = {chunk_lines}"


def _in_panels(f: Filler, is_decoded: bool) -> str:
    """The same for the packed transpose, each of whose panels holds a run of all the columns."""
    w, *parameters = f.template.operands[1:]
    runs, panel = f".stride = {w.shape[-2]}, .run = {w.shape[-2]}", S.product(w.shape[-3:])
    if not is_decoded:
        return f".floats = {panel_pointers(f, 0)[0]}, {runs}, .run_stride = {panel}"
    scales = f", .scale_stride = {S.product(parameters[0].shape[-3:])}" if parameters else ""
    return f".quantised = &quantised, .decode = nox_decode, {runs}, .run_stride = {panel * w.dtype.itemsize}{scales}"


TEMPLATES.add(CTemplate("kernels/c/staged_gemm.c.j2", cycles, fill), StagedGemm, TransposedGemm)
