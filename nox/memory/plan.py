"""`Plan`: where each buffer lies in its device's arena, and why the arena is as large as it is."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Literal

from nox.memory.units import aligned
from nox.utils.units import human

_SHOWN_BUFFERS = 12


@dataclass(frozen=True)
class PlannedBuffer:
    name: str
    device: str
    offset: int  # in bytes
    max_bytes: int  # over the whole domain, unpadded
    size: str  # in bytes, as a formula of the dims
    dims: tuple[str, ...]  # those in the formula
    first_step: int
    end_step: int  # it is live on `first_step <= step < end_step`


@dataclass(frozen=True)
class PlannedSplit:
    name: str
    role: Literal["input", "state", "weight", "result"]
    type: str  # of the whole tensor, whose axes `axis` counts
    kind: Literal["whole", "split", "partial"]
    axis: int | None
    reason: str

    def __str__(self) -> str:
        placed = {"whole": "whole", "split": f"split along axis {self.axis}", "partial": "a partial sum"}[self.kind]
        return f"{self.name}: {self.type} is {placed}, because {self.reason}"


@dataclass(frozen=True)
class PlannedCollective:
    kind: str  # all_reduce, reduce_scatter, all_gather or all_to_all
    max_bytes: int  # of the whole tensors
    sent_bytes: int  # by each rank, at that size
    tensors: tuple[str, ...]
    is_in_loop: bool  # so it runs once in each iteration


@dataclass(frozen=True, repr=False)
class Plan:
    """The dicts are keyed by device, and always have "cpu"."""

    arena_bytes: Mapping[str, int]
    lower_bound_bytes: Mapping[str, int]  # the peak of live, aligned bytes
    unshared_bytes: Mapping[str, int]  # if no two buffers shared storage
    weight_bytes: Mapping[str, int]  # outside the arena
    buffers: tuple[PlannedBuffer, ...]
    thread_scratch_bytes: int = 0  # outside the arena, for each CPU thread
    fallback_bytes: int = 0  # outside the arena: the largest results of one operator that runs in torch
    training_bytes: Mapping[str, int] = field(default_factory=dict)
    """How a training step's arena is divided: parameters, moments, any accumulated gradients, and activations."""
    ranks: int = 1  # with several, the sizes are those of one rank
    splits: tuple[PlannedSplit, ...] = ()
    collectives: tuple[PlannedCollective, ...] = ()

    def at_peak(self, device: str = "cpu") -> list[PlannedBuffer]:
        """The buffers that are live when most bytes are, largest first."""
        own = [buffer for buffer in self.buffers if buffer.device == device]
        events = sorted(
            event for b in own for event in ((b.first_step, aligned(b.max_bytes)), (b.end_step, -aligned(b.max_bytes)))
        )
        live = peak = peak_step = 0
        for step, change in events:
            live += change
            if live > peak:
                peak, peak_step = live, step
        return sorted((b for b in own if b.first_step <= peak_step < b.end_step), key=lambda b: -b.max_bytes)

    def drivers(self, device: str = "cpu") -> dict[str, float]:
        """For each dim, the share of the peak that lies in buffers whose size depends on it, largest first."""
        peak = self.at_peak(device)
        total = sum(buffer.max_bytes for buffer in peak) or 1
        shares = {dim: sum(b.max_bytes for b in peak if dim in b.dims) / total for b in peak for dim in b.dims}
        return dict(sorted(shares.items(), key=lambda item: -item[1]))

    def svg(self, device: str | None = None) -> str:
        """A picture of offset against time, by default for the device with the largest arena."""
        from nox.memory.picture import draw

        return draw(self, device or max(self.arena_bytes, key=self.arena_bytes.__getitem__))

    def __repr__(self) -> str:
        shown = [device for device in self.arena_bytes if len(self.arena_bytes) == 1 or self.at_peak(device)]
        lines = [line for device in shown for line in self._summary(device)]
        if self.training_bytes:
            lines.insert(1, f"  {', '.join(f'{role} {human(size)}' for role, size in self.training_bytes.items())}")
        if self.fallback_bytes:
            lines.append(
                f"operators that run in torch take up to {human(self.fallback_bytes)} outside the arena for their "
                "results, and their own workspace besides"
            )
        return "\n".join([*lines, *(self._division() if self.ranks > 1 else ())])

    def _division(self) -> Iterator[str]:
        kinds = Counter(each.kind for each in self.collectives)
        sent = human(sum(each.sent_bytes for each in self.collectives))
        exchanges = ", ".join(f"{count} {kind}" for kind, count in kinds.items())
        in_loops = ", counting each loop once" if any(each.is_in_loop for each in self.collectives) else ""
        yield f"that is one of {self.ranks} ranks, " + (
            f"which sends up to {sent} in {exchanges}{in_loops}" if kinds else "which exchange no tensors"
        )
        held = sorted((x for x in self.splits if x.role != "result"), key=lambda x: x.kind == "whole")
        yield from (f"  {each}" for each in held[:_SHOWN_BUFFERS])
        if (others := len(self.splits) - len(held[:_SHOWN_BUFFERS])) > 0:
            yield f"  and {others} more tensors in plan.splits"

    def _summary(self, device: str) -> Iterator[str]:
        size, peak = self.arena_bytes[device], self.at_peak(device)
        count = sum(buffer.device == device for buffer in self.buffers)
        yield (
            f"{device}: an arena of {human(size)} ({size} bytes) for {count} buffers, "
            f"and {human(self.weight_bytes[device])} of weights"
        )
        yield (
            f"  at most {human(self.lower_bound_bytes[device])} is live at once; "
            f"without reuse it would take {human(self.unshared_bytes[device])}"
        )
        if device == "cpu" and self.thread_scratch_bytes:
            yield f"  each thread also works in {human(self.thread_scratch_bytes)} of scratch"
        if drivers := self.drivers(device):
            yield f"  the peak grows with {', '.join(f'{dim} ({share:.0%})' for dim, share in drivers.items())}"
        if peak:
            yield f"  live at the peak:\n    {'offset':>12} {'max size':>11}  name = bytes"
        for buffer in peak[:_SHOWN_BUFFERS]:
            yield f"    {buffer.offset:>12} {human(buffer.max_bytes):>11}  {buffer.name} = {buffer.size}"
        if len(peak) > _SHOWN_BUFFERS:
            yield f"    and {len(peak) - _SHOWN_BUFFERS} smaller ones"
