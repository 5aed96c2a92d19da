"""Says for the plan how each tensor is split and why, and what the ranks exchange."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from nox.ir.graph import Value
from nox.memory.plan import PlannedCollective, PlannedSplit
from nox.ops.collectives import sent_share, sent_type
from nox.ops.primitive import ViewPrimitive
from nox.ops.splits import PARTIAL, WHOLE, Placement, Split
from nox.sharding.choice import Choice
from nox.sharding.costs import placement
from nox.sharding.partition import Exchanged
from nox.sharding.sites import End, Sites


def list_splits(sites: Sites, choice: Choice, kept_whole: set[Value]) -> Iterator[PlannedSplit]:
    """The inputs, the states, the matrices of weights, and the last result of each of the model's nodes."""

    def entry(name: str, role: Any, value: Value, end: End | None) -> PlannedSplit:
        placed: Placement = placement(choice.ways, end)
        if end and placed != WHOLE:
            reason = choice.reasons[end.site]
        elif value in kept_whole:
            reason = "shard= keeps it whole"
        elif end is None or end.site.factors:
            reason = "no split of it pays in the cheapest strategy"
        else:
            reason = "it has no axis that can be split"
        kind = str(replace(value.type, device="cpu"))
        if isinstance(placed, Split):
            return PlannedSplit(name, role, kind, "split", placed.axis, reason)
        return PlannedSplit(name, role, kind, placed, None, reason)

    function = sites.function
    for name, value in zip(function.input_names, function.body.params):
        end, split = next(_parts_read(sites, choice, value), (None, None))
        found = entry(name, "input", value, end)
        yield replace(found, axis=split.axis) if split else found
    for name, value in zip(function.state_names, function.body.params[len(function.input_names) :]):
        yield entry(name, "state", value, sites.makers[value])
    results: dict[str, Value] = {}
    for site in sites.all:
        if site.held_bytes and not site.operands:
            yield entry(site.results[0].name, "weight", site.results[0], sites.makers[site.results[0]])
        elif site.node and site.node.origin and site.results:
            is_new = site.node.origin[0] not in results
            if is_new or site in choice.ways or not isinstance(site.node.op, ViewPrimitive):
                results[site.node.origin[0]] = site.results[0]
    yield from (entry(name, "result", value, sites.makers[value]) for name, value in results.items())


def _parts_read(sites: Sites, choice: Choice, value: Value) -> Iterator[tuple[End, Split]]:
    """The users that read only a part of an input, through any views, each with that part."""
    views = sites.with_views([value])
    for shown in views:
        for end in sites.users[shown]:
            split, source = placement(choice.ways, end), shown
            while isinstance(split, Split) and source is not value:
                site, place = sites.makers[source]
                way = next(filter(None, (each.way_with(place, split) for each in site.factors)), None)
                operand, source = next((i, x) for i, x in enumerate(site.operands) if x in views)
                split = way[operand] if way else WHOLE
            if isinstance(split, Split):
                yield end, split


def list_collectives(sites: Sites, exchanges: Sequence[Exchanged], ranks: int) -> Iterator[PlannedCollective]:
    for kind, values, is_in_loop in exchanges:
        size = sum(map(sites.max_bytes, values))
        names = tuple(
            dict.fromkeys(x.producer.origin[0] if x.producer and x.producer.origin else x.name for x in values)
        )
        source: Placement = PARTIAL if kind in ("all_reduce", "reduce_scatter") else WHOLE
        sent = sum(sites.max_bytes(x) // x.dtype.itemsize * sent_type(x.dtype, source).itemsize for x in values)
        yield PlannedCollective(kind, size, round(sent * sent_share(kind, ranks)), names, is_in_loop)
