"""Chooses and fills the hand-scheduled C kernels of kernels/c."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from nox import symbolic as S
from nox.codegen.c import attention, segments, spelling, winograd
from nox.codegen.c.body import Body
from nox.codegen.c.filler import Filler
from nox.codegen.c.gemm import WORD_BYTES, CodedGemm, Gemm, IntegerGemm
from nox.codegen.c.schedule import cost_per_element
from nox.codegen.c.toolchain import Architecture
from nox.codegen.render import render
from nox.dtypes import DataType
from nox.ir.kernel import Kernel, extent
from nox.ir.vocabulary import identity
from nox.ops.linear import Attention
from nox.ops.ordering import Argsort, Scan, Suppress
from nox.ops.segments import SegmentAttention, SegmentReduce
from nox.symbolic import Dim
from nox.symbolic.printer import PRODUCT

_TILE_ROWS = 6
_MOST_BLOCK_ROWS = 252
_ROW_BLOCK_VECTORS = 8192  # a block's rows stay in the second-level cache, which is larger where vectors are wider
_NEAR_WEIGHT_BYTES = 1 << 18  # weights that stay in the cache are better served by short blocks, whose sums do too
_NEAR_BLOCK_ROWS = 24
_MOST_POINTERS = 12288


def template_cycles(kernel: Kernel) -> Dim:
    """A rough count for one thread, which only decides how many threads are used."""
    assert kernel.template is not None
    op, operands = kernel.template.op, kernel.template.operands
    results = S.product(map(extent, kernel.rows))
    if isinstance(op, Gemm):  # few rows cost as much as several, because the weights must still be fetched
        rows, taps, depth = operands[0].shape[-3:]
        steps = taps * depth // (WORD_BYTES // operands[0].dtype.itemsize) + cost_per_element(kernel)
        return S.product(operands[0].shape[:-3]) * op.columns * (rows + 3) * steps // 24
    if isinstance(op, winograd.Winograd):
        return results * operands[0].shape[-1] // 8
    if isinstance(op, Attention):
        return attention.cycles(kernel.template)
    if isinstance(op, SegmentReduce):
        return segments.cycles(kernel.template)
    reading = S.product(operands[0].shape) * 2 if isinstance(op, Argsort) else 0
    return reading + results * {Scan: 3, Argsort: 30, Suppress: 60}[type(op)]


def print_template(body: Body, architecture: Architecture) -> None:
    template = body.kernel.template
    assert template is not None
    filler = Filler(body, template, architecture)
    name, fill = _TEMPLATES[type(template.op)]
    common = {
        "row": body.kernel.rows[-2].name,
        "column": body.kernel.rows[-1].name,
        "rows": body.dim(extent(body.kernel.rows[-2])),
        "length": body.dim(extent(body.kernel.rows[-1])),
        "stacked": body.dim(S.product(map(extent, body.kernel.rows[:-2])), PRODUCT),
        "cycles": body.dim(template_cycles(body.kernel)),
        "scratch": "0" if template.scratch is None else body.slots[template.scratch],
        "batch": filler.batch,
        "store": filler.store,
    }
    body.line(*render(f"kernels/c/{name}.c.j2", **common, **fill(filler)).splitlines())


def _gemm(f: Filler) -> dict[str, Any]:
    op, (a, w, *_), dim, row = f.template.op, f.template.operands, f.body.dim, f.body.kernel.rows[-2]
    taps, depth, columns = *a.shape[-2:], extent(f.body.kernel.rows[-1])
    width = S.bounds(w.shape[-1])[1] * w.dtype.itemsize // WORD_BYTES
    most_taps, most_depth = (max(S.bounds(n)[1], 1) for n in (taps, depth * a.dtype.itemsize // WORD_BYTES))
    block_rows = min(
        _MOST_BLOCK_ROWS,
        max(_ROW_BLOCK_VECTORS * f.architecture.lanes // most_depth, 48),
        _MOST_POINTERS // most_taps,
        row.hi + _TILE_ROWS,
    )
    # Coded weights are decoded again for each block, so theirs stay long.
    if S.at_most(S.product(w.shape[-3:]) * w.dtype.itemsize, _NEAR_WEIGHT_BYTES) and not isinstance(op, CodedGemm):
        block_rows = min(block_rows, _NEAR_BLOCK_ROWS)
    at = (*f.stack, row, 0 if taps == 1 else S.axis("tap", taps), 0)
    panel = (*f.stack, S.axis("panel", w.shape[-3]), 0, 0)
    return {
        "op": op,
        "form": {Gemm: "floats", IntegerGemm: "integers", CodedGemm: "codes"}[type(op)],
        "row_type": spelling.storage_type(a.dtype),
        "sum_type": "float" if a.dtype.is_float else "int32_t",
        "taps": dim(taps),
        "depth": dim(depth),
        "columns": dim(columns),
        "width": width,
        "whole_panels": S.exact_quotient(columns, width) is not None,
        "most_taps": most_taps,
        "block_rows": block_rows - block_rows % _TILE_ROWS,
        "row_start": f.row_or_zeros(a, *at),
        "panels": [f.pointer(each, *panel, reach=S.product(each.shape[-2:])) for each in f.template.operands[1:]],
    }


def _winograd(f: Filler) -> dict[str, Any]:
    op, (x, w), dim = f.template.op, f.template.operands, f.body.dim
    assert isinstance(op, winograd.Winograd)
    image, line = f.body.kernel.rows[:2]
    channels, width = x.shape[-1], S.bounds(w.shape[-1])[1]
    at: tuple[Dim, ...] = (*(S.axis(name, n) for name, n in zip(("image", "y", "x"), x.shape)), 0)
    point = S.axis("point", (op.outputs + 2) ** 2)
    return {
        "outputs": op.outputs,
        "channels": channels,
        "width": width,
        "whole_panels": op.filters % width == 0,
        "block_tiles": winograd.BLOCK_TILES,
        "gap": winograd.PLANE_GAP,
        "image": image.name,
        "line": line.name,
        "images": dim(extent(image), PRODUCT),
        "height": dim(extent(line)),
        "pixel_start": f.row_or_zeros(x, *at),
        "panel_start": f.pointer(w, S.axis("panel", w.shape[0]), point * channels, 0, reach=channels * width),
    }


def _scan(f: Filler) -> dict[str, Any]:
    op, (x,) = f.template.op, f.template.operands
    assert isinstance(op, Scan)
    running = DataType.FLOAT64 if x.dtype.is_float else x.dtype
    return {
        "running_type": spelling.value_type(running),
        "result_type": spelling.value_type(x.dtype.compute),
        "start": spelling.constant(identity(op.op, running), running),
        "operator": "+" if op.op == "add" else "*",
        "element": f.element(x, *f.body.kernel.rows),
    }


def _argsort(f: Filler) -> dict[str, Any]:
    op, (x,) = f.template.op, f.template.operands
    assert isinstance(op, Argsort)
    kind = spelling.value_type(x.dtype.compute) if x.dtype.is_float else "unsigned" if x.dtype.is_unsigned else "signed"
    return {
        "key": f"nox_key_{kind}({f.element(x, f.body.kernel.rows[0], S.axis('at', x.shape[1]))})",
        "whole": f.body.dim(x.shape[1]),
        "descending": op.descending,
        "selects": op.count is not None,
    }


def _suppress(f: Filler) -> dict[str, Any]:
    (boxes, labels, threshold, limit), at = f.template.operands, f.body.kernel.rows
    return {
        "box": f.pointer(boxes, *at, 0, reach=4),
        "label": f.element(labels, *at),
        "threshold": f.element(threshold),
        "limit": f.element(limit),
    }


_TEMPLATES: dict[type, tuple[str, Callable[[Filler], dict[str, Any]]]] = {
    **dict.fromkeys((Gemm, IntegerGemm, CodedGemm), ("gemm", _gemm)),
    winograd.Winograd: ("winograd", _winograd),
    Attention: ("attention", attention.fill),
    SegmentAttention: ("attention", attention.fill),
    SegmentReduce: ("segment_reduce", segments.fill),
    Scan: ("scan", _scan),
    Argsort: ("argsort", _argsort),
    Suppress: ("suppress", _suppress),
}
