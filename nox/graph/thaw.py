"""Turns a `Function` back into a `Graph`, so that what a pass made can be extended, drawn and compiled."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Mapping, Sequence

from nox.graph.custom_op import Op
from nox.graph.graph import Graph
from nox.graph.tensor import Tensor
from nox.ir.graph import Function, Node, Region, Value
from nox.passes.rewrite import replay

Models = Mapping[str, tuple[Op, Sequence[Tensor]]]
"""The old ops by name, each with the results whose names still apply."""


def thaw(function: Function, like: Graph, altered: Collection[str] = ()) -> Graph:
    """A new graph with the interface and the names of `like`, from which `function` was frozen without formats.

    The results of the `altered` ops now mean something else, so they lose their names.
    """
    graph = Graph(like.name, domain=like.domain, max_data_dim=like.builder.context.max_data_dim)
    with graph:
        declared = [Tensor(t.name, t.written_shape, t.dtype, t.device, t.format) for t in like.inputs]
        for tensor in declared:
            graph.add_input(tensor)
        for key, t in like.state_tensors.items():
            declared.append(Tensor(t.name, t.written_shape, t.dtype, t.device, t.format))
            graph.add_state(key, declared[-1], like.initial_state.get(key))
        params = list(map(graph.declare, declared))
        results = replay(graph.builder, function, params)
        models = {op.name: (op, [] if op.name in altered else op.outputs) for part in like.walk() for op in part.ops}
        handles = _add_ops(graph, graph.builder.region(params, results), dict(zip(params, declared)), models)
        for old, value in zip(like.outputs, results):
            graph.add_output(handles.get(value, Tensor.of(value)), old.name, old.format)
    graph.state_values.update(zip(like.state_tensors, results[len(like.outputs) :]))
    graph.updated_in_place |= like.updated_in_place
    ops = {op.name: op for part in graph.walk() for op in part.ops}
    graph.control_edges += [(ops[a.name], ops[b.name]) for a, b in like.control_edges if {a.name, b.name} <= ops.keys()]
    return graph


def _add_ops(graph: Graph, region: Region, outer: Mapping[Value, Tensor], models: Models) -> dict[Value, Tensor]:
    """Records each run of nodes of one origin as an op, and returns the tensors that lie between the ops."""
    handles, taken = dict(outer), set[str]()
    runs = [list(nodes) for _, nodes in itertools.groupby(region.nodes, lambda node: node.origin[:1])]
    needed = {*region.results, *(value for nodes in runs for value in Region((), tuple(nodes), ()).captures)}
    for nodes in runs:
        name = next(iter(nodes[0].origin), nodes[0].op.label)
        (model, olds), captures = models.get(name, (None, ())), Region((), tuple(nodes), ()).captures
        is_taken = name in taken
        taken.add(name)
        op = Op([handles[value] for value in captures], graph.unique_name(name) if is_taken else name, 0)
        op.type, op.attributes = (model.type, dict(model.attributes)) if model else (nodes[-1].op.label, {})
        values = [value for node in nodes for value in node.outputs if value in needed]
        with graph.record(op):
            op.outputs = [Tensor.of(value, _name(graph, value, nodes[-1], olds)) for value in values]
        for node in nodes:
            _add_subgraphs(graph, op, node, handles, models)
        handles.update(zip(values, op.outputs))
    return handles


def _name(graph: Graph, value: Value, last: Node, olds: Sequence[Tensor]) -> str:
    """An op's last results keep their names. Other values that leave it, such as shared ones, get new names."""
    for old, new in zip(olds, last.outputs) if len(olds) == len(last.outputs) else ():
        if new is value and (old.ndim, old.dtype) == (new.rank, new.dtype) and old.name not in graph.tensors:
            return old.name
    return graph.unique_name(f"{value.name}_part")


def _add_subgraphs(graph: Graph, op: Op, node: Node, handles: Mapping[Value, Tensor], models: Models) -> None:
    for role, region in zip(("then", "else") if len(node.op.regions) == 2 else ("body",), node.op.regions):
        inner = op.subgraphs[role] = Graph(f"{op.name}.{role}", graph)
        inner.builder.nodes += region.nodes
        with inner:
            known = {value: handles.get(value, Tensor.of(value, value.name)) for value in region.captures}
            for i, carry in enumerate(region.params):
                known[carry] = inner.add_input(Tensor.of(carry, f"{op.name}_carry{i}"))
            known = _add_ops(inner, region, known, models)
            for value in region.results:
                inner.add_output(known.get(value, Tensor.of(value)))
        inner.is_closed = True
