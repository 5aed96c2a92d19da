"""Replays straight runs as CUDA graphs.

A run is recorded, and its launches become the nodes of a graph. That captures no stream, so other threads cannot tell.
The kernels of a library call can only be had by capture: `warm_up` does that and makes the call a child graph. Until
then the call is made directly, between the graphs of the launches around it.

The arena and the weights never move, but inputs and outputs do. They are not copied to fixed places: the nodes of the
kernels that use them are given the new addresses. A run holds no library call that touches one.
"""

from __future__ import annotations

import itertools
import warnings
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from nox.errors import DeviceError
from nox.runtime.cuda import driver
from nox.runtime.cuda.capture import Capturer
from nox.runtime.cuda.launch import Block, Queue, RecordedLaunch, RecordedLibraryCall
from nox.runtime.cuda.resources import Release

LEAST_NODES = 3  # fewer are launched faster than a graph is updated and replayed
CAPACITY = 64  # graphs of runs that depend on dims; the others are few, and are all kept
SIGHTINGS = 3  # how often such a run must come with the same dims before it gets a graph
REMEMBERED = 1024  # the runs whose sightings are counted
IDLE_RUNS = 2048  # a graph makes way only when it has gone unused so long, or a long cycle of shapes would churn them

Step = RecordedLaunch | RecordedLibraryCall


class _Movable:
    """Stands for an input or an output in a recording. One tensor may be passed for several, so each gets its own."""

    def __init__(self, position: int, address: int) -> None:
        self.position, self._address = position, address

    def data_ptr(self) -> int:
        return self._address


class _KernelNode:
    def __init__(self, graph: Any, after: Sequence[Any], launch: RecordedLaunch) -> None:
        cubin, arguments = launch.kernel.cubin, launch.arguments
        self._block = Block(cubin)
        self._block.fill(arguments)
        self.uses = [(i, x.position) for i, x in enumerate(arguments) if isinstance(x, _Movable)]
        self._addresses = [arguments[i].data_ptr() for i, _ in self.uses]
        self._params = params = driver.api().CUDA_KERNEL_NODE_PARAMS()
        params.func, params.sharedMemBytes = launch.kernel.function, cubin.shared_bytes
        params.gridDimX, params.gridDimY, params.gridDimZ = launch.grid
        params.blockDimX, params.blockDimY, params.blockDimZ = cubin.threads, 1, 1
        params.kernelParams = self._block.address
        (self.handle,) = driver.call("cuGraphAddKernelNode", graph, after, len(after), params)

    def point_at(self, executable: Any, addresses: Sequence[int]) -> None:
        """Replays that are already enqueued keep the old addresses."""
        wanted = [addresses[position] for _, position in self.uses]
        if wanted != self._addresses:
            self._addresses = []  # an interrupt must not leave a wrong belief about the node
            for (index, _), address in zip(self.uses, wanted):
                self._block.set_pointer(index, address)
            driver.call("cuGraphExecKernelNodeSetParams", executable, self.handle, self._params)
            self._addresses = wanted


class _Graph:
    """A chain of nodes. The driver's graph is kept beside its executable, because updates name its nodes."""

    def __init__(self, steps: Sequence[Step], queue: Queue, capturer: Capturer | None) -> None:
        self._queue, self._releases = queue, list[Release]()
        self._movable: list[_KernelNode] = []
        (graph,) = driver.call("cuGraphCreate", 0)
        self._releases.append(queue.resources.add(driver.call, "cuGraphDestroy", graph))
        try:
            last: list[Any] = []
            for step in steps:
                last = [self._add(graph, last, step, capturer)]
            (self._executable,) = driver.call("cuGraphInstantiate", graph, 0)
            self._releases.append(queue.resources.add(driver.call, "cuGraphExecDestroy", self._executable))
        except BaseException:
            self.destroy()
            raise

    def _add(self, graph: Any, after: Sequence[Any], step: Step, capturer: Capturer | None) -> Any:
        if isinstance(step, RecordedLaunch):
            node = _KernelNode(graph, after, step)
            if node.uses:
                self._movable.append(node)
            return node.handle
        assert capturer is not None
        child = capturer.capture(step)
        try:
            return driver.call("cuGraphAddChildGraphNode", graph, after, len(after), child)[0]  # takes a copy
        finally:
            driver.call("cuGraphDestroy", child)

    def replay(self, tensors: Sequence[torch.Tensor]) -> None:
        addresses = [tensor.data_ptr() for tensor in tensors]
        for node in self._movable:
            node.point_at(self._executable, addresses)
        driver.call("cuGraphLaunch", self._executable, self._queue.stream)
        self._queue.note_issued()

    def destroy(self) -> None:
        """The driver lets replays that are in flight finish."""
        while self._releases:
            self._queue.resources.release_now(self._releases.pop())


