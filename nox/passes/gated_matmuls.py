"""Finds the two projections of a gated feed-forward block, whose results are only combined with each other.

Some models keep both in one matrix, and cut its result in half. That matmul is split in two, so that the merging of
siblings can lay their columns out in pairs.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from nox.dtypes import DataType
from nox.ir.graph import Function, Node, Value
from nox.ir.users import Users
from nox.ops import views
from nox.ops.builder import Builder, Context
from nox.ops.elementwise import Cast, Map, apply
from nox.ops.linear import Matmul
from nox.ops.primitive import ViewPrimitive
from nox.ops.quantised import Dequantize, quantised
from nox.ops.widen import stored
from nox.passes.patterns import bias_after, is_private
from nox.passes.rewrite import Match, Rule, rewrite_nodes
from nox.passes.transposed_weights import sharing_transposed

ACCESS_BYTES = 16  # slices start on multiples of this, so that their users keep their wide accesses


def is_gated(x: Value, results: Sequence[Value], users: Users) -> bool:
    """Whether nothing is kept of these two projections of `x` but an elementwise combination, in floats."""
    if len(results) != 2 or results[0].shape != results[1].shape or x.dtype.compute is not DataType.FLOAT32:
        return False
    first, second = (_elementwise_from(result, users) for result in results)
    are_combined = all(_is_elementwise(node) for value in first ^ second for node in users.of(value))
    return are_combined and bool(first & second) and not x.behind(ViewPrimitive).made_by(Dequantize)


def _elementwise_from(value: Value, users: Users) -> set[Value]:
    found, pending = set(), [value]
    while pending:
        if (value := pending.pop()) not in found:
            found.add(value)
            pending += (node.output for node in users.of(value) if node and _is_elementwise(node))
    return found


def _is_elementwise(node: Node | None) -> bool:
    return node is not None and isinstance(node.op, Map | Cast | views.Reshape)


def split_gated_matmuls(function: Function, device: str) -> Function:
    users, scratch = Users(function), Builder(Context(function.domain))
    found: dict[Node, _Halves] = {}
    for region in users.regions:
        own = set(region.nodes)
        for node in region.nodes:
            is_plain = type(node.op) is Matmul and node.output.device == device and node.output.rank == 2
            if is_plain and (halves := _halves(node, users)) and own.issuperset(halves.slices):
                q = quantised(scratch, node.inputs[1])
                if (q.blocks[1] == 1 and q.code_range()) if q else stored(node.inputs[1]) is not None:
                    found[node] = halves
    rules: dict[Node, Rule] = {}
    unshared = found.keys() - sharing_transposed(function) if found else set()
    for node, halves in found.items():
        if is_private(node.inputs[1], unshared, users):
            rules |= _split(node, halves)
    return rewrite_nodes(function, rules)


class _Halves(NamedTuple):
    slices: Sequence[Node]
    width: int
    bias: Value | None


def _halves(node: Node, users: Users) -> _Halves | None:
    """The two slices that take the halves of a matmul's columns, perhaps after a bias, if they are gated."""
    value, columns, bias = node.output, node.output.shape[-1], None
    if not isinstance(columns, int) or columns * value.dtype.itemsize % (2 * ACCESS_BYTES):
        return None
    if found := bias_after(value, users):
        value = found[0].output
        bias = Value(value.type.with_shape((columns,)), value.name, constant=found[2].to(value.dtype.torch))
    while (user := users.only(value)) and isinstance(user.op, views.Reshape) and user.output.shape[-1:] == (columns,):
        value = user.output
    rank, width, slices = value.rank, columns // 2, list(filter(None, users.of(value)))
    cuts = {views.Slice((*(0,) * (rank - 1), start), (1,) * rank, (*value.shape[:-1], width)) for start in (0, width)}
    if len(users.of(value)) != 2 or {each.op for each in slices if isinstance(each.op, views.Slice)} != cuts:
        return None
    return _Halves(slices, width, bias) if is_gated(node.inputs[0], [x.output for x in slices], users) else None


def _split(node: Node, halves: _Halves) -> dict[Node, Rule]:
    operands: list[Value] = []

    def note(b: Builder, match: Match) -> None:
        operands[:] = match.inputs

    def half(b: Builder, match: Match) -> Value:
        assert isinstance(match.op, views.Slice)
        (x, weight), start = operands, match.op.starts[-1]
        with b.on_behalf_of(node.origin):
            result = b.emit(Matmul(), x, views.narrow(b, weight, 1, start, halves.width))
        if halves.bias:
            result = apply(b, "add", result, views.narrow(b, halves.bias, 0, start, halves.width))
        return views.reshape(b, result, match.op.shape)

    return {node: note, **dict.fromkeys(halves.slices, half)}
