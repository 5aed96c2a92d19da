"""What a choice of splits costs one rank: its arithmetic, the bytes that it sends, and the weights that it holds.

The unit is one operation. The prices are ratios that hold within a factor of a few on CPUs and on GPUs, and are the
same everywhere, so that every rank, and a plan on paper, makes the same choice.
"""

from __future__ import annotations

import math
import statistics
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property

from nox import symbolic as S
from nox.ir.graph import Value
from nox.ops.collectives import kind_of, sent_share
from nox.ops.splits import WHOLE, Placement, Split, Way
from nox.sharding.sites import End, Site, Sites

_SENT_BYTE = 100
_START_BYTES = 32 << 10  # could be sent while one collective starts
_HELD_BYTE = 18  # in a small model
_LARGE_MODEL_BYTES = 2**30  # each that a model has adds that price again: in a large one, memory is what counts
_MOVED_CACHE = 1e15  # no gain pays for it, because the cache could not be appended to in place any more
_UNEVENNESS = 0.25  # how much of the busiest rank's surplus counts

Ways = Mapping[Site, Way]
"""The sites that are divided. Each rank does all of the others."""


def placement(ways: Ways, end: End | None) -> Placement:
    return way[end.place] if end and (way := ways.get(end.site)) else WHOLE


def target_of(source: Placement, wanted: Collection[Placement]) -> Placement | None:
    """What the one exchange of a value gives, if its users need one. From a whole tensor each takes its own part."""
    others = [each for each in dict.fromkeys(wanted) if each != source]
    if source == WHOLE or not others:
        return None
    is_direct = len(others) == 1 and isinstance(others[0], Split) and others[0].axis != getattr(source, "axis", None)
    return others[0] if is_direct else WHOLE


@dataclass(frozen=True)
class Costs:
    sites: Sites
    ranks: int
    gathers_outputs_freely: bool = True
    """A split of the batch has no other exchange, and is what the user asks for even if the model is tiny."""

    @cached_property
    def _held_byte(self) -> float:
        return _HELD_BYTE * (1 + sum(site.held_bytes for site in self.sites.all) / _LARGE_MODEL_BYTES)

    @cached_property
    def _start_bytes(self) -> float:
        """Less in a small model, which the true latency would never let be split, although the user asks for it."""
        return min(statistics.median([*map(self._bytes, self._results)] or [4]) / 4, _START_BYTES)

    @cached_property
    def _results(self) -> list[Value]:
        return [x for site in self.sites.all if site.node and site.is_heavy for x in site.results]

    def _bytes(self, value: Value) -> float:
        """More than in a typical call for a tensor that grows faster than its dims, as attention's scores do."""
        share = math.prod(map(self.sites.typical_share, S.ordered(S.symbols(value.type.numel))))
        return max(self.sites.typical_bytes(value), self.sites.max_bytes(value) * share)

    def gain(self, site: Site, way: Way) -> float:
        """What a rank saves at a site. An uneven split counts little less, or it would lose to more exchanges."""
        count = next((each.count for each in way if isinstance(each, Split)), 1)
        share = 1 / min(S.bounds(count)[1], self.ranks)
        if isinstance(count, int):
            share += _UNEVENNESS * (-(-count // self.ranks) / count - share)
        return (site.work + site.held_bytes * self._held_byte) * (1 - share)

    def exchange(self, value: Value, source: Placement, target: Placement | None) -> float:
        if target is None:
            return 0
        if value in self.sites.caches:
            return _MOVED_CACHE
        sent = self._bytes(value) * sent_share(kind_of(source, target), self.ranks) + self._start_bytes
        return sent * _SENT_BYTE * self.sites.repeats.get(value, 1) + self._surplus_bytes(value) * self._held_byte

    def _surplus_bytes(self, value: Value) -> float:
        """What the two buffers for an exchange of an outsized tensor add to the arena. All layers share them."""
        size = self.sites.max_bytes(value)
        return 2 * max(size - self._usual_bytes, 0) / max(self._counts_by_size[size], 1)

    @cached_property
    def _counts_by_size(self) -> Counter[int]:
        return Counter(map(self.sites.max_bytes, self._results))

    @cached_property
    def _usual_bytes(self) -> float:
        """The arena is taken to have room for a few results of templates in any case."""
        return 8 * statistics.median(self._counts_by_size.elements()) if self._results else math.inf

    def of_value(self, value: Value, ways: Ways) -> float:
        source = placement(ways, self.sites.makers.get(value))
        if source == WHOLE:
            return 0
        if value in self.sites.outputs:
            is_free = self.gathers_outputs_freely and isinstance(source, Split)
            return 0 if is_free else self.exchange(value, source, WHOLE)
        return self.exchange(value, source, target_of(source, [placement(ways, x) for x in self.sites.users[value]]))
