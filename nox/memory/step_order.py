"""Reorders straight runs of kernels so that fewer bytes are live at once.

It works on the finished program, so it never costs a fusion or an in-place update. Nothing moves past a host step, a
custom op or the commit of state, and the new order is kept only if it lowers the peak of the whole program.
"""

from __future__ import annotations

import bisect
import itertools
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from nox.memory.liveness import lifetimes
from nox.memory.packing import peak_bytes
from nox.memory.sizes import Sizes
from nox.memory.units import aligned
from nox.runtime import program as P
from nox.runtime.program import Buffer, Step, Version
from nox.symbolic.domain import Domain

_LOOKAHEAD = 32  # how many of the steps that could come next are compared, which keeps a wide graph linear


def order_for_memory(version: Version, domain: Domain) -> Version:
    spans = lifetimes(version)
    largest = Sizes(version, domain)
    sizes = {b: aligned(largest.max_bytes(b)) for b in spans if b.kind == "temporary"}
    timed = (step for step in P.walk(version.steps) if isinstance(step, P.Launch | P.Call | P.Wait | P.Fetch))
    times: dict[Step, int] = {step: time for time, step in enumerate(timed)}

    def block(steps: Sequence[Step]) -> tuple[Step, ...]:
        ordered: list[Step] = []
        for is_movable, group in itertools.groupby(steps, _is_movable):
            if is_movable:
                run = list(group)
                ordered += _Ordering(run, sizes, spans, times[run[0]]).best()
            else:
                ordered += (P.map_blocks(step, block) for step in group)
        return tuple(ordered)

    def peaks(candidate: Mapping[Buffer, tuple[int, int]]) -> list[int]:
        devices = dict.fromkeys(buffer.device for buffer in sizes)
        return [peak_bytes([(*candidate[b], size) for b, size in sizes.items() if b.device == d]) for d in devices]

    changed = replace(version, steps=block(version.steps))
    old, new = peaks(spans), peaks(lifetimes(changed))
    return changed if new != old and all(a <= b for a, b in zip(new, old)) else version


def _is_movable(step: Step) -> bool:
    is_pure = isinstance(step, P.Launch) or (isinstance(step, P.Call) and not step.external.has_effect)
    return is_pure and all(buffer.kind != "state" for buffer in P.writes(step))


class _Ordering:
    """Steps are known by their place in the given order."""

    def __init__(
        self, steps: list[Step], sizes: Mapping[Buffer, int], spans: Mapping[Buffer, tuple[int, int]], start: int
    ) -> None:
        self.steps = steps
        self.needs = dependences(steps)
        self.uses = [[b for b in dict.fromkeys((*P.reads(s), *P.writes(s))) if b in sizes] for s in steps]
        self.mentions = Counter(buffer for used in self.uses for buffer in used)
        self.born = {b: sizes[b] for b in self.mentions if spans[b][0] >= start}
        self.dying = {b: sizes[b] for b in self.mentions if spans[b][1] <= start + len(steps)}

    def best(self) -> list[Step]:
        given = list(range(len(self.steps)))
        if all(i - 1 in self.needs[i] for i in given[1:]):
            return self.steps
        # Freeing most at each turn is short-sighted, and finishing one branch before the next is blind to sizes.
        return [self.steps[i] for i in min(given, self._greedy(), self._on_demand(), key=self._peak)]

    def _change(self, step: int, left: Mapping[Buffer, int]) -> tuple[int, int]:
        """The bytes that a step takes and gives back, when `left` of each buffer's uses are still to come."""
        taken = sum(self.born.get(b, 0) for b in self.uses[step] if left[b] == self.mentions[b])
        return taken, sum(self.dying.get(b, 0) for b in self.uses[step] if left[b] == 1)

    def _peak(self, order: Sequence[int]) -> int:
        left, live, peak = self.mentions.copy(), 0, 0
        for step in order:
            taken, freed = self._change(step, left)
            live, peak = live + taken - freed, max(peak, live + taken)
            left.subtract(self.uses[step])
        return peak

    def _greedy(self) -> list[int]:
        left, waiting = self.mentions.copy(), [len(needs) for needs in self.needs]
        followers = defaultdict(list)
        for step, needs in enumerate(self.needs):
            for earlier in needs:
                followers[earlier].append(step)

        def growth(step: int) -> int:
            taken, freed = self._change(step, left)
            return taken - freed

        ready, order = [step for step, count in enumerate(waiting) if not count], []
        while ready:
            step = min(ready[:_LOOKAHEAD], key=growth)
            ready.remove(step)
            order.append(step)
            left.subtract(self.uses[step])
            for follower in followers[step]:
                waiting[follower] -= 1
                if not waiting[follower]:
                    bisect.insort(ready, follower)
        return order

    def _on_demand(self) -> list[int]:
        """Each step just before the first that needs it."""
        needed = set().union(*self.needs)
        pending = [step for step in reversed(range(len(self.steps))) if step not in needed]
        done: dict[int, None] = {}
        while pending:
            if missing := [step for step in self.needs[pending[-1]] if step not in done]:
                pending += sorted(missing, reverse=True)
            else:
                done[pending.pop()] = None
        return list(done)


def dependences(steps: Sequence[Step]) -> list[set[int]]:
    """For each step, the earlier ones that write what it uses or read what it overwrites."""
    writer: dict[Buffer, int] = {}
    readers: dict[Buffer, list[int]] = defaultdict(list)
    found = []
    for i, step in enumerate(steps):
        needs = {writer[buffer] for buffer in (*P.reads(step), *P.writes(step)) if buffer in writer}
        for buffer in P.writes(step):
            needs.update(readers.pop(buffer, ()))
            writer[buffer] = i
        for buffer in P.reads(step):
            readers[buffer].append(i)
        found.append(needs)
    return found
