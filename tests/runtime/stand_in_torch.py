"""Makes torch on a CPU pass for two cards behind the stand-in driver. Each call must fit torch's real signature."""

import contextlib
import gc
import inspect
import sys
import threading
import weakref
from types import SimpleNamespace

import torch
from torch._prims_common import suggest_memory_format

from nox.codegen.triton import backend, build, tuning
from nox.runtime import cuda_driver, library, storage
from tests.runtime.stand_in_driver import Capture, Driver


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


@contextlib.contextmanager
def stand_in(monkeypatch, capability=(9, 0), shared_bytes=227 * 1024):
    driver = Driver(shared_bytes)
    driver.pools, driver.workspace_bytes, driver.convs = {}, 0, []
    fakes = _streams_and_graphs(driver)
    for name, fake in {**fakes, **_card(driver, capability)}.items():
        monkeypatch.setattr(torch.cuda, name, like(getattr(torch.cuda, name))(fake))
    monkeypatch.setattr(torch.backends.cudnn, "is_available", lambda: True)
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda self, s: driver.log.append(("protect", s.cuda_stream)))
    for name, module in list(sys.modules.items()):
        if name.startswith("nox.") and name != "nox.runtime.cuda" and "torch_device" in vars(module):
            monkeypatch.setattr(module, "torch_device", lambda name: torch.device("cpu"))
    monkeypatch.setattr(storage, "require_present", _present(storage.require_present))
    monkeypatch.setattr(storage, "Transfers", lambda size: lambda source, target: target.copy_(source))

    def build_cubins(jobs):
        built = build.build_cubins(jobs)
        driver.images.update({each.cubin.image: (printed, each) for each, (printed, _) in zip(built, jobs)})
        return built

    def on_the_stream(function):
        def call(*arguments, **options):
            driver.workspace_bytes += 512
            driver.submit(torch.cuda.current_stream().cuda_stream, lambda: function(*arguments, **options))

        return call

    for module in (backend, tuning):
        monkeypatch.setattr(module, "build_cubins", build_cubins)
    for name in ("conv", "matmul"):
        monkeypatch.setattr(library, name, on_the_stream(getattr(library, name)))
    monkeypatch.setattr(library, "on_card", lambda tensor: True)
    try:
        with torch.library._scoped_library("aten", "IMPL") as aten:
            aten.impl("cudnn_convolution.out", lambda *a, out: _cudnn_convolution(driver, *a, out=out), "CPU")
            yield driver
    finally:
        cuda_driver.function.cache_clear()
        cuda_driver.context.cache_clear()
    if driver.errors:
        raise driver.errors[0]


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


def _card(driver, capability):
    properties = SimpleNamespace(total_memory=2**34, multi_processor_count=132)
    return {
        "is_available": lambda: True,
        "device_count": lambda: 2,
        "get_device_capability": lambda index: capability,
        "get_device_properties": lambda index: properties,
        "get_device_name": lambda index: "stand-in",
        "memory_stats": lambda index: {"allocated_bytes.all.allocated": driver.workspace_bytes},
        "memory_snapshot": lambda: [{"segment_pool_id": pool, "total_size": 2**21} for pool in [(0, 0), *driver.pools]],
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

        def wait_stream(self, other):
            assert not {self.cuda_stream, other.cuda_stream} & driver.captures.keys()
            driver.log.append(("follow", self.cuda_stream, other.cuda_stream))

    class Event:
        def __init__(self, enable_timing=False):
            self.stream = None

        def record(self, stream):
            assert stream.cuda_stream not in driver.captures
            self.stream, self.time = stream.cuda_stream, driver.clock

        def synchronize(self):
            assert self.stream is not None

        def elapsed_time(self, end):
            return end.time - self.time

    def set_device(index):
        if index != thread.device:  # torch is lazy: it gives a new thread no context for the card that it is on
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
        def __init__(self, keep_graph=False):
            self.keeps_graph, self.executable = keep_graph, None

        def capture_begin(self, pool=None, capture_error_mode="global"):
            self.capture, self.index = Capture(current_stream().cuda_stream), thread.device
            assert not gc.isenabled() or capture_error_mode == "global"
            assert self.capture.stream and self.capture.stream not in driver.captures
            self.pool_id = pool or (next(driver.handles), 0)
            assert pool is None or driver.pools[pool], "torch cannot reuse a pool whose graphs have all gone"
            driver.pools.setdefault(self.pool_id, weakref.WeakSet()).add(self)
            driver.captures[self.capture.stream] = self.capture

        def capture_end(self):
            del driver.captures[current_stream().cuda_stream]

        def instantiate(self):
            assert self.keeps_graph
            self.executable = next(driver.handles)
            driver.executables[self.executable] = dict(self.capture.nodes)

        def raw_cuda_graph_exec(self):
            assert self.executable
            return self.executable

        def pool(self):
            return self.pool_id

        def replay(self):
            driver.cuGraphLaunch(self.executable, current_stream(self.index).cuda_stream)

    fakes = (ExternalStream, Event, set_device, device, current_stream, stream, CUDAGraph)
    return {fake.__name__: fake for fake in fakes}
