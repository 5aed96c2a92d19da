"""Makes torch on a CPU pass for two GPUs behind the stand-in driver. Each call must fit torch's real signature."""

import contextlib
import ctypes.util
import inspect
import sys
import threading
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
from torch._prims_common import suggest_memory_format

from nox.codegen.triton import build, tuning
from nox.runtime import libraries, storage
from nox.runtime.cuda import driver as cuda_driver
from nox.runtime.cuda import resources
from nox.runtime.faults import Faults
from tests.runtime.stand_in_driver import GLOBAL, RELAXED, THREAD_LOCAL, Driver

without_a_driver = pytest.mark.skipif(
    torch.cuda.is_available() or bool(ctypes.util.find_library("cuda")), reason="a real driver is installed"
)


def like(real):
    """Lets a function, or each method of a class, be called only as the real one can."""

    def checked(fake):
        if inspect.isclass(fake):
            for name, method in list(vars(fake).items()):
                if inspect.isfunction(method):
                    is_made_in_new = name == "__init__" and "__new__" in vars(real)
                    setattr(fake, name, like(real.__new__ if is_made_in_new else getattr(real, name))(method))
            return fake

        def call(*arguments, **options):
            inspect.signature(real).bind(*arguments, **options)
            return fake(*arguments, **options)

        return call

    return checked


class Allocator:
    """The private pools of torch's allocator, and the workspace that cuBLAS keeps for each stream."""

    def __init__(self):
        self.references, self.routes = Counter(), {}  # by pool; from a thread to its pool
        self.cublas_workspaces, self.used_pools = {}, set()  # the first from a stream to its pool
        self.allocated_bytes = 0

    def begin(self, device, pool):
        assert self.references.get(pool) != 0, "torch cannot reuse a pool that has been released"
        assert pool not in self.routes.values()
        self.references[pool] += 1
        self.routes[threading.get_ident()] = pool

    def end(self, device, pool):
        assert self.routes.pop(threading.get_ident()) == pool

    def release(self, device, pool):
        assert self.references[pool] > 0
        self.references[pool] -= 1

    def workspace(self, name, stream):
        """Gives the pool of a library call's workspace, or None for the ordinary one."""
        self.allocated_bytes += 512
        pool = self.routes.get(threading.get_ident())
        pool = self.cublas_workspaces.setdefault(stream, pool) if name == "matmul" else pool
        self.used_pools.add(pool)
        return pool

    def reserved_pools(self):
        """Those whose memory `empty_cache` would not free."""
        return {
            pool for pool in self.used_pools if self.references[pool] or pool in self.cublas_workspaces.values()
        } - {None}


@contextlib.contextmanager
def stand_in(monkeypatch, capability=(9, 0), shared_bytes=227 * 1024):
    driver = Driver(shared_bytes)
    driver.allocator, driver.convs = Allocator(), []
    driver.generator_is_captured = False  # torch then refuses the random draws of streams that do not capture
    for name, fake in [
        ("beginAllocateCurrentThreadToPool", "begin"),
        ("endAllocateToPool", "end"),
        ("releasePool", "release"),
    ]:
        monkeypatch.setattr(torch._C, f"_cuda_{name}", getattr(driver.allocator, fake), raising=False)
    fakes = _streams_and_graphs(driver)
    for name, fake in {**fakes, **_gpu(driver, capability)}.items():
        monkeypatch.setattr(torch.cuda, name, like(getattr(torch.cuda, name))(fake))
    monkeypatch.setattr(torch.backends.cudnn, "is_available", lambda: True)
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda self, s: driver.log.append(("protect", s.cuda_stream)))
    for name, module in list(sys.modules.items()):
        if name.startswith("nox.") and name != "nox.runtime.cuda.gpu" and "torch_device" in vars(module):
            monkeypatch.setattr(module, "torch_device", lambda name: torch.device("cpu"))
    monkeypatch.setattr(storage, "require_present", _present(storage.require_present))
    monkeypatch.setattr(storage, "Transfers", lambda size: lambda source, target: target.copy_(source))

    def build_cubins(jobs, real=build.build_cubins):
        built = real(jobs)
        driver.images.update({each.cubin.image: (printed, each) for each, (printed, _) in zip(built, jobs)})
        return built

    def on_the_stream(name, function):
        def call(*arguments, **options):
            stream = torch.cuda.current_stream().cuda_stream
            pool, is_captured = driver.allocator.workspace(name, stream), stream in driver.captures

            def work():
                assert not is_captured or driver.allocator.references[pool], "the graph's workspace is not reserved"
                function(*arguments, **options)

            driver.log.append(("library", stream))
            _check(driver.submit(stream, work))

        return call

    class Read:
        """Integers that the host reads, for which it waits."""

        def __init__(self, tensor, dtype, real=storage.integers):
            self.values = real(tensor, dtype)

        def __getitem__(self, index):
            wait()
            return self.values[index]

    def check(faults, real=Faults.check):
        wait()
        real(faults)

    def wait():
        driver.log.append(("host waits",))
        _check(
            driver.break_captures([x for s, x in driver.captures.items() if s == fakes["current_stream"]().cuda_stream])
        )

    monkeypatch.setattr(storage, "integers", Read)
    monkeypatch.setattr(Faults, "check", check)

    def retire(shared, *arguments, real=resources.Shared.retire):
        if is_open:  # a module may outlive its test
            real(shared, *arguments)

    is_open = True
    monkeypatch.setattr(resources.Shared, "retire", retire)
    for module in (build, tuning):
        monkeypatch.setattr(module, "build_cubins", build_cubins)
    for name in libraries.POOLS:
        monkeypatch.setattr(libraries, name, on_the_stream(name, getattr(libraries, name)))
    monkeypatch.setattr(libraries, "on_gpu", lambda tensor: True)
    try:
        with torch.library._scoped_library("aten", "IMPL") as aten:
            aten.impl("cudnn_convolution.out", lambda *a, out: _cudnn_convolution(driver, *a, out=out), "CPU")
            yield driver
    finally:
        is_open = False
        resources.shared.cache_clear()
        cuda_driver.context.cache_clear()
    if driver.errors:
        raise driver.errors[0]


