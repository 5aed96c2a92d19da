"""Finds the attention masks that are cheaper to compute for each score than to store for all queries and keys.

Such a mask follows by a few elementwise steps from positions, numbers and small tensors, such as a padding mask.
"""

from __future__ import annotations

from collections.abc import Iterable

from nox.ir.graph import Node, Value
from nox.ops.elementwise import Iota, unbroadcast, uniform
from nox.ops.primitive import Primitive

_MAX_COST = 32  # in additions; most of them become one comparison of indices


class Masks:
    def __init__(self, nodes: Iterable[Node]) -> None:
        self._costs: dict[Value, int] = {}
        self._positional: set[Value] = set()  # those that depend on a position
        for node in nodes:
            op = node.op
            if not isinstance(op, Primitive) or op.recompute_cost is None:
                continue
            costs = [self._cost(value) for value in node.inputs]
            if (cost := sum(costs) + op.recompute_cost) <= _MAX_COST:
                self._costs[node.output] = cost
                if isinstance(op, Iota) or not self._positional.isdisjoint(node.inputs):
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
        return 1 if is_repeated or not value.dtype.is_float else _MAX_COST + 1
