"""What defines each operator: the user's function, the model's own, one of nox's, or the standard's function body."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import onnx
from onnx import AttributeProto, FunctionProto, NodeProto, OperatorSetIdProto, TypeProto
from onnx.defs import OpSchema

import nox.onnx.operators  # noqa: F401  (registers them)
from nox import limits
from nox.errors import UnsupportedError
from nox.onnx.old_opsets import OLDEST_OPSET
from nox.onnx.operator import OPERATORS
from nox.onnx.structure import ONNXBody, ONNXStep, read_function, standard_domain
from nox.utils.named import counted

Opsets = Mapping[str, int]


@dataclass(frozen=True)
class ONNXFunction:
    """An operator that is defined by other operators."""

    body: ONNXBody
    opsets: Opsets
    defaults: Mapping[str, AttributeProto]


def read_opsets(imports: Iterable[OperatorSetIdProto]) -> dict[str, int]:
    return {standard_domain(each.domain): each.version for each in imports}


@functools.cache
def schema_of(domain: str, op_type: str, opset: int) -> OpSchema | None:
    """The standard's definition, or its first one: optimisers use some operators before the opset that brings them."""
    if not onnx.defs.has(op_type, domain):
        return None
    while not onnx.defs.has(op_type, opset, domain):
        opset += 1
    return onnx.defs.get_schema(op_type, opset, domain)


def is_outdated(domain: str, op_type: str, opset: int) -> bool:
    """Whether the operator changed between this opset and the oldest that nox's own are written for."""
    if domain or opset >= OLDEST_OPSET:
        return False
    old, new = (schema_of(domain, op_type, each) for each in (opset, OLDEST_OPSET))
    return bool(old and new and old.since_version != new.since_version)


@functools.cache
def default_attributes(schema: OpSchema | None) -> dict[str, AttributeProto]:
    attributes = schema.attributes.items() if schema else ()
    return {name: each.default_value for name, each in attributes if each.default_value.type}


class Definitions:
    """The operators that one model can use."""

    def __init__(self, model: onnx.ModelProto, op_map: Mapping[str, Callable[[NodeProto], Any]]) -> None:
        self.opsets = read_opsets(model.opset_import)
        self._op_map = op_map
        self._local = {(standard_domain(f.domain), f.name, f.overload): f for f in model.functions}
        self._functions: dict[Any, ONNXFunction] = {}

    def users(self, step: ONNXStep) -> Callable[[NodeProto], Any] | None:
        """The entry of `op_map`."""
        return self._op_map.get(f"{step.domain}.{step.proto.op_type}") or self._op_map.get(step.proto.op_type)

    def local(self, step: ONNXStep) -> ONNXFunction | None:
        """The model's own function."""
        key, wanted = (step.domain, step.proto.op_type, step.proto.overload), tuple(map(bool, step.outputs))
        if key in self._local and (key, wanted) not in self._functions:
            proto = self._local[key]
            opsets, defaults = self.opsets | read_opsets(proto.opset_import), {a.name: a for a in proto.attribute_proto}
            self._functions[key, wanted] = ONNXFunction(read_function(proto, wanted), opsets, defaults)
        return self._functions.get((key, wanted))

    def standard(self, schema: Any, node: NodeProto, opset: int, types: Sequence[TypeProto]) -> ONNXFunction:
        """The standard's function body, which may depend on the node's attributes and on its inputs' types."""
        known = schema.function_opset_versions or schema.context_dependent_function_opset_versions
        version = max((each for each in known if each <= opset), default=min(known))
        if schema.function_opset_versions:
            data = schema.get_function_with_opset_version(version)
        else:
            context = node.SerializeToString(), [each.SerializeToString() for each in types]
            data = schema.get_context_dependent_function_with_opset_version(version, *context)
        if not data:
            raise UnsupportedError(f"the standard does not define {node.op_type} for these attributes and types")
        wanted = tuple(map(bool, node.output))
        if (data, wanted) not in self._functions:
            proto = FunctionProto.FromString(data)
            opsets = {"": version} | read_opsets(proto.opset_import)
            self._functions[data, wanted] = ONNXFunction(
                read_function(proto, wanted), opsets, default_attributes(schema)
            )
        return self._functions[data, wanted]

    def lack(self, step: ONNXStep, opsets: Opsets) -> str | None:
        """What to call the step's operator if nothing defines it."""
        if self.users(step) or self.local(step):
            return None
        return _lack(step.domain, step.proto.op_type, opsets.get(step.domain, 1))

    def refusal(self, body: ONNXBody, first: ONNXStep, opsets: Opsets) -> UnsupportedError:
        """The error for `first`, which also lists every other operator of the model that nothing defines."""
        found = [(name, step) for step, used in self.steps(body) if (name := self.lack(step, used))]
        if all(step is not first for _, step in found):
            found.append((str(self.lack(first, opsets)), first))
        examples = dict(reversed(found))
        lines = [
            f"  {name}: {counted(count, 'node')}, such as {examples[name].label!r}"
            for name, count in Counter(name for name, _ in found).most_common()
        ]
        way_out = "define them in the op_map of an ONNXLoader, or stop before them with outputs=[...]"
        return UnsupportedError("\n".join(["the model uses operators that nox lacks:", *lines, way_out]))

    def steps(self, body: ONNXBody) -> Iterator[tuple[ONNXStep, Opsets]]:
        """The steps of a model at every depth, with those of the functions that it calls once each."""
        pending: list[tuple[ONNXBody, Opsets]] = [(body, self.opsets)]
        seen = {body}
        for current, opsets in pending:
            for step in current.walk():
                yield step, opsets
                if not self.users(step) and (function := self.local(step)) and function.body not in seen:
                    seen.add(function.body)
                    pending.append((function.body, function.opsets))

    def require_within_limits(self, model: ONNXBody) -> None:
        """Measures the model as if its functions were expanded, which they may be exponentially."""
        sizes: dict[ONNXBody, tuple[int, int]] = {}

        def measure(body: ONNXBody, depth: int) -> tuple[int, int]:
            """The nodes in a body, and the levels below it."""
            limits.require_nesting(depth)
            if body not in sizes:
                sizes[body] = nodes, levels = 0, 0  # a function that calls itself is refused when it is built
                for step in body.steps:
                    function = None if self.users(step) else self.local(step)
                    nodes += not (function and function.body.steps)
                    for inner in [*step.bodies.values(), *([function.body] if function else [])]:
                        count, below = measure(inner, depth + 1)
                        nodes, levels = nodes + count, max(levels, below + 1)
                sizes[body] = nodes, levels
            return sizes[body]

        nodes, levels = measure(model, 0)
        limits.require_nodes(nodes)
        limits.require_nesting(levels)


def _lack(domain: str, op_type: str, opset: int) -> str | None:
    schema: Any = schema_of(domain, op_type, opset)
    if (domain, op_type) in OPERATORS or (schema and (schema.has_function or schema.has_context_dependent_function)):
        return None
    return f"{domain}.{op_type}" if domain else op_type
