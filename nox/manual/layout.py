"""Gives the tensors of a user's graph their places and sizes: `plan_memory` and `resolve_symbols`."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch

from nox import symbolic as S
from nox.codegen.lower import parameter_buffers
from nox.codegen.target import Options
from nox.compiler.compile import aliases, plan
from nox.compiler.interface import signature_of
from nox.compiler.job import Job
from nox.compiler.passes import run_passes
from nox.compiler.pipeline import plan_memory as plan_versions
from nox.errors import DeviceError, DomainError, InputError, ModelError, ShapeError
from nox.graph.freeze import freeze, freeze_subgraph
from nox.graph.graph import Graph
from nox.graph.tensor import Tensor
from nox.ir.data_sizes import has_natural_bound
from nox.ir.graph import Value
from nox.memory.units import aligned
from nox.module.module import HIDDEN_STATE_PREFIX
from nox.runtime import storage
from nox.runtime.signature import Signature, TensorSpec
from nox.symbolic.domain import Point
from nox.utils.devices import device_name

Role = Literal["input", "state", "output"]

_signatures: weakref.WeakKeyDictionary[Graph, tuple[int, Signature]] = weakref.WeakKeyDictionary()


@dataclass(frozen=True, eq=False)
class PlacedTensor:
    """The place of an input, a state or an output, with room for its largest shape."""

    role: Role
    tensor: Tensor
    spec: TensorSpec
    offset_bytes: int


class Layout(dict[str, int]):
    """The offsets in bytes of a graph's inputs, state and outputs, by tensor id. They lie behind the module's arena."""

    def __init__(self, graph: Graph, options: Mapping[str, Any]) -> None:
        self.graph, self.options, self.revision = graph, options, graph.revision
        self.plan = plan(graph, **options)
        self.total_bytes = dict(self.plan.arena_bytes)
        self.slots: list[PlacedTensor] = []
        self._aliases = aliases(graph)
        state_capacity = {b.name: b.size_bytes for b in parameter_buffers(freeze(graph)) if b.kind == "state"}
        for role, tensor, spec, value in _ports(graph):
            if not all(map(has_natural_bound, value.shape)):
                raise DomainError(f"data alone decides the size of the {role} {spec}; pass max_data_dim to the Graph")
            spec = replace(spec, device=device_name(options.get("device") or spec.device))
            offset = aligned(self.total_bytes.get(spec.device, 0))
            size = graph.domain.maximum(state_capacity[spec.name]) if role == "state" else _max_bytes(graph, value)
            self.total_bytes[spec.device] = offset + aligned(size)
            self.slots.append(PlacedTensor(role, tensor, spec, offset))
        super().__init__(self._offsets())

    @property
    def is_intact(self) -> bool:
        return self == self._offsets()

    def require_current(self) -> None:
        if self.graph.revision != self.revision:
            raise ModelError(f"{self.graph.name!r} has changed since it was planned; plan_memory and initialize again")

    def in_role(self, role: Role) -> list[PlacedTensor]:
        return [slot for slot in self.slots if slot.role == role]

    def find(self, key: Tensor | str) -> PlacedTensor | None:
        """The slot of a tensor, of the output that it became, or else of its name."""
        name = key
        if isinstance(key, Tensor):
            same = [slot for slot in self.slots if slot.tensor is key]
            if same or key.graph is None or key.graph.root is not self.graph:
                return next(iter(same), None)
            outputs = zip(self.in_role("output"), self.graph.output_values)
            if became := next((slot for slot, value in outputs if value is key.value), None):
                return became
            if key.graph is not self.graph:  # a subgraph has names of its own
                return None
            name = key.name
        names = (name, self._aliases.get(str(name)))
        return next((slot for slot in self.slots if slot.tensor.name in names or slot.spec.name in names), None)

    def _offsets(self) -> dict[str, int]:
        """If an output has the name of an input or a state, the name means the input or the state."""
        offsets: dict[str, int] = {}
        for slot in self.slots:
            offsets.setdefault(slot.tensor.id, slot.offset_bytes)
        return offsets


def plan_memory(graph: Graph, options: Mapping[str, Any]) -> tuple[dict[str, torch.Tensor], Layout]:
    """Allocates a buffer for each device, and sets the `offset` of each tensor that has storage of its own."""
    layout = Layout(graph, options)
    for device in layout.total_bytes:
        try:
            storage.require_present(device)
        except DeviceError:
            raise DeviceError(
                f"{graph.name!r} needs a buffer on {device!r}, which this machine lacks; "
                "use plan_memory(device='cpu') to run here, or nox.plan(graph) to see the sizes"
            ) from None
    buffers = {device: storage.allocate(size, device, "the buffer") for device, size in layout.total_bytes.items()}

    ops = [op for part in graph.walk() for op in part.ops]
    names = {op.name for op in ops}
    # A buffer is named after the op that fills it, with a number if the op has several. The op's result comes last.
    last = {b.name if b.name in names else b.name.rpartition("_")[0]: b for b in layout.plan.buffers}
    for op in ops:
        buffer = last.get(op.name) if len(op.outputs) == 1 else None
        for tensor in op.outputs:
            tensor.offset = buffer.offset if buffer and buffer.max_bytes == tensor.max_size else None
    for tensor in graph.tensors:
        if slot := layout.find(tensor):
            tensor.offset = slot.offset_bytes
        elif tensor.is_declared:
            tensor.offset = None
    for slot in reversed(layout.slots):
        slot.tensor.offset = slot.offset_bytes
    return buffers, layout


def workspace_bytes(graph: Graph, options: Mapping[str, Any]) -> int:
    """What a subgraph needs on its own, on all devices together: its intermediates and the results that it computes."""
    settings = Options(**{name: x for name, x in options.items() if name not in ("gears", "threads")})
    job = Job.of(freeze_subgraph(graph), settings, signature=Signature((), (), (), {}, ()))
    body = job.function.body
    computed = {value for value in body.results if value not in body.params and not value.is_literal}
    total = sum(aligned(_max_bytes(graph, value)) for value in computed)
    return total + sum(plan_versions(job, run_passes(job)).plan.arena_bytes.values()) if job.targets else total


def resolve(graph: Graph, shapes: Mapping[Any, Sequence[int]]) -> Point:
    """Binds the symbols in the given tensors' shapes. The other symbols keep the values that they had."""
    ports = [(tensor, spec) for role, tensor, spec, _ in _ports(graph) if role != "output"]
    given = [(_spec_of(graph, ports, key), _as_shape(key, shape)) for key, shape in shapes.items()]
    decided = S.symbols(*(dim for spec, _ in given for dim in spec.dims))
    bound = {sym: n for sym, n in _signature(graph).bind(given, {}).items() if sym in decided or sym.lo == sym.hi}
    graph.dim_values.update(bound)
    for tensor, spec in ports:  # a tensor may belong to several graphs, so it stores its own shape
        if S.symbols(*spec.dims) & decided and S.symbols(*spec.dims) <= graph.dim_values.keys():
            tensor.concrete_shape = tuple(S.evaluate(dim, graph.dim_values) for dim in spec.dims)
    for tensor in graph.outputs:
        if not tensor.is_declared:
            tensor.concrete_shape = None  # what the last run found no longer holds
    return graph.symbol_map


