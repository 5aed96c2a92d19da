"""`Compiled`: an executable, with what a module tells about it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from nox.runtime.executable import Executable
from nox.runtime.formats import Sites
from nox.runtime.listing import KernelInfo, LibraryCall
from nox.runtime.program import Program

if TYPE_CHECKING:
    from nox.memory.plan import Plan


@dataclass(frozen=True)
class Compiled:
    name: str
    executable: Executable
    plan: Plan
    program: Program | Sites | None = None  # None for the reference back end, and where the host code was edited
    library_calls: Sequence[LibraryCall] = ()
    compilations: int = 0
    quantization: str | None = None  # the scheme, if `nox.quantize` made the graph

    @cached_property
    def kernels(self) -> list[KernelInfo]:
        return [info for binary in self.executable.binaries.values() for info in binary.listing(self.executable.source)]
