"""Prints a launch as a Triton kernel."""

from __future__ import annotations

from collections.abc import Hashable

from nox.codegen.triton.spec import PrintedKernel, Settings, Variant
from nox.ir.program import Launch


def identity(launch: Launch) -> Hashable:
    """Equal for launches that can share one printed kernel."""
    homes = {"weight": "weights", "input": "tensor", "output": "tensor"}
    return launch.kernel, tuple(homes.get(buffer.kind, "arena") for buffer in launch.buffers)


def candidates(launch: Launch, settings: Settings) -> list[Variant]:
    """The variants that are worth timing on a card. The first is the default."""
    raise NotImplementedError


def print_kernel(launch: Launch, name: str, settings: Settings) -> PrintedKernel:
    """The kernel of a launch, as a function called `name`."""
    raise NotImplementedError
