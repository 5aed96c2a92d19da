"""What a name in a model can stand for, besides a tensor.

A sequence whose length is known is a Python list. One whose length only the run decides is `Stacked` or `Joined`.
An optional is its element, or `Nothing`.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass
from typing import Any

import onnx

import nox
from nox import symbolic as S
from nox.errors import UnsupportedError
from nox.graph.graph import Graph
from nox.graph.tensor import Tensor
from nox.onnx.tensors import ELEMENT_CODES
from nox.ops.views import replaced
from nox.symbolic import Dim, Sym


@dataclass(frozen=True, eq=False)
class Stacked:
    """A sequence whose elements have one shape, and lie along the first axis."""

    tensor: Tensor


@dataclass(frozen=True, eq=False)
class Joined:
    """A sequence whose elements differ on one axis, along which element `i` lies from `edges[i]` to `edges[i + 1]`."""

    tensor: Tensor
    edges: Tensor
    axis: int


@dataclass(frozen=True)
class Nothing:
    """An optional with no element."""


Series = list[Tensor] | Stacked | Joined


@dataclass(frozen=True, eq=False)
class Element:
    """What the elements of a sequence have in common."""

    shape: tuple[Dim | None, ...]  # None where they differ
    like: Tensor  # has their type and device

    @property
    def ragged_axis(self) -> int | None:
        return self.shape.index(None) if None in self.shape else None


class RaggedError(UnsupportedError):
    """The elements of a sequence differ too much for what is asked of it."""


def tensors_in(value: Any) -> list[Tensor]:
    """The tensors that make up a value, or a list of values."""
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    if isinstance(value, Joined):
        return [value.tensor, value.edges]
    return [value.tensor] if isinstance(value, Stacked) else []


def rebuilt(value: Any, tensors: Iterator[Tensor]) -> Any:
    """A value like this one, made of other tensors."""
    if isinstance(value, Tensor):
        return next(tensors)
    if isinstance(value, list | tuple):
        return [rebuilt(item, tensors) for item in value]
    if isinstance(value, Joined):
        return Joined(next(tensors), next(tensors), value.axis)
    return Stacked(next(tensors)) if isinstance(value, Stacked) else value


def form(value: Any) -> str:
    """Describes a value's structure. Two values can replace each other at run time if this and their dtypes match."""
    if isinstance(value, Tensor):
        return f"a tensor of rank {value.ndim}"
    if isinstance(value, list):
        return f"a sequence with elements of ranks {[item.ndim for item in value]}" if value else "an empty sequence"
    if isinstance(value, Joined):
        return f"a sequence of rank {value.tensor.ndim} tensors that differ on axis {value.axis}"
    return f"a sequence of rank {value.tensor.ndim - 1} tensors" if isinstance(value, Stacked) else "an empty optional"


def type_proto(value: Any) -> onnx.TypeProto:
    """The type of a value, as the standard's function bodies are given it."""
    if isinstance(value, Tensor):
        shape = [n if isinstance(n, int) else None for n in value.dims]
        return onnx.helper.make_tensor_type_proto(ELEMENT_CODES[value.dtype], shape)
    if parts := tensors_in(value):
        element = onnx.helper.make_tensor_type_proto(ELEMENT_CODES[parts[0].dtype], None)
        return onnx.helper.make_sequence_type_proto(element)
    return onnx.TypeProto()


def common_element(sequences: Sequence[Any], hidden: Set[Sym] = frozenset()) -> Element | None:
    """What the elements of some sequences share, if they differ on at most one axis. `hidden` symbols vary."""
    if not all(isinstance(sequence, list | Stacked | Joined) for sequence in sequences):
        return None
    shapes = [shape for sequence in sequences for shape in _element_shapes(sequence)]
    if len(set(map(len, shapes))) != 1:
        return None
    shape = tuple(
        None if n is None or any(m != n for m in others) or S.symbols(n) & hidden else n for n, *others in zip(*shapes)
    )
    return Element(shape, tensors_in(sequences)[0]) if shape.count(None) <= 1 else None


def packed(sequence: Series, element: Element | None) -> Stacked | Joined:
    """A sequence in a form whose length and positions may be symbolic. `element` comes from `common_element`."""
    if element is None:
        raise RaggedError(
            f"the elements of {form(sequence)} differ in rank or on several axes; where the run decides the length of "
            "a sequence or a position in it, they may differ on one axis only"
        )
    axis, like = element.ragged_axis, element.like
    shape = tuple(0 if n is None else n for n in element.shape)
    if isinstance(sequence, Joined) or (isinstance(sequence, Stacked) and axis is None):
        return sequence
    if isinstance(sequence, Stacked):
        assert axis is not None
        count, step = sequence.tensor.dims[0], sequence.tensor.dims[axis + 1]
        joined = nox.movedim(sequence.tensor, 0, axis).flatten(axis, axis + 1)
        return Joined(joined, nox.arange(count + 1, device=like.device) * step, axis)
    if axis is None:
        return Stacked(
            nox.stack(sequence) if sequence else nox.zeros((0, *shape), dtype=like.dtype, device=like.device)
        )
    ends = [S.total(part.dims[axis] for part in sequence[:i]) for i in range(len(sequence) + 1)]
    edges = nox.stack([nox.full((), end, "int64", like.device) for end in ends])
    parts = sequence or [nox.zeros(replaced(shape, axis, 0), dtype=like.dtype, device=like.device)]
    return Joined(nox.cat(parts, axis), edges, axis)


def bound_in(graph: Graph) -> set[Sym]:
    """The symbols that have no value outside a subgraph."""
    return {sym for node in graph.builder.nodes for sym in node.op.binds}


def _element_shapes(sequence: Series) -> list[tuple[Dim | None, ...]]:
    if isinstance(sequence, Joined):
        return [tuple(None if axis == sequence.axis else n for axis, n in enumerate(sequence.tensor.dims))]
    return [sequence.tensor.dims[1:]] if isinstance(sequence, Stacked) else [tensor.dims for tensor in sequence]
