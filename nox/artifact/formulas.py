"""The domain as its user wrote it, with sympy's expressions as plain trees. No text is ever evaluated."""

from __future__ import annotations

from typing import Any

import sympy

from nox.artifact.manifest import Allowed, DomainRecord
from nox.errors import UnsupportedError
from nox.symbolic.bridge import MAX_POWER
from nox.symbolic.domain import Domain

_HEADS = {
    "+": sympy.Add, "*": sympy.Mul, "**": sympy.Pow, "mod": sympy.Mod, "floor": sympy.floor, "ceiling": sympy.ceiling,
    "abs": sympy.Abs, "min": sympy.Min, "max": sympy.Max, "cases": sympy.Piecewise, "case": sympy.Tuple,
    "<": sympy.Lt, "<=": sympy.Le, ">": sympy.Gt, ">=": sympy.Ge, "==": sympy.Eq, "!=": sympy.Ne,
    "and": sympy.And, "or": sympy.Or, "not": sympy.Not,
}  # fmt: skip


def write_domain(domain: Domain) -> DomainRecord:
    ranges = [Allowed.of(write_formula(key), values) for key, values in zip(domain.ranges, domain.values.values())]
    return DomainRecord(ranges, list(map(write_formula, domain.constraints)))


def read_domain(record: DomainRecord) -> Domain:
    def allowed(values: Any) -> Any:
        return (values[0], values[-1]) if isinstance(values, range) else values[0] if len(values) == 1 else values

    ranges = {read_formula(each.dim): allowed(each.read()) for each in record.ranges}
    return Domain(ranges, list(map(read_formula, record.constraints)))


def write_formula(formula: Any) -> Any:
    """A name, an int, a bool, `["symbol", name, assumptions]`, `["/", p, q]` or `[head, *arguments]`."""
    if isinstance(formula, str | int):
        return formula
    if formula is sympy.true or formula is sympy.false:
        return bool(formula)
    if isinstance(formula, sympy.Symbol):
        return ["symbol", formula.name, dict(sorted(formula.assumptions0.items()))]
    if isinstance(formula, sympy.Rational):
        return int(formula) if formula.q == 1 else ["/", int(formula.p), int(formula.q)]
    for head, kind in _HEADS.items():
        if isinstance(formula, kind):
            return [head, *map(write_formula, formula.args)]
    raise UnsupportedError(f"an artifact cannot hold the formula {formula}; write it with + - * // %, Min and Max")


def read_formula(record: Any) -> Any:
    if not isinstance(record, list):
        return record
    head, *rest = record
    if head != "symbol" and not all(isinstance(part, int | list) for part in rest):  # sympy would evaluate a text
        raise ValueError(f"{record} is no formula")
    if head == "**" and not (isinstance(rest[1], int) and abs(rest[1]) <= MAX_POWER and _is_plain_base(rest[0])):
        raise ValueError(f"{record} is too high a power")
    if head == "symbol":
        return sympy.Symbol(rest[0], **rest[1])
    if head == "mod":  # sympy's own simplification of a nested modulo is wrong
        return sympy.Mod(*map(read_formula, rest), evaluate=False)
    return sympy.Rational(*rest) if head == "/" else _HEADS[head](*map(read_formula, rest))


def _is_plain_base(record: Any) -> bool:
    """sympy multiplies out powers of numbers and of products at once, so it never writes one."""
    base = sympy.S(read_formula(record)) if isinstance(record, list) else sympy.S.One
    return bool(base.free_symbols) and not (base.is_Mul or base.is_Pow)
