"""`load_tensorflow` and `TensorFlowLoader`: a model's signature, and the options that change it."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from nox.errors import InputError, ModelError, UnsupportedError
from nox.frontends.tensorflow.dataflow import structured
from nox.frontends.tensorflow.files import read_model
from nox.frontends.tensorflow.structure import Ref
from nox.frontends.tensorflow.walker import TFWalker
from nox.graph.graph import Graph
from nox.graph.importing import by_input, input_dims, named_shape
from nox.graph.tensor import Tensor
from nox.symbolic.domain import Domain
from nox.utils.devices import device_name


def load_tensorflow(
    path: str | os.PathLike[str],
    device: Any = "cpu",
    domain: Domain | Mapping[Any, Any] | None = None,
    *,
    shapes: Mapping[str, Sequence[Any]] | None = None,
    outputs: Sequence[str] | None = None,
    signature: str | None = None,
    max_data_dim: int | None = None,
    op_map: Mapping[str, Callable[..., Any]] | None = None,
) -> Graph:
    """Imports a SavedModel or a frozen GraphDef.

    An unknown dim is the symbol `<input>_dim<axis>`, unless `shapes` replaces the input's shape; `domain` bounds the
    symbols. `outputs` picks the tensors to return, and `signature` one of a SavedModel's signatures. `max_data_dim`
    bounds each extent that only data decides. `op_map` defines ops: see `TensorFlowLoader`.
    """
    loader = TensorFlowLoader(
        path, device, domain, shapes=shapes, outputs=outputs, signature=signature, max_data_dim=max_data_dim
    )
    loader.op_map.update(op_map or {})
    return loader.load()


class TensorFlowLoader:
    """`load_tensorflow` as a class.

    `op_map["MyOp"] = function` defines or replaces an op. The function takes the `TFNode` and then its operands, and
    returns its result or a tuple of them.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        device: Any = "cpu",
        domain: Domain | Mapping[Any, Any] | None = None,
        *,
        shapes: Mapping[str, Sequence[Any]] | None = None,
        outputs: Sequence[str] | None = None,
        signature: str | None = None,
        max_data_dim: int | None = None,
    ) -> None:
        shapes = by_input("shapes", shapes)
        self.device, self.domain = device_name(device), Domain.of(domain)
        self.model = read_model(path, signature)
        self.op_map: dict[str, Callable[..., Any]] = {}
        self._shapes = {self._input_name(name): shape for name, shape in shapes.items()}
        chosen = [outputs] if isinstance(outputs, str) else outputs
        self._outputs = self.model.outputs if chosen is None else dict(map(self._output, chosen))
        self._max_data_dim = max_data_dim

    def load(self) -> Graph:
        """Builds the graph."""
        model = self.model
        if not self._outputs:
            raise ModelError(f"{model.name!r} has no evident outputs; name the tensors to return with outputs=[...]")
        inputs = self._inputs()
        body = structured(model.nodes, list(inputs.values()), list(self._outputs.values()))
        graph = Graph(model.name or "model", domain=self.domain, max_data_dim=self._max_data_dim)
        walker = TFWalker(graph, self.device, model.variables, self.op_map)
        walker.require_support(body)
        read = {*body.results, *(ref for node in body.nodes for ref in node.inputs)}
        is_declared = model.has_signature and self._outputs is model.outputs  # then unused inputs stay
        shapes = {name: self._shape(name) for name, ref in inputs.items() if is_declared or ref in read}
        input_dims(shapes.values(), graph.dims)
        with graph:
            tensors = {name: graph.add_input(self._tensor(name, shape)) for name, shape in shapes.items()}
            for name, result in zip(self._outputs, walker.run(body, [tensors.get(name) for name in inputs])):
                if not isinstance(result, Tensor):
                    raise UnsupportedError(f"the output {name!r} is no numeric tensor; pick others with outputs=[...]")
                graph.add_output(result, name)
        return graph

    def _inputs(self) -> dict[str, Ref]:
        """A placeholder that has a default keeps it, unless `shapes` names it."""
        return {
            name: ref
            for name, ref in self.model.inputs.items()
            if name in self._shapes or self.model.nodes[ref.node].op == "Placeholder"
        }

    def _input_name(self, given: str) -> str:
        for name, ref in self.model.inputs.items():
            if Ref.parse(str(given)) in (Ref.parse(name), ref):
                return name
        raise InputError(f"shapes= names {given!r}, but the model's inputs are {list(self.model.inputs)}")

    def _output(self, given: str) -> tuple[str, Ref]:
        ref = Ref.parse(str(given))
        if str(ref) not in self.model.outputs and ref.node not in self.model.nodes:
            known = list(self.model.outputs)
            raise InputError(f"outputs= names {given!r}, which is no tensor of the model; its outputs are {known}")
        return str(ref), self.model.outputs.get(str(ref), ref)

    def _shape(self, name: str) -> tuple[Any, ...]:
        declared = self.model.nodes[self.model.inputs[name].node].get("shape")
        return named_shape(name, self._shapes.get(name, declared))

    def _tensor(self, name: str, shape: Sequence[Any]) -> Tensor:
        dtype = self.model.nodes[self.model.inputs[name].node]["dtype"]
        try:
            return Tensor(name, shape, dtype, self.device)
        except UnsupportedError as error:
            raise UnsupportedError(f"the input {name!r} has an {error}; export the numeric part of the model") from None
