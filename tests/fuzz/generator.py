"""Makes a case from a seed: a domain, points of it, and several independent graphs with control flow and state."""

import itertools
import random
from dataclasses import replace

import torch

from tests.fuzz import moves, oracle
from tests.fuzz.case import Block, Branch, Case, Input, Loop, variables
from tests.fuzz.draft import DTYPES, Draft, Variable, spell
from tests.fuzz.oracle import Unfit

MAX_DEPTH = 3

_RANGES = [(0, 5), (0, 9), (1, 6), (1, 12), (2, 7), (0, 1), (1, 2), [2, 4, 8], [1, 5], (3, 20)]
_LARGE_RANGES = [(1, 300), (0, 1100), (1, 40_000)]


def generate(seed, graphs=4, large=True):
    """Sizes are now and then `large` enough for several threads, blocks and split reductions."""
    rng, serials = random.Random(seed), itertools.count(3)
    case = _domain(seed, rng, large)
    while graphs:
        # A graph of only a few kinds of op meets their interactions far more often than one of all kinds.
        repertoire = rng.sample(moves.MOVES, rng.choice([4, 6, 10, len(moves.MOVES)]))
        draft = Draft(rng, case, serials, repertoire + rng.choice([[], [], [_branch], [_loop], [_branch, _loop]]))
        if rng.random() < 0.12:
            _declare_state(draft)
        _grow(draft, rng.randint(3, 10))
        results = (*case.body.results, *_results(draft))
        body = Block((*case.body.statements, *draft.statements), results)
        try:  # the draft saw only the state of a first call
            oracle.expected(replace(case, inputs=tuple(draft.inputs), body=Block(draft.statements, ())))
        except Unfit:
            continue
        case, graphs = replace(case, inputs=(*case.inputs, *draft.inputs), body=body), graphs - 1
    return case


def _domain(seed, rng, large):
    ranges = {"N": rng.choice(_RANGES), "M": rng.choice(_RANGES), "K": rng.choice([(0, 3), (1, 3), (1, 4), 2])}
    if large and rng.random() < 0.15:
        ranges["N"] = rng.choice(_LARGE_RANGES)
    allowed = {
        name: range(spec[0], spec[1] + 1) if isinstance(spec, tuple) else spec if isinstance(spec, list) else [spec]
        for name, spec in ranges.items()
    }
    limit = None
    if rng.random() < 0.2:
        limit = max(allowed["N"][-1] * max(allowed["M"][0], 1), allowed["N"][0] * allowed["M"][-1])

    def point(choose):
        chosen = {name: choose(values) for name, values in allowed.items()}
        if limit is not None:
            chosen["M"] = max(m for m in allowed["M"] if m <= chosen["M"] and m * chosen["N"] <= limit)
        return chosen

    choices = [max, rng.choice, rng.choice, lambda values: rng.choice([values[0], *values[:2], values[-1]])]
    points = [point(choose) for choose in choices + [min] * (rng.random() < 0.5)]
    rng.shuffle(points)
    options = {"gears": [rng.choice(points)]} if rng.random() < 0.25 else {}
    if rng.random() < 0.3:
        options["debug"] = True
    # Every dim is the extent of some input, so that any graph can use it.
    anchors = tuple(Input(f"v{i}", (name,), "bool") for i, name in enumerate(ranges))
    return Case(seed, {**ranges, "L": (0, 64)}, tuple(points), limit, options, anchors)


def _grow(d, count):
    for _ in range(count * 6):
        kinds = [_branch, _loop] if d.chance(0.04) else d.repertoire
        if d.depth >= MAX_DEPTH or d.chance(d.depth / MAX_DEPTH):
            kinds = [move for move in d.repertoire if move in moves.MOVES]
        count -= d.attempt(_use_state if d.state and d.chance(0.2) else d.rng.choice(kinds))
        if not count:
            return


def _results(d):
    """What nothing else uses, and now and then something that is used too."""
    used = set(variables("\n".join(line.partition(" = ")[2] or line for s in d.statements for line in s.lines())))
    return [x.name for x in d.pool if x.name not in used or d.chance(0.08)]


def _condition(d):
    if d.chance(0.4):
        return f"{d.rng.choice('NMK')} {d.rng.choice(['>', '<='])} {d.rng.choice([0, 1, 2, 4, 'M'])}"
    return _truth(d).name


def _truth(d):
    count = d.let(f"F.sum({moves.mask(d, d.pick())})", "int64")
    return d.let(f"{count} % 3 != {d.rng.randint(0, 2)}", "bool")


