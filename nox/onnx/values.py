"""What a name in a model can stand for, besides a tensor.

A sequence whose length is known is a Python list. An optional is its element, or `Nothing`.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import onnx

import nox
from nox import symbolic as S
from nox.api.graph import Graph
from nox.api.tensor import Tensor
from nox.errors import UnsupportedError
from nox.onnx.tensors import ELEMENT_CODES
from nox.symbolic import Shape, Sym

Element = tuple[Shape, Tensor]
"""The shape of a sequence's elements, and a tensor of their type."""


@dataclass(frozen=True, eq=False)
class Stacked:
    """A sequence whose length only the run decides. Its elements have one shape, and lie along the first axis."""

    tensor: Tensor


@dataclass(frozen=True)
class Nothing:
    """An optional with no element."""


class RaggedError(UnsupportedError):
    """A sequence would have to be a stack, but its elements differ in shape."""


def tensors_in(value: Any) -> list[Tensor]:
    """The tensors that make up a value, or a list of values."""
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value.tensor] if isinstance(value, Stacked) else []


def rebuilt(value: Any, tensors: Iterator[Tensor]) -> Any:
    """A value like this one, made of other tensors."""
    if isinstance(value, Tensor):
        return next(tensors)
    if isinstance(value, list | tuple):
        return [rebuilt(item, tensors) for item in value]
    return Stacked(next(tensors)) if isinstance(value, Stacked) else value


def form(value: Any) -> str:
    """Says in words all that two values must share, besides element types, to take each other's place at run time."""
    if isinstance(value, Tensor):
        return f"a tensor of rank {value.ndim}"
    if isinstance(value, list):
        return f"a sequence with elements of ranks {[item.ndim for item in value]}" if value else "an empty sequence"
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


def as_stacked(sequence: Any, element: Element | None = None) -> Stacked:
    """A sequence as a stack. `element` says what its elements must be like, and is needed if it has none."""
    shape, like = element or _elements(sequence)[0]
    if any(found != shape for found, _ in _elements(sequence)):
        shapes = " and ".join(
            dict.fromkeys(str(list(found)) for found in (shape, *(s for s, _ in _elements(sequence))))
        )
        raise RaggedError(
            f"a sequence has elements of the shapes {shapes}; "
            "they must be alike where the run decides its length or a position in it"
        )
    if isinstance(sequence, Stacked):
        return sequence
    return Stacked(nox.stack(sequence) if sequence else nox.zeros((0, *shape), dtype=like.dtype, device=like.device))


def common_element(sequences: Sequence[Any], hidden: set[Sym]) -> Element | None:
    """What all elements of some sequences are like, if they are alike and their shape has no `hidden` symbol."""
    if not all(isinstance(sequence, list | Stacked) for sequence in sequences):
        return None
    elements = [element for sequence in sequences for element in _elements(sequence)]
    if len({shape for shape, _ in elements}) != 1 or S.symbols(*elements[0][0]) & hidden:
        return None
    return elements[0]


def bound_in(graph: Graph) -> set[Sym]:
    """The symbols that have no value outside a subgraph."""
    return {sym for node in graph.builder.nodes for sym in node.op.binds}


def _elements(sequence: list[Tensor] | Stacked) -> list[Element]:
    if isinstance(sequence, Stacked):
        return [(sequence.tensor.dims[1:], sequence.tensor)]
    return [(tensor.dims, tensor) for tensor in sequence]