def _check(status):
    if status:
        raise RuntimeError(f"CUDA error {status}")


def _present(require_present):
    return lambda device: require_present("cpu" if device in ("cuda", "cuda:1") else device)


def _cudnn_convolution(driver, x, w, padding, stride, dilation, groups, benchmark, deterministic, tf32, *, out):
    """torch takes the format from `out`, trusts `out` to be dense in it, and copies operands that are not."""
    layout = suggest_memory_format(out)
    assert x.ndim in (4, 5) and x.numel() and all(t.is_contiguous(memory_format=layout) for t in (x, w, out))
    driver.convs.append((layout, benchmark, tf32))
    result = torch.convolution(
        x.double(), w.double(), None, stride, padding, dilation, False, [0] * len(stride), groups
    )
    assert result.shape == out.shape
    return out.copy_(result)


def _gpu(driver, capability):
    properties = SimpleNamespace(total_memory=2**34, multi_processor_count=132)
    return {
        "is_available": lambda: True,
        "device_count": lambda: 2,
        "get_device_capability": lambda index: capability,
        "get_device_properties": lambda index: properties,
        "get_device_name": lambda index: "stand-in",
        "memory_stats": lambda index: {"allocated_bytes.all.allocated": driver.allocator.allocated_bytes},
        "memory_snapshot": lambda: [
            {"segment_pool_id": pool, "total_size": 2**21} for pool in [(0, 0), *driver.allocator.reserved_pools()]
        ],
        "get_rng_state": lambda: torch.zeros(16, dtype=torch.uint8),  # torch's tracing saves and restores it
        "set_rng_state": lambda state: None,
        "get_allocator_backend": lambda: "native",
        "graph_pool_handle": lambda: (0, next(driver.handles)),
        "synchronize": lambda device=None: _check(driver.break_captures(list(driver.captures.values()))),
    }


def _streams_and_graphs(driver):
    class Thread(threading.local):
        def __init__(self):
            self.device, self.streams = 0, {}

    thread = Thread()

    class ExternalStream:
        def __init__(self, handle, index):
            self.cuda_stream, self.index = handle, index

        def wait_event(self, event):
            assert self.cuda_stream not in driver.captures
            driver.log.append(("wait", self.cuda_stream, event.stream))

    class Event:
        def __init__(self, enable_timing=False):
            self.stream = None

        def record(self, stream):
            assert stream.cuda_stream not in driver.captures
            self.stream, self.time = stream.cuda_stream, driver.clock
            driver.log.append(("record", self.stream))

        def query(self):
            _check(driver.unsafe_call())
            return not driver.is_busy

        def synchronize(self):
            assert self.stream is not None

        def elapsed_time(self, end):
            return end.time - self.time

    def set_device(index):
        if index != thread.device:  # torch is lazy: it gives a new thread no context for the GPU that it is on
            thread.device = driver.thread.device = index

    class device:
        def __init__(self, index):
            self.index = index

        def __enter__(self):
            self.previous = thread.device
            set_device(self.index)

        def __exit__(self, *error):
            set_device(self.previous)

    def current_stream(index=None):
        index = thread.device if index is None else index
        return thread.streams.get(index) or ExternalStream(0, index)

    @contextlib.contextmanager
    def stream(new):
        old, thread.streams[new.index] = current_stream(new.index), new
        try:
            with device(new.index):
                yield
        finally:
            thread.streams[new.index] = old

    class CUDAGraph:
        """As in torch 2.11, where a failed capture leaves the allocator and the generator as they were during it."""

        def __init__(self):
            self.graph, self.executable = (ctypes.c_uint64 * 1)(), (ctypes.c_uint64 * 1)()

        def capture_begin(self, pool=None, capture_error_mode="global"):
            self.index, self.pool_id = thread.device, pool or (next(driver.handles), 0)
            driver.generator_is_captured = True
            driver.allocator.begin(self.index, self.pool_id)
            mode = {"global": GLOBAL, "thread_local": THREAD_LOCAL, "relaxed": RELAXED}[capture_error_mode]
            driver.cuStreamBeginCapture(current_stream().cuda_stream, mode)

        def capture_end(self):
            _check(driver.cuStreamEndCapture(current_stream().cuda_stream, self.graph))
            driver.allocator.end(self.index, self.pool_id)
            driver.generator_is_captured = False
            driver.cuGraphInstantiateWithFlags(self.executable, self.graph[0], 0)

        def replay(self):
            driver.cuGraphLaunch(self.executable[0], current_stream(self.index).cuda_stream)

    fakes = (ExternalStream, Event, set_device, device, current_stream, stream, CUDAGraph)
    return {fake.__name__: fake for fake in fakes}
