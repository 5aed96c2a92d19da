"""What a module tells about its kernels and library calls."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass(frozen=True)
class KernelInfo:
    """One generated kernel, which repeated layers share. The last fields are set where it was built for CUDA."""

    name: str
    source: str = field(repr=False)
    ops: tuple[str, ...]  # the model's nodes that it covers
    ptx: str | None = field(default=None, repr=False)
    cubin: bytes | None = field(default=None, repr=False)
    registers: int | None = None
    spill_bytes: int | None = None
    shared_bytes: int | None = None


@dataclass(frozen=True)
class LibraryCall:
    """One call of a conv, a matmul or a custom op that nox did not generate."""

    name: str
    ops: tuple[str, ...]
