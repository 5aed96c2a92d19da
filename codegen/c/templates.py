"""Fills the hand-scheduled C kernels of kernels/c: their operands' addresses, and the fused code of their hooks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from nox import symbolic as S
from nox.codegen.c import spelling, winograd
from nox.codegen.c.body import Body, Scope
from nox.codegen.c.products import Gemm
from nox.codegen.c.schedule import cost_per_element
from nox.codegen.c.toolchain import Architecture
from nox.codegen.render import render
from nox.dtypes import DataType
from nox.ir import scalar as K
from nox.ir.kernel import Kernel, Operand, Template, extent
from nox.ir.vocabulary import identity
from nox.ops.linear import Attention
from nox.ops.ordering import Argsort, Scan, Suppress
from nox.symbolic import Dim, Sym
from nox.symbolic.printer import PRIMARY, PRODUCT

_TILE_ROWS = 6
_MOST_BLOCK_ROWS = 252
_ROW_BLOCK_VECTORS = 8192  # a block's rows stay in the second-level cache, which is larger where vectors are wider
_NEAR_WEIGHT_FLOATS = 1 << 16  # weights that stay in the cache are better served by short blocks, whose sums do too
_NEAR_BLOCK_ROWS = 24
_MOST_POINTERS = 12288
_KEY_BLOCK = 96  # at least the widest block of queries


def template_cycles(kernel: Kernel) -> Dim:
    """A rough count for one thread, which only decides how many threads are used."""
    assert kernel.template is not None
    op, operands = kernel.template.op, kernel.template.operands
    results = S.product(map(extent, kernel.rows))
    if isinstance(op, Gemm):  # few rows cost as much as several, because the weights must still be fetched
        rows, taps, depth = operands[0].shape[-3:]
        return (
            S.product(operands[0].shape[:-3])
            * op.columns
            * (rows + 3)
            * (taps * depth + cost_per_element(kernel))
            // 24
        )
    if isinstance(op, winograd.Winograd):
        return results * operands[0].shape[-1] // 8
    if isinstance(op, Attention):
        return S.product(operands[1].shape) * (operands[0].shape[-2] + 16) // 8
    return results * {Scan: 3, Argsort: 30, Suppress: 60}[type(op)]


def print_template(body: Body, architecture: Architecture) -> None:
    template = body.kernel.template
    assert template is not None
    filler = _Filler(body, template, architecture)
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


@dataclass(frozen=True)
class _Filler:
    body: Body
    template: Template
    architecture: Architecture

    @property
    def stack(self) -> tuple[Dim, ...]:
        """The index of one matrix in the stack."""
        return tuple(0 if axis.limit == 0 else axis for axis in self.body.kernel.rows[:-2])

    def batch(self, position: str) -> list[str]:
        """Gives the leading axes their values from a matrix's position in the stack."""
        axes = [axis for axis in self.stack if isinstance(axis, Sym)]
        extents = [extent(axis) for axis in axes]
        digits = S.unflatten(S.axis(f"({position})", S.product(extents)), extents)
        return [f"const int64_t {axis.name} = {self.body.dim(digit)};" for axis, digit in zip(axes, digits)]

    def pointer(self, operand: Operand, *index: Dim, reach: Dim = 1) -> str:
        """The address of an element, from which the kernel goes on for `reach` elements."""
        name, offset = self.body.slots[operand.slot], operand.at(*index)
        if self.body.debug:
            return f"{name} + nox_checked_span({self.body.dim(offset)}, {self.body.dim(reach)}, {name}_size)"
        return name if offset == 0 else f"{name} + {self.body.dim(offset, PRODUCT)}"

    def row_or_zeros(self, operand: Operand, *index: Dim) -> str:
        """The address of a row along the last axis, which may be padding."""
        exists, row = operand.exists_at(*index), self.pointer(operand, *index, reach=operand.shape[-1])
        if exists == 1:
            return row
        self.body.line(f"static float zeros[{max(S.bounds(operand.shape[-1])[1], 1)}];")
        return f"{self.body.dim.condition(exists, PRIMARY)} ? {row} : zeros"

    def element(self, operand: Operand, *index: Dim) -> str:
        """An element in its compute type."""
        text = self.body.element(operand.slot, operand.at(*index))
        return (
            text
            if operand.dtype is operand.dtype.compute
            else spelling.conversion(text, operand.dtype, DataType.FLOAT32)
        )

    def store(self, begin: str, end: str, result: str, ordered: bool = False) -> str:
        """The epilogue for a run of the last axis, where the other axes have their values."""
        kernel = self.body.kernel
        hole = next((s for s in kernel.scalars if isinstance(s, K.Hole) and s.name == "result"), None)
        return self.spliced(
            kernel.rows, kernel.rows[-1], (begin, end), hole, result, lambda: self.body.stores(kernel.stores), ordered
        )

    def spliced(
        self,
        axes: Sequence[Sym],
        inner: Sym,
        span: tuple[str, str],
        hole: K.Hole | None,
        value: str,
        finish: Callable[[], None],
        ordered: bool = False,
    ) -> str:
        body = self.body
        outer, body.scopes = body.scopes, [Scope(frozenset(axes) - {inner})]
        with body.loop(inner, *span, pragma=None if ordered else "omp simd") as scope:
            if hole is not None:
                body.line(f"const {spelling.value_type(hole.dtype)} {hole.name} = {value};")
                scope.names[hole] = hole.name
            finish()
        text, body.scopes = "\n".join(body.scopes[0].lines), outer
        return text


