"""Makes a case from a seed: a domain, points of it, and several independent graphs with control flow and state."""

import functools
import itertools
import random
import re
from dataclasses import replace

import torch

from tests.fuzz import autograd, moves, oracle
from tests.fuzz.case import Block, Branch, Case, Gradients, Input, Loop, Unfit, require, variables
from tests.fuzz.draft import FLOATS, Draft, Variable, spell

MAX_DEPTH = 3

_RANGES = [(0, 5), (0, 9), (1, 6), (1, 12), (2, 7), (0, 1), (1, 2), [2, 4, 8], [1, 5], (3, 20)]
_LARGE_RANGES = [(1, 70), (0, 140), (1, 300), (0, 1100), (1, 40_000)]
_ATTENTION = r"softmax\(.*\) @ |segment_attention"  # which has no second gradient
# An append may be done in place. The others only look like one.
_EXTENSIONS = [
    *["F.cat([{old}, {more}], {axis})"] * 20,
    "F.cat([{more}, {old}], {axis})",
    "F.cat([{old}, {more}, {more}], {axis})",
    "F.cat([F.slice_axis({old}, {axis}, None, -1, 1), {more}], {axis})",
    "F.slice_axis(F.cat([{old}, {more}], {axis}), {axis}, -3, None, 1)",
]


