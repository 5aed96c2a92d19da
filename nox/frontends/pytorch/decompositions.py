"""Takes torch's own decomposition for each operator that `op_map` lacks, if all of its parts can be lowered.

A decomposition is traced once for each signature, so the layers of a deep model share the work.
"""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from unittest import mock

import torch
from torch import fx
from torch._decomp import decomposition_table
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.convert_frame import compile_lock
from torch._guards import detect_fake_mode
from torch._higher_order_ops.flex_attention import flex_attention, math_attention
from torch._subclasses.fake_tensor import is_fake
from torch._subclasses.functional_tensor import FunctionalTensorMode, dispatch_functionalize
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _pytree as pytree

from nox.frontends.pytorch.in_place import make_plain
from nox.frontends.pytorch.nodes import calls, operands_of, signature, subgraphs, traced_arguments
from nox.frontends.pytorch.operators import kept_whole, row_of

_DEEPEST = 12


def decompose(module: fx.GraphModule) -> None:
    """Drops what nothing uses, and gives nodes their `meta["parts"]`: a graph of the node's operands.

    Tracing a decomposition may add guards, so they must be read afterwards.
    """
    traced = [node.meta.get("val") for node in module.graph.nodes]
    if (mode := detect_fake_mode(pytree.tree_leaves(traced))) is not None:
        with (
            compile_lock,
            mode,
            enable_python_dispatcher(),
            kept_whole(),
            torch.no_grad(),
            warnings.catch_warnings(action="ignore"),
        ):
            _Decomposer(mode.shape_env).annotate(module)


class _Decomposer:
    def __init__(self, shape_env: Any) -> None:
        self._shape_env = shape_env
        self._known: dict[Any, fx.GraphModule | None] = {}
        self._depth = 0

    def annotate(self, module: fx.GraphModule) -> bool:
        """Says whether every node can be lowered."""
        for each in module.modules():
            if isinstance(each, fx.GraphModule):
                each.graph.eliminate_dead_code(_has_effect)
        lacking = [node for node in calls(module) if row_of(node) is None]
        for node in lacking:
            node.meta["parts"] = self._parts(node)
        return all(node.meta["parts"] is not None for node in lacking)

    def _parts(self, node: fx.Node) -> fx.GraphModule | None:
        rules = list(_rules(node.target))
        if not rules or self._depth == _DEEPEST:
            return None
        places = {each: i for i, each in enumerate(node.all_input_nodes)}
        pattern = repr(fx.map_arg((node.args, node.kwargs), lambda each: f"operand {places[each]}"))
        key = (node.target, pattern, signature(traced_arguments(node)), *subgraphs(node).values())
        if key not in self._known:
            self._known[key] = None  # which ends a circle of decompositions
            self._depth += 1
            try:
                attempts = (self._trace(node, rule) for rule in rules)
                self._known[key] = next((x for x in attempts if x is not None and self.annotate(x)), None)
            finally:
                self._depth -= 1
        return self._known[key]

    def _trace(self, node: fx.Node, rule: Callable[..., Any]) -> fx.GraphModule | None:
        """None if torch's rule does not serve these arguments."""
        sources = operands_of(node)

        def call(*operands: Any) -> Any:
            given: dict[fx.Node, Any] = dict(zip(sources, operands)) | subgraphs(node)
            args, kwargs = fx.map_arg((node.args, node.kwargs), given.__getitem__)
            with torch._C.DisableTorchFunction():  # or a composite operator is recorded as itself
                result = rule(*_plain(args), **{key: _plain(each) for key, each in kwargs.items()})
            if result is NotImplemented:
                raise NotImplementedError
            return pytree.tree_leaves(result)

        operands = [_own(each.meta.get("val")) for each in sources]
        try:
            with self._sizes_kept():
                parts = make_fx(call, pre_dispatch=True, _allow_fake_constant=True)(*operands)
                if not make_plain(parts) or _lost_track(parts):
                    functional = dispatch_functionalize(call, FunctionalTensorMode())
                    parts = make_fx(functional, _allow_fake_constant=True)(*operands)
        except Exception:
            return None
        return parts if _returns_alike(parts, node) and not _lost_track(parts) else None

    @contextlib.contextmanager
    def _sizes_kept(self) -> Iterator[None]:
        """Stops a rule that would fix a symbolic size, and forgets the sizes that a rule reads from data."""
        if self._shape_env is None:
            yield
            return
        evaluate, pending = self._shape_env.evaluate_sym_node, self._shape_env.pending_fresh_unbacked_symbols

        def evaluate_condition(number: Any, *args: Any, **kwargs: Any) -> Any:
            if number.pytype is int and _follows_sizes(number.expr, self._shape_env.backed_var_to_val):
                raise NotImplementedError
            return evaluate(number, *args, **kwargs)

        before = list(pending)
        try:
            with mock.patch.object(self._shape_env, "evaluate_sym_node", evaluate_condition):
                yield
        finally:
            pending[:] = before


def _follows_sizes(expr: Any, traced: Mapping[Any, Any]) -> bool:
    """Whether it changes with the sizes. A count of chunks is often a formula of sizes, and yet stays the same."""
    doubled = {symbol: 2 * traced[symbol] for symbol in expr.free_symbols & traced.keys()}
    return bool(expr.xreplace(doubled) != expr.xreplace({symbol: traced[symbol] for symbol in doubled}))


def _rules(operator: Any) -> Iterator[Callable[..., Any]]:
    if operator is flex_attention:
        yield math_attention
    if not isinstance(operator, torch._ops.OpOverload) or operator._schema.is_mutable:
        return
    if operator._can_decompose():
        yield operator.decompose
    if operator in decomposition_table:
        yield decomposition_table[operator]
    if operator.namespace == "prims" and (in_aten := getattr(operator, "impl_aten", None)):
        yield in_aten


def _has_effect(node: fx.Node) -> bool:
    """Checks return nothing, and a custom operator may do anything."""
    if node.op != "call_function":
        return node.op != "get_attr"
    if isinstance(node.target, torch._ops.OpOverload):
        schema = node.target._schema
        return not schema.returns or schema.is_mutable or node.target.namespace not in ("aten", "prims")
    return isinstance(node.target, torch._ops.HigherOrderOperator) or node.is_impure()


def _plain(argument: Any) -> Any:
    """A node's lists are immutable."""
    return [*map(_plain, argument)] if isinstance(argument, list | tuple) else argument


def _own(traced: Any) -> Any:
    """Two nodes may have one traced tensor, and a trace tells its operands apart by identity."""
    return traced.detach() if isinstance(traced, torch.Tensor) else traced


def _lost_track(parts: fx.GraphModule) -> bool:
    """A tensor that the tracer could not follow, as through vmap, appears as a constant with no data."""
    constants = (getattr(parts, str(node.target)) for node in parts.graph.nodes if node.op == "get_attr")
    return any(is_fake(x) and getattr(x, "constant", None) is None for x in constants)


def _returns_alike(parts: fx.GraphModule, node: fx.Node) -> bool:
    """Some decompositions serve only torch's own compiler, and leave out results or give them other ranks."""
    returned = pytree.tree_leaves(parts.graph.output_node().args[0])
    found = [each.meta.get("val") if isinstance(each, fx.Node) else each for each in returned]
    expected = pytree.tree_leaves(node.meta.get("val"))
    return [getattr(x, "ndim", None) for x in found] == [getattr(x, "ndim", None) for x in expected]