def _shaped_as(d, model):
    """A variable with the type and shape of `model`, which if possible depends on recent work."""
    if d.chance(0.3) or model.dtype == "bool":
        return d.like(d.shape(model), model.dtype)
    last = d.pick(dtypes=[model.dtype])
    if [n.values for n in d.shape(last)] != [n.values for n in d.shape(model)]:
        last = d.let(f"F.sum({last}, None, False, {model.dtype!r})", model.dtype)
    source = f"{model}.flip({d.axis(model)})" if model.rank and d.chance(0.3) else model
    total = d.let(f"({source} + {last}).reshape({spell(d.shape(model))})", model.dtype)
    return d.let(f"F.clamp({total}, 0, 9)", model.dtype) if d.chance(0.6) else total


def _branch(d):
    condition = _condition(d)
    taken = [bool(value) for value in d.values(condition)]
    with d.nested(taken) as statements:
        _grow(d, d.rng.randint(0, 3))
        results = [d.pick() for _ in range(d.rng.randint(1, 2))]
        then = Block(tuple(statements), tuple(x.name for x in results))
    with d.nested([not value for value in taken]) as statements:
        _grow(d, d.rng.randint(0, 3))
        others = []
        for x in results:
            alike = [y for y in d.pool if y.rank == x.rank]
            y = d.rng.choice(alike[-3:]) if alike else d.like([d.any_extent() for _ in range(x.rank)], x.dtype)
            others.append(d.cast(y, x.dtype))
        otherwise = Block(tuple(statements), tuple(x.name for x in others))
    d.add(Branch(tuple(d.name() for _ in results), condition, then, otherwise), [x.dtype for x in results])


def _loop(d):
    starts = [d.pick() for _ in range(d.rng.randint(1, 3))]
    if d.chance(0.3):
        starts.append(d.let("F.shape_of(F.arange(K))[0]", "int64"))
    trips = str(d.rng.choice([0, 1, 2, 3, 3, "K", "K", "M", "N", "M - 1"]))
    if d.chance(0.2):
        trips = d.let(f"F.sum({moves.mask(d, d.pick())}) % 4", "int64").name
    counter, growth = d.name(), []
    with d.nested([int(value) > 0 for value in d.values(trips)]) as statements:
        carries = [Variable(d.name(), x.dtype, x.rank) for x in starts]
        for scope in d.scopes:
            scope.update({counter: torch.tensor(0), **{c.name: scope[x.name] for c, x in zip(carries, starts)}})
        d.pool += [Variable(counter, "int64", 0), *carries]
        _grow(d, d.rng.randint(0, 4))
        results = []
        for i, carry in enumerate(carries):
            if i and carry.rank and d.chance(0.3):
                axis = d.axis(carry)
                growth.append((i, axis, 48))
                more = f"F.slice_axis({_shaped_as(d, carry)}, {axis}, None, 2, 1)"
                results.append(d.let(f"F.cat([{carry}, {more}], {axis})", carry.dtype))
            else:
                results.append(carry if d.chance(0.1) else _shaped_as(d, carry))
        for _ in range(d.rng.choice([0, 0, 1, 2])):
            collected = _shaped_as(d, carries[0])
            results.append(d.let(f"{collected}.reshape({spell(d.shape(carries[0]))})", collected.dtype))
        ending = [_truth(d)] if d.chance(0.25) else []
        body = Block(tuple(statements), tuple(x.name for x in (*results, *ending)))
    names = [tuple(x.name for x in group) for group in (carries, starts)]
    loop = Loop(tuple(d.name() for _ in results), trips, counter, *names, body, bool(ending), tuple(growth))
    d.add(loop, [x.dtype for x in results])


def _declare_state(d):
    for _ in range(d.rng.randint(1, 2)):
        shape = [d.rng.randint(1, 4) for _ in range(d.rng.randint(0, 2))]
        is_cache = d.chance(0.3)
        declared = Input(f"s{next(d.serials)}", (*["L"] * is_cache, *shape), d.rng.choice(DTYPES), "state")
        if is_cache and any("L" in each.shape for each in (*d.case.inputs, *d.inputs)):
            continue
        d.inputs.append(declared)
        d.state[declared.name] = oracle.sample(declared, 0, {"L": 2})


def _use_state(d):
    declared = d.rng.choice([each for each in d.inputs if each.role == "state"])
    old = d.let(f"F.get_state({declared.name!r})", declared.dtype)
    if "L" not in declared.shape:
        d.attempt(d.rng.choice(moves.MOVES))
        d.let(f"F.set_state({declared.name!r}, {_shaped_as(d, old)})", declared.dtype, "sharp")
    elif not d.depth:
        more = d.like([d.extent(d.rng.choice([1, "K"])), *d.shape(old)[1:]], declared.dtype)
        d.let(f"F.set_state({declared.name!r}, F.cat([{old}, {more}], 0), True)", declared.dtype, "sharp")
