"""Finds the architectures for which a device's kernels are printed and built."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import torch

from nox.codegen.triton.spec import GPU_SPECS, GpuSpec
from nox.errors import DeviceError
from nox.runtime.cuda import driver, gpu

_OLDEST = GPU_SPECS["sm_80"]


def gpus_for(device: str, architectures: Sequence[str]) -> tuple[GpuSpec, ...]:
    """The requested architectures, or else the device's own. With neither, planning assumes the oldest."""
    if unknown := [name for name in architectures if name not in GPU_SPECS]:
        raise DeviceError(f"arch names {unknown}, but the CUDA architectures that nox builds for are {list(GPU_SPECS)}")
    if architectures and device != "cpu":
        return tuple(GPU_SPECS[name] for name in architectures)
    return (own_gpu(device) or _OLDEST,)


def own_gpu(device: str) -> GpuSpec | None:
    """The GPU behind a device, if this machine has it."""
    if device == "cpu" or not torch.cuda.is_available() or gpu.index_of(device) >= torch.cuda.device_count():
        return None
    index, capability = gpu.index_of(device), gpu.capability_of(device)
    if capability < _OLDEST.capability:
        raise DeviceError(f"{device} is sm_{capability}, but {gpu.way_out(capability)}")
    processors = torch.cuda.get_device_properties(index).multi_processor_count
    return replace(_OLDEST, capability=capability, shared_bytes=driver.shared_limit_bytes(index), processors=processors)
