"""Times the variants of each kernel on the GPU that is present, and keeps the winners in the cache.

It happens while compiling, on memory of its own, so no kernel is ever repeated on an arena, state or input.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from msgspec import structs

from nox import symbolic as S
from nox.codegen.triton import printer
from nox.codegen.triton.build import BuiltKernel, build_cubins, toolchain_key
from nox.codegen.triton.gpus import own_gpu
from nox.codegen.triton.spec import Choices, Parameter, PrintedKernel, Settings, Variant
from nox.codegen.tuning import Point, safe_launches, typical_point, winner
from nox.errors import DeviceError
from nox.runtime import cache, storage
from nox.runtime import program as P
from nox.runtime.cuda.gpu import CudaDevice, index_of
from nox.runtime.cuda.graphs import Graphs
from nox.runtime.cuda.launch import LoadedKernel
from nox.runtime.signature import Signature

_ROUNDS, _LAUNCHES = 5, 20


@dataclass(frozen=True)
class _Contest:
    launch: P.Launch
    variants: Sequence[Variant]
    kernels: Sequence[PrintedKernel]
    entry: str  # its name in the cache


def tune(version: P.Version, signature: Signature, device: str, settings: Settings) -> dict[Hashable, Choices]:
    """The choices by `printer.identity`, with the best variant for the size that a typical point has."""
    gpu = own_gpu(device)
    if gpu is None or [each.capability for each in settings.gpus] != [gpu.capability] or settings.debug:
        raise DeviceError(
            f"tune=True times kernels on the GPU that they are built for, so {device!r} must be a CUDA device that "
            "is present, with no other arch and without debug; drop tune to get the default schedules"
        )
    point = typical_point(version, signature)
    if point is None:
        return {}
    machine = toolchain_key(), torch.cuda.get_device_name(index_of(device))
    launches = {
        printer.identity(step): structs.replace(step, kernel=replace(step.kernel, table=None))
        for step in safe_launches(version, device, point)
    }
    choices: dict[Hashable, Choices] = {}
    defaults: dict[Hashable, Variant] = {}
    winners: dict[Hashable, Variant] = {}
    contests: dict[Hashable, _Contest] = {}
    for key, launch in launches.items():
        choices[key] = printer.choices(launch, settings)
        defaults[key] = default = next(v for when, v in choices[key] if S.evaluate(when, _values(launch, point)))
        if len(variants := list(dict.fromkeys([default, *printer.candidates(launch, settings)]))) > 1:
            kernels = [printer.print_kernel(launch, "candidate", replace(settings, variant=v)) for v in variants]
            dims = [S.evaluate(dim, point) for dim in launch.dims]
            entry = f"nox_tuned_{cache.key_of(*machine, repr((variants, dims)), *(k.source for k in kernels))}"
            if kept := cache.read(entry):
                winners[key] = variants[int(kept)]
            else:
                contests[key] = _Contest(launch, variants, kernels, entry)
    built = iter(build_cubins([(kernel, gpu) for contest in contests.values() for kernel in contest.kernels]))
    for key, contest in contests.items():
        usable = {i: x for i, _ in enumerate(contest.kernels) if _is_usable(x := next(built), gpu.shared_bytes, i)}
        best = _fastest(contest, usable, device, point)
        cache.write(contest.entry, str(best).encode())
        winners[key] = contest.variants[best]
    return {
        key: [(when, best if v == defaults[key] else v) for when, v in choices[key]] for key, best in winners.items()
    }


def _values(launch: P.Launch, point: Point) -> Point:
    return {sym: S.evaluate(dim, point) for sym, dim in zip(launch.kernel.dims, launch.dims)}


def _is_usable(built: BuiltKernel, shared_bytes: int, place: int) -> bool:
    return built.cubin.shared_bytes <= shared_bytes and (place == 0 or not built.spill_bytes)


def _fastest(contest: _Contest, usable: Mapping[int, BuiltKernel], device: str, point: Point) -> int:
    launch, times = contest.launch, dict.fromkeys(range(len(contest.kernels)), math.inf)
    values = _values(launch, point)
    sizes = {buffer: -(-S.evaluate(buffer.size_bytes, point) // 256) * 256 for buffer in launch.buffers}
    offsets = {buffer: sum(list(sizes.values())[:i]) for i, buffer in enumerate(sizes)}
    with CudaDevice(device, {}, [], debug=False) as gpu:
        memory = storage.allocate(sum(sizes.values()), device, "tuning").zero_()  # zero is a valid index

        def argument(parameter: Parameter) -> Any:
            role, place = parameter.argument
            if role == "dim":
                return values[launch.kernel.dims[place]]
            buffer = launch.buffers[place]
            if role == "offset":
                return offsets[buffer]
            return memory[offsets[buffer] :] if buffer.is_argument else memory

        for place, built in usable.items():
            printed = contest.kernels[place]
            grid = tuple(S.evaluate(dim, values) for dim in printed.grid)
            kernel = LoadedKernel(built.cubin, gpu.queue)
            times[place] = _milliseconds(gpu, partial(kernel, grid, *map(argument, printed.parameters)))
    return winner(times)


def _milliseconds(gpu: CudaDevice, launch: Callable[[], None]) -> float:
    """The best of several rounds. A round is one graph, or the host's time to launch would hide a short kernel's."""
    graphs = Graphs(gpu.queue)

    def steps() -> None:
        for _ in range(_LAUNCHES):
            launch()

    graphs.run(steps, (), ())
    events = [torch.cuda.Event(enable_timing=True) for _ in range(_ROUNDS + 1)]  # type: ignore[no-untyped-call]
    for event in events:
        graphs.run(steps, (), ())
        event.record(torch.cuda.current_stream(gpu.index))
    events[-1].synchronize()
    return min(float(start.elapsed_time(end)) for start, end in itertools.pairwise(events))
