"""Patterns in a graph that several passes look for."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable

import torch

from nox.dtypes import DataType
from nox.ir.graph import Function, Node, Operation, Value
from nox.ir.users import Users
from nox.ops import views
from nox.ops.elementwise import Cast, Map, unbroadcast
from nox.ops.primitive import Decoder, Primitive, ViewPrimitive


def leading_to(values: Iterable[Value], passes: Callable[[Operation], bool] = lambda op: True) -> set[Value]:
    """These floats, and those from which they follow element by element, by ops that `passes` accepts."""
    pending, found = list(values), set[Value]()
    while pending:
        if (value := pending.pop()) not in found and value.dtype.is_float:
            found.add(value)
            if (op := value.made_by(Primitive)) and (op.is_elementwise or op.moves_elements) and passes(op):
                pending += value.operands
    return found


def makes_indices(node: Node) -> bool:
    """Whether it is a cast to a type that positions and sizes have. Quantised values and pixels are narrower."""
    return isinstance(node.op, Cast) and node.output.dtype in (DataType.INT32, DataType.INT64)


def per_channel(value: Value, axis: int) -> torch.Tensor | None:
    """The value along one axis, in float64, if it is a constant that varies along no other."""
    source, extent = unbroadcast(value), value.shape[axis]
    if source.constant is None or not isinstance(extent, int) or source.type.numel != source.shape[axis]:
        return None
    return source.constant.reshape(-1).double().expand(extent)


def bias_after(value: Value, users: Users, axis: int = -1) -> tuple[Node, int, torch.Tensor] | None:
    """The node that adds a constant to each channel, the place of the value among its operands, and the constants."""
    node = users.only(value)
    if node and isinstance(node.op, views.Reshape) and axis == -1 and node.output.shape[-1:] == value.shape[-1:]:
        return bias_after(node.output, users)
    if node is None or node.op != Map("add"):
        return None
    place = node.inputs.index(value)
    numbers = per_channel(node.inputs[1 - place], axis)
    return None if numbers is None else (node, place, numbers)


def source_of(weight: Value) -> Value:
    """The constant behind the views and the decoding of a weight."""
    return source_of(weight.operands[0]) if weight.operands else weight


def is_private(weight: Value, matmuls: Collection[Node], users: Users) -> bool:
    """Whether nothing reads the weight's constant but these, as their matrix."""

    def only_feeds(value: Value) -> bool:
        return all(node is not None and feeds(value, node) for node in users.of(value))

    def feeds(value: Value, node: Node) -> bool:
        if isinstance(node.op, ViewPrimitive | Cast | Decoder):
            return only_feeds(node.output)
        return node in matmuls and node.inputs[0] is not value

    return only_feeds(source_of(weight))


def updates_in_place(function: Function) -> set[Value]:
    """The values whose kernels may write state in place."""
    states = zip(function.state_names, function.body.results[len(function.output_names) :])
    return leading_to(value for name, value in states if name in function.updated_in_place)
