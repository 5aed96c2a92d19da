"""A graph-valued attribute, as the operators with subgraphs see it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from nox.errors import ModelError, UnsupportedError
from nox.graph.custom_op import Op
from nox.onnx.structure import ONNXBody

Continuation = Callable[[list[Any]], list[Any]]
"""Builds what follows a node, from the node's results, and returns the values that come of it."""


class Divergence(UnsupportedError):
    """The branches of an If, or the cases of a Squeeze, give values that cannot be merged, such as different ranks.

    The walker then builds the node again with what follows it inside each branch: first the rest of its own graph,
    and if the ranks still differ there, the rest of the enclosing one. The user sees this error if they never agree.
    """


class MalformedNodeError(ModelError):
    """An operator's function failed on its node in a way that it has no message of its own for."""


@dataclass(frozen=True)
class Subgraph:
    body: ONNXBody
    enter: Callable[[Sequence[Any], Continuation | None], list[Any]]
    op: Op  # the entry of `graph.ops` for the node that has this attribute

    def build(self, inputs: Sequence[Any] = (), then: Continuation | None = None) -> list[Any]:
        """Builds the nodes into the open graph. Returns the outputs, or what `then` makes of them."""
        required = [name for name in self.body.inputs[len(inputs) :] if name not in self.body.initializers]
        if required or len(inputs) > len(self.body.inputs):
            counts = f"{len(self.body.inputs)} inputs, but is given {len(inputs)}"
            raise ModelError(f"{self.op.name}: the subgraph {self.body.proto.name!r} takes {counts}")
        return self.enter(inputs, then)
