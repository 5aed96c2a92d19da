"""Records the calls in a `with loop.body():` block, so that the Loop can build it again when a carry grows.

Python runs a `with` block once. Repeating its calls is the same as running it again, unless the block read a shape
that has since changed, or did something that is not recorded here. Both cases are detected.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

import numpy as np
import torch

from nox.errors import ShapeError
from nox.graph.tensor import Tensor

if TYPE_CHECKING:
    from nox.graph.graph import Graph

P = ParamSpec("P")
R = TypeVar("R")


@dataclass(frozen=True)
class _Call:
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: list[Tensor]


class Journal:
    def __init__(self, body: Graph) -> None:
        self._body, self._carries = body, list(body.inputs)
        self._calls: list[_Call] = []
        self._ops = self._nodes = 0  # that the calls account for
        self._is_in_call = False
        self._has_gap = False
        self._shapes_read: set[int] = set()  # serials

    @property
    def is_complete(self) -> bool:
        """Whether the calls are all that made the body. A nested If or Loop, or a custom op, is not among them."""
        return not self._has_gap and (self._ops, self._nodes) == self._size()

    def note_shape_read(self, tensor: Tensor) -> None:
        if not self._is_in_call:
            self._shapes_read.add(tensor.serial)

    def call(self, function: Callable[..., R], args: tuple[Any, ...], kwargs: dict[str, Any]) -> R:
        if self._is_in_call:
            return function(*args, **kwargs)
        (ops, nodes), self._is_in_call = self._size(), True
        try:
            result = function(*args, **kwargs)
        finally:
            self._is_in_call = False
        self._ops, self._nodes = self._ops + self._size()[0] - ops, self._nodes + self._size()[1] - nodes
        results = _tensors(result)
        # A factory keeps its op's name. Other calls take none, though they add an op if they are given a dim.
        if len(self._body.ops) > ops and any(tensor.producer is self._body.ops[-1] for tensor in results):
            kwargs = {**kwargs, "name": self._body.ops[-1].name}
        self._calls.append(_Call(function, _mapped(args, self._kept), _mapped(kwargs, self._kept), results))
        return result

    def repeat(self) -> None:
        """Makes the calls again in the body, which has been emptied and given new carries."""
        successors: dict[int, Tensor] = {}

        def succeed(olds: Sequence[Tensor], news: Sequence[Tensor]) -> None:
            if len(olds) != len(news):
                raise ShapeError("the number of an op's results depends on its extent")
            for old, new in zip(olds, news):
                changed = old.value and new.value and old.value.shape != new.value.shape
                if changed and (old.serial in self._shapes_read or old.ndim != new.ndim):
                    raise ShapeError(f"the body was built for one shape of {old.name!r}, which changes with it")
                successors[old.serial] = new

        def current(x: Any) -> Any:
            if not isinstance(x, Tensor) or x.graph is not self._body:
                return x
            if x.serial not in successors:
                raise ShapeError(f"no factory made {x!r}")
            return successors[x.serial]

        succeed(self._carries, self._body.inputs)
        for call in self._calls:
            result = call.function(*_mapped(call.args, current), **_mapped(call.kwargs, current))
            succeed(call.results, _tensors(result))

    def _size(self) -> tuple[int, int]:
        return len(self._body.ops), len(self._body.builder.nodes)

    def _kept(self, x: Any) -> Any:
        """An argument as it is now; the caller may change it afterwards."""
        self._has_gap |= isinstance(x, Iterator)
        return x.copy() if isinstance(x, np.ndarray) else x.detach().clone() if isinstance(x, torch.Tensor) else x


def journaled(graph_of: Callable[[Any], Graph | None]) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Records calls in the journal of the graph that they add to, which `graph_of` finds from the first argument."""

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        @functools.wraps(function)
        def call(*args: P.args, **kwargs: P.kwargs) -> R:
            graph = graph_of(args[0] if args else None)
            if graph is None or graph.journal is None or graph.is_recording:
                return function(*args, **kwargs)
            return graph.journal.call(function, args, kwargs)

        return call

    return decorate


def _mapped(x: Any, function: Callable[[Any], Any]) -> Any:
    if isinstance(x, dict):
        return {key: _mapped(each, function) for key, each in x.items()}
    if isinstance(x, slice):
        return slice(*_mapped((x.start, x.stop, x.step), function))
    if isinstance(x, list | tuple):
        return (list if isinstance(x, list) else tuple)(_mapped(each, function) for each in x)
    return function(x)


def _tensors(result: Any) -> list[Tensor]:
    return [result] if isinstance(result, Tensor) else list(result or ())
