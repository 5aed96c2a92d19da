"""`Executable`: all that the compiler makes. It never changes, so any number of instances share one."""

from __future__ import annotations

import sys
import types
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol

import numpy as np
import torch

from nox.runtime import cache, storage
from nox.runtime.listing import Site
from nox.runtime.signature import Signature

_PICKLED_BYTES = 1 << 30  # in one piece; the protocol of `torch.save` holds none of 4 GiB


class Binary(Protocol):
    """The built kernels of one device, as data that can be pickled."""

    def load(self, device: str, threads: int | None) -> Any:
        """Gives what the generated module calls `code[device]`. Raises DeviceError if this machine cannot run it.

        If the result is a context manager, each call runs inside it.
        """


@dataclass(frozen=True)
class Slot:
    """A lasting part of an arena."""

    device: str
    offset_bytes: int
    size_bytes: int
    growing_axis: int | None = None  # of a state that is only appended to, which is stored with that axis outermost


@dataclass(frozen=True, eq=False)
class Executable:
    source: str
    signature: Signature
    arena_bytes: Mapping[str, int]
    weights: Mapping[str, torch.Tensor]  # a blob of bytes for each device; these lie on the CPU
    binaries: Mapping[str, Binary]
    externals: Sequence[Any]  # the custom ops that the source calls
    state_slots: Sequence[Slot]
    fault_slots: Sequence[Slot]
    sites: Sequence[Site] = ()
    initial_state: Mapping[str, torch.Tensor] = field(default_factory=dict)  # on the CPU; other states start at zero
    _placed: dict[str, torch.Tensor] = field(default_factory=dict)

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

    def weights_on(self, device: str) -> torch.Tensor:
        """The blob where its kernels can read it, moved there once for all instances."""
        if device != "cpu" and device not in self._placed:
            blob = self.weights[device]
            self._placed[device] = storage.allocate(len(blob), device, "the weights").copy_(blob)
        return self._placed.get(device, self.weights[device])

    def __getstate__(self) -> dict[str, Any]:
        """The weights go as arrays: `multiprocessing` would move a tensor away from the address that kernels read."""
        weights = {device: _pieces(blob) for device, blob in self.weights.items()}
        kept = {name: part for name, part in vars(self).items() if name != "module"}
        return {**kept, "weights": weights, "_placed": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, weights={device: _joined(parts) for device, parts in state["weights"].items()})


def _pieces(blob: torch.Tensor) -> list[Any]:
    return np.split(blob.numpy(), range(_PICKLED_BYTES, len(blob), _PICKLED_BYTES))


def _joined(parts: list[Any]) -> torch.Tensor:
    blob = storage.allocate(sum(map(len, parts)), "cpu", "the weights")
    np.concatenate(parts, out=blob.numpy())
    return blob
