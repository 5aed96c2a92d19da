"""`Compiled`: an executable, with what a module tells about it and what it takes to build its kernels again."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from nox.runtime.executable import Executable
from nox.runtime.listing import KernelInfo, LibraryCall

if TYPE_CHECKING:
    from nox.memory.plan import Plan


@dataclass(frozen=True, repr=False)
class CRecipe:
    """All that the C compiler is given. Each piece of source is compiled behind the architecture's prelude."""

    kernels: Mapping[str, str]
    runs: str  # the entry points
    tiles: str  # the matmul microkernels, which may fuse multiplies and adds; empty if no kernel calls them
    preludes: Mapping[str, str]  # by architecture, as are the flags
    flags: Mapping[str, Sequence[str]]


@dataclass(frozen=True, repr=False)
class CudaRecipe:
    """What Triton is told besides a kernel's source and entry, and the PTX that it made on the way."""

    divisibility: Mapping[str, Sequence[int]]  # by kernel: a number that always divides each argument
    shared_bytes: Mapping[int, int]  # by compute capability: the most that a kernel may have
    ptx: Mapping[int, Sequence[str]]  # in the order of the cubins


@dataclass(frozen=True)
class Compiled:
    executable: Executable
    plan: Plan
    kernels: Sequence[KernelInfo] = ()  # device by device, in the order of the binaries
    library_calls: Sequence[LibraryCall] = ()
    compilations: int = 0
    recipes: Mapping[str, CRecipe | CudaRecipe] = field(default_factory=dict)  # by device
    quantization: str | None = None  # the scheme, if `nox.quantize` made the graph
