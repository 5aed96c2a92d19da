"""Merges kernels that reduce the same rows of one tensor, so that it is read once."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from msgspec import structs

from nox import symbolic as S
from nox.codegen.fusion.fuser import MAX_DEFINITIONS
from nox.ir import scalar as K
from nox.ir.kernel import Slot
from nox.ir.verify import verify_kernel
from nox.runtime import program as P
from nox.runtime.program import Buffer, Launch, Step, Version
from nox.symbolic import Dim

_LOOKBACK = 12  # launches that one may move past


def merge_sibling_reductions(version: Version) -> Version:
    def block(steps: Sequence[Step]) -> tuple[Step, ...]:
        merged: list[Step] = []
        for step in steps:
            if isinstance(step, Launch) and (place := _home(step, merged)):
                merged[place[0]] = _merged(place[1], step)
            else:
                merged.append(P.map_blocks(step, block))
        return tuple(merged)

    return structs.replace(version, steps=block(version.steps))


def must_follow(later: Launch, earlier: Launch) -> bool:
    return not ({*P.writes(earlier)}.isdisjoint(later.buffers) and {*P.writes(later)}.isdisjoint(earlier.buffers))


def _home(launch: Launch, earlier: Sequence[Step]) -> tuple[int, Launch] | None:
    """The nearest launch that it can move up to and join."""
    kernel, swept = launch.kernel, _swept(launch)
    for at in reversed(range(max(len(earlier) - _LOOKBACK, 0), len(earlier)) if swept else ()):
        other = earlier[at]
        if not isinstance(other, Launch) or must_follow(launch, other):
            break
        is_alike = (other.kernel.rows, other.kernel.columns) == (kernel.rows, kernel.columns)
        values = dict(zip(other.kernel.dims, other.dims))
        agrees = all(values.get(sym, value) == value for sym, value in zip(kernel.dims, launch.dims))
        is_small = len(kernel.scalars) + len(other.kernel.scalars) <= MAX_DEFINITIONS
        if is_alike and agrees and is_small and not swept.isdisjoint(_swept(other)):
            return at, other
    return None


def _swept(launch: Launch) -> set[tuple[Buffer, Dim]]:
    """What a plain kernel with reductions loads anew at each point."""
    kernel = launch.kernel
    if not kernel.columns or kernel.template or kernel.collides or kernel.lookups:
        return set()
    loads = (
        x for x in kernel.scalars if isinstance(x, K.Load) and kernel.axes_of(x) >= {*kernel.rows, *kernel.columns}
    )
    return {(launch.buffers[load.slot], load.offset) for load in loads}


def _merged(first: Launch, second: Launch) -> Launch:
    slots = {(buffer, slot.written): i for i, (buffer, slot) in enumerate(zip(first.buffers, first.kernel.slots))}
    own = zip(second.buffers, second.kernel.slots)
    numbers = [slots.setdefault((buffer, slot.written), len(slots)) for buffer, slot in own]
    moved = second.kernel.map_scalars(
        K.rewriter(lambda x: K.Load(x.dtype, numbers[x.slot], x.offset, x.mask) if isinstance(x, K.Load) else x)
    )
    values = {sym: value for each in (first, second) for sym, value in zip(each.kernel.dims, each.dims)}
    kernel = replace(
        first.kernel,
        stores=(*first.kernel.stores, *(replace(store, slot=numbers[store.slot]) for store in moved.stores)),
        slots=tuple(Slot(buffer.dtype, written) for buffer, written in slots),
        dims=tuple(S.ordered(values)),
    )
    verify_kernel(kernel)
    buffers, origin = tuple(buffer for buffer, _ in slots), tuple(dict.fromkeys((*first.origin, *second.origin)))
    return Launch(kernel, buffers, tuple(values[sym] for sym in kernel.dims), first.device, first.label, origin)