def generate(seed, graphs=4, large=0.15, only=(), steps=(3, 10), gradients=False):
    """`large` is the share of cases whose sizes reach whole vectors, several threads, blocks and split reductions.

    `only` gives the graphs their moves in turn, as in ["loop state pad", "attend"]. Each makes a number of `steps`.
    """
    rng, serials = random.Random(seed), itertools.count(3)
    case = _domain(seed, rng, large)
    if gradients:
        wish = Gradients(rng.choice([1, 1, 1, 2]), rng.choice([0, 0, 0, 3, 1000]), rng.random() < 0.5)
        case = replace(case, gradients=wish)
    while graphs:
        if only:  # draws nothing, so that a new move does not change the case
            repertoire = [(BY_NAME | FOR_GRADIENTS)[name] for name in only[graphs % len(only)].split()]
        else:
            # A graph of only a few kinds of op meets their interactions far more often than one of all kinds.
            repertoire = rng.sample(moves.MOVES, rng.choice([4, 6, 10, len(moves.MOVES)]))
            repertoire += rng.choice([[], [], [branch], [loop], [branch, loop]]) + [state] * 3 * (rng.random() < 0.2)
            if gradients:
                repertoire += rng.choice(
                    [[], [], [detach], [differentiate], [branch, loop] * (1 + len(repertoire) // 9)]
                )
        draft = Draft(rng, case, serials, repertoire)
        _grow(draft, rng.randint(*steps))
        results = (*case.body.results, *_results(draft))
        body = Block((*case.body.statements, *draft.statements), results)
        try:
            if gradients:
                case = _with_gradients(draft, results[len(case.body.results) :])
            elif any(each.role == "state" for each in draft.inputs):  # which the draft could only make up
                oracle.expected(replace(case, inputs=tuple(draft.inputs), body=Block(draft.statements, ())))
        except Unfit:
            continue
        case, graphs = replace(case, inputs=(*case.inputs, *draft.inputs), body=body), graphs - 1
    return case


def _with_gradients(d, results):
    """The case, which may now ask for some intermediates of the draft. Most drafts with no gradient are refused."""
    require(d.case.gradients.order == 1 or not _holds(d.statements, _ATTENTION))
    # A state's gradient is that of all its reads together, and the oracle would give each read its own.
    made = {name for each in d.statements if "_state(" not in getattr(each, "text", "") for name in each.names}
    made = {name for name in made if not _holds(d.statements, rf"walk_trees\({name},")}  # which has no gradient
    chosen = tuple(x.name for x in d.pool if x.name in made and "float" in x.dtype and d.chance(0.06))
    wish = replace(d.case.gradients, shows_results=False, intermediates=chosen)
    alone = replace(d.case, inputs=tuple(d.inputs), body=Block(tuple(d.statements), results), gradients=wish)
    calls = autograd.expected(alone)
    require((alone.float_inputs and any(x.any() for call in calls for x in call.results)) or d.chance(0.1))
    return replace(d.case, gradients=replace(d.case.gradients, intermediates=d.case.gradients.intermediates + chosen))


def _holds(statements, pattern):
    return any(re.search(pattern, line) for statement in statements for line in statement.lines())


def _domain(seed, rng, large):
    ranges = {"N": rng.choice(_RANGES), "M": rng.choice(_RANGES), "K": rng.choice([(0, 3), (1, 3), (1, 4), 2])}
    if large and rng.random() < large:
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
    points = [point(choose) for choose in ([*choices, min] if rng.random() < 0.5 else choices)]
    rng.shuffle(points)
    options = {"gears": [rng.choice(points)]} if rng.random() < 0.25 else {}
    if rng.random() < 0.3:
        options["debug"] = True
    options["threads"] = rng.choice([1, 2, 2, 3, 4])
    if rng.random() < 0.35:
        options["arch"] = rng.choice(["x86-64-v3"] * 4 + ["x86-64-v2", "x86-64"])
    # Every dim is the extent of some input, so that any graph can use it.
    anchors = tuple(Input(f"v{i}", (name,), "bool") for i, name in enumerate(ranges))
    return Case(seed, ranges, tuple(points), limit, options, anchors)


def _grow(d, count):
    for _ in range(count * 6):
        kinds = [branch, loop] if d.chance(0.04) else d.repertoire
        if d.depth >= MAX_DEPTH or d.chance(d.depth / MAX_DEPTH):
            kinds = [move for move in d.repertoire if move not in (branch, loop)] or moves.MOVES
        count -= d.attempt(d.rng.choice(kinds))
        if not count:
            return


def _used(d):
    return set(variables("\n".join(line.partition(" = ")[2] or line for s in d.statements for line in s.lines())))


def _results(d):
    """What nothing else uses, and now and then something that is used too."""
    used = _used(d)
    return [x.name for x in d.pool if x.name not in used or d.chance(0.08)]


def _digest(d, x, total):
    """Adds the elements of `x` to a number, each with the weight of its place."""
    if "float" in total.dtype:  # which passes a gradient on
        flat = d.cast(d.let(f"{x}.flatten()", x.dtype), total.dtype)
        terms = f"F.sin({flat} + F.arange({flat}.shape[0]) % 5)"
        d.let(f"{total} + F.sum({terms}) / ({flat}.shape[0] + 1)", total.dtype, "smooth")
        return
    x = d.let(f"F.nan_to_num({x}, 1, 2, -2) * 4", x.dtype, "sharp") if "float" in x.dtype else x
    flat = d.cast(d.let(f"{x}.flatten()", x.dtype), "int64")
    d.let(f"{total} + F.sum({flat} * (F.arange({flat}.shape[0]) % 7 + 1))", "int64")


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
        other = d.like(d.shape(model), model.dtype)
        # An extent that can only be larger, though it is not at any point, would be taken for growth.
        is_fixed = any(len(set(n.values)) == 1 for n in d.shape(model))
        return d.let(f"{other}.reshape({spell(d.shape(model))})", model.dtype) if is_fixed else other
    last = d.pick(dtypes=[model.dtype])
    if [n.values for n in d.shape(last)] != [n.values for n in d.shape(model)]:
        last = d.let(f"F.sum({last}, None, False, {model.dtype!r})", model.dtype)
    source = f"{model}.flip({d.axis(model)})" if model.rank and d.chance(0.3) else model
    total = d.let(f"({source} + {last}).reshape({spell(d.shape(model))})", model.dtype)
    return d.let(f"F.clamp({total}, 0, 9)", model.dtype) if d.chance(0.6) else total


def _kept_from_growing(d, x, carry):
    """A next value may have its shape from something that grows, which no point shows if none makes an iteration."""
    texts = {each.names[0]: each.lines()[0] for each in d.statements}
    clamped = re.search(r"= F\.clamp\((v\d+), 0, 9\)", texts.get(x.name, ""))
    text = texts.get(clamped[1] if clamped else x.name, "")
    is_settled = x is carry or not x.rank or f".reshape({spell(d.shape(carry))})" in text
    return x if is_settled else d.let(f"{x}.reshape({spell(d.shape(carry))})", x.dtype)


def branch(d):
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


def loop(d):
    starts = [d.pick() for _ in range(d.rng.randint(1, 3))]
    if has_digest := d.chance(0.6):  # without which most work in a body would be dead
        start = d.let("F.shape_of(F.arange(K))[0]", "int64")
        starts.append(d.cast(start, "float32") if d.case.gradients and d.chance(0.8) else start)
    iterations = str(d.rng.choice([0, 1, 2, 3, 3, "K", "K", "M", "N", "M - 1"]))
    if d.chance(0.2):
        iterations = d.let(f"F.sum({moves.mask(d, d.pick())}) % 4", "int64").name
    counter, growth = d.name(), []
    with d.nested([int(value) > 0 for value in d.values(iterations)]) as statements:
        carries = [Variable(d.name(), x.dtype, x.rank) for x in starts]
        for scope in d.scopes:
            scope.update({counter: torch.tensor(0), **{c.name: scope[x.name] for c, x in zip(carries, starts)}})
        d.pool += [Variable(counter, "int64", 0), *carries]
        _grow(d, d.rng.randint(0, 4))
        results, digest = [], carries[-1]
        made, used = {name for statement in statements for name in statement.names}, _used(d)
        for x in [x for x in d.pool if x.name in made - used and has_digest and d.chance(0.8)]:
            digest = d.pool[-1] if d.attempt(functools.partial(_digest, x=x, total=digest)) else digest
        for i, carry in enumerate(carries):
            if i and carry.rank and d.chance(0.3):
                axis = d.axis(carry)
                growth.append((i, axis))
                source = _shaped_as(d, carry) if d.chance(0.6) else f"{carry}.flip({axis})"
                more = d.let(f"F.slice_axis({source}, {axis}, None, 2, 1)", carry.dtype)
                results.append(d.let(d.rng.choice(_EXTENSIONS).format(old=carry, more=more, axis=axis), carry.dtype))
            elif carry is carries[-1] and digest is not carry:
                results.append(digest)
            else:
                results.append(carry if d.chance(0.1) else _shaped_as(d, carry))
        if growth or _holds(statements, "set_state"):
            results = [x if i in dict(growth) else _kept_from_growing(d, x, carries[i]) for i, x in enumerate(results)]
        for _ in range(d.rng.choice([0, 0, 1, 2])):
            collected = _shaped_as(d, carries[0])
            results.append(d.let(f"{collected}.reshape({spell(d.shape(carries[0]))})", collected.dtype))
        ending = [_truth(d)] if d.chance(0.25) else []
        body = Block(tuple(statements), tuple(x.name for x in (*results, *ending)))
    names = [tuple(x.name for x in group) for group in (carries, starts)]
    text = "\n".join(body.lines())
    growth += [(each.name, axis) for each in d.inputs for axis in each.lengths if f"set_state({each.name!r}" in text]
    declares = bool(re.search(r"shape\b|shape_of|reverse_axes|:$", text, re.MULTILINE)) or d.chance(0.3)
    outputs = tuple(d.name() for _ in results)
    d.add(
        Loop(outputs, iterations, counter, *names, body, bool(ending), tuple(growth), declares),
        [x.dtype for x in results],
    )


def state(d):
    """Reads a piece of state, or all the caches that share a length, makes another move, and mostly writes it."""
    if not any(each.role == "state" for each in d.inputs) or d.chance(0.15):
        _declare_state(d)
    chosen = d.rng.choice([each for each in d.inputs if each.role == "state"])
    group = [each for each in d.inputs if each is chosen or set(each.lengths.values()) & set(chosen.lengths.values())]
    added, writes, form = d.extent(d.rng.choice([1, 1, 2, "K"])), d.chance(0.85), d.rng.choice(_EXTENSIONS)
    for declared in group:
        old = d.let(f"F.get_state({declared.name!r})", declared.dtype)
        if d.chance(0.5):
            d.attempt(d.rng.choice(moves.MOVES))
        if writes and not declared.lengths:
            d.let(f"F.set_state({declared.name!r}, {_shaped_as(d, old)})", declared.dtype, "sharp")
        for axis in declared.lengths if writes else ():
            more = d.like([added if i == axis else d.extent(n) for i, n in enumerate(declared.shape)], declared.dtype)
            more = _shaped_as(d, more) if d.chance(0.4) else more
            new = d.let(form.format(old=old, more=more, axis=axis), declared.dtype)
            d.let(f"F.set_state({declared.name!r}, {new}, {axis})", declared.dtype, "sharp")


def _declare_state(d):
    length = f"L{next(d.serials)}" if d.chance(0.7) else None
    for _ in range(d.rng.randint(1, 2)):
        shape = [d.rng.randint(1, 4) for _ in range(d.rng.randint(0, 2))]
        if length:
            shape.insert(d.rng.randint(0, len(shape)), length)
        d.inputs.append(Input(f"s{next(d.serials)}", tuple(shape), d.any_dtype(), "state"))


def detach(d):
    x = d.pick(dtypes=FLOATS)
    d.let(f"F.detach({x}) * {x}", x.dtype)


def differentiate(d):
    """A gradient in the midst of the graph, and so perhaps in a branch or a loop."""
    require(d.case.gradients and d.depth < MAX_DEPTH)
    x = d.let(f"F.watch({(source := d.pick(dtypes=['float32', 'float64']))})", source.dtype)
    start, d.depth = len(d.statements), d.depth + 1
    try:
        _grow(d, d.rng.randint(1, 3))
    finally:
        d.depth -= 1
    y = d.pick(dtypes=[x.dtype])
    # A gradient that passes through 16 bits is rounded, though the oracle would take the result for exact.
    require(not _holds(d.statements[start:], f"float16|{_ATTENTION}"))
    d.let(f"F.grad({y}, [{x}], {d.like(d.shape(y), y.dtype)})[0]", x.dtype)


BY_NAME = {move.__name__: move for move in (*moves.MOVES, branch, loop, state)}
FOR_GRADIENTS = {"detach": detach, "differentiate": differentiate}
