"""Flash attention: a program takes a block of queries past all the keys, and no score reaches memory.

Scales, biases and masks are applied to the scores in registers. Grouped heads are index arithmetic.
"""

from __future__ import annotations

import math

from nox import symbolic as S
from nox.codegen.attention_masks import visible_keys_if_finite
from nox.codegen.triton import spelling, template
from nox.codegen.triton.body import TritonBody
from nox.codegen.triton.frame import Frame, defined
from nox.codegen.triton.printer import TEMPLATES, TritonTemplate
from nox.codegen.triton.schedule import VECTOR_BYTES, coarsening, longest
from nox.codegen.triton.spec import PrintedKernel, Settings, Variant
from nox.codegen.triton.templates import segments
from nox.codegen.triton.tile import ACROSS, DOWN, SMALLEST_SIDE, Side, Tile, power_of_two, spread
from nox.dtypes import DataType
from nox.ir.kernel import Kernel
from nox.ops.linear import Attention
from nox.ops.segments import SegmentAttention
from nox.runtime.program import Launch
from nox.symbolic import Dim, Sym

# Queries and keys of a step, by the bytes of an element and the padded head dim up to which the registers suffice.
_TILES = {
    (2, 64): [Variant((64, 64), 4, 2), Variant((128, 64), 8, 3), Variant((64, 32), 4, 3)],
    (2, 128): [Variant((64, 32), 4, 2), Variant((128, 32), 8, 2), Variant((128, 64), 8, 2)],
    (2, 256): [Variant((32, 32), 4, 1), Variant((32, 16), 4, 2)],
    (4, 32): [Variant((64, 32), 4, 2), Variant((32, 32), 4, 2)],
    (4, 64): [Variant((64, 16), 4, 2), Variant((32, 32), 4, 2)],
    (4, 128): [Variant((16, 32), 4, 1), Variant((16, 16), 4, 2)],
    (4, 256): [Variant((16, 16), 8, 1)],
}


