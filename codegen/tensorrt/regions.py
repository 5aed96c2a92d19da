"""Finds the largest regions that TensorRT takes and that hold a conv or a matmul, and makes each one node.

The nodes of a block get *stages*: odd ones are engines, and even ones are nox's. Each node takes the first stage of its
kind in which its operands are there, so no region waits for itself. None moves ahead of a check, a read of a dim or
control flow. Views belong to no stage: each side makes its own, so that a broadcast is never stored to cross over.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace

import networkx

from nox import symbolic as S
from nox.codegen.tensorrt import onnx_model
from nox.codegen.tensorrt.engines import EngineCall
from nox.ir.graph import Function, Node, Region, TensorType, Value
from nox.ir.users import Users
from nox.ops.attention import Attention
from nox.ops.conv import Conv
from nox.ops.elementwise import Cast, Iota
from nox.ops.linear import Matmul
from nox.ops.primitive import Primitive, Templated, ViewPrimitive
from nox.ops.quantised import Dequantize
from nox.ops.widen import Widen
from nox.passes.dead_code import remove_dead_code
from nox.passes.kv_caches import find_caches
from nox.passes.patterns import updates_in_place
from nox.passes.precision import making_indices
from nox.passes.rewrite import rewrite
from nox.runtime.program import Call, View
from nox.symbolic import Shape


class Part:
    """A region as a function of its own. Later passes rename and fix dims, and leave this as it is."""

    def __init__(self, number: int, device: str, function: Function) -> None:
        self.number, self.device, self.function = number, device, function
        self.symbols = onnx_model.symbols_of(function.body)


@dataclass(frozen=True)
class Engine(Templated):
    part: Part
    dims: Shape  # the value of each of the part's symbols
    is_external, folds = True, False

    @property
    def label(self) -> str:
        return EngineCall.name

    def infer(self, *inputs: TensorType) -> TensorType:
        return self.infer_all(*inputs)[0]

    def infer_all(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        return tuple(x.type.with_shape(self._own(x.shape)) for x in self.part.function.body.results)

    def call(self, inputs: tuple[View, ...], outputs: tuple[View, ...], function: Function) -> Call:
        body = self.part.function.body
        extents = self._own([n for (n,) in onnx_model.input_shapes(body)[len(body.params) :]])
        counted = [(node.op, node) for node in body.nodes if isinstance(node.op, Templated)]
        work = S.total(op.multiplications([x.shape for x in node.inputs], node.output.shape) for op, node in counted)
        options = {"extents": extents} if extents else {}
        external = EngineCall(self.part.device, self.part.number)
        return Call(external, inputs, outputs, options=options, operations=2 * self._own([work])[0])

    def _own(self, dims: Sequence[S.Dim]) -> Shape:
        return tuple(S.substitute(dim, dict(zip(self.part.symbols, self.dims))) for dim in dims)


def with_engines(function: Function, device: str, new_part: Callable[[Function], Part], narrows: bool) -> Function:
    """With `narrows`, the parts will run in 16 bits."""
    function = rewrite(function)  # its values are about to get new producers
    users, kept = Users(function), _kept_by_nox(function)
    # Only a kernel can write state in place, and only the whole function shows which floats become indices.
    barred = {x.producer for x in updates_in_place(function)} | (making_indices(function) if narrows else set())

    def block(region: Region) -> Region:
        own = [
            node
            for node in region.nodes
            if node.outputs and all(x.device == device for x in (*node.inputs, *node.outputs))
        ]
        taken = {
            node for node in own if kept.isdisjoint((*node.inputs, *node.outputs)) and onnx_model.is_writable(node)
        }
        taken -= barred
        shared = {node for node in taken if isinstance(node.op, ViewPrimitive | Iota | Widen)}
        stages = _stages(region.nodes, taken, shared)
        while idle := set(_without_heavy_work(stages, shared)):
            taken -= idle
            stages = _stages(region.nodes, taken, shared)
        nodes: list[Node] = []
        for stage, members in sorted(stages.items()):
            if stage % 2:
                nodes.append(engine(region, members, shared))
            else:
                nodes += (node.map_regions(block) for node in members)
        return replace(region, nodes=tuple(nodes))

    def engine(region: Region, members: Sequence[Node], shared: Collection[Node]) -> Node:
        inside = {*members, *(view for node in members for view in _views_behind(node, shared))}
        nodes = [node for node in region.nodes if node in inside]
        outer = (x.producer for node in nodes for x in node.inputs if x.producer and x.made_by(Widen))
        nodes[:0] = [node for node in dict.fromkeys(outer) if node not in inside]  # 16-bit weights are constants too
        made, own = {node.output for node in nodes}, set(members)
        inputs = tuple(dict.fromkeys(x for node in nodes for x in node.inputs if x not in made and not x.is_literal))

        def leaves(value: Value) -> bool:
            others = (user for user in users.of(value) if user not in own)
            return any(user is None or user not in shared or leaves(user.output) for user in others)

        outputs = tuple(node.output for node in members if leaves(node.output))
        part = new_part(
            rewrite(Function(function.name, function.domain, Region(inputs, tuple(nodes), outputs), (), ()))
        )
        origin = tuple(dict.fromkeys(name for node in members for name in node.origin))
        result = Node(Engine(part, tuple(part.symbols)), inputs, outputs, origin)
        for value in outputs:
            value.producer = result
        return result

    return remove_dead_code(replace(function, body=block(function.body)))


def _kept_by_nox(function: Function) -> set[Value]:
    """Key-value caches, which an engine would copy, and quantised tensors, which it would get as floats."""
    kept = {*find_caches(function)}
    for node in function.body.walk():
        follows = isinstance(node.op, ViewPrimitive | Cast) and node.inputs[0] in kept
        kept.update(node.outputs if follows or isinstance(node.op, Dequantize) else ())
    return kept


def _stages(nodes: Sequence[Node], taken: Collection[Node], shared: Collection[Node]) -> dict[int, list[Node]]:
    """A shared node is listed where nox would first be able to compute it."""
    stages, ready, floor = defaultdict(list), dict[Value, int](), 0
    for node in nodes:
        first = max([floor, *(ready.get(x, 0) for x in node.inputs)])
        stage = first | 1 if node in taken and node not in shared else first + first % 2
        stages[stage].append(node)
        ready.update(dict.fromkeys(node.outputs, first if node in shared else stage))
        if not isinstance(node.op, Primitive):
            floor = stage
    return stages


def _views_behind(node: Node, shared: Collection[Node]) -> Iterator[Node]:
    for producer in (x.producer for x in node.inputs if x.producer and x.producer in shared):
        yield producer
        yield from _views_behind(producer, shared)


def _without_heavy_work(stages: dict[int, list[Node]], shared: Collection[Node]) -> Iterator[Node]:
    """The nodes of engines that are connected to no conv or matmul of the same."""
    for members in (each for stage, each in stages.items() if stage % 2):
        graph = networkx.Graph()
        graph.add_nodes_from(members)
        for node in members:
            sources = (x.producer for each in (node, *_views_behind(node, shared)) for x in each.inputs)
            graph.add_edges_from([(node, source) for source in sources if source in graph])
        for group in networkx.connected_components(graph):
            if not any(isinstance(node.op, Matmul | Conv | Attention) for node in group):
                yield from group
