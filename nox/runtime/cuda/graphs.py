"""Replays a run that calls cuDNN or cuBLAS as a CUDA graph, which holds only for the dims that it was built for.

The kernels of a library call can only be had by capture: `warm_up` does that and makes the call a child graph. Until
then the call is made directly, between the graphs of the launches around it. A run holds no library call that touches
an input or an output.
"""

from __future__ import annotations

import itertools
import warnings
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import torch

from nox.errors import DeviceError
from nox.runtime.cuda import driver
from nox.runtime.cuda.capture import Capturer
from nox.runtime.cuda.launch import Queue, RecordedLaunch, RecordedLibraryCall
from nox.runtime.cuda.nodes import Graph, Step, Varying, record

LEAST_NODES = 3  # fewer are launched faster than a graph is updated and replayed
CAPACITY = 64  # graphs of runs that depend on dims; the others are few, and are all kept
SIGHTINGS = 3  # how often such a run must come with the same dims before it gets a graph
REMEMBERED = 1024  # the runs whose sightings are counted
IDLE_RUNS = 2048  # a graph makes way only when it has gone unused so long, or a long cycle of shapes would churn them


def try_to_build(launches: Sequence[Step], queue: Queue) -> Graph | None:
    try:
        return Graph(launches, queue)
    except DeviceError as error:
        warnings.warn(f"a CUDA graph could not be built, so its kernels are launched singly: {error}", stacklevel=1)
        return None


@dataclass
class _Recording:
    """A recorded run: its graphs, and the steps that are in none."""

    parts: Sequence[Graph | Step]
    awaits_capture: bool
    used_at: int

    def replay(self, tensors: Sequence[torch.Tensor]) -> None:
        for part in self.parts:
            if isinstance(part, Graph):
                part.replay([tensor.data_ptr() for tensor in tensors])
            elif isinstance(part, RecordedLaunch):
                part.kernel(part.grid, *(tensors[x.position] if type(x) is Varying else x for x in part.arguments))
            else:
                part.run()

    def destroy(self) -> None:
        for part in self.parts:
            if isinstance(part, Graph):
                part.destroy()


class Graphs:
    """Those of one instance on one GPU."""

    def __init__(self, queue: Queue) -> None:
        self.is_warming_up = False  # a run then gets its graph at first sight, with its library calls in it
        self.capture_failure: str | None = None  # nothing more is captured until this is cleared
        self._queue = queue
        self._fixed: dict[Hashable, _Recording] = {}
        self._recent: OrderedDict[Hashable, _Recording] = OrderedDict()  # the least recently used first
        self._sightings: OrderedDict[Hashable, int] = OrderedDict()
        self._clock = 0
        self._capturer: Capturer | None = None

    def __len__(self) -> int:
        return len(self._fixed) + len(self._recent)

    def run(self, steps: Callable[..., None], dims: tuple[int, ...], tensors: Sequence[torch.Tensor]) -> None:
        """Replays the steps, or else carries them out and perhaps records them for next time."""
        key, kept = (steps.__name__, dims), self._recent if dims else self._fixed
        self._clock += 1
        if known := kept.get(key):
            known.used_at = self._clock
            if dims:
                self._recent.move_to_end(key)
            if not (known.awaits_capture and self._may_capture()):
                known.replay(tensors)
                return
        # Running first also lets cuDNN and cuBLAS make this thread's handles and plans, which a capture cannot.
        steps(*tensors)
        if known or not dims or ((self._is_repeated(key) or self.is_warming_up) and self._has_capacity()):
            with driver.relaxed():
                kept[key] = self._build(record(self._queue, steps, [tensor.data_ptr() for tensor in tensors]))
                if known:
                    known.destroy()
                if len(self._recent) > CAPACITY:
                    self._recent.popitem(last=False)[1].destroy()

    def pool_bytes(self) -> int:
        """What torch has reserved for the workspace of the library calls in the graphs."""
        return self._capturer.pool_bytes() if self._capturer else 0

    def _may_capture(self) -> bool:
        return self.is_warming_up and self.capture_failure is None

    def _is_repeated(self, key: Hashable) -> bool:
        self._sightings[key] = count = self._sightings.pop(key, 0) + 1
        if len(self._sightings) > REMEMBERED:
            self._sightings.popitem(last=False)
        return count >= SIGHTINGS

    def _has_capacity(self) -> bool:
        return len(self._recent) < CAPACITY or self._clock - next(iter(self._recent.values())).used_at > IDLE_RUNS

    def _build(self, steps: Sequence[Step]) -> _Recording:
        calls_library = any(isinstance(step, RecordedLibraryCall) for step in steps)
        if calls_library and self._may_capture():
            try:
                self._capturer = self._capturer or Capturer(self._queue.resources)
                return _Recording([Graph(steps, self._queue, self._capturer)], False, self._clock)
            except RuntimeError as error:  # torch's or the driver's
                self.capture_failure = str(error).partition("\n")[0]
        parts: list[Graph | Step] = []
        for kind, group in itertools.groupby(steps, type):
            alike = list(group)
            graph = try_to_build(alike, self._queue) if kind is RecordedLaunch and len(alike) >= LEAST_NODES else None
            parts += [graph] if graph else alike
        return _Recording(parts, calls_library, self._clock)
