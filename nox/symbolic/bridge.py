"""The edge at which users' sympy expressions become nox's own, and back. Nothing here asks sympy to compute."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

from nox import limits
from nox.errors import DomainError
from nox.symbolic import logic, prove
from nox.symbolic.division import exact_quotient
from nox.symbolic.expr import CallAtom, Dim, Expr, Sym, product
from nox.symbolic.lazy_sympy import is_sympy, sympy

Resolver = Callable[[Any], Dim]
"""Gives the dim for a sympy symbol."""

MAX_POWER = 64
_RELATIONS: dict[str, Callable[[Dim, Dim], Dim]] = {
    "<=": logic.le,
    "<": logic.lt,
    ">=": logic.ge,
    ">": lambda a, b: logic.lt(b, a),
    "==": logic.eq,
    "!=": lambda a, b: logic.negate(logic.eq(a, b)),
}


def from_sympy(expr: Any, resolve: Resolver) -> Dim:
    """Reads an integer-valued expression."""
    if isinstance(expr, Expr):
        return expr
    if not is_sympy(expr):
        try:
            return operator.index(expr)
        except TypeError:
            raise DomainError(f"{expr!r} is not a dim; use an int or a sympy expression such as H // 2") from None
    numerator, denominator = _fraction(_readable(expr), resolve)
    whole = exact_quotient(numerator, denominator)
    if whole is None:
        raise DomainError(f"the dim {expr} need not be a whole number; divide with // instead of /")
    return whole


def condition_from_sympy(relation: Any, resolve: Resolver) -> Dim:
    """Reads a relation, or a boolean combination of relations."""
    if relation is sympy.true or relation is True:
        return 1
    if relation is False:
        raise DomainError("a constraint is plainly False; write an equation as sympy.Eq(a, b), not a == b")
    if relation is sympy.false:
        return 0
    if is_sympy(relation):
        _readable(relation)
    if isinstance(relation, sympy.And | sympy.Or | sympy.Not):
        parts = [condition_from_sympy(arg, resolve) for arg in relation.args]
        if isinstance(relation, sympy.Not):
            return logic.negate(parts[0])
        return product(parts) if isinstance(relation, sympy.And) else functools.reduce(logic.either, parts)
    if isinstance(relation, sympy.ITE):  # what sympy makes of a comparison with a Piecewise
        return logic.select(*(condition_from_sympy(arg, resolve) for arg in relation.args))
    if not isinstance(relation, sympy.core.relational.Relational):
        raise DomainError(f"the constraint {relation!r} is not a sympy relation such as batch * seq <= 4096")
    (a, b), (c, d) = _fraction(relation.lhs, resolve), _fraction(relation.rhs, resolve)
    return _RELATIONS[relation.rel_op](a * d, c * b)


def to_sympy(dim: Dim, spell: Callable[[Sym], Any]) -> Any:
    """Writes a dim for users. A constant stays an `int`."""
    if isinstance(dim, int):
        return dim
    if isinstance(dim, Sym):
        return spell(dim)
    if not isinstance(dim, CallAtom):
        return sympy.Add(*(sympy.Mul(c, *(to_sympy(atom, spell) for atom in m)) for m, c in dim.terms))
    args = [sympy.S(to_sympy(arg, spell)) for arg in dim.args]
    if dim.kind == "div":
        return sympy.floor(args[0] / args[1])
    if dim.kind == "mod":  # sympy's own Mod is wrong when nested
        return args[0] - args[1] * sympy.floor(args[0] / args[1])
    if dim.kind in ("min", "max"):
        return (sympy.Min if dim.kind == "min" else sympy.Max)(*args, evaluate=False)
    return sympy.Piecewise((1, args[0] >= 0 if dim.kind == "ge" else sympy.Eq(args[0], 0)), (0, True))


def _readable(expr: Any) -> Any:
    """The expression, unless it is too deep or, with its shared parts written out, too long to walk."""
    level, depth, size = [expr], 0, 0
    while level := [arg for part in level for arg in getattr(part, "args", ())]:
        depth, size = depth + 1, size + len(level)
        limits.require_formula(depth // 3, size)  # sympy spells `(a + 1) // 2` in three levels
    return expr


def _fraction(expr: Any, resolve: Resolver) -> tuple[Dim, Dim]:
    """A numerator and a denominator that is not negative: `H // 2` arrives as `floor(H/2)`."""
    if not isinstance(expr, sympy.Expr):
        raise DomainError(f"cannot use {expr} as a number in a dim; choose between dims with sympy.Piecewise")
    if expr.is_Rational:
        return int(expr.p), int(expr.q)
    if expr.is_Symbol:
        return resolve(expr), 1
    if isinstance(expr, sympy.Piecewise):
        value: Dim = 0
        for choice, condition in reversed(expr.args):
            value = logic.select(condition_from_sympy(condition, resolve), from_sympy(choice, resolve), value)
        return value, 1
    parts = [_fraction(arg, resolve) for arg in expr.args]
    if expr.is_Mul:
        return product(n for n, _ in parts), product(d for _, d in parts)
    if expr.is_Add:
        return functools.reduce(lambda x, y: (x[0] * y[1] + y[0] * x[1], x[1] * y[1]), parts)
    if expr.is_Pow and expr.exp.is_Integer:
        limits.require(abs(int(expr.exp)), MAX_POWER, "a dim is raised to the power {}", "no tensor is so large")
        n, d = (product([part] * abs(int(expr.exp))) for part in parts[0])
        return (n, d) if expr.exp >= 0 else (d, _divisor(n, expr))
    if isinstance(expr, sympy.floor):
        return parts[0][0] // parts[0][1], 1
    if isinstance(expr, sympy.ceiling):
        return (parts[0][0] + parts[0][1] - 1) // parts[0][1], 1
    if isinstance(expr, sympy.Abs):
        return logic.maximum(parts[0][0], -parts[0][0]), parts[0][1]
    if isinstance(expr, sympy.Mod | sympy.Min | sympy.Max):
        args = [from_sympy(arg, resolve) for arg in expr.args]
        if isinstance(expr, sympy.Mod):
            return args[0] % (args[1] if isinstance(args[1], int) and args[1] else _divisor(args[1], expr)), 1
        return functools.reduce(logic.minimum if isinstance(expr, sympy.Min) else logic.maximum, args), 1
    raise DomainError(f"cannot use {expr} in a dim; dims are made of integers, symbols, + - * // %, Min and Max")


def _divisor(dim: Dim, expr: Any) -> Dim:
    if dim == 0 or not prove.nonnegative(dim):
        raise DomainError(
            f"the divisor {dim} in {expr} may be negative or is zero; bound its symbols so that it is not"
        )
    return dim
