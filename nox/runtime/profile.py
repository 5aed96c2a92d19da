"""Times each kernel of a call by evaluating the program step by step."""

from __future__ import annotations

import ctypes
import functools
import json
import os
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from nox import symbolic as S
from nox.runtime import program as P
from nox.runtime.evaluator import Evaluator
from nox.runtime.formats import Sites
from nox.runtime.instance import Instance


@dataclass(frozen=True)
class Limits:
    """What the machine can do at best."""

    operations_per_second: float
    bytes_per_second: float

    def least_seconds(self, moved_bytes: int, operations: int) -> float:
        return max(moved_bytes / self.bytes_per_second, operations / self.operations_per_second)


@dataclass(frozen=True)
class Event:
    name: str
    ops: tuple[str, ...]
    start_seconds: float
    seconds: float
    bytes: int
    operations: int


@dataclass(frozen=True)
class KernelProfile:
    """One place in the program at which a kernel or a library is called, summed over the iterations of one call."""

    name: str
    ops: tuple[str, ...]
    launches: int
    seconds: float
    bytes: int
    operations: int
    share_of_limit: float | None  # of the nearer of the two limits; data that stays in a cache can take it above 1


@dataclass(frozen=True, repr=False)
class Profile:
    kernels: Sequence[KernelProfile]  # in the order in which they first ran
    events: Sequence[Event]  # of the last call
    limits: Limits | None

    @property
    def seconds(self) -> float:
        return sum(kernel.seconds for kernel in self.kernels)

    def export_chrome_trace(self, path: str | os.PathLike[str]) -> None:
        """Writes a file for chrome://tracing or Perfetto."""
        events = [
            {"name": e.name, "ph": "X", "pid": 0, "tid": 0, "ts": e.start_seconds * 1e6, "dur": e.seconds * 1e6}
            | {"args": {"ops": e.ops, "bytes": e.bytes, "operations": e.operations}}
            for e in self.events
        ]
        Path(path).write_text(json.dumps({"traceEvents": events}))

    def __repr__(self) -> str:
        rows = [["kernel", "launches", "µs", "time", "GB/s", "GFLOP/s", "of limit", "first op"]]
        for name in dict.fromkeys(kernel.name for kernel in self.kernels):
            same = [kernel for kernel in self.kernels if kernel.name == name]
            seconds = sum(kernel.seconds for kernel in same) or 1e-9
            share = sum((kernel.share_of_limit or 0) * kernel.seconds for kernel in same) / seconds
            rates = [f"{sum(getattr(k, what) for k in same) / seconds / 1e9:.1f}" for what in ("bytes", "operations")]
            times = [f"{seconds * 1e6:.1f}", f"{seconds / (self.seconds or 1e-9):.1%}"]
            limit = f"{share:.0%}" if self.limits else "-"
            rows.append([name, str(sum(k.launches for k in same)), *times, *rates, limit, "".join(same[0].ops[:1])])
        widths = [max(map(len, column)) for column in zip(*rows)]
        lines = ["  ".join([r[0].ljust(widths[0]), *map(str.rjust, r[1:-1], widths[1:]), r[-1]]).rstrip() for r in rows]
        lines.append(f"{self.seconds * 1e3:.3f} ms in {sum(kernel.launches for kernel in self.kernels)} launches")
        if self.limits:
            peak, bandwidth = self.limits.operations_per_second / 1e9, self.limits.bytes_per_second / 1e9
            lines[-1] += f"; the measured limits are {peak:.0f} GFLOP/s and {bandwidth:.0f} GB/s"
        return "\n".join(lines)


Work = tuple[Any, str, tuple[str, ...], int, int]
"""A launch: its place in the program, its name, its nodes, its bytes and its operations."""


def measure(
    instance: Instance, program: P.Program | Sites, call: Callable[[], object], repeats: int, limits: Limits | None
) -> Profile:
    """Profiles `call`, which runs the instance once. Times are medians. The instance is of no other use afterwards."""
    watch, module = _Stopwatch(instance), instance.executable.module
    if isinstance(program, Sites):
        for code in instance.code.values():
            if hasattr(code, "using"):  # a replayed graph would hide its kernels
                code.run = lambda steps, dims, *tensors: steps(*tensors)
        call = functools.partial(program.trace, module, call, watch.start)
    else:
        instance.instantiate(_Timed(program, vars(module), watch).instantiate)
    _, *calls = (watch.events_of(call) for _ in range(repeats + 1))
    by_place: dict[Any, list[list[Event]]] = {}
    for i, events in enumerate(calls):
        for place, event in events:
            by_place.setdefault(place, [[] for _ in calls])[i].append(event)
    kernels = []
    for runs in by_place.values():
        seconds, last = statistics.median(sum(event.seconds for event in run) for run in runs), runs[-1]
        moved, operations = sum(event.bytes for event in last), sum(event.operations for event in last)
        share = limits.least_seconds(moved, operations) / max(seconds, 1e-9) if limits else None
        first = next(event for run in runs for event in run)
        kernels.append(KernelProfile(first.name, first.ops, len(last), seconds, moved, operations, share))
    return Profile(kernels, [event for _, event in calls[-1]], limits)


class _Stopwatch:
    def __init__(self, instance: Instance) -> None:
        self._code = instance.code

    def events_of(self, call: Callable[[], object]) -> list[tuple[Any, Event]]:
        self._events: list[tuple[Any, Event]] = []
        self._begin = self._now()
        call()
        return self._events

    def start(self, work: Sequence[Work], is_native: bool) -> Callable[[], None]:
        """Starts timing one statement, and returns what stops it. A native run times its own launches."""
        clock, start = (ctypes.c_int64 * len(work))(), self._now()
        if is_native:
            self._code["cpu"].frame.clock = ctypes.addressof(clock)

        def stop() -> None:
            at, spans = start - self._begin, [ns / 1e9 for ns in clock] if is_native else [self._now() - start]
            for (place, name, ops, *amounts), seconds in zip(work, spans):
                self._events.append((place, Event(name, ops, at, seconds, *amounts)))
                at += seconds

        return stop

    def _now(self) -> float:
        for gpu in self._code.keys() - {"cpu"}:
            torch.cuda.synchronize(gpu)
        return time.perf_counter()


class _Timed(Evaluator):
    def __init__(self, program: P.Program, kernels: Mapping[str, Any], watch: _Stopwatch) -> None:
        super().__init__(program, kernels)
        self._watch = watch

    def launch(self, step: P.Dispatch | P.Call | P.NativeRun, function: Callable[[], object]) -> None:
        work = [
            (x, x.name, x.origin, S.evaluate(x.moved_bytes, self.dims), S.evaluate(x.operations, self.dims))
            for x in (step.steps if isinstance(step, P.NativeRun) else filter(P.is_launch, [step]))
        ]
        stop = self._watch.start(work, isinstance(step, P.NativeRun))
        function()
        stop()
