"""Flash attention: a program takes a block of queries past the keys, and no score reaches memory.

Scales, biases and masks are applied to the scores in registers. Heads that share their keys and values lie in one tile,
so those are read once. Where the grid is small, several programs share the keys that a block may see.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from msgspec import structs

from nox import symbolic as S
from nox.codegen.attention_groups import heads_axis
from nox.codegen.attention_masks import visible_keys
from nox.codegen.triton import attention_keys, attention_tiles, spelling, splitting, template
from nox.codegen.triton.attention_keys import Skipping
from nox.codegen.triton.attention_scan import Scan
from nox.codegen.triton.body import TritonBody, loaded
from nox.codegen.triton.frame import Frame, defined
from nox.codegen.triton.printer import TEMPLATES, TritonTemplate
from nox.codegen.triton.spec import PrintedKernel, Settings, Variant
from nox.codegen.triton.splitting import Partial, Parts
from nox.codegen.triton.templates import segments
from nox.codegen.triton.tile import ACROSS, DOWN, Side, Tile
from nox.dtypes import DataType
from nox.ir import scalar as K
from nox.ir.kernel import Kernel, Operand, ScoreModifier, extent
from nox.ir.scalar import Scalar
from nox.ops.attention import Attention
from nox.ops.segments import SegmentAttention
from nox.runtime.program import Launch
from nox.symbolic import Dim, Shape, Sym

_VARIABLES = (
    "m query member n n_down d d_down e q k v start key_begin key_stop scores powers result "
    "peak higher shift fading total sums other_peak other_fading other_total other_sums"
)
_LEAST_SCALE = 2.0**-20  # a difference of scores that overflows must still have the weight 0


def print_attention(launch: Launch, name: str, settings: Settings, variant: Variant) -> PrintedKernel:
    height, step = variant.tile
    split = attention_tiles.split(launch.kernel, settings, variant)
    kernel, stack, rows, index = _regrouped(launch.kernel)
    assert kernel.template and kernel.template.modifier and isinstance(kernel.template.op, Attention)
    (q, k, v, *offsets), zeroed = kernel.template.operands, kernel.template.op.zeroed
    score, statistics = kernel.template.modifier.value, kernel.template.others
    skipping = None if kernel.template.flags is None else _skipping(kernel, rows, index)
    unscaled, scale = (None if statistics else _without_scale(score)) or (score, 1.0)  # they hold the scaled peak
    modifier = replace(kernel.template.modifier, value=unscaled)
    kernel = replace(kernel, template=replace(kernel.template, modifier=modifier))
    reserved = [*_VARIABLES.split(), *segments.VARIABLES, *splitting.VARIABLES, *template.BANKING_VARIABLES]
    frame = Frame(structs.replace(launch, kernel=kernel), settings, [*reserved, *attention_keys.VARIABLES])
    parts, key, key_down = Parts(frame, split), modifier.axes[-1], S.axis("n_down", k.shape[-2])

    def keys_side(variable: str, axis: Sym, lie: str) -> Side:
        if offsets or split:
            return segments.Span(frame, variable, axis, step, lie, "key_stop" if offsets else "part_stop")
        return template.side(frame, variable, axis, step, lie)

    def load(operand: Operand, at: Shape, *sides: Side) -> str:
        along = [axis for side in sides for axis in side.axes]
        access = template.tile_of(*sides).access(operand.slot, operand.at(*index[:-1], *at), along=along)
        return spelling.convert(loaded(access.load("0"), operand.dtype), operand.dtype, q.dtype).code

    batch = template.batch_sides(frame, stack)
    m = segments.Span(frame, "m", rows[0], height, DOWN, "stop") if offsets else _rows_side(frame, rows, height)
    n, n_down = keys_side("n", key, ACROSS), keys_side("n_down", key_down, DOWN)
    depth, width = (attention_tiles.padded_width(operand, settings) for operand in (q, v))
    d = template.side(frame, "d", S.axis("d", q.shape[-1]), depth, ACROSS)
    d_down = template.side(frame, "d_down", S.axis("d_down", q.shape[-1]), depth, DOWN)
    e = template.side(frame, "e", kernel.rows[-1], width, ACROSS)
    keys, values = load(k, (key, d_down.position), n, d_down), load(v, (key_down, e.position), n_down, e)

    finding: list[str] = []
    if offsets:
        block, segment, finding = segments.find_segment(frame, offsets[0], m.extent, height)
        own = segments.bounds(frame, offsets[1], segment, n.extent, "key_begin", "key_stop")
        finding += ["key_begin, key_stop = begin, stop"] if (offsets[0], m.extent) == (offsets[1], n.extent) else own
        finding.append("key_stop = tl.where(first < stop, key_stop, key_begin)  # an idle block visits no key")
        finding += [f"{variable} = {value}" for variable, value in m.enter("first")]
    programs, definitions = parts.spread([*batch, block if offsets else m])
    run = attention_tiles.KEY_RUN if split else step
    ends = ("key_begin", "key_stop") if offsets else ("0", frame.dim(n.extent))
    before_keys = TritonBody(Tile(frame, m, n))
    visit = attention_keys.visit(before_keys, skipping, *ends, run)
    sharing, first_key, key_stop = parts.span(visit.begin, visit.stop, run)
    adjusting, dropping = _adjusting(before_keys, modifier)

    start, rate = frame.widened("start"), spelling.literal(scale * math.log2(math.e), DataType.FLOAT32)
    loop = template.lines_of(
        "attention",
        queries=height,
        head_dim=width,
        step=step,
        section=template.section(q.dtype, settings.domain.maximum(n.extent), step),
        zones=visit.zones,
        bounding=[*visit.choosing, *sharing],
        first_key=first_key,
        key_stop=key_stop,
        indices=template.assignments([*n.enter(start), *n_down.enter(start)], keys, values, *adjusting, *dropping),
        k=keys,
        v=values,
        adjusting=adjusting,
        dropping=dropping,
        rate=rate,
        exp2="tl.exp2" if q.dtype is DataType.FLOAT32 else "nm.flushed_exp2",
        weights=spelling.convert(spelling.Text("powers"), DataType.FLOAT32, q.dtype).code,
        options=template.dot_options(q.dtype, settings, may_split=max(depth, width) <= 128),
    )
    partials = [Partial(*each, m.inside) for each in (("peak", (height, 1)), ("total", (height, 1)))]
    epilogue = template.epilogue(Tile(frame, m, e), "result", DataType.FLOAT32)
    place = 2 * S.flatten(index, [extent(axis) for axis in launch.kernel.rows[:-1]]) if statistics else 0
    for slot in statistics:
        stores = (
            Tile(frame, m).access(slot, place + i, along=m.axes).store(x) for i, x in enumerate(("peak", "total"))
        )
        epilogue += stores
    ending = parts.merged(
        [*partials, Partial("sums", (height, width), m.inside)],
        template.lines_of("attention_merge", rate=rate),
        template.lines_of("attention_result", zeroed=zeroed, epilogue=epilogue),
    )
    lines = [*finding, f"q = {load(q, (index[-1], d.position), m, d)}", *visit.narrowing, *loop, *ending]
    lines = defined([*definitions, *d.enter(), *d_down.enter(), *e.enter()], lines)
    summary = f"A program takes {height} queries past {step} keys at a time, and rescales its sums as the peak rises."
    return frame.finish(name, summary, lines, programs, variant)


def with_scan(launch: Launch) -> Sequence[Launch]:
    kernel, _, rows, index = _regrouped(launch.kernel)
    return attention_keys.with_scan(launch, _skipping(kernel, rows, index))


def _skipping(kernel: Kernel, rows: Sequence[Sym], index: Shape) -> Skipping | None:
    """None also for a single query: the scan would read what it saves."""
    assert kernel.template and kernel.template.modifier
    q, k, v, *_ = kernel.template.operands
    if S.at_most(q.shape[-2], 1) or not (visible := visible_keys(kernel.template.modifier, rows)):
        return None
    first_hidden: Dim = 0
    if visible.end is not None and (visible.begin is None or S.at_most(visible.begin, 0)):
        least = S.substitute(visible.end, {sym: 0 for sym in S.symbols(visible.end) if sym.kind == "axis"})
        first_hidden = S.minimum(S.maximum(least, 0), k.shape[-2]) if S.at_most(least, visible.end) else 0
    if S.at_most(k.shape[-2], first_hidden):
        return None
    if visible.needs_moderate_scores:
        return Skipping(visible, Scan((k, v), index[:-1], first_hidden), ("q", q.dtype))
    return Skipping(visible, Scan((v,), index[:-1], first_hidden), None)


def _regrouped(kernel: Kernel) -> tuple[Kernel, list[Sym], list[Sym], Shape]:
    """The kernel with the members of a group of heads on an axis of their own, and one set of axes throughout.

    Also gives the axes of which a program takes one point, those along its rows, and the index of a query in their
    terms. Members vary fastest, so that a tile's queries are close together and a causal mask hides more from it.
    """
    assert kernel.template and kernel.template.modifier
    (*stack, query, column), axes = kernel.rows, kernel.template.modifier.axes
    rows = [query]
    index: list[Dim] = [*(0 if axis.limit == 0 else axis for axis in stack), query]
    if (size := attention_tiles.heads_in_tile(kernel)) > 1 and (heads := heads_axis(kernel)) is not None:
        place, member = stack.index(heads), S.axis("member", size)
        stack[place] = S.axis("shared", extent(heads) // size)
        index[place] = member if stack[place].limit == 0 else stack[place] * size + member
        rows, index[-1] = ([member], 0) if query.limit == 0 else ([query, member], query)
    renamed = {**dict(zip(kernel.rows, index)), **dict(zip(axes, index))}
    kernel = kernel.map_dims(lambda dim: S.substitute(dim, renamed))
    assert kernel.template and kernel.template.modifier
    form = replace(kernel.template, modifier=replace(kernel.template.modifier, axes=(*stack, *rows, axes[-1])))
    return replace(kernel, rows=(*stack, *rows, column), template=form), stack, rows, tuple(index)


def _rows_side(frame: Frame, axes: list[Sym], height: int) -> Side:
    if len(axes) == 1:
        return template.side(frame, "m", axes[0], height, DOWN)
    frame.alias(S.axis("m", S.product(map(extent, axes))), "m")
    return Side(frame, "m", [frame.alias(axis, name) for axis, name in zip(axes, ("query", "member"))], height, DOWN)


def _without_scale(score: Scalar) -> tuple[Scalar, float] | None:
    """A score that is only scaled down and masked with -inf, as the masked score and the scale.

    The scale then joins log2(e), after the peak is subtracted. Before that, log2(e) would overflow a huge finite mask,
    and its rounding would grow with the scores and not with their differences.
    """
    match score:
        case K.Hole():
            return score, 1.0
        case K.Apply(op="mul", args=(x, K.Const(value=factor)) | (K.Const(value=factor), x)):
            found = _without_scale(x)
        case K.Apply(op="div", args=(x, K.Const(value=divisor))) if divisor != 0:
            found, factor = _without_scale(x), 1 / divisor
        case K.Apply(op="where", args=(_, x, K.Const(value=low)) | (_, K.Const(value=low), x)) if low == -math.inf:
            if not (found := _without_scale(x)):
                return None
            return K.apply("where", *(found[0] if arg is x else arg for arg in score.args)), found[1]
        case _:
            return None
    return (found[0], found[1] * factor) if found and factor <= 1 and found[1] * factor >= _LEAST_SCALE else None


def _adjusting(outer: TritonBody, modifier: ScoreModifier) -> tuple[list[str], list[str]]:
    """The lines that apply the score modifier to `scores` and hide the keys past the end, and those of dropout."""
    body, inside = TritonBody(outer.tile, outer), outer.tile.sides[-1].inside
    body.fill("score", "scores", DataType.FLOAT32)
    adjusted = body.text(modifier.value)
    if inside:
        adjusted = spelling.apply("where", DataType.FLOAT32, [spelling.Text(inside), adjusted, -math.inf])
    adjusting, body.lines = body.lines if adjusted.code == "scores" else [*body.lines, f"scores = {adjusted.code}"], []
    if modifier.factor is None:
        return adjusting, []
    factor = body.text(modifier.factor).code
    return adjusting, [*body.lines, f"powers *= {factor}"]


_TEMPLATE = TritonTemplate(
    attention_tiles.variants, print_attention, attention_tiles.by_size, attention_tiles.split, with_scan
)
TEMPLATES.add(_TEMPLATE, Attention, SegmentAttention)
