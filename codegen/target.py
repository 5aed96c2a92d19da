"""What a back end provides for one device: its own operations, the host code of its launches, and the build."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from nox.ir.graph import Value
from nox.ops.builder import Builder
from nox.passes.rewrite import Match
from nox.runtime import program as P
from nox.runtime.compiled import CRecipe, CudaRecipe
from nox.runtime.executable import Binary
from nox.runtime.listing import KernelInfo

if TYPE_CHECKING:
    from nox.codegen.host.python import Host


@dataclass(frozen=True)
class Build:
    binary: Binary
    kernels: Sequence[KernelInfo]
    compilations: int  # how many of them were not in the cache
    recipe: CRecipe | CudaRecipe | None = None  # for the artifact; None if there is nothing to build


class Backend(ABC):
    """One object serves one compilation. It learns its kernels while the host code is printed."""

    def __init__(self, device: str) -> None:
        self.device = device

    @abstractmethod
    def lower(self, b: Builder, match: Match) -> Value | None:
        """A rule for `rewrite`: rewrites matmul and conv into templates, library calls or plain primitives."""

    def thread_scratch_bytes(self, launches: Sequence[P.Launch]) -> int:
        """Plans the memory beside the arena that each CPU thread works in, given all of the device's launches."""
        return 0

    def takes(self, step: P.Step) -> bool:
        """Whether the step can be part of one of this back end's straight runs."""
        return isinstance(step, P.Launch) and step.device == self.device

    @abstractmethod
    def print_run(self, host: Host, steps: Sequence[P.Step]) -> list[str]:
        """The lines of `forward` for consecutive steps that it takes. Lines to run at load go to `host.at_load`."""

    def print_entry(self, host: Host) -> list[str]:
        """The first lines of the `forward` whose runs have just been printed."""
        return []

    @abstractmethod
    def print_imports(self) -> list[str]:
        """The import statements that its code needs."""

    @abstractmethod
    def print_definitions(self) -> str:
        """Its part of the module's top level, once all runs have been printed."""

    @abstractmethod
    def build(self) -> Build:
        """Builds the kernels of all runs, or takes them from the cache."""
