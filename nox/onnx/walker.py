"""Walks the nodes of a graph, a subgraph or a function, and builds each into the open `Graph`."""

from __future__ import annotations

import functools
import inspect
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from onnx import AttributeProto, NodeProto

from nox import limits
from nox.errors import ModelError, NoxError, UnsupportedError
from nox.graph import scope
from nox.graph.custom_op import Op
from nox.graph.graph import Graph
from nox.graph.importing import blame, root_constant
from nox.graph.tensor import Tensor
from nox.onnx import narrow, values
from nox.onnx.definitions import Definitions, ONNXFunction, Opsets, default_attributes, is_outdated, schema_of
from nox.onnx.old_opsets import OLDEST_OPSET, converted
from nox.onnx.operator import OPERATORS, ONNXNode
from nox.onnx.structure import ONNXBody, ONNXStep
from nox.onnx.subgraph import Continuation, Divergence, MalformedNodeError, Subgraph
from nox.onnx.tensors import TensorReader

MAX_FORKS = 256
"""How often an import may try to build the rest of a graph once for each branch of an If."""

_AS_FLOAT = {AttributeProto.INT: AttributeProto.FLOAT, AttributeProto.INTS: AttributeProto.FLOATS}
"""`onnx.helper` types an attribute by its Python value, so a model may have `alpha=2` where a float is meant."""


@dataclass
class NameScope:
    """The names of one graph or function while it is being built."""

    body: ONNXBody
    opsets: Opsets
    values: dict[str, Any]
    parent: NameScope | None = None  # the enclosing graph, whose names are visible
    arguments: Mapping[str, AttributeProto] = field(default_factory=dict)  # of the function that this is part of
    callers: tuple[ONNXBody, ...] = ()
    ends_model: bool = True  # walking it to its end, and what follows it, gives the model's outputs
    constants: dict[str, Tensor] = field(default_factory=dict)  # the initializers that have been read


