"""Builds CUDA graphs early, and takes the first-call costs of cuDNN and cuBLAS by rehearsing calls on zeros."""

from __future__ import annotations

import bisect
import contextlib
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch

from nox import symbolic as S
from nox.errors import DeviceError, NoxError
from nox.runtime import libraries
from nox.runtime.arguments import torch_device
from nox.runtime.cuda.gpu import CudaDevice
from nox.runtime.external import LibraryFunction
from nox.runtime.instance import Instance
from nox.runtime.signature import Signature, channels_last_order
from nox.symbolic import search

MAX_LAUNCHES = 20_000  # on zeros, a loop that ends by data may never end

Point = Mapping[S.Sym, int]


@dataclass(frozen=True)
class LibraryWorkspace:
    """The memory on one GPU that cuDNN, cuBLAS and TensorRT take from torch's allocator, outside the arena."""

    graph_pool_bytes: int  # held now, for all of the module's CUDA graphs together
    largest_call_bytes: int  # the most that one library call took while warming up; 0 before that
    tensorrt_bytes: int = 0  # the one workspace of all the module's engines


class _LongEnough(Exception):
    """Ends a rehearsal."""


def library_workspace(instance: Instance) -> dict[str, LibraryWorkspace]:
    with instance.lock:
        return {
            c.name: LibraryWorkspace(
                c.graphs.pool_bytes(), c.library_peak_bytes, c.engines.workspace_bytes if c.engines else 0
            )
            for c in _gpus(instance)
        }


def warm_up(instance: Instance, points: Sequence[Point] | None) -> None:
    """By default at the top of the domain and at each gear. State is kept, and custom ops are not called."""
    executable, gpus = instance.executable, _gpus(instance)
    if not gpus:
        return
    for gpu in gpus:
        with instance.lock, gpu:
            for buckets in gpu.buckets.values():
                buckets.prepare()
    if all(gpu.buckets and not gpu.engines for gpu in gpus) and not any(
        isinstance(x, LibraryFunction) for x in executable.externals
    ):
        return
    with instance.lock, contextlib.ExitStack() as stack:
        for gpu in gpus:
            stack.enter_context(gpu)
            stack.enter_context(_rehearsing(gpu))
        versions = instance.versions(executable.module.instantiate, lambda write, *_, **__: write(), _give_zeros)
        if points is None:
            gears = [dict(zip(instance.signature.values, key)) for key in versions if key is not None]
            points = [*_top(instance.signature), *gears]
        slots = (*executable.state_slots, *executable.fault_slots)
        lasting = [instance.arenas[s.device][s.offset_bytes : s.offset_bytes + s.size_bytes] for s in slots]
        saved = [part.to("cpu", copy=True) for part in lasting]
        try:
            for point in points:
                for part in lasting:
                    part.zero_()
                for gpu in gpus:
                    gpu.queue.issued = 0
                _rehearse(instance.signature, versions, point)
        finally:
            for part, before in zip(lasting, saved):
                part.copy_(before)
        failures = {gpu.name: gpu.graphs.capture_failure for gpu in gpus if gpu.graphs.capture_failure}
    for device, failure in failures.items():
        warnings.warn(
            f"capturing a call of cuDNN or cuBLAS on {device} failed ({failure}), so such calls stay outside CUDA "
            "graphs, which is slower; if another thread synchronized the GPU meanwhile, call warm_up again",
            stacklevel=3,
        )


def _rehearse(signature: Signature, versions: Mapping[Any, Callable[..., Any]], point: Point) -> None:
    inputs = []
    for spec in signature.inputs:
        shape = [
            S.evaluate(dim, point) for dim in (channels_last_order(spec.dims) if spec.channels_last else spec.dims)
        ]
        inputs.append(torch.zeros(shape, dtype=spec.dtype.torch, device=torch_device(spec.device)))

    def new_output(index: int, shape: Sequence[int]) -> torch.Tensor:
        spec = signature.outputs[index]
        return torch.empty(shape, dtype=spec.dtype.torch, device=torch_device(spec.device))

    dims = tuple(point[sym] for sym in signature.values)
    try:
        versions.get(dims, versions[None])(*inputs, *dims, new_output)
    except _LongEnough:
        pass
    except DeviceError:
        raise
    except NoxError as error:
        where = {sym.name: n for sym, n in point.items()}
        warnings.warn(f"warming up at {where} on zeros stopped early ({error}); call with real inputs", stacklevel=4)


@contextlib.contextmanager
def _rehearsing(gpu: CudaDevice) -> Iterator[None]:
    """Lets runs be captured, bounds the work, and measures what each library call allocates."""

    def allocated_bytes() -> int:
        return int(torch.cuda.memory_stats(gpu.index).get("allocated_bytes.all.allocated", 0))  # it only ever grows

    def measured(function: Callable[..., None]) -> Callable[..., None]:
        def call(*arguments: Any, **options: Any) -> None:
            before = allocated_bytes()
            function(*arguments, **options)
            gpu.library_peak_bytes = max(gpu.library_peak_bytes, allocated_bytes() - before)

        return call

    def bound() -> None:
        if gpu.queue.issued > MAX_LAUNCHES:
            raise _LongEnough

    functions = {name: getattr(gpu, name) for name in libraries.POOLS}
    vars(gpu).update({name: measured(function) for name, function in functions.items()})
    gpu.queue.observer = bound
    gpu.graphs.is_warming_up, gpu.graphs.capture_failure = True, None
    try:
        yield
    finally:
        vars(gpu).update(functions)
        gpu.queue.observer, gpu.graphs.is_warming_up = None, False


def _gpus(instance: Instance) -> list[CudaDevice]:
    """Under `debug` there are no graphs, and speed is not the point."""
    return [code for code in instance.code.values() if isinstance(code, CudaDevice) and not code.debug]


def _give_zeros(inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]) -> Any:
    for output in outputs:
        output.zero_()
    return SimpleNamespace(wait=lambda: None)  # for a call that is only started


def _top(signature: Signature) -> list[Point]:
    """The valid point whose dims are largest, the earlier ones first."""
    box = dict(signature.values)
    conditions = [condition for condition, _ in signature.constraints]
    for sym, values in signature.values.items():
        possible = values[: bisect.bisect(values, search.maximise(sym, box, conditions) or 0)]
        fitting = (n for n in reversed(possible) if next(search.points({**box, sym: [n]}, conditions), None))
        box[sym] = [next(fitting)]
    return [{sym: values[0] for sym, values in box.items()}]
