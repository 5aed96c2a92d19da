"""`Instance`: an executable with an arena and state of its own, and the path of one call."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from nox import symbolic as S
from nox.errors import InputError, NoxError, UnsupportedError
from nox.runtime import randomness, storage
from nox.runtime.arguments import Destinations, alignment_bytes, as_dense, as_tensor, overlap, torch_device
from nox.runtime.executable import ArenaSlot, Executable
from nox.runtime.external import StartedCalls
from nox.runtime.faults import Faults
from nox.runtime.results import Results
from nox.symbolic import Sym
from nox.utils.interrupts import interrupts_deferred

Parts = Sequence[torch.Tensor]
Shapes = Sequence[Sequence[int] | None]
"""One for each state. None stands for a state that has its initial value, or is zero at any shape, whatever its
bytes hold."""

_REMEMBERED_SHAPES = 1024
_SHARED_DTYPES = frozenset(map(np.dtype, ("float32", "int64", "int32", "bool")))  # the usual ones, for a quick path
_instances: weakref.WeakSet[Instance] = weakref.WeakSet()
_forking = threading.RLock()
_held_for_fork = contextlib.ExitStack()
_has_loaded = False


class _ByDevice(dict[str, Any]):
    """The code of a module that was moved to another GPU still names the old one."""

    def __missing__(self, name: str) -> Any:
        (only,) = (part for device, part in self.items() if device.startswith("cuda"))
        return only


class Instance:
    def __init__(
        self, executable: Executable, threads: int | None = None, arenas: Mapping[str, torch.Tensor] | None = None
    ) -> None:
        global _has_loaded
        _has_loaded = True
        self.executable, self.signature = executable, executable.signature
        self.launches = 0
        self.lock, self._committing = threading.RLock(), threading.RLock()
        self.code = {device: binary.load(threads) for device, binary in executable.binaries.items()}
        given = arenas or {}
        self.arenas = {
            device: storage.adopt(given[device], size, device)
            if device in given
            else storage.allocate(size, device, "the arena")
            for device, size in executable.arena_bytes.items()
        }
        self._shares_arena = bool(given)
        self._given_addresses = {device: self.arenas[device].data_ptr() for device in given if device in self.arenas}
        # Others may use a shared arena between calls, so state is then kept in memory of its own in the meantime.
        self._state = [self._bytes(slot) for slot in executable.state_slots]
        self._kept = [torch.empty_like(part) for part in self._state] if self._shares_arena else self._state
        self._initial = dict(executable.initial_state)
        if any(spec.name == randomness.KEY and spec.name not in self._initial for spec in self.signature.state):
            self._initial[randomness.KEY] = randomness.draw_key()
        self._fault_words = [self._bytes(slot).zero_() for slot in executable.fault_slots]
        self._deferred: dict[int, Faults] = {}  # those that calls leave unchecked, by their address
        self._scopes = [code for code in self.code.values() if hasattr(code, "__enter__")]
        for gpu in self._scopes:
            gpu.knows_grids = not executable.is_edited
        self._started = StartedCalls()
        self.instantiate(executable.module.instantiate)
        self._results = Results(self.signature.outputs)
        self._plain = [
            (spec, None if spec.channels_last else spec.dtype.torch, torch_device(spec.device), alignment_bytes(spec))
            for spec in self.signature.inputs
        ]
        self._state_shapes: Shapes = ()
        self.reset_state({})
        self._on_devices().close()  # a first call on another stream waits for all that was enqueued above
        with _forking:
            _instances.add(self)

    def versions(self, instantiate: Callable[..., Any], commit: Any, stand_in: Any = None) -> Mapping[Any, Any]:
        """The `forward` of each gear, and of None. `stand_in` is called in the place of what has effects."""
        defer = functools.partial(_defer, None if self._shares_arena else self._deferred)
        code = _ByDevice({**self.code, "commit": commit, "started": self._started, "defer": defer, **self.services()})
        functions = [stand_in if stand_in and x.has_effect else x.load(code) for x in self.executable.externals]
        weights = _ByDevice(self.executable.weights.on_devices(self.code))
        return instantiate(_ByDevice(self.arenas), weights, code, functions)  # type: ignore[no-any-return]

    def services(self) -> dict[str, Any]:
        """What else the generated module and its external calls find in `code`."""
        return {}

    def together(self) -> contextlib.AbstractContextManager[None]:
        """Around work whose errors other processes must learn of."""
        return contextlib.nullcontext()

    def instantiate(self, instantiate: Callable[..., Any]) -> None:
        """Runs calls by the generated module's function of this name, or by an evaluator's."""
        itself: Any = weakref.proxy(self)  # a cycle would keep the arena alive
        self._versions = self.versions(instantiate, functools.partial(Instance._commit, itself))
        self._bindings: dict[Any, tuple[Callable[..., Any], tuple[int, ...]]] = {}

    def __call__(self, arguments: Sequence[Any], out: Any = None) -> Sequence[torch.Tensor]:
        tensors, shapes = [], []
        for (spec, dtype, device, alignment), value in zip(self._plain, arguments):
            try:
                if type(value) is np.ndarray and value.dtype in _SHARED_DTYPES and value.flags.carray:
                    value = torch.from_numpy(value)
                if (
                    type(value) is torch.Tensor
                    and value.dtype is dtype
                    and value.device == device
                    and value.layout is torch.strided
                    and value.is_contiguous()
                    and (address := value.data_ptr())
                    and not (value.requires_grad or value.is_neg() or address % alignment)
                ):
                    shapes.append(value.shape)
                    tensors.append(value)
                    continue
            except (ValueError, RuntimeError):  # strides that torch lacks, or no plain data; the slow path tells which
                pass
            value = as_tensor(spec, value)
            shapes.append(value.shape)
            tensors.append(as_dense(spec, value) if value.ndim == len(spec.dims) else value)
        if self.lock._is_owned():  # type: ignore[attr-defined]
            raise UnsupportedError(
                "the module was called during its own call, as from a custom op or a signal handler, and the two would "
                "overwrite each other's arena; make the inner call on module.clone()"
            )
        with self.lock:
            if self._started:  # left by a second Ctrl-C, or by a rehearsal that ended early
                with self._on_devices():
                    self._recover()
            key = (*shapes, *self._state_shapes)
            forward, dims = self._bindings.get(key) or self._bind(key)
            if out is None and not self._scopes and not self._shares_arena and None not in self._state_shapes:
                return self._run(forward, tensors, dims, self._results.new)
            return self._slow_path(forward, tensors, dims, out)

    def _run(
        self, forward: Callable[..., Any], tensors: Sequence[torch.Tensor], dims: Sequence[int], new: Callable[..., Any]
    ) -> Sequence[torch.Tensor]:
        try:
            results, self._state_shapes, self.launches = forward(*tensors, *dims, new)
        except BaseException:
            self._recover()
            raise
        return results  # type: ignore[no-any-return]

    def _recover(self) -> None:
        """After a failed call. What it started still writes to the arena, so that is awaited."""
        while self._started:
            with contextlib.suppress(Exception):
                self._started.wait_for_oldest()
        for words in self._fault_words:
            if words.data_ptr() not in self._deferred:
                words.zero_()

    def check_indices(self) -> None:
        with self.lock, self._on_devices():
            for faults in self._deferred.values():
                faults.check()

    def _slow_path(
        self, forward: Callable[..., Any], tensors: Sequence[torch.Tensor], dims: Sequence[int], out: Any
    ) -> Sequence[torch.Tensor]:
        for device, address in self._given_addresses.items():
            if self.arenas[device].data_ptr() != address:
                raise InputError(
                    f"the arena that was given for {device} has moved in memory, as after share_memory_ or resize_; "
                    "do that before you compile, or call module.clone(), which has an arena of its own"
                )
        arenas = [self.arenas[device] for device in self._given_addresses]  # the caller's tensors may lie in these
        if arenas:
            tensors = [x.clone() if any(overlap(x, arena) for arena in arenas) else x for x in tensors]
        destinations = Destinations(self.signature.outputs, () if out is None else out, [*tensors, *arenas])

        def new(index: int, shape: Sequence[int]) -> torch.Tensor:
            direct = destinations.direct(index, shape)
            return self._results.new(index, shape) if direct is None else direct

        with self._on_devices():
            if self._shares_arena:
                for words in self._fault_words:
                    words.zero_()
                self._copy_state(self._kept, self._state, self._state_shapes)
                for part in (part for part in self._kept if part.is_cuda):
                    part.record_stream(torch.cuda.current_stream(part.device))
            self._fill_fresh_state(dims)
            if not self._shares_arena:
                return destinations.fill(self._run(forward, tensors, dims, new))
            try:
                results, shapes, self.launches = forward(*tensors, *dims, new)
            except BaseException:
                self._recover()
                raise
            keep = functools.partial(self._copy_state, self._state, self._kept, shapes, self._state_shapes)
            self._change_state(keep, shapes)
            return destinations.fill(results)

    def _commit(self, write: Callable[[], object], shapes: Shapes, is_repeatable: bool = True) -> None:
        """The last step of `forward`. In a shared arena it changes only the working copy of the state."""
        shapes = self._state_shapes if self._shares_arena else shapes
        if is_repeatable:
            self._change_state(write, shapes)
            return
        with self._committing, interrupts_deferred():
            write()
            self._state_shapes = shapes

    def _change_state(self, write: Callable[[], object], shapes: Shapes) -> None:
        """Changes the data and the shapes together, whenever an interrupt or a fork comes. `write` can be repeated."""
        with self._committing:
            try:
                write()
                self._state_shapes = shapes
            except BaseException:
                write()
                self._state_shapes = shapes
                raise

    def _fill_fresh_state(self, dims: Sequence[int]) -> None:
        """Only a call tells how much of it is in use. A call that failed may have appended to it since the reset."""
        for index, (spec, shape) in enumerate(zip(self.signature.state, self._state_shapes)):
            if shape is None and (initial := self._initial.get(spec.name)) is not None:
                self._state_view(index, initial.shape, self._state).copy_(initial)
            elif shape is None:
                point = dict(zip(self.signature.values, dims))
                self._state[index][: self._size_bytes(index, [S.evaluate(dim, point) for dim in spec.dims])].zero_()

    def _copy_state(self, sources: Parts, targets: Parts, shapes: Shapes, held: Shapes | None = None) -> None:
        """Copies the bytes in use. Where the targets hold earlier shapes, a cache needs only what it has gained."""
        for index, slot in enumerate(self.executable.state_slots if sources is not targets else ()):
            only_grows = slot.growing_axis is not None and not slot.is_replaceable
            start = self._size_bytes(index, held[index]) if held and only_grows else 0
            end = self._size_bytes(index, shapes[index])
            targets[index][start:end].copy_(sources[index][start:end])

    def _size_bytes(self, index: int, shape: Sequence[int] | None) -> int:
        return 0 if shape is None else math.prod(shape) * self._stored_type(index).itemsize

    def _stored_type(self, index: int) -> torch.dtype:
        return (self.executable.state_slots[index].dtype or self.signature.state[index].dtype).torch

    def _bind(self, key: tuple[Any, ...]) -> tuple[Callable[..., Any], tuple[int, ...]]:
        specs = (*self.signature.inputs, *self.signature.state)
        bound = self.signature.bind(
            [(spec, shape) for spec, shape in zip(specs, key) if shape is not None], self._preset
        )
        dims = tuple(bound[sym] for sym in self.signature.values)
        if len(self._bindings) >= _REMEMBERED_SHAPES:
            self._bindings.clear()
        self._bindings[key] = self._versions.get(dims, self._versions[None]), dims
        return self._bindings[key]

    def reset_state(self, dims: Mapping[str, int]) -> None:
        """Starts the state again. It then takes the dims of the next call, and `dims` for those that no input has."""
        preset = self.signature.named(dims, "reset_state")
        with self.lock:
            self._state_shapes = [None] * len(self._state)
            self._bindings.clear()
            self._preset: dict[Sym, int] = preset

    def truncate_state(self, dims: Mapping[str, int]) -> None:
        """Keeps the start of each state's axes that have these dims. Only what must move in memory is copied."""
        lengths = self.signature.named(dims, "truncate_state")
        with self.lock, self._on_devices():
            shapes = self.signature.truncated(self._state_shapes, self._preset, lengths)
            moves = []
            for index, (old, new) in enumerate(zip(self._state_shapes, shapes)):
                outermost = self.executable.state_slots[index].growing_axis or 0
                if old and new and any(n != old[axis] for axis, n in enumerate(new) if axis != outermost):
                    kept = self._state_view(index, old, self._kept)[tuple(map(slice, new))].clone()
                    moves.append((self._state_view(index, new, self._kept), kept))
            if None in shapes:
                self._bindings.clear()
                self._preset = self._preset | lengths
            self._change_state(lambda: [target.copy_(kept) for target, kept in moves], shapes)

    def copy_state_from(self, other: Instance) -> None:
        """Takes over the state of another instance of the same executable."""
        with other.lock, other._on_devices(), self.lock, self._on_devices():
            self._state_shapes, self._preset, self._initial = other._state_shapes, other._preset, other._initial
            self._copy_state(other._kept, self._kept, self._state_shapes)

    def read_state(self, index: int) -> torch.Tensor:
        with self.lock, self._on_devices():
            shape, spec = self._state_shapes[index], self.signature.state[index]
            if shape is None and spec.name in self._initial:
                return self._initial[spec.name].to(torch_device(spec.device), copy=True)
            if shape is None:
                pairs = zip(self.signature.state, self._state_shapes)
                known = [(other, held) for other, held in pairs if held is not None]
                bound = self.signature.bind(known, self._preset)
                shape = [S.evaluate(dim, bound) for dim in spec.dims]
                return torch.zeros(shape, dtype=spec.dtype.torch, device=torch_device(spec.device))
            dense = torch.contiguous_format
            return self._state_view(index, shape, self._kept).to(spec.dtype.torch, copy=True, memory_format=dense)

    def write_state(self, values: Mapping[int, Any]) -> None:
        """Assigns all of these states, or none."""
        tensors = {i: as_tensor(self.signature.state[i], value, "state") for i, value in values.items()}
        for i, tensor in tensors.items():
            self.signature.bind([(self.signature.state[i], tensor.shape)], {})
        with self.lock, self._on_devices():
            shapes = [tuple(tensors[i].shape) if i in tensors else s for i, s in enumerate(self._state_shapes)]
            pairs = [(self._state_view(i, tensor.shape, self._kept), tensor) for i, tensor in tensors.items()]
            self._change_state(lambda: [target.copy_(tensor) for target, tensor in pairs], shapes)

    def _state_view(self, index: int, shape: Sequence[int], parts: Parts) -> torch.Tensor:
        spec, size = self.signature.state[index], self._size_bytes(index, shape)
        if size > len(parts[index]):
            raise NoxError(f"the state {spec.name!r} has no room for the shape {list(shape)}")
        data = storage.typed(parts[index][:size], self._stored_type(index))
        axis = self.executable.state_slots[index].growing_axis
        if not axis:
            return data.view(tuple(shape))
        return data.view(shape[axis], *shape[:axis], *shape[axis + 1 :]).movedim(0, axis)

    def _bytes(self, slot: ArenaSlot) -> torch.Tensor:
        return self.arenas[slot.device][slot.offset_bytes : slot.offset_bytes + slot.size_bytes]

    def _on_devices(self) -> contextlib.ExitStack:
        with contextlib.ExitStack() as stack:
            for scope in self._scopes:
                stack.enter_context(scope)
            return stack.pop_all()


def _defer(deferred: dict[int, Faults] | None, faults: Faults) -> None:
    if deferred is None:
        raise UnsupportedError(
            "with defer_index_checks a bad index stays noted in the arena between calls, where another user of a given "
            "arena would overwrite it; drop arena= or defer_index_checks"
        )
    deferred[faults.words.data_ptr()] = faults


def _before_fork() -> None:
    """Waits for each change of state, which is short. A call may never end, but has changed nothing before then."""
    _held_for_fork.enter_context(_forking)
    for instance in _instances:
        _held_for_fork.enter_context(instance._committing)


def _in_parent() -> None:
    _held_for_fork.pop_all().close()


def _in_child() -> None:
    """A thread that was inside a call does not exist here, so its lock, started calls and faults are dropped."""
    _in_parent()
    if _has_loaded:  # any back end may have started OpenMP's threads, for which torch would now wait for ever
        torch.set_num_threads(1)
    for instance in _instances:
        instance.lock = threading.RLock()
        instance._started.clear()
        for words in (words for words in instance._fault_words if words.is_cpu):
            words.numpy().fill(0)


os.register_at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)
