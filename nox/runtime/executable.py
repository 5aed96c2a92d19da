"""`Executable`: all that the compiler makes. It never changes, so any number of instances share one."""

from __future__ import annotations

import sys
import types
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import torch
from msgspec import Struct, field

from nox.dtypes import DataType
from nox.runtime import cache, storage
from nox.runtime.external import External
from nox.runtime.listing import KernelInfo
from nox.runtime.sharding import Sharding
from nox.runtime.signature import Signature
from nox.runtime.stored import Count, DeviceName

_PICKLED_BYTES = 1 << 30  # in one piece; the protocol of `torch.save` holds none of 4 GiB


class Binary(Struct, frozen=True):
    """One device's built kernels. An artifact holds its fields as JSON, and each `Source` and `Built` as a file."""

    device: DeviceName
    backend: str  # its target's name in the table
    needs_same_system: ClassVar[bool] = False  # it runs only on the operating system that built it
    packages: ClassVar[tuple[str, ...]] = ()  # whose versions an artifact records

    def load(self, threads: int | None) -> Any:
        """Gives what the generated module calls `code[device]`. Raises DeviceError if this machine cannot run it.

        If the result is a context manager, each call runs inside it.
        """
        raise NotImplementedError

    def listing(self, module_source: str) -> list[KernelInfo]:
        raise NotImplementedError

    def built(self, module_source: str) -> tuple[Binary, int]:
        """The binary built from its sources, and how many kernels were not in the cache."""
        raise NotImplementedError


class ArenaSlot(Struct, frozen=True, omit_defaults=True):
    """A lasting part of an arena."""

    device: DeviceName
    offset_bytes: Count = field(name="offset")
    size_bytes: Count = field(name="bytes")
    growing_axis: Count | None = None  # of a state that is only appended to, which is stored with that axis outermost
    is_replaceable: bool = False  # some calls change such a state's old rows all the same
    dtype: DataType | None = None  # of a state that is stored in a narrower type than it is declared with


class Weights:
    """A block of bytes for each device, to which any number of executables refer."""

    def __init__(self, blobs: Mapping[str, torch.Tensor] | None = None) -> None:
        self.blobs = blobs or {}  # on the CPU
        self._moved: dict[str, torch.Tensor] = {}

    def on_devices(self, devices: Iterable[str]) -> dict[str, torch.Tensor]:
        """The blocks where their kernels can read them. Each is moved there once."""
        for device in {*devices} & self.blobs.keys() - {"cpu", *self._moved}:
            blob = self.blobs[device]
            self._moved[device] = storage.allocate(len(blob), device, "the weights").copy_(blob)
        return {**self.blobs, **self._moved}

    def __reduce__(self) -> tuple[Any, ...]:
        """They go as arrays: `multiprocessing` would move a tensor away from the address that kernels read."""
        arrays = {device: blob.numpy() for device, blob in self.blobs.items()}
        return _joined, ({at: np.split(x, range(_PICKLED_BYTES, len(x), _PICKLED_BYTES)) for at, x in arrays.items()},)


def _joined(pieces: Mapping[str, list[Any]]) -> Weights:
    blobs = {device: storage.allocate(sum(map(len, parts)), "cpu", "the weights") for device, parts in pieces.items()}
    for device, blob in blobs.items():
        np.concatenate(pieces[device], out=blob.numpy())
    return Weights(blobs)


@dataclass(frozen=True, eq=False)
class Executable:
    source: str
    signature: Signature
    arena_bytes: Mapping[str, int]
    weights: Weights
    binaries: Mapping[str, Binary]
    externals: Sequence[External]
    state_slots: Sequence[ArenaSlot]
    fault_slots: Sequence[ArenaSlot]  # and the counters, which must also be zero when a call begins
    initial_state: Mapping[str, torch.Tensor]  # on the CPU; other states start at zero
    is_edited: bool = False  # its host code may not be what nox printed
    sharding: Sharding | None = None  # if it is one rank's part

    @cached_property
    def module(self) -> types.ModuleType:
        """The source, imported from a real file so that tracebacks, debuggers and Triton can read it."""
        name = f"nox_{cache.key_of(self.source)}"
        path = cache.source_file(f"{name}.py", self.source)
        module = types.ModuleType(name)
        module.__file__ = path
        sys.modules[name] = module  # `inspect` finds sources this way while Triton's decorators run
        try:
            exec(compile(self.source, path, "exec", dont_inherit=True), vars(module))
        finally:
            sys.modules.pop(name, None)
        return module

    def __getstate__(self) -> dict[str, Any]:
        return {name: part for name, part in vars(self).items() if name != "module"}
