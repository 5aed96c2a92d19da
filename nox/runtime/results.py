"""The tensors that a call returns."""

from __future__ import annotations

import math
import mmap
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from nox.errors import DeviceError, UnknownNameError
from nox.runtime.arguments import name_among, torch_device
from nox.runtime.signature import TensorSpec
from nox.utils.units import human

_RECYCLED_BYTES = 1 << 17  # from here on malloc either maps fresh pages or fragments its heap


class Outputs(dict[str, torch.Tensor]):
    """A call's results by name, in order. The input of an activation that ran in place finds its result too."""

    __slots__ = ("aliases",)
    aliases: Mapping[str, str]

    def __missing__(self, key: Any) -> torch.Tensor:
        name = self._resolved(key)
        if name is None:
            raise UnknownNameError(f"{key!r} is no output; the module gives {list(self)}")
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
        self._least = [_RECYCLED_BYTES // s.dtype.itemsize if s.device == "cpu" else math.inf for s in specs]
        self._recent: list[list[_Pages]] = [[] for _ in specs]

    def new(self, index: int, shape: Sequence[int]) -> torch.Tensor:
        try:
            return self._new(index, shape)
        except (RuntimeError, OSError, OverflowError) as error:  # the first is how torch's allocators fail
            spec = self._specs[index]
            size = human(math.prod(shape) * spec.dtype.itemsize)
            raise DeviceError(
                f"the output {spec.name!r} of shape {list(shape)} needs {size} on {spec.device}, "
                "and that much is not free; call with smaller dims"
            ) from error

    def _new(self, index: int, shape: Sequence[int]) -> torch.Tensor:
        dtype, device = self._kinds[index]
        numel = math.prod(shape)
        if numel < self._least[index]:
            return torch.empty(shape, dtype=dtype, device=device)
        recent, size_bytes = self._recent[index], numel * dtype.itemsize
        block = next((each for each in recent if each.is_abandoned() and len(each.pages) >= size_bytes), None)
        if block is None:
            # One block that is still held is kept too, because a loop holds one result while it gets the next.
            held = [each for each in recent if not each.is_abandoned()]
            for each in held[:-1]:
                each.release_spare_pages()
            recent[:] = held[-1:]
            recent.append(block := _Pages(size_bytes))
        return block.lend(shape, dtype)


class _Pages:
    """Pages of its own, which go back to the system once neither the module nor a tensor refers to them."""

    def __init__(self, size_bytes: int) -> None:
        self.pages = mmap.mmap(-1, size_bytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        self._unlent_references, self._lent_bytes = sys.getrefcount(self.pages), 0

    def lend(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        flat = torch.frombuffer(self.pages, dtype=dtype, count=math.prod(shape))  # its storage refers to the pages
        self._lent_bytes = flat.nbytes
        return flat.view(shape).detach()

    def is_abandoned(self) -> bool:
        return sys.getrefcount(self.pages) == self._unlent_references

    def release_spare_pages(self) -> None:
        """So that a small result that is kept does not hold the memory of a larger one before it."""
        start = -(-self._lent_bytes // mmap.PAGESIZE) * mmap.PAGESIZE
        if start < len(self.pages):
            self.pages.madvise(mmap.MADV_DONTNEED, start)
