"""Prints a launch as a Triton kernel."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from nox import symbolic as S
from nox.codegen.registry import Registry
from nox.codegen.triton import generic, schedule
from nox.codegen.triton.frame import home
from nox.codegen.triton.spec import Choices, PrintedKernel, Settings, Variant
from nox.codegen.triton.splitting import Split
from nox.ir.kernel import Kernel
from nox.runtime.program import Launch
from nox.symbolic import Dim


class TritonTemplate(NamedTuple):
    variants: Callable[[Kernel, Settings], list[Variant]]  # without `by_size`, the first is the default
    print: Callable[[Launch, str, Settings, Variant], PrintedKernel]
    by_size: Callable[[Kernel, Settings], Choices] | None = None
    split: Callable[[Kernel, Settings, Variant], Split | None] | None = None  # see `splitting`
    launches: Callable[[Launch], Sequence[Launch]] | None = None  # those that it needs first, and then its own


TEMPLATES = Registry[TritonTemplate]("nox.codegen.triton.templates")
_GENERIC = TritonTemplate(schedule.variants, generic.print_generic)


def identity(launch: Launch) -> Hashable:
    """Equal for launches that can share one printed kernel."""
    return launch.kernel, tuple((home(each), each.is_updated_in_place) for each in launch.buffers)


def launches(launch: Launch) -> Sequence[Launch]:
    expand = _kind(launch.kernel).launches
    return expand(launch) if expand else [launch]


def candidates(launch: Launch, settings: Settings) -> list[Variant]:
    """The variants that are worth timing on a GPU."""
    return _kind(launch.kernel).variants(launch.kernel, settings)


def choices(launch: Launch, settings: Settings) -> Choices:
    by_size = _kind(launch.kernel).by_size
    return by_size(launch.kernel, settings) if by_size else [(1, candidates(launch, settings)[0])]


def schedules(launch: Launch, settings: Settings) -> list[tuple[Dim, Variant]]:
    """The variants that a call may choose, each with the whole condition for it. Exactly one holds."""
    left: Dim = 1
    conditions: dict[Variant, Dim] = {}
    for condition, variant in choices(launch, settings):
        conditions[variant] = conditions.get(variant, 0) + left * condition
        left *= S.negate(condition)
    return [(condition, variant) for variant, condition in conditions.items() if condition != 0]


def splits(launch: Launch, settings: Settings) -> list[Split | None]:
    """How each variant that the launch may get shares its sums among programs."""
    if (split := _kind(launch.kernel).split) is None:
        return []
    variants = [*(variant for _, variant in schedules(launch, settings)), *candidates(launch, settings)]
    return [split(launch.kernel, settings, variant) for variant in dict.fromkeys(variants)]


def print_kernel(launch: Launch, name: str, settings: Settings) -> PrintedKernel:
    """The kernel of a launch, as a function called `name`."""
    return _kind(launch.kernel).print(launch, name, settings, settings.variant or candidates(launch, settings)[0])


def _kind(kernel: Kernel) -> TritonTemplate:
    return TEMPLATES.of(kernel.template.op) if kernel.template else _GENERIC
