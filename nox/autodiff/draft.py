"""A backward pass that still reads the forward pass's own values."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace

from nox import symbolic as S
from nox.autodiff.sums import Parts
from nox.ir.control import Check
from nox.ir.graph import Node, Region, TensorType, Value
from nox.ops.builder import Builder, Context
from nox.symbolic import Sym


@dataclass
class Draft:
    b: Builder
    parts: Parts
    pressure: float  # makes a byte so many times dearer at the start of the forward pass, whose values are kept longest
    params: list[Value] = field(default_factory=list)  # the gradients that it starts from
    replaced: dict[Node, Sequence[Node]] = field(default_factory=dict)  # forward nodes, by forms that keep more
    sources: dict[Node, Node] = field(default_factory=dict)  # the forward node whose rule made each of its own

    @classmethod
    def new(cls, context: Context, pressure: float, kept_apart: Collection[Value] = ()) -> Draft:
        """Its builder merges nothing with other nodes, because a loop's symbols mean something else behind it."""
        b = Builder(context)
        b.repeats_checks = True
        return cls(b, Parts(b, kept_apart), pressure)

    def parameter(self, kind: TensorType) -> Value:
        self.params.append(Value(kind, "gradient"))
        return self.params[-1]


Sweep = Callable[[Draft, Sequence[Node]], None]
"""Takes the gradients that the draft has for results of these nodes back to their operands."""


def behind_checks(backward: Region, forward: Sequence[Node], local: Set[Sym]) -> Region:
    """The backward form of a region, which starts by saying what the region's checks found out about outer dims.

    They hold only where the region ran. Unless passes see them, they may hoist or fold a node that relies on one.
    """
    known = [
        Node(replace(node.op, message=(), is_known=True), (), (), node.origin)
        for node in forward
        if isinstance(node.op, Check) and not S.symbols(node.op.condition) <= local
    ]
    return replace(backward, nodes=(*known, *backward.nodes))


def edited(nodes: Sequence[Node], replaced: Mapping[Node, Sequence[Node]]) -> list[Node]:
    return [new for node in nodes for new in replaced.get(node, (node,))]
