"""The gradients of attention, each in a kernel of its own that computes the weights again.

A program owns a block of the rows of its result, and takes it past the keys or the queries that it meets. So no two
programs add to one element, and each kernel holds only one tile of sums in registers.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from msgspec import structs

from nox import symbolic as S
from nox.codegen.attention_masks import visible_keys
from nox.codegen.triton import attention_keys, attention_tiles, spelling, template
from nox.codegen.triton.attention_keys import Skipping
from nox.codegen.triton.attention_scan import Scan
from nox.codegen.triton.body import TritonBody, loaded
from nox.codegen.triton.frame import Frame, defined
from nox.codegen.triton.printer import TEMPLATES, TritonTemplate
from nox.codegen.triton.spec import PrintedKernel, Settings, Variant
from nox.codegen.triton.spelling import Text
from nox.codegen.triton.templates import segments
from nox.codegen.triton.tile import ACROSS, DOWN, Side, Tile, spread
from nox.dtypes import DataType
from nox.ir.graph import TensorType, Value
from nox.ir.kernel import Kernel, Operand, extent
from nox.ops import views
from nox.ops.attention import AttentionGradient
from nox.ops.builder import Builder
from nox.ops.elementwise import term
from nox.ops.reduction import reduce
from nox.passes.rewrite import Match
from nox.runtime.program import Launch
from nox.symbolic import Dim, Sym

_VARIABLES = (
    "m n other_down d e q k v g start turn member other_begin other_stop scores below powers products slopes terms "
    "peak total shift inverse mean sums"
)


@dataclass(frozen=True)
class OneGradient(AttentionGradient):
    """That of q, k or v, in its own shape. In place of the result it takes each row's product with its gradient."""

    operand: int

    def infer(self, *inputs: TensorType) -> TensorType:
        return inputs[0].with_shape(inputs[3 + self.operand].shape)

    def infer_all(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        return (self.infer(*inputs),)

    def multiplications(self, operands: Sequence[S.Shape], result: S.Shape) -> Dim:
        scores_only = self.forward.multiplications(operands[3:], (*operands[0][:-1], 0))
        return self.forward.multiplications(operands[3:], operands[0]) + (scores_only if self.operand < 2 else 0)


def lower(b: Builder, match: Match) -> Sequence[Value] | None:
    if type(op := match.op) is not AttentionGradient:
        return None
    grad, result, *others = match.inputs
    mean = reduce(b, "add", (term(b, grad) * term(b, result)).value, [grad.rank - 1])
    of_queries, *of_keys = (b.emit(OneGradient(op.forward, operand), grad, mean, *others) for operand in range(3))
    merged = (b.emit(views.Reshape((*x.shape[:-3], *x.shape[-2:])), x) for x in of_keys)
    return [of_queries, *(views.move_axis(b, x, -2, -3) for x in merged)]


def variants(kernel: Kernel, settings: Settings) -> list[Variant]:
    return attention_tiles.gradient_variants(kernel, settings, *_passed(kernel))


def _passed(kernel: Kernel) -> tuple[Dim, Dim]:
    """The rows of the side that a program passes: those of one member, and all."""
    assert kernel.template and isinstance(kernel.template.op, OneGradient)
    (*_, members, queries, _), keys = kernel.template.operands[3].shape, kernel.template.operands[4].shape[-2]
    return (keys, keys) if kernel.template.op.operand == 0 else (queries, members * queries)


def print_gradient(launch: Launch, name: str, settings: Settings, variant: Variant) -> PrintedKernel:
    height, step = variant.tile
    kernel, stack = _on_one_set_of_axes(launch.kernel)
    assert kernel.template and kernel.template.modifier and isinstance(kernel.template.op, OneGradient)
    op, modifier = kernel.template.op, kernel.template.modifier
    grad, mean, statistics, q, k, v, *offsets = kernel.template.operands
    reserved = [*_VARIABLES.split(), *segments.VARIABLES, *template.BANKING_VARIABLES, *attention_keys.VARIABLES]
    frame = Frame(structs.replace(launch, kernel=kernel), settings, reserved)
    owns_queries, (*_, member, query, key) = op.operand == 0, modifier.axes

    def side(variable: str, axis: Sym, size: int, lie: str, stop: str) -> Side:
        if offsets:
            return segments.Span(frame, variable, axis, size, lie, stop)
        return template.side(frame, variable, axis, size, lie)

    def load(operand: Operand, rows: Side, columns: Side) -> str:
        at = operand.at(*stack, rows.position, columns.position)
        access = Tile(frame, rows, columns).access(operand.slot, at, along=[rows.position, columns.position])
        return spelling.convert(loaded(access.load("0"), operand.dtype), operand.dtype, q.dtype).code

    batch = template.batch_sides(frame, kernel.rows[:-2])
    (own_name, own_axis), (other_name, other_axis) = (("m", query), ("n", key))[:: 1 if owns_queries else -1]
    own, other = (
        side(own_name, own_axis, height, DOWN, "stop"),
        side(other_name, other_axis, step, ACROSS, "other_stop"),
    )
    down = side("other_down", S.axis("other_down", other.extent), step, DOWN, "other_stop")
    depth, width = (attention_tiles.padded_width(operand, settings) for operand in (q, v))
    d = template.side(frame, "d", S.axis("d", q.shape[-1]) if op.operand == 2 else kernel.rows[-1], depth, ACROSS)
    e = template.side(frame, "e", kernel.rows[-1] if op.operand == 2 else S.axis("e", v.shape[-1]), width, ACROSS)
    m, (queries, keys) = own if owns_queries else other, (own, down) if owns_queries else (down, own)
    members = None if owns_queries or member.limit == 0 else frame.dim(extent(frame.alias(member, "member")))

    def statistic(operand: Operand, place: int, at: Side = m) -> str:
        offset = operand.at(*stack, at.position, place)
        return Tile(frame, at).access(operand.slot, offset, along=[at.position]).load("1.0")

    zero_if = {"none": None, "masked": "total == 0.0", "nan": "~(total > 0.0)"}[op.forward.zeroed]
    of_queries = [
        ("q", load(q, queries, d)),
        ("g", load(grad, queries, e)),
        ("peak", statistic(statistics, 0)),
        ("total", statistic(statistics, 1)),
        ("mean", statistic(mean, 0)),
        ("shift", 'tl.where(peak == float("-inf"), 0.0, peak)'),
        ("inverse", f"tl.where({zero_if}, 0.0, tl.div_rn(1.0, total))" if zero_if else "tl.div_rn(1.0, total)"),
    ]
    of_keys = [("k", load(k, keys, d)), ("v", load(v, keys, e))]
    resident, passing = (of_queries, of_keys) if owns_queries else (of_keys, of_queries)

    block, finding, ends = own, list[str](), ("0", frame.dim(other.extent))
    if offsets:
        own_offsets, other_offsets = offsets if owns_queries else offsets[::-1]
        block, segment, finding = segments.find_segment(frame, own_offsets, own.extent, height)
        ends = ("other_begin", "other_stop")
        finding += segments.bounds(frame, other_offsets, segment, other.extent, *ends)
        finding.append("other_stop = tl.where(first < stop, other_stop, other_begin)  # an idle block visits nothing")
        finding += [f"{variable} = {value}" for variable, value in own.enter("first")]
    programs, definitions = spread(frame, [*batch, block])
    outer, skipping = TritonBody(Tile(frame, own, other)), _skipping(kernel, stack)
    if owns_queries:
        visit = attention_keys.visit(outer, skipping, *ends, step, knows_peak=True)
    else:
        first_key = "first" if offsets else own.start or "0"
        visit = attention_keys.visit_queries(outer, skipping, *ends, first_key, lambda at: statistic(statistics, 0, at))

    body = TritonBody(outer.tile, outer)
    body.fill("score", "scores", DataType.FLOAT32)
    adjusted, factor = (each and _bracketed(body.text(each)) for each in (modifier.value, modifier.factor))
    adjusting, body.lines = body.lines, []
    body.fill("slope", "slopes", DataType.FLOAT32)
    assert modifier.slope
    terms = body.text(modifier.slope).code if op.operand < 2 else f"powers * {factor}" if factor else "powers"
    tests = [*([other.inside] if other.inside else []), *(["(total > 0.0)"] if op.forward.zeroed == "nan" else [])]
    finishing = [*body.lines, f"terms = tl.where({' & '.join(tests)}, {terms}, 0.0)" if tests else f"terms = {terms}"]

    start, order = frame.widened("start"), 1 if owns_queries else -1
    used = "q k g shift inverse" if op.operand == 2 else "q k g v shift inverse mean"
    loop = template.lines_of(
        "attention_gradient",
        resident=template.assignments(resident, used),
        height=height,
        width=width if op.operand == 2 else depth,
        step=step,
        section=template.section(q.dtype, settings.domain.maximum(_passed(kernel)[1]), step),
        members=members,
        is_wide=frame.is_wide,
        narrowing=visit.narrowing,
        begin=visit.begin,
        stop=visit.stop,
        passing=template.assignments(
            [*other.enter(start), *down.enter(start), *passing], used, *adjusting, f"{adjusted} {factor}", *finishing
        ),
        scored=("q", "k")[::order],
        products=("g", "v")[::order] if op.operand < 2 else None,
        adjusting=adjusting,
        adjusted=adjusted,
        factor=factor,
        rate=spelling.literal(math.log2(math.e), DataType.FLOAT32),
        finishing=finishing,
        terms=spelling.convert(Text("terms"), DataType.FLOAT32, q.dtype).code,
        summed="kqg"[op.operand],
        options=template.dot_options(q.dtype, settings, may_split=max(depth, width) <= 128),
        epilogue=template.epilogue(Tile(frame, own, e if op.operand == 2 else d), "sums", DataType.FLOAT32),
    )
    lines = defined([*definitions, *d.enter(), *e.enter()], [*finding, *loop])
    whose, past = ("queries", "keys")[::order]
    summary = f"The gradient of {'qkv'[op.operand]}: a program takes {height} {whose} past {step} {past} at a time."
    return frame.finish(name, summary, lines, programs, variant)


def with_scan(launch: Launch) -> Sequence[Launch]:
    return attention_keys.with_scan(launch, _skipping(*_on_one_set_of_axes(launch.kernel)))


def _skipping(kernel: Kernel, stack: Sequence[Dim]) -> Skipping | None:
    """A skipped key need not pass on a NaN. So only a finite mask needs a scan, for scores that outweigh it."""
    assert kernel.template and kernel.template.modifier and isinstance(kernel.template.op, OneGradient)
    modifier, (q, k) = kernel.template.modifier, kernel.template.operands[3:5]
    if not (visible := visible_keys(modifier, modifier.axes[-2:-1])):
        return None
    if not visible.needs_moderate_scores or visible.least_peak is None:
        return Skipping(visible, None, None)
    own, passed = ("q", k) if kernel.template.op.operand == 0 else ("k", q)
    return Skipping(visible, Scan((passed,), tuple(stack)), (own, q.dtype))


def _on_one_set_of_axes(kernel: Kernel) -> tuple[Kernel, list[Dim]]:
    """The kernel with its modifier over the result's axes, where it has them. Also gives the index of a head."""
    assert kernel.template and kernel.template.modifier and isinstance(kernel.template.op, OneGradient)
    old, (*outer, member, row, _) = kernel.template.modifier.axes, kernel.rows
    axes = (*outer, member, row, old[-1]) if kernel.template.op.operand == 0 else (*outer, *old[-3:-1], row)
    kernel = kernel.map_dims(lambda dim: S.substitute(dim, dict(zip(old, axes))))
    return kernel, [0 if axis.limit == 0 else axis for axis in axes[:-2]]


def _bracketed(text: Text) -> str:
    return text.code if text.code.isidentifier() else f"({text.code})"


TEMPLATES.add(TritonTemplate(variants, print_gradient, launches=with_scan), OneGradient, rule=lower)
