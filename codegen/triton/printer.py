"""Prints a launch as a Triton kernel."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import NamedTuple

from nox.codegen.registry import Registry
from nox.codegen.triton import generic, schedule
from nox.codegen.triton.frame import home
from nox.codegen.triton.spec import PrintedKernel, Settings, Variant
from nox.ir.kernel import Kernel
from nox.runtime.program import Launch


class TritonTemplate(NamedTuple):
    variants: Callable[[Kernel, Settings], list[Variant]]  # the first is the default
    print: Callable[[Launch, str, Settings, Variant], PrintedKernel]


TEMPLATES = Registry[TritonTemplate]("nox.codegen.triton.templates")
_GENERIC = TritonTemplate(schedule.variants, generic.print_generic)


def identity(launch: Launch) -> Hashable:
    """Equal for launches that can share one printed kernel."""
    return launch.kernel, tuple(map(home, launch.buffers))


def candidates(launch: Launch, settings: Settings) -> list[Variant]:
    """The variants that are worth timing on a GPU. The first is the default."""
    return _kind(launch.kernel).variants(launch.kernel, settings)


def print_kernel(launch: Launch, name: str, settings: Settings) -> PrintedKernel:
    """The kernel of a launch, as a function called `name`."""
    return _kind(launch.kernel).print(launch, name, settings, settings.variant or candidates(launch, settings)[0])


def _kind(kernel: Kernel) -> TritonTemplate:
    return TEMPLATES.of(kernel.template.op) if kernel.template else _GENERIC
