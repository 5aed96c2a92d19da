"""Lets buffers share storage where that saves a copy or memory, and moves host steps ahead of the kernels."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from itertools import chain

from msgspec.structs import replace

from nox import symbolic as S
from nox.runtime import program as P
from nox.runtime.program import Buffer, Launch, Step, Version


def coalesce(version: Version) -> Version:
    """Removes copies by writing their source straight to their target, and overwrites operands at their last use."""
    merger = _Merger(version.steps)
    steps = merger.block(version.steps)
    merged = {buffer: merger.find(buffer) for buffer in list(merger.merged)}
    steps = _without_idle_copies(P.rename(steps, merged))
    return replace(version, steps=_host_steps_first(steps))


class _Merger:
    def __init__(self, steps: Sequence[Step]) -> None:
        self.merged: dict[Buffer, Buffer] = {}
        self.mentions = P.mentions(steps)

    def find(self, buffer: Buffer) -> Buffer:
        path = []
        while buffer in self.merged:
            path.append(buffer)
            buffer = self.merged[buffer]
        self.merged.update(dict.fromkeys(path, buffer))
        return buffer

    def block(self, steps: Sequence[Step]) -> tuple[Step, ...]:
        block = _StepSequence(self, [P.map_blocks(step, self.block) for step in steps])
        # Copies from last to first, so that a chain of them ends in its final target.
        dropped = {i for i in reversed(range(len(steps))) if block.elide_copy(i)}
        for i in range(len(steps)):
            if i not in dropped:
                block.overwrite_operand(i)
        return tuple(step for i, step in enumerate(block.steps) if i not in dropped)


class _StepSequence:
    """One sequence of steps. An If or a Loop in it counts as one step that does all that its own steps do."""

    def __init__(self, merger: _Merger, steps: list[Step]) -> None:
        self.merger, self.steps = merger, steps
        self.read_at: dict[Buffer, set[int]] = defaultdict(set)
        self.written_at: dict[Buffer, set[int]] = defaultdict(set)
        self.mentions: Counter[Buffer] = Counter()
        self.bound_at: dict[S.Sym, int] = {}
        for i, outer in enumerate(steps):
            for step in P.walk([outer]):
                for places, buffers in ((self.read_at, P.reads(step)), (self.written_at, P.writes(step))):
                    for buffer in map(merger.find, buffers):
                        places[buffer].add(i)
                        self.mentions[buffer] += 1
                self.bound_at.update(dict.fromkeys(P.binds(step), i))

    def elide_copy(self, at: int) -> bool:
        step = self.steps[at]
        if not isinstance(step, Launch) or step.kernel.copied is None:
            return False
        source, target = (self.merger.find(each(step)[0]) for each in (P.reads, P.writes))
        if (
            (target.kind == "state" and not target.is_updated_in_place)
            or not self._is_local(source)
            or source is target
        ):
            return False
        first = min(self.written_at[source])
        copied = step.on_host(step.kernel.copied)
        if (
            source.numel != copied
            or max(self.written_at[source]) > at
            or not self._may_start_early(source, target, first, at)
        ):
            return False
        if any(i > at for i in self.read_at[source]) and any(i > at for i in self.written_at[target]):
            return False
        if target.kind == "output":  # it has exactly its own size, and needs its shape before the first write
            shape = next(s.shape for s in self.steps if isinstance(s, P.Allocate) and s.buffer is target)
            if any(self.bound_at.get(sym, -1) >= first for sym in S.symbols(*shape)):
                return False
        for places, buffer in ((self.read_at, source), (self.written_at, target)):
            places[buffer].discard(at)
            self.mentions[buffer] -= 1
            self.merger.mentions[buffer] -= 1
        self._merge(source, target)
        return True

    def overwrite_operand(self, at: int) -> None:
        step = self.steps[at]
        for target in map(self.merger.find, P.writes(step) if isinstance(step, Launch) else ()):
            if not self._is_local(target) or min(self._used_at(target)) != at or at in self.read_at[target]:
                continue
            for source in map(self.merger.find, P.reads(step)):
                is_dead = self._is_local(source) and max(self._used_at(source)) == at not in self.written_at[source]
                if is_dead and source.numel == target.numel and self._may_overwrite(step, source, target):
                    self._merge(target, source)
                    break

    def _is_local(self, buffer: Buffer) -> bool:
        """Whether the buffer lives and dies in this block, within one iteration of any loop around it."""
        return buffer.kind == "temporary" and self.mentions[buffer] == self.merger.mentions[buffer]

    def _used_at(self, buffer: Buffer) -> set[int]:
        return self.read_at[buffer] | self.written_at[buffer]

    def _may_start_early(self, source: Buffer, target: Buffer, first: int, at: int) -> bool:
        """Whether nothing needs the target from the first write of the source up to the copy."""
        between = {i for i in self._used_at(target) if first <= i < at}
        step = self.steps[first]
        if between == {first} and first not in self.written_at[target]:
            return self._may_overwrite(step, target, source)
        return not between

    def _may_overwrite(self, step: Step, read: Buffer, written: Buffer) -> bool:
        if isinstance(step, P.Branch):
            return all(self._reads_end_at_first_write(block, read, written) for block in P.blocks(step))
        if not isinstance(step, Launch):
            return False
        slots = [(self.merger.find(buffer), slot.written) for buffer, slot in zip(step.buffers, step.kernel.slots)]
        reads, writes = ([i for i, slot in enumerate(slots) if slot == key] for key in ((read, False), (written, True)))
        return all(step.kernel.may_overwrite(r, w) for r in reads for w in writes)

    def _reads_end_at_first_write(self, steps: Sequence[Step], read: Buffer, written: Buffer) -> bool:
        def places(buffer: Buffer, role: Callable[[Step], list[Buffer]]) -> list[int]:
            deep = (map(self.merger.find, chain(*map(role, P.walk([step])))) for step in steps)
            return [i for i, buffers in enumerate(deep) if buffer in buffers]

        first, last = min(places(written, P.writes), default=len(steps)), max(places(read, P.reads), default=-1)
        return last < first or (last == first and self._may_overwrite(steps[first], read, written))

    def _merge(self, old: Buffer, into: Buffer) -> None:
        new = into
        if into.kind == "temporary" and old.numel != into.numel:
            new = self.merger.merged[into] = replace(into, numel=S.maximum(old.numel, into.numel))
        self.merger.merged[old] = new
        for places in (self.read_at, self.written_at):
            places[new] = places[old] | places[into]
        for counts in (self.mentions, self.merger.mentions):
            counts[new] = counts[old] + counts[into]


def _without_idle_copies(steps: Sequence[Step]) -> tuple[Step, ...]:
    """Drops the copies whose source and target have become one buffer."""

    def is_idle(step: Step) -> bool:
        return isinstance(step, Launch) and step.kernel.copied is not None and P.reads(step) == P.writes(step)

    return tuple(P.map_blocks(step, _without_idle_copies) for step in steps if not is_idle(step))


def _host_steps_first(steps: Sequence[Step]) -> tuple[Step, ...]:
    """Moves checks and allocations up as far as their dims allow, so that launches come in long straight runs.

    A check stays behind control flow and custom ops, whose effects come first.
    """
    placed: list[list[Step]] = [[]]  # the steps behind each step that does not move
    bound_at: dict[S.Sym, int] = {}
    barrier = 0
    for step in steps:
        if isinstance(step, P.Allocate):
            placed[max((bound_at.get(sym, 0) for sym in S.symbols(*step.shape)), default=0)].append(step)
        elif isinstance(step, P.Require):
            placed[barrier].append(step)
        else:
            placed.append([P.map_blocks(step, _host_steps_first)])
            bound_at.update((sym, len(placed) - 1) for inner in P.walk([step]) for sym in P.binds(inner))
            if not isinstance(step, Launch | P.Call) or (isinstance(step, P.Call) and step.external.has_effect):
                barrier = len(placed) - 1
    return tuple(step for group in placed for step in group)
