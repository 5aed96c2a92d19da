"""Fills the C templates that go through each row in order: scan, argsort and suppress."""

from __future__ import annotations

from typing import Any

from nox import symbolic as S
from nox.codegen.c import spelling
from nox.codegen.c.filler import Filler
from nox.codegen.c.template import TEMPLATES, CTemplate
from nox.dtypes import DataType
from nox.ir.kernel import Kernel, extent
from nox.ir.scalar_ops import identity
from nox.ops.ordering import Argsort, Scan, Suppress
from nox.symbolic import Dim

_CYCLES_PER_RESULT: dict[type, int] = {Scan: 3, Argsort: 30, Suppress: 60}
_LEAST_SCANNED_ROWS = 8  # that go side by side


def cycles(kernel: Kernel) -> Dim:
    assert kernel.template is not None
    op, operands = kernel.template.op, kernel.template.operands
    reading = S.product(operands[0].shape) * 2 if isinstance(op, Argsort) else 0
    return reading + S.product(map(extent, kernel.rows)) * _CYCLES_PER_RESULT[type(op)]


def fill_scan(f: Filler) -> dict[str, Any]:
    op, (x,) = f.template.op, f.template.operands
    assert isinstance(op, Scan)
    running = DataType.FLOAT64 if x.dtype.is_float else x.dtype
    term = f.element(x, *f.body.kernel.rows)
    row = f.body.kernel.rows[0]
    is_across = x.strides[-1] != 1 and row.hi >= _LEAST_SCANNED_ROWS
    total = f"running[{row.name} - begin]" if is_across else "running"
    updates = {"add": f"+= {term}", "mul": f"*= {term}", "max": f"= {term} > {total} ? {term} : {total}"}
    result = f"({spelling.value_type(x.dtype.compute)})({total} {updates[op.op]})"
    return {
        "running_type": spelling.value_type(running),
        "start": spelling.constant(identity(op.op, running), running),
        "result": result,
        "across": f.store_across("begin", "end", result) if is_across else None,
    }


def fill_argsort(f: Filler) -> dict[str, Any]:
    op, (x,) = f.template.op, f.template.operands
    assert isinstance(op, Argsort)
    kind = spelling.value_type(x.dtype.compute) if x.dtype.is_float else "unsigned" if x.dtype.is_unsigned else "signed"
    return {
        "key": f"nox_key_{kind}({f.element(x, f.body.kernel.rows[0], S.axis('at', x.shape[1]))})",
        "whole": f.body.dim(x.shape[1]),
        "descending": op.descending,
        "selects": op.count is not None,
    }


def fill_suppress(f: Filler) -> dict[str, Any]:
    (boxes, labels, threshold, limit), at = f.template.operands, f.body.kernel.rows
    return {
        "box": f.pointer(boxes, *at, 0, reach=4),
        "label": f.element(labels, *at),
        "threshold": f.element(threshold),
        "limit": f.element(limit),
    }


TEMPLATES.add(CTemplate("kernels/c/scan.c.j2", cycles, fill_scan, shares_only_rows=True), Scan)
TEMPLATES.add(CTemplate("kernels/c/argsort.c.j2", cycles, fill_argsort, shares_only_rows=True), Argsort)
TEMPLATES.add(CTemplate("kernels/c/suppress.c.j2", cycles, fill_suppress, shares_only_rows=True), Suppress)
