"""`load_onnx` and `ONNXLoader`: a model's signature, and the options that change it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import onnx
import torch

import nox
from nox.dtypes import DataType, as_torch
from nox.errors import DomainError, InputError, ModelError, ShapeError, UnsupportedError
from nox.graph import scope
from nox.graph.graph import Graph
from nox.graph.importing import by_input, input_dims, named_shape, root_constant
from nox.graph.tensor import Tensor
from nox.onnx import values
from nox.onnx.definitions import Definitions
from nox.onnx.files import Source, read_model
from nox.onnx.narrow import NARROW_TYPES, with_bits
from nox.onnx.operators.randomness import DRAWING_OPS
from nox.onnx.structure import ONNXBody, read_graph
from nox.onnx.tensors import TensorReader, element_type
from nox.onnx.walker import ONNXWalker
from nox.symbolic.domain import Domain
from nox.utils.collector import collector_paused
from nox.utils.devices import device_name

_NO_NAMES = {"", "?", "*", "-1", "none", "null", "unknown", "unk"}
"""What exporters write for a dim that they know nothing about. Two such dims need not be equal."""


@collector_paused()
def load_onnx(
    model: Source,
    device: Any = "cpu",
    domain: Domain | Mapping[Any, Any] | None = None,
    *,
    shapes: Mapping[str, Sequence[Any]] | None = None,
    constants: Mapping[str, Any] | None = None,
    state: Mapping[str, str] | None = None,
    outputs: Sequence[str] | None = None,
    max_data_dim: int | None = None,
) -> Graph:
    """Imports a model from a path, bytes or a `ModelProto`.

    `domain` bounds the dims: named ones by their names, the others as `<input>_dim<axis>`. `shapes` replaces the
    declared shapes of inputs, `constants` pins inputs, and `state` maps an input to the output that is its next value.
    `outputs` picks the values to return. `max_data_dim` bounds each extent that only data decides.
    """
    options: dict[str, Any] = {"shapes": shapes, "constants": constants, "state": state, "outputs": outputs}
    return ONNXLoader(model, device, domain, **options, max_data_dim=max_data_dim).load()


class ONNXLoader:
    """`load_onnx` as a class, for adding operators.

    `op_map["MyOp"] = function` defines or replaces one; the key `"my.domain.MyOp"` does so for one domain only. The
    function takes the `NodeProto`, gets operands with `tensor(name)`, and returns its result or a tuple of them.
    """

    def __init__(
        self,
        model_path: Source,
        device: Any = "cpu",
        domain: Domain | Mapping[Any, Any] | None = None,
        *,
        shapes: Mapping[str, Sequence[Any]] | None = None,
        constants: Mapping[str, Any] | None = None,
        state: Mapping[str, str] | None = None,
        outputs: Sequence[str] | None = None,
        max_data_dim: int | None = None,
    ) -> None:
        self.model, path = read_model(model_path)
        self.device, self.domain = device_name(device), Domain.of(domain)
        self.op_map: dict[str, Callable[[onnx.NodeProto], Any]] = {}
        self._reader = TensorReader(path)
        self._shapes = _by_input("shapes", shapes, self.model.graph)
        self._constants = _by_input("constants", constants, self.model.graph)
        self._state: dict[str, str] = _by_input("state", state, self.model.graph)
        self._outputs = [outputs] if isinstance(outputs, str) else outputs
        self._max_data_dim = max_data_dim
        self._root: Graph | None = None
        self._walker: ONNXWalker | None = None
        if max_data_dim is not None and (not isinstance(max_data_dim, int) or max_data_dim < 0):
            raise DomainError(f"max_data_dim is {max_data_dim!r}; give an int that is not negative")
        if both := self._constants.keys() & self._state.keys():
            raise InputError(f"{sorted(both)} cannot be both constants and state")

    def load(self) -> Graph:
        """Builds the graph."""
        proto = self.model.graph
        returned = [each.name for each in proto.output if each.name not in self._state.values()]
        returned = list(dict.fromkeys(returned if self._outputs is None else self._outputs))
        if "" in (wanted := [*returned, *self._state.values()]):
            raise ModelError("an output of the model has no name")
        body = read_graph(proto, wanted)
        _check_defined(body)
        graph = self._root = Graph(proto.name or "model", domain=self.domain, max_data_dim=self._max_data_dim)
        definitions = Definitions(self.model, self.op_map)
        definitions.require_within_limits(body)
        self._walker = walker = ONNXWalker(graph, self.device, body, definitions, self._reader)
        with graph:
            inputs = self._declare_inputs(body)
            used = {step.proto.op_type for step, _ in definitions.steps(body)}
            if used & DRAWING_OPS and used & {"If", "Loop", "Scan", "SequenceMap"}:
                nox.generator(self.device)  # its state must exist before a subgraph opens
            results = dict(zip(body.outputs, walker.run(inputs, self._state)))
            for name, result in results.items():
                if not isinstance(result, Tensor):
                    way_out = "pick tensors to return with outputs=[...]"
                    raise UnsupportedError(f"the output {name!r} is {values.form(result)}, not a tensor; {way_out}")
            for name in returned:
                graph.add_output(results[name], name)
            # State is declared last, so that until here it is an ordinary input that no Loop has to carry.
            following = {key: Tensor.of(graph.value_of(results[name])) for key, name in self._state.items()}
            for key, result in following.items():
                graph.add_state(key, graph.tensors[key])
                graph.set_state(key, result)
        return graph

    @property
    def graph(self) -> Graph:
        """The graph that `load` has built or, for a function in `op_map`, the subgraph that it is building."""
        if self._root is None:
            raise ModelError("the loader has no graph before load() is called")
        graph = scope.innermost()
        return graph if graph and graph.root is self._root else self._root

    def tensor(self, name: str) -> Any:
        """The value of a name in the model, for a function in `op_map`. None for "", which is an input left out."""
        if self._walker is None:
            raise ModelError("tensor() serves the functions in op_map, while load() runs")
        return self._walker.find(name) if name else None

    def attributes(self, node: onnx.NodeProto) -> dict[str, Any]:
        """A node's attributes, with text as str and tensors as torch tensors."""
        return {each.name: self._reader.attribute(each) for each in node.attribute}

    def _declare_inputs(self, body: ONNXBody) -> dict[str, Tensor]:
        """An initializer that is also listed as an input is a constant, unless an option names it."""
        inputs: dict[str, Tensor] = {}
        shapes = []
        for info in self.model.graph.input:
            name = info.name
            if name in inputs:
                raise ModelError(f"the model has two inputs named {name!r}")
            if name in body.initializers and not any(name in o for o in (self._shapes, self._constants, self._state)):
                continue
            dtype = input_type(info)
            shape = self._shapes[name] if name in self._shapes else _declared_shape(info)
            if name in self._constants:
                data = _pinned(name, self._constants[name], dtype, shape)
                inputs[name] = root_constant(self.graph, data, self.device, name)
                self.graph.register(inputs[name])
            else:
                inputs[name] = self.graph.add_input(Tensor(name, named_shape(name, shape), dtype, self.device))
            if (code := info.type.tensor_type.elem_type) in NARROW_TYPES:
                inputs[name] = with_bits(inputs[name], NARROW_TYPES[code][1])
            shapes.append(named_shape(name, () if shape is None else shape))
        input_dims(shapes, self.graph.dims)
        return inputs


