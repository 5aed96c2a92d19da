"""A TensorFlow graph or function as plain data: nodes, the edges between them, and their order."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from nox.errors import ModelError


class Ref(NamedTuple):
    """One output of a node."""

    node: str
    port: int = 0

    @classmethod
    def parse(cls, name: str) -> Ref:
        """Reads `node` or `node:port`."""
        node, _, port = name.rpartition(":")
        return cls(node, int(port)) if node and port.isdecimal() else cls(name)

    def __str__(self) -> str:
        return f"{self.node}:{self.port}" if self.port else self.node


@dataclass(frozen=True, eq=False)
class TFNode:
    """One operation. Its attributes hold text as str, types as their names, and tensors as NumPy arrays."""

    name: str
    op: str
    inputs: tuple[Ref, ...] = ()
    after: tuple[str, ...] = ()  # the nodes that must run first, although it reads nothing of theirs
    attributes: Mapping[str, Any] = field(default_factory=dict)
    ports_are_known: bool = True  # a function names outputs, and only the op's definition says which comes first

    def __getitem__(self, name: str) -> Any:
        """An attribute that the node must have."""
        if name not in self.attributes:
            raise ModelError(f"{self} lacks its attribute {name!r}")
        return self.attributes[name]

    def get(self, name: str, default: Any = None) -> Any:
        """An attribute that the node may have."""
        return self.attributes.get(name, default)

    def __str__(self) -> str:
        return f"the {self.op} node {self.name!r}"

    @property
    def sources(self) -> list[str]:
        return [*(ref.node for ref in self.inputs), *self.after]

    @property
    def bodies(self) -> list[TFBody]:
        """The functions that it runs."""
        named = (self.get(name) for name in ("f", "then_branch", "else_branch", "cond", "body"))
        return [each for each in (*named, *self.get("branches", ())) if isinstance(each, TFBody)]


@dataclass(frozen=True, eq=False)
class TFBody:
    """A graph or a function. Each node comes after its sources."""

    params: tuple[Ref, ...]
    nodes: tuple[TFNode, ...]
    results: tuple[Ref, ...]


def needed(nodes: Mapping[str, TFNode], roots: Iterable[str], given: Collection[str] = ()) -> dict[str, TFNode]:
    """The nodes that `roots` depend on, short of those `given`. Except in a cycle, each comes after its sources."""
    ordered: dict[str, TFNode] = {}
    seen = set(given)
    stack = [(name, False) for name in reversed(list(roots))]
    while stack:
        name, is_ready = stack.pop()
        if is_ready:
            ordered[name] = nodes[name]
        elif name not in seen:
            if name not in nodes:
                raise ModelError(f"the graph uses the node {name!r}, but does not hold it; export the model again")
            seen.add(name)
            stack += [(name, True), *((source, False) for source in reversed(nodes[name].sources))]
    return ordered


def identity(name: str, inputs: Sequence[Ref], after: tuple[str, ...] = ()) -> TFNode:
    """A node whose outputs are its inputs."""
    return TFNode(name, "IdentityN", tuple(inputs), after)
