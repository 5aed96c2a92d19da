"""Launches cubins through the driver. Nothing is specialised, so no shape or address can cause a build."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from nox.runtime.cuda import driver
from nox.runtime.cuda.resources import Resources

_SLOT_BYTES = 8
_FORMATS = {"i32": "i4x", "i64": "q"}


@dataclass(frozen=True)
class Cubin:
    """A kernel, built for one architecture."""

    name: str
    image: bytes = field(repr=False)
    types: tuple[str, ...]  # of the declared parameters, as in a Triton signature
    hidden_pointers: int  # Triton appends these for scratch memory, which nox's kernels never use
    threads: int
    shared_bytes: int


class Block:
    """A kernel's parameters, laid out once. The driver takes a table with a pointer to each, and copies the values."""

    def __init__(self, cubin: Cubin) -> None:
        count = len(cubin.types) + cubin.hidden_pointers
        self._values = (ctypes.c_uint64 * count)()  # the hidden ones stay null
        first = ctypes.addressof(self._values)
        self._table = (ctypes.c_void_p * count)(*range(first, first + count * _SLOT_BYTES, _SLOT_BYTES))
        self._pack = struct.Struct("<" + "".join("Q" if t[0] == "*" else _FORMATS[t] for t in cubin.types)).pack_into
        self._pointers = [i for i, kind in enumerate(cubin.types) if kind[0] == "*"]
        self.address = ctypes.addressof(self._table)

    def fill(self, arguments: Sequence[Any]) -> None:
        values = list(arguments)
        for i in self._pointers:
            values[i] = values[i].data_ptr()
        self._pack(self._values, 0, *values)

    def set(self, index: int, value: int) -> None:
        self._values[index] = value


@dataclass(frozen=True)
class RecordedLaunch:
    kernel: LoadedKernel
    grid: tuple[int, int, int]
    arguments: Sequence[Any]


@dataclass(frozen=True)
class RecordedLibraryCall:
    name: str  # "conv" or "matmul"
    run: Callable[[], None]


class Queue:
    """Where the work of one instance on one GPU goes at the moment. Its resources last as long as any kernel of it."""

    def __init__(self, index: int) -> None:
        self.resources = Resources(index)
        self.stream: Any = None  # a driver handle
        self.recording: list[RecordedLaunch | RecordedLibraryCall] | None = (
            None  # while there is one, work goes here and is not done
        )
        self.issued = 0  # launches and replays
        self.observer: Callable[[], None] | None = None  # hears of each

    def note_issued(self) -> None:
        self.issued += 1
        if self.observer is not None:
            self.observer()

    def call_library(self, name: str, function: Callable[..., None], *tensors: Any, **options: Any) -> None:
        """The last tensor is the result. A call with an empty one has no kernels, and so is left out of a graph."""
        if self.recording is None:
            function(*tensors, **options)
        elif tensors[-1].numel():
            self.recording.append(RecordedLibraryCall(name, partial(function, *tensors, **options)))


class LoadedKernel:
    """A loaded cubin. Call it with the grid and the arguments, while its GPU is current."""

    def __init__(self, cubin: Cubin, queue: Queue) -> None:
        self.cubin, self._queue, self._block = cubin, queue, Block(cubin)
        self.function = queue.resources.function(cubin.image, cubin.name, cubin.shared_bytes)
        self._launch = driver.api().cuLaunchKernel

    def __call__(self, grid: tuple[int, ...], *arguments: Any) -> None:
        x, y, z = (*grid, 1, 1)[:3]
        if x > 0 and y > 0 and z > 0:
            cubin, queue, block = self.cubin, self._queue, self._block
            if queue.recording is not None:
                queue.recording.append(RecordedLaunch(self, (x, y, z), arguments))
                return
            block.fill(arguments)
            (status,) = self._launch(
                self.function, x, y, z, cubin.threads, 1, 1, cubin.shared_bytes, queue.stream, block.address, 0
            )
            if status:
                raise driver.failure(f"the launch of {cubin.name}", status)
            queue.note_issued()
