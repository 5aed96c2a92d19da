"""The program: all that a compiled module does, as data. Aliasing exists only here.

Lowering makes steps that hold `Launch`es of kernel IR. Scheduling gives each buffer its offset, and turns the launches
into the `Run`s that a target has chosen. That form is printed, saved, profiled and evaluated.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias

from msgspec import Struct
from msgspec.structs import replace

from nox import symbolic as S
from nox.dtypes import DataType
from nox.runtime.external import External
from nox.runtime.signature import Signature
from nox.runtime.stored import Dim, Shape
from nox.symbolic import Sym

if TYPE_CHECKING:
    from nox.ir.kernel import Kernel
else:
    Kernel = Any

BufferKind = Literal["temporary", "state", "faults", "counters", "input", "output", "weight"]
"""The first four lie in the arena. Counters tell a launch's programs which is the last, and are zero in between."""

LASTING = ("state", "faults", "counters")
"""The kinds of the buffers in the arena that last from call to call."""


class _Record(Struct, frozen=True, eq=False, omit_defaults=True):
    pass


class _Step(_Record, frozen=True, tag=True, tag_field="step"):
    pass


class Buffer(_Record, frozen=True):
    name: str
    kind: BufferKind
    dtype: DataType
    device: str
    numel: Dim
    data: Any = None  # a weight's tensor, until it has its place
    growing_axis: int | None = None  # of a state that is only appended to
    is_updated_in_place: bool = False  # of a state
    offset_bytes: int = 0  # in the arena or in the weights, once it has its place
    planned_bytes: int = 0
    is_replaceable: bool = False  # of a state with a growing axis, whose old rows some calls change all the same

    @property
    def size_bytes(self) -> Dim:
        return self.numel * self.dtype.itemsize

    @property
    def is_argument(self) -> bool:
        """Whether it is a tensor of the caller's, whose address changes from call to call."""
        return self.kind in ("input", "output")

    @property
    def capacity(self) -> Dim:
        """The elements that its place holds. `numel` may have symbols that a branch binds only at its end."""
        return self.numel if self.is_argument else self.planned_bytes // self.dtype.itemsize


class View(_Record, frozen=True):
    """A strided window on a buffer, counted in elements of `dtype`."""

    buffer: Buffer
    dtype: DataType
    shape: Shape
    strides: Shape
    offset: Dim = 0


class Launch(_Step, frozen=True):
    """Runs a kernel with a buffer for each slot and a value for each of its dims."""

    kernel: Kernel
    buffers: tuple[Buffer, ...]
    dims: Shape
    device: str
    label: str  # what the kernel does, in a few words joined by underscores
    origin: tuple[str, ...]  # the model's nodes that it computes

    def on_host(self, dim: Dim) -> Dim:
        """A formula of the kernel's dims, in those of the program."""
        return S.substitute(dim, dict(zip(self.kernel.dims, self.dims)))


class Argument(NamedTuple):
    """What is passed for one parameter of a kernel. `place` counts the launch's dims for "dim", and else its buffers.

    - "address" is where the buffer starts.
    - "base" is the tensor that holds it: the arena, the weights, an input or an output.
    - "offset" is its place in that tensor, in bytes.
    - "capacity" and "violation" serve `debug`. The latter is where the kernel notes an access outside its buffers.
    """

    role: Literal["address", "base", "offset", "dim", "capacity", "violation"]
    place: int = 0


class Dispatch(_Step, frozen=True):
    """A launch with its schedule: the printed kernel that runs, its grid and its arguments."""

    name: str
    grid: Shape
    arguments: tuple[Argument, ...]
    buffers: tuple[Buffer, ...]
    dims: Shape
    origin: tuple[str, ...]
    moved_bytes: Dim
    operations: Dim


class Call(_Step, frozen=True):
    """Calls what nox did not generate. One that is only started has a `Wait` further on."""

    external: External
    inputs: tuple[View, ...]
    outputs: tuple[View, ...]
    origin: tuple[str, ...] = ()
    options: dict[str, Shape] = {}
    flags: dict[str, bool | int] = {}
    operations: Dim = 0
    is_started: bool = False

    @property
    def name(self) -> str:
        return self.external.name

    @property
    def moved_bytes(self) -> Dim:
        views = (*self.inputs, *self.outputs)
        return S.total(S.minimum(S.product(v.shape), v.buffer.numel) * v.dtype.itemsize for v in views)

    @property
    def dims(self) -> Shape:
        in_views = (dim for view in (*self.inputs, *self.outputs) for dim in (view.offset, *view.shape, *view.strides))
        return (*in_views, *(dim for shape in self.options.values() for dim in shape))


