"""Fills the C template of a reduction by segment."""

from __future__ import annotations

from typing import Any

from nox import symbolic as S
from nox.codegen.c import spelling
from nox.codegen.c.filler import Filler
from nox.codegen.c.template import TEMPLATES, CTemplate
from nox.dtypes import DataType
from nox.ir import scalar as K
from nox.ir.kernel import Kernel
from nox.ir.scalar_ops import identity
from nox.ops.segments import SegmentReduce
from nox.symbolic import Dim

_COLUMN_BLOCK = 128


def cycles(kernel: Kernel) -> Dim:
    template = kernel.template
    assert template is not None
    x, offsets = template.operands
    return (x.shape[0] + offsets.shape[0]) * (x.shape[1] + 8) // 4


def fill(f: Filler) -> dict[str, Any]:
    op, (x, offsets), (segment, column) = f.template.op, f.template.operands, f.body.kernel.rows
    assert isinstance(op, SegmentReduce)
    running = DataType.FLOAT64 if x.dtype.is_float and op.op in ("add", "mul") else x.dtype.compute
    names = ("held", "term")
    combined = K.Apply(running, op.op, tuple(K.Hole(running, name) for name in names))
    return {
        "width": _COLUMN_BLOCK,
        "total": f.body.dim(x.shape[0]),
        "segment_end": f.element(offsets, segment + 1),
        "running_type": spelling.value_type(running),
        "result_type": spelling.value_type(x.dtype.compute),
        "start": spelling.constant(identity(op.op, running), running),
        "element": f.element(x, S.axis("source", x.shape[0]), column),
        "combined": spelling.application(combined, names)[0],
    }


TEMPLATES.add(CTemplate("kernels/c/segment_reduce.c.j2", cycles, fill), SegmentReduce)
