"""A region as an ONNX model, and whether a node can be part of one."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import onnx
from onnx import helper

from nox import symbolic as S
from nox.codegen.tensorrt.engines import EXTENT, INPUT, OUTPUT
from nox.codegen.tensorrt.onnx_graph import TYPES, NotWritable, OnnxGraph
from nox.codegen.tensorrt.onnx_nodes import NodeWriter
from nox.dtypes import DataType
from nox.ir.graph import Function, Node, Region
from nox.ops import views
from nox.ops.elementwise import unbroadcast
from nox.ops.indexing import Concat
from nox.ops.linear import Matmul
from nox.ops.primitive import Primitive
from nox.symbolic import Dim, Shape, Sym

Point = Mapping[Sym, int]
_OPSET = 19
_MOST_ELEMENTS = 2**31 - 1


def symbols_of(region: Region) -> list[Sym]:
    return S.ordered({sym for node in region.nodes for sym in node.symbols})


def unseen_symbols(region: Region) -> list[Sym]:
    """Those that are no extent of an input. The engine reads each from the length of one more input."""
    extents = {dim for x in region.params for dim in x.shape}
    return [sym for sym in symbols_of(region) if sym not in extents]


def input_shapes(region: Region) -> list[Shape]:
    return [*(x.shape for x in region.params), *((sym - sym.lo + 1,) for sym in unseen_symbols(region))]


def corners(symbols: Sequence[Sym]) -> tuple[Point, Point]:
    """The ends of a shape profile. With a constraint, they may lie outside the domain."""
    return {sym: sym.lo for sym in symbols}, {sym: sym.hi for sym in symbols}


def is_writable(node: Node) -> bool:
    """Whether TensorRT has layers for it, and a profile can hold all its shapes."""
    writer, values = NodeWriter(OnnxGraph()), (*node.inputs, *node.outputs)
    writer.names.update((x, "operand") for x in node.inputs)
    writer.g.dims.update(dict.fromkeys(node.symbols.union(*(unbroadcast(x).symbols for x in node.inputs)), "dim"))
    try:
        writer.write(node)
        for x in node.inputs:
            writer.g.shape(x.contents or ())
    except NotWritable:
        return False
    low, high = corners(list(node.symbols))
    ranges = [*(S.bounds(x.type.numel) for x in values), *((0, sym.hi - sym.lo + 1) for sym in node.symbols)]
    rises = all(S.bounds(n) == (S.evaluate(n, low), S.evaluate(n, high)) for x in values for n in x.shape)
    return (
        rises and max(most for _, most in ranges) <= _MOST_ELEMENTS and all(is_valid_at(node, at) for at in (low, high))
    )


def is_valid_at(node: Node, point: Point) -> bool:
    """Whether its shapes fit together there. Checks that come before it may rule the point out."""

    def at(dims: Sequence[Dim]) -> list[int]:
        return [S.evaluate(dim, point) for dim in dims]

    op, shapes, result = node.op, [at(x.shape) for x in node.inputs], at(node.output.shape)
    if any(n < 0 for shape in (*shapes, result) for n in shape):
        return False
    if isinstance(op, views.Reshape):
        return S.product(shapes[0]) == S.product(result)
    if isinstance(op, views.Broadcast):
        return all(old in (1, new) for old, new in zip(shapes[0], result))
    if isinstance(op, views.Slice):
        axes = zip(at(op.starts), at(op.steps), result, shapes[0])
        return all(0 <= x < n for start, step, count, n in axes if count for x in (start, start + (count - 1) * step))
    if isinstance(op, views.Window):
        walks = zip(at(op.counts), at(op.strides), at(op.sizes), at(op.dilations), shapes[0][-len(op.sizes) :])
        return all(count and size and (count - 1) * step + (size - 1) * gap < n for count, step, size, gap, n in walks)
    if isinstance(op, Concat):
        return len({tuple(views.replaced(tuple(shape), op.axis, 0)) for shape in shapes}) == 1
    if isinstance(op, Matmul):
        return shapes[0][-1] == shapes[1][-2] and shapes[0][:-2] == shapes[1][:-2]
    return not (isinstance(op, Primitive) and op.is_elementwise) or all(shape == result for shape in shapes)


def model_of(function: Function) -> onnx.ModelProto:
    body, writer = function.body, NodeWriter(OnnxGraph())
    g, labels = writer.g, dict[Dim, str]()

    def described(name: str, dtype: DataType, shape: Shape) -> onnx.ValueInfoProto:
        """Extents of one name are known to be equal."""
        dims = [n if isinstance(n, int) else labels.setdefault(n, f"dim_{len(labels)}") for n in shape]
        return helper.make_tensor_value_info(name, TYPES[dtype], dims)

    inputs = []
    for place, x in enumerate(body.params):
        writer.names[x] = name = INPUT.format(place)
        inputs.append(described(name, x.dtype, x.shape))
        for axis, n in enumerate(x.shape):
            if isinstance(n, Sym) and n not in g.dims:
                g.read_symbol(n, name, axis)
    for place, (sym, shape) in enumerate(zip(unseen_symbols(body), input_shapes(body)[len(body.params) :])):
        inputs.append(described(EXTENT.format(place), DataType.BOOL, shape))
        g.read_symbol(sym, inputs[-1].name, 0, sym.lo - 1)
    for node in body.nodes:
        writer.write(node)
    outputs = [described(OUTPUT.format(place), x.dtype, x.shape) for place, x in enumerate(body.results)]
    g.nodes += [
        helper.make_node("Identity", [name], [y.name]) for name, y in zip([*map(writer.name, body.results)], outputs)
    ]
    nodes, used = g.used_by([each.name for each in outputs])
    model = helper.make_model_gen_version(
        helper.make_graph(nodes, "region", inputs, outputs), opset_imports=[helper.make_opsetid("", _OPSET)]
    )
    for tensor in g.initializers(used):
        model.graph.initializer.add().CopyFrom(tensor)
    return model
