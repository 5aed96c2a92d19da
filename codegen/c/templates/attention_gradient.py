"""Fills the C template of attention's gradient, which makes all three results in one pass over the scores."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from nox import symbolic as S
from nox.codegen.c.filler import Filler
from nox.codegen.c.scoring import Scoring, declared_rows
from nox.codegen.c.template import TEMPLATES, CTemplate
from nox.codegen.c.toolchain import GRADIENT_KEYS
from nox.ir.graph import Value
from nox.ir.kernel import Kernel, extent
from nox.ops.attention import SCORE, SLOPE, AttentionGradient
from nox.ops.builder import Builder
from nox.ops.elementwise import cast
from nox.ops.primitive import ints
from nox.passes.rewrite import Match
from nox.symbolic import Dim
from nox.symbolic.printer import PRIMARY

_SPAN = 128  # queries, over which a key's gradient is summed in registers
_LINE_FLOATS = 16  # of a cache line; lines of a power of two would all fall into the same few sets


def lower(b: Builder, match: Match) -> Sequence[Value] | None:
    """The results are added up where they lie, so they are float32. They have the type of the first operand."""
    if not isinstance(match.op, AttentionGradient):
        return None
    grad, *others = match.inputs
    results = b.emit_all(match.op, [cast(b, grad, grad.dtype.compute), *others])
    return [cast(b, x, grad.dtype) for x in results]


def cycles(kernel: Kernel) -> Dim:
    assert kernel.template
    _, _, _, q, k, v, *offsets = kernel.template.operands
    segments = S.maximum(offsets[0].shape[0] - 1, 1) if offsets else 1  # as if they were equally long
    return (
        S.product(q.shape[:-2]) * (k.shape[-2] + 8) * (q.shape[-2] // segments + 16) * (q.shape[-1] + v.shape[-1]) // 6
    )


def fill(f: Filler) -> dict[str, Any]:
    op, body = f.template.op, f.body
    assert isinstance(op, AttentionGradient)
    grad, result, statistics, q, k, v, *offsets = f.template.operands
    head_dim, value_dim = ints([q.shape[-1], v.shape[-1]])
    scoring = Scoring(f, q.shape[-2], k.shape[-2])
    modifier, query = scoring.modifier, scoring.query
    assert modifier.slope is not None

    def adjust(count: str) -> str:
        stores = {"adjusted[query - first] =": modifier.value}
        if modifier.factor is not None:
            stores["kept[query - first] ="] = modifier.factor
        return scoring.loop(query, ("first", f"first + {count}"), {SCORE: "line[query - first]"}, stores)

    def pull_back(count: str) -> str:
        assert modifier.slope is not None
        holes = {SCORE: "line[query - first]", SLOPE: "own[query - first]"}
        stores = {"gathered[query - first] = own[query - first] =": modifier.slope}
        return scoring.loop(query, ("first", f"first + {count}"), holes, stores)

    width = f.architecture.lanes * f.architecture.vectors
    span = _rounded_up(min(max(S.bounds(q.shape[-2])[1], 1), _SPAN), width)
    line, widest, block = span + _LINE_FLOATS, max(head_dim, value_dim), GRADIENT_KEYS * width
    *outer, heads, members = map(extent, body.kernel.rows[:-2])
    zero_if = {"none": None, "masked": "total == 0.0f", "nan": "!(total > 0.0f)"}[op.forward.zeroed]
    return {
        **scoring.values(offsets),
        "width": width,
        "span": span,
        "line": line,
        "head_dim": head_dim,
        "value_dim": value_dim,
        "groups": body.dim(S.product(outer) * heads),
        "heads": body.dim(heads),
        "members": body.dim(members),
        "keys_factor": body.dim(k.shape[-2], PRIMARY),
        "arrays": {
            "scores": block,
            "slopes": block,
            **({} if modifier.factor is None else {"factors": block}),
            "wide_keys": max(GRADIENT_KEYS * head_dim, width * widest),
            "wide_values": max(GRADIENT_KEYS, width) * value_dim,
            "span_weights": GRADIENT_KEYS * line,
            "span_slopes": GRADIENT_KEYS * line,
            "packed_queries": span * head_dim,
            "packed_gradients": span * value_dim,
            "query_panels": span * _rounded_up(head_dim, width),
            "gradient_panels": span * _rounded_up(value_dim, width),
            "query_sums": span * head_dim,
        },
        "head_rows": declared_rows(f, "keys", key_rows=k, value_rows=v),
        "member_rows": declared_rows(f, "queries", query_rows=q, gradient_rows=grad, result_rows=result),
        "peak": f.element(statistics, *f.stack, query, 0),
        "total": f.element(statistics, *f.stack, query, 1),
        "inverse": f"{zero_if} ? 0.0f : 1.0f / total" if zero_if else "1.0f / total",
        "zeroes_nan": op.forward.zeroed == "nan",
        "drops": modifier.factor is not None,
        "adjust": adjust,
        "pull_back": pull_back,
    }


def _rounded_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


TEMPLATES.add(CTemplate("kernels/c/attention_gradient.c.j2", cycles, fill), AttentionGradient, rule=lower)
