"""Walks an FX graph of pure operators, and builds each node into the open `Graph`.

A node is built by its row of `op_map`, or else from its decomposition, or else it runs in torch.
"""

from __future__ import annotations

import operator
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch.utils import _pytree as pytree

from nox import symbolic as S
from nox.errors import NoxError, ShapeError, UnsupportedError
from nox.frontends.pytorch import fallback
from nox.frontends.pytorch.nodes import calls_and_parts, describe, operands_of
from nox.frontends.pytorch.operators import ModelRefused, name_of, row_of
from nox.frontends.pytorch.operators.complex_values import Complex
from nox.frontends.pytorch.operators.randomness import DRAWING_OPS
from nox.frontends.pytorch.operators.table import Walk
from nox.frontends.pytorch.sizes import TracedSizes, formula
from nox.functional.support import tensor
from nox.graph import scope
from nox.graph.custom_op import Op
from nox.graph.graph import Graph
from nox.graph.importing import root_constant
from nox.graph.tensor import Tensor
from nox.runtime.torch_operator import as_pairs
from nox.utils.blanks import blank_if_meta, own_copy

_PLACEMENT = ("device", "layout", "memory_format", "non_blocking", "pin_memory")
"""Keywords that say where and how a result lies, which is for the compiler to choose."""

_MISFITS = (TypeError, ValueError, AttributeError, IndexError)
"""What a row raises for arguments that it was not written for."""


def draws(module: fx.GraphModule) -> bool:
    """Whether it draws random numbers, at any depth."""
    return any(name_of(node.target).startswith(DRAWING_OPS) for node in calls_and_parts(module))


def declare(name: str, shape: Sequence[Any], dtype: torch.dtype, device: str) -> Tensor:
    """The input for one of torch's tensors. A complex one arrives as pairs."""
    return Tensor(name, (*shape, 2) if dtype.is_complex else shape, dtype.to_real(), device)


def as_output(result: Any) -> Tensor:
    return result.pairs if isinstance(result, Complex) else tensor(result)


class Walker:
    """Builds the traces of one model. A value is a Tensor, a Complex, a number, a dim, or for a symbolic float a
    float64 scalar."""

    def __init__(self, graph: Graph, device: str, allows_fallback: bool) -> None:
        self._graph, self._device, self._allows_fallback = graph, device, allows_fallback
        self._copies: dict[Any, tuple[torch.Tensor, Tensor]] = {}  # the original is kept, so its address stays taken
        self._is_in_parts = False
        self.in_torch: dict[str, str] = {}  # the operators that run there, each with the reason if nox has a row

    def constant(self, data: torch.Tensor, name: str) -> Tensor | Complex:
        """A copy of `data` that every subgraph can use. Tied weights stay one tensor."""
        if data.is_quantized or data.layout is not torch.strided:
            raise UnsupportedError(f"{name!r} is a quantised or sparse tensor; nox needs plain weights")
        if (key := _memory_of(data)) not in self._copies:
            copy = own_copy(as_pairs(data.detach()))
            self._copies[key] = data, root_constant(self._graph, copy, self._device, name)
        return Complex(self._copies[key][1]) if data.is_complex() else self._copies[key][1]

    def stand_for(self, data: torch.Tensor, tensor: Tensor) -> None:
        """Makes `tensor` what `constant` gives for this data."""
        self._copies[_memory_of(data)] = data, tensor

    def walk(self, module: fx.GraphModule, inputs: Sequence[Any], sizes: TracedSizes) -> list[Any]:
        """The outputs of `module`."""
        values: dict[fx.Node, Any] = dict(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True))
        sizes = TracedSizes(sizes.known)  # what is learnt in a subgraph means nothing outside it

        def attribute(name: str) -> Any:
            found: Any = operator.attrgetter(name)(module)
            if isinstance(found, fx.GraphModule):
                return lambda *operands: self.walk(found, operands, sizes)
            return self.constant(getattr(found, "constant", found), name)

        for node in module.graph.nodes:
            if node.op == "get_attr":
                values[node] = attribute(node.target)
            elif node.op == "call_function":
                values[node] = self._build(node, values, sizes)
            if node.op in ("placeholder", "call_function"):
                _compare_sizes(node, values[node], sizes)
        return list(pytree.tree_leaves(fx.map_arg(module.graph.output_node().args[0], values.__getitem__)))

    def report(self, stacklevel: int) -> None:
        """Names the operators that run in torch, in one warning or one error."""
        if self.in_torch and not self._allows_fallback:
            raise UnsupportedError(self._refusal())
        if self.in_torch:
            warnings.warn(
                f"nox lacks these operators, so they run in torch, unfused and outside the arena: {self._listed()}",
                stacklevel=stacklevel + 1,
            )

    def _refusal(self) -> str:
        return (
            f"the model uses operators that nox lacks: {self._listed()}; let them run in torch with fallback=True, "
            "write them with others, or add functions for them to nox.frontends.pytorch.op_map"
        )

    def _listed(self) -> str:
        return ", ".join(f"{name} ({why})" if why else name for name, why in sorted(self.in_torch.items()))

    def _build(self, node: fx.Node, values: dict[fx.Node, Any], sizes: TracedSizes) -> Any:
        args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
        try:
            reason = ""
            try:
                if row := row_of(node):
                    given = (Walk(node, values, sizes), *args) if hasattr(row, "takes_walk") else args
                    return _recorded(node, args, kwargs, lambda: _apply(row, node, given, kwargs))
                if node.meta.get("parts") is not None:
                    return _recorded(node, args, kwargs, lambda: self._from_parts(node, values, sizes))
            except (UnsupportedError, ShapeError) as error:
                if self._is_in_parts or isinstance(error, ModelRefused) or not fallback.can_run(node):
                    raise
                reason = str(error).partition("; ")[0]
            return _recorded(node, args, kwargs, lambda: self._in_torch(node, args, kwargs, sizes, reason))
        except NoxError as error:
            if not hasattr(error, "node") and not self._is_in_parts:
                error.args = (f"{error} (in {describe(node, name_of(node.target))})",)
                vars(error)["node"] = node.name
                error.__class__ = UnsupportedError if isinstance(error, ModelRefused) else type(error)
            raise

    def _from_parts(self, node: fx.Node, values: dict[fx.Node, Any], sizes: TracedSizes) -> Any:
        outer, self._is_in_parts = self._is_in_parts, True
        try:
            operands = pytree.tree_leaves([values[each] for each in operands_of(node)])
            results = self.walk(node.meta["parts"], operands, sizes)
        finally:
            self._is_in_parts = outer
        return pytree.tree_unflatten(results, pytree.tree_structure(node.meta.get("val")))

    def _in_torch(self, node: fx.Node, args: Any, kwargs: Any, sizes: TracedSizes, reason: str) -> Any:
        name = name_of(node.target)
        if name.startswith("higher_order.auto_functionalized"):  # a custom operator that writes to an operand
            name = name_of(node.args[0])
        if not fallback.can_run(node):
            raise UnsupportedError(
                f"nox lacks {name}, and cannot run it in torch; write it with other operators, "
                "or add a function for it to nox.frontends.pytorch.op_map"
            )
        try:
            result, is_called = fallback.run_in_torch(node, args, kwargs, sizes, self._device)
        except UnsupportedError:
            if self._allows_fallback:
                raise
            self.in_torch.setdefault(name, reason)
            raise UnsupportedError(self._refusal()) from None
        if is_called:
            self.in_torch.setdefault(name, reason)
        return result