def _spec_of(graph: Graph, ports: Sequence[tuple[Tensor, TensorSpec]], key: Any) -> TensorSpec:
    name = getattr(key, "name", key)
    by_name = [spec for tensor, spec in ports if name == tensor.name] or [s for _, s in ports if name == s.name]
    if by_name:
        return by_name[0]
    if isinstance(name, str) and name in graph.tensors and graph.tensors[name].is_declared:  # a constant
        value = graph.declare(graph.tensors[name])
        return TensorSpec(name, value.shape, value.dtype, value.device)
    raise InputError(f"{name!r} is no input or state of {graph.name!r}, which has {[t.id for t, _ in ports]}")


def _as_shape(key: Any, shape: Sequence[int]) -> tuple[int, ...]:
    try:
        return tuple(map(operator.index, shape))
    except TypeError:
        raise ShapeError(f"the shape for {getattr(key, 'name', key)!r} must be a tuple of ints: {shape!r}") from None


def _signature(graph: Graph) -> Signature:
    if graph not in _signatures or _signatures[graph][0] != graph.revision:
        signature = signature_of(freeze(graph))
        _signatures[graph] = graph.revision, signature
    return _signatures[graph][1]


def _ports(graph: Graph) -> Iterator[tuple[Role, Tensor, TensorSpec, Value]]:
    signature = _signature(graph)
    for tensor, spec in zip(graph.inputs, signature.inputs):
        yield "input", tensor, spec, graph.declare(tensor)
    for tensor, spec in zip(graph.state_tensors.values(), signature.state):
        if not spec.name.startswith(HIDDEN_STATE_PREFIX):
            yield "state", tensor, spec, graph.declare(tensor)
    for tensor, spec, value in zip(graph.outputs, signature.outputs, graph.output_values):
        yield "output", tensor, spec, value


def _max_bytes(graph: Graph, value: Value) -> int:
    return graph.domain.maximum(value.type.numel) * value.dtype.itemsize
