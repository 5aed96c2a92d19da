"""Captures a call of cuDNN or cuBLAS as a CUDA graph. Only `warm_up` does this.

The driver captures, and not `torch.cuda.CUDAGraph`: that class stops every thread's random draws while it captures,
and after a failure leaves the generator and the allocator in that state. torch is only told where to put workspace.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from nox.errors import DeviceError
from nox.runtime.cuda import driver
from nox.runtime.cuda.launch import RecordedLibraryCall
from nox.runtime.cuda.resources import Resources


class _Pool:
    """A private pool of torch's allocator. What a call frees in it stays reserved, so a graph can go on using it.

    `torch.cuda.MemPool` wraps the same calls, but ends the process if it is collected while another pool is in use.
    """

    def __init__(self, index: int) -> None:
        self._index, self.id = index, torch.cuda.graph_pool_handle()
        torch._C._cuda_beginAllocateCurrentThreadToPool(index, self.id)  # which takes a reference to the pool
        torch._C._cuda_endAllocateToPool(index, self.id)

    @contextlib.contextmanager
    def allocating(self) -> Iterator[None]:
        torch._C._cuda_beginAllocateCurrentThreadToPool(self._index, self.id)
        try:
            yield
        finally:
            torch._C._cuda_endAllocateToPool(self._index, self.id)
            self.release()

    def release(self) -> None:
        torch._C._cuda_releasePool(self._index, self.id)


@dataclass(frozen=True)
class _CaptureStream:
    """torch keeps a cuBLAS workspace for every stream that it has seen, and cannot be told to drop one.

    So a stream and the pool of that workspace are never freed, but serve one instance after another.
    """

    stream: torch.cuda.Stream
    cublas_pool: _Pool


class Capturer:
    """Captures for one instance on one GPU. Its graphs never run at once, so they share their workspace."""

    def __init__(self, resources: Resources) -> None:
        if torch.cuda.get_allocator_backend() != "native" or os.environ.get("PYTORCH_NO_CUDA_MEMORY_CACHING") == "1":
            raise DeviceError("only torch's own caching allocator can keep a graph's workspace in place")
        self._shared = shared = resources.shared
        shared.sweep()
        with shared.lock:
            if shared.idle_streams:
                self._own: _CaptureStream = shared.idle_streams.pop()
            else:
                stream = torch.cuda.ExternalStream(driver.new_stream(), shared.index)  # type: ignore[no-untyped-call]
                self._own = _CaptureStream(stream, _Pool(shared.index))
        resources.add(shared.idle_streams.append, self._own)
        self._pools = {"matmul": self._own.cublas_pool, "conv": _Pool(shared.index)}
        resources.add(self._pools["conv"].release)

    def pool_bytes(self) -> int:
        pools = {tuple(pool.id) for pool in self._pools.values()}
        segments = torch.cuda.memory_snapshot()  # type: ignore[no-untyped-call]
        return sum(each["total_size"] for each in segments if tuple(each["segment_pool_id"]) in pools)

    def capture(self, call: RecordedLibraryCall) -> Any:
        """A graph that the caller must destroy. The call must have run in this thread, so that it has its plan."""
        api, stream = driver.api(), self._own.stream
        handle = driver.stream_handle(stream.cuda_stream)
        with self._shared.lock, torch.cuda.stream(stream), self._pools[call.name].allocating():
            # In a stricter mode the allocator, which does not know of this capture, would break it by polling events.
            driver.call("cuStreamBeginCapture", handle, api.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
            try:
                call.run()
            except BaseException:
                status, graph = api.cuStreamEndCapture(handle)  # even a broken capture must be ended
                if not status:
                    api.cuGraphDestroy(graph)
                raise
            return driver.call("cuStreamEndCapture", handle)[0]
