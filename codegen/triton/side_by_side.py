"""Merges small independent kernels into one launch, such as a token's rotary embedding and its appends to a cache.

Each of them takes less time than its launch. The merged kernel has one axis of rows, as long as its longest part, and
each part is masked beyond its own length.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace

from msgspec import structs

from nox import symbolic as S
from nox.codegen.fusion.axes import parameterise
from nox.codegen.fusion.fuser import SMALL_KERNEL_ELEMENTS
from nox.codegen.fusion.siblings import must_follow
from nox.dtypes import DataType
from nox.ir import scalar as K
from nox.ir.kernel import Kernel, Lookup, Slot, Store, extent
from nox.ir.verify import verify_kernel
from nox.runtime import program as P
from nox.runtime.program import Buffer, Launch, Step, Version
from nox.symbolic import Dim, Sym

_MOST_LOADS, _MOST_SCALARS = 24, 160  # all loads come before the first store, and take registers until then
_LONGEST_SHARED_ROW = 1024  # one program takes a whole row
_LOOKBACK = 8  # launches that one may move past

_Slots = dict[tuple[Buffer, bool], int]
"""The slot of each buffer that is read, and of each that is written."""


def merge_small_launches(version: Version, device: str) -> Version:
    def block(steps: Sequence[Step]) -> tuple[Step, ...]:
        merged: list[Step] = []
        for is_own, run in itertools.groupby(steps, lambda step: isinstance(step, Launch) and step.device == device):
            if is_own:
                merged += map(_merged, _gathered([step for step in run if isinstance(step, Launch)]))
            else:
                merged += (step if isinstance(step, P.Commit) else P.map_blocks(step, block) for step in run)
        return tuple(merged)

    return structs.replace(version, steps=block(version.steps))


def _gathered(launches: Sequence[Launch]) -> list[list[Launch]]:
    """Moves each launch up to the nearest that it can join, past none that it depends on."""
    groups: list[list[Launch]] = []
    for launch in launches:
        home = None
        for group in reversed(groups[-_LOOKBACK:]) if _is_small(launch) else ():
            if _may_join(launch, group):
                home = group
            if home or any(must_follow(launch, each) for each in group):
                break
        if home:
            home.append(launch)
        else:
            groups.append([launch])
    return groups


def _count(launch: Launch, axes: Sequence[Sym]) -> Dim:
    return launch.on_host(S.product(map(extent, axes)))


def _is_small(launch: Launch) -> bool:
    kernel = launch.kernel
    if kernel.template or kernel.collides or any(store.combine for store in kernel.stores):
        return False
    axes = (*kernel.rows, *kernel.columns)
    is_never_empty = all(S.at_most(1, _count(launch, [axis])) for axis in axes)
    return is_never_empty and S.bounds(_count(launch, axes))[1] <= SMALL_KERNEL_ELEMENTS


def _may_join(launch: Launch, group: Sequence[Launch]) -> bool:
    if not _is_small(group[0]) or any(must_follow(launch, each) for each in group):
        return False
    parts = (*group, launch)
    scalars = [scalar for part in parts for scalar in part.kernel.scalars]
    if len(scalars) > _MOST_SCALARS or sum(isinstance(scalar, K.Load) for scalar in scalars) > _MOST_LOADS:
        return False
    return _shape(parts) is not None


def _shape(parts: Sequence[Launch]) -> tuple[Dim, Dim | None] | None:
    """The rows and any columns of a kernel that holds all the parts, if there is one."""
    lengths = {_count(part, part.kernel.columns) for part in parts if part.kernel.columns}
    length = next(iter(lengths), None)
    has_map = not all(part.kernel.columns for part in parts)
    if len(lengths) > 1 or (has_map and length is not None and not S.at_most(length, _LONGEST_SHARED_ROW)):
        return None
    counts = [count for part in parts if (count := _rows(part, length)) is not None]
    most = next((count for count in counts if all(S.at_most(other, count) for other in counts)), None)
    return None if most is None or len(counts) < len(parts) else (most, length)


def _rows(part: Launch, length: Dim | None) -> Dim | None:
    """Beside reductions, a part that has none is cut into rows as long as theirs."""
    count = _count(part, part.kernel.rows)
    return count if length is None or part.kernel.columns else S.exact_quotient(count, length)


def _merged(parts: Sequence[Launch]) -> Launch:
    first = parts[0]
    if len(parts) == 1:
        return first
    shape = _shape(parts)
    assert shape
    rows = () if shape[0] == 1 else (S.axis("i0", shape[0]),)
    columns = () if shape[1] is None else (S.axis("j0", shape[1]),)
    kernel, slots = Kernel(rows, columns, (), (), ()), _Slots()
    for part in parts:
        kernel = _with_part(kernel, part, slots)
    kernel, dims = parameterise(replace(kernel, slots=tuple(Slot(x.dtype, written) for x, written in slots)))
    verify_kernel(kernel)
    label = "_".join(list(dict.fromkeys(word for part in parts for word in part.label.split("_")))[:6])
    origin = tuple(dict.fromkeys(name for part in parts for name in part.origin))
    return Launch(kernel, tuple(buffer for buffer, _ in slots), dims, first.device, label, origin)


def _with_part(kernel: Kernel, part: Launch, slots: _Slots) -> Kernel:
    own, values = part.kernel, dict[Sym, Dim](zip(part.kernel.dims, part.dims))
    row, column = (axes[0] if axes else 0 for axes in (kernel.rows, kernel.columns))
    names = {
        lookup.symbol: S.axis(f"t{len(kernel.lookups) + i}", S.substitute(extent(lookup.symbol), values))
        for i, lookup in enumerate(own.lookups)
    }
    places = {**values, **names}
    length = extent(kernel.columns[0]) if kernel.columns else None
    point, count = row if length is None or own.columns else row * length + column, _rows(part, length)
    assert count is not None
    for axes, position in ((own.rows, point), (own.columns, column)):
        places.update(zip(axes, S.unflatten(position, [_count(part, [axis]) for axis in axes])))
    inside, moved = S.lt(row, count), K.dim_rewriter(lambda dim: S.substitute(dim, places))
    numbers = [slots.setdefault((buffer, slot.written), len(slots)) for buffer, slot in zip(part.buffers, own.slots)]
    masked = K.rewriter(
        lambda x: K.Load(x.dtype, numbers[x.slot], x.offset, x.mask * inside) if isinstance(x, K.Load) else x
    )

    def placed(store: Store) -> Store:
        guards = [masked(moved(store.guard))] if store.guard else []
        guards += [] if inside == 1 else [K.index(inside, DataType.BOOL)]
        guard = K.apply("and", *guards) if len(guards) == 2 else next(iter(guards), None)
        return Store(numbers[store.slot], S.substitute(store.offset, places), masked(moved(store.value)), guard)

    lookups = (Lookup(names[each.symbol], masked(moved(each.value))) for each in own.lookups)
    return replace(kernel, stores=(*kernel.stores, *map(placed, own.stores)), lookups=(*kernel.lookups, *lookups))
