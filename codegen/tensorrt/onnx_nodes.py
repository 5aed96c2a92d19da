"""Writes primitives as the ONNX nodes that TensorRT's parser takes. What has no row here stays with nox."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from nox import symbolic as S
from nox.codegen.tensorrt.onnx_graph import TYPES, OnnxGraph, require
from nox.dtypes import DataType
from nox.ir.graph import Node, Value
from nox.ir.scalar_ops import SCALAR_OPS
from nox.ir.terms import Term
from nox.ops import views
from nox.ops.attention import Attention
from nox.ops.conv import Conv
from nox.ops.elementwise import Cast, Copy, Iota, Map, unbroadcast, uniform
from nox.ops.indexing import Concat, Pad
from nox.ops.linear import Matmul
from nox.ops.reduction import Reduce
from nox.ops.widen import Widen
from nox.symbolic import Dim
from nox.utils.blanks import is_blank

_MOST_AXES = 8
_OF_NUMBERS = {"add": "Add", "sub": "Sub", "mul": "Mul", "neg": "Neg", "abs": "Abs", "min": "Min", "max": "Max"}
_OF_NUMBERS |= {"eq": "Equal", "lt": "Less", "le": "LessOrEqual", "where": "Where"}
_ALIKE = "div pow sqrt floor ceil round exp log tanh erf sigmoid sin cos tan asin acos atan sinh cosh asinh acosh atanh"
_OF_FLOATS = _OF_NUMBERS | {name: name.title() for name in _ALIKE.split()}
_OF_BOOLS = {name: name.title() for name in ("not", "and", "or", "xor")}
_REDUCTIONS = {"add": "ReduceSum", "mul": "ReduceProd", "min": "ReduceMin", "max": "ReduceMax"}


class NodeWriter:
    """Each value that is no literal gets its name in `names` before its first use."""

    def __init__(self, graph: OnnxGraph) -> None:
        self.g, self.names = graph, dict[Value, str]()

    def write(self, node: Node) -> None:
        """Raises `NotWritable`."""
        values = (*node.inputs, *node.outputs)
        require(type(node.op) in _ROWS and len(node.outputs) == 1)
        require(all(x.dtype in TYPES and x.rank <= _MOST_AXES for x in values))
        self.names[node.output] = _ROWS[type(node.op)](self, node.op, node.output, *node.inputs)

    def name(self, x: Value) -> str:
        if x not in self.names and x.constant is not None:
            self.names[x] = self.g.constant(x.constant)
        elif x not in self.names:
            assert x.contents is not None
            self.names[x] = self.g.cast(self.g.add("Reshape", self.g.shape(x.contents), self.g.shape(x.shape)), x.dtype)
        return self.names[x]

    def unexpanded(self, x: Value) -> str:
        """For a node that broadcasts by itself."""
        return self.name(source if (source := unbroadcast(x)) in self.names or source.is_literal else x)

    def scalar_op(self, dtype: DataType, op: str, *operands: str | float) -> str:
        """`dtype` is that of the operands, apart from a condition."""
        names = [x if isinstance(x, str) else self.g.constant(torch.tensor(x, dtype=dtype.torch)) for x in operands]
        table = _OF_FLOATS if dtype.is_float else _OF_NUMBERS if dtype.is_integer else _OF_BOOLS
        if op == "ne" and dtype is not DataType.BOOL:
            return self.g.add("Not", self.g.add("Equal", *names))
        if op in ("min", "max") and dtype.is_float:  # ONNX leaves open what these make of NaN
            first, second = names
            loses = self.g.add("Less", *(names if op == "max" else names[::-1]))
            known = self.g.constants.get(second)
            if known is None or is_blank(known) or known.isnan().any():
                loses = self.g.add("Or", loses, self.scalar_op(dtype, "ne", second, second))
            return self.g.add("Where", loses, second, first)
        if op not in table and (definition := SCALAR_OPS[op].definition):
            return str(definition(Term(names[0], lambda *rest: self.scalar_op(dtype, *rest))).value)
        require(op in table)
        return self.g.add(table[op], *names)


def _map(w: NodeWriter, op: Map, result: Value, *inputs: Value) -> str:
    whole = next((x for x in inputs if unbroadcast(x) is x), inputs[0])
    return w.scalar_op(inputs[-1].dtype, op.op, *(w.name(x) if x is whole else w.unexpanded(x) for x in inputs))


def _slice(w: NodeWriter, op: views.Slice, result: Value, x: Value) -> str:
    name = w.name(x)
    for axis, (start, step, count) in enumerate(zip(op.starts, op.steps, op.shape)):
        require(isinstance(step, int) and step != 0)
        if (start, step, count) != (0, 1, x.shape[axis]):
            last = start + (count - 1) * step
            # Going backwards, an end of -1 would count from the other end. No elements must give an empty range.
            end = last + 1 if S.at_most(1, step) else S.select(S.ge(last, 1), last - 1, -x.shape[axis] - 1)
            ends = start * S.ge(count, 1), end * S.ge(count, 1)
            name = w.g.add("Slice", name, *(w.g.shape([each]) for each in (*ends, axis, step)))
    return name


def _iota(w: NodeWriter, count: Dim, step: Dim = 1) -> str:
    return w.g.add("Range", *map(w.g.scalar, (0, count * step, step)))


def _window(w: NodeWriter, op: views.Window, result: Value, x: Value) -> str:
    """Pooling does without it."""
    require(all(isinstance(step, int) for step in (*op.strides, *op.dilations)))
    name, n, kept = w.name(x), len(op.sizes), x.rank - len(op.sizes)
    for i in range(n):
        starts = w.g.add("Unsqueeze", _iota(w, op.counts[i], op.strides[i]), w.g.shape([1]))
        name = w.g.add(
            "Gather", name, w.g.add("Add", starts, _iota(w, op.sizes[i], op.dilations[i])), axis=kept + 2 * i
        )
    return w.g.add(
        "Transpose", name, perm=[*range(kept), *range(kept, result.rank, 2), *range(kept + 1, result.rank, 2)]
    )


def _reduce(w: NodeWriter, op: Reduce, result: Value, x: Value) -> str:
    require(op.op in _REDUCTIONS and op.axes and all(S.at_most(1, x.shape[axis]) for axis in op.axes))
    if pooled := _pooled(w, op, result, x):
        return pooled

    def reduced(kind: str, name: str) -> str:
        return w.g.add(_REDUCTIONS[kind], name, w.g.shape(op.axes), keepdims=1)

    found = reduced(op.op, w.name(x))
    is_extreme = x.dtype.is_float and op.op in ("min", "max")
    return _keeping_nan(w, found, w.name(x), x.dtype, partial(reduced, "max")) if is_extreme else found


def _keeping_nan(w: NodeWriter, extreme: str, source: str, dtype: DataType, greatest: Callable[[str], str]) -> str:
    """The extreme, or NaN if any of its elements is."""
    has_nan = w.scalar_op(dtype, "eq", greatest(w.g.cast(w.scalar_op(dtype, "ne", source, source), dtype)), 1)
    return w.scalar_op(dtype, "where", has_nan, math.nan, extreme)


def _pooled(w: NodeWriter, op: Reduce, result: Value, x: Value) -> str | None:
    windows = x.operands[0] if x.made_by(Cast) else x
    window = windows.made_by(views.Window)
    if not window or op.op not in ("max", "add") or not x.dtype.is_float or not 2 <= (n := len(window.sizes)) <= 3:
        return None
    (pixels,), sizes = windows.operands, [size for size in window.sizes if isinstance(size, int)]
    is_plain = len(sizes) == n == pixels.rank - 2 and set(window.dilations) == {1} and pixels in w.names
    if not is_plain or op.axes != tuple(range(x.rank - n, x.rank)) or not all(S.at_most(1, k) for k in window.counts):
        return None
    if window.counts != tuple((k - size) // step + 1 for k, size, step in zip(pixels.shape[2:], sizes, window.strides)):
        return None
    settings, pad = {"kernel_shape": sizes, "strides": window.strides}, pixels.made_by(Pad)
    if pad and op.op == "max" and uniform(pixels.operands[1]) == -math.inf and pixels.operands[0] in w.names:
        amounts = (*pad.before[2:], *pad.after[2:])
        is_narrow = all(isinstance(each, int) and each < min(sizes) for each in amounts)
        if is_narrow and {*pad.before[:2], *pad.after[:2]} == {0}:
            settings["pads"], pixels = amounts, pixels.operands[0]
    source = w.name(pixels) if pixels.dtype is x.dtype else w.g.cast(w.name(pixels), x.dtype)
    if op.op == "add":
        pooled = w.scalar_op(x.dtype, "mul", w.g.add("AveragePool", source, **settings), math.prod(sizes))
    else:
        greatest = partial(w.g.add, "MaxPool", **settings)
        pooled = _keeping_nan(w, greatest(source), source, x.dtype, greatest)
    return _reshape(w, pooled, result)


def _reshape(w: NodeWriter, name: str, result: Value) -> str:
    return w.g.add("Reshape", name, w.g.shape(result.shape), allowzero=1)


def _pad(w: NodeWriter, op: Pad, result: Value, x: Value, fill: Value) -> str:
    require(fill.constant is not None and x.dtype is not DataType.BOOL and all(S.at_most(1, n) for n in x.shape[1:]))
    require(S.at_most(1, x.shape[0]) or (op.before[0], op.after[0]) == (0, 0))
    return w.g.add("Pad", w.name(x), w.g.shape((*op.before, *op.after)), w.name(fill))


def _matmul(w: NodeWriter, op: Matmul, result: Value, x: Value, y: Value) -> str:
    require(x.dtype.is_float and not op.quantises_rows and S.at_most(1, x.shape[-1]))
    return w.g.add("MatMul", w.name(x), w.unexpanded(y) if unbroadcast(y).shape[-2:] == y.shape[-2:] else w.name(y))


def _conv(w: NodeWriter, op: Conv, result: Value, x: Value, weights: Value) -> str:
    stored = weights.operands[0].constant if weights.made_by(Widen) else weights.constant
    require(x.dtype.is_float and stored is not None and stored.numel() and not S.symbols(*op.before, *op.after))
    require(isinstance(x.shape[1], int) and all(S.at_most(1, n) for n in (*x.shape[2:], *result.shape[2:])))
    assert stored is not None
    settings = {"strides": op.strides, "dilations": op.dilations, "pads": (*op.before, *op.after), "group": op.groups}
    return w.g.add("Conv", w.name(x), w.g.constant(stored.to(x.dtype.torch)), **settings)


def _attention(w: NodeWriter, op: Attention, result: Value, q: Value, k: Value, v: Value, *extras: Value) -> str:
    """The scores are float32, so that they neither overflow nor lose digits, and a mask of -3.4e38 stays finite."""
    require(not op.drops and not op.keeps_statistics and S.at_most(1, k.shape[-2]))
    g, wide = w.g, DataType.FLOAT32

    def typed(name: str, given: DataType, wanted: DataType) -> str:
        return name if given is wanted else g.cast(name, wanted)

    def do(name: str, *operands: Any) -> str:
        return w.scalar_op(wide, name, *operands)

    keys = g.add("Transpose", typed(w.name(k), k.dtype, wide), perm=[*range(k.rank - 2), k.rank - 1, k.rank - 2])
    scores = g.add("MatMul", typed(w.name(q), q.dtype, wide), keys)
    operands = [typed(w.unexpanded(x), x.dtype, x.dtype.compute) for x in extras]
    scores = op.adjust(Term(scores, do), operands).value
    weights = g.add("Softmax", scores, axis=-1)
    if op.zeroed == "nan":
        weights = do("where", do("eq", weights, weights), weights, 0)
    elif op.zeroed == "masked":
        hidden = g.cast(do("eq", scores, -math.inf), wide)
        weights = do("where", do("eq", g.add("ReduceMin", hidden, g.shape([-1]), keepdims=1), 1), 0, weights)
    return g.add("MatMul", typed(weights, wide, q.dtype), typed(w.name(v), v.dtype, q.dtype))


_ROWS: dict[type, Callable[..., str]] = {
    Map: _map,
    Cast: lambda w, op, result, x: w.g.cast(w.name(x), op.dtype),
    Widen: lambda w, op, result, x: w.g.cast(w.name(x), DataType.FLOAT32),
    Copy: lambda w, op, result, x: w.name(x),
    Iota: lambda w, op, result: _iota(w, op.length),
    views.Reshape: lambda w, op, result, x: _reshape(w, w.name(x), result),
    views.Transpose: lambda w, op, result, x: w.g.add("Transpose", w.name(x), perm=op.axes),
    views.Broadcast: lambda w, op, result, x: w.g.add("Expand", w.name(x), w.g.shape(op.shape)),
    views.Slice: _slice,
    views.Window: _window,
    Pad: _pad,
    Concat: lambda w, op, result, *inputs: w.g.add("Concat", *map(w.name, inputs), axis=op.axis),
    Reduce: _reduce,
    Matmul: _matmul,
    Conv: _conv,
    Attention: _attention,
}
