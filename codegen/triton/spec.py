"""What the kernel printers are told, and what they hand to the host code and the build."""

from __future__ import annotations

from dataclasses import dataclass

from nox.runtime.program import Argument
from nox.symbolic import Dim
from nox.symbolic.domain import Domain

IMPORTS = ("import triton", "import triton.language as tl", "from nox.runtime import triton_math as nm")
"""All that the source of a kernel needs."""


@dataclass(frozen=True)
class GpuSpec:
    """An architecture. `processors` is the count of a typical GPU, and only steers the choice of tiles."""

    capability: int
    shared_bytes: int  # the most that one program may have
    processors: int

    @property
    def name(self) -> str:
        return f"sm_{self.capability}"

    @property
    def has_fast_tf32(self) -> bool:
        """Whether its tensor cores multiply TF32 more than three times as fast as its other cores do float32."""
        return self.capability in (80, 90, 100, 103)

    @property
    def has_asynchronous_dots(self) -> bool:
        """Whether its tensor cores read registers while the warp goes on."""
        return self.capability == 90


GPU_SPECS = {
    gpu.name: gpu
    for gpu in (
        GpuSpec(80, 163 * 1024, 108),
        GpuSpec(86, 99 * 1024, 82),
        GpuSpec(87, 163 * 1024, 16),
        GpuSpec(89, 99 * 1024, 128),
        GpuSpec(90, 227 * 1024, 132),
        GpuSpec(100, 227 * 1024, 148),
        GpuSpec(103, 227 * 1024, 148),
        GpuSpec(120, 99 * 1024, 170),
        GpuSpec(121, 99 * 1024, 48),
    )
}


@dataclass(frozen=True)
class Variant:
    """One way to schedule a kernel. Each schedule says what the sides of its tile mean."""

    tile: tuple[int, ...]
    num_warps: int = 4
    num_stages: int = 1


Choices = list[tuple[Dim, Variant]]
"""A call takes the first variant whose condition over the kernel's dims holds. The last condition is 1."""


@dataclass(frozen=True)
class Settings:
    domain: Domain
    gpus: tuple[GpuSpec, ...] = (GPU_SPECS["sm_80"],)  # one source serves them all
    tf32: bool = False
    debug: bool = False
    interpreted: bool = False  # nothing is built, and a program costs a millisecond, so tiles may be larger
    variant: Variant | None = None  # one of `printer.candidates`; None for the first of them


@dataclass(frozen=True)
class Parameter:
    name: str
    type: str  # as in a Triton signature: "*u8", "*fp32", "i32", "i64"
    divisibility: int  # 16 if the value, or the address, is always a multiple of 16; else 1
    argument: Argument


@dataclass(frozen=True)
class PrintedKernel:
    """Launches with equal `printer.identity` share one of these."""

    name: str
    source: str  # one decorated function, which needs `IMPORTS`
    parameters: tuple[Parameter, ...]
    grid: tuple[Dim, ...]  # over `kernel.dims`, within CUDA's limits; a launch of no programs must be skipped
    num_warps: int
    num_stages: int
