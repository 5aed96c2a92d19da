"""Walks an FX graph of functional ATen operators, and builds each node into the open `Graph`."""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import fx
from torch.utils import _pytree as pytree

from nox import symbolic as S
from nox.errors import NoxError, ShapeError, UnsupportedError
from nox.frontends.pytorch.operators import find, name_of
from nox.frontends.pytorch.operators.creation import DRAWING_OPS
from nox.frontends.pytorch.sizes import TracedSizes, formula
from nox.graph import scope
from nox.graph.custom_op import Op
from nox.graph.graph import Graph
from nox.graph.importing import root_constant
from nox.graph.tensor import Tensor

_PLACEMENT = ("device", "layout", "memory_format", "non_blocking", "pin_memory")
"""Keywords that say where and how a result lies, which is for the compiler to choose."""


class TorchConstants:
    """The constants of one graph. Tensors that are one in torch, as tied weights are, stay one."""

    def __init__(self, graph: Graph, device: str) -> None:
        self._graph, self._device = graph, device
        self._copies: dict[Any, tuple[torch.Tensor, Tensor]] = {}  # the original is kept, so its address stays taken

    def constant(self, data: torch.Tensor, name: str) -> Tensor:
        """A copy of `data` that every subgraph can use."""
        if data.is_meta or data.is_quantized or data.layout is not torch.strided:
            raise UnsupportedError(f"{name!r} is a meta, quantised or sparse tensor; nox needs plain, loaded weights")
        key = (data.device, data.data_ptr(), data.shape, data.stride(), data.dtype)
        if key not in self._copies:
            copy = data.detach().to("cpu", copy=True)
            self._copies[key] = data, root_constant(self._graph, copy, self._device, name)
        return self._copies[key][1]


def check_supported(module: fx.GraphModule) -> None:
    """Refuses a graph with operators that `op_map` lacks, and lists them all."""
    missing = Counter(name_of(node.target) for node in _calls(module) if find(node.target) is None)
    if missing:
        listed = ", ".join(f"{name} ({count}x)" for name, count in sorted(missing.items()))
        raise UnsupportedError(
            f"the model uses operators that nox lacks: {listed}; "
            "write them with others, or add functions for them to nox.frontends.pytorch.op_map"
        )


def draws(module: fx.GraphModule) -> bool:
    """Whether it draws random numbers, at any depth."""
    return any(name_of(node.target).startswith(DRAWING_OPS) for node in _calls(module))


def walk(module: fx.GraphModule, inputs: Sequence[Any], weights: TorchConstants, sizes: TracedSizes) -> list[Any]:
    """The outputs of `module`. A value is a Tensor, a number, a dim, or for a symbolic float a float64 scalar."""
    values: dict[fx.Node, Any] = dict(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True))
    sizes = TracedSizes(sizes.known)  # what is learnt in a subgraph means nothing outside it

    def attribute(name: str) -> Any:
        found = operator.attrgetter(name)(module)
        if isinstance(found, fx.GraphModule):
            return lambda *operands: walk(found, operands, weights, sizes)
        return weights.constant(found, name)

    for node in module.graph.nodes:
        if node.op == "get_attr":
            values[node] = attribute(node.target)
        elif node.op == "call_function":
            values[node] = _build(node, *fx.map_arg((node.args, node.kwargs), values.__getitem__))
        if node.op in ("placeholder", "call_function"):
            _compare_sizes(node, values[node], sizes)
    return list(pytree.tree_leaves(fx.map_arg(module.graph.output_node().args[0], values.__getitem__)))


def _calls(module: fx.GraphModule) -> Iterator[fx.Node]:
    for each in module.modules():
        if isinstance(each, fx.GraphModule):
            yield from (node for node in each.graph.nodes if node.op == "call_function")


def _build(node: fx.Node, args: Any, kwargs: Any) -> Any:
    function, traced, graph = find(node.target), node.meta.get("val"), scope.current()
    assert function is not None
    if getattr(node.target, "namespace", "") == "aten":
        kwargs = {key: each for key, each in kwargs.items() if key not in _PLACEMENT}
    args = (node, *args) if hasattr(function, "takes_node") else args
    try:
        if not isinstance(node.target, torch._ops.OpOverload) or not _holds_tensors(traced):
            return function(*args, **kwargs)
        operands = [each for each in pytree.tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        op = Op(operands, graph.unique_name(node.name), 0)
        op.type = node.target.overloadpacket.__name__
        with graph.record(op):
            result = _as_traced(function(*args, **kwargs), traced)
            op.outputs = [each for each in pytree.tree_leaves(result) if isinstance(each, Tensor)]
        return result
    except NoxError as error:
        if not hasattr(error, "node"):
            error.args = (f"{error} (in {_describe(node)})",)
            vars(error)["node"] = node.name
        raise
    except (TypeError, ValueError, AttributeError, IndexError) as error:
        raise UnsupportedError(f"nox cannot build {_describe(node)} with these arguments: {error}") from error


def _holds_tensors(traced: Any) -> bool:
    return any(isinstance(each, torch.Tensor) for each in pytree.tree_leaves(traced))


def _as_traced(result: Any, traced: Any) -> Any:
    """New handles on the results, which may be the node's own operands, in the element types that torch gave them."""
    if isinstance(traced, list | tuple):
        return [_as_traced(*pair) for pair in zip(result, traced)]
    return None if result is None or traced is None else Tensor.of(scope.current().value_of(result.cast(traced.dtype)))


def _compare_sizes(node: fx.Node, value: Any, sizes: TracedSizes) -> None:
    """Later nodes were traced with torch's idea of this shape, which can rest on a size not being 0 or 1."""
    traced = node.meta.get("val")
    if isinstance(traced, torch.SymInt) and isinstance(value, int | S.Expr):
        sizes.learn(formula(traced), value)
    if not isinstance(traced, torch.Tensor) or not isinstance(value, Tensor):
        return
    if traced.ndim != value.ndim:
        raise ShapeError(f"{_describe(node)} has rank {traced.ndim} in torch, but rank {value.ndim} in nox")
    for axis, (expr, dim) in enumerate(zip(map(formula, traced.shape), value.dims)):
        sizes.learn(expr, dim)
        if (expected := sizes.read(expr)) is not None and expected != dim:
            problem = (
                f"axis {axis} of {_describe(node)} is ",
                dim,
                ", but torch's trace holds only if it is ",
                expected,
            )
            scope.current().builder.require(S.eq(dim, expected), *problem, "; import the model for these sizes alone")


def _describe(node: fx.Node) -> str:
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values() if path]
    kind = name_of(node.target) if node.op == "call_function" else "the input"
    return f"{kind} {node.name!r}{f' of the module {paths[-1]!r}' if paths else ''}"
