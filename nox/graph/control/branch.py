"""`If`: one of two subgraphs runs."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from nox.errors import InputError, ModelError, ShapeError
from nox.graph.control.control_op import ControlOp
from nox.graph.graph import Graph
from nox.graph.tensor import Tensor
from nox.ir.graph import Region
from nox.ops import control


class If(ControlOp):
    """Runs one of two subgraphs. `cond` is one bool or integer element, or a sympy relation between dims.

    The branches give the same number of outputs, alike in rank and type; their lengths may differ.
    """

    def __init__(self, cond: Any, name: str | None = None) -> None:
        super().__init__(name)
        self.inputs = [cond] if isinstance(cond, Tensor) else []
        with self.graph.builder.on_behalf_of((self.name,)):
            self._condition = self.graph.condition_of(cond)
        if not isinstance(cond, Tensor):
            self.attributes["cond"] = cond

    @property
    def decided(self) -> bool | None:
        """The value of the condition, if it is the same over the whole domain."""
        return bool(self._condition) if isinstance(self._condition, int) else None

    def then(self) -> AbstractContextManager[Graph]:
        """Opens the subgraph that runs if the condition holds."""
        return self._branch("then", True)

    def else_(self) -> AbstractContextManager[Graph]:
        """Opens the subgraph that runs otherwise. It can be left out if the other has no outputs."""
        return self._branch("else", False)

    def _may_take(self, when: bool) -> bool:
        return self.decided in (None, when)

    @contextmanager
    def _branch(self, role: str, when: bool) -> Iterator[Graph]:
        graph = self._subgraph(role)
        graph.builder.is_reachable &= self._may_take(when)
        try:
            with graph:
                yield graph
        except (ShapeError, InputError):
            if self._may_take(when):
                raise  # only a branch that can never run may be ill-shaped
        self.subgraphs[role] = graph
        if len(self.subgraphs) == 2:
            self._complete()
        elif not self._entered and not self.graph.is_recording:  # an importer finishes its Ifs in its own way
            self.graph.unfinished.append(self)

    def _finish(self) -> list[Tensor]:
        live = [role for role, when in (("then", True), ("else", False)) if self._may_take(when)]
        if any(role not in self.subgraphs for role in live) and any(g.outputs for g in self.subgraphs.values()):
            raise ModelError(f"{self.name!r} has outputs, so it needs both branches: fill then() and else_()")
        changes = {
            role: {k: v for k, v in graph.state_values.items() if v is not self.graph.state_values[k]}
            for role, graph in self.subgraphs.items()
        }
        keys = list(dict.fromkeys(key for changed in changes.values() for key in changed))

        def region(role: str) -> Region:
            graph = self.subgraphs.get(role) or Graph(role, self.graph)
            state = [changes.get(role, {}).get(key, self.graph.state_values[key]) for key in keys]
            return graph.builder.region([], [*graph.output_values, *state])

        counts = [len(self.subgraphs[role].outputs) for role in live if role in self.subgraphs]
        if len(set(counts)) > 1:
            raise ShapeError(f"{self.name}: the then branch gives {counts[0]} outputs but the else branch {counts[1]}")
        return self._commit(control.branch(self.graph.builder, self._condition, region("then"), region("else")), keys)
