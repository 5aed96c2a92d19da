"""From a whole function to one rank's part of it."""

from __future__ import annotations

import hashlib
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

from nox.ir.graph import Function, Value
from nox.ir.printing import print_function
from nox.memory.plan import PlannedCollective, PlannedSplit
from nox.memory.weights import sample_of
from nox.ops.collectives import Member
from nox.ops.primitive import ints
from nox.ops.splits import Split
from nox.passes.dead_code import remove_dead_code
from nox.passes.marks import drop_marks
from nox.passes.rewrite import rewrite
from nox.runtime.sharding import Sharding, StateSplit
from nox.sharding.choice import Pin, choose
from nox.sharding.costs import Costs, placement
from nox.sharding.listing import list_collectives, list_splits
from nox.sharding.partition import partition
from nox.sharding.pins import pins_of
from nox.sharding.sites import Sites


@dataclass(frozen=True)
class Request:
    member: Member
    shard: Any = None
    weights: Mapping[str, torch.Tensor] = field(default_factory=dict)  # by the names that `shard` may use
    trained: Mapping[str, Collection[str]] | None = None
    """For a training step: each parameter's state, with those of its moments."""


class Parted(NamedTuple):
    function: Function
    sharding: Sharding
    splits: tuple[PlannedSplit, ...]
    collectives: tuple[PlannedCollective, ...]


def split_function(whole: Function, request: Request, settings: str) -> Parted:
    """`settings` are the options on which the ranks must agree besides."""
    member, whole = request.member, drop_marks(remove_dead_code(whole))
    sites = Sites(whole)
    pins = list(pins_of(request.shard, sites, request.weights, member.ranks))
    kept_whole = {x for pin in pins for x, split in pin.values if split is None}
    states = dict(zip(whole.state_names, whole.body.params[len(whole.input_names) :]))
    if request.trained is not None:
        pins += _moment_pins(request.trained, states, pins, sites, member.ranks)
    choice = choose(Costs(sites, member.ranks), pins, splits_batch=request.trained is not None)
    own, exchanges = partition(sites, choice.ways, member)

    placed = {name: placement(choice.ways, sites.makers[x]) for name, x in states.items()}
    split = {
        name: StateSplit(*ints([x.axis, x.outer, x.count, x.inner]))
        for name, x in placed.items()
        if isinstance(x, Split)
    }
    splits = tuple(list_splits(sites, choice, kept_whole))
    collectives = tuple(list_collectives(sites, exchanges, member.ranks))
    checksum = _checksum(sites, repr((settings, whole.domain, splits, collectives)))
    sharding = Sharding(member.rank, member.ranks, checksum, split)
    own = replace(remove_dead_code(rewrite(own)), initial_state=sharding.parts(whole.initial_state))
    return Parted(own, sharding, splits, collectives)


def _moment_pins(
    trained: Mapping[str, Collection[str]], states: Mapping[str, Value], pins: list[Pin], sites: Sites, ranks: int
) -> Iterator[Pin]:
    """A parameter stays whole, and its moments are split as evenly as they can be. Both follow a pin of the user's."""
    pinned = {x: split for pin in pins for x, split in pin.values}
    for name, moments in trained.items():
        parameter, shape = states[name], ints(states[name].shape)
        if parameter not in pinned:
            sites.held_whole.add(parameter)
        axes = [axis for axis, n in enumerate(shape) if n > 1]
        axis = min(axes, key=lambda i: -(-shape[i] // ranks) / shape[i], default=None)
        if split := pinned.get(parameter) or (axis is not None and Split.of(axis, shape[axis], ranks)):
            own = [(states[key], split) for key in moments if states[key] not in pinned]
            yield Pin(own, "an optimiser's moments are split", is_last=True)


def _checksum(sites: Sites, decisions: str) -> str:
    """Of the whole function, with a sample of each weight and of each initial state."""
    function = sites.function
    digest = hashlib.sha256(f"{print_function(rewrite(function, device='cpu'))}{decisions}".encode(errors="replace"))
    for data in (*(x.constant for x in sites.users), *function.initial_state.values()):
        digest.update(b"" if data is None else sample_of(data))
    return digest.hexdigest()
