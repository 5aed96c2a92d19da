"""Builds a Loop or a Scan whose carries may be sequences, or may change their shapes.

ONNX does not say which sequences change their form. So the loop is built again until the carries that its body is given
are as general as those that it returns. `Loop.build` finds the axes that grow.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import nox
from nox import symbolic as S
from nox.errors import ModelError, UnsupportedError
from nox.graph import scope
from nox.graph.control import Loop
from nox.graph.custom_op import Op
from nox.graph.graph import Graph
from nox.graph.tensor import Tensor
from nox.onnx import scan_outputs, values
from nox.onnx.subgraph import Divergence
from nox.symbolic import Dim, Sym

MAX_UNROLLED_ITERATIONS = 256


@dataclass(frozen=True)
class Iteration:
    """What one run of the body gives."""

    nexts: list[Any]
    collected: list[Any]
    proceed: Tensor | bool = True


@dataclass(frozen=True)
class Repetition:
    """A loop to build. `iterate` builds its body from the counter and the carries."""

    op: Op
    iterations: Dim | None
    enter: Dim
    iterate: Callable[[Tensor, list[Any]], Iteration]
    device: str
    append_only: Collection[int] = ()  # the carried sequences that each iteration adds one element to, and never reads


class _Irregular(UnsupportedError):
    """The iterations differ in a way that one body cannot express."""


class _Again(Exception):
    """Abandons a trial."""


def repeat(loop: Repetition, starts: Sequence[Any]) -> tuple[list[Any], list[Tensor]]:
    """The last carries, and the stacks of collected values."""
    graph = scope.current()
    # A sequence whose elements differ is simplest as a list, so unrolling comes before a loop that can carry one.
    for allows_ragged in (False, True):
        try:
            with graph.attempt():
                return _Trials(loop, starts, allows_ragged).run()
        except (_Irregular, values.RaggedError, Divergence) as error:
            problem = str(error)
        with suppress(_Again, Divergence), graph.attempt():
            if not allows_ragged:
                return _unrolled(loop, list(starts))
    way_out = (
        f"nox can only unroll such a loop, which needs a fixed count of at most {MAX_UNROLLED_ITERATIONS} iterations"
    )
    raise UnsupportedError(f"{problem}; {way_out}")


def _unrolled(loop: Repetition, carries: list[Any]) -> tuple[list[Any], list[Tensor]]:
    """Builds each iteration on its own, if their number is known and small."""
    graph, rows = scope.current(), []
    if isinstance(loop.iterations, int) and loop.enter == 1:
        for i in range(min(loop.iterations, MAX_UNROLLED_ITERATIONS)):
            iteration = loop.iterate(nox.full((), i, "int64", loop.device), carries)
            carries, proceed = iteration.nexts, graph.condition_of(iteration.proceed)
            rows.append(iteration.collected)
            if proceed == 0 or i + 1 == loop.iterations:
                return carries, [nox.stack(column) for column in zip(*rows)]
            if proceed != 1:
                break
    raise _Again


class _Trials:
    def __init__(self, loop: Repetition, starts: Sequence[Any], allows_ragged: bool) -> None:
        self._loop, self._starts, self._allows_ragged = loop, list(starts), allows_ragged
        self._appended = () if allows_ragged else loop.append_only
        self._carried = [i for i in range(len(starts)) if i not in self._appended]
        self._elements: dict[int, values.Element] = {}  # of the sequences whose form turned out to change

    def run(self) -> tuple[list[Any], list[Tensor]]:
        while True:
            try:
                with scope.current().attempt():
                    return self._attempt()
            except _Again:
                continue

    def _attempt(self) -> tuple[list[Any], list[Tensor]]:
        given = self._general(self._starts)
        block = Loop(self._loop.iterations, self._loop.op.name, cond=self._loop.enter)
        block.init_inputs = starts = values.tensors_in(given)

        def fill(body: Graph) -> tuple[list[Tensor], list[scan_outputs.ScanOutput]]:
            carries = dict(zip(self._carried, values.rebuilt(given, iter(body.inputs))))
            iteration = self._loop.iterate(block.iteration, [carries.get(i, []) for i in range(len(self._starts))])
            at_start: dict[Any, Dim] = dict.fromkeys(S.symbols(body.dim_of(block.iteration)), 0)
            at_start |= {n: m for x, start in zip(body.inputs, starts) for n, m in zip(x.dims, start.dims) if n != m}
            varying = values.bound_in(body) | at_start.keys()
            self._fix_forms(carries, iteration.nexts, varying)
            for tensor in values.tensors_in(self._general(iteration.nexts)):
                body.add_output(tensor)
            appended = [iteration.nexts[i][0] for i in self._appended]
            if any(S.symbols(*element.dims) & varying for element in appended):
                raise self._irregular("the elements that it adds to a sequence change their shape")
            stacks = [block.collect(tensor) for tensor in appended]
            scanned = [scan_outputs.collect(block, tensor, varying, at_start) for tensor in iteration.collected]
            block.continue_if(iteration.proceed)
            return stacks, scanned

        stacks, scanned = block.build(fill)
        self._loop.op.subgraphs = block.subgraphs
        finals = dict(zip(self._carried, values.rebuilt(given, iter(block.outputs))))
        for i, stack in zip(self._appended, stacks):
            element = values.common_element([self._starts[i], values.Stacked(stack)])
            if element is None or element.ragged_axis is not None:
                raise self._irregular("the elements that it adds to a sequence are unlike the earlier ones")
            finals[i] = values.Stacked(nox.cat([values.packed(self._starts[i], element).tensor, stack]))
        return [finals[i] for i in range(len(self._starts))], [each.trimmed() for each in scanned]

    def _general(self, carries: Sequence[Any]) -> list[Any]:
        """The carries, in the forms that the body takes."""
        return [
            values.packed(carries[i], self._elements[i]) if i in self._elements else carries[i] for i in self._carried
        ]

    def _fix_forms(self, carries: dict[int, Any], nexts: Sequence[Any], varying: set[Sym]) -> None:
        for i, carry in carries.items():
            types = [str(tensors[0].dtype) for x in (carry, nexts[i]) if (tensors := values.tensors_in(x))]
            if len(set(types)) > 1:
                change = f"enters the body as {types[0]} but leaves it as {types[1]}"
                raise ModelError(f"{self._loop.op.name}: carry {i} {change}; it must keep its type")
            if values.form(carry) == values.form(nexts[i]):
                continue
            element = values.common_element([carry, nexts[i]], varying)
            if element is None or (element.ragged_axis is not None and not self._allows_ragged):
                raise self._irregular(f"carry {i} enters as {values.form(carry)} but leaves as {values.form(nexts[i])}")
            if i in self._elements and self._elements[i].ragged_axis == element.ragged_axis:
                continue
            self._elements[i] = element
            raise _Again

    def _irregular(self, problem: str) -> _Irregular:
        return _Irregular(f"{self._loop.op.name}: {problem}")
