"""The memory of one device: its arena and its weights."""

from __future__ import annotations

import contextlib
import functools
import mmap
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from nox.errors import DeviceError, InputError
from nox.runtime.arguments import torch_device
from nox.utils.units import human

_HUGE_PAGE_BYTES = 2 << 20
_FORMATS: dict[torch.dtype, Any] = {
    torch.bool: "B", torch.int8: "b", torch.uint8: "B", torch.int16: "h", torch.uint16: "H",
    torch.int32: "i", torch.uint32: "I", torch.int64: "q", torch.uint64: "Q",
}  # fmt: skip


def require_present(device: str) -> None:
    """Raises DeviceError unless this machine has the device."""
    count = torch.cuda.device_count() if device != "cpu" and torch.cuda.is_available() else 0
    if device != "cpu" and (torch_device(device).index or 0) >= count:
        raise DeviceError(
            f"the module needs the device {device!r}, but torch sees {count} CUDA devices here; "
            "compile with device='cpu' to run on this machine, or with arch='sm_90' to build for another"
        )


def require_memory(size_bytes: int, device: str, what: str) -> None:
    """Raises DeviceError if the device could not hold so much even when empty."""
    require_present(device)
    room = host_bytes() if device == "cpu" else torch.cuda.get_device_properties(torch_device(device)).total_memory
    if size_bytes > room:
        raise _too_large(size_bytes, device, what, f"which has {human(room)}")


def _too_large(size_bytes: int, device: str, what: str, why: str) -> DeviceError:
    return DeviceError(
        f"{what} needs {human(size_bytes)} ({size_bytes} bytes) on {device}, {why}; "
        "narrow the domain, or limit its dims jointly with a constraint; nox.plan shows what takes the space"
    )


def allocate(size_bytes: int, device: str, what: str, huge_pages: bool = True) -> torch.Tensor:
    """Uninitialised bytes. On the CPU a page costs memory only once it has been touched."""
    require_memory(size_bytes, device, what)
    try:
        if device != "cpu":
            return torch.empty(size_bytes, dtype=torch.uint8, device=torch_device(device))
        pages = mmap.mmap(-1, max(size_bytes, 1), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except (OSError, torch.OutOfMemoryError) as error:
        raise _too_large(size_bytes, device, what, "and that much is not free") from error
    if huge_pages and size_bytes >= _HUGE_PAGE_BYTES:
        with contextlib.suppress(OSError, AttributeError):  # fewer TLB misses, where the system offers it
            pages.madvise(mmap.MADV_HUGEPAGE)
    with torch.inference_mode(False):
        return torch.frombuffer(pages, dtype=torch.uint8)[:size_bytes]


def adopt(buffer: Any, size_bytes: int, device: str) -> torch.Tensor:
    """The start of a buffer of the caller's, as an arena."""
    if not isinstance(buffer, torch.Tensor) or buffer.dtype is not torch.uint8 or buffer.stride() not in ((1,), (0,)):
        raise InputError(f"the arena for {device} must be a contiguous torch.uint8 vector, not {_describe(buffer)}")
    if buffer.device != torch_device(device) or buffer.numel() < size_bytes or not buffer.is_contiguous():
        raise DeviceError(
            f"the module needs an arena of {size_bytes} bytes on {device}, but was given {_describe(buffer)}"
        )
    if buffer.data_ptr() % 16:
        raise InputError(
            f"the arena for {device} must start at a multiple of 16 bytes; do not slice it at an odd place"
        )
    return buffer.detach()[:size_bytes]


def typed(data: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Bytes as elements of another type."""
    return data.view(dtype) if len(data) else torch.empty(0, dtype=dtype, device=data.device)


def strided(base: torch.Tensor, offset: int, shape: Sequence[int], strides: Sequence[int]) -> torch.Tensor:
    """A view that starts `offset` elements into `base`."""
    return base.as_strided(shape, strides, base.storage_offset() + max(offset, 0))


def integers(tensor: torch.Tensor, dtype: torch.dtype) -> Any:
    """The elements of a dense tensor, read as `dtype` and indexed as Python ints. On a GPU each read waits."""
    flat = typed(strided(tensor, 0, [tensor.numel()], [1]), torch.uint8)
    return flat.numpy().data.cast(_FORMATS[dtype]) if flat.is_cpu and len(flat) else _Remote(flat, dtype)


class _Remote:
    def __init__(self, flat: torch.Tensor, dtype: torch.dtype) -> None:
        self._flat, self._dtype = flat, dtype

    def __getitem__(self, index: int) -> int:
        size = self._dtype.itemsize
        return int(self._flat[index * size : (index + 1) * size].cpu().view(self._dtype).item())


class Transfers:
    """Copies between devices. To or from the CPU they go through one pinned buffer, which is made at load."""

    def __init__(self, staging_bytes: int) -> None:
        self._staging = torch.empty(staging_bytes, dtype=torch.uint8, device="cpu", pin_memory=True)
        self._in_flight: torch.cuda.Event | None = None

    def __call__(self, source: torch.Tensor, target: torch.Tensor) -> None:
        if not source.is_cpu and not target.is_cpu:
            target.copy_(source)
            return
        if self._in_flight is not None:
            self._in_flight.synchronize()  # the last upload may still be reading the pinned buffer
        staging = self._staging[: source.numel() * source.itemsize].view(source.dtype).view(source.shape)
        staging.copy_(source)
        target.copy_(staging, non_blocking=source.is_cpu)
        self._in_flight = torch.cuda.current_stream(target.device).record_event() if source.is_cpu else None


@functools.cache
def host_bytes() -> int:
    """The memory of this machine, or of the container."""
    total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    with contextlib.suppress(OSError, ValueError):
        total = min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return total


def _describe(buffer: Any) -> str:
    is_tensor = isinstance(buffer, torch.Tensor)
    return f"{buffer.dtype}{list(buffer.shape)} on {buffer.device}" if is_tensor else f"a {type(buffer).__name__}"
