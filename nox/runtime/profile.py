"""Times each kernel of a call by following the generated module line by line. The module itself is not changed."""

from __future__ import annotations

import ctypes
import json
import os
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import Any

import torch

from nox.runtime.instance import Instance
from nox.runtime.listing import Cost, Site


@dataclass(frozen=True)
class Limits:
    """What the machine can do at best."""

    operations_per_second: float
    bytes_per_second: float

    def least_seconds(self, moved_bytes: int, operations: int) -> float:
        return max(moved_bytes / self.bytes_per_second, operations / self.operations_per_second)


@dataclass(frozen=True)
class Event:
    cost: Cost
    start_seconds: float
    seconds: float
    bytes: int
    operations: int


@dataclass(frozen=True)
class KernelProfile:
    """One place in the program at which a kernel or a library is called, summed over the trips of one call."""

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
            {"name": e.cost.name, "ph": "X", "pid": 0, "tid": 0, "ts": e.start_seconds * 1e6, "dur": e.seconds * 1e6}
            | {"args": {"ops": e.cost.ops, "bytes": e.bytes, "operations": e.operations}}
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


def measure(instance: Instance, call: Callable[[], object], repeats: int, limits: Limits | None) -> Profile:
    """Profiles `call`, which runs the instance once. Times are medians. The instance is of no other use afterwards."""
    for code in instance.code.values():
        if hasattr(code, "using"):  # a replayed graph would hide its kernels
            code.run = lambda steps, dims, *tensors: steps(*tensors)
    call()
    calls = [_Tracer(instance).follow(call) for _ in range(repeats)]
    by_cost: dict[Cost, list[list[Event]]] = {}
    for i, events in enumerate(calls):
        for event in events:
            by_cost.setdefault(event.cost, [[] for _ in calls])[i].append(event)
    kernels = []
    for cost, runs in by_cost.items():
        seconds, last = statistics.median(sum(event.seconds for event in run) for run in runs), runs[-1]
        moved, operations = sum(event.bytes for event in last), sum(event.operations for event in last)
        share = limits.least_seconds(moved, operations) / max(seconds, 1e-9) if limits else None
        kernels.append(KernelProfile(cost.name, cost.ops, len(last), seconds, moved, operations, share))
    return Profile(kernels, calls[-1], limits)


class _Tracer:
    def __init__(self, instance: Instance) -> None:
        self._file = instance.executable.module.__file__
        self._sites = {line: site for site in instance.executable.sites for line in site.lines}
        self._cards = [device for device in instance.code if device != "cpu"]
        self._frame = getattr(instance.code.get("cpu"), "frame", None)
        self._clock = (ctypes.c_int64 * max((len(site.costs) for site in self._sites.values()), default=0))()
        self._open: tuple[Site, dict[str, Any], float] | None = None
        self._events: list[tuple[Cost, float, float, dict[str, Any]]] = []

    def follow(self, call: Callable[[], object]) -> list[Event]:
        if self._frame is not None:
            self._frame.clock = ctypes.addressof(self._clock)
        outer, begin = sys.gettrace(), time.perf_counter()
        sys.settrace(lambda frame, *_: self._on_line if frame.f_code.co_filename == self._file else None)
        try:
            call()
        finally:
            sys.settrace(outer)
            if self._frame is not None:
                self._frame.clock = 0
        return [
            Event(cost, start - begin, seconds, eval(cost.bytes, dims), eval(cost.operations, dims))
            for cost, start, seconds, dims in self._events
        ]

    def _on_line(self, frame: FrameType | None, event: str, _: Any) -> Any:
        assert frame is not None
        site = self._sites.get(frame.f_lineno) if event == "line" else None
        if self._open and (self._open[0] is not site or len(site.lines) == 1):
            (done, dims, start), self._open = self._open, None
            spans = [ns / 1e9 for ns in self._clock] if done.is_native else [self._now() - start]
            for cost, seconds in zip(done.costs, spans):
                self._events.append((cost, start, seconds, dims))
                start += seconds
        if site and not self._open:
            dims = {}
            while frame:
                if frame.f_code.co_filename == self._file:
                    dims.update({name: n for name, n in frame.f_locals.items() if isinstance(n, int)})
                frame = frame.f_back
            self._open = site, dims, self._now()
        return self._on_line

    def _now(self) -> float:
        for card in self._cards:
            torch.cuda.synchronize(card)
        return time.perf_counter()
