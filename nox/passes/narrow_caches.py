"""Stores in 16 bits the float32 key-value caches that attention reads, in a function that runs in 16 bits.

Rows are rounded as they are appended, and every user of a cache reads it widened. A state keeps its declared type in
the signature, and the runtime converts when the user reads or assigns it.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

from nox.dtypes import DataType
from nox.ir.graph import Function, Node, Region, Value
from nox.ops.attention import Attention
from nox.ops.elementwise import Cast
from nox.ops.primitive import ViewPrimitive
from nox.passes.kv_caches import Cache, find_caches
from nox.passes.rewrite import rewrite


def narrow_caches(function: Function, dtype: DataType) -> Function:
    caches, attended = find_caches(function), set[Cache]()
    for node in function.body.walk():
        if isinstance(node.op, Attention) and can_attend_in(dtype, node):
            for value in node.inputs[1:3]:
                while value not in caches and value.made_by(ViewPrimitive) is not None:
                    value = value.operands[0]
                if value in caches and value.dtype is DataType.FLOAT32:
                    attended.add(caches[value])
    if not attended:
        return function
    retyper = _Retyper((value for cache in attended for value in cache.members), dtype)
    targets = [*[None] * len(function.output_names), *function.body.params[len(function.input_names) :]]
    return rewrite(replace(function, body=retyper.region(function.body, targets)))


def can_attend_in(dtype: DataType, attention: Node) -> bool:
    """False if its keys or values have the other 16-bit type, for converting a cache would copy it at every step."""
    return all(x.dtype in (dtype, DataType.FLOAT32) for x in attention.inputs[1:3])


class _Retyper:
    """Gives each value a narrow twin, and makes the value a cast of it. No rule of `rewrite` can retype a carry."""

    def __init__(self, values: Iterable[Value], dtype: DataType) -> None:
        self._dtype = dtype
        self._twins = {value: Value(value.type.with_dtype(dtype), value.name) for value in values}

    def region(self, old: Region, targets: Sequence[Value | None]) -> Region:
        """`targets` are the values that the results become."""
        nodes = self._widening(old.params)
        for node in old.nodes:
            nodes.append(self._retyped(node, nodes))
            nodes += self._widening(node.outputs)
        results = [self._narrowed(x, nodes) if to in self._twins else x for x, to in zip(old.results, targets)]
        return Region(self._replaced(old.params), tuple(nodes), tuple(results))

    def _retyped(self, node: Node, nodes: list[Node]) -> Node:
        outputs = self._replaced(node.outputs)
        if node.op.regions:
            carries = zip(node.inputs, node.op.regions[0].params)
            starts = [self._narrowed(start, nodes) if carry in self._twins else start for start, carry in carries]
            return node.with_regions(node.map_regions(lambda part: self.region(part, node.outputs)).op, starts, outputs)
        if outputs == node.outputs:
            return node
        return Node(node.op, tuple(self._narrowed(x, nodes) for x in node.inputs), outputs, node.origin)

    def _replaced(self, values: Sequence[Value]) -> tuple[Value, ...]:
        return tuple(self._twins.get(value, value) for value in values)

    def _widening(self, values: Sequence[Value]) -> list[Node]:
        return [Node(Cast(x.dtype), (self._twins[x],), (x,), ()) for x in values if x in self._twins]

    def _narrowed(self, value: Value, nodes: list[Node]) -> Value:
        if value in self._twins:
            return self._twins[value]
        origin = value.producer.origin if value.producer else ()
        nodes.append(Node.new(Cast(self._dtype), [value], [value.type.with_dtype(self._dtype)], value.name, origin))
        return nodes[-1].output