def variants(kernel: Kernel, settings: Settings) -> list[Variant]:
    assert kernel.template
    q, k, v, *offsets = kernel.template.operands
    head_dim = max(longest([operand.axes[-1]], settings) for operand in (q, v))
    options = next(tiles for (size, most), tiles in _TILES.items() if size == q.dtype.itemsize and head_dim <= most)
    lacks_tensor_cores = q.dtype is DataType.FLOAT32 and not all(gpu.has_fast_tf32 for gpu in settings.gpus)
    if lacks_tensor_cores or {k.dtype, v.dtype} != {q.dtype}:  # the queries, or the widened keys, take registers
        options = sorted(options, key=lambda variant: variant.tile[0])
    sizes = [longest([operand.axes[-2]], settings) for operand in (q, k)]
    if offsets:  # a segment wastes half a block, so blocks are half as high as the segments of a full batch are long
        sizes[0] //= 2 * max(longest(offsets[0].axes, settings) - 1, 1)
        if q.dtype is DataType.FLOAT32 and head_dim > 64:  # a longer step leaves no registers for the segment's ends
            sizes[1] = SMALLEST_SIDE

    def fitted(variant: Variant) -> Variant:
        programs = longest(kernel.rows[:-2], settings) * -(-longest([q.axes[-2]], settings) // variant.tile[0])
        scale = coarsening(programs, 4) if settings.interpreted else 1
        tile = tuple(max(min(side * scale, power_of_two(n)), SMALLEST_SIDE) for side, n in zip(variant.tile, sizes))
        filled = max(tile[0] * power_of_two(head_dim) * q.dtype.itemsize // (32 * VECTOR_BYTES), 1)  # warps, by a block
        return Variant(tile, min(variant.num_warps, filled) if offsets else variant.num_warps, variant.num_stages)

    return list(dict.fromkeys(map(fitted, options)))


def print_attention(launch: Launch, name: str, settings: Settings, variant: Variant) -> PrintedKernel:
    kernel, (height, step) = launch.kernel, variant.tile
    assert kernel.template and kernel.template.modifier and isinstance(kernel.template.op, Attention)
    (q, k, v, *offsets), modifier = kernel.template.operands, kernel.template.modifier
    variables = (
        "m n n_down d d_down e q k v start earliest end peak higher shift fading total sums scores powers result"
    )
    reserved = [*variables.split(), *segments.VARIABLES, *template.BANKING_VARIABLES, "key_begin", "key_stop"]
    frame = Frame(launch, settings, reserved)

    def whole(variable: str, axis: Sym, lie: str) -> Side:
        return template.side(frame, variable, axis, max(power_of_two(longest([axis], settings)), SMALLEST_SIDE), lie)

    def blocked(variable: str, axis: Sym, size: int, lie: str, stop: str) -> Side:
        if offsets:
            return segments.Span(frame, variable, axis, size, lie, stop)
        return template.side(frame, variable, axis, size, lie)

    batch = template.batch_sides(frame, kernel.rows[:-2])
    m = blocked("m", kernel.rows[-2], height, DOWN, "stop")
    n = blocked("n", modifier.axes[-1], step, ACROSS, "key_stop")
    n_down = blocked("n_down", S.axis("n_down", n.extent), step, DOWN, "key_stop")
    d, d_down = (whole(stem, S.axis(stem, q.shape[-1]), lie) for stem, lie in (("d", ACROSS), ("d_down", DOWN)))
    e = whole("e", kernel.rows[-1], ACROSS)
    for axis, each in zip(modifier.axes, (*batch, m)):
        frame.alias(axis, each.name)
    queries = Side(frame, "m", [modifier.axes[-2]], height, DOWN)  # the score modifier's own name for `m`
    queries.inside = m.inside

    scores = TritonBody(Tile(frame, queries, n))
    scores.fill("score", "scores", DataType.FLOAT32)
    adjusted = scores.text(modifier.value)
    if n.inside:
        adjusted = spelling.apply("where", DataType.FLOAT32, [spelling.Text(n.inside), adjusted, -math.inf])
    adjusting = list(scores.lines)
    if adjusted.code != "scores":
        adjusting.append(f"scores = {adjusted.code}")
    keys, values = (
        spelling.convert(spelling.Text(template.load(x, *batch, *sides)), x.dtype, q.dtype).code
        for x, sides in ((k, (n, d_down)), (v, (n_down, e)))
    )
    start = frame.widened("start")
    finding: list[str] = []
    if offsets:
        block, segment, finding = segments.find_segment(frame, offsets[0], m.extent, height)
        own = segments.bounds(frame, offsets[1], segment, n.extent, "key_begin", "key_stop")
        finding += ["key_begin, key_stop = begin, stop"] if (offsets[0], m.extent) == (offsets[1], n.extent) else own
        finding.append("key_stop = tl.where(first < stop, key_stop, key_begin)  # an idle block visits no key")
        finding += [f"{variable} = {value}" for variable, value in m.enter("first")]
    programs, definitions = spread(frame, [*batch, block if offsets else m])
    visible = visible_keys_if_finite(modifier)

    def limit(each: Dim | None, extreme: str) -> str | None:
        """The first or the last key that any query of the block may see."""
        if each is None:
            return None
        return f"tl.{extreme}({frame.dim(each)})" if modifier.axes[-2] in S.symbols(each) else frame.dim(each)

    lines = template.lines_of(
        "attention",
        queries=height,
        head_dim=e.size,
        step=step,
        section=template.section(q.dtype, settings.domain.maximum(n.extent), step),
        first_key="key_begin" if offsets else 0,
        length="key_stop" if offsets else frame.dim(n.extent),
        visible_begin=limit(visible.begin, "min") if visible else None,
        visible_end=limit(visible.end, "max") if visible else None,
        indices=template.assignments([*n.enter(start), *n_down.enter(start)], keys, values, *adjusting),
        q=template.load(q, *batch, m, d),
        k=keys,
        v=values,
        adjusting=adjusting,
        weights=spelling.convert(spelling.Text("powers"), DataType.FLOAT32, q.dtype).code,
        options=template.dot_options(q.dtype, settings, may_split=max(d.size, e.size) <= 128),
        zeroed=kernel.template.op.zeroed,
        epilogue=template.epilogue(Tile(frame, m, e), "result", DataType.FLOAT32),
    )
    lines = defined([*definitions, *d.enter(), *d_down.enter(), *e.enter()], [*finding, *lines])
    summary = f"A program takes {height} queries past {step} keys at a time, and rescales its sums as the peak rises."
    return frame.finish(name, summary, lines, programs, variant)


TEMPLATES.add(TritonTemplate(variants, print_attention), Attention, SegmentAttention)