class Wait(_Step, frozen=True):
    """Returns once the oldest started call has finished. Until then that call owns these buffers."""

    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]


class Run(_Step, frozen=True):
    """Consecutive steps that Python enqueues on one device. If `is_replayable`, a GPU may replay them as a graph.

    Its branches hold only launches, and choose among them by dims that are known when the run begins.
    """

    device: str
    steps: tuple[Dispatch | Call | Branch, ...]
    is_replayable: bool
    fits_any_dims: bool = False  # only its first kernel takes dims, and the others may be given surplus programs


class NativeRun(_Step, frozen=True):
    """Consecutive kernels behind one function of the CPU's library. `cycles` is the work that threads can share."""

    name: str
    steps: tuple[Dispatch, ...]
    cycles: Dim


class Allocate(_Step, frozen=True):
    """Makes the tensor for an output, now that its shape is known."""

    buffer: Buffer
    shape: Shape


class Bind(_Step, frozen=True):
    """Assigns to host integers, all at once."""

    symbols: tuple[Sym, ...]
    values: Shape


class Fetch(_Step, frozen=True):
    """Reads one integer from a buffer into a host integer. On a GPU the host waits for it."""

    symbol: Sym
    view: View


class Require(_Step, frozen=True):
    """Unless the condition holds, raises a fault that was noted, or else the error of this name in `nox.errors`."""

    condition: Dim
    error: str
    message: str  # a format for the values
    values: Shape


class CheckFaults(_Step, frozen=True):
    """Raises if a kernel has met an index out of range. Unless it may wait, a GPU's are left to `check_indices`."""

    may_wait: bool = True


class Branch(_Step, frozen=True):
    condition: Dim
    then: tuple[Step, ...]
    otherwise: tuple[Step, ...]
    origin: tuple[str, ...]


class Repeat(_Step, frozen=True):
    """Runs the body while `counter < trips` and `condition` holds."""

    counter: Sym
    trips: Dim | None
    condition: Dim
    body: tuple[Step, ...]
    origin: tuple[str, ...]


class Commit(_Step, frozen=True):
    """The last step, which changes the state. Nothing in it can fail, and the runtime sees that it runs to its end.

    Copies from the next state can simply be repeated after an interrupt. Updates in place cannot.
    """

    steps: tuple[Step, ...]
    is_repeatable: bool = True


_HostStep: TypeAlias = Allocate | Bind | Fetch | Require | CheckFaults | Branch | Repeat | Commit
Step: TypeAlias = Launch | Dispatch | Call | Wait | Run | NativeRun | _HostStep


class FaultWords(_Record, frozen=True):
    """The words in which one device's kernels note a bad index."""

    buffer: Buffer
    sites: tuple[tuple[str, ...], ...]  # each word's origin and extent, and perhaps a message


class Version(_Record, frozen=True):
    """The code for all dims of the domain, or for those of one gear."""

    gear: tuple[int, ...] | None
    inputs: tuple[Buffer, ...]
    state: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]
    steps: tuple[Step, ...]
    state_shapes: tuple[Shape, ...]  # after the call, as the caller sees them
    faults: tuple[FaultWords, ...]

    def buffers(self) -> list[Buffer]:
        """Every buffer, in the order of first mention."""
        used = (buffer for step in walk(self.steps) for buffer in (*reads(step), *writes(step)))
        return list(dict.fromkeys([*self.inputs, *self.state, *(each.buffer for each in self.faults), *used]))

    def renamed(self, names: Mapping[Buffer, Buffer]) -> Version:
        """The version with buffers replaced."""
        inputs, state, outputs = (
            tuple(names.get(b, b) for b in each) for each in (self.inputs, self.state, self.outputs)
        )
        faults = tuple(replace(each, buffer=names.get(each.buffer, each.buffer)) for each in self.faults)
        return replace(
            self, inputs=inputs, state=state, outputs=outputs, steps=rename(self.steps, names), faults=faults
        )