def _gemm(f: _Filler) -> dict[str, Any]:
    (a, w), dim, row = f.template.operands, f.body.dim, f.body.kernel.rows[-2]
    taps, depth, columns = *a.shape[-2:], extent(f.body.kernel.rows[-1])
    width = S.bounds(w.shape[-1])[1]
    most_taps, most_depth = (max(S.bounds(n)[1], 1) for n in (taps, depth))
    block_rows = min(
        _MOST_BLOCK_ROWS,
        max(_ROW_BLOCK_VECTORS * f.architecture.lanes // most_depth, 48),
        _MOST_POINTERS // most_taps,
        row.hi + _TILE_ROWS,
    )
    if S.at_most(S.product(w.shape[-3:]), _NEAR_WEIGHT_FLOATS):
        block_rows = min(block_rows, _NEAR_BLOCK_ROWS)
    at = (*f.stack, row, 0 if taps == 1 else S.axis("tap", taps), 0)
    return {
        "taps": dim(taps),
        "depth": dim(depth),
        "columns": dim(columns),
        "width": width,
        "whole_panels": S.exact_quotient(columns, width) is not None,
        "most_taps": most_taps,
        "block_rows": block_rows - block_rows % _TILE_ROWS,
        "row_start": f.row_or_zeros(a, *at),
        "panel_start": f.pointer(w, *f.stack, S.axis("panel", w.shape[-3]), 0, 0, reach=w.shape[-2] * width),
    }


def _winograd(f: _Filler) -> dict[str, Any]:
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


def _attention(f: _Filler) -> dict[str, Any]:
    op, hook, body = f.template.op, f.template.hook, f.body
    assert isinstance(op, Attention) and hook is not None
    q, k, v = f.template.operands
    (queries, depth), (keys, value_depth) = q.shape[-2:], v.shape[-2:]
    key, query = S.axis("key", keys), S.axis("query", queries)
    # The hook's own axes take the names that the template's loops give them.
    renamed = dict(zip(hook.axes, (*body.kernel.rows[:-2], query, key)))
    scoring = Kernel((), (), (), (), body.kernel.slots, body.kernel.dims, f.template).map_dims(
        lambda d: S.substitute(d, renamed)
    )
    adjust = ""
    if scoring.template and scoring.template.hook and not isinstance(score := scoring.template.hook.value, K.Hole):
        inner = _Filler(Body(scoring, body.debug), f.template, f.architecture)
        adjust = inner.spliced(
            [*body.kernel.rows[:-2], query, key],
            query,
            ("first", "first + count"),
            K.Hole(DataType.FLOAT32, "score"),
            "line[query - first]",
            lambda: inner.body.line(f"line[query - first] = {inner.body.bare(score)};"),
        )
    result = f"line[{body.kernel.rows[-1].name}] * scale"
    return {
        "width": f.architecture.lanes * f.architecture.vectors,
        "key_block": _KEY_BLOCK,
        "queries": body.dim(queries),
        "keys": body.dim(keys),
        "depth": depth,
        "value_depth": value_depth,
        "query_start": f.pointer(q, *f.stack, S.axis("first", queries), 0, reach=depth),
        "query_stride": body.dim(_stride(q, -2)),
        "key_start": f.pointer(k, *f.stack, key, 0, reach=depth),
        "value_start": f.pointer(v, *f.stack, key, 0, reach=value_depth),
        "adjust": adjust,
        "result": {"none": result, "masked": f"sum == 0.0f ? 0.0f : {result}", "nan": f"sum > 0.0f ? {result} : 0.0f"}[
            op.zeroed
        ],
    }


def _stride(operand: Operand, axis: int) -> Dim:
    stride = operand.strides[axis]
    assert stride is not None
    return stride


def _scan(f: _Filler) -> dict[str, Any]:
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


def _argsort(f: _Filler) -> dict[str, Any]:
    op, (x,) = f.template.op, f.template.operands
    assert isinstance(op, Argsort)
    kind = spelling.value_type(x.dtype.compute) if x.dtype.is_float else "unsigned" if x.dtype.is_unsigned else "signed"
    return {"key": f"nox_key_{kind}({f.element(x, *f.body.kernel.rows)})", "descending": op.descending}


def _suppress(f: _Filler) -> dict[str, Any]:
    (boxes, labels, threshold, limit), at = f.template.operands, f.body.kernel.rows
    return {
        "box": f.pointer(boxes, *at, 0, reach=4),
        "label": f.element(labels, *at),
        "threshold": f.element(threshold),
        "limit": f.element(limit),
    }


_TEMPLATES: dict[type, tuple[str, Callable[[_Filler], dict[str, Any]]]] = {
    Gemm: ("gemm", _gemm),
    winograd.Winograd: ("winograd", _winograd),
    Attention: ("attention", _attention),
    Scan: ("scan", _scan),
    Argsort: ("argsort", _argsort),
    Suppress: ("suppress", _suppress),
}
