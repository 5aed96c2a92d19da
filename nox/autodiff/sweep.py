"""The backward sweep, which asks each node from the last to the first for the gradients of its operands."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from nox import symbolic as S
from nox.autodiff.activity import mark_varying, passes_gradient
from nox.autodiff.branches import through_branch
from nox.autodiff.draft import Draft, edited
from nox.autodiff.loops import through_loop
from nox.autodiff.recompute import split
from nox.autodiff.sums import padded, summed
from nox.dtypes import DataType
from nox.errors import UnsupportedError
from nox.ir.control import If, Loop
from nox.ir.graph import Node, Value
from nox.ops import views
from nox.ops.builder import Builder
from nox.ops.elementwise import apply, cast, full, iota, term
from nox.ops.indexing import Scatter
from nox.ops.marks import Recalled, recalled
from nox.ops.primitive import Primitive
from nox.passes.attention import for_gradient
from nox.passes.rewrite import inline
from nox.symbolic import Dim, Shape


def add_gradients(
    b: Builder, output: Value, grad: Value, wanted: Sequence[Value], pressure: float = 0
) -> list[Value | None]:
    """Emits the gradient of each wanted value, or gives None where `output` does not depend on it.

    Earlier nodes of `b` may change into forms that keep more. With `pressure`, more is recomputed and less is kept.
    """
    scopes = [b]
    while scopes[0].parent:
        scopes.insert(0, scopes[0].parent)
    nodes, varying = [node for scope in scopes for node in scope.nodes], set(wanted)
    _refuse_skipped(b, nodes, output, wanted)
    mark_varying(nodes, varying)
    draft = Draft.new(b.context, pressure)
    if output in varying:
        draft.parts.add(output, draft.parameter(output.type))
    _sweep(varying, wanted, draft, nodes)
    totals = {x: found for x in wanted if (found := draft.parts.total(x))}
    # A later gradient for one of these would miss the path through its copy.
    unique = {*wanted, *(node.output for node in b.nodes if isinstance(node.op, Recalled))}
    forward, backward, _ = split(draft, b.nodes, (), list(totals.values()), unique)

    behind = b.child()
    behind.repeats_checks = True
    leaves = {x: recalled(behind, x) for x in backward.captures}
    shared = set(forward)
    again = [x for node in backward.nodes if node in shared for x in node.outputs]
    with_copies = replace(backward, results=(*backward.results, *again))
    ends = inline(behind, with_copies, leaves | dict.fromkeys(draft.params, grad), {})
    results, copies = ends[: len(totals)], ends[len(totals) :]
    starts, new = [*leaves.values(), *results], _results(behind.nodes)
    b.context.originals.update((copy, x) for x, copy in zip(again, copies) if copy in new)
    for x in again:
        b.context.skipping.setdefault(x, []).append(starts)
    for scope in scopes:
        scope.nodes[:] = [*forward, *behind.nodes] if scope is b else edited(scope.nodes, draft.replaced)
    for node in (node for scope in scopes for node in scope.region((), ()).walk() if isinstance(node.op, Primitive)):
        node.output.producer = node
    return list(map(dict(zip(totals, results)).get, wanted))


def _results(nodes: Sequence[Node]) -> set[Value]:
    return {x for node in nodes for x in node.outputs}


def _refuse_skipped(b: Builder, nodes: Sequence[Node], output: Value, wanted: Sequence[Value]) -> None:
    reached = {each for x in wanted for starts in b.context.skipping.get(x, ()) for each in starts}
    mark_varying(nodes, reached)
    if output in reached:
        raise UnsupportedError(
            f"{b.where}an earlier gradient has fused one of these tensors away, or computes it again, so its own "
            "gradient would be incomplete; use nox.watch of it in its place"
        )


def _sweep(varying: set[Value], wanted: Sequence[Value], draft: Draft, nodes: Sequence[Node]) -> None:
    b, swept = draft.b, _results(nodes)
    for node in reversed(nodes):
        # The gradients of a value and of its recomputed copy may cancel, so they meet before more is rounded.
        for copy in node.outputs:
            if (original := b.context.originals.get(copy)) and original in swept and copy not in wanted:
                for part in draft.parts.of.pop(copy, ()):
                    draft.parts.add(original, part)
        if not any(map(draft.parts.of.get, node.outputs)):
            continue
        start = len(b.nodes)
        with b.on_behalf_of((f"{next(iter(node.origin), node.op.label)}_grad",), undo=False):
            steps = [_step(varying, wanted, draft, x) for x in reversed(_keeping_form(varying, wanted, b, node))]
        if (forms := [new for step in reversed(steps) for new in step]) != [node]:
            draft.replaced[node] = forms
        draft.sources.update(dict.fromkeys(b.nodes[start:], forms[-1]))


def _keeping_form(varying: set[Value], wanted: Sequence[Value], b: Builder, node: Node) -> list[Node]:
    """Nodes that give the same result as this one, and keep what their backward pass needs."""
    own = Builder(b.context)
    with own.on_behalf_of(node.origin):
        result = for_gradient(own, node, varying.__contains__)
    if result is None or not (skipped := _bypassed(node, own.region((), [result]).captures)).isdisjoint(wanted):
        return [node]
    for x in skipped:
        b.context.skipping.setdefault(x, []).append(node.outputs)
    mark_varying(own.nodes, varying)
    return [*own.nodes, Node(views.Reshape(node.output.shape), (result,), node.outputs, node.origin)]


def _bypassed(node: Node, read: Sequence[Value]) -> set[Value]:
    """The values that lead to a node from those that another form of it reads. They get no gradient through that."""
    found, pending = set(read), list(node.inputs)
    while pending:
        if (value := pending.pop()) not in found:
            found.add(value)
            pending += value.operands
    return found.difference(read)


def _step(varying: set[Value], wanted: Sequence[Value], draft: Draft, node: Node) -> list[Node]:
    """Passes the gradients of a node's results on. Returns the node, or a form of it that keeps more."""
    op, parts = node.op, draft.parts
    grads = list(map(parts.total, node.outputs))
    parts.of.update({output: [grad] for output, grad in zip(node.outputs, grads) if grad})
    operands = [i for i, x in enumerate(node.inputs) if x in varying and passes_gradient(node, i)]
    if not any(grads) or not operands:
        return [node]
    if isinstance(op, If | Loop):
        through = through_branch if isinstance(op, If) else through_loop
        return [through(draft, node, grads, varying, functools.partial(_sweep, varying, wanted))]
    if not isinstance(op, Primitive) or grads[0] is None or any(grads[1:]):
        where = f"{node.origin[0]}: " if node.origin else ""
        raise UnsupportedError(f"{where}{op.label} has no gradient; detach its operands, or freeze them")
    for i in operands:
        if part := op.gradient(_Site(draft.b, node), i, grads[0]):
            parts.add(node.inputs[i], part)
    return [node]


