"""Chooses the splits.

A split of one factor spreads through the rules of its neighbours as far as it needs no exchange. Such a *family* is,
for example, all that has an attention's heads, or all that has the batch. A minimum cut trims a family to the part
that pays. There are two strategies, which take the families that split weights or those that do not, each in the order
of what it sends for what it saves. The cheaper strategy wins. With a key-value cache only the first is tried, because
the second would leave all of the cache on each rank.
"""

from __future__ import annotations

import math
from collections import ChainMap, deque
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from nox.ir.graph import Value
from nox.ops.elementwise import Cast, Map
from nox.ops.splits import PARTIAL, WHOLE, Split, Way
from nox.ops.views import Broadcast, Reshape
from nox.sharding.costs import Costs, Ways, placement, target_of
from nox.sharding.sites import End, Site


class Pin(NamedTuple):
    values: Sequence[tuple[Value, Split | None]]
    reason: str
    is_last: bool = False  # it yields to the split of the batch


@dataclass
class Choice:
    ways: dict[Site, Way] = field(default_factory=dict)
    reasons: dict[Site, str] = field(default_factory=dict)
    saved: float = 0


class _Offer(NamedTuple):
    ways: dict[Site, Way]
    gain: float
    cost: float

    @property
    def net(self) -> float:
        return self.gain - self.cost


def choose(costs: Costs, pins: Sequence[Pin], splits_batch: bool) -> Choice:
    """With `splits_batch` no weight is split unless it is pinned, and most work is, whatever the exchanges cost."""
    kept_whole = {x for pin in pins for x, split in pin.values if split is None}
    chooser, start = _Chooser(costs, kept_whole), Choice()
    for pin in (each for each in pins if not each.is_last):
        chooser.pin(start, pin)
    if splits_batch:
        chooser.split_most_work(start)
    for pin in (each for each in pins if each.is_last):
        chooser.pin(start, pin)
    families = list(chooser.families(start.ways))
    choices = []
    keeps_cache = any(isinstance(cache.owner, str) for cache in costs.sites.caches.values())
    for splits_weights in (False,) if splits_batch else (True,) if keeps_cache else (False, True):
        choices.append(choice := Choice(dict(start.ways), dict(start.reasons)))
        own = _Chooser(replace(costs, gathers_outputs_freely=not splits_weights), kept_whole)
        own.improve(choice, [x for x in families if own.splits_weights(x) == splits_weights])
    best = max(choices, key=lambda each: each.saved)
    chooser.add_partial_sums(best)
    return best


