"""The structure of a graph or a function: which nodes its results need, and in which order."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto, SparseTensorProto, TensorProto

from nox import limits
from nox.dtypes import DataType
from nox.errors import ModelError
from nox.onnx.tensors import ELEMENT_TYPES


@dataclass(frozen=True, eq=False)
class ONNXStep:
    """One node."""

    proto: NodeProto
    domain: str
    inputs: tuple[str, ...]  # "" for one that is left out
    outputs: tuple[str, ...]
    bodies: dict[str, ONNXBody]  # the subgraphs, by attribute
    reads: tuple[str, ...]  # the inputs, and the outer names that the subgraphs use

    def __str__(self) -> str:
        return f"the {self.proto.op_type} node {self.label!r}"

    @property
    def label(self) -> str:
        """The node's name, or failing that its first output's."""
        return self.proto.name or next(filter(None, self.outputs), "")


@dataclass(frozen=True, eq=False)
class ONNXBody:
    """A graph or a function. Each step comes after those that it reads from, and contributes to an output."""

    proto: GraphProto | FunctionProto
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    steps: tuple[ONNXStep, ...]
    free: tuple[str, ...]  # the names that an enclosing graph must define
    initializers: dict[str, TensorProto | SparseTensorProto] = field(default_factory=dict)

    @functools.cached_property
    def used(self) -> set[str]:
        """The names that a step reads, or that are outputs."""
        return {*self.outputs, *(name for step in self.steps for name in step.reads)} - {""}

    def declared_types(self) -> list[DataType | None]:
        """The element types of a graph's outputs, as far as the file gives them."""
        assert isinstance(self.proto, GraphProto)
        return [ELEMENT_TYPES.get(each.type.tensor_type.elem_type) for each in self.proto.output]

    def declared_rank(self, position: int) -> int:
        """The rank of one of a graph's inputs, or 0 if the file gives none."""
        assert isinstance(self.proto, GraphProto)
        return len(self.proto.input[position].type.tensor_type.shape.dim)

    def walk(self) -> Iterator[ONNXStep]:
        """Every step at every depth."""
        for step in self.steps:
            yield step
            for body in step.bodies.values():
                yield from body.walk()


def standard_domain(domain: str) -> str:
    """The default domain has two spellings."""
    return "" if domain == "ai.onnx" else domain


def read_graph(graph: GraphProto, outputs: Sequence[str] | None = None, depth: int = 0) -> ONNXBody:
    """The graph, or the part of it that computes `outputs`."""
    limits.require_nesting(depth)
    initializers: dict[str, TensorProto | SparseTensorProto] = {each.name: each for each in graph.initializer}
    initializers.update((each.values.name, each) for each in graph.sparse_initializer)
    inputs = tuple(each.name for each in graph.input)
    results = tuple(each.name for each in graph.output) if outputs is None else tuple(outputs)
    return ONNXBody(
        graph, inputs, results, *_schedule(graph.node, {*inputs, *initializers}, results, depth), initializers
    )


def read_function(function: FunctionProto, wanted: Sequence[bool]) -> ONNXBody:
    """The part of a function that computes the wanted outputs. The others are named ""."""
    inputs = tuple(function.input)
    outputs = tuple(name if is_wanted else "" for name, is_wanted in zip(function.output, wanted))
    return ONNXBody(function, inputs, outputs, *_schedule(function.node, set(inputs), outputs, 0))


def _step(node: NodeProto, depth: int) -> ONNXStep:
    graphs = (each for each in node.attribute if each.type == AttributeProto.GRAPH and each.HasField("g"))
    bodies = {each.name: read_graph(each.g, depth=depth + 1) for each in graphs}
    reads = dict.fromkeys([*filter(None, node.input), *(name for body in bodies.values() for name in body.free)])
    return ONNXStep(node, standard_domain(node.domain), tuple(node.input), tuple(node.output), bodies, tuple(reads))


def _schedule(
    nodes: Sequence[NodeProto], given: set[str], outputs: Sequence[str], depth: int
) -> tuple[tuple[ONNXStep, ...], tuple[str, ...]]:
    """The steps that `outputs` need, in the file's order where that is a valid one, and the names that none defines."""
    limits.require_nodes(len(nodes))
    steps = [_step(node, depth) for node in nodes]
    producers: dict[str, ONNXStep] = {}
    for step in steps:
        for name in filter(None, step.outputs):
            if name in producers or name in given:
                raise ModelError(f"{step} defines {name!r}, which is already defined; each value needs its own name")
            producers[name] = step
    needed: set[ONNXStep] = set()
    free: dict[str, None] = {}
    pending = list(filter(None, outputs))
    while pending:
        producer = producers.get(name := pending.pop())
        if producer is None and name not in given:
            free[name] = None
        elif producer and producer not in needed:
            needed.add(producer)
            pending += producer.reads
    return _sorted([step for step in steps if step in needed], producers), tuple(free)


def _sorted(steps: Sequence[ONNXStep], producers: dict[str, ONNXStep]) -> tuple[ONNXStep, ...]:
    """A depth-first search with its own stack, since a chain may be longer than Python's."""
    done: dict[ONNXStep, None] = {}
    for first in steps:
        path = {} if first in done else {first: iter(first.reads)}
        while path:
            step = next(reversed(path))
            waiting = (producers[name] for name in path[step] if name in producers and producers[name] not in done)
            before = next(waiting, None)
            if before is None:
                done[path.popitem()[0]] = None
            elif before in path:
                cycle = [each.label for each in list(path)[list(path).index(before) :]]
                shown = ", ".join(map(repr, cycle[:8])) + (", ..." if len(cycle) > 8 else "")
                raise ModelError(f"the graph has a cycle through the nodes {shown}; a repetition must be a Loop")
            else:
                path[before] = iter(before.reads)
    return tuple(done)
