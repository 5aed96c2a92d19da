"""The gradient of an If: a second If on the same condition, to which the first hands what its branch keeps."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from nox import symbolic as S
from nox.autodiff.draft import Draft, Sweep, behind_checks
from nox.autodiff.recompute import split
from nox.autodiff.sums import zeros_like
from nox.ir.control import If, Merge
from nox.ir.graph import Node, Region, Value
from nox.ops import control, views
from nox.ops.builder import Builder
from nox.ops.elementwise import full
from nox.passes.rewrite import inline
from nox.symbolic import Dim, Sym


def through_branch(
    outer: Draft, node: Node, grads: Sequence[Value | None], varying: Collection[Value], sweep: Sweep
) -> Node:
    op, b = node.op, outer.b
    assert isinstance(op, If)
    drafts, given = [Draft.new(b.context, outer.pressure) for _ in op.regions], dict[Value, Value]()
    for region, draft in zip(op.regions, drafts):
        for result, grad in zip(region.results, grads):
            if grad and result in varying:
                given[seed := draft.parameter(result.type)] = grad
                draft.parts.add(result, seed)
        sweep(draft, region.nodes)
    reached = [x for x in node.inputs if any(draft.parts.of.get(x) for draft in drafts)]

    merges, outputs, backward = list(op.merges), list(node.outputs), list[Region]()
    builders, results = [Builder(b.context) for _ in drafts], [list(region.results) for region in op.regions]
    for side, (region, draft) in enumerate(zip(op.regions, drafts)):
        totals = [draft.parts.total(x) or zeros_like(draft.b, x) for x in reached]
        forward, behind, kept = split(draft, region.nodes, (), totals)
        builders[side].nodes[:0] = forward
        local = Region((), tuple(forward), ()).binds
        behind = behind_checks(behind, forward, local)
        ends = (*behind.params, *behind.results)
        used = frozenset[Sym]().union(*(x.symbols for x in behind.nodes), *(x.symbols for x in ends))
        # The other branch gives tensors with no elements, and 0 for each integer.
        extents = [*S.ordered(used & local), *(n for x in kept for n in x.shape if not isinstance(n, int))]
        carried: dict[Dim, Sym] = {}
        for n in dict.fromkeys([*extents, *(x.shape[0] for x in kept if x.rank)]):
            carried[n] = b.fresh("kept", min(S.bounds(n)[0], 0), S.maximum(S.ceiling(n, local.__contains__), 0))
            merges.append(Merge(carried[n], *((0, n) if side else (n, 0))))
        for x in kept:
            shape = [n if axis and isinstance(n, int) else carried[n] for axis, n in enumerate(x.shape)]
            given[x] = Value(x.type.with_shape(shape), x.name)
            outputs.append(given[x])
            empty = [n if isinstance(n, int) else 0 for n in shape]
            results[side].append(x)
            results[1 - side].append(full(builders[1 - side], empty, 0, x.dtype, x.device))
        inner, dims = b.child(), {sym: carried[sym] for sym in used & local}
        values = {
            x: _as_in_branch(inner, given[x], [S.substitute(n, dims) for n in x.shape]) for x in (*behind.params, *kept)
        }
        backward.append(inner.region((), inline(inner, behind, values, dims)))

    for value, part in zip(reached, control.branch(b, op.condition, *backward)):
        outer.parts.add(value, part)
    then, otherwise = (each.region((), found) for each, found in zip(builders, results))
    return node.with_regions(If(op.condition, then, otherwise, tuple(merges)), [], outputs)


def _as_in_branch(b: Builder, x: Value, shape: Sequence[Dim]) -> Value:
    """A value that has this shape only if the branch ran. A pass that drops the branch must drop its gradient too."""
    b.require(S.product(map(S.ge, x.shape, shape)))
    return views.spelt(b, x, shape)
