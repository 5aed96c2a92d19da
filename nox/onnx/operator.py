"""How an ONNX operator is defined: a short function over the factories, registered under the operator's name."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from nox.errors import ModelError
from nox.graph.custom_op import Op
from nox.onnx.subgraph import Continuation

F = TypeVar("F", bound=Callable[..., Any])

OPERATORS: dict[tuple[str, str], Callable[..., Any]] = {}
"""By (domain, name); the default domain is "". A function takes an `ONNXNode` and then its inputs, with None for one
that is left out and a list for a sequence. It returns a tensor, or a tuple with an entry for each output."""


@dataclass(frozen=True)
class ONNXNode:
    """What an operator's function knows of the node, beyond its inputs."""

    op_type: str
    name: str
    opset: int  # the version of the node's own domain that the model imports
    attributes: dict[str, Any]  # text as str, tensors as torch tensors, with the schema's defaults filled in
    wanted: tuple[bool, ...]  # for each output, whether it has a name
    device: str
    op: Op  # its entry of `graph.ops`
    rest: Continuation | None  # what follows the node, once it has raised `Divergence`
    rest_ends_model: bool  # whether that gives the model's outputs
    used: tuple[bool, ...]  # for each output, whether anything reads it; one that nothing reads may be None
    stateful: tuple[bool, ...] = ()  # for each input, whether the module keeps it as state
    asked: set[str] = field(default_factory=set)  # the attributes that the function has looked for

    def __str__(self) -> str:
        return f"the {self.op_type} node {self.name!r}"

    def __getitem__(self, name: str) -> Any:
        """An attribute that the node must have."""
        if name not in self.attributes:
            raise ModelError(f"{self} lacks its attribute {name!r}")
        return self.get(name)

    def get(self, name: str, default: Any = None) -> Any:
        """An attribute that the node may have."""
        self.asked.add(name)
        return self.attributes.get(name, default)


def operator(*names: str, domain: str = "") -> Callable[[F], F]:
    """Registers a function for operators of one domain."""

    def register(function: F) -> F:
        OPERATORS.update({(domain, name): function for name in names})
        return function

    return register
