"""Fills the C template of attention, which has one way for few queries and one for many.

For ragged batches a block is only as many vectors wide as its queries need, and threads get equal shares of the work
that the real lengths give.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from nox import symbolic as S
from nox.codegen.attention_groups import group_size
from nox.codegen.attention_masks import LARGEST_SCORE, VisibleKeys, visible_keys
from nox.codegen.c import spelling
from nox.codegen.c.body import CBody
from nox.codegen.c.filler import Filler
from nox.codegen.c.template import TEMPLATES, CTemplate
from nox.codegen.c.toolchain import KEY_BLOCK, LONG_SUM
from nox.dtypes import DataType
from nox.ir import scalar as K
from nox.ir.graph import TensorType, Value
from nox.ir.kernel import Kernel, Operand, extent
from nox.ir.scalar import Scalar
from nox.ops.attention import Attention
from nox.ops.builder import Builder
from nox.ops.elementwise import cast
from nox.ops.primitive import ints
from nox.ops.segments import SegmentAttention
from nox.passes.rewrite import Match
from nox.symbolic import Dim, Sym
from nox.symbolic.printer import PRODUCT

_FEW_QUERIES = 4  # which are quicker one by one than in the lanes of a vector
_LARGEST_GROUP = 16  # of heads that meet their keys together
_LEAST_SPLIT_KEYS, _MOST_PARTS, _MOST_TASKS = 128, 8, 32  # where few queries split their keys
_MOST_SLOTS, _SLOTS_BYTES = 16, 192 << 10  # the blocks of queries that share a block of keys stay in the second cache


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


def lower(b: Builder, match: Match) -> Value | None:
    """Keys and values keep their type, and all else is computed in float32."""
    op, inputs = match.op, match.inputs
    if not isinstance(op, Attention):
        return None
    queries, keys = (x.shape[-2] for x in inputs[:2])
    is_short = S.at_most(keys, _LEAST_SPLIT_KEYS - 1) or S.at_most(keys, queries)
    if type(op) is Attention and not is_short and not S.at_most(_FEW_QUERIES + 1, queries):
        op = SplitAttention(op.steps, op.zeroed)
    operands = [x if i in (1, 2) else cast(b, x, x.dtype.compute) for i, x in enumerate(inputs)]
    return cast(b, b.emit(op, *operands), inputs[0].dtype)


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
    queries, keys = q.shape[-2], v.shape[-2]
    head_dim, value_dim = ints([q.shape[-1], v.shape[-1]])
    key, query = S.axis("key", keys), S.axis("query", queries)
    # The score modifier's own axes take the names that the template's loops give them.
    renamed = dict(zip(modifier.axes, (*body.kernel.rows[:-2], query, key)))
    scoring = Kernel((), (), (), (), body.kernel.slots, body.kernel.dims, f.template).map_dims(
        lambda d: S.substitute(d, renamed)
    )
    assert scoring.template and scoring.template.modifier
    score = scoring.template.modifier.value

    def adjust(along: Sym, span: tuple[str, str], element: str) -> str:
        """The score modifier, for a run of scores."""
        if isinstance(score, K.Hole):
            return ""
        inner = Filler(CBody(scoring, body.debug), f.template, f.architecture)
        axes, hole = [*body.kernel.rows[:-2], query, key], K.Hole(DataType.FLOAT32, "score")
        return inner.spliced(
            axes, along, span, hole, element, lambda: inner.body.line(f"{element} = {inner.body.bare(score)};")
        )

    width, few = f.architecture.lanes * f.architecture.vectors, min(_FEW_QUERIES, f.architecture.lanes // 2)
    group, is_long = group_size(body.kernel, _LARGEST_GROUP), S.bounds(keys)[1] > LONG_SUM
    slot_bytes = width * (4 * head_dim + (12 if is_long else 4) * value_dim)
    slots = min(max(_SLOTS_BYTES // slot_bytes, 1), _MOST_SLOTS, group * -(-S.bounds(queries)[1] // width))
    has_many = not S.at_most(queries, few)
    result = f"line[{body.kernel.rows[-1].name}] * scale"
    # A row whose weights are all 0 keeps its sums, which are 0 unless a value is not finite.
    unless_masked = f"sum == 0.0f ? line[{body.kernel.rows[-1].name}] : {result}"
    return {
        "width": width,
        "key_block": KEY_BLOCK,
        "block_keys": min(KEY_BLOCK, max(S.bounds(keys)[1], 1)),  # the most that a block really has
        "queries": body.dim(queries),
        "keys": body.dim(keys),
        "head_dim": head_dim,
        "value_dim": value_dim,
        "group": group,
        "groups": body.dim(S.product(map(extent, body.kernel.rows[:-2])) // group),
        "segments": body.dim(offsets[0].shape[0] - 1) if offsets else None,
        "segment_ends": [f.element(each, S.axis("segment", S.maximum(each.shape[0] - 1, 1)) + 1) for each in offsets],
        "few": min(few, max(S.bounds(queries)[1], 1)) if offsets or not S.at_most(few + 1, queries) else 0,
        "slots": slots if has_many else 0,
        "is_long": is_long,
        "most_parts": _MOST_PARTS if isinstance(op, SplitAttention) else 0,
        "most_tasks": _MOST_TASKS,
        "least_split_keys": _LEAST_SPLIT_KEYS,
        "is_key_major": _stride(k, -2) != head_dim,
        "query_start": f.pointer(q, *f.stack, query, 0, reach=head_dim),
        "query_stride": body.dim(_stride(q, -2)),
        "key_rows": _rows(f, k),
        "head_rows": "\n".join([*_declared(f, "key_rows", k), *_declared(f, "value_rows", v)]),
        "adjust_queries": lambda count: adjust(query, ("first", f"first + {count}"), "line[query - first]"),
        "adjust_keys": adjust(key, ("first_key", "first_key + key_count"), "line[key - first_key]"),
        "result": {"none": result, "masked": unless_masked, "nan": f"sum != sum ? 0.0f : {unless_masked}"}[op.zeroed],
        **_mask(f, scoring),
    }


def _mask(f: Filler, scoring: Kernel) -> dict[str, Any]:
    assert scoring.template and scoring.template.modifier
    body, modifier = f.body, scoring.template.modifier
    visible = visible_keys(modifier, modifier.axes[-2:-1])
    if visible is None:
        return {"has_mask": False, "least_peak": None}
    return {
        "has_mask": True,
        "visible_begin": None if visible.begin is None else body.dim(visible.begin),
        "visible_end": None if visible.end is None else body.dim(visible.end),
        "needs_moderate_scores": visible.needs_moderate_scores,
        "least_peak": visible.least_peak and spelling.constant(visible.least_peak, DataType.FLOAT32),
        "unmasking": _unmasking(f, scoring, modifier.axes, visible),
    }


def _unmasking(f: Filler, scoring: Kernel, axes: Sequence[Sym], visible: VisibleKeys) -> str:
    """The loops that show all keys to a block of queries, where data says that the mask hides none."""
    inner, (*stack, query, key) = Filler(CBody(scoring, f.body.debug), f.template, f.architecture), axes

    def loop(along: Sym, span: tuple[str, str], scalar: Scalar, test: str) -> str:
        def widen() -> None:
            inner.body.line(f"if (!({inner.body.value(scalar)} {test})) begin = keys.begin, end = keys.end;")

        return inner.spliced([*stack, along], along, span, None, "", widen, ordered=True)

    is_moderate = f"<= {spelling.constant(LARGEST_SCORE, DataType.FLOAT32)}"
    loops = [loop(key, ("keys.begin", "keys.end"), bias, is_moderate) for bias in visible.biases]
    if visible.unless:
        loops.append(loop(query, ("first", "first + count"), visible.unless[0], f"!= {visible.unless[1]:d}"))
    return "\n".join(loops)


def _rows(f: Filler, operand: Operand) -> str:
    """The keys or the values of one head, as `nox_rows`."""
    start = f"{f.body.slots[operand.slot]} + {f.body.dim(operand.at(*f.stack, 0, 0), PRODUCT)}"
    stride_bytes = f.body.dim(_stride(operand, -2) * operand.dtype.itemsize)
    return f"(nox_rows){{(const char *)({start}), {stride_bytes}, {operand.shape[-1]}, NOX_{operand.dtype.name}}}"


def _declared(f: Filler, name: str, operand: Operand) -> list[str]:
    lines = [f"const nox_rows {name} = {_rows(f, operand)};"]
    if f.body.debug:
        row = f.pointer(operand, *f.stack, S.axis("key", operand.shape[-2]), 0, reach=operand.shape[-1])
        lines.append(f"for (int64_t key = keys.begin; key < keys.end; key++) (void)({row});")
    return lines


def _stride(operand: Operand, axis: int) -> Dim:
    stride = operand.strides[axis]
    assert stride is not None
    return stride


_TEMPLATE = CTemplate("kernels/c/attention.c.j2", cycles, fill)
TEMPLATES.add(_TEMPLATE, Attention, SplitAttention, SegmentAttention, rule=lower)
