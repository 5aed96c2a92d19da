"""Merges the matmuls of one operand by several constant matrices, such as Q, K and V, into one wider matmul.

Their biases become one addition, and each old result a slice. On a GPU that is one launch for three, on more programs.
Quantised matrices are merged without decoding, if they are quantised alike.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence
from functools import partial

import torch

from nox.ir.graph import Function, Node, Value
from nox.ir.users import Users
from nox.ops import views
from nox.ops.builder import Builder, Context
from nox.ops.elementwise import apply, cast
from nox.ops.folding import constant_of
from nox.ops.linear import Matmul
from nox.ops.primitive import ints
from nox.ops.quantised import Dequantize, Quantised, quantised
from nox.ops.widen import Widen, stored
from nox.passes.patterns import bias_after
from nox.passes.rewrite import Match, Rule, passing_on, rewrite_nodes

_ACCESS_BYTES = 16  # slices start on multiples of this, so that their users keep their wide accesses


def merge_sibling_matmuls(function: Function, device: str) -> Function:
    """Merges those on this device. A matrix that others read too is left alone, or it would be kept twice."""
    users, scratch = Users(function), Builder(Context(function.domain))
    rules: dict[Node, Rule] = {}
    for region in users.regions:
        families: dict[Hashable, list[tuple[Node, Quantised | None]]] = defaultdict(list)
        for node in region.nodes:
            if type(node.op) is Matmul and node.output.device == device and node.output.dtype.is_float:
                x, weight = node.inputs
                if weight.rank != 2 or weight.shape[1] * weight.dtype.itemsize % _ACCESS_BYTES != 0:
                    continue
                q = quantised(scratch, weight)
                kind = _coding(q) if q else getattr(stored(weight), "dtype", None)
                if kind and _is_private(weight, users):
                    families[x, kind].append((node, q))
        for family in families.values():
            rules |= _merge(family, users) if len(family) > 1 else {}
    return rewrite_nodes(function, rules)


def _coding(q: Quantised) -> Hashable:
    """What constant quantised matrices must have in common to be concatenated without growing."""
    found = q.code_range()
    if found is None or q.blocks[1] != 1:
        return None
    return q.values.dtype, q.scale.dtype, q.blocks, q.grid[0], found[1] - found[0] < 16


def _is_private(weight: Value, users: Users) -> bool:
    while weight.operands and users.only(weight):
        weight = weight.operands[0]
    return users.only(weight) is not None


def _side_by_side(matrices: Sequence[Value], widths: Sequence[int]) -> Value:
    """A scale or a zero point that has one row or one column is repeated to match the others."""
    datas = [data for each in matrices if (data := constant_of(each)) is not None]
    rows = max(map(len, datas))
    data = torch.cat([each.expand(rows, width) for each, width in zip(datas, widths, strict=True)], 1)
    return Value(matrices[0].type.with_shape(data.shape), matrices[0].name, constant=data)


def _merge(members: Sequence[tuple[Node, Quantised | None]], users: Users) -> dict[Node, Rule]:
    family, quantised_parts = [node for node, _ in members], [q for _, q in members if q]
    kind, widths = family[0].inputs[1].type, ints([node.inputs[1].shape[1] for node in family])
    floats = [node.inputs[1].operands if node.inputs[1].made_by(Widen) else node.inputs[1:] for node in family]
    operands = [(q.values, q.scale, q.zero) for q in quantised_parts] or floats
    parts = [_side_by_side(alike, widths) for alike in zip(*operands)]
    bias = torch.zeros(sum(widths), dtype=kind.dtype.torch)
    biases = Value(kind.with_shape((1, len(bias))), f"{family[0].output.name} biases", constant=bias[None])
    adders: list[Node] = []

    def part(start: int, width: int, b: Builder, match: Match) -> Value:
        weight = b.emit(Dequantize(quantised_parts[0].blocks, kind.dtype), *parts) if quantised_parts else parts[0]
        with b.on_behalf_of(tuple(name for node in family for name in node.origin)):
            wide = b.emit(Matmul(), match.inputs[0], cast(b, weight, kind.dtype))  # made once for the family
        with b.on_behalf_of(tuple(name for node in adders for name in node.origin)):
            wide = apply(b, "add", wide, biases) if bias.any() else wide
        return views.narrow(b, wide, 1, start, width)

    rules: dict[Node, Rule] = {}
    start = 0
    for node, width in zip(family, widths):
        rules[node] = partial(part, start, width)
        if found := bias_after(node.output, users):
            adder, place, bias[start : start + width] = found
            rules[adder] = passing_on(place)
            adders.append(adder)
        start += width
    return rules
