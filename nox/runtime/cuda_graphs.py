"""Replays straight runs as CUDA graphs.

The arena and the weights never move, but inputs and outputs do. They are not copied to fixed places: the nodes of the
kernels that use them are given the new addresses. A run holds no library call that touches one.
"""

from __future__ import annotations

import contextlib
import gc
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch

from nox.runtime import cuda_driver
from nox.runtime.cuda_launch import Block, Kernel, Queue

CAPACITY = 64  # graphs of runs that depend on dims; the others are few, and are all kept
SIGHTINGS = 3  # how often such a run must come with the same dims before it is captured
REMEMBERED = 1024  # the runs whose sightings are counted
IDLE_RUNS = 2048  # a graph makes way only when it has gone unused so long, or a long cycle of shapes would churn them

_capture_lock = threading.Lock()


class _Movable:
    """Stands for an input or an output during capture. One tensor may be passed for several, so each gets its own."""

    def __init__(self, position: int, tensor: torch.Tensor) -> None:
        self.position, self.data_ptr = position, tensor.data_ptr


class _Node:
    """A captured launch that uses inputs or outputs."""

    def __init__(self, handle: Any, kernel: Kernel, grid: tuple[int, int, int], arguments: Sequence[Any]) -> None:
        self._handle, self._block = handle, Block(kernel.cubin)
        self._block.fill(arguments)
        self._uses = [(i, x.position) for i, x in enumerate(arguments) if isinstance(x, _Movable)]
        self._addresses = [arguments[i].data_ptr() for i, _ in self._uses]
        self._params = params = cuda_driver.api().CUDA_KERNEL_NODE_PARAMS()
        params.func, params.sharedMemBytes = kernel.function, kernel.cubin.shared_bytes
        params.gridDimX, params.gridDimY, params.gridDimZ = grid
        params.blockDimX, params.blockDimY, params.blockDimZ = kernel.cubin.threads, 1, 1
        params.kernelParams = self._block.address

    def point_at(self, executable: int, addresses: Sequence[int]) -> None:
        """Replays that are already enqueued keep the old addresses."""
        wanted = [addresses[position] for _, position in self._uses]
        if wanted != self._addresses:
            for (index, _), address in zip(self._uses, wanted):
                self._block.set_pointer(index, address)
            cuda_driver.call("cuGraphExecKernelNodeSetParams", executable, self._handle, self._params)
            self._addresses = wanted


class _Graph:
    def __init__(self, graph: torch.cuda.CUDAGraph, nodes: Sequence[_Node], used_at: int) -> None:
        self.graph, self.nodes, self.used_at = graph, nodes, used_at
        self._executable = graph.raw_cuda_graph_exec()

    def replay(self, tensors: Sequence[torch.Tensor], queue: Queue) -> None:
        addresses = [tensor.data_ptr() for tensor in tensors]
        for node in self.nodes:
            node.point_at(self._executable, addresses)
        cuda_driver.call("cuGraphLaunch", self._executable, queue.stream)  # torch's replay only adds random state
        queue.issued += 1
        if queue.observer is not None:
            queue.observer()


