"""Fills the C template of attention."""

from __future__ import annotations

from typing import Any

from nox import symbolic as S
from nox.codegen.c.body import Body
from nox.codegen.c.filler import Filler
from nox.dtypes import DataType
from nox.ir import scalar as K
from nox.ir.kernel import Kernel, Operand, Template
from nox.ops.linear import Attention
from nox.symbolic import Dim

_KEY_BLOCK = 96  # at least the widest block of queries


def cycles(template: Template) -> Dim:
    q, k, _ = template.operands
    return S.product(k.shape) * (q.shape[-2] + 16) // 8


def fill(f: Filler) -> dict[str, Any]:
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
        inner = Filler(Body(scoring, body.debug), f.template, f.architecture)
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
