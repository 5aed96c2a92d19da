"""Sizes each buffer for the whole domain, and packs the buffers of each device into one arena."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from nox import symbolic as S
from nox.errors import DomainError
from nox.memory.liveness import lifetimes
from nox.memory.packing import COMPILER_STEPS, pack, peak_bytes
from nox.memory.plan import Plan, PlannedBuffer
from nox.memory.sizes import Sizes
from nox.memory.units import aligned
from nox.memory.weights import WeightLayout
from nox.runtime.program import LASTING, Buffer, Version
from nox.symbolic.domain import Domain

_UNBOUNDED_ELEMENTS = 2**28


@dataclass(frozen=True)
class Placement:
    plan: Plan
    offsets: Mapping[Buffer, int]  # in bytes: of a weight in its device's blob, and of anything else in the arena
    sizes: Mapping[Buffer, int]  # the largest, in bytes


def place(versions: Sequence[Version], domain: Domain, weights: WeightLayout) -> Placement:
    """Plans a general version and its gears, which share its arena, state and weights."""
    buffers = [buffer for version in versions for buffer in version.buffers()]
    devices = list(dict.fromkeys(["cpu", *(buffer.device for buffer in buffers)]))
    sizes = dict(pair for version in versions for pair in _sized(version, domain))
    offsets = {buffer: weights.offsets[buffer] for buffer in buffers if buffer.kind == "weight"}

    # What outlives a call comes first, in the same place for every version.
    lasting = _lay_out_in_turn([b for b in buffers if b.kind in LASTING], sizes, offsets, devices)
    weight_bytes = {device: weights.sizes_bytes[device] for device in devices}
    arena, peak, unshared = dict(lasting), dict(lasting), dict(lasting)
    planned: list[PlannedBuffer] = []
    for version in versions:
        spans = lifetimes(version)
        for device in devices:
            own = [buffer for buffer in spans if buffer.device == device and buffer.kind == "temporary"]
            problem = [(*spans[buffer], aligned(sizes[buffer])) for buffer in own]
            for buffer, offset in zip(own, pack(problem, steps=COMPILER_STEPS)):
                offsets[buffer] = lasting[device] + offset
                arena[device] = max(arena[device], offsets[buffer] + aligned(sizes[buffer]))
            peak[device] = max(peak[device], lasting[device] + peak_bytes(problem))
            unshared[device] = max(unshared[device], lasting[device] + sum(size for *_, size in problem))
        if version is versions[0]:
            planned = [_planned(buffer, offsets[buffer], sizes[buffer], span) for buffer, span in spans.items()]
    return Placement(Plan(arena, peak, unshared, weight_bytes, tuple(planned)), offsets, sizes)


def _planned(buffer: Buffer, offset_bytes: int, max_bytes: int, span: tuple[int, int]) -> PlannedBuffer:
    dims = tuple(sym.name for sym in _context(buffer.numel, "dim"))
    return PlannedBuffer(buffer.name, buffer.device, offset_bytes, max_bytes, str(buffer.size_bytes), dims, *span)


def _lay_out_in_turn(
    buffers: Sequence[Buffer], sizes: Mapping[Buffer, int], offsets: dict[Buffer, int], devices: Sequence[str]
) -> dict[str, int]:
    """Places buffers one behind the other, those that stand for the same thing alike, and returns the totals."""
    largest: dict[Any, int] = {}
    keys = [(b.device, b.kind, b.name) for b in buffers]
    for key, buffer in zip(keys, buffers):
        largest[key] = max(largest.get(key, 0), sizes[buffer])
    ends, starts = dict.fromkeys(devices, 0), {}
    for key, size in largest.items():
        starts[key] = ends[key[0]]
        ends[key[0]] += aligned(size)
    offsets.update((buffer, starts[key]) for key, buffer in zip(keys, buffers))
    return ends


def _context(dim: S.Dim, kind: str) -> list[S.Sym]:
    """The symbols of one kind that `dim` mentions or is limited by."""
    return S.ordered(sym for sym in dim.context if sym.kind == kind) if isinstance(dim, S.Expr) else []


def _sized(version: Version, domain: Domain) -> Iterator[tuple[Buffer, int]]:
    sizes = Sizes(version, domain)
    for buffer in (each for each in version.buffers() if not each.is_argument):
        from_data = any(S.bounds(sym.limit)[0] >= 2**31 - 1 for sym in _context(buffer.numel, "bound"))
        if from_data and sizes.max_bytes(buffer) >= _UNBOUNDED_ELEMENTS * buffer.dtype.itemsize:
            raise DomainError(
                f"nothing bounds the size of {buffer.name!r}; "
                "give the Graph or the importer a max_data_dim, the largest such size that a call may need"
            )
        yield buffer, sizes.max_bytes(buffer)
