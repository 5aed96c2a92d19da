"""Fills the C template of attention.

For ragged batches a block is only as many vectors wide as its queries need, and threads get equal shares of the work
that the real lengths give.
"""

from __future__ import annotations

from typing import Any

from nox import symbolic as S
from nox.codegen.attention_masks import visible_keys
from nox.codegen.c.body import CBody
from nox.codegen.c.filler import Filler
from nox.codegen.c.template import TEMPLATES, CTemplate
from nox.codegen.c.toolchain import LONG_SUM
from nox.dtypes import DataType
from nox.ir import scalar as K
from nox.ir.kernel import Kernel, Operand
from nox.ops.linear import Attention
from nox.ops.segments import SegmentAttention
from nox.symbolic import Dim, Sym

_KEY_BLOCK = 96  # at least the widest block of queries
_FEW_QUERIES = 4  # which are quicker one by one than in the lanes of a vector


def cycles(kernel: Kernel) -> Dim:
    template = kernel.template
    assert template is not None
    q, k, _, *offsets = template.operands
    segments = S.maximum(offsets[0].shape[0] - 1, 1) if offsets else 1  # as if they were equally long
    return S.product(k.shape) * (q.shape[-2] // segments + 16) // 8


def fill(f: Filler) -> dict[str, Any]:
    op, modifier, body = f.template.op, f.template.modifier, f.body
    assert isinstance(op, Attention) and modifier is not None
    q, k, v, *offsets = f.template.operands
    (queries, head_dim), (keys, value_dim) = q.shape[-2:], v.shape[-2:]
    key, query = S.axis("key", keys), S.axis("query", queries)
    # The score modifier's own axes take the names that the template's loops give them.
    renamed = dict(zip(modifier.axes, (*body.kernel.rows[:-2], query, key)))
    scoring = Kernel((), (), (), (), body.kernel.slots, body.kernel.dims, f.template).map_dims(
        lambda d: S.substitute(d, renamed)
    )
    assert scoring.template and scoring.template.modifier
    score, visible = scoring.template.modifier.value, visible_keys(scoring.template.modifier)

    def adjust(along: Sym, span: tuple[str, str], element: str) -> str:
        """The score modifier, for a run of scores."""
        if isinstance(score, K.Hole):
            return ""
        inner = Filler(CBody(scoring, body.debug), f.template, f.architecture)
        axes, hole = [*body.kernel.rows[:-2], query, key], K.Hole(DataType.FLOAT32, "score")
        return inner.spliced(
            axes, along, span, hole, element, lambda: inner.body.line(f"{element} = {inner.body.bare(score)};")
        )

    few = min(_FEW_QUERIES, f.architecture.lanes // 2)
    result = f"line[{body.kernel.rows[-1].name}] * scale"
    # A row whose weights are all 0 keeps its sums, which are 0 unless a value is not finite.
    unless_masked = f"sum == 0.0f ? line[{body.kernel.rows[-1].name}] : {result}"
    return {
        "width": f.architecture.lanes * f.architecture.vectors,
        "key_block": _KEY_BLOCK,
        "queries": body.dim(queries),
        "keys": body.dim(keys),
        "head_dim": head_dim,
        "value_dim": value_dim,
        "segments": body.dim(offsets[0].shape[0] - 1) if offsets else None,
        "segment_ends": [f.element(each, S.axis("segment", S.maximum(each.shape[0] - 1, 1)) + 1) for each in offsets],
        "first_key": "keys.begin" if offsets else "0",
        "visible": None if visible is None else body.dim(visible),
        "seen": "end_key" if visible is None else "seen",
        "has_few": bool(offsets) or not S.at_most(few + 1, queries),
        "is_long": S.bounds(keys)[1] > LONG_SUM,
        "has_many": not S.at_most(queries, few),
        "is_few": f"count <= {few}",
        "query_start": lambda name: f.pointer(q, *f.stack, S.axis(name, queries), 0, reach=head_dim),
        "query_stride": body.dim(_stride(q, -2)),
        "key_start": f.pointer(k, *f.stack, key, 0, reach=head_dim),
        "value_start": f.pointer(v, *f.stack, key, 0, reach=value_dim),
        "adjust_queries": adjust(query, ("first", "first + count"), "line[query - first]"),
        "adjust_keys": adjust(key, ("first_key", "first_key + key_count"), "scores[key - first_key]"),
        "result": {"none": result, "masked": unless_masked, "nan": f"sum != sum ? 0.0f : {unless_masked}"}[op.zeroed],
    }


def _stride(operand: Operand, axis: int) -> Dim:
    stride = operand.strides[axis]
    assert stride is not None
    return stride


TEMPLATES.add(CTemplate("kernels/c/attention.c.j2", cycles, fill), Attention, SegmentAttention)
