"""For passes that must see a value's readers before they decide: they give a rule to each node that is to change."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from nox.dtypes import DataType
from nox.ir.graph import Function, Node, Operation, Region, Value
from nox.ops import views
from nox.ops.builder import Builder
from nox.ops.elementwise import Cast, Map, unbroadcast
from nox.ops.indexing import Concat, Gather, Pad
from nox.ops.primitive import ViewPrimitive
from nox.passes.dead_code import remove_dead_code
from nox.passes.rebuild import Rule, rebuild


@dataclass(frozen=True)
class _Marked(Operation):
    op: Operation
    rule: Rule


def rewrite(function: Function, rules: Mapping[Node, Rule]) -> Function:
    """Rebuilds the function with these nodes replaced."""

    def marked(region: Region) -> Region:
        nodes = []
        for node in region.nodes:  # no value is told of its new node, so the old function stays intact
            inner = {name: marked(part) for name, part in vars(node.op).items() if isinstance(part, Region)}
            op = _Marked(node.op, rules[node]) if node in rules else replace(node.op, **inner) if inner else node.op
            nodes.append(replace(node, op=op))
        return replace(region, nodes=tuple(nodes))

    def apply(b: Builder, op: Operation, inputs: Sequence[Value]) -> Value | None:
        return op.rule(b, op.op, inputs) if isinstance(op, _Marked) else None

    return remove_dead_code(rebuild(replace(function, body=marked(function.body)), apply)) if rules else function


def passing_on(place: int) -> Rule:
    """Drops a node in favour of one of its operands."""
    return lambda b, op, inputs: inputs[place]


class Readers:
    """Who reads each value. A region that returns a value reads it, and so does an If or a Loop that captures it."""

    def __init__(self, function: Function) -> None:
        self.regions = [function.body, *(region for node in function.body.walk() for region in node.op.regions)]
        self._readers: dict[Value, list[Node | None]] = defaultdict(list)
        for region in self.regions:
            for node in region.nodes:
                for value in node.inputs:
                    self._readers[value].append(node)
            for value in region.results:
                self._readers[value].append(None)

    def of(self, value: Value) -> Sequence[Node | None]:
        """The nodes that read the value, and None for each region that returns it."""
        return self._readers[value]

    def only(self, value: Value) -> Node | None:
        """The node that reads the value, if nothing else does and it reads it once."""
        found = self._readers[value]
        return found[0] if len(found) == 1 else None


def leading_to(values: Iterable[Value], passes: Callable[[Operation], bool] = lambda op: True) -> set[Value]:
    """These floats, and those from which they follow element by element, by ops that `passes` accepts."""
    pending, found = list(values), set[Value]()
    while pending:
        if (value := pending.pop()) not in found and value.dtype.is_float:
            found.add(value)
            op = value.producer.op if value.producer else None
            if isinstance(op, Map | Cast | ViewPrimitive | Concat | Pad | Gather) and passes(op):
                pending += value.operands
    return found


def makes_indices(node: Node) -> bool:
    """Whether it is a cast to a type that positions and sizes have. Codes and pixels are narrower."""
    return isinstance(node.op, Cast) and node.output.dtype in (DataType.INT32, DataType.INT64)


def per_channel(value: Value, axis: int) -> torch.Tensor | None:
    """The value along one axis, in float64, if it is a constant that varies along no other."""
    source, extent = unbroadcast(value), value.shape[axis]
    if source.constant is None or not isinstance(extent, int) or source.type.numel != source.shape[axis]:
        return None
    return source.constant.reshape(-1).double().expand(extent)


def bias_after(value: Value, readers: Readers, axis: int = -1) -> tuple[Node, int, torch.Tensor] | None:
    """The node that adds a constant to each channel, the place of the value among its operands, and the constants."""
    node = readers.only(value)
    if node and isinstance(node.op, views.Reshape) and axis == -1 and node.output.shape[-1:] == value.shape[-1:]:
        return bias_after(node.output, readers)
    if node is None or node.op != Map("add"):
        return None
    place = node.inputs.index(value)
    numbers = per_channel(node.inputs[1 - place], axis)
    return None if numbers is None else (node, place, numbers)
