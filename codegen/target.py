"""What a target provides. `nox/compiler/targets.py` has the table of them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from nox import symbolic as S
from nox.codegen.cost import bytes_moved, operations
from nox.ir.graph import Function, Value
from nox.ops.builder import Builder
from nox.passes.rewrite import Match
from nox.runtime import program as P
from nox.runtime.executable import Binary
from nox.runtime.signature import Signature
from nox.symbolic import Shape
from nox.symbolic.domain import Domain
from nox.utils.named import Namer


@dataclass(frozen=True)
class Options:
    """The arguments of `nox.compile` that decide the code."""

    backend: str = "auto"
    device: str | None = None
    arch: str | Sequence[str] | None = None
    debug: bool = False
    dtype: Any = None
    tf32: bool = False
    tune: bool = False
    defer_index_checks: bool = False

    def architectures(self, cuda: bool) -> tuple[str, ...]:
        names = [self.arch] if isinstance(self.arch, str | int) else list(self.arch or ())
        return tuple(name for name in dict.fromkeys(map(str, names)) if name.startswith("sm_") == cuda)


class Target(ABC):
    """Takes one device's part of one compilation from the graph to a `Binary`. The methods are called in this order."""

    takes_branches = False  # one that holds only its launches then lies within a run
    is_wide = False
    """Whether it has so many processors that a reduction of few rows leaves most of them idle, and that a small
    kernel takes less time than its launch."""

    def __init__(self, device: str, options: Options, domain: Domain) -> None:
        self.device, self.options, self.domain = device, options, domain

    @classmethod
    @abstractmethod
    def serves(cls, device: str, devices: Sequence[str]) -> bool:
        """Whether it takes this one of a graph's devices when the user names it. It raises if it takes none."""

    def missing_tool(self) -> str | None:
        """What this machine lacks to build for it, if the reference back end could run the model instead."""
        return None

    def partition(self, function: Function) -> Function:
        """Regroups the model's nodes, before any is lowered or narrowed, into the parts that it wants to run."""
        return function

    @abstractmethod
    def lower(self, b: Builder, match: Match) -> Value | Sequence[Value] | None:
        """A rule that turns matmul and conv, at least, into templates, external calls or plain primitives."""

    def add_launches(self, version: P.Version) -> P.Version:
        """Adds the launches that only its own schedules of others need."""
        return version

    def merge_launches(self, version: P.Version) -> P.Version:
        """Joins those of its launches that take less time together."""
        return version

    def add_workspaces(self, version: P.Version) -> P.Version:
        """Gives its launches the buffers that only their schedules need."""
        return version

    def arrange(self, version: P.Version) -> P.Version:
        """The last change to the steps before their memory is planned."""
        return version

    def thread_scratch_bytes(self, launches: Sequence[P.Launch]) -> int:
        """The memory beside the arena that each CPU thread needs for these launches."""
        return 0

    def begin(self, version: P.Version, signature: Signature) -> None:  # noqa: B027
        """Sees a whole version, with its buffers in place, before its runs are scheduled."""

    @abstractmethod
    def schedule(self, steps: Sequence[Any], namer: Namer) -> Sequence[P.Run | P.NativeRun]:
        """Chooses and prints the kernels of consecutive steps on its device. `namer` gives their names."""

    def python_source(self) -> tuple[Sequence[str], Sequence[str]]:
        """The imports and the definitions that its kernels add to the generated module."""
        return (), ()

    @abstractmethod
    def build(self, program: P.Program) -> tuple[Binary, int]:
        """The scheduled kernels, built, and how many of them were not in the cache."""


def dispatch(
    launch: P.Launch, name: str, grid: Shape, arguments: Sequence[P.Argument], parts: Sequence[P.Launch] = ()
) -> P.Dispatch:
    """Its costs are those of `parts`, if it only runs those."""
    costs = (S.total(map(cost, parts or [launch])) for cost in (bytes_moved, operations))
    return P.Dispatch(name, grid, tuple(arguments), launch.buffers, launch.dims, launch.origin, *costs)
