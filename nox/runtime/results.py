"""The tensors that a call returns."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from nox.errors import DeviceError
from nox.runtime.arguments import name_among, torch_device
from nox.runtime.signature import TensorSpec

_RECYCLED_BYTES = 1 << 20


class Outputs(dict[str, torch.Tensor]):
    """A call's results by name, in order. The input of an activation that ran in place finds its result too."""

    __slots__ = ("aliases",)
    aliases: Mapping[str, str]

    def __missing__(self, key: Any) -> torch.Tensor:
        name = self._resolved(key)
        if name is None:
            raise KeyError(f"{key!r} is no output; the module gives {list(self)}")
        return self[name]

    def __contains__(self, key: object) -> bool:
        return self._resolved(key) is not None

    def get(self, key: Any, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def _resolved(self, key: Any) -> str | None:
        name = name_among(key, list(self))
        return name if super().__contains__(name) else getattr(self, "aliases", {}).get(name)


class Results:
    """Makes the outputs. The system hands out large blocks as fresh pages, each of which faults when first written,
    so the storage of a large CPU output is used again once the caller has let go of every view of it."""

    def __init__(self, specs: Sequence[TensorSpec]) -> None:
        self._specs = specs
        self._kinds = [(spec.dtype.torch, torch_device(spec.device)) for spec in specs]
        self._least = [_RECYCLED_BYTES // s.dtype.itemsize if s.device == "cpu" and _users else math.inf for s in specs]
        self._recent: list[list[torch.Tensor]] = [[] for _ in specs]

    def new(self, index: int, shape: Sequence[int]) -> torch.Tensor:
        try:
            return self._new(index, shape)
        except RuntimeError as error:  # which is how torch's allocators fail
            spec = self._specs[index]
            size = f"{math.prod(shape) * spec.dtype.itemsize / 2**30:.1f} GiB"
            raise DeviceError(
                f"the output {spec.name!r} of shape {list(shape)} needs {size} on {spec.device}, "
                "and that much is not free; call with smaller dims"
            ) from error

    def _new(self, index: int, shape: Sequence[int]) -> torch.Tensor:
        dtype, device = self._kinds[index]
        numel = math.prod(shape)
        if numel < self._least[index]:
            return torch.empty(shape, dtype=dtype, device=device)
        recent = self._recent[index]
        for old in recent:
            if old.numel() == numel and _is_abandoned(old):
                return _alias(old, shape)
        # Two are kept, because a loop holds one result while it gets the next.
        recent[:] = [old for old in recent[-1:] if old.numel() == numel]
        recent.append(torch.empty(numel, dtype=dtype, device=device))
        return _alias(recent[-1], shape)


_users: Callable[[int], int] | None = getattr(torch._C, "_storage_Use_Count", None)


def _alias(flat: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    return torch.empty(0, dtype=flat.dtype, device="cpu").set_(flat.untyped_storage(), 0, tuple(shape), ())


def _is_abandoned(flat: torch.Tensor) -> bool:
    """Whether the only holders of the storage are `flat` and this function, and no other process can see it."""
    storage = flat.untyped_storage()
    assert _users is not None
    unheld = _users(storage._cdata) == 2 and sys.getrefcount(storage) <= 3
    return unheld and not storage.is_shared() and storage.nbytes() == flat.nbytes
