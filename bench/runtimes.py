"""nox and its peers behind one interface. Each is imported only when used, and runs in its own best configuration."""

import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Protocol

import torch

from bench.model import Feeds, Model
from bench.models import MODELS

NOX = "nox"
ORACLE = "onnxruntime"

# Runs the model once, and returns its outputs in order.
Call = Callable[[], Iterable[Any]]


@dataclass(frozen=True)
class Job:
    """A model to run, in a form that can be sent to another process."""

    name: str
    path: Path
    threads: int

    @property
    def model(self) -> Model:
        return MODELS[self.name]

    @cached_property
    def network(self) -> torch.nn.Module | None:
        return self.model.network() if self.model.network else None

    def __reduce__(self) -> tuple[Any, ...]:
        # Leaves the loaded network behind.
        return Job, (self.name, self.path, self.threads)

    def graph(self, domain: Any = None) -> Any:
        """The model as nox imports it, over its own domain unless another is given."""
        import nox

        own = dict(self.model.domain)
        return nox.load_onnx(str(self.path), domain=own if domain is None else domain, **self.model.load_options)


class Session(Protocol):
    def bind(self, feeds: Feeds) -> Call:
        """Converts the inputs to the runtime's own type now, so that no call is timed doing it."""


class Nox:
    def __init__(self, job: Job, graph: Any = None, arch: str | None = None) -> None:
        import nox

        torch.set_num_threads(job.threads)
        self.module = nox.compile(graph or job.graph(), backend="c", arch=arch, threads=job.threads)

    def bind(self, feeds: Feeds) -> Call:
        tensors = {name: torch.from_numpy(value) for name, value in feeds.items()}
        return lambda: self.module.run(tensors).values()


class OnnxRuntime:
    def __init__(self, job: Job) -> None:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = job.threads
        options.log_severity_level = 3
        self.session = onnxruntime.InferenceSession(job.path, options, providers=["CPUExecutionProvider"])

    def bind(self, feeds: Feeds) -> Call:
        return partial(self.session.run, None, feeds)


class OpenVino:
    def __init__(self, job: Job) -> None:
        # With this entry the import of the telemetry package fails, and OpenVINO goes on without it.
        sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
        import openvino

        settings = {
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_PRECISION_HINT": "f32",
            "INFERENCE_NUM_THREADS": job.threads,
            # Without this it uses one thread of each core, which may be fewer than the others get.
            "ENABLE_HYPER_THREADING": True,
            # Pinning would outlast its round: the calling thread is the other runtimes' too.
            "ENABLE_CPU_PINNING": False,
        }
        self.request = openvino.Core().compile_model(job.path, "CPU", settings).create_infer_request()

    def bind(self, feeds: Feeds) -> Call:
        return lambda: self.request.infer(feeds, share_inputs=True, share_outputs=True).to_tuple()


class TorchEager:
    def __init__(self, job: Job) -> None:
        torch.set_num_threads(job.threads)
        self.network: Any = job.network

    def bind(self, feeds: Feeds) -> Call:
        return partial(torch.inference_mode()(self.network.forward), *map(torch.from_numpy, feeds.values()))


class TorchCompile(TorchEager):
    """`dynamic=False` compiles each shape by itself, which gives the fastest code. `None` suits a stream of shapes."""

    def __init__(self, job: Job, dynamic: bool | None) -> None:
        super().__init__(job)
        from torch._inductor import config

        torch.compiler.reset()
        config.freezing = True
        self.network = torch.compile(self.network, dynamic=dynamic)


@dataclass(frozen=True)
class Runtime:
    open: Callable[[Job], Session]
    distribution: str
    needs_network: bool = False
    # The environment variable that places its cache of compiled code, if it is a compiler.
    cache_variable: str | None = None

    def runs(self, model: Model) -> bool:
        return not self.needs_network or model.network is not None


def _torch_compile(dynamic: bool | None) -> Runtime:
    session = partial(TorchCompile, dynamic=dynamic)
    return Runtime(session, "torch", needs_network=True, cache_variable="TORCHINDUCTOR_CACHE_DIR")


PEERS = {
    ORACLE: Runtime(OnnxRuntime, "onnxruntime"),
    "torch": Runtime(TorchEager, "torch", needs_network=True),
    "openvino": Runtime(OpenVino, "openvino"),
    "torch.compile": _torch_compile(dynamic=False),
    "torch.compile-dynamic": _torch_compile(dynamic=None),
}
RUNTIMES = {NOX: Runtime(Nox, "nox-compiler", cache_variable="NOX_CACHE_DIR"), **PEERS}