def _by_input(option: str, given: Mapping[str, Any] | None, graph: onnx.GraphProto) -> dict[str, Any]:
    values, names = by_input(option, given), [each.name for each in graph.input]
    if unknown := [name for name in values if name not in names]:
        raise InputError(f"{option}= names {unknown}, but the model's inputs are {_some(names)}")
    return values


def _check_defined(body: ONNXBody) -> None:
    for name in body.free:
        if reader := next((step for step in body.steps if name in step.reads), None):
            raise ModelError(f"{reader} reads {name!r}, which is no input, initializer or result of a node")
        declared = [getattr(each, "name", each) for each in body.proto.output]
        raise ModelError(f"nothing in the model computes the output {name!r}; it declares {_some(declared)}")


def input_type(info: onnx.ValueInfoProto) -> DataType:
    """The element type of an input, which must be a tensor."""
    kind = info.type.WhichOneof("value")
    if kind not in ("tensor_type", None):
        found = str(kind).removesuffix("_type").replace("_", " ")
        raise UnsupportedError(f"the input {info.name!r} is of the kind {found!r}; nox takes only tensors as inputs")
    return element_type(info.type.tensor_type.elem_type, f"the input {info.name!r}")


def _declared_shape(info: onnx.ValueInfoProto) -> list[int | str | None] | None:
    """None stands for a dim with no name, or for a shape with no rank."""
    if not info.type.tensor_type.HasField("shape"):
        return None
    return list(map(_declared_dim, info.type.tensor_type.shape.dim))


def _declared_dim(dim: onnx.TensorShapeProto.Dimension) -> int | str | None:
    if dim.HasField("dim_value"):
        return dim.dim_value if dim.dim_value >= 0 else None
    return None if dim.dim_param.lower() in _NO_NAMES else dim.dim_param


def _pinned(name: str, given: Any, dtype: DataType, shape: Sequence[Any] | None) -> torch.Tensor:
    """A copy of the value for an input, which must fit its type and shape."""
    try:
        data = as_torch(given).cpu()
    except (TypeError, ValueError, NotImplementedError):
        raise InputError(f"constants= gives {name!r} as {given!r}; give a number, an array or a tensor") from None
    converted = data.to(dtype.torch, copy=True)
    if not dtype.is_float and not torch.equal(converted.double(), data.double()):
        raise InputError(f"the input {name!r} is {dtype}, which cannot hold the value that constants= gives it")
    if shape is None:
        return converted
    if data.numel() == 1:
        converted = converted.reshape((1,) * len(shape))
    fixed = (k == n for k, n in zip(converted.shape, named_shape(name, shape)) if isinstance(n, int))
    if converted.ndim != len(shape) or not all(fixed):
        raise ShapeError(f"the input {name!r} has the shape {list(shape)}, but constants= gives {list(data.shape)}")
    return converted


def _some(names: Sequence[Any]) -> str:
    return str(list(names)) if len(names) <= 20 else f"{list(names[:20])} and {len(names) - 20} more"
