"""The manual memory API: the caller holds the buffers, and inputs, outputs and state have fixed places in them."""

from __future__ import annotations

import math
import threading
import weakref
from collections.abc import Mapping
from typing import Any

import torch

from nox.compiler.compile import compile
from nox.errors import InputError, ModelError
from nox.graph.graph import Graph
from nox.graph.tensor import Tensor
from nox.manual.layout import Layout, PlacedTensor, resolve
from nox.module.module import Module
from nox.runtime import storage
from nox.runtime.arguments import as_tensor, overlap
from nox.runtime.results import Outputs
from nox.runtime.signature import channels_last_order

_HOW_TO_START = "call initialize(*graph.plan_memory()) first"


class MemoryManager:
    """Runs graphs in buffers of the caller's, with the plan and the generated code that `nox.compile` makes.

    A tensor is given as itself or by name. One manager serves any number of graphs, and keeps none of them alive.
    """

    def __init__(self) -> None:
        self._graphs: weakref.WeakKeyDictionary[Graph, None] = weakref.WeakKeyDictionary()  # the newest comes last
        self._lock = threading.RLock()

    def initialize(self, buffers: Mapping[str, torch.Tensor], offsets: Mapping[str, int]) -> None:
        """Adopts what `graph.plan_memory()` gave, or other buffers at least as large, and compiles the graph.

        State starts at zero, and inputs that were set stay set. A graph that had these buffers before loses them.
        """
        if not isinstance(offsets, Layout) or not offsets.is_intact:
            raise InputError("offsets must be the very object that graph.plan_memory() gave, unchanged")
        graph = offsets.graph
        offsets.require_current()
        with self._lock:
            new = Residence(offsets, buffers)
            if old := graph.residences.get(self):
                new.take_inputs_of(old)
            for other in list(self._graphs):
                if other is graph or other.residences[self].overlaps(new):
                    self.release(other)
            graph.residences[self], graph.memory_manager, self._graphs[graph] = new, self, None

    def release(self, graph: Graph | None = None) -> None:
        """Releases the buffers of one graph, or of all."""
        with self._lock:
            for each in [each for each in self._graphs if graph in (None, each)]:
                del self._graphs[each], each.residences[self]
                each.memory_manager = next(reversed(each.residences), None)

    def set_tensor(self, tensor: Tensor | str, value: Any) -> None:
        """Copies a value into an input or a state, and resolves the symbols in its shape."""
        with self._lock:
            for home, slot in self._find(tensor):
                if slot.role == "output":
                    raise InputError(f"{slot.tensor.name!r} is an output, so it cannot be set; see share_tensor")
                home.store(slot, home.accept(slot, value))

    def share_tensor(self, tensor: Tensor | str, value: Any) -> None:
        """Binds a tensor or an array of the caller's with no copy: each run reads it, or for an output fills it."""
        with self._lock:
            for home, slot in self._find(tensor):
                if slot.role == "state":
                    raise InputError(f"the state {slot.spec.name!r} lives in the buffers; copy it in with set_tensor")
                home.share(slot, value)

    def get_tensor(self, tensor: Tensor | str) -> torch.Tensor:
        """A copy of an input, of a state, or of an output of the last run."""
        with self._lock:
            home, slot = self._find(tensor)[0]
            return home.read(slot)

    def execute(self, graph: Graph, inputs: Mapping[Any, Any] | None = None, **compile_options: Any) -> Outputs:
        """Runs a graph, as `execute_graph` does. `inputs` count as set once the run has succeeded."""
        if not isinstance(inputs, Mapping | None):
            raise InputError(f"input_tensors is a {type(inputs).__name__}; give a dict of the inputs to set, by name")
        with self._lock:
            return self._home(graph).run(inputs or {}, compile_options)

    def reset_state(self, graph: Graph, /, **dims: int) -> None:
        """Zeroes a graph's state, as `Module.reset_state` does."""
        with self._lock:
            self._home(graph).reset_state(dims)

    def module(self, graph: Graph) -> Module:
        """The compiled module behind a graph, for its `source`, `plan` and `stats`."""
        return self._home(graph).module

    def _home(self, graph: Graph) -> Residence:
        if self not in graph.residences:
            raise ModelError(f"this memory manager has no buffers for {graph.name!r}; {_HOW_TO_START}")
        return graph.residences[self]

    def _find(self, tensor: Tensor | str) -> list[tuple[Residence, PlacedTensor]]:
        """A tensor may serve several graphs, newest first. A name means the newest graph that has it."""
        homes = [graph.residences[self] for graph in reversed(list(self._graphs))]
        found = [(home, slot) for home in homes if (slot := home.layout.find(tensor))]
        if found:
            return found[:1] if isinstance(tensor, str) else found
        name, graph = getattr(tensor, "name", tensor), getattr(tensor, "graph", None)
        if not homes:
            raise ModelError(f"this memory manager has no buffers for {name!r}; {_HOW_TO_START}")
        layout = (self._home(graph.root) if graph else homes[0]).layout
        layout.require_current()
        raise InputError(
            f"{name!r} is no input, output or state of {layout.graph.name!r}, which has {list(layout)}; "
            "to read an intermediate, add_output it before planning"
        )


