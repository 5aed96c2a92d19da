"""Turns the user's `Graph` into the immutable `Function` that the compiler works on."""

from __future__ import annotations

from nox import symbolic as S
from nox.dtypes import DataType
from nox.errors import DomainError, ModelError
from nox.graph.edges import placed_edges
from nox.graph.graph import Graph
from nox.graph.tensor import FORMATS, Tensor
from nox.ir.control import Loop, ReadDim
from nox.ir.graph import Function, Node, Region, TensorType, Value
from nox.ops import views
from nox.ops.builder import Builder
from nox.ops.control import state_out_of_range
from nox.passes.control_edges import respect_edges
from nox.runtime.signature import channels_last_order
from nox.symbolic import Sym
from nox.utils.blanks import WAY_OUT, is_blank


def freeze(graph: Graph, with_formats: bool = True, on_paper: bool = False) -> Function:
    """Without formats, inputs and outputs keep the order of axes that the user sees.

    Only a function that is `on_paper` may have weights without data.
    """
    if not isinstance(graph, Graph):
        raise ModelError(f"expected a nox.Graph, not {type(graph).__name__}; import a model file with nox.load_onnx")
    if graph.parent:
        raise ModelError(f"{graph.name!r} is a subgraph; compile {graph.root.name!r}, which it is part of")
    if graph.unfinished:
        raise ModelError(f"the If {graph.unfinished[0].name!r} is unfinished; fill its branches inside `with branch:`")
    if not graph.outputs and not graph.state_tensors and not any(node.has_effect for node in graph.builder.nodes):
        raise ModelError(f"the graph {graph.name!r} has no outputs; name its results with graph.add_output")
    inputs, states = graph.inputs, graph.state_tensors
    tensors = [*inputs, *states.values()]
    params = [graph.declare(tensor) for tensor in tensors]
    given = frozenset(dim for value in params[: len(inputs)] for dim in value.shape if isinstance(dim, Sym))

    tail = graph.builder.child()
    results = list(graph.output_values)
    results += [_next_state(tail, key, graph.declare(states[key]), graph.state_values[key], given) for key in states]
    head, channels_last = Builder(graph.builder.context), set()
    head.nodes += _late_constants(graph)
    for i, tensor in enumerate(inputs):
        if with_formats and _is_channels_last(tensor):  # the parameter is the tensor as it lies in memory
            channels_last.add(("input", tensor.name))
            params[i], logical = Value(params[i].type.with_shape(channels_last_order(params[i].shape))), params[i]
            back = views.Transpose((0, logical.rank - 1, *range(1, logical.rank - 1)))
            head.nodes.append(Node(back, (params[i],), (logical,), ()))
    for i, tensor in enumerate(graph.outputs):
        if with_formats and _is_channels_last(tensor):
            channels_last.add(("output", tensor.name))
            results[i] = views.move_axis(tail, results[i], 1, -1)
    body = Region(tuple(params), (*head.nodes, *graph.builder.nodes, *tail.nodes), tuple(results))
    if not on_paper:
        _require_data(graph, body)
    return Function(
        graph.name,
        graph.domain,
        respect_edges(body, placed_edges(graph)),
        tuple(inputs.keys()),
        tuple(graph.outputs.keys()),
        tuple(states),
        tuple(tuple(map(graph.dims.declared, tensor.written_shape)) for tensor in tensors),
        frozenset(channels_last),
        initial_state=dict(graph.initial_state),
        updated_in_place=graph.updated_in_place,
    )


def freeze_subgraph(graph: Graph) -> Function:
    """A subgraph as a model of its own. The tensors and host integers that it takes from outside become inputs."""
    state = [value for value in graph.state_values.values() if value.producer in graph.builder.nodes]
    collected = [tensor.value for _, tensor in graph.other_uses if tensor.value]
    inner = Region((), (*_late_constants(graph), *graph.builder.nodes), (*graph.output_values, *collected, *state))
    used = frozenset[Sym]().union(*(node.symbols for node in inner.nodes), *(value.symbols for value in inner.results))
    own = {sym for node in inner.walk() for sym in node.op.binds}
    own |= {node.op.counter for node in inner.walk() if isinstance(node.op, Loop)}
    integer = TensorType((), DataType.INT64, graph.default_device)
    outer = {sym: Value(integer, sym.name) for sym in S.ordered(used - own) if sym.kind == "bound"}
    reads = [Node(ReadDim(sym), (value,), (), ()) for sym, value in outer.items()]
    body = Region((*outer.values(), *inner.captures), (*reads, *inner.nodes), inner.results)
    return Function(
        graph.name,
        graph.domain,
        body,
        tuple(f"input{i}" for i in range(len(body.params))),
        tuple(f"output{i}" for i in range(len(body.results))),
        declared=tuple(value.shape for value in body.params),
    )


def _require_data(graph: Graph, body: Region) -> None:
    used = [*body.results]
    for node in body.walk():
        used += [*node.inputs, *(x for region in node.op.regions for x in region.results)]
    named = [*((x.name, x.constant) for x in used if x.constant is not None), *graph.initial_state.items()]
    if blanks := [name for name, data in named if is_blank(data)]:
        raise ModelError(f"the graph has weights without data, such as {blanks[0] or 'a constant'!r}; {WAY_OUT}")


def _late_constants(graph: Graph) -> list[Node]:
    """Nodes that define each former input as its constant. The first rewrite replaces them with the constants."""
    return [Node(views.Reshape(old.shape), (new,), (old,), ()) for old, new in graph.root.late_constants.items()]


def _is_channels_last(tensor: Tensor) -> bool:
    if tensor.format is not None and (tensor.format not in FORMATS or len(tensor.format) != tensor.ndim):
        raise ModelError(f"{tensor!r} has the format {tensor.format!r}; use one of its rank from {list(FORMATS)}")
    return tensor.format is not None and FORMATS[tensor.format]


def _next_state(b: Builder, key: str, old: Value, new: Value, given: frozenset[Sym]) -> Value:
    """The next state keeps its shape, except on an axis with a symbol of its own, which may move within its range.

    An input may still use such a symbol in a formula, as a mask over `past + new` does.
    """
    shape = list(old.shape)
    for axis, (dim, extent) in enumerate(zip(old.shape, new.shape)):
        if isinstance(dim, Sym) and dim not in given:
            problem = state_out_of_range(key, axis, dim, extent)
            b.require(S.ge(extent, dim.lo) * S.le(extent, dim.hi), *problem, error=DomainError)
            shape[axis] = extent
    return views.conform(b, new, shape, f"the next value of the state {key!r} has another shape")
