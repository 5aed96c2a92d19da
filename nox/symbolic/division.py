"""Floor division and modulo, simplified so that a chain of reshapes costs no arithmetic.

Every rule rests on one identity: if `a == q * b + r` then `a // b == q + r // b` and `a % b == r % b`.
A symbolic divisor must be positive wherever the result is used.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import lru_cache

from nox.symbolic import logic, prove
from nox.symbolic.expr import CallAtom, Dim, Expr, Monomial, atoms, bounds, call, calls, polynomial, split, terms

_HUGE = 2**56  # a row of halvings would take its divisor past what a machine integer holds


@lru_cache(maxsize=1 << 16)
def floordiv(a: Dim, b: Dim) -> Dim:
    """`a // b`."""
    if isinstance(b, int) and (isinstance(a, int) or b <= 1):
        return a // (b or 1) if isinstance(a, int) else floordiv(-a, -b) if b < 0 else a
    if prove.within(a, b):
        return 0
    if isinstance(b, int) and b >= _HUGE and (least := bounds(a)[0] // b) + 1 >= bounds(a)[1] // b:
        rise = a - (least + 1) * b + 1
        return least + (rise if bounds(rise) == (0, 1) else logic.ge(rise, 1))
    quotient, rest = _reduce(a, b)
    if rest == 0 or prove.within(rest, b):
        return quotient
    if prove.within(rest + b, b):
        return quotient - 1
    if isinstance(rest, int) and isinstance(b, int):
        return quotient + rest // b
    for factor, cofactor in _factorings(rest, b):
        high, low = _reduce(rest, factor)
        if low == 0 or prove.within(low, factor):
            return quotient + floordiv(high, cofactor)
    for inner in atoms(rest):
        if isinstance(inner, CallAtom) and inner.kind == "div" and isinstance(rest - inner, int):
            return quotient + floordiv(inner.args[0] + (rest - inner) * inner.args[1], inner.args[1] * b)
    if isinstance(rest, CallAtom) and rest.kind == "mod" and (count := exact_quotient(rest.args[1], b)) is not None:
        return quotient + mod(floordiv(rest.args[0], b), count)
    return quotient + call("div", rest, b)


@lru_cache(maxsize=1 << 16)
def mod(a: Dim, b: Dim) -> Dim:
    """`a % b`, which has the sign of `b`."""
    if isinstance(b, int) and (isinstance(a, int) or b <= 1):
        return a % (b or 1) if isinstance(a, int) else -mod(-a, -b) if b < 0 else 0
    if prove.within(a, b):
        return a
    for inner in atoms(a):
        if isinstance(inner, CallAtom) and inner.kind == "mod":
            factor, others = split(a, inner)
            if exact_quotient(factor * inner.args[1], b) is not None:
                return mod(factor * inner.args[0] + others, b)
    rest = _reduce(a, b)[1]
    if rest == 0 or prove.within(rest, b):
        return rest
    if prove.within(rest + b, b):
        return rest + b
    if isinstance(rest, int) and isinstance(b, int):
        return rest % b
    for factor, cofactor in _factorings(rest, b):
        high, low = _reduce(rest, factor)
        if low == 0 or prove.within(low, factor):
            return mod(high, cofactor) * factor + low
    return call("mod", rest, b)


def ceildiv(a: Dim, b: Dim) -> Dim:
    """`a / b`, rounded up."""
    exact = exact_quotient(a, b)
    return floordiv(a + b - 1, b) if exact is None else exact


def exact_quotient(a: Dim, b: Dim) -> Dim | None:
    """The polynomial `q` with `a == q * b`, if there is one."""
    if b == 0:
        return None
    quotient, rest = _long_division(a, b)
    return quotient if rest == 0 else None


def static_factor(dim: Dim) -> int:
    """The largest integer that divides every coefficient, and so every value."""
    return math.gcd(*(coefficient for _, coefficient in terms(dim)))


@lru_cache(maxsize=1 << 14)
def recombine(dim: Dim) -> Dim:
    """Undoes the splitting of an index: `x // n * n + x % n` becomes `x`, also for longer chains of digits."""
    digits = [atom for atom in atoms(dim) if isinstance(atom, CallAtom) and atom.kind == "mod"]
    if not digits or len(terms(dim)) == 1:
        return dim
    for chosen in (digits, *([digit] for digit in digits)):
        candidate = dim
        for digit in chosen:
            factor, rest = split(candidate, digit)
            x, n = digit.args
            candidate = factor * (x - floordiv(x, n) * n) + rest
        candidate = _refold(candidate)
        if len(calls(candidate)) < len(calls(dim)):
            return recombine(candidate)
    return dim


def _refold(dim: Dim) -> Dim:
    """Writes `x - x // n * n` as `x % n`."""
    for atom in atoms(dim):
        if isinstance(atom, CallAtom) and atom.kind == "div":
            factor, rest = split(dim, atom)
            x, n = atom.args
            if (times := exact_quotient(factor, n)) is not None:
                folded = times * (x - mod(x, n)) + rest
                if len(terms(folded)) < len(terms(dim)):
                    dim = folded
    return dim


def _reduce(a: Dim, b: Dim) -> tuple[Dim, Dim]:
    """Takes multiples of `b` out of `a`, but leaves a remainder that is known not to be negative so.

    C and Triton truncate, so only such operands are divided without a correction.
    """
    quotient, rest = _long_division(a, b)
    if isinstance(b, int) and isinstance(rest, Expr):
        monomial, constant = rest.terms[-1]
        carry = 0 if monomial else constant // b
        quotient, rest = quotient + carry, rest - carry * b
    if quotient == 0 or prove.nonnegative(rest) or not prove.nonnegative(a) or prove.within(rest + b, b):
        return quotient, rest
    return 0, a


def _long_division(a: Dim, b: Dim) -> tuple[Dim, Dim]:
    lead, scale = terms(b)[0]
    quotient: Dim = 0
    # A round either finishes or replaces terms by lower ones; comparisons are idempotent, so the count is capped too.
    for _ in range(8):
        step = polynomial(
            (left, c // scale) for m, c in terms(a) if c % scale == 0 and (left := _without(m, lead)) is not None
        )
        if step == 0:
            break
        quotient, a = quotient + step, a - step * b
    return quotient, a


def _without(monomial: Monomial, factors: Monomial) -> Monomial | None:
    left = list(monomial)
    for factor in factors:
        if factor not in left:
            return None
        left.remove(factor)
    return tuple(left)


def _factorings(a: Dim, b: Dim) -> Iterator[tuple[Dim, Dim]]:
    """Ways to write `b` as a product whose first factor is a stride in `a`."""
    strides: list[Dim] = [split(a, atom)[0] for atom in atoms(a) if _varies_in_kernel(atom)]
    lead, scale = terms(b)[0][0], static_factor(b)
    for monomial, coefficient in terms(a):
        shared = tuple(atom for atom in dict.fromkeys(monomial) if atom in lead)
        strides += [polynomial([(shared, math.gcd(coefficient, scale))]), math.gcd(coefficient, scale)]
    for stride in dict.fromkeys(strides):
        if stride not in (1, b) and prove.nonnegative(stride) and (other := exact_quotient(b, stride)) is not None:
            yield stride, other


def _varies_in_kernel(atom: Expr) -> bool:
    return any(sym.kind == "axis" for sym in atom.symbols)
