"""Walks the nodes of a graph or a function, and builds each into the open `Graph`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from nox.dtypes import as_torch
from nox.errors import ModelError, NoxError, UnsupportedError
from nox.frontends.tensorflow.control import BLOCKS
from nox.frontends.tensorflow.operators import OPERATORS
from nox.frontends.tensorflow.structure import Ref, TFBody, TFNode
from nox.frontends.tensorflow.variables import VARIABLE_OPS, Variables
from nox.graph import scope
from nox.graph.custom_op import Op
from nox.graph.graph import Graph
from nox.graph.importing import blame, root_constant
from nox.graph.tensor import Tensor
from nox.utils.named import counted

_CALLS = {"PartitionedCall", "StatefulPartitionedCall"}
# Nothing may assign to a variable, so its handle stands for its value.
_FORWARDING = {
    "DisableCopyOnRead", "Identity", "IdentityN", "NoOp", "PlaceholderWithDefault", "PreventGradient", "PrintV2",
    "ReadVariableOp", "Snapshot", "StopGradient",
}  # fmt: skip
_STRUCTURAL = {"Const", *VARIABLE_OPS, *_CALLS, *_FORWARDING}


class TFWalker:
    """Builds one model into `graph`. Calls are inlined, so each node that computes becomes one op."""

    def __init__(
        self, graph: Graph, device: str, variables: Variables, op_map: Mapping[str, Callable[..., Any]]
    ) -> None:
        self._graph, self._device, self._variables, self._op_map = graph, device, variables, op_map
        self._constants: dict[TFNode, Any] = {}

    def require_support(self, root: TFBody) -> None:
        """Lists every op that has no definition, at any depth."""
        known = {*_STRUCTURAL, *BLOCKS, *OPERATORS, *self._op_map}
        lacking: dict[str, list[str]] = defaultdict(list)
        visited: set[TFBody] = set()

        def visit(body: TFBody, callers: tuple[TFBody, ...]) -> None:
            visited.add(body)
            for node in body.nodes:
                if node.op not in known:
                    lacking[node.op].append(node.name)
                for inner in () if node.op in self._op_map else node.bodies:
                    if inner in callers:
                        raise UnsupportedError(f"{node} is recursive; write the recursion as a tf.while_loop")
                    if inner not in visited:
                        visit(inner, (*callers, inner))

        visit(root, ())
        if lacking:
            lines = [
                f"  {op}: {counted(len(names), 'node')}, such as {names[0]!r}\n"
                for op, names in sorted(lacking.items())
            ]
            way_out = "define them with op_map={...}, or stop before them with outputs=[...]"
            raise UnsupportedError(f"the model uses ops that nox lacks:\n{''.join(lines)}{way_out}")

    def run(self, body: TFBody, arguments: Sequence[Any]) -> list[Any]:
        """The values of a body's results."""
        if len(arguments) != len(body.params):
            raise ModelError(f"a function takes {len(body.params)} tensors, but is given {len(arguments)}")
        values = dict(zip(body.params, arguments))
        built: dict[str, TFNode] = {}

        def find(ref: Ref) -> Any:
            if ref in values:
                return values[ref]
            if ref.node in built:
                raise UnsupportedError(f"the model reads output {ref.port} of {built[ref.node]}, which nox lacks")
            raise ModelError(f"the model reads {str(ref)!r} before it is computed; a cycle must be a tf.while_loop")

        for node in body.nodes:
            results = self._blamed(node, [find(ref) for ref in node.inputs])
            values.update((Ref(node.name, port), result) for port, result in enumerate(results))
            built[node.name] = node
        return [find(ref) for ref in body.results]

    def _blamed(self, node: TFNode, inputs: list[Any]) -> list[Any]:
        """Makes every failure a NoxError that names a node."""
        try:
            return self._build(node, inputs)
        except NoxError as error:
            blame(error, node.name)
            raise
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            problem = f"{type(error).__name__}: {error}"
            raise ModelError(f"the inputs or attributes of {node} do not fit it ({problem})") from error

    def _build(self, node: TFNode, inputs: list[Any]) -> list[Any]:
        if node.op in self._op_map or node.op not in _STRUCTURAL:
            return self._as_op(node, inputs)
        if node.op in _CALLS:
            return self.run(node["f"], inputs)
        return inputs if node.op in _FORWARDING else [self._constant(node)]

    def _as_op(self, node: TFNode, inputs: list[Any]) -> list[Any]:
        graph = scope.current()
        op = Op([x for x in inputs if isinstance(x, Tensor)], graph.unique_name(node.name), 0)
        op.type = node.op
        with graph.record(op):
            function = self._op_map.get(node.op) or OPERATORS.get(node.op)
            made = function(node, *inputs) if function else BLOCKS[node.op](node, op, self.run, inputs)
            listed = made if isinstance(made, tuple | list) else [made]
            if len(listed) > 1 and not node.ports_are_known:
                problem = f"TensorFlow does not know {node.op}, so the order of its outputs is unknown"
                raise UnsupportedError(f"{problem}; call tf.load_op_library first, or give a SavedModel")
            results = [Tensor.of(graph.value_of(x)) if isinstance(x, Tensor) else x for x in listed]
            op.outputs = [x for x in results if isinstance(x, Tensor)]
        return results

    def _constant(self, node: TFNode) -> Any:
        """A tensor that every subgraph can use. Strings stay NumPy arrays, for a user's op to read."""
        if node not in self._constants:
            data = np.asarray(node["value"] if node.op == "Const" else self._variables.read(node))
            if data.dtype.kind in "OS":
                return data
            self._constants[node] = root_constant(self._graph, as_torch(data), self._device, node.name)
        return self._constants[node]
