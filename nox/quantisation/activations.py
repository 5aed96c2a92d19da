"""Where activations are quantised, and how."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import nox
from nox.dtypes import DataType
from nox.graph.graph import Graph
from nox.graph.tensor import Tensor
from nox.ir.graph import Node, Value
from nox.ir.users import Users
from nox.ops import views
from nox.ops.builder import Builder
from nox.ops.elementwise import Map, uniform
from nox.ops.indexing import Concat, Pad, Scatter
from nox.ops.primitive import Primitive, ViewPrimitive
from nox.ops.quantised import Dequantize, Quantised, quantised
from nox.ops.reduction import Reduce
from nox.passes.patterns import leading_to, makes_indices
from nox.passes.rewrite import Match
from nox.quantisation.ranges import ActivationRange, Histogram
from nox.quantisation.survey import is_among

_DELICATE = {"log", "log1p", "sqrt", "asin", "acos", "acosh", "atanh", "eq", "ne"}


@dataclass(eq=False)
class Activation:
    """A tensor that is quantised once, with a fixed range, for some matmuls and convs and any other user that can."""

    value: Value
    matmuls: list[Node] = field(default_factory=list)
    watched: dict[Node, None] = field(default_factory=dict)  # the nodes whose first operands give the range
    users: dict[Node, None] = field(default_factory=dict)  # all that are to read the quantised values
    histogram: Histogram = field(default_factory=Histogram)


def activations_for(users: Users, matmuls: Sequence[Node], skip: Collection[str]) -> list[Activation]:
    """Each matmul's input is quantised as early as that gives the same values: before any views and max pools."""
    found: dict[Value, Activation] = {}
    delicate = _delicate(users)

    def needs_no_float(value: Value) -> bool:
        is_plain = bool(value.made_by(Primitive)) and value not in delicate
        return is_plain and all(n and _takes_quantised(n) and not is_among(n, skip) for n in users.of(value))

    def step_behind(value: Value) -> Node | None:
        step = value.producer
        if step is None or not _commutes(step) or not needs_no_float(value):
            return None
        # A max pool is passed whole or not at all, since its windows hold a padding of -inf.
        inner = step.inputs[0]
        return None if _is_inside_pool(inner) and not step_behind(inner) else step

    for matmul in matmuls:
        value, user, watched, is_pooled = matmul.inputs[0], matmul, matmul, False
        while step := step_behind(value):
            value, user = value.operands[0], step
            # What only a max pool sees and drops, such as a mask of -1e9, may saturate: it has no say in the range.
            is_pooled = (is_pooled or isinstance(step.op, Reduce)) and users.only(value) is step
            watched = watched if is_pooled or _is_inside_pool(value) else step
        activation = found.setdefault(value, Activation(value))
        activation.matmuls.append(matmul)
        activation.watched[watched] = None
        # Where the floats are stored anyway, the other users may as well have them.
        activation.users |= dict.fromkeys(filter(None, users.of(value)) if needs_no_float(value) else [user])
    return list(found.values())


def _is_inside_pool(value: Value) -> bool:
    is_padded = value.made_by(Pad) is not None and uniform(value.operands[1]) == -math.inf
    return is_padded or value.made_by(views.Window) is not None


def _delicate(users: Users) -> set[Value]:
    """What leads, element by element, to an operand that half a step of rounding would ruin."""
    operands = (x for region in users.regions for node in region.nodes for x in _delicate_operands(node))
    return leading_to(operands, lambda op: op not in (Map("exp"), Map("sigmoid")))  # which are never 0


def _delicate_operands(node: Node) -> Sequence[Value]:
    """Those that may meet a pole or the end of a function's domain, become indices, or are tested for equality."""
    name = node.op.op if isinstance(node.op, Map) else None
    if name in _DELICATE or makes_indices(node):
        return node.inputs
    if name == "pow":
        exponent = uniform(node.inputs[1]) or 0
        return node.inputs[:1] if exponent < 1 or exponent % 1 else ()
    return node.inputs[1:] if name == "div" else ()


