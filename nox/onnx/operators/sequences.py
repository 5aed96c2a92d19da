"""Sequences and optionals. They exist only during import: `nox.onnx.values` says how they are held."""

from __future__ import annotations

from typing import Any

import nox
from nox import symbolic as S
from nox.errors import InputError, ModelError
from nox.functional.support import as_axis, as_dim, as_dims, builder, value
from nox.graph.tensor import Tensor
from nox.onnx.operator import ONNXNode, operator
from nox.onnx.values import Joined, Nothing, Series, Stacked, common_element, form, packed, tensors_in
from nox.ops.elementwise import uniform
from nox.symbolic import Dim


def _length(node: ONNXNode, sequence: Any) -> Dim:
    if not isinstance(sequence, list | Stacked | Joined):
        raise ModelError(f"{node} takes a sequence, not {form(sequence)}")
    if isinstance(sequence, list):
        return len(sequence)
    return builder().simplify(sequence.edges.dims[0] - 1 if isinstance(sequence, Joined) else sequence.tensor.dims[0])


def _position(given: Tensor | None, length: Dim, last: Dim) -> Dim:
    """A position from 0 to `last`, which is the default. A negative one counts from `length`."""
    written = last if given is None else builder().simplify(as_dim(given))
    position = written + length * S.lt(written, 0)
    problem = ("position ", written, " is out of range for a sequence of length ", length)
    builder().require(S.ge(position, 0) * S.le(position, last), *problem, error=InputError)
    return last if given is None else S.clamp(position, 0, S.maximum(last, 0))


def _edge(sequence: Joined, position: Dim) -> Dim:
    edge = value(nox.narrow(sequence.edges, 0, position, 1).reshape(()))
    return builder().read_dim(edge, (0, sequence.tensor.dims[sequence.axis]), "edge")


def _spliced(sequence: Series, count: Dim, position: Dim, dropped: int, added: list[Tensor]) -> Series:
    """The sequence with `added` in place of `dropped` elements from `position` on."""
    if isinstance(sequence, Stacked) and isinstance(count, int) and isinstance(position, int):
        sequence = list(nox.unbind(sequence.tensor))
    if isinstance(sequence, list) and isinstance(position, int):
        return [*sequence[:position], *added, *sequence[position + dropped :]]
    whole, resume = packed(sequence, common_element([sequence, added])), position + dropped
    if isinstance(whole, Stacked):
        return Stacked(_with_part(whole.tensor, 0, position, resume, [element.unsqueeze(0) for element in added]))
    size = whole.tensor.dims[whole.axis]
    end = size if resume == count else _edge(whole, resume)
    start = _edge(whole, position) if dropped else end
    shift = S.total(element.dims[whole.axis] for element in added) - (end - start)
    # Each element keeps the edge at which it starts, and the last edge stays the end.
    edges = [nox.slice_axis(whole.edges, 0, 0, position + len(added)), nox.slice_axis(whole.edges, 0, resume) + shift]
    return Joined(_with_part(whole.tensor, whole.axis, start, end, added), nox.cat(edges), whole.axis)


def _with_part(x: Tensor, axis: int, start: Dim, end: Dim, parts: list[Tensor]) -> Tensor:
    """`x` with `parts` in place of `start:end`."""
    n = x.dims[axis]
    after = S.maximum(n - end, 0)
    before = n - after if start == end else S.clamp(start, 0, n - after)  # so that the result is provably no longer
    return nox.cat([nox.narrow(x, axis, 0, before), *parts, nox.narrow(x, axis, n - after, after)], axis)


def _of_one_type(node: ONNXNode, tensors: list[Tensor]) -> None:
    if len(types := dict.fromkeys(str(tensor.dtype) for tensor in tensors)) > 1:
        raise ModelError(f"{node.name}: the elements of a sequence have one type, not {' and '.join(types)}")


@operator("SequenceEmpty", "SequenceConstruct")
def construct(node: ONNXNode, *elements: Tensor) -> Series:
    _of_one_type(node, list(elements))
    return list(elements)


@operator("SequenceLength")
def length(node: ONNXNode, sequence: Series) -> Tensor:
    return nox.full((), _length(node, sequence), "int64", node.device)