def _memory_of(data: torch.Tensor) -> Any:
    address = blank_if_meta(data).data_ptr()
    return data.device, address, data.shape, data.stride(), data.dtype, data.is_conj(), data.is_neg()


def _apply(row: Callable[..., Any], node: fx.Node, args: Any, kwargs: Any) -> Any:
    if getattr(node.target, "namespace", "") == "aten":
        kwargs = {key: each for key, each in kwargs.items() if key not in _PLACEMENT}
    try:
        result = row(node, *args, **kwargs) if hasattr(row, "takes_node") else row(*args, **kwargs)
    except NoxError:
        raise
    except _MISFITS as error:
        raise UnsupportedError(f"nox cannot build it with these arguments: {error}") from error
    if isinstance(node.target, torch._ops.OpOverload) and isinstance(result, list | tuple):
        for user in node.users:
            if user.target is operator.getitem and user.users and result[user.args[1]] is None:  # type: ignore[index]
                raise UnsupportedError(f"nox does not compute its result {user.args[1]}")
    return result


def _recorded(node: fx.Node, args: Any, kwargs: Any, build: Callable[[], Any]) -> Any:
    """What `build` gives, as one op of the graph. If it fails, the graph is as before."""
    traced, graph = node.meta.get("val"), scope.current()
    if not isinstance(node.target, torch._ops.OpOverload) or not _holds_tensors(traced):
        return build()
    op = Op(_tensors((args, kwargs)), None if graph.is_recording else graph.unique_name(node.name), 0)
    op.type = node.target.overloadpacket.__name__
    with graph.record(op):
        result = _as_traced(build(), traced)
        op.outputs = _tensors(result)
    return result


def _tensors(values: Any) -> list[Tensor]:
    found = (each.pairs if isinstance(each, Complex) else each for each in pytree.tree_leaves(values))
    return [each for each in found if isinstance(each, Tensor)]


def _holds_tensors(traced: Any) -> bool:
    return any(isinstance(each, torch.Tensor) for each in pytree.tree_leaves(traced))


def _as_traced(result: Any, traced: Any) -> Any:
    """New handles on the results, which may be the node's own operands, in the element types that torch gave them."""
    if isinstance(traced, list | tuple):
        return [_as_traced(*pair) for pair in zip(result, traced)]
    if result is None or not isinstance(traced, torch.Tensor):
        return None if traced is None else result
    if traced.is_complex() != isinstance(result, Complex):
        raise UnsupportedError("nox does not compute it on complex numbers")
    if len(result.dims) != traced.ndim:
        raise ShapeError(f"its result has rank {traced.ndim} in torch, but rank {len(result.dims)} in nox")
    handle = Tensor.of(scope.current().value_of(as_output(result).cast(traced.dtype.to_real())))
    return Complex(handle) if traced.is_complex() else handle


def _compare_sizes(node: fx.Node, value: Any, sizes: TracedSizes) -> None:
    """Later nodes were traced with torch's idea of this shape, which can rest on a size not being 0 or 1."""
    traced = node.meta.get("val")
    if isinstance(traced, torch.SymInt) and isinstance(value, int | S.Expr):
        sizes.learn(formula(traced), value)
    if not isinstance(traced, torch.Tensor) or not isinstance(value, Tensor | Complex):
        return
    for axis, (expr, dim) in enumerate(zip(map(formula, traced.shape), value.dims)):
        sizes.learn(expr, dim)
        if (expected := sizes.read(expr)) is not None and expected != dim:
            kind = name_of(node.target) if node.op == "call_function" else "the input"
            problem = (f"axis {axis} of {describe(node, kind)} is ", dim, ", but torch's trace holds only if it is ")
            way_out = "; import the model for these sizes alone"
            scope.current().builder.require(S.eq(dim, expected), *problem, expected, way_out)
