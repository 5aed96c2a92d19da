"""Lets a loop that ends by data run several iterations for each time that the host waits.

The host launches a round of iterations as if none would end the loop. The GPU counts those that passed the test, and
after one has failed it, all kernels return at once. The host then reads the count, and does its own part of the
iterations again, now knowing their tests. So it raises the errors and ends with the integers of the plain loop.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from nox import symbolic as S
from nox.codegen.triton import runs
from nox.codegen.triton.dim_tables import storing, with_table
from nox.dtypes import DataType
from nox.ir import scalar as K
from nox.runtime import program as P
from nox.runtime.program import Buffer, Step
from nox.symbolic import Dim, Sym

FIRST_ROUND, LONGEST_ROUND = 8, 16  # iterations; those that come after the end still cost their launches


def in_rounds(loop: P.Repeat, device: str, bound_outside: set[Sym]) -> list[Step] | None:
    """None unless the body is the device's own kernels, host arithmetic, and one read of whether to go on."""
    fetches = [step for step in loop.body if isinstance(step, P.Fetch)]
    if len(fetches) != 1 or loop.counter in S.symbols(loop.condition):
        return None
    (fetch,), counter = fetches, loop.counter
    flag, view = fetch.symbol, fetch.view
    if S.bounds(flag) != (0, 1) or view.buffer.device != device or view.dtype is not view.buffer.dtype:
        return None
    afterwards = itertools.takewhile(runs.is_arithmetic, reversed(loop.body))
    going = _going_value(loop.condition, flag, list(afterwards))
    if going is None:
        return None

    count = Buffer("passed", "temporary", DataType.INT64, device, 1)
    read = K.cast(K.Load(view.dtype, 1, view.offset, 1), DataType.INT64)
    test = K.cast(K.apply("eq", read, K.index(going)), DataType.INT64)
    counting = storing("count_passed", count, [K.apply("add", K.index(counter), test)], [view.buffer])
    body = runs.lengthen([counting if step is fetch else step for step in loop.body], device)
    before = list(itertools.takewhile(runs.is_arithmetic, body))
    work = list(itertools.takewhile(lambda step: P.device_of(step) == device, body[len(before) :]))
    after = body[len(before) + len(work) :]
    if not all(map(runs.is_arithmetic, after)) or any(isinstance(step, P.Call) for step in work):
        return None
    if flag in runs.used([*before, *work]) or runs.bound(before) & bound_outside:
        return None

    def own(role: str, most: Dim = S.UNBOUNDED) -> Sym:
        return S.symbol(f"{role}_{counter.name.rpartition('_')[2]}", 0, most, "bound")

    first, ahead, offset, passed = own("first"), own("ahead", LONGEST_ROUND), own("offset"), own("passed")
    fits = own("fits", 1)
    carried = tuple(S.ordered(runs.bound(loop.body) & bound_outside))
    kept = tuple(S.symbol(f"{sym.name}_kept", sym.lo, sym.hi, "bound") for sym in carried)
    length = S.clamp(first, FIRST_ROUND, LONGEST_ROUND)

    gate = K.apply("eq", K.Load(count.dtype, 1, 0, 1), K.index(counter)), count
    entering = P.Bind((counter,), (first + offset + 1,)), *before
    following = P.Branch(loop.condition * S.lt(offset + 1, ahead), entering, (), ())
    advancing = P.Bind((flag,), (going,)), *after, following
    hoping = (*with_table(work, device, gate), *_noting(advancing, fits))
    outcome = S.lt(first + offset, passed) if going else S.ge(first + offset, passed)
    knowing = (P.Bind((counter,), (first + offset,)), *before, P.Bind((flag,), (outcome,)), *after)
    round_ = (
        P.Bind((ahead,), (length if loop.trips is None else S.minimum(length, loop.trips - first),)),
        P.Bind((counter, fits, *kept), (first, 1, *carried)),
        *_noting(before, fits),
        P.Repeat(offset, ahead, loop.condition * fits, hoping, ("launch ahead",)),
        P.Fetch(passed, P.View(count, count.dtype, (), ())),
        P.Bind(carried, kept),
        P.Repeat(offset, ahead, loop.condition, knowing, ("follow the iterations that ran",)),
        P.Bind((first,), (first + ahead,)),
    )
    goes_on = loop.condition if loop.trips is None else loop.condition * S.lt(first, loop.trips)
    rounds = P.Repeat(own("round"), loop.trips, goes_on, round_, loop.origin)
    skippable = S.ordered(runs.bound([*before, *after]) - bound_outside)  # they have a value on every path
    start = P.Bind((first, *skippable), (0, *(sym.lo for sym in skippable)))
    return [start, storing("clear_passed", count, [K.index(0)]), rounds]


def _going_value(condition: Dim, flag: Sym, last_first: Sequence[Step]) -> int | None:
    """The value of the flag without which the loop ends, given the steps that close its body."""
    for step in last_first:
        if isinstance(step, P.Bind):
            condition = S.substitute(condition, dict(zip(step.symbols, step.values)))
        elif runs.bound([step]):
            return None
    return next((1 - value for value in (0, 1) if S.substitute(condition, {flag: value}) == 0), None)


def _noting(steps: Sequence[Step], fits: Sym) -> tuple[Step, ...]:
    """The steps, with checks that clear `fits` and do not raise: the loop may have ended before them.

    What follows a failed check is skipped, because it may divide by what that check would have kept from zero.
    """
    noted: list[Step] = []
    follows_check = False
    for step in steps:
        if isinstance(step, P.Require):
            own: Step = P.Bind((fits,), (step.condition,))
        else:
            own = P.map_blocks(step, lambda block: _noting(block, fits))
        noted.append(P.Branch(fits, (own,), (), ()) if follows_check else own)
        follows_check |= any(isinstance(each, P.Require) for each in P.walk([step]))
    return tuple(noted)