@operator("SequenceAt")
def at(node: ONNXNode, sequence: Series, given: Tensor) -> Tensor:
    count = _length(node, sequence)
    position = _position(given, count, count - 1)
    if isinstance(sequence, list) and isinstance(position, int):
        return sequence[position]
    whole = packed(sequence, common_element([sequence]))
    if isinstance(whole, Stacked):
        return nox.narrow(whole.tensor, 0, position, 1).squeeze(0)
    start = _edge(whole, position)
    return nox.narrow(whole.tensor, whole.axis, start, _edge(whole, position + 1) - start)


@operator("SequenceInsert")
def insert(node: ONNXNode, sequence: Series, element: Tensor, given: Tensor | None = None) -> Series:
    count = _length(node, sequence)
    _of_one_type(node, [*tensors_in(sequence)[:1], element])
    return _spliced(sequence, count, _position(given, count, count), 0, [element])


@operator("SequenceErase")
def erase(node: ONNXNode, sequence: Series, given: Tensor | None = None) -> Series:
    count = _length(node, sequence)
    return _spliced(sequence, count, _position(given, count, count - 1), 1, [])


@operator("ConcatFromSequence")
def concat(node: ONNXNode, sequence: Series) -> Tensor:
    builder().require(S.ge(_length(node, sequence), 1), "the sequence to concatenate is empty")
    if isinstance(sequence, list):
        return (nox.stack if node["new_axis"] else nox.cat)(sequence, node["axis"])
    if isinstance(sequence, Joined):
        if not node["new_axis"] and as_axis(node["axis"], sequence.tensor.ndim) == sequence.axis:
            return sequence.tensor
        sequence = _evened(sequence, _length(node, sequence))
    if node["new_axis"]:
        return nox.movedim(sequence.tensor, 0, node["axis"])
    axis = as_axis(node["axis"], sequence.tensor.ndim - 1)
    return nox.movedim(sequence.tensor, 0, axis).flatten(axis, axis + 1)


def _evened(sequence: Joined, count: Dim) -> Stacked:
    """The elements as a stack, with a check that they turn out alike."""
    size = _edge(sequence, 1)
    alike = (sequence.edges == nox.arange(count + 1, device=sequence.edges.device) * size).all()
    builder().require(as_dim(alike), f"the elements to concatenate differ on axis {sequence.axis}")
    return Stacked(nox.movedim(nox.unflatten(sequence.tensor, sequence.axis, (count, size)), sequence.axis, 0))


@operator("SplitToSequence")
def split(node: ONNXNode, x: Tensor, sizes: Tensor | None = None) -> Series:
    b, axis = builder(), as_axis(node["axis"], x.ndim)
    # The standard ignores `keepdims` beside a size, but ONNX Runtime does not, and torch exports `unbind` that way.
    if sizes is None or (sizes.ndim == 0 and uniform(value(sizes)) == 1):
        return Stacked(nox.movedim(x.unsqueeze(axis + 1) if node["keepdims"] else x, axis, 0))
    n = x.dims[axis]
    if sizes.ndim == 0:
        size = b.simplify(as_dim(sizes))
        b.require(S.ge(size, 1), "cannot split into parts of size ", size)
        size = S.maximum(size, 1)
        count = S.minimum(b.simplify(S.ceildiv(n, size)), n)
        if b.simplify(n % size) == 0:
            return Stacked(nox.movedim(nox.unflatten(x, axis, (count, size)), axis, 0))
        if isinstance(count, int):
            return list(nox.split(x, size, axis))
        return Joined(x, (nox.arange(count + 1, device=x.device) * size).minimum(n), axis)
    if isinstance(b.simplify(sizes.dims[0]), int):
        return list(nox.split(x, as_dims(sizes), axis))
    if (repeated := uniform(value(sizes))) is not None:
        return Stacked(nox.movedim(nox.unflatten(x, axis, (sizes.dims[0], int(repeated))), axis, 0))
    fits = (sizes >= 0).all() & (sizes.sum() == n)
    b.require(as_dim(fits), "the sizes to split into are negative, or do not add up to ", n)
    return Joined(x, nox.pad(sizes.cast("int64").cumsum(0), (1, 0)), axis)


@operator("Optional")
def optional(node: ONNXNode, element: Any = None) -> Any:
    return Nothing() if element is None else element


@operator("OptionalHasElement")
def has_element(node: ONNXNode, given: Any = None) -> Tensor:
    return nox.full((), not isinstance(given, Nothing | None), "bool", node.device)


@operator("OptionalGetElement")
def get_element(node: ONNXNode, given: Any) -> Any:
    if isinstance(given, Nothing):
        raise InputError(f"{node.name}: the optional has no element")
    return given
