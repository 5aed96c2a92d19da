"""Merges the matmuls of one operand by several constant matrices, such as Q, K and V, into one wider matmul.

Their biases become one addition, and each old result a slice. On a GPU that is one launch for three, on more programs.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence
from functools import partial

import torch

from nox.ir.graph import Function, Node, Operation, Value
from nox.ops import views
from nox.ops.builder import Builder
from nox.ops.elementwise import apply
from nox.ops.linear import Matmul
from nox.passes.node_rules import Readers, bias_after, passing_on, rewrite
from nox.passes.rebuild import Rule

_ACCESS_BYTES = 16  # slices start on multiples of this, so that their readers keep their wide accesses


def merge_sibling_matmuls(function: Function, devices: Collection[str]) -> Function:
    """Merges those on these devices. A matrix that others read too is left alone, or it would be kept twice."""
    readers = Readers(function)
    rules: dict[Node, Rule] = {}
    for region in readers.regions:
        families: dict[Value, list[Node]] = defaultdict(list)
        for node in region.nodes:
            if type(node.op) is Matmul and node.output.device in devices and node.output.dtype.is_float:
                x, weight = node.inputs
                if weight.constant is not None and weight.rank == 2 and readers.only(weight):
                    families[x] += [node] * (weight.constant.shape[1] * weight.dtype.itemsize % _ACCESS_BYTES == 0)
        for family in families.values():
            rules |= _merge(family, readers) if len(family) > 1 else {}
    return rewrite(function, rules)


def _merge(family: Sequence[Node], readers: Readers) -> dict[Node, Rule]:
    matrices = [data for node in family if (data := node.inputs[1].constant) is not None]
    kind = family[0].inputs[1].type
    data = torch.cat(matrices, 1)
    weight = Value(kind.with_shape(data.shape), family[0].inputs[1].name, constant=data)
    bias = torch.zeros(data.shape[1], dtype=data.dtype)
    biases = Value(kind.with_shape((1, len(bias))), "biases", constant=bias[None])

    def part(start: int, width: int, b: Builder, op: Operation, inputs: Sequence[Value]) -> Value:
        wide = b.emit(Matmul(), inputs[0], weight)  # the builder makes it once for the family
        return views.narrow(b, apply(b, "add", wide, biases) if bias.any() else wide, 1, start, width)

    rules: dict[Node, Rule] = {}
    start = 0
    for node, matrix in zip(family, matrices):
        width = matrix.shape[1]
        rules[node] = partial(part, start, width)
        if found := bias_after(node.output, readers):
            adder, place, bias[start : start + width] = found
            rules[adder] = passing_on(place)
        start += width
    return rules
