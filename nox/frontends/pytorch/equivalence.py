"""Tells whether two traces compute the same.

Code often tests a size and then does the same either way, as in `is_causal = seq > 1 and mask is None`. The more
general trace then serves both sides.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import fx
from torch.export.graph_signature import InputKind

from nox import symbolic as S
from nox.frontends.pytorch.nodes import SYMBOLIC, operands_of
from nox.frontends.pytorch.operators import name_of
from nox.frontends.pytorch.programs import Trace
from nox.frontends.pytorch.sizes import formula
from nox.symbolic import Dim, Sym

_DOES_NOTHING = ("aten.alias.default", "aten.contiguous.default", "aten.clone.default")
_READS_STRIDES = ("strided", "upsample", "sym_stride", "sym_storage_offset")


class _Incomparable(Exception):
    pass


def widened(general: Trace, special: Trace, point: Mapping[Sym, int]) -> Trace | None:
    """`general`, holding wherever `special` does too. None unless it is the same there. `special` holds at `point`."""
    pinned = {sym: n for sym, n in point.items() if S.eq(sym, n) in special.conditions}
    expressions: dict[Any, int] = {}
    try:
        first, second = (_Reader(trace, pinned, expressions).program() for trace in (general, special))
    except _Incomparable:
        return None
    return replace(general, conditions=(S.maximum(general.holds, special.holds),)) if first == second else None


class _Reader:
    """Numbers each value of a trace by its expression and its shape, with the pinned dims filled in."""

    def __init__(self, trace: Trace, pinned: Mapping[Sym, int], expressions: dict[Any, int]) -> None:
        self._trace, self._pinned, self._expressions = trace, pinned, expressions
        self._effects: list[Any] = []

    def program(self) -> Any:
        program, inputs = self._trace.program, []
        for spec in program.graph_signature.input_specs:
            data = program.constants.get(spec.target or "") if spec.kind is InputKind.CONSTANT_TENSOR else None
            is_literal = isinstance(data, torch.Tensor) and str(spec.target).startswith("lifted_tensor")
            inputs.append(self._contents(data) if is_literal else id(data) if data is not None else spec.target)
        inputs = [("input", i) if each is None else each for i, each in enumerate(reversed(inputs))][::-1]
        outputs = [(spec.kind, spec.target) for spec in program.graph_signature.output_specs]
        return self._graph(program.graph_module, inputs), self._effects, outputs, program.call_spec.out_spec

    def _graph(self, module: fx.GraphModule, inputs: list[Any]) -> Any:
        values: dict[fx.Node, Any] = dict(zip(module.graph.find_nodes(op="placeholder"), inputs))
        for node in module.graph.nodes:
            if node.op == "get_attr":
                found = getattr(module, str(node.target))
                is_graph = isinstance(found, fx.GraphModule)
                values[node] = (
                    self._graph(found, [f"operand {i}" for i in range(len(found.graph.nodes))])
                    if is_graph
                    else self._contents(found)
                )
            elif node.op == "call_function":
                values[node] = self._call(node, values)
        return repr(fx.map_arg(module.graph.output_node().args[0], values.__getitem__))

    def _call(self, node: fx.Node, values: dict[fx.Node, Any]) -> Any:
        name, traced = name_of(node.target), node.meta.get("val")
        if isinstance(traced, SYMBOLIC) and (dim := self._dim(traced.node.expr)) is not None:
            return dim
        if isinstance(traced, int):
            return int(traced)
        arguments = fx.map_arg((node.args, node.kwargs), values.__getitem__)
        if name in _DOES_NOTHING:
            return arguments[0][0]
        if name == "aten._assert_tensor_metadata.default" or (
            name == "aten._assert_scalar.default" and arguments[0][0] == 1
        ):
            return None
        if any(part in name for part in _READS_STRIDES):
            raise _Incomparable
        if (parts := node.meta.get("parts")) is not None:
            arguments = self._graph(parts, [values[each] for each in operands_of(node)])
        shape = [self._dim(formula(n)) for n in traced.shape] if isinstance(traced, torch.Tensor) else None
        draws = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
        key = repr((name, arguments, shape, getattr(traced, "dtype", None), draws and len(self._effects)))
        number = f"value {self._expressions.setdefault(key, len(self._expressions))}"
        if not node.users or draws:
            self._effects.append(number)
        return number

    def _dim(self, expr: Any) -> Dim | None:
        dim = self._trace.sizes.read(expr)
        return None if dim is None else S.substitute(dim, self._pinned)

    def _contents(self, data: Any) -> Any:
        data = getattr(data, "constant", data)
        if type(data) is not torch.Tensor or data.layout is not torch.strided:
            raise _Incomparable
        key = (data.dtype, data.shape, data.flatten().contiguous().cpu().view(torch.uint8).numpy().tobytes())
        return f"value {self._expressions.setdefault(key, len(self._expressions))}"
