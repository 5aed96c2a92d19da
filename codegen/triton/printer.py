"""Prints a launch as a Triton kernel."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import NamedTuple

from nox.codegen.triton import generic, schedule
from nox.codegen.triton.frame import home
from nox.codegen.triton.quantised import DecodingMatmul, IntegerMatmul
from nox.codegen.triton.spec import PrintedKernel, Settings, Variant
from nox.codegen.triton.templates import attention, matmul, ordering, segments
from nox.ir.kernel import Kernel
from nox.ops.linear import Attention
from nox.ops.ordering import Argsort, Scan, Suppress
from nox.ops.segments import SegmentAttention, SegmentReduce
from nox.runtime.program import Launch


class _Kind(NamedTuple):
    variants: Callable[[Kernel, Settings], list[Variant]]
    print: Callable[[Launch, str, Settings, Variant], PrintedKernel]


_GENERIC = _Kind(schedule.variants, generic.print_generic)
_TEMPLATES: dict[type, _Kind] = {
    **dict.fromkeys((matmul.TiledMatmul, IntegerMatmul, DecodingMatmul), _Kind(matmul.variants, matmul.print_matmul)),
    Attention: _Kind(attention.variants, attention.print_attention),
    SegmentAttention: _Kind(attention.variants, attention.print_attention),
    SegmentReduce: _Kind(segments.variants, segments.print_reduce),
    Scan: _Kind(ordering.variants, ordering.print_scan),
    Argsort: _Kind(ordering.variants, ordering.print_argsort),
    Suppress: _Kind(ordering.variants, ordering.print_suppress),
}


def identity(launch: Launch) -> Hashable:
    """Equal for launches that can share one printed kernel."""
    return launch.kernel, tuple(map(home, launch.buffers))


def candidates(launch: Launch, settings: Settings) -> list[Variant]:
    """The variants that are worth timing on a card. The first is the default."""
    return _kind(launch.kernel).variants(launch.kernel, settings)


def print_kernel(launch: Launch, name: str, settings: Settings) -> PrintedKernel:
    """The kernel of a launch, as a function called `name`."""
    return _kind(launch.kernel).print(launch, name, settings, settings.variant or candidates(launch, settings)[0])


def _kind(kernel: Kernel) -> _Kind:
    return _TEMPLATES[type(kernel.template.op)] if kernel.template else _GENERIC
