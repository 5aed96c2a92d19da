"""What the TensorRT target builds, as an artifact holds it. Loading imports this file, and none of the compiler."""

from __future__ import annotations

import torch

from nox.codegen.tensorrt import package
from nox.codegen.tensorrt.engines import EngineFile, Engines
from nox.codegen.triton.binary import TritonBinary
from nox.errors import DeviceError
from nox.runtime.cuda import gpu
from nox.runtime.cuda.gpu import CudaDevice
from nox.runtime.stored import Count
from nox.runtime.triton_device import Device


class TensorRTBinary(TritonBinary, frozen=True, kw_only=True):
    engines: list[EngineFile]
    package: str
    version: str
    capabilities: tuple[Count, ...]
    gpu_name: str | None  # plain TensorRT times its kernels on one GPU, and its engines are for that model alone
    needs_same_system = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.package not in (package.RTX, package.PLAIN):
            raise ValueError(f"{self.package!r} is no package of TensorRT")

    def load(self, threads: int | None) -> Device:
        device = super().load(threads)
        assert isinstance(device, CudaDevice)
        if self.engines:
            trt = package.load(self.package, self.version)
            self._require_own_gpu()
            with device:
                device.engines = Engines(trt, device, self.engines)
        return device

    def _require_own_gpu(self) -> None:
        capability, name = gpu.capability_of(self.device), torch.cuda.get_device_name(gpu.index_of(self.device))
        if capability not in self.capabilities or self.gpu_name not in (None, name):
            built = self.gpu_name or ", ".join(f"sm_{each}" for each in self.capabilities)
            raise DeviceError(
                f"this module's TensorRT engines were built for {built}, but {self.device} is {name} "
                f"(sm_{capability}); compile the model again on this machine, with no arch"
            )


BINARY = TensorRTBinary