class ONNXWalker:
    """Builds one model into `graph`."""

    def __init__(
        self, graph: Graph, device: str, body: ONNXBody, definitions: Definitions, reader: TensorReader
    ) -> None:
        self._graph, self._device, self._definitions, self._reader = graph, device, definitions, reader
        self._root = self._frame = NameScope(body, definitions.opsets, {})
        self._forks = 0
        self._state: list[Tensor] = []
        self._names: dict[ONNXStep, str] = {}  # a step that is built again, on trial or for each branch, keeps its name

    def run(self, inputs: Mapping[str, Tensor], state: Collection[str]) -> list[Any]:
        """The values of the model's outputs. `state` names the inputs that become state."""
        self._state = [x for name, x in inputs.items() if name in state]
        self._root.values.update(inputs)
        return self._walk(self._root)

    def find(self, name: str) -> Any:
        """The value of a name, as the node that is being built sees it."""
        return self._find(self._frame, name)

    def _find(self, frame: NameScope | None, name: str) -> Any:
        while frame:
            if name in frame.values:
                return frame.values[name]
            if name in frame.body.initializers:
                if name not in frame.constants:
                    proto = frame.body.initializers[name]
                    constant = root_constant(self._graph, self._reader.tensor(proto), self._device, name)
                    frame.constants[name] = narrow.with_bits(constant, narrow.bits_of_proto(proto))
                    if frame.body is self._root.body:
                        self._graph.register(frame.constants[name])
                return frame.constants[name]
            frame = frame.parent
        raise ModelError(f"the model uses {name!r}, which is no input, initializer or result of a node")

    def _walk(self, frame: NameScope, start: int = 0, then: Continuation | None = None) -> list[Any]:
        """Builds the steps from `start` on. Returns the body's outputs, or what `then` makes of them."""
        steps = frame.body.steps
        for position in range(start, len(steps)):
            try:
                self._assign(frame, steps[position], self._build(frame, steps[position]))
            except Divergence as divergence:
                return self._fork(frame, position, then, divergence)
        outputs = [self._find(frame, name) if name else None for name in frame.body.outputs]
        return then(outputs) if then else outputs

    def _fork(self, frame: NameScope, position: int, then: Continuation | None, cause: Divergence) -> list[Any]:
        """Builds a step again, this time with all that follows it inside each of its branches."""
        self._forks += 1
        if self._forks > MAX_FORKS:
            raise UnsupportedError(f"the model has too many branches that nox must keep apart; the last is {cause}")
        step = frame.body.steps[position]

        def rest(results: list[Any]) -> list[Any]:
            copy = replace(frame, values=dict(frame.values))
            self._assign(copy, step, results)
            return self._walk(copy, position + 1, then)

        return self._build(frame, step, rest)

    def _assign(self, frame: NameScope, step: ONNXStep, results: Sequence[Any]) -> None:
        for i, name in enumerate(step.outputs):
            if name and i < len(results) and results[i] is not None:
                frame.values[name] = results[i]
            elif name in frame.body.used:
                raise UnsupportedError(f"{step} asks for output {i}, {name!r}, which nox does not compute")

    def _build(self, frame: NameScope, step: ONNXStep, rest: Continuation | None = None) -> list[Any]:
        """Builds a step as one op. Returns its results, or what `rest` makes of them."""
        if self._definitions.lack(step, frame.opsets):
            raise self._definitions.refusal(self._root.body, step, frame.opsets)
        graph = scope.current()
        inputs = [self._find(frame, name) if name else None for name in step.inputs]
        is_part = graph.is_recording  # of a function's body, which as a whole is the op
        if not is_part and step not in self._names:
            self._names[step] = graph.unique_name(step.proto.name or step.proto.op_type)
        name = graph.builder.context.origin[0] if is_part else self._names[step]
        op = Op(values.tensors_in(inputs), name, 0)
        op.type = step.proto.op_type
        with _blaming(step, name), graph.record(op):
            results = self._apply(frame, step, op, inputs, rest)
            if not is_part:
                names = [None] * len(results) if rest else step.outputs
                results = [_own(result, name) for result, name in zip(results, names)]
                op.outputs = values.tensors_in([result for result, name in zip(results, names) if name != ""])
        return results

    def _apply(
        self, frame: NameScope, step: ONNXStep, op: Op, inputs: list[Any], rest: Continuation | None
    ) -> list[Any]:
        proto = _with_arguments(step.proto, frame.arguments)
        if custom := self._definitions.users(step):
            self._frame = frame
            made = custom(proto)
            results = _listed(tuple(made) if isinstance(made, list) and len(made) == len(step.outputs) else made)
            plain = int | float | np.ndarray | np.generic | torch.Tensor
            return [Tensor.of(scope.current().value_of(x)) if isinstance(x, plain) else x for x in results]
        if function := self._definitions.local(step):
            return self._call(frame, function, proto, inputs, rest)
        opset = frame.opsets.get(step.domain, 1)
        schema = schema_of(step.domain, proto.op_type, opset)
        if schema:
            _check_signature(step, proto, schema)
        if is_outdated(step.domain, proto.op_type, opset):
            function = ONNXFunction(converted(step, proto, opset, inputs), {"": OLDEST_OPSET}, {})
            return self._call(frame, function, proto, inputs, rest)
        operator = OPERATORS.get((step.domain, proto.op_type))
        if operator is None:
            _warn_of_ignored_attributes(step, proto, schema, opset, ())
            function = self._definitions.standard(schema, proto, opset, list(map(values.type_proto, inputs)))
            return self._call(frame, function, proto, inputs, rest)
        given = default_attributes(schema) | {each.name: each for each in proto.attribute}
        attributes = {name: self._reader.attribute(each) for name, each in given.items() if name not in step.bodies}
        op.attributes = {name: each for name, each in attributes.items() if not _is_data(each)}
        for name, body in step.bodies.items():
            attributes[name] = Subgraph(body, functools.partial(self._enter, frame, body, rest), op)
        wanted, used = tuple(map(bool, step.outputs)), tuple(name in frame.body.used for name in step.outputs)
        stateful = tuple(any(x is state for state in self._state) for x in inputs)
        node = ONNXNode(
            proto.op_type, op.name, opset, attributes, wanted, self._device, op, rest, frame.ends_model, used, stateful
        )
        while inputs and inputs[-1] is None:
            inputs.pop()
        bits = narrow.passed_on(proto.op_type, inputs) or ("value" in given and narrow.bits_of_proto(given["value"].t))
        results = _listed(operator(node, *inputs, *[None] * (_arity(operator) - len(inputs))))
        _warn_of_ignored_attributes(step, proto, schema, opset, node.asked)
        return [narrow.with_bits(result, bits) for result in results] if bits else results

    def _enter(
        self,
        outer: NameScope,
        body: ONNXBody,
        rest: Continuation | None,
        inputs: Sequence[Any],
        then: Continuation | None,
    ) -> list[Any]:
        given, ends_model = dict(zip(body.inputs, inputs)), outer.ends_model and rest is not None and then is rest
        frame = NameScope(body, outer.opsets, given, outer, outer.arguments, outer.callers, ends_model)
        results = self._walk(frame, 0, then)
        if then is None:
            narrow.passed_on("a subgraph's output", results)
        return results

    def _call(
        self, caller: NameScope, function: ONNXFunction, proto: NodeProto, inputs: list[Any], then: Continuation | None
    ) -> list[Any]:
        body = function.body
        if body in caller.callers:
            raise ModelError(f"the function {proto.op_type!r} calls itself, which ONNX does not allow")
        if len(inputs) > len(body.inputs):
            raise ModelError(f"{proto.op_type} takes {len(body.inputs)} inputs, but {proto.name!r} gives {len(inputs)}")
        given = dict.fromkeys(body.inputs) | dict(zip(body.inputs, inputs))
        arguments = {**function.defaults, **{each.name: each for each in proto.attribute}}
        callers, ends_model = (*caller.callers, body), caller.ends_model and then is not None
        return self._walk(NameScope(body, function.opsets, given, None, arguments, callers, ends_model), 0, then)