def _commutes(node: Node) -> bool:
    """Whether the node can work on quantised values. A slice cannot: its part may have a far narrower range."""
    op = node.op
    if isinstance(op, views.Slice):
        return node.output.type.numel == node.inputs[0].type.numel
    if isinstance(op, Pad):
        return uniform(node.inputs[1]) in (0, -math.inf)
    is_max_pool = isinstance(op, Reduce) and op.op == "max" and bool(node.inputs[0].made_by(views.Window))
    return is_max_pool or isinstance(op, ViewPrimitive)


def _takes_quantised(node: Node) -> bool:
    """False for a node that needs exact values: one with a non-float result, or a write to a cache."""
    op = node.op
    return isinstance(op, Primitive) and not isinstance(op, Scatter) and node.output.dtype.is_float


def with_fixed_range(b: Builder, x: Value, found: ActivationRange) -> Value:
    """`x`, quantised to uint8. The builder merges equal nodes, so all users share one copy."""
    scale, zero = b.scalar(found.scale, DataType.FLOAT32, x.device), b.scalar(found.zero, DataType.UINT8, x.device)

    def to_uint8(part: Value) -> Value:
        if concat := part.made_by(Concat):  # so that whatever computes a part writes its quantised values in place
            return b.emit(concat, *map(to_uint8, part.operands))
        with _factories(b) as graph:
            return graph.value_of(nox.quantize_linear(Tensor.of(part), Tensor.of(scale), Tensor.of(zero)))

    parameters = (views.reshape(b, each, (1,) * x.rank) for each in (scale, zero))
    return b.emit(Dequantize((1,) * x.rank, x.dtype), to_uint8(x), *parameters)


def with_range_by_row(b: Builder, x: Value) -> Value:
    """`x`, quantised to uint8 with a range that each call finds for each row."""
    with _factories(b) as graph:
        return graph.value_of(nox.dequantize_linear(*nox.dynamic_quantize_linear(Tensor.of(x), -1), dtype=x.dtype))


@contextmanager
def _factories(b: Builder) -> Iterator[Graph]:
    """Lets factories emit through a pass's builder."""
    graph = Graph(domain=b.context.domain)
    graph.builder, graph.is_recording = b, True
    with graph:
        yield graph


def keep_quantised(b: Builder, match: Match) -> Value | None:
    """A maximum, or a padding with zeros, of a quantised tensor is again one. It is exact."""
    op, inputs = match.op, match.inputs
    if isinstance(op, Reduce) and op.op == "max" and (q := _ordered(b, inputs[0])):
        return replace(q, values=b.emit(op, q.values)).emit(b, inputs[0].dtype)
    if isinstance(op, Pad) and uniform(inputs[1]) == 0 and (q := quantised(b, inputs[0])) and not q.varying:
        return replace(q, values=b.emit(op, q.values, views.reshape(b, q.zero, ()))).emit(b, inputs[0].dtype)
    return None


def _ordered(b: Builder, value: Value) -> Quantised | None:
    """The windows of a max pool, as quantised values that are in the same order as the floats."""
    window = value.made_by(views.Window)
    if window is None:
        return None
    source = value.operands[0]
    padding = source.made_by(Pad) if source.operands[1:] and uniform(source.operands[1]) == -math.inf else None
    q = quantised(b, source.operands[0] if padding else source)
    if q is None or q.varying or (uniform(q.scale) or 0) <= 0:
        return None
    lowest = b.scalar(q.values.dtype.limits[0], q.values.dtype, value.device)
    windows = b.emit(window, b.emit(padding, q.values, lowest) if padding else q.values)
    ones = (1,) * windows.rank
    return Quantised(windows, views.reshape(b, q.scale, ones), views.reshape(b, q.zero, ones), ones)