class Residence:
    """One graph in one set of buffers. Values stay in the buffers between runs, so any module of it can run."""

    def __init__(self, layout: Layout, buffers: Mapping[str, torch.Tensor]) -> None:
        if not isinstance(buffers, Mapping) or not layout.total_bytes.keys() <= buffers.keys():
            raise InputError(f"buffers must be a dict with a uint8 tensor for each of {list(layout.total_bytes)}")
        self.layout = layout
        self._buffers = {name: storage.adopt(buffers[name], size, name) for name, size in layout.total_bytes.items()}
        arenas = {device: self._buffers[device] for device in layout.plan.arena_bytes}
        self.module = compile(layout.graph, arena=arenas, **layout.options)
        self._modules = {_key(layout.options): self.module}
        self._values: dict[PlacedTensor, torch.Tensor] = {}  # views of the buffers, or of a shared output
        self._shared: dict[PlacedTensor, Any] = {}
        self._preset: Mapping[str, int] = {}

    def accept(self, slot: PlacedTensor, value: Any) -> torch.Tensor:
        """Checks a value against its own tensor only: the other inputs may be about to change their dims too."""
        tensor = as_tensor(slot.spec, value, slot.role)
        resolve(self.layout.graph, {slot.tensor: tensor.shape})
        return tensor

    def store(self, slot: PlacedTensor, value: torch.Tensor) -> None:
        spec = slot.spec
        data = self._buffers[spec.device][slot.offset_bytes :][: math.prod(value.shape) * spec.dtype.itemsize]
        view = storage.typed(data, spec.dtype.torch)
        view = view.view(channels_last_order(value.shape)).movedim(-1, 1) if spec.channels_last else view
        with torch.inference_mode():
            self._values[slot] = view.view(value.shape).copy_(value)
        self._shared.pop(slot, None)

    def share(self, slot: PlacedTensor, value: Any) -> None:
        if slot.role == "input":
            self.accept(slot, value)
        else:
            as_tensor(slot.spec, value, slot.role)
        self._shared[slot] = value
        self._values.pop(slot, None)

    def read(self, slot: PlacedTensor) -> torch.Tensor:
        if slot in self._values:
            return self._values[slot].clone()
        if slot.role == "input" and slot in self._shared:
            return as_tensor(slot.spec, self._shared[slot]).clone()
        if slot.role == "state":
            fresh, shape = self.module.state[slot.spec.name], slot.tensor.concrete_shape
            return (
                fresh if shape is None or slot.spec.name in self.layout.graph.initial_state else fresh.new_zeros(shape)
            )
        way_out = "call set_tensor" if slot.role == "input" else "call execute_graph"
        raise InputError(f"the {slot.role} {slot.spec.name!r} has no value yet; {way_out} first")

    def run(self, given: Mapping[Any, Any], options: Mapping[str, Any]) -> Outputs:
        self.layout.require_current()
        module, slots = self._module_for({**self.layout.options, **options}), self.layout.in_role
        named = {getattr(key, "name", key): value for key, value in given.items()}
        held = {**self._values, **self._shared}
        inputs = {slot.spec.name: held[slot] for slot in slots("input") if slot in held} | named
        if unset := [slot.spec.name for slot in slots("input") if slot.spec.name not in inputs]:
            raise InputError(f"the inputs {unset} are not set; call set_tensor, or pass them in input_tensors")
        module.state = {slot.spec.name: held[slot] for slot in slots("state") if slot in held}
        filled = {slot: as_tensor(slot.spec, held[slot], "output") for slot in slots("output") if slot in self._shared}
        arrived = {s: as_tensor(s.spec, inputs[s.spec.name]) for s in slots("input")}
        # A shared output may overwrite a tensor that was given as an input.
        newly_set = {
            slot: value.clone() if any(overlap(value, each) for each in filled.values()) else value
            for slot, value in arrived.items()
            if slot.spec.name in named
        }
        results = module.run(inputs, {slot.spec.name: held[slot] for slot in filled})

        state = {slot: module.state[slot.spec.name] for slot in slots("state")}
        resolve(self.layout.graph, {slot.tensor: value.shape for slot, value in arrived.items()})
        for slot, value in (newly_set | state).items():
            self.store(slot, value)
            slot.tensor.concrete_shape = tuple(value.shape)
        for slot in slots("output"):
            result = results[slot.spec.name]
            if slot in self._shared:
                self._values[slot] = result
            else:
                self.store(slot, result)
            if not slot.tensor.is_declared:
                slot.tensor.concrete_shape = tuple(result.shape)
        return results

    def reset_state(self, dims: Mapping[str, int]) -> None:
        for module in self._modules.values():
            module.reset_state(**dims)
        self._preset = dims
        for slot in self.layout.in_role("state"):
            self._values.pop(slot, None)
            slot.tensor.concrete_shape = None

    def take_inputs_of(self, old: Residence) -> None:
        """The old and the new layout may share buffers, so all values are read before any is written."""
        pairs = [(self.layout.find(slot.tensor), slot) for slot in old.layout.in_role("input")]
        moves = [(new, slot) for new, slot in pairs if new and new.role == "input"]
        self._shared = {new: old._shared[slot] for new, slot in moves if slot in old._shared}
        for new, value in [(new, old.read(slot)) for new, slot in moves if slot in old._values]:
            self.store(new, value)

    def overlaps(self, other: Residence) -> bool:
        pairs = [(mine, other._buffers[device]) for device, mine in self._buffers.items() if device in other._buffers]
        return any(overlap(a, b) for a, b in pairs)

    def _module_for(self, options: Mapping[str, Any]) -> Module:
        """Options other than the plan's make another plan, which gets an arena of its own."""
        if _key(options) not in self._modules:
            self._modules[_key(options)] = module = compile(self.layout.graph, **options)
            module.reset_state(**self._preset)
        return self._modules[_key(options)]


def _key(options: Mapping[str, Any]) -> tuple[Any, ...]:
    return tuple(sorted((name, id(x) if name == "arena" else repr(x)) for name, x in options.items()))


GlobalMemoryManager = MemoryManager()
"""The default manager. Nothing else in nox uses it."""