def _is_data(attribute: Any) -> bool:
    """Weights, which an op does not keep among its settings."""
    return isinstance(attribute, torch.Tensor) or (isinstance(attribute, list) and len(attribute) > 2 * limits.MAX_RANK)


def _own(result: Any, name: str | None) -> Any:
    """New handles on a result, which may be one of the node's own inputs. Only a tensor takes the model's name."""
    graph, name = scope.current(), name if isinstance(result, Tensor) else None
    handles = (Tensor.of(graph.value_of(each), name or "") for each in values.tensors_in(result))
    return narrow.with_bits(values.rebuilt(result, handles), narrow.bits_of(result))


@contextmanager
def _blaming(step: ONNXStep, name: str) -> Iterator[None]:
    """Makes every failure a NoxError that names a node."""
    try:
        yield
    except NoxError as error:
        blame(error, name)
        raise
    except MemoryError:
        raise
    except RecursionError:
        raise UnsupportedError(f"{name}: the model's branches and functions nest too deeply") from None
    except Exception as error:
        problem = f"{type(error).__name__}: {error}"
        raise MalformedNodeError(f"{name}: the inputs or attributes of {step} do not fit it ({problem})") from error


def _check_signature(step: ONNXStep, proto: NodeProto, schema: Any) -> None:
    for each in proto.attribute:
        expected = _attribute_types(schema).get(each.name, each.type)
        if each.type != expected and _AS_FLOAT.get(each.type) != expected:
            found, wanted = (AttributeProto.AttributeType.Name(kind) for kind in (each.type, expected))
            raise ModelError(f"the attribute {each.name!r} of {step} is of the type {found}, but must be {wanted}")
    if len(step.inputs) > schema.max_input:
        raise ModelError(f"{step} has {len(step.inputs)} inputs, but takes at most {schema.max_input}")
    for i, name in _required_inputs(schema):
        if i >= len(step.inputs) or not step.inputs[i]:
            raise ModelError(f"{step} lacks its input {i}, {name!r}")


def _warn_of_ignored_attributes(
    step: ONNXStep, proto: NodeProto, schema: Any, opset: int, used: Collection[str]
) -> None:
    """Most are harmless, but some matter: a Clip that was relabelled as a newer opset would lose its limits."""
    for name in (each.name for each in proto.attribute) if schema else ():
        if name not in _attribute_types(schema) and name not in used and not name.startswith("_"):
            warnings.warn(
                f"nox ignores the attribute {name!r} of {step}, which in opset {opset} takes "
                f"{list(_attribute_types(schema))}; if it matters, correct the node or the model's opset",
                stacklevel=2,
            )


@functools.cache
def _attribute_types(schema: Any) -> dict[str, Any]:
    return {name: int(each.type) for name, each in schema.attributes.items()}


@functools.cache
def _required_inputs(schema: Any) -> list[tuple[int, str]]:
    single = schema.FormalParameterOption.Single
    return [(i, each.name) for i, each in enumerate(schema.inputs) if each.option == single]


def _with_arguments(node: NodeProto, arguments: Mapping[str, AttributeProto]) -> NodeProto:
    """The node, with the calling node's attributes in place of references to them."""
    if not any(each.ref_attr_name for each in node.attribute):
        return node
    resolved = NodeProto(name=node.name, op_type=node.op_type, domain=node.domain, input=node.input, output=node.output)
    for each in node.attribute:
        source = arguments.get(each.ref_attr_name) if each.ref_attr_name else each
        if source is not None:
            resolved.attribute.append(source)
            resolved.attribute[-1].name = each.name
    return resolved


@functools.cache
def _arity(operator: Callable[..., Any]) -> int:
    """How many inputs an operator's function must be given."""
    parameters = inspect.signature(operator).parameters.values()
    return sum(each.default is each.empty and each.kind < each.VAR_POSITIONAL for each in parameters) - 1


def _listed(results: Any) -> list[Any]:
    return list(results) if isinstance(results, tuple) else [results]
