"""Runs neighbouring layers band by band, so that what they hand on stays in the cache and takes less of the arena.

A *chain* is a matmul and its only user: another matmul, as in a feed-forward block, or a window such as a depthwise
conv, which a third matmul may follow. Its second kernel *leads*. For some lines of that kernel's result, the first
computes just the rows that these read, into a buffer that every band uses again. Rows that two bands read are computed
twice. All threads work on each band, so results and the sharing of small sizes are as without a chain.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from msgspec import structs

from nox import symbolic as S
from nox.codegen.c.schedule import schedule
from nox.codegen.c.templates.matmul import FORMS
from nox.codegen.c.unroll import unrolled
from nox.ir import scalar as K
from nox.ir.graph import Operation
from nox.ir.kernel import Kernel, Slot, Template, extent, strides_of
from nox.runtime import program as P
from nox.runtime.program import Buffer, Launch, Step, Version
from nox.symbolic import Dim, Sym

_CACHES_IN_BUFFER = 4  # each thread fills half of its cache, so from eight threads on the bands grow no more
_LEAST_ROWS_FOR_FAR_WEIGHTS = 1024  # each band reads the weights again, which costs if they do not stay in the cache
_LEAST_WINDOWS = 4  # of one line, that fit into a band; with fewer, too much would be computed twice


class Part(NamedTuple):
    kernel: Kernel
    slots: tuple[int, ...]  # the chain's, for each of its own
    dims: tuple[Dim, ...]  # in the chain's dims


class Passed(NamedTuple):
    """A tensor that one part hands to the next."""

    slot: int
    width: int  # elements in each row of the part that stores it
    numel: Dim  # of the whole, which never exists
    capacity: int


@dataclass(frozen=True)
class Chain(Operation):
    parts: tuple[Part, ...]
    passed: tuple[Passed, ...]
    line: Sym  # counts the leader's lines
    rows_per_line: Dim
    reach: tuple[Dim, Dim]  # the first element of `passed[0]` that the line may read, and the one after the last
    thread_elements: int  # of `passed[0]`, for each thread in a band


class _Lines(NamedTuple):
    """How a leader reads what it is handed, in its own dims."""

    line: Sym
    rows_per_line: Dim
    reach: tuple[Dim, Dim]


def chain_of(kernel: Kernel) -> Chain | None:
    return kernel.template.op if kernel.template and isinstance(kernel.template.op, Chain) else None


def launches_of(launch: Launch) -> list[Launch]:
    """The parts of a chain, or any other launch itself."""
    if (chain := chain_of(launch.kernel)) is None:
        return [launch]
    values = dict(zip(launch.kernel.dims, launch.dims))
    return [
        structs.replace(
            launch,
            kernel=part.kernel,
            buffers=tuple(launch.buffers[slot] for slot in part.slots),
            dims=tuple(S.substitute(dim, values) for dim in part.dims),
        )
        for part in chain.parts
    ]


def chain_launches(version: Version, cache_bytes: int) -> Version:
    mentions = P.mentions(version.steps)

    def block(steps: Sequence[Step]) -> Iterator[Step]:
        at = 0
        while at < len(steps):
            step, following = steps[at], itertools.takewhile(lambda x: isinstance(x, Launch), steps[at : at + 3])
            launches = [each for each in following if isinstance(each, Launch)]
            found = (_chained(launches[:count], mentions, cache_bytes) for count in range(len(launches), 1, -1))
            if chained := next(filter(None, found), None):
                yield chained
                at += len(launches_of(chained))
            else:
                yield step if isinstance(step, P.Commit) else P.map_blocks(step, lambda inner: tuple(block(inner)))
                at += 1

    return structs.replace(version, steps=tuple(block(version.steps)))


def _chained(launches: Sequence[Launch], mentions: Counter[Buffer], cache_bytes: int) -> Launch | None:
    first, leader, *rest = launches
    if not _is_matmul(first.kernel) or (rest and leader.kernel.template):
        return None
    stored = [_dense_result(each) for each in launches[:-1]]
    handed = [each for each in stored if each and mentions[each[0]] == 2 and each[0].kind == "temporary"]
    if len(handed) < len(stored) or not _are_independent(launches, [buffer for buffer, _ in handed]):
        return None
    readings = [_lines(each, *given) for each, given in zip(launches[1:], handed)]
    if (lines := readings[0]) is None or None in readings or (rest and not rest[0].kernel.template):
        return None
    for user, (buffer, width) in zip(launches[1:], handed):  # a matmul must have just the rows that it is handed
        if user.kernel.template and user.on_host(extent(user.kernel.rows[-2])) * width != buffer.numel:
            return None

    (buffer, width), item_bytes = handed[0], handed[0][0].dtype.itemsize
    operands = {
        each.buffers[x.slot] for each in launches if each.kernel.template for x in each.kernel.template.operands[1:]
    }
    capacity, thread_elements = _CACHES_IN_BUFFER * cache_bytes // item_bytes, cache_bytes // 2 // item_bytes
    if sum(S.bounds(each.size_bytes)[1] for each in operands) > cache_bytes // 2:
        capacity = thread_elements = max(capacity, _LEAST_ROWS_FOR_FAR_WEIGHTS * width)
    window = S.bounds(leader.on_host(lines.reach[1] - lines.reach[0]))[1] + 2 * width
    thread_elements = max(thread_elements, _LEAST_WINDOWS * window // 2)
    if S.bounds(buffer.numel)[1] <= 3 * thread_elements or _LEAST_WINDOWS * window > capacity:
        return None
    capacities = [capacity]
    if rest:
        capacities.append(max(capacity, S.bounds(leader.on_host(lines.rows_per_line))[1] * handed[1][1]))
    return _merged(launches, handed, capacities, lines, thread_elements)


def _merged(
    launches: Sequence[Launch],
    handed: Sequence[tuple[Buffer, int]],
    capacities: Sequence[int],
    lines: _Lines,
    share: int,
) -> Launch:
    small = {x: structs.replace(x, numel=S.minimum(x.numel, most)) for (x, _), most in zip(handed, capacities)}
    slots: dict[tuple[Buffer, bool], int] = {}
    values: dict[Dim, Sym] = {}  # the chain's own dim for each of the host's

    def own(value: Dim) -> Sym:
        return values.setdefault(value, S.symbol(f"size{len(values)}", *S.bounds(value)))

    parts = []
    for each in launches:
        keys = [(small.get(x, x), slot.written or x in small) for x, slot in zip(each.buffers, each.kernel.slots)]
        numbers = tuple(slots.setdefault(key, len(slots)) for key in keys)
        parts.append(Part(each.kernel, numbers, tuple(map(own, each.dims))))
    passed = tuple(
        Passed(slots[small[x], True], width, x.numel if isinstance(x.numel, int) else own(x.numel), most)
        for (x, width), most in zip(handed, capacities)
    )
    renamed = dict(zip(parts[1].kernel.dims, parts[1].dims))
    line = S.axis("line", S.substitute(extent(lines.line), renamed))
    rows, low, high = (S.substitute(x, {**renamed, lines.line: line}) for x in (lines.rows_per_line, *lines.reach))
    template = Template(Chain(tuple(parts), passed, line, rows, (low, high), share), (), None, None)
    kinds = tuple(Slot(buffer.dtype, written) for buffer, written in slots)
    kernel = Kernel((), (), (), (), kinds, tuple(values.values()), template)
    origin = tuple(dict.fromkeys(name for each in launches for name in each.origin))
    label = "_".join(each.label.split("_")[0] for each in launches)
    return Launch(kernel, tuple(x for x, _ in slots), tuple(values), launches[0].device, f"banded_{label}", origin)


def _is_matmul(kernel: Kernel) -> bool:
    """Of one matrix, by the template that can take a range of rows."""
    is_single = all(axis.limit == 0 for axis in kernel.rows[:-2])
    return kernel.template is not None and type(kernel.template.op) in FORMS and is_single and not kernel.lookups


def _is_window(kernel: Kernel) -> bool:
    """Whether it is a plain kernel over lines of pixels, whose threads share all of its axes but the last."""
    if kernel.template or kernel.lookups or kernel.collides or len(kernel.rows) < 3:
        return False
    plan = schedule(unrolled(kernel))
    return plan.outer == kernel.rows[:-1] and plan.lane is kernel.rows[-1]


def _dense_result(launch: Launch) -> tuple[Buffer, int] | None:
    """Its one result and the length of a row, if it fills that row by row."""
    kernel = launch.kernel
    if len(kernel.stores) != 1 or not kernel.rows or not isinstance(width := extent(kernel.rows[-1]), int):
        return None
    (store,), axes = kernel.stores, [axis for axis in kernel.rows if axis.limit != 0]
    buffer, extents = launch.buffers[store.slot], [extent(axis) for axis in axes]
    is_dense = store.offset == S.flatten(axes, extents) and launch.on_host(S.product(extents)) == buffer.numel
    return (buffer, width) if is_dense and width and not store.guard and not store.combine else None


def _are_independent(launches: Sequence[Launch], handed: Sequence[Buffer]) -> bool:
    """A band may not overwrite what a later band of an earlier part will read."""
    written = {*P.writes(launches[-1])}
    is_handed_on = all(buffer in P.reads(user) for buffer, user in zip(handed, launches[1:]))
    return is_handed_on and all(written.isdisjoint(each.buffers) for each in launches[:-1])


def _lines(launch: Launch, buffer: Buffer, width: int) -> _Lines | None:
    kernel, slot = launch.kernel, launch.buffers.index(buffer)
    loads = [scalar for scalar in kernel.scalars if isinstance(scalar, K.Load) and scalar.slot == slot]
    if kernel.template:
        if not _is_matmul(kernel) or loads or any(each.slot == slot for each in kernel.template.operands[1:]):
            return None
        rows, line = kernel.template.operands[0], S.axis("line", extent(kernel.rows[-2]))
        is_plain = rows.slot == slot and rows.shape[-2:] == (1, width) and rows.strides[-1] == 1 and rows.mask == 1
        start = rows.at(*(0,) * (len(rows.axes) - 3), line, 0, 0)
        return _Lines(line, 1, (start, start + width)) if is_plain and start == line * width else None
    if len(loads) != 1 or not _is_window(kernel):
        return None
    outer, inner = kernel.rows[:-2], (*kernel.rows[-2:], *kernel.columns)
    strides = [stride for stride in strides_of(loads[0].offset, inner) if stride is not None]
    if len(strides) < len(inner) or not all(S.nonnegative(x) or S.nonnegative(-x) for x in strides):
        return None
    line = S.axis("line", S.product(map(extent, outer)))
    start = S.substitute(
        loads[0].offset, {**dict(zip(outer, S.unflatten(line, [extent(x) for x in outer]))), **dict.fromkeys(inner, 0)}
    )
    spans = [(stride * axis.limit, S.nonnegative(stride)) for stride, axis in zip(strides, inner)]
    low, high = (start + S.total(span for span, rises in spans if rises == side) for side in (False, True))
    return _Lines(line, extent(kernel.rows[-2]), (low, high + 1))