@dataclass
class _Recording:
    """A recorded run: its graphs, and the steps that are in none."""

    parts: Sequence[_Graph | Step]
    awaits_capture: bool
    used_at: int

    def replay(self, tensors: Sequence[torch.Tensor]) -> None:
        for part in self.parts:
            if isinstance(part, _Graph):
                part.replay(tensors)
            elif isinstance(part, RecordedLaunch):
                part.kernel(part.grid, *(tensors[x.position] if type(x) is _Movable else x for x in part.arguments))
            else:
                part.run()

    def destroy(self) -> None:
        for part in self.parts:
            if isinstance(part, _Graph):
                part.destroy()


class Graphs:
    """The graphs of one instance on one GPU."""

    def __init__(self, queue: Queue) -> None:
        self.is_warming_up = False  # a run then gets its graph at first sight, with its library calls in it
        self.capture_failure: str | None = None  # nothing more is captured until this is cleared
        self._queue = queue
        self._fixed: dict[Hashable, _Recording] = {}
        self._recent: OrderedDict[Hashable, _Recording] = OrderedDict()  # the least recently used first
        self._sightings: OrderedDict[Hashable, int] = OrderedDict()
        self._clock = 0
        self._capturer: Capturer | None = None

    def __len__(self) -> int:
        return len(self._fixed) + len(self._recent)

    def run(self, steps: Callable[..., None], dims: tuple[int, ...], tensors: Sequence[torch.Tensor]) -> None:
        """Replays the steps, or else carries them out and perhaps records them for next time."""
        key, kept = (steps.__name__, dims), self._recent if dims else self._fixed
        self._clock += 1
        if known := kept.get(key):
            known.used_at = self._clock
            if dims:
                self._recent.move_to_end(key)
            if not (known.awaits_capture and self._may_capture()):
                known.replay(tensors)
                return
        # Running first also lets cuDNN and cuBLAS make this thread's handles and plans, which a capture cannot.
        steps(*tensors)
        if known or not dims or ((self._is_repeated(key) or self.is_warming_up) and self._has_capacity()):
            with driver.relaxed():
                kept[key] = self._build(self._record(steps, tensors))
                if known:
                    known.destroy()
                if len(self._recent) > CAPACITY:
                    self._recent.popitem(last=False)[1].destroy()

    def pool_bytes(self) -> int:
        """What torch has reserved for the workspace of the library calls in the graphs."""
        return self._capturer.pool_bytes() if self._capturer else 0

    def _may_capture(self) -> bool:
        return self.is_warming_up and self.capture_failure is None

    def _is_repeated(self, key: Hashable) -> bool:
        self._sightings[key] = count = self._sightings.pop(key, 0) + 1
        if len(self._sightings) > REMEMBERED:
            self._sightings.popitem(last=False)
        return count >= SIGHTINGS

    def _has_capacity(self) -> bool:
        return len(self._recent) < CAPACITY or self._clock - next(iter(self._recent.values())).used_at > IDLE_RUNS

    def _record(self, steps: Callable[..., None], tensors: Sequence[torch.Tensor]) -> list[Step]:
        recording: list[Step] = []
        try:
            self._queue.recording = recording
            steps(*(_Movable(position, tensor.data_ptr()) for position, tensor in enumerate(tensors)))
        finally:
            self._queue.recording = None
        return recording

    def _build(self, steps: Sequence[Step]) -> _Recording:
        calls_library = any(isinstance(step, RecordedLibraryCall) for step in steps)
        if calls_library and self._may_capture():
            try:
                self._capturer = self._capturer or Capturer(self._queue.resources)
                return _Recording([_Graph(steps, self._queue, self._capturer)], False, self._clock)
            except RuntimeError as error:  # torch's or the driver's
                self.capture_failure = str(error).partition("\n")[0]
        parts: list[_Graph | Step] = []
        for kind, group in itertools.groupby(steps, type):
            alike = list(group)
            parts += self._as_graph(alike) if kind is RecordedLaunch and len(alike) >= LEAST_NODES else alike
        return _Recording(parts, calls_library, self._clock)

    def _as_graph(self, launches: Sequence[Step]) -> Sequence[_Graph | Step]:
        try:
            return [_Graph(launches, self._queue, None)]
        except DeviceError as error:
            warnings.warn(f"a CUDA graph could not be built, so its kernels are launched singly: {error}", stacklevel=1)
            return launches
