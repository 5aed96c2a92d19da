"""Sequences and optionals. They exist only during import: `nox.onnx.values` says how they are held."""

from __future__ import annotations

from typing import Any

import nox
from nox import symbolic as S
from nox.api.factories.support import as_axis, as_dim, as_dims, builder
from nox.api.tensor import Tensor
from nox.errors import InputError, ModelError, UnsupportedError
from nox.onnx.operator import Node, operator
from nox.onnx.values import Nothing, Stacked, as_stacked, form, tensors_in
from nox.symbolic import Dim

Series = list[Tensor] | Stacked


def _length(node: Node, sequence: Any) -> Dim:
    if not isinstance(sequence, list | Stacked):
        raise ModelError(f"the {node.op_type} node {node.name!r} takes a sequence, not {form(sequence)}")
    return len(sequence) if isinstance(sequence, list) else builder().settle(sequence.tensor.dims[0])


def _position(given: Tensor | None, length: Dim, last: Dim) -> Dim:
    """A position from 0 to `last`, which is the default. A negative one counts from `length`."""
    written = last if given is None else builder().settle(as_dim(given))
    position = written + length * S.lt(written, 0)
    problem = ("position ", written, " is out of range for a sequence of length ", length)
    builder().require(S.ge(position, 0) * S.le(position, last), *problem, error=InputError)
    return S.clamp(position, 0, S.maximum(last, 0))


def _as_list(sequence: Series) -> list[Tensor]:
    return sequence if isinstance(sequence, list) else list(nox.unbind(sequence.tensor))


def _of_one_type(node: Node, tensors: list[Tensor]) -> None:
    if len(types := dict.fromkeys(str(tensor.dtype) for tensor in tensors)) > 1:
        raise ModelError(f"{node.name}: the elements of a sequence have one type, not {' and '.join(types)}")


@operator("SequenceEmpty", "SequenceConstruct")
def construct(node: Node, *elements: Tensor) -> Series:
    _of_one_type(node, list(elements))
    return list(elements)


@operator("SequenceLength")
def length(node: Node, sequence: Series) -> Tensor:
    return nox.full((), _length(node, sequence), "int64", node.device)


@operator("SequenceAt")
def at(node: Node, sequence: Series, given: Tensor) -> Tensor:
    count = _length(node, sequence)
    position = _position(given, count, count - 1)
    if isinstance(sequence, list) and isinstance(position, int):
        return sequence[position]
    return nox.narrow(as_stacked(sequence).tensor, 0, position, 1).squeeze(0)


@operator("SequenceInsert")
def insert(node: Node, sequence: Series, element: Tensor, given: Tensor | None = None) -> Series:
    count = _length(node, sequence)
    _of_one_type(node, [*tensors_in(sequence)[:1], element])
    position = _position(given, count, count)
    if isinstance(count, int) and isinstance(position, int):
        items = _as_list(sequence)
        return [*items[:position], element, *items[position:]]
    stack = as_stacked(sequence, (element.dims, element)).tensor
    before, after = nox.narrow(stack, 0, 0, position), nox.narrow(stack, 0, position, count - position)
    return Stacked(nox.cat([before, element.unsqueeze(0), after]))


@operator("SequenceErase")
def erase(node: Node, sequence: Series, given: Tensor | None = None) -> Series:
    count = _length(node, sequence)
    position = _position(given, count, count - 1)
    if isinstance(sequence, list) and isinstance(position, int):
        return [*sequence[:position], *sequence[position + 1 :]]
    stack = as_stacked(sequence).tensor
    after = nox.narrow(stack, 0, position + 1, S.maximum(count - position - 1, 0))
    return Stacked(nox.cat([nox.narrow(stack, 0, 0, position), after]))


@operator("ConcatFromSequence")
def concat(node: Node, sequence: Series) -> Tensor:
    builder().require(S.ge(_length(node, sequence), 1), "the sequence to concatenate is empty")
    if isinstance(sequence, list):
        return (nox.stack if node["new_axis"] else nox.cat)(sequence, node["axis"])
    stack = sequence.tensor
    if node["new_axis"]:
        return nox.movedim(stack, 0, node["axis"])
    axis = as_axis(node["axis"], stack.ndim - 1)
    return nox.movedim(stack, 0, axis).flatten(axis, axis + 1)


@operator("SplitToSequence")
def split(node: Node, x: Tensor, sizes: Tensor | None = None) -> Series:
    b, axis = builder(), as_axis(node["axis"], x.ndim)
    if sizes is None and not node["keepdims"]:
        return Stacked(nox.movedim(x, axis, 0))
    if sizes is not None and sizes.ndim:
        if not isinstance(b.settle(sizes.dims[0]), int):
            raise UnsupportedError(f"{node.name}: the number of sizes to split into, {sizes.dims[0]}, must be fixed")
        return list(nox.split(x, as_dims(sizes), axis))
    n, size = x.dims[axis], 1 if sizes is None else b.settle(as_dim(sizes))
    b.require(S.ge(size, 1), "cannot split into parts of size ", size)
    size = S.maximum(size, 1)
    if b.settle(n % size) != 0 and isinstance(b.settle(S.ceildiv(n, size)), int):
        return list(nox.split(x, size, axis))
    problem = ("where the run decides the number of parts they must be alike, but ", n, " is no multiple of ", size)
    b.require(S.eq(n % size, 0), *problem, error=UnsupportedError)
    return Stacked(nox.movedim(nox.unflatten(x, axis, (n // size, size)), axis, 0))


@operator("Optional")
def optional(node: Node, element: Any = None) -> Any:
    return Nothing() if element is None else element


@operator("OptionalHasElement")
def has_element(node: Node, value: Any = None) -> Tensor:
    return nox.full((), not isinstance(value, Nothing | None), "bool", node.device)


@operator("OptionalGetElement")
def get_element(node: Node, value: Any) -> Any:
    if isinstance(value, Nothing):
        raise InputError(f"{node.name}: the optional has no element")
    return value
