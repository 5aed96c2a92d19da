"""`Op`: a node of the user's graph, and the base class of custom ops."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from nox.errors import ModelError
from nox.graph.tensor import Tensor

if TYPE_CHECKING:
    from nox.graph.graph import Graph


class Op:
    """One entry of `graph.ops`. Subclass it to add an operation of your own, and pass an instance to `graph.add_op`.

    A custom op may have effects: it runs once each time the program reaches it, whether or not its results are used.
    One that defines `start_` in the place of `execute_` returns a Future, or anything with `wait()`, and works while
    the kernels go on. The module waits for it before the first step that needs its tensors.
    """

    def __init__(self, inputs: Sequence[Tensor], name: str | None = None, num_outputs: int = 1) -> None:
        self.name = name or ""
        self.type = type(self).__name__
        self.attributes: dict[str, Any] = {}
        self.subgraphs: dict[str, Graph] = {}  # of an If or a Loop
        self.inputs = [inputs] if isinstance(inputs, Tensor) else list(inputs)
        self.outputs = [Tensor.pending() for _ in range(num_outputs)]

    def __repr__(self) -> str:
        return f"<{self.type} {self.name!r}>"

    def infer_shape(self) -> None:
        """Calls `set_shape` on each of `self.outputs`. By default they take the first input's shape."""
        for output in self.outputs:
            output.set_shape(self._first_input("infer_shape").shape)

    def infer_dtype(self) -> None:
        """Calls `set_dtype` on each of `self.outputs`. By default they take the first input's type."""
        for output in self.outputs:
            output.set_dtype(self._first_input("infer_dtype").dtype)

    def execute_(self, input_tensors: list[torch.Tensor], output_tensors: list[torch.Tensor]) -> None:
        """Fills the outputs in place. All are views of memory that is reused: neither keep them nor write to inputs."""
        raise ModelError(f"the custom op {self.type} defines no execute_(input_tensors, output_tensors)")

    def __getstate__(self) -> dict[str, Any]:
        """A compiled module keeps its custom ops, but not the graph behind their tensors."""
        return {**self.__dict__, **{key: [t.detached() for t in getattr(self, key)] for key in ("inputs", "outputs")}}

    def _first_input(self, method: str) -> Tensor:
        if not self.inputs:
            raise ModelError(f"the custom op {self.type} has no inputs, so it must define {method}()")
        return self.inputs[0]
