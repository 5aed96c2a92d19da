"""Chooses and fills the hand-scheduled C kernels of kernels/c."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from nox import symbolic as S
from nox.codegen.c.body import Body
from nox.codegen.c.filler import Filler
from nox.codegen.c.gemm import CodedGemm, Gemm, IntegerGemm
from nox.codegen.c.templates import attention, matmul, ordering, segments, winograd
from nox.codegen.c.toolchain import Architecture
from nox.codegen.render import render
from nox.ir.kernel import Kernel, extent
from nox.ops.linear import Attention
from nox.ops.ordering import Argsort, Scan, Suppress
from nox.ops.segments import SegmentAttention, SegmentReduce
from nox.symbolic import Dim
from nox.symbolic.printer import PRODUCT


class _Template(NamedTuple):
    file: str
    cycles: Callable[[Kernel], Dim]
    fill: Callable[[Filler], dict[str, Any]]


_TEMPLATES: dict[type, _Template] = {
    **dict.fromkeys((Gemm, IntegerGemm, CodedGemm), _Template("gemm", matmul.cycles, matmul.fill)),
    winograd.Winograd: _Template("winograd", winograd.cycles, winograd.fill),
    **dict.fromkeys((Attention, SegmentAttention), _Template("attention", attention.cycles, attention.fill)),
    SegmentReduce: _Template("segment_reduce", segments.cycles, segments.fill),
    Scan: _Template("scan", ordering.cycles, ordering.fill_scan),
    Argsort: _Template("argsort", ordering.cycles, ordering.fill_argsort),
    Suppress: _Template("suppress", ordering.cycles, ordering.fill_suppress),
}


def template_cycles(kernel: Kernel) -> Dim:
    """A rough count for one thread, which only decides how many threads are used."""
    assert kernel.template is not None
    return _TEMPLATES[type(kernel.template.op)].cycles(kernel)


def print_template(body: Body, architecture: Architecture) -> None:
    template = body.kernel.template
    assert template is not None
    filler = Filler(body, template, architecture)
    name, _, fill = _TEMPLATES[type(template.op)]
    common = {
        "row": body.kernel.rows[-2].name,
        "column": body.kernel.rows[-1].name,
        "rows": body.dim(extent(body.kernel.rows[-2])),
        "length": body.dim(extent(body.kernel.rows[-1])),
        "stacked": body.dim(S.product(map(extent, body.kernel.rows[:-2])), PRODUCT),
        "cycles": body.dim(template_cycles(body.kernel)),
        "scratch": "0" if template.scratch is None else body.slots[template.scratch],
        "array": body.array,
        "batch": filler.batch,
        "store": filler.store,
    }
    if not S.nonnegative(body.kernel.rows[-1].limit):  # the epilogue loads ahead of its loop what does not change in it
        body.line(f"if ({common['length']} == 0) return;")
    body.line(*render(f"kernels/c/{name}.c.j2", **common, **fill(filler)).splitlines())
