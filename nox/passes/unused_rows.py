"""Computes only the row that is used, as when a classifier reads one token of its last layer.

A slice of one position moves up through every node that is independent along that axis and has no other user. Fusion
does that for free among plain kernels, so the pass acts only where the slice gets past a template.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from nox import symbolic as S
from nox.ir.graph import Function, Node, Region, TensorType, Value
from nox.ir.users import Users
from nox.ops import views
from nox.ops.builder import Builder
from nox.ops.primitive import Decoder, Primitive, Templated
from nox.ops.splits import PARTIAL, Part, Placement, Split, Way
from nox.passes.rewrite import Match, Rule, rewrite_nodes
from nox.symbolic import Dim


class _Cut(NamedTuple):
    """What is needed of a node: one of the `count` blocks of each split in its way."""

    way: Way
    position: Dim
    seed: Node  # the slice


def skip_unused_rows(function: Function) -> Function:
    if not any(True for node in function.body.walk() for _ in _seeds(node)):
        return function
    users, rules, rows = Users(function), dict[Node, Rule](), dict[Value, Value]()
    for region in users.regions:
        cuts = _cuts(region, users)
        paying = {cut.seed for node, cut in cuts.items() if isinstance(node.op, Templated)}
        rules |= {node: partial(_narrowed, cut, rows) for node, cut in cuts.items() if cut.seed in paying}
    return rewrite_nodes(function, rules)


def _seeds(node: Node) -> Iterator[_Cut]:
    """For each axis of which a slice takes one position. That must exist without any check."""
    if isinstance(op := node.op, views.Slice) and all(sym.kind == "dim" for sym in node.symbols):
        for axis, (n, start) in enumerate(zip(node.inputs[0].shape, op.starts)):
            if op.shape[axis] == 1 and n != 1 and S.at_most(0, start) and S.at_most(start + 1, n):
                yield _Cut((Split(axis, 1, n, 1),), start, node)


def _cuts(region: Region, users: Users) -> dict[Node, _Cut]:
    cuts: dict[Node, _Cut] = {}
    for node in reversed(region.nodes):
        op = node.op
        if not isinstance(op, Primitive) or op.can_fail or len(node.outputs) > 1:
            continue
        wanted = {each for user in users.of(node.output) for each in _needs(user, cuts, node.output)}
        cut = None
        if len(wanted) == 1 and (only := wanted.pop()) and isinstance(split := only.way[0], Split):
            way = _way(op, [x.type for x in (*node.inputs, node.output)], split)
            cut = only._replace(way=way) if way else None
        if cut := cut or next(_seeds(node), None):
            cuts[node] = cut
    return cuts


def _needs(user: Node | None, cuts: Mapping[Node, _Cut], value: Value) -> list[_Cut | None]:
    """For each use of the value, the cut of it alone. None is all of it."""
    if user is None or user not in cuts:
        return [None]
    return [cuts[user]._replace(way=(each,)) for x, each in zip(user.inputs, cuts[user].way) if x is value]


def _way(op: Primitive, types: Sequence[TensorType], split: Split) -> Way | None:
    if any(x.numel == 0 for x in types):
        return None
    ways = (each.way_with(len(types) - 1, split) for each in op.factors(*types) if each.fits(types))
    found = next(filter(None, ways), None)
    splits = [each for each in found or () if isinstance(each, Split)]
    is_plain = all(sym.kind == "dim" for each in splits for sym in S.symbols(each.outer, each.inner))
    return found if found and is_plain and PARTIAL not in found else None


def _narrowed(cut: _Cut, rows: dict[Value, Value], b: Builder, match: Match) -> Sequence[Value]:
    """Notes the node's row beside its whole result, which then has no user."""
    node, op, split = match.node, match.op, cut.way[0]
    olds = zip(node.inputs, match.inputs, cut.way)
    inputs = [rows.get(old) or _row(b, new, each, cut.position) for old, new, each in olds]
    if node is cut.seed:
        assert isinstance(op, views.Slice) and isinstance(split, Split)
        return [b.emit(views.Slice(views.replaced(op.starts, split.axis, 0), op.steps, op.shape), *inputs)]
    (whole,) = match.keep(b, match.inputs)
    rows[node.output] = _emitted(b, op, inputs, [*match.inputs, whole], cut.way)
    return [whole]


def _emitted(b: Builder, op: object, inputs: Sequence[Value], wholes: Sequence[Value], way: Way) -> Value:
    split = way[-1]
    assert isinstance(op, Primitive) and isinstance(split, Split)
    kind = wholes[-1].type.with_shape(views.replaced(wholes[-1].shape, split.axis, split.outer * split.inner))
    (row,) = op.emit_part(Part(b, inputs, [kind], [x.type for x in wholes], way, 0, 1))
    return views.spelt(b, row, kind.shape)


def _row(b: Builder, x: Value, split: Placement, position: Dim) -> Value:
    """Of a broadcast or of quantised values, it is made anew, so that later passes still see those."""
    if not isinstance(split, Split):
        return x
    op = x.made_by(views.Broadcast) or x.made_by(Decoder)
    if op and (way := _way(op, [each.type for each in (*x.operands, x)], split)):
        return _emitted(b, op, [_row(b, *each, position) for each in zip(x.operands, way)], [*x.operands, x], way)
    before, after = x.shape[: split.axis], x.shape[split.axis + 1 :]
    blocks = b.emit(views.Reshape((*before, split.outer, split.count, split.inner, *after)), x)
    row = views.narrow(b, blocks, split.axis + 1, position, 1)
    return b.emit(views.Reshape((*before, split.outer * split.inner, *after)), row)
