"""Fills the C template of attention, which has one way for few queries and one for many.

For ragged batches a block is only as many vectors wide as its queries need, and threads get equal shares of the work
that the real lengths give.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from nox import symbolic as S
from nox.codegen.attention_groups import group_size
from nox.codegen.c.filler import Filler
from nox.codegen.c.scoring import Scoring, declared_rows, row_stride, rows_of
from nox.codegen.c.template import TEMPLATES, CTemplate
from nox.codegen.c.toolchain import KEY_BLOCK, LONG_SUM
from nox.ir.graph import TensorType, Value
from nox.ir.kernel import Kernel, extent
from nox.ir.scalar import Scalar
from nox.ops.attention import SCORE, Attention
from nox.ops.builder import Builder
from nox.ops.elementwise import cast
from nox.ops.primitive import ints
from nox.ops.segments import SegmentAttention
from nox.passes.rewrite import Match
from nox.symbolic import Dim, Sym
from nox.symbolic.printer import PRIMARY

_FEW_QUERIES = 4  # which are quicker one by one than in the lanes of a vector
_LARGEST_GROUP = 16  # of heads that meet their keys together
_LEAST_SPLIT_KEYS, _MOST_PARTS, _MOST_TASKS = 128, 8, 32  # where few queries split their keys
_MOST_SLOTS, _SLOTS_SHARE = 16, 3 / 8  # of the second cache, for the blocks of queries that share a block of keys


@dataclass(frozen=True)
class SplitAttention(Attention):
    """May have so few queries and heads that threads must share the keys. Its workspace holds each part's sums."""

    @property
    def label(self) -> str:
        return "attention"

    def scratch_bytes(self, inputs: Sequence[TensorType]) -> Dim:
        q, _, v = (each.shape for each in inputs[:3])
        parts = min(S.bounds(S.product(q[:-2]))[1] * _MOST_PARTS, _MOST_TASKS * _LARGEST_GROUP)
        return parts * min(S.bounds(q[-2])[1], _FEW_QUERIES) * (v[-1] + 2) * 4


def lower(b: Builder, match: Match) -> Sequence[Value] | None:
    """Keys and values keep their type, and all else is computed in float32."""
    op, inputs = match.op, match.inputs
    if not isinstance(op, Attention):
        return None
    queries, keys = (x.shape[-2] for x in inputs[:2])
    is_short = S.at_most(keys, _LEAST_SPLIT_KEYS - 1) or S.at_most(keys, queries)
    if type(op) is Attention and not _only_many(op) and not is_short and not S.at_most(_FEW_QUERIES + 1, queries):
        op = SplitAttention(op.steps, op.zeroed)
    operands = [x if i in (1, 2) else cast(b, x, x.dtype.compute) for i, x in enumerate(inputs)]
    result, *statistics = b.emit_all(op, operands)
    return [cast(b, result, inputs[0].dtype), *statistics]


def _only_many(op: Attention) -> bool:
    """The way for few queries has no dropout, and sums its scores in another order than the gradient does."""
    return op.drops or op.keeps_statistics


def cycles(kernel: Kernel) -> Dim:
    template = kernel.template
    assert template is not None
    q, k, _, *offsets = template.operands
    segments = S.maximum(offsets[0].shape[0] - 1, 1) if offsets else 1  # as if they were equally long
    return S.product((*q.shape[:-2], *k.shape[-2:])) * (q.shape[-2] // segments + 16) // 8


def fill(f: Filler) -> dict[str, Any]:
    op, body = f.template.op, f.body
    assert isinstance(op, Attention)
    q, k, v, *offsets = f.template.operands
    queries, keys = q.shape[-2], v.shape[-2]
    head_dim, value_dim = ints([q.shape[-1], v.shape[-1]])
    scoring = Scoring(f, queries, keys)
    query, score, factor = scoring.query, scoring.modifier.value, scoring.modifier.factor

    def assign(along: Sym, span: tuple[str, str], operator: str, value: Scalar) -> str:
        """A loop that changes each of a run of scores."""
        element = f"line[{along.name} - {span[0]}]"
        return "" if value is SCORE else scoring.loop(along, span, {SCORE: element}, {f"{element} {operator}": value})

    def for_queries(operator: str, value: Scalar) -> Callable[[str], str]:
        return lambda count: assign(query, ("first", f"first + {count}"), operator, value)

    width, few = f.architecture.lanes * f.architecture.vectors, min(_FEW_QUERIES, f.architecture.lanes // 2)
    group, is_long = group_size(body.kernel, _LARGEST_GROUP), S.bounds(keys)[1] > LONG_SUM
    slot_bytes = width * (4 * head_dim + (12 if is_long else 4) * value_dim)
    fitting = int(f.architecture.processor.cache_bytes * _SLOTS_SHARE) // slot_bytes
    slots = min(max(fitting, 1), _MOST_SLOTS, group * -(-S.bounds(queries)[1] // width))
    few = 0 if _only_many(op) else few
    has_many = not few or not S.at_most(queries, few)
    result = f"line[{body.kernel.rows[-1].name}] * scale"
    # A row whose weights are all 0 keeps its sums, which are 0 unless a value is not finite.
    unless_masked = f"sum == 0.0f ? line[{body.kernel.rows[-1].name}] : {result}"
    return {
        "width": width,
        "key_block": KEY_BLOCK,
        "block_keys": min(KEY_BLOCK, max(S.bounds(keys)[1], 1)),  # the most that a block really has
        "queries_factor": body.dim(queries, PRIMARY),
        "head_dim": head_dim,
        "value_dim": value_dim,
        "group": group,
        "groups": body.dim(S.product(map(extent, body.kernel.rows[:-2])) // group),
        "few": min(few, max(S.bounds(queries)[1], 1)) if offsets or not S.at_most(few + 1, queries) else 0,
        "slots": slots if has_many else 0,
        "is_long": is_long,
        "most_parts": _MOST_PARTS if isinstance(op, SplitAttention) else 0,
        "most_tasks": _MOST_TASKS,
        "least_split_keys": _LEAST_SPLIT_KEYS,
        "is_key_major": row_stride(k) != head_dim,
        "query_start": f.pointer(q, *f.stack, query, 0, reach=head_dim),
        "query_stride": body.dim(row_stride(q)),
        "key_rows": rows_of(f, k),
        "head_rows": declared_rows(f, "keys", key_rows=k, value_rows=v),
        "adjust_queries": for_queries("=", score),
        "adjust_keys": assign(scoring.key, ("first_key", "first_key + key_count"), "=", score),
        "drop": factor and for_queries("*=", factor),
        "result": {"none": result, "masked": unless_masked, "nan": f"sum != sum ? 0.0f : {unless_masked}"}[op.zeroed],
        **scoring.values(offsets),
    }


_TEMPLATE = CTemplate("kernels/c/attention.c.j2", cycles, fill)
TEMPLATES.add(_TEMPLATE, Attention, SplitAttention, SegmentAttention, rule=lower)