class Graphs:
    """The graphs of one instance on one card. They never run at once, so they share a pool for library workspace."""

    def __init__(self, index: int, queue: Queue) -> None:
        self._index, self._queue = index, queue
        self._fixed: dict[Hashable, _Graph] = {}
        self._recent: OrderedDict[Hashable, _Graph] = OrderedDict()  # the least recently used first
        self._sightings: OrderedDict[Hashable, int] = OrderedDict()
        self._clock = 0
        self._stream: torch.cuda.Stream | None = None

    def __len__(self) -> int:
        return len(self._fixed) + len(self._recent)

    def run(
        self, steps: Callable[..., None], dims: tuple[int, ...], tensors: Sequence[torch.Tensor], at_once: bool
    ) -> None:
        """Replays the steps, or else carries them out and perhaps captures them for next time."""
        key, kept = (steps.__name__, dims), self._recent if dims else self._fixed
        self._clock += 1
        if graph := kept.get(key):
            graph.used_at = self._clock
            if dims:
                self._recent.move_to_end(key)
            graph.replay(tensors, self._queue)
            return
        # Running first also lets cuDNN and cuBLAS make this thread's handles and plans, which capture forbids.
        before = self._queue.issued
        steps(*tensors)
        if self._queue.issued > before and (not dims or ((self._is_repeated(key) or at_once) and self._has_room())):
            kept[key] = self._capture(steps, tensors)
            if len(self._recent) > CAPACITY:  # only now, because torch lets go of the pool with its last graph
                self._recent.popitem(last=False)

    def pool_bytes(self) -> int:
        """What torch has reserved for the workspace of the library calls in the graphs."""
        pool = self._pool()
        segments = torch.cuda.memory_snapshot() if pool else []  # type: ignore[no-untyped-call]
        return sum(each["total_size"] for each in segments if tuple(each["segment_pool_id"]) == pool)

    def _pool(self) -> Any:
        return next((each.graph.pool() for kept in (self._fixed, self._recent) for each in kept.values()), None)

    def _is_repeated(self, key: Hashable) -> bool:
        self._sightings[key] = count = self._sightings.pop(key, 0) + 1
        if len(self._sightings) > REMEMBERED:
            self._sightings.popitem(last=False)
        return count >= SIGHTINGS

    def _has_room(self) -> bool:
        return len(self._recent) < CAPACITY or self._clock - next(iter(self._recent.values())).used_at > IDLE_RUNS

    def _capture(self, steps: Callable[..., None], tensors: Sequence[torch.Tensor]) -> _Graph:
        # torch keeps a cuBLAS workspace for each stream. This one is only ever captured from, and only by us, so its
        # workspace lies in our pool, and no other instance's graphs can share it.
        if self._stream is None:
            self._stream = torch.cuda.ExternalStream(cuda_driver.new_stream(), self._index)  # type: ignore[no-untyped-call]
        queue, nodes = self._queue, []

        def note(kernel: Kernel, grid: tuple[int, int, int], arguments: Sequence[Any]) -> None:
            if any(isinstance(argument, _Movable) for argument in arguments):
                nodes.append(_Node(cuda_driver.last_captured_node(queue.stream), kernel, grid, arguments))

        graph = torch.cuda.CUDAGraph(keep_graph=True)  # node handles last only as long as the captured graph
        outer = queue.stream, queue.observer
        with _undisturbed(), _in_turn(self._stream, self._index):
            graph.capture_begin(pool=self._pool(), capture_error_mode="thread_local")
            try:
                queue.stream, queue.observer = cuda_driver.stream_handle(self._stream.cuda_stream), note
                steps(*(_Movable(position, tensor) for position, tensor in enumerate(tensors)))
            except BaseException:
                with contextlib.suppress(RuntimeError):  # the stream must leave capture; the first error is the cause
                    graph.capture_end()
                raise
            finally:
                queue.stream, queue.observer = outer
            graph.capture_end()
        graph.instantiate()
        return _Graph(graph, nodes, self._clock)


@contextlib.contextmanager
def _in_turn(stream: torch.cuda.Stream, index: int) -> Iterator[None]:
    """Switches to the capture stream. Before it captures, torch really runs kernels there, which reset the random state
    that all graphs on the card read. They must not overlap a replay of one of the caller's."""
    outer = torch.cuda.current_stream(index)
    stream.wait_stream(outer)
    with torch.cuda.stream(stream):
        yield
    outer.wait_stream(stream)


@contextlib.contextmanager
def _undisturbed() -> Iterator[None]:
    """torch allows one capture at a time. Collecting an old graph would abort it, and the generator state that torch
    makes for it must be ordinary tensors, or no later capture outside inference mode could update them."""
    with _capture_lock, torch.inference_mode(False):
        was_collecting = gc.isenabled()
        gc.disable()
        try:
            yield
        finally:
            if was_collecting:
                gc.enable()
