"""Minimum, maximum and comparisons. A condition is an expression whose value is 0 or 1; "and" is a product."""

from __future__ import annotations

from typing import Literal

from nox.symbolic import division, prove
from nox.symbolic.expr import CallAtom, Dim, Expr, atoms, bounds, call, polynomial, terms


def minimum(a: Dim, b: Dim) -> Dim:
    """The smaller of the two."""
    if prove.at_most(a, b):
        return a
    return b if prove.at_most(b, a) else _extreme("min", *_sorted(a, b))


def maximum(a: Dim, b: Dim) -> Dim:
    """The larger of the two."""
    if prove.at_most(a, b):
        return b
    return a if prove.at_most(b, a) else _extreme("max", *_sorted(a, b))


def clamp(dim: Dim, low: Dim, high: Dim) -> Dim:
    """`dim`, raised to `low` and then lowered to `high`."""
    return minimum(maximum(dim, low), high)


def ge(a: Dim, b: Dim) -> Dim:
    """The condition `a >= b`."""
    difference = a - b
    if prove.nonnegative(difference):
        return 1
    if prove.nonnegative(-1 - difference):
        return 0
    scale = division.static_factor(polynomial(term for term in terms(difference) if term[0]))
    return call("ge", polynomial((monomial, c // scale) for monomial, c in terms(difference)))


def le(a: Dim, b: Dim) -> Dim:
    """The condition `a <= b`."""
    return ge(b, a)


def lt(a: Dim, b: Dim) -> Dim:
    """The condition `a < b`."""
    return ge(b, a + 1)


def eq(a: Dim, b: Dim) -> Dim:
    """The condition `a == b`."""
    difference = a - b
    if prove.same(difference, 0):
        return 1
    if isinstance(difference, int) or prove.nonnegative(difference - 1) or prove.nonnegative(-1 - difference):
        return 0
    if bounds(difference) == (0, 1):
        return 1 - difference
    if bounds(difference) == (-1, 0):
        return 1 + difference
    return call("eq", difference if difference.terms[0][1] > 0 else -difference)


def negate(condition: Dim) -> Dim:
    """The condition "not"."""
    return lt(condition.args[0], 0) if isinstance(condition, CallAtom) and condition.kind == "ge" else 1 - condition


def either(a: Dim, b: Dim) -> Dim:
    """The condition "or"."""
    return maximum(a, b)


def select(condition: Dim, a: Dim, b: Dim) -> Dim:
    """`a` where the condition holds, else `b`."""
    return b + condition * (a - b)


def _extreme(kind: Literal["min", "max"], a: Dim, b: Dim) -> Dim:
    """`max(max(n - 2, 0) - 2, 0)` is `max(n - 4, 0)`, so a long row of crops or convs keeps a short formula."""
    for inner in atoms(a) if isinstance(b, int) else ():
        if isinstance(inner, CallAtom) and inner.kind == kind and isinstance(shift := a - inner, int):
            choose = minimum if kind == "min" else maximum
            if isinstance(inner.args[1], int):
                return choose(inner.args[0] + shift, choose(inner.args[1] + shift, b))
    return call(kind, a, b)


def _sorted(a: Dim, b: Dim) -> list[Dim]:
    return sorted((a, b), key=lambda dim: dim.key if isinstance(dim, Expr) else "~")
