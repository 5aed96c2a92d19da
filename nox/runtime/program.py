"""The program IR: buffers and the host's steps. Aliasing exists only here."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, TypeAlias

import torch

from nox.dtypes import DataType
from nox.ir.control import Check
from nox.ir.graph import Function, Operation
from nox.ir.kernel import Kernel
from nox.symbolic import Dim, Shape, Sym

BufferKind = Literal["temporary", "state", "faults", "input", "output", "weight"]
"""The first three lie in the arena. State and the fault words last from call to call."""


@dataclass(frozen=True, eq=False)
class Buffer:
    name: str
    kind: BufferKind
    dtype: DataType
    device: str
    numel: Dim
    data: torch.Tensor | None = field(default=None, repr=False)  # of a weight

    @property
    def size_bytes(self) -> Dim:
        return self.numel * self.dtype.itemsize


@dataclass(frozen=True)
class View:
    """A strided window on a buffer, counted in elements of `dtype`."""

    buffer: Buffer
    dtype: DataType
    shape: Shape
    strides: Shape
    offset: Dim = 0


@dataclass(frozen=True, eq=False)
class Launch:
    """Runs a kernel with a buffer for each slot and a value for each of its dims."""

    kernel: Kernel
    buffers: tuple[Buffer, ...]
    dims: Shape
    device: str
    label: str  # what the kernel does, in a few words joined by underscores
    origin: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class Call:
    """Runs a library operation, a custom op or a copy between devices."""

    op: Operation
    inputs: tuple[View, ...]
    outputs: tuple[View, ...]
    origin: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class Allocate:
    """Makes the tensor for an output, now that its shape is known."""

    buffer: Buffer
    shape: Shape


@dataclass(frozen=True, eq=False)
class Bind:
    """Assigns to host integers, all at once."""

    symbols: tuple[Sym, ...]
    values: Shape


@dataclass(frozen=True, eq=False)
class Fetch:
    """Reads one integer from a buffer into a host integer. On a GPU the host waits for it."""

    symbol: Sym
    view: View


@dataclass(frozen=True, eq=False)
class CheckFaults:
    """Raises if a kernel has met an index out of range. It comes before the state is committed."""


@dataclass(frozen=True, eq=False)
class Branch:
    condition: Dim
    then: tuple[Step, ...]
    otherwise: tuple[Step, ...]
    origin: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class Repeat:
    """Runs the body while `counter < trips` and `condition` holds."""

    counter: Sym
    trips: Dim | None
    condition: Dim
    body: tuple[Step, ...]
    origin: tuple[str, ...]


Step: TypeAlias = Launch | Call | Allocate | Bind | Fetch | Check | CheckFaults | Branch | Repeat


@dataclass(frozen=True)
class FaultSite:
    """An index that comes from data. Its word in the faults buffer is 0, or tells the index that was out of range."""

    origin: str
    extent: str
    problem: str = ""  # the message, if it is not about the index


@dataclass(frozen=True, eq=False)
class Program:
    function: Function
    params: tuple[Buffer, ...]  # the inputs and then the state
    outputs: tuple[Buffer, ...]
    steps: tuple[Step, ...]
    faults: Mapping[Buffer, Sequence[FaultSite]]

    def buffers(self) -> list[Buffer]:
        """Every buffer, in the order of first mention."""
        used = (buffer for step in walk(self.steps) for buffer in (*reads(step), *writes(step)))
        return list(dict.fromkeys([*self.params, *self.faults, *used]))


def blocks(step: Step) -> tuple[tuple[Step, ...], ...]:
    """The sequences of steps that a step owns."""
    if isinstance(step, Branch):
        return step.then, step.otherwise
    return (step.body,) if isinstance(step, Repeat) else ()


def map_blocks(step: Step, change: Callable[[tuple[Step, ...]], tuple[Step, ...]]) -> Step:
    """The step with `change` applied to each sequence that it owns."""
    if isinstance(step, Branch):
        return replace(step, then=change(step.then), otherwise=change(step.otherwise))
    return replace(step, body=change(step.body)) if isinstance(step, Repeat) else step


def walk(steps: Sequence[Step]) -> Iterator[Step]:
    """Every step at every depth, in the order of the printed program."""
    for step in steps:
        yield step
        for block in blocks(step):
            yield from walk(block)


def reads(step: Step) -> list[Buffer]:
    """The buffers that the step itself reads, not counting the steps that it owns."""
    if isinstance(step, Launch):
        return [buffer for buffer, slot in zip(step.buffers, step.kernel.slots) if not slot.written]
    if isinstance(step, Call):
        return [view.buffer for view in step.inputs]
    return [step.view.buffer] if isinstance(step, Fetch) else []


def writes(step: Step) -> list[Buffer]:
    """The buffers that the step itself writes, wholly or in part."""
    if isinstance(step, Launch):
        return [buffer for buffer, slot in zip(step.buffers, step.kernel.slots) if slot.written]
    return [view.buffer for view in step.outputs] if isinstance(step, Call) else []


def mentions(steps: Sequence[Step]) -> Counter[Buffer]:
    """How often each buffer is read or written, at every depth."""
    return Counter(buffer for step in walk(steps) for buffer in (*reads(step), *writes(step)))


def rename(steps: Sequence[Step], names: Mapping[Buffer, Buffer]) -> tuple[Step, ...]:
    """The steps with buffers replaced."""

    def moved(view: View) -> View:
        return replace(view, buffer=names.get(view.buffer, view.buffer))

    def one(step: Step) -> Step:
        if isinstance(step, Launch):
            return replace(step, buffers=tuple(names.get(buffer, buffer) for buffer in step.buffers))
        if isinstance(step, Call):
            return replace(step, inputs=tuple(map(moved, step.inputs)), outputs=tuple(map(moved, step.outputs)))
        if isinstance(step, Fetch):
            return replace(step, view=moved(step.view))
        return map_blocks(step, lambda block: rename(block, names))

    return tuple(map(one, steps))


def binds(step: Step) -> tuple[Sym, ...]:
    """The host integers that the step itself assigns."""
    return step.symbols if isinstance(step, Bind) else (step.symbol,) if isinstance(step, Fetch) else ()
