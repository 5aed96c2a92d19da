"""The registry of hand-scheduled C kernels, and the values that the text of each can use."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from nox import symbolic as S
from nox.codegen.c.body import CBody
from nox.codegen.c.filler import Filler
from nox.codegen.c.toolchain import Architecture
from nox.codegen.registry import Registry
from nox.codegen.render import render
from nox.ir.kernel import Kernel, extent
from nox.symbolic import Dim
from nox.symbolic.printer import PRODUCT


class CTemplate(NamedTuple):
    path: str  # of its text
    cycles: Callable[[Kernel], Dim]  # a rough count for one thread, which only decides how many threads are used
    fill: Callable[[Filler], dict[str, Any]]  # the values of its own
    shares_only_rows: bool = False  # one row keeps one thread busy


TEMPLATES = Registry[CTemplate]("nox.codegen.c.templates")


def print_template(body: CBody, architecture: Architecture) -> None:
    kernel = body.kernel
    assert kernel.template is not None
    filler, template = Filler(body, kernel.template, architecture), TEMPLATES.of(kernel.template.op)
    common = {
        "row": kernel.rows[-2].name,
        "column": kernel.rows[-1].name,
        "rows": body.dim(extent(kernel.rows[-2])),
        "length": body.dim(extent(kernel.rows[-1])),
        "stacked": body.dim(S.product(map(extent, kernel.rows[:-2])), PRODUCT),
        "cycles": body.dim(template.cycles(kernel)),
        "scratch": "0" if kernel.template.scratch is None else body.slots[kernel.template.scratch],
        "others": [body.slots[slot] for slot in kernel.template.others],
        "array": body.array,
        "batch": filler.batch,
        "store": filler.store,
    }
    if not S.nonnegative(kernel.rows[-1].limit):  # the epilogue loads ahead of its loop what does not change in it
        body.line(f"if ({common['length']} == 0) return;")
    body.line(*render(template.path, **common, **template.fill(filler)).splitlines())