@dataclass(frozen=True)
class _Site:
    """The `Backward` of one node."""

    b: Builder
    node: Node

    @property
    def inputs(self) -> Sequence[Value]:
        return self.node.inputs

    @property
    def results(self) -> Sequence[Value]:
        return self.node.outputs

    def sum(self, x: Value, axes: Sequence[int]) -> Value:
        return summed(self.b, x, axes)

    def pad(self, x: Value, before: Shape, shape: Shape) -> Value:
        return padded(self.b, x, before, shape)

    def where(self, condition: Dim, then: Value, otherwise: Value) -> Value:
        return apply(self.b, "where", full(self.b, (), condition, DataType.BOOL, then.device), then, otherwise)

    def scattered(self, grad: Value) -> Value:
        """The primitive is applied to the elements' own numbers, counted from 1, which tells where each came from."""
        b, (x,), op = self.b, self.inputs, self.node.op
        assert isinstance(op, Primitive)
        count = S.product(x.shape)
        numbers = b.emit(views.Reshape(x.shape), (term(b, iota(b, [count], 0, x.device)) + 1).value)
        places, wide = (term(b, b.emit(op, numbers)) - 1).value, cast(b, grad, x.dtype.compute)
        zeros = full(b, [count], 0, wide.dtype, x.device)
        sums = b.emit(Scatter((None,), "add", drop=True, wrap=False), zeros, wide, places)
        return cast(b, b.emit(views.Reshape(x.shape), sums), x.dtype)