class _Chooser:
    def __init__(self, costs: Costs, kept_whole: Collection[Value]) -> None:
        self._costs, self._sites = costs, costs.sites
        self._kept_whole = self._sites.with_views(kept_whole)

    def _allows(self, site: Site, way: Way) -> bool:
        """A broadcast of a whole tensor joins no family, because each user can have it in any placement for free."""
        if site.node and isinstance(site.node.op, Broadcast) and way[0] == WHOLE:
            return False
        if any(x in self._sites.held_whole for x in site.results):
            return False
        return all(each == WHOLE for x, each in zip(site.values, way) if x in self._kept_whole)

    def _ways_at(self, ends: Iterable[End | None], split: Split) -> Iterator[tuple[Site, Way]]:
        for site, place in filter(None, ends):
            ways = (each.way_with(place, split) for each in site.factors)
            if way := next((way for way in ways if way and self._allows(site, way)), None):
                yield site, way

    def _spread(self, seeds: Iterable[tuple[Site, Way]], taken: Ways) -> dict[Site, Way]:
        family, pending = dict[Site, Way](), deque(seeds)
        while pending:
            site, way = pending.popleft()
            if site in family or site in taken:
                continue
            family[site] = way
            for place, (value, split) in enumerate(zip(site.values, way)):
                if isinstance(split, Split):
                    ends = [self._sites.makers.get(value)] if place < len(site.operands) else self._sites.users[value]
                    pending += self._ways_at((x for x in ends if x and x.site not in family), split)
        return family

    def families(self, taken: Ways) -> Iterator[dict[Site, Way]]:
        seen: set[tuple[Site, Way]] = set()
        for site in (each for each in self._sites.all if each not in taken):
            for each in site.factors:
                way = each.way(Split.of(0, each.size, self._costs.ranks))
                if (site, way) not in seen and self._allows(site, way):
                    seen.update((family := self._spread([(site, way)], taken)).items())
                    yield family

    def splits_weights(self, family: Ways) -> bool:
        """Along a symbolic axis, such as its batch, a state is only read in parts, and not held in parts."""
        splits = (pair for site, way in family.items() for pair in zip(site.values, way) if isinstance(pair[1], Split))
        return any(self._sites.is_weight(x) and isinstance(x.shape[each.axis], int) for x, each in splits)  # type: ignore[union-attr]

    def pin(self, choice: Choice, pin: Pin) -> None:
        """The tensor's users take its split if they can, and the family that follows from it is trimmed as any is."""
        splits = {value: split for value, split in pin.values if split is not None}
        makers, users = self._sites.makers, self._sites.users
        seeds = [seed for x, split in splits.items() for seed in self._ways_at([makers.get(x), *users[x]], split)]
        family, shown = self._spread(seeds, choice.ways), self._sites.with_views(splits)
        forced = {
            x for x in family if not (splits.keys().isdisjoint(x.results) and shown.keys().isdisjoint(x.operands))
        }
        self._accept(choice, self._offer(family, choice.ways, forced), pin.reason)

    def split_most_work(self, choice: Choice) -> None:
        def heavy(family: Ways) -> set[Site]:
            return {site for site in family if site.is_heavy}

        families = [x for x in self.families(choice.ways) if heavy(x) and not self.splits_weights(x)]
        works = [sum(site.work for site in heavy(family)) for family in families]
        offers = [self._offer(x, choice.ways, heavy(x)) for x, work in zip(families, works) if work >= max(works)]
        if offers:
            self._accept(choice, min(offers, key=lambda offer: offer.cost), "a training step is split by its batch")

    def improve(self, choice: Choice, families: Sequence[dict[Site, Way]]) -> None:
        """A family that meets earlier ones takes their place, or else the sites that they have left."""
        pairs = [(family, self._offer(family, choice.ways)) for family in families]
        owners: dict[Site, _Offer] = {}
        touched: set[Value] = set()
        for family, offer in sorted((x for x in pairs if x[1].net > 0), key=lambda x: _order(x[1])):
            rivals = {id(owners[site]): owners[site].ways for site in offer.ways if site in owners}
            ousted = {site: way for ways in rivals.values() for site, way in ways.items()}
            rest = {site: way for site, way in choice.ways.items() if site not in ousted} if ousted else {}
            lost = self._priced(ousted, rest).net
            instead = self._offer(family, rest) if ousted and offer.gain > lost else None
            if any(not touched.isdisjoint(site.values) for site in family):
                offer = self._offer(family, choice.ways)
            if instead and instead.net - lost > max(offer.net, 0):
                offer, choice.ways, choice.saved = instead, rest, choice.saved - lost
                owners = {site: owner for site, owner in owners.items() if site not in ousted}
            if offer.net > 0:
                self._accept(choice, offer, self._reason(offer))
                owners.update(dict.fromkeys(offer.ways, offer))
                touched.update(x for site in offer.ways for x in site.values)

    def add_partial_sums(self, choice: Choice) -> None:
        """Adds partial sums to each other before they are exchanged, so that many exchanges become one."""
        for site in self._sites.all:
            if site in choice.ways or site.node is None or not site.results or not self._is_linear(site):
                continue
            makers = {
                x: end for x in site.operands if placement(choice.ways, end := self._sites.makers.get(x)) == PARTIAL
            }
            is_only_user = all(len(self._sites.users[x]) == 1 and x not in self._sites.outputs for x in makers)
            takes_whole = site.results[0].type.numel == 1  # so that a sum of many numbers, such as a norm, goes on
            if makers and is_only_user and (takes_whole or len(makers) == len(site.operands)):
                choice.ways[site] = tuple(PARTIAL for _ in site.values)
                choice.reasons[site] = next(choice.reasons[end.site] for end in makers.values() if end)

    def _is_linear(self, site: Site) -> bool:
        assert site.node is not None
        op, before, after = site.node.op, site.values[0].dtype, site.values[-1].dtype
        widens = isinstance(op, Cast) and before.is_float and after.is_float and after.itemsize > before.itemsize
        return isinstance(op, Reshape) or (op == Map("add") and after is after.compute) or widens

    def _accept(self, choice: Choice, offer: _Offer, reason: str) -> None:
        choice.ways.update(offer.ways)
        choice.reasons.update(dict.fromkeys(offer.ways, reason))
        choice.saved += offer.net

    def _reason(self, offer: _Offer) -> str:
        held = sum(site.held_bytes for site in offer.ways)
        saved = "arithmetic and weights" if held else "arithmetic"
        if offer.cost <= 0:
            return f"it divides {saved}, and needs no exchange of its own"
        return f"dividing its {saved} is worth {offer.gain / offer.cost:.1f} times the exchanges"

    def _offer(self, family: Ways, taken: Ways, forced: Collection[Site] = ()) -> _Offer:
        free = {site: way for site, way in family.items() if site not in taken}
        return self._priced(self._trimmed(free, taken, forced), taken)

    def _priced(self, ways: dict[Site, Way], taken: Ways) -> _Offer:
        values, both = dict.fromkeys(x for site in ways for x in site.values), _merged(ways, taken)
        cost = sum(self._costs.of_value(x, both) - self._costs.of_value(x, taken) for x in values)
        return _Offer(ways, sum(self._costs.gain(site, way) for site, way in ways.items()), cost)

    def _trimmed(self, family: Ways, taken: Ways, forced: Collection[Site]) -> dict[Site, Way]:
        """The sites on the source's side of the cut are divided. An edge is what it costs to part its ends."""
        edges: dict[tuple[Any, Any], float] = {("split", x): self._costs.gain(x, way) for x, way in family.items()}
        both = _merged(family, taken)
        for value in dict.fromkeys(x for site in family for x in site.values):
            maker, users = self._sites.makers.get(value), self._sites.users[value]
            source, wanted = placement(both, maker), [placement(both, end) for end in users]
            if maker is None or source == WHOLE:
                continue
            is_output = value in self._sites.outputs
            target = WHOLE if is_output else target_of(source, wanted)
            least = self._costs.of_value(value, both)
            most = least if is_output else self._costs.exchange(value, source, WHOLE)
            start = maker.site if maker.site in family else "split"
            if start != "split" and least:
                edges[start, "whole"] = edges.get((start, "whole"), 0) + least
            if target != WHOLE:  # one user that stays whole needs the whole tensor
                edges[start, value] = most - least
                edges.update({(value, end.site): math.inf for end in users if end.site in family})
        edges.update({("split", site): math.inf for site in forced})
        if not any(end == "whole" for _, end in edges):
            return dict(family)
        whole = _sink_side(edges)
        return {site: way for site, way in family.items() if site not in whole}


def _merged(first: Any, second: Any) -> Ways:
    return ChainMap(first, second)


def _order(offer: _Offer) -> tuple[float, float]:
    return offer.cost / max(offer.gain, 1), -offer.gain


def _sink_side(edges: Mapping[tuple[Any, Any], float]) -> set[Any]:
    """Of the cheapest cuts, the one that splits least. Capacities are whole numbers, so every rank finds the same."""
    import networkx  # which takes as long to import as the op library

    graph = networkx.DiGraph()
    graph.add_nodes_from(("split", "whole"))
    for (start, end), capacity in edges.items():
        graph.add_edge(end, start, **({} if math.isinf(capacity) else {"capacity": max(round(capacity), 0)}))
    return networkx.minimum_cut(graph, "whole", "split")[1][0]  # type: ignore[no-any-return]