@dataclass(frozen=True)
class Program:
    """A call binds and checks its dims by the signature, and runs the version for those dims, or else the first."""

    name: str
    signature: Signature
    versions: tuple[Version, ...]
    thread_scratch_bytes: int
    is_checked: bool  # its kernels note each access outside their buffers

    def steps(self) -> Iterator[Step]:
        return (step for version in self.versions for step in walk(version.steps))

    def externals(self) -> list[External]:
        found: list[External] = []
        for step in self.steps():
            if isinstance(step, Call) and step.external not in found:
                found.append(step.external)
        return found

    def frame(self) -> list[Sym | Buffer]:
        """What the native runs need from Python, in the order of the C struct that holds it behind `FRAME_HEADER`."""
        runs = (step for step in self.steps() if isinstance(step, NativeRun))
        return list({key(item): item for run in runs for item in needs(run)}.values())


FRAME_HEADER = ("threads", "clock", "strayed", "stray_offset", "arena", "weights", "scratch")


def key(item: Sym | Buffer) -> tuple[str, str]:
    """What tells a host integer, an input or an output from the others, in every version."""
    return item.kind, item.name


def needs(run: Run | NativeRun) -> list[Sym | Buffer]:
    """The inputs, outputs and host integers that a run depends on."""
    tensors: list[Buffer] = []
    dims = [run.cycles] if isinstance(run, NativeRun) else []
    for step in walk(run.steps):
        tensors += (buffer for buffer in (*reads(step), *writes(step)) if buffer.is_argument)
        dims += dims_of(step)
        if isinstance(step, Dispatch):
            dims += [*step.grid, *(step.buffers[i].capacity for role, i in step.arguments if role == "capacity")]
    return [*{key(buffer): buffer for buffer in tensors}.values(), *S.ordered(S.symbols(*dims))]


def blocks(step: Step) -> tuple[tuple[Step, ...], ...]:
    """The sequences of steps that a step owns."""
    if isinstance(step, Branch):
        return step.then, step.otherwise
    if isinstance(step, Commit | Run | NativeRun):
        return (step.steps,)
    return (step.body,) if isinstance(step, Repeat) else ()


def map_blocks(step: Step, change: Callable[[tuple[Step, ...]], tuple[Step, ...]]) -> Step:
    """The step with `change` applied to each sequence that it owns."""
    if isinstance(step, Branch):
        return replace(step, then=change(step.then), otherwise=change(step.otherwise))
    if isinstance(step, Commit):
        return replace(step, steps=change(step.steps))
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
    if isinstance(step, Dispatch):  # which no longer tells what it writes
        return list(step.buffers)
    if isinstance(step, Wait):
        return list(step.inputs)
    return [step.view.buffer] if isinstance(step, Fetch) else []


def writes(step: Step) -> list[Buffer]:
    """The buffers that the step itself writes, wholly or in part."""
    if isinstance(step, Launch):
        return [buffer for buffer, slot in zip(step.buffers, step.kernel.slots) if slot.written]
    if isinstance(step, Wait):
        return list(step.outputs)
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
        if isinstance(step, Wait):
            return Wait(*(tuple(names.get(buffer, buffer) for buffer in each) for each in (step.inputs, step.outputs)))
        if isinstance(step, Allocate):
            return replace(step, buffer=names.get(step.buffer, step.buffer))
        return map_blocks(step, lambda block: rename(block, names))

    return tuple(map(one, steps))


def binds(step: Step) -> tuple[Sym, ...]:
    """The host integers that the step itself assigns."""
    return step.symbols if isinstance(step, Bind) else (step.symbol,) if isinstance(step, Fetch) else ()


def dims_of(step: Step) -> Shape:
    """The formulas that the host evaluates for the step itself."""
    if isinstance(step, Repeat):
        return step.condition, 0 if step.trips is None else step.trips
    if isinstance(step, Require | Branch):
        return (step.condition,)
    if isinstance(step, Fetch):
        return (step.view.offset,)
    return tuple(dim for field in ("dims", "shape", "values") for dim in getattr(step, field, ()))


def device_of(step: Step) -> str | None:
    """The device in whose runs the step can lie. None if the host must carry it out."""
    if isinstance(step, Branch):
        inner = (each for each in walk([step]) if not isinstance(each, Branch))
        devices = {each.device if isinstance(each, Launch) else None for each in inner}
        return devices.pop() if len(devices) == 1 else None
    return step.device if isinstance(step, Launch) else step.external.device if isinstance(step, Call) else None


def is_launch(step: Step) -> bool:
    """Whether the step itself counts as one in `module.stats`."""
    return isinstance(step, Launch | Dispatch) or (isinstance(step, Call) and step.external.is_launch)
