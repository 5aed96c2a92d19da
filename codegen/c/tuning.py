"""Times the schedules of each matmul and attention on this machine, and keeps the winners in the cache.

A schedule follows from a `Processor`, so the variants are those for others: with a smaller and a larger cache,
and with and without spare adders. They run while compiling, on memory of their own.
"""

from __future__ import annotations

import ctypes
import itertools
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import torch

from nox import symbolic as S
from nox.codegen.c import toolchain
from nox.codegen.c.bands import launches_of
from nox.codegen.c.printed import Printed, print_kernel
from nox.codegen.c.templates.matmul import FORMS
from nox.codegen.c.toolchain import Architecture
from nox.codegen.render import render
from nox.codegen.tuning import Point, winner
from nox.ir.kernel import Kernel
from nox.ops.attention import Attention
from nox.runtime import cache, storage
from nox.runtime import program as P
from nox.runtime.cpu.native import Native, cpu_field

_ROUNDS = 9
_FRAME_FIELDS = ("threads", "clock", "strayed", "stray_offset", "arena", "weights", "scratch")
_CACHE_FACTORS = (1, 1 / 4, 4)


class _Frame(ctypes.Structure):
    """`nox_frame` of templates/c/runs.c.j2, with no dims and no arguments."""

    _fields_ = [(name, ctypes.c_int64) for name in _FRAME_FIELDS]


def variants(launch: P.Launch, default: Printed, architecture: Architecture) -> list[Printed]:
    """The default, and the other schedules that differ from it."""
    kernels = [each.kernel for each in launches_of(launch)]
    kinds = [type(kernel.template.op) for kernel in kernels if kernel.template]
    found, own = {default.source: default}, architecture.processor
    if kinds and all(kind in FORMS or kind is Attention for kind in kinds) and not any(k.lookups for k in kernels):
        for factor, has_adders in itertools.product(_CACHE_FACTORS, (False, True)):
            other = replace(own, cache_bytes=int(own.cache_bytes * factor), has_spare_adders=has_adders)
            printed = print_kernel(launch.kernel, replace(architecture, processor=other), debug=False)
            found.setdefault(printed.source, printed)
    return list(found.values())


def choose(
    contests: Mapping[P.Launch, Sequence[Printed]],
    weights: Mapping[Kernel, Sequence[torch.Tensor | None]],
    architecture: Architecture,
    point: Point,
) -> dict[Kernel, Printed]:
    """The best variant of each launch's kernel. `weights` has the data of a launch's buffers, where there is any."""
    machine = cpu_field("model name"), cpu_field("cpu family"), architecture.name, str(torch.get_num_threads())
    entries = {
        launch: "nox_tuned_"
        + cache.key_of(*machine, repr([S.evaluate(x, point) for x in launch.dims]), *(x.source for x in printed))
        for launch, printed in contests.items()
    }
    places = {launch: int(kept) for launch, entry in entries.items() if (kept := cache.read(entry))}
    if undecided := {launch: printed for launch, printed in contests.items() if launch not in places}:
        for launch, seconds in zip(undecided, timed(undecided, weights, architecture, point)):
            places[launch] = winner(dict(enumerate(seconds)))
            cache.write(entries[launch], str(places[launch]).encode())
    return {launch.kernel: contests[launch][place] for launch, place in places.items()}


def timed(
    contests: Mapping[P.Launch, Sequence[Printed]],
    weights: Mapping[Kernel, Sequence[torch.Tensor | None]],
    architecture: Architecture,
    point: Point,
) -> list[list[float]]:
    """The median seconds of each variant. They take turns, so that a slow spell of the machine hits them all."""
    named = [
        [replace(each, name=f"variant_{i}_{j}") for j, each in enumerate(printed)]
        for i, printed in enumerate(contests.values())
    ]
    every = [each for printed in named for each in printed]
    runs = [
        {"name": f"time_{each.name}", "lines": [_call(launch, each, point)], "cycles": "INT64_MAX"}
        for launch, printed in zip(contests, named)
        for each in printed
    ]
    scratch_bytes = max(each.scratch_bytes for each in every)
    values = {"fields": [], "offsets": [], "prototypes": [each.prototype for each in every], "debug": False}
    source = render("templates/c/runs.c.j2", runs=runs, scratch_bytes=scratch_bytes, **values)
    image, _ = toolchain.build_library([each.source for each in every], source, architecture)
    native, found = Native(cache.load_library(image), None), []
    for launch, printed in zip(contests, named):
        offsets = _offsets(launch, point)
        arena = storage.allocate(offsets[-1], "cpu", "tuning").zero_()
        for buffer, data, start in zip(launch.buffers, weights[launch.kernel], offsets):
            place = arena[start:][: S.evaluate(buffer.size_bytes, point)].view(buffer.dtype.torch)
            if data is not None and data.numel() == len(place):  # it may be of another launch
                place.view(data.shape).copy_(data)
            elif buffer.dtype.is_float:
                place.normal_(generator=torch.Generator().manual_seed(0))
        native.make_frame(_Frame, arena=arena, scratch=native.scratch(scratch_bytes)).threads = native.threads()
        calls = [native.run(f"time_{each.name}") for each in printed]
        rounds = [[_seconds(call) for call in calls] for _ in range(_ROUNDS)]
        found.append([statistics.median(each) for each in zip(*rounds)])
    return found


def _offsets(launch: P.Launch, point: Point) -> list[int]:
    return [0, *itertools.accumulate(-(-S.evaluate(x.size_bytes, point) // 64) * 64 for x in launch.buffers)]


def _call(launch: P.Launch, printed: Printed, point: Point) -> str:
    offsets = _offsets(launch, point)
    arguments = [
        f"ARENA({offsets[i]})" if role == "address" else str(S.evaluate(launch.dims[i], point))
        for role, i in printed.parameters.values()
    ]
    return f"(void)since, {printed.name}({', '.join(['team', *arguments])});"


def _seconds(call: Callable[[], None]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start
