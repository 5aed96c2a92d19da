"""Finds the attention masks that are cheaper to compute for each score than to store for all queries and keys.

Such a mask follows by a few elementwise steps and concats from positions, banded tables, numbers and small tensors,
such as a padding mask.
"""

from __future__ import annotations

from collections.abc import Iterable
from functools import cache

from nox.codegen.fusion.mask_tables import bands_of
from nox.ir.graph import Node, Value
from nox.ops.attention import Attention, AttentionGradient
from nox.ops.elementwise import Iota, unbroadcast, uniform
from nox.ops.indexing import Concat
from nox.ops.primitive import Primitive

_MAX_COST = 32  # in additions; most of them become one comparison of indices


class Masks:
    def __init__(self, nodes: Iterable[Node]) -> None:
        self.bands = cache(bands_of)
        self._costs: dict[Value, int] = {}
        self._positional: set[Value] = set()  # those that depend on a position
        for node, own_cost in _before_attention(list(nodes)):
            if (cost := sum(map(self._cost, node.inputs)) + own_cost) <= _MAX_COST:
                self._costs[node.output] = cost
                if isinstance(node.op, Iota) or any(x in self._positional or self.bands(x) for x in node.inputs):
                    self._positional.add(node.output)

    def is_mask(self, value: Value, in_mask: bool) -> bool:
        return value in (self._costs if in_mask else self._positional)

    def _cost(self, value: Value) -> int:
        """Of a value that is computed if it can be, and otherwise loaded."""
        if value in self._costs:
            return self._costs[value]
        if uniform(value) is not None:
            return 0
        source = unbroadcast(value)
        is_repeated = source.shape[-2:] != value.shape[-2:]  # for all queries or all keys, as a head's slope is
        return 1 if is_repeated or not value.dtype.is_float or self.bands(value) else _MAX_COST + 1


def _before_attention(nodes: list[Node]) -> list[tuple[Node, int]]:
    """In order, the nodes that a score modifier could compute, each with its own cost."""
    wanted: set[Value] = set()
    found = []
    for node in reversed(nodes):
        op = node.op
        if isinstance(op, Attention | AttentionGradient):
            wanted.update(node.inputs[op.addressed(len(node.inputs)) :])
        elif isinstance(op, Primitive) and node.outputs[0] in wanted:
            cost = len(node.inputs) - 1 if isinstance(op, Concat) else op.recompute_cost
            if cost is not None:
                found.append((node, cost))
                wanted.update(node.inputs)
    return found[::-1]
