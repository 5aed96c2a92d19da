"""Runs a program from its data, step by step, as its printed module would. The profiler watches a call this way."""

from __future__ import annotations

import ctypes
import itertools
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from nox import errors
from nox import symbolic as S
from nox.runtime import program as P
from nox.runtime import storage
from nox.runtime.faults import Faults
from nox.runtime.program import Buffer, Program, Step, Version, View
from nox.symbolic import Dim, Sym

Memory = Mapping[str, torch.Tensor]


class Evaluator:
    """`kernels` are those that the module defines in Python, by name. The other arguments are its `instantiate`'s."""

    def __init__(self, program: Program, kernels: Mapping[str, Any]) -> None:
        self._program, self._kernels = program, kernels
        self.dims: dict[Sym, int] = {}

    def instantiate(
        self, arenas: Memory, weights: Memory, code: Mapping[str, Any], externals: Sequence[Callable[..., Any]]
    ) -> dict[Any, Callable[..., Any]]:
        program = self._program
        self._arenas, self._weights, self._code, self._functions = arenas, weights, code, externals
        self._externals, self._launchers = program.externals(), dict[str, Callable[..., None]]()
        self._fields = {P.key(item): f"field{i}" for i, item in enumerate(program.frame())}
        if any(isinstance(step, P.NativeRun) for step in program.steps()):
            fields = [(name, ctypes.c_int64) for name in (*P.FRAME_HEADER, *self._fields.values())]
            layout, scratch = type("Frame", (ctypes.Structure,), {"_fields_": fields}), program.thread_scratch_bytes
            code["cpu"].make_frame(
                layout, arena=arenas["cpu"], weights=weights["cpu"], scratch=code["cpu"].scratch(scratch)
            )
        return {version.gear: partial(self._forward, version) for version in program.versions}

    def launch(self, step: P.Dispatch | P.Call | P.NativeRun, function: Callable[[], object]) -> None:
        """Carries out a step whose arguments are ready."""
        function()

    def _forward(self, version: Version, *arguments: Any) -> tuple[Any, ...]:
        *dims, self._new_output = arguments[len(version.inputs) :]
        self.dims = dict(zip(self._program.signature.values, dims, strict=True))
        self._tensors = dict(zip(map(P.key, version.inputs), arguments))
        self._version, self._launches = version, 0
        self._block(version.steps)
        return [self._tensors[P.key(each)] for each in version.outputs], self._state_shapes(), self._launches

    def _block(self, steps: Sequence[Step]) -> None:
        for step in steps:
            self._launches += P.is_launch(step)
            self._step(step)

    def _step(self, step: Step) -> None:
        match step:
            case P.Allocate(buffer, shape):
                index = [each.name for each in self._version.outputs].index(buffer.name)
                self._tensors[P.key(buffer)] = self._new_output(index, self._shape(shape))
            case P.Bind(symbols, values):
                self.dims.update(zip(symbols, self._shape(values)))
            case P.Fetch(symbol, view):
                self.dims[symbol] = storage.integers(self._typed(view), view.dtype.torch)[self._dim(view.offset)]
            case P.Require(condition, error, message, values):
                if not self._dim(condition):
                    self._step(P.CheckFaults())
                    raise getattr(errors, error)(message.format(*self._shape(values)))
            case P.CheckFaults(may_wait):
                for each in self._version.faults:
                    if may_wait or each.buffer.device == "cpu":
                        Faults(self._bytes(each.buffer), each.sites).check()
            case P.Branch(condition, then, otherwise):
                self._block(then if self._dim(condition) else otherwise)
            case P.Repeat(counter, iterations, condition, body):
                for number in itertools.count() if iterations is None else range(self._dim(iterations)):
                    self.dims[counter] = number
                    if not self._dim(condition):
                        break
                    self._block(body)
            case P.Commit(steps, is_repeatable):
                self._code["commit"](partial(self._block, steps), self._state_shapes(), is_repeatable)
            case P.Call():
                self._call(step)
            case P.Wait():
                self._code["started"].popleft().wait()
            case P.Run(device, steps):
                self._device = self._code[device].using(self._arenas, self._weights)
                self._device.make_current()
                self._block(steps)
            case P.Dispatch():
                self._dispatch(step)
            case P.NativeRun():
                self._native_run(step)

    def _call(self, step: P.Call) -> None:
        tensors = ([self._view(view) for view in views] for views in (step.inputs, step.outputs))
        options = {name: self._shape(dims) for name, dims in step.options.items()}
        call = partial(self._functions[self._externals.index(step.external)], *tensors, **options, **step.flags)
        self.launch(step, (lambda: self._code["started"].append(call())) if step.is_started else call)

    def _dispatch(self, step: P.Dispatch) -> None:
        def argument(role: str, place: int) -> Any:
            if role == "violation":
                return self._device.violation
            if role in ("dim", "capacity"):
                return self._dim(step.dims[place] if role == "dim" else step.buffers[place].capacity)
            return self._base(step.buffers[place]) if role == "base" else step.buffers[place].offset_bytes

        if step.name not in self._launchers:
            self._launchers[step.name] = self._device.launcher(self._kernels[step.name])
        arguments = (argument(*each) for each in step.arguments)
        self.launch(step, partial(self._launchers[step.name], self._shape(step.grid), *arguments))
        if self._program.is_checked:
            self._device.check_accesses(step.name, [buffer.name for buffer in step.buffers])

    def _native_run(self, run: P.NativeRun) -> None:
        native = self._code["cpu"]
        native.frame.threads = native.threads()
        for item in P.needs(run):
            value = self.dims[item] if isinstance(item, Sym) else self._base(item).data_ptr()
            setattr(native.frame, self._fields[P.key(item)], value)
        self._launches += len(run.steps)
        self.launch(run, native.run(run.name))
        native.check_accesses(run.steps[0].name)

    def _base(self, buffer: Buffer) -> torch.Tensor:
        if buffer.is_argument:
            return self._tensors[P.key(buffer)]  # type: ignore[no-any-return]
        return (self._weights if buffer.kind == "weight" else self._arenas)[buffer.device]

    def _bytes(self, buffer: Buffer) -> torch.Tensor:
        return self._base(buffer)[buffer.offset_bytes :][: buffer.planned_bytes]

    def _typed(self, view: View) -> torch.Tensor:
        buffer = view.buffer
        return self._base(buffer) if buffer.is_argument else storage.typed(self._bytes(buffer), view.dtype.torch)

    def _view(self, view: View) -> torch.Tensor:
        return storage.strided(
            self._typed(view), self._dim(view.offset), self._shape(view.shape), self._shape(view.strides)
        )

    def _dim(self, dim: Dim) -> int:
        return S.evaluate(dim, self.dims)

    def _shape(self, dims: Sequence[Dim]) -> tuple[int, ...]:
        return tuple(map(self._dim, dims))

    def _state_shapes(self) -> tuple[tuple[int, ...], ...]:
        return tuple(map(self._shape, self._version.state_shapes))
