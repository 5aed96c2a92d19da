"""Splits a sum among programs, within one launch, where the grid would otherwise leave processors idle.

The programs that share a sum are a *group*, and each takes one *part* of its terms. A program stores its partial
results in the arena and counts itself in. The last of its group to arrive merges them all in the order of the parts, so
the result does not depend on who that is, and runs the epilogue. No program waits for another.

All launches on a device share the counters. The last program puts its counter back to zero, and the runtime clears them
whenever it clears the fault words.

A template gives `TritonTemplate.split`, from which `with_workspace` plans the memory, and prints through `Parts`:

    parts = Parts(frame, split(kernel, settings, variant))
    programs, definitions = parts.spread(sides)
    lines, begin, stop = parts.span(0, length, step)
    ...  # a loop from `begin` to `stop` that leaves `sums`
    parts.merged([Partial("sums", (rows, columns))], ["sums += other_sums"], epilogue)
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from msgspec import structs

from nox import symbolic as S
from nox.codegen.render import indented
from nox.codegen.triton.frame import Definition, Frame
from nox.codegen.triton.spec import Settings
from nox.codegen.triton.tile import Access, Side, spread
from nox.dtypes import DataType
from nox.ir.kernel import Slot
from nox.runtime.program import Buffer, Launch
from nox.symbolic import Dim

VARIABLES = ("parts", "part", "group", "part_begin", "part_stop", "is_last", "other_part")
"""What a template must reserve in its `Frame`, beside `other_<name>` for each partial result."""

COUNTERS = 1024  # a split grid has fewer groups
_INTERPRETED_PROGRAMS = 12  # each costs milliseconds there
_MOST_UNROLLED = 2048  # elements of partial results, of which four sets fit the registers at once


@dataclass(frozen=True)
class Partial:
    """A variable of 32-bit elements and two dims. Where `mask` is false it is not stored, and reads back as zero."""

    name: str
    shape: tuple[int, int]
    mask: str | None = None
    dtype: DataType = DataType.FLOAT32


@dataclass(frozen=True)
class Split:
    parts: Dim  # of each sum, over the kernel's dims; at least 1
    program_elements: int  # the room for one program's partial results
    most_programs: int  # wherever there are several parts


def split(
    groups: Dim, most_parts: Dim, shapes: Iterable[tuple[int, int]], settings: Settings, per_processor: float = 2
) -> Split | None:
    """As many parts as give each processor `per_processor` programs or fewer. None if that is never more than one.

    `groups` is the number of programs without a split, and `shapes` are those of one program's partial results.
    """
    programs = min(int(per_processor * processors(settings)), 2 * COUNTERS)
    programs = min(programs, _INTERPRETED_PROGRAMS) if settings.interpreted else programs
    (fewest, most), longest = settings.domain.min_max(groups), settings.domain.maximum(most_parts)
    if most == 0 or min(programs // max(fewest, 1), longest) < 2:
        return None
    parts = S.maximum(S.minimum(programs // S.maximum(groups, 1), most_parts), 1)
    return Split(parts, sum(map(_room, shapes)), min(programs, most * longest))


def processors(settings: Settings) -> int:
    """Those of the largest GPU that the kernels serve."""
    return max(gpu.processors for gpu in settings.gpus)


def with_workspace(launch: Launch, splits: Iterable[Split | None], counters: Buffer) -> Launch:
    """The launch with the counters, and with room for the partial results of any of these splits."""
    numel = max((each.most_programs * each.program_elements for each in splits if each), default=0)
    if numel == 0:
        return launch
    kernel, partials = launch.kernel, Buffer("partials", "temporary", DataType.FLOAT32, launch.device, numel)
    assert kernel.template
    form = replace(kernel.template, partials=len(kernel.slots), counters=len(kernel.slots) + 1)
    slots = (*kernel.slots, Slot(partials.dtype, written=True), Slot(counters.dtype, written=True))
    kernel = replace(kernel, template=form, slots=slots)
    return structs.replace(launch, kernel=kernel, buffers=(*launch.buffers, partials, counters))


def counters_of(device: str) -> Buffer:
    return Buffer("counters", "counters", DataType.INT32, device, COUNTERS)


class Parts:
    """Prints a split. Without one, it prints a kernel in which each program takes a whole sum."""

    def __init__(self, frame: Frame, split: Split | None) -> None:
        self._frame, self._split = frame, split

    def spread(self, sides: Sequence[Side]) -> tuple[Dim, list[Definition]]:
        """As `tile.spread`, with a group for each block. The programs of a group are neighbours."""
        frame = self._frame
        if self._split is None:
            return spread(frame, sides)
        groups, definitions = spread(frame, sides, "group")
        program = frame.widened("tl.program_id(0)")
        own = [
            ("parts", frame.dim(self._split.parts)),
            ("group", f"{program} // parts"),
            ("part", f"{program} % parts"),
        ]
        return groups * self._split.parts, [*own, *definitions]

    def span(self, begin: str | int, stop: str, step: int) -> tuple[list[str], str | int, str]:
        """The lines that find a program's share of `range(begin, stop, step)`, and its two ends. It may be empty."""
        if self._split is None:
            return [], begin, stop
        return [f"part_begin, part_stop = nm.share({begin}, {stop}, {step}, part, parts)"], "part_begin", "part_stop"

    def merged(self, partials: Sequence[Partial], merge: Sequence[str], epilogue: Sequence[str]) -> list[str]:
        """The end of the kernel. The lines of `merge` fold each `other_<name>` into the variable `<name>`."""
        frame, split, form = self._frame, self._split, self._frame.kernel.template
        if split is None:
            return list(epilogue)
        assert form and form.partials is not None and form.counters is not None, "the launch has no workspace"
        assert sum(_room(each.shape) for each in partials) <= split.program_elements
        assert S.at_most(split.most_programs * split.program_elements, frame.launch.buffers[form.partials].numel)
        own, first, other = (
            self._accesses(form.partials, partials, f"(group * parts{part}) * {split.program_elements}")
            for part in (" + part", "", " + other_part")
        )
        unrolled = ", loop_unroll_factor=4" if split.program_elements <= _MOST_UNROLLED else ""
        gathering = [
            *(f"{each.name} = {_loaded(each, access)}" for each, access in zip(partials, first)),
            f"for other_part in tl.range(1, parts{unrolled}):",
            *indented([f"other_{each.name} = {_loaded(each, access)}" for each, access in zip(partials, other)]),
            *indented(merge),
        ]
        arriving = [
            *(access.store(_as(each, each.name, DataType.FLOAT32)) for each, access in zip(partials, own)),
            f"is_last = nm.is_last({frame.address(form.counters, 'group')}, parts)",
        ]
        if isinstance(split.parts, int):
            return [*arriving, "if is_last:", *indented([*gathering, *epilogue])]
        several = [*arriving, "if is_last:", *indented(gathering)]
        return ["is_last = parts == 1", "if parts > 1:", *indented(several), "if is_last:", *indented(epilogue)]

    def _accesses(self, slot: int, partials: Sequence[Partial], start: str) -> list[Access]:
        accesses, before = [], 0
        for each in partials:
            skipped = f" + {before}" if before else ""
            offset = f"({start}{skipped} + nm.places({each.shape[0]}, {each.shape[1]}))"
            mask = self._frame.mask(slot, offset, [each.mask] if each.mask else [])
            accesses.append(Access(self._frame.address(slot, offset), mask))
            before += _room(each.shape)
        return accesses


def _room(shape: tuple[int, int]) -> int:
    """In elements that make whole 16-byte words."""
    return -(-math.prod(shape) // 4) * 4


def _loaded(partial: Partial, access: Access) -> str:
    """Past L1, which other processors' stores do not reach."""
    masked = f", {access.mask}, 0" if access.mask else ""
    return _as(partial, f'tl.load({access.pointer}{masked}, cache_modifier=".cg")', partial.dtype)


def _as(partial: Partial, value: str, dtype: DataType) -> str:
    return value if partial.dtype is DataType.FLOAT32 else f"{value}.to(tl.{dtype}, bitcast=True)"
