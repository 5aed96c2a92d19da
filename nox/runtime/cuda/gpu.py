"""The CUDA device layer: runs each call on torch's current stream."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial, wraps
from typing import Any, Self

import torch

from nox.runtime import libraries
from nox.runtime.arguments import torch_device
from nox.runtime.cuda import driver
from nox.runtime.cuda.buckets import Buckets
from nox.runtime.cuda.graphs import Graphs
from nox.runtime.cuda.launch import Cubin, LoadedKernel, Queue
from nox.runtime.triton_device import Device, Entry, Launcher, Steps

CAPABILITIES = (80, 86, 87, 89, 90, 100, 103, 120, 121)  # those that `arch` can name


def way_out(capability: int) -> str:
    """How to get a module for a GPU that cannot run the one at hand."""
    if capability < min(CAPABILITIES):
        return f"nox needs sm_{min(CAPABILITIES)} or newer, so compile with device='cpu' or use a newer GPU"
    if capability in CAPABILITIES:
        return f"compile it again with arch='sm_{capability}'"
    return "compile it again on this machine, with no arch"


def index_of(device: str) -> int:
    return torch_device(device).index or 0


def capability_of(device: str) -> int:
    major, minor = torch.cuda.get_device_capability(index_of(device))
    return 10 * major + minor


def runs_on(built: int, gpu: int) -> bool:
    """A cubin also runs on later GPUs of its generation, but from sm_90 on Triton builds for one GPU alone."""
    return built == gpu or (built < 90 and built < gpu and built // 10 == gpu // 10)


class CudaDevice(Device):
    """One instance's use of one GPU. Each call runs inside it, under the instance's lock."""

    def __init__(self, name: str, entries: Mapping[str, Entry], cubins: Sequence[Cubin], debug: bool) -> None:
        super().__init__(name, entries)
        self.index = index_of(name)
        self.queue = Queue(self.index)
        self.graphs = Graphs(self.queue)
        self.buckets: dict[str, Buckets] = {}  # by the name of their steps
        self.knows_grids = True  # edited steps may launch other grids than their `programs` tells
        for function, pool in libraries.POOLS.items():
            setattr(self, function, partial(self.queue.call_library, pool, getattr(self, function)))
        self.library_peak_bytes = 0
        self.engines: Any = None  # TensorRT's, which have a `workspace`
        self.debug, self._context = debug, driver.context(self.index)
        self._replays = not debug and os.environ.get("NOX_CUDA_GRAPHS") != "0"
        self._done = self.queue.resources.done
        self._last_stream: int | None = None
        self._streams: dict[int, Any] = {}  # the driver's handle for each stream that has been used
        self._memory: list[torch.Tensor] = []
        self._calls: list[tuple[Any, torch.cuda.Stream, bool, Any]] = []  # a custom op may enter again
        with self:
            self._kernels = {} if debug else {cubin.name: LoadedKernel(cubin, self.queue) for cubin in cubins}

    def __enter__(self) -> CudaDevice:
        guard, outer = torch.cuda.device(self.index), self.queue.stream
        guard.__enter__()  # type: ignore[no-untyped-call]
        try:
            driver.call("cuCtxSetCurrent", self._context)  # a new thread has no context until torch needs one
            stream = torch.cuda.current_stream(self.index)
            handle = self._streams.get(stream.cuda_stream) or self._adopt(stream)
            # While the caller captures a graph nothing runs, and ordering its replays is the caller's task.
            is_captured = driver.is_capturing(handle)
            if not is_captured and self._last_stream not in (None, stream.cuda_stream):
                stream.wait_event(self._done)
        except BaseException:
            guard.__exit__(None, None, None)
            raise
        self._calls.append((guard, stream, is_captured, outer))
        self.queue.stream = handle
        return self

    def __exit__(self, *error: object) -> None:
        guard, stream, is_captured, self.queue.stream = self._calls.pop()
        try:
            if not is_captured:
                self._done.record(stream)
                self._last_stream = stream.cuda_stream
        finally:
            guard.__exit__(None, None, None)

    def using(self, arenas: Mapping[str, torch.Tensor], weights: Mapping[str, torch.Tensor]) -> Self:
        self._memory = [table[self.name] for table in (arenas, weights) if self.name in table]
        self._memory += [self.engines.workspace] if self.engines else []
        self._streams.clear()
        return self

    def launcher(self, kernel: Any) -> Launcher:
        return super().launcher(kernel) if self.debug else self._kernels[kernel.fn.__name__]

    def run(self, steps: Callable[..., None], dims: tuple[int, ...], *tensors: torch.Tensor) -> None:
        if self._may_replay():
            self.graphs.run(steps, dims, tensors)
        else:
            steps(*tensors)

    def replayed(self, programs: Callable[..., Sequence[int]], *values: Sequence[int]) -> Callable[[Steps], Steps]:
        def decorate(steps: Steps) -> Steps:
            buckets = self.buckets.setdefault(steps.__name__, Buckets(self.queue, steps, programs, values))

            def run(*arguments: Any) -> None:
                if self._may_replay():
                    buckets.run(arguments[: len(values)], arguments[len(values) :])
                else:
                    steps(*arguments)

            return run

        def for_exact_dims(steps: Steps) -> Steps:
            def run(*arguments: Any) -> None:
                dims = arguments[: len(values)]
                self.run(wraps(steps)(partial(steps, *dims)), dims, *arguments[len(values) :])

            return run

        return decorate if self._replays and self.knows_grids else for_exact_dims

    def make_current(self) -> None:
        torch.cuda.set_device(self.index)
        driver.call("cuCtxSetCurrent", self._context)

    def _may_replay(self) -> bool:
        _, _, is_captured, _ = self._calls[-1]
        return self._replays and not is_captured

    def _adopt(self, stream: torch.cuda.Stream) -> Any:
        for tensor in self._memory:  # once freed, torch must not hand it out while this stream still works on it
            tensor.record_stream(stream)
        self._streams[stream.cuda_stream] = handle = driver.stream_handle(stream.cuda_stream)
        return handle
