"""A CUDA graph that is built node by node from recorded steps. That captures no stream, so other threads cannot tell.

The arena and the weights never move, but inputs and outputs do. They are not copied to fixed places: the nodes of the
kernels that use them are given the new addresses, and likewise new dims.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from nox.runtime.cuda import driver
from nox.runtime.cuda.capture import Capturer
from nox.runtime.cuda.launch import Block, Queue, RecordedLaunch, RecordedLibraryCall
from nox.runtime.cuda.resources import Release

Step = RecordedLaunch | RecordedLibraryCall


class Varying(int):
    """Stands in a recording for a dim or for a tensor's address, which each replay gives anew at this position."""

    position: int

    def data_ptr(self) -> int:
        return self


def record(queue: Queue, steps: Callable[..., None], values: Sequence[int]) -> list[Step]:
    """What `steps` would enqueue if it were given these dims and addresses. Nothing runs."""
    arguments, recording = list(map(Varying, values)), list[Step]()
    for position, argument in enumerate(arguments):
        argument.position = position
    try:
        queue.recording = recording
        steps(*arguments)
    finally:
        queue.recording = None
    return recording


class _KernelNode:
    def __init__(self, graph: Any, after: Sequence[Any], launch: RecordedLaunch) -> None:
        cubin, arguments = launch.kernel.cubin, launch.arguments
        self._block = Block(cubin)
        self._block.fill(arguments)
        self.uses = [(i, x.position) for i, x in enumerate(arguments) if isinstance(x, Varying)]
        self._values = [int(arguments[i]) for i, _ in self.uses]
        self._programs = launch.grid[0]
        self._params = params = driver.api().CUDA_KERNEL_NODE_PARAMS()
        params.func, params.sharedMemBytes = launch.kernel.function, cubin.shared_bytes
        params.gridDimX, params.gridDimY, params.gridDimZ = launch.grid
        params.blockDimX, params.blockDimY, params.blockDimZ = cubin.threads, 1, 1
        params.kernelParams = self._block.address
        (self.handle,) = driver.call("cuGraphAddKernelNode", graph, after, len(after), params)

    def give(self, executable: Any, values: Sequence[int]) -> None:
        """Replays that are already enqueued keep the old values."""
        wanted = [values[position] for _, position in self.uses]
        if wanted != self._values:
            self._values = []  # an interrupt must not leave a wrong belief about the node
            for (index, _), value in zip(self.uses, wanted):
                self._block.set(index, value)
            driver.call("cuGraphExecKernelNodeSetParams", executable, self.handle, self._params)
            self._values = wanted

    def widen(self, executable: Any, programs: int) -> None:
        if programs > self._programs:
            self._params.gridDimX = int(programs)
            driver.call("cuGraphExecKernelNodeSetParams", executable, self.handle, self._params)
            self._programs = programs


class Graph:
    """A chain of nodes. The driver's graph is kept beside its executable, because updates name its nodes."""

    def __init__(self, steps: Sequence[Step], queue: Queue, capturer: Capturer | None = None) -> None:
        self._queue, self._releases = queue, list[Release]()
        self._kernels: list[_KernelNode] = []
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
        self._varying = [node for node in self._kernels if node.uses]

    def _add(self, graph: Any, after: Sequence[Any], step: Step, capturer: Capturer | None) -> Any:
        if isinstance(step, RecordedLaunch):
            self._kernels.append(node := _KernelNode(graph, after, step))
            return node.handle
        assert capturer is not None
        child = capturer.capture(step)
        try:
            return driver.call("cuGraphAddChildGraphNode", graph, after, len(after), child)[0]  # takes a copy
        finally:
            driver.call("cuGraphDestroy", child)

    def replay(self, values: Sequence[int]) -> None:
        for node in self._varying:
            node.give(self._executable, values)
        driver.call("cuGraphLaunch", self._executable, self._queue.stream)
        self._queue.note_issued()

    def widen(self, programs: Sequence[int]) -> None:
        """Gives each kernel at least so many programs."""
        for node, count in zip(self._kernels, programs, strict=True):
            node.widen(self._executable, count)

    def destroy(self) -> None:
        """The driver lets replays that are in flight finish."""
        while self._releases:
            self._queue.resources.release_now(self._releases.pop())
