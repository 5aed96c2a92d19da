"""The gradient of a Loop: a second loop that runs through the iterations backwards, on what the first has collected."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

from nox import symbolic as S
from nox.autodiff.draft import Draft, Sweep, behind_checks
from nox.autodiff.recompute import split
from nox.autodiff.sums import padded, padding_axis, total, zeros_like
from nox.dtypes import DataType
from nox.errors import DomainError, UnsupportedError
from nox.ir.control import Loop, Merge
from nox.ir.data_sizes import has_natural_bound
from nox.ir.graph import Node, Region, Value
from nox.ops import views
from nox.ops.builder import Builder
from nox.ops.control import LoopBuilder
from nox.ops.elementwise import full
from nox.ops.indexing import Pad
from nox.ops.linear import Matmul
from nox.passes.rewrite import inline
from nox.symbolic import Dim, Shape, Sym


class _Deferred(NamedTuple):
    """A gradient of an outer value that is not summed in the loop, but made behind it from collected values."""

    collected: Sequence[Value]
    finish: Callable[..., Value]  # takes the outer builder and the stacks, whose first row is the last iteration's


def through_loop(
    outer: Draft, node: Node, grads: Sequence[Value | None], varying: Collection[Value], sweep: Sweep
) -> Node:
    op, b = node.op, outer.b
    assert isinstance(op, Loop)
    body, count = op.body, len(op.body.params)
    changing = {op.counter, *op.binds, *(sym for each in body.walk() for sym in each.op.binds)}

    carried = [i for i in range(count) if grads[i]]
    stacked = [i for i in range(count, len(grads)) if grads[i] and body.results[i] in varying]
    while True:  # a carry needs a gradient if the iteration after gives it one
        draft = Draft.new(b.context, outer.pressure, kept_apart=set(body.captures))
        for i in (*carried, *stacked):
            like = body.params[i] if i < count else body.results[i]
            seed = draft.parameter(like.type.with_shape(_largest(like.shape, changing)))
            if body.results[i] in varying:
                draft.parts.add(body.results[i], seed)
        sweep(draft, body.nodes)
        if not (more := [i for i in range(count) if i not in carried and draft.parts.of.get(body.params[i])]):
            break
        carried += more

    carries = [draft.parts.total(body.params[i]) or zeros_like(draft.b, body.params[i]) for i in carried]
    nexts = [_filled(draft.b, x, changing) for x in carries]
    starts = [grads[i] or zeros_like(b, node.outputs[i]) for i in carried]
    starts, seeds = [padded(b, x, (0,) * x.rank, y.shape) for x, y in zip(starts, nexts)], list(draft.params)
    deferred, summed = list[tuple[Value, _Deferred]](), list[Value]()
    for value in body.captures:
        found = {part: _deferred(part, op.counter, changing) for part in draft.parts.of.get(value, ())}
        deferred += [(value, each) for part in draft.parts.of.get(value, ()) if (each := found[part])]
        if parts := [part for part in draft.parts.of.get(value, ()) if not found[part]]:
            summed.append(value)
            starts.append(zeros_like(b, value))
            nexts.append(total(draft.b, [draft.parameter(value.type), *parts]))
    collected = list(dict.fromkeys(views.behind_reshapes(x) for _, each in deferred for x in each.collected))

    forward, behind, kept = split(draft, body.nodes, body.params, [*nexts, *collected])
    changing |= Region((), tuple(forward), ()).binds
    behind = behind_checks(behind, forward, changing)
    used = frozenset[Sym]().union(*(x.symbols for x in behind.nodes), *(x.symbols for x in behind.results))
    integers = S.ordered(used & changing - {op.counter})
    node, stacks = _collecting(b, node, forward, kept, integers, changing)
    assert isinstance(node.op, Loop)

    loop = LoopBuilder(b, starts, node.op.length)
    inner, iteration = loop.body, node.op.length - 1 - loop.counter
    dims: dict[Sym, Dim] = {op.counter: iteration}
    for sym, stack in zip(integers, stacks[len(kept) :]):
        dims[sym] = inner.read_dim(
            _row(inner, stack, iteration), (sym.lo, S.ceiling(sym, changing.__contains__)), "kept"
        )
    values = dict(zip([*seeds[: len(carried)], *draft.params[len(seeds) :]], loop.carries))
    for x, stack in (*zip(seeds[len(carried) :], filter(None, map(grads.__getitem__, stacked))), *zip(kept, stacks)):
        values[x] = views.spelt(inner, _row(inner, stack, iteration), [S.substitute(n, dims) for n in x.shape])
    results = inline(inner, behind, values, dims)
    outputs = loop.finish(results[: len(nexts)], results[len(nexts) :])

    for value, part in zip([*(node.inputs[i] for i in carried), *summed], outputs):
        if value in varying:
            outer.parts.add(value, part)
    gathered = dict(zip(collected, outputs[len(nexts) :]))
    for value, each in deferred:
        own = (
            b.emit(views.Reshape((node.op.length, *x.shape)), gathered[views.behind_reshapes(x)])
            for x in each.collected
        )
        outer.parts.add(value, each.finish(b, *own))
    return node


def _collecting(
    b: Builder, node: Node, nodes: Sequence[Node], kept: Sequence[Value], integers: Sequence[Sym], changing: set[Sym]
) -> tuple[Node, list[Value]]:
    """The loop with these nodes, which counts its iterations and collects values and integers, and their stacks."""
    op, inner = node.op, Builder(b.context)
    assert isinstance(op, Loop)
    if len(node.outputs) == len(op.body.params):
        most = S.UNBOUNDED if op.iterations is None else S.maximum(op.iterations, 0)
        if not has_natural_bound(most):
            if (capacity := b.context.max_data_dim) is None:
                raise UnsupportedError(
                    f"{b.where}a gradient keeps values of each iteration, but nothing bounds this loop; "
                    "give it a largest number of iterations, or set max_data_dim"
                )
            problem = f"the loop keeps more than {capacity} iterations for its gradient; raise max_data_dim"
            inner.require(S.lt(op.counter, capacity), problem, error=DomainError)
            most = S.minimum(most, capacity)
        if op.condition != 1 or op.iterations is None:
            most = b.fresh("count", 0, most)
            op = replace(op, merges=(*op.merges, Merge(most, 0, op.counter + 1)))
        op = replace(op, length=most)
    rows = [_filled(inner, x, changing) for x in kept]
    rows += [full(inner, (), sym, DataType.INT64, node.output.device) for sym in integers]
    stacks = [Value(row.type.with_shape((op.length, *row.shape)), row.name) for row in rows]
    body = Region(op.body.params, (*nodes, *inner.nodes), (*op.body.results, *rows))
    starts = node.inputs[: len(body.params)]
    return node.with_regions(replace(op, body=body), starts, [*node.outputs, *stacks]), stacks


def _largest(shape: Shape, changing: Collection[Sym]) -> Shape:
    """A shape that holds this one in every iteration."""
    return tuple(S.maximum(S.ceiling(n, changing.__contains__), 0) if _changes(changing, n) else n for n in shape)


def _changes(changing: Collection[Sym], *dims: Dim) -> bool:
    return not S.symbols(*dims).isdisjoint(changing)


def _filled(b: Builder, x: Value, changing: Collection[Sym]) -> Value:
    return padded(b, x, (0,) * x.rank, _largest(x.shape, changing))


def _row(b: Builder, stack: Value, position: Dim) -> Value:
    return b.emit(views.Reshape(stack.shape[1:]), views.narrow(b, stack, 0, position, 1))


def _deferred(part: Value, counter: Sym, changing: Collection[Sym]) -> _Deferred | None:
    """Summed in the loop, these two would cost each iteration as much as the whole outer value."""
    if _changes(changing, *(n for x in (part, *part.operands) for n in x.shape)):
        return None
    if view := part.made_by(views.Transpose) or part.made_by(views.Reshape):
        inner = _deferred(part.operands[0], counter, changing)
        return inner and _Deferred(inner.collected, lambda b, *stacks: b.emit(view, inner.finish(b, *stacks)))
    if part.made_by(Matmul) and part.rank == 2:  # of a weight: one long matmul does the work of all the short ones
        left, right = part.operands
        is_short = S.bounds(right.shape[0] * S.total(part.shape))[1] <= S.bounds(part.type.numel)[1]
        if is_short and left.made_by(views.Transpose) is not None:
            return _Deferred([left.operands[0], right], _all_products)
    if (axis := padding_axis(part)) is not None and (op := part.made_by(Pad)):  # of the iteration's own slice
        (step, first), length = S.split(op.before[axis], counter), part.operands[0].shape[axis]
        if step in (length, -length) and not _changes(changing, first):
            return _Deferred(part.operands[:1], functools.partial(_all_slices, part.shape, axis, first, step == length))
    return None


def _all_products(b: Builder, *stacks: Value) -> Value:
    left, right = (b.emit(views.Reshape((S.product(x.shape[:2]), x.shape[2])), x) for x in stacks)
    return b.emit(Matmul(), views.transpose(b, left, [1, 0]), right)


def _all_slices(shape: Shape, axis: int, first: Dim, ascends: bool, b: Builder, stack: Value) -> Value:
    count, length = stack.shape[0], stack.shape[axis + 1]
    ordered = views.move_axis(b, views.flip(b, stack, 0) if ascends else stack, 0, axis)
    joined = b.emit(views.Reshape(views.replaced(stack.shape[1:], axis, count * length)), ordered)
    start = first if ascends else first - (count - 1) * length
    start = start if S.at_most(1, count) else S.minimum(S.maximum(start, 0), shape[axis])
    return padded(b, joined, views.replaced((0,) * len(shape), axis, start), shape)
