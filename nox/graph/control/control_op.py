"""What `If` and `Loop` share: when they are complete, and how state passes through them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Self

from nox.errors import ModelError
from nox.graph import scope
from nox.graph.custom_op import Op
from nox.graph.graph import Graph
from nox.graph.tensor import Tensor
from nox.ir.graph import Value


class ControlOp(Op):
    """An op with subgraphs, which is complete once they are."""

    def __init__(self, name: str | None) -> None:
        self.graph = scope.current()
        self.name, self.type = name or self.graph.unique_name(type(self).__name__.lower()), type(self).__name__
        self.attributes, self.inputs = {}, []
        self.subgraphs = {}
        self._results: list[Tensor] | None = None
        self._entered = False
        self._state_before: dict[str, Value] | None = None

    def __enter__(self) -> Self:
        self._entered = True
        return self

    def __exit__(self, error: Any, *_: Any) -> None:
        self._entered = False
        if error is None:
            self._complete()

    @property
    def outputs(self) -> list[Tensor]:  # type: ignore[override]
        return self._complete()

    @property
    def output(self) -> Tensor:
        """The first result."""
        if not self.outputs:
            raise ModelError(f"{self.name!r} has no outputs; end each subgraph with add_output")
        return self.outputs[0]

    def _complete(self) -> list[Tensor]:
        if self._results is None:
            self.graph.unfinished[:] = [op for op in self.graph.unfinished if op is not self]
            self._require_same_state()
            with self.graph, self.graph.record(self):
                self._results = self._finish()
            for subgraph in self.subgraphs.values():
                subgraph.is_closed = True
        return self._results

    def _finish(self) -> list[Tensor]:
        raise NotImplementedError

    def _subgraph(self, role: str) -> Graph:
        if role in self.subgraphs or self._results is not None:
            raise ModelError(f"{self.name!r} already has its {role} subgraph, or is complete")
        if self._state_before is None:
            self._state_before = dict(self.graph.state_values)
        self._require_same_state()
        return Graph(f"{self.name}.{role}", self.graph)

    def _require_same_state(self) -> None:
        """The subgraphs read the state as it was when the first opened, so they would miss a later write outside."""
        for key, value in (self._state_before or {}).items():
            if self.graph.state_values[key] is not value:
                raise ModelError(
                    f"the state {key!r} was set while {self.name!r} was unfinished; set it before or after"
                )

    def _commit(self, values: Sequence[Value], keys: Sequence[str]) -> list[Tensor]:
        """Takes the new state from the end of `values`, and returns the rest as tensors."""
        count = len(values) - len(keys)
        self.graph.state_values.update(zip(keys, values[count:]))
        return [Tensor.of(value) for value in values[:count]]
