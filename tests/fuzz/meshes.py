"""Runs a case on each rank of a mesh, with splits that its seed chooses: the cost model leaves tiny graphs whole."""

import contextlib
import functools
import random
import re
from collections import Counter
from unittest import mock

from torch import distributed

import nox
from nox import symbolic as S
from nox.codegen.agreements import effects_of
from nox.compiler import pipeline
from nox.ir.control import If, Loop
from nox.ir.graph import Function
from nox.ops.collectives import Collective
from nox.ops.splits import PARTIAL, WHOLE, Split
from nox.sharding import choice, costs, partition, splitting
from nox.sharding.sites import can_be_dealt
from tests.fuzz import checks


def tally(mesh, case, backend):
    """As `checks.tally`. Its counts also say what the splits have reached."""
    reached = Counter()
    message, counts = checks.tally(case, backend, compile=functools.partial(_compile, mesh, case, reached))
    return message, counts + reached


def _compile(mesh, case, reached, graph, **options):
    rng = random.Random(f"{case.seed} splits")
    pins = _pins(rng, case, graph) if rng.random() < 0.4 else {}
    in_place = {x.name for x in case.inputs if x.role == "state" and not x.lengths and rng.random() < 0.6}
    while True:
        found, forms = Counter(), []
        try:
            with _patched(case.seed, found, forms), mock.patch.object(graph, "updated_in_place", in_place):
                module = nox.compile(graph, mesh=mesh, shard=pins, **options)
            break
        except nox.NoxError as error:
            refused = re.search(r"shard (?:names|cannot split) '(.+?)'|'(\w+)' cannot be updated in place", str(error))
            if not refused:
                raise
            if refused[1]:
                del pins[refused[1]]
            else:
                in_place = in_place - {refused[2]}
                reached["refused updates in place"] += 1
    sequences = [None] * mesh.size()
    distributed.all_gather_object(sequences, list(map(_effects, forms)), mesh.get_group())
    assert all(each == sequences[0] for each in sequences), "the ranks differ:\n" + "\n".join(map(str, sequences))
    reached.update(found, pins=len(pins))
    reached["updates in place"] += len(in_place)
    return module


def _pins(rng, case, graph):
    used = {x.name for part in graph.walk() for op in part.ops for x in op.inputs}
    weights = [op.outputs[0] for part in graph.walk() for op in part.ops if op.type == "constant"]
    tensors = (*(x for x in case.inputs if x.role != "constant"), *weights)
    named = {x.name: len(x.shape) for x in tensors if x.name in used}
    return {name: rng.choice([None, *range(n), *range(n)]) for name, n in named.items() if n and rng.random() < 0.3}


@contextlib.contextmanager
def _patched(seed, reached, forms):
    """All ranks draw the same numbers."""
    rng, run_passes = random.Random(f"{seed} choices"), pipeline.run_passes

    def noting_forms(job):
        forms.extend(found := run_passes(job))
        return found

    def noting_splits(sites, ways, member):
        function, exchanges = partition.partition(sites, ways, member)
        reached.update(_features(sites, ways, member.ranks, function, exchanges))
        return function, exchanges

    with (
        mock.patch.multiple(splitting, choose=functools.partial(_choose, rng), partition=noting_splits),
        mock.patch.object(costs, "_SENT_BYTE", rng.choice([0, 0.01, 1])),
        mock.patch.object(partition, "BUCKET_BYTES", rng.choice([1, 100, 1 << 30])),
        mock.patch.object(pipeline, "run_passes", noting_forms),
    ):
        yield


def _choose(rng, prices, pins, splits_batch):
    """nox's own choice at low prices; or else random splits, each of which spreads, and then loses some sites."""
    if pins or rng.random() < 0.1:
        return choice.choose(prices, pins, splits_batch or rng.random() < 0.2)
    chooser, chosen = choice._Chooser(prices, ()), choice.Choice()
    sites = [site for site in prices.sites.all if site.factors]
    seeded, kept = rng.choice([0.3, 0.6, 1]), rng.choice([0, 0.5, 0.8, 1, 1])
    for site in rng.sample(sites, len(sites)):
        factor = rng.choice([*site.factors, *(x for x in site.factors if PARTIAL in x.places)])
        way = factor.way(_split(rng, factor.size, prices.ranks))
        if site not in chosen.ways and chooser._allows(site, way) and rng.random() < seeded:
            family = chooser._spread([(site, way)], chosen.ways)
            chosen.ways.update({x: each for x, each in family.items() if x is site or rng.random() < kept})
    chosen.reasons = dict.fromkeys(chosen.ways, "chance")
    chooser.add_partial_sums(chosen)
    return chosen


def _split(rng, size, ranks):
    """Now and then one with an outer and an inner extent, as a reshape would hand on."""
    outer, inner = rng.choice([1, 1, 2, 3]), rng.choice([1, 1, 2, 3])
    count = S.exact_quotient(size, outer * inner)
    if count is not None and can_be_dealt(count) and rng.random() < 0.5:
        return Split(0, outer, count, inner)
    return Split.of(0, size, ranks)


def _features(sites, ways, ranks, function, exchanges):
    states = set(sites.function.body.params[len(sites.function.input_names) :])
    caches = sites.caches
    for site, way in ways.items():
        if site.node:
            kind = type(site.node.op).__name__
        elif site.results[0] in states:
            kind = "cache" if site.results[0] in caches else "state"
        elif len(site.operands) == 2:
            kind = "carry" if len(site.results) == 2 else "If"
        else:
            kind = "stack" if site.operands else "weight"
        yield f"partial {kind}" if PARTIAL in way else f"split {kind}"
        for split in (x for x in way if x not in (WHOLE, PARTIAL)):
            is_fixed = isinstance(split.count, int)
            yield "symbolic shares" if not is_fixed else "uneven shares" if split.count % ranks else "even shares"
            if S.bounds(split.count)[0] < ranks:
                yield "empty shares" if is_fixed else "shares that can be empty"
            yield from (f"{name} factors" for name in ("outer", "inner") if getattr(split, name) != 1)
    for kind, values, _ in exchanges:
        yield f"{kind}s"
        if len(values) > 1:
            yield "collectives of several tensors"
    for node in function.body.walk():
        if isinstance(node.op, If | Loop) and any(_is_collective(x) for part in node.op.regions for x in part.nodes):
            yield f"collectives in {type(node.op).__name__}"
        elif _is_collective(node) and node.op.is_late:
            yield "collectives in a commit"


def _is_collective(node):
    return isinstance(node.op, Collective)


def _effects(form):
    """Those of a version, or of the function that the reference back end evaluates."""

    def of_nodes(region):
        for node in region.nodes:
            if node.has_effect:
                inner = [list(of_nodes(part)) for part in node.op.regions]
                yield node.op.label, inner or [str(x.dtype) for x in node.inputs]

    return list(of_nodes(form.body) if isinstance(form, Function) else effects_of(form.steps))
