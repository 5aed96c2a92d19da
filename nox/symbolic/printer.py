"""Prints expressions as a person would write them, in Python, C or Triton."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeGuard

from nox import limits
from nox.symbolic import prove
from nox.symbolic.division import static_factor
from nox.symbolic.expr import Atom, CallAtom, Dim, Expr, Sym, bounds, call, is_boolean, polynomial, split, terms

# How tightly a piece of text binds, loosest first.
LOGIC, COMPARISON, SUM, PRODUCT, PRIMARY = range(5)


@dataclass(frozen=True)
class Syntax:
    """The spellings of one language. A format takes its operands as `{0}` and `{1}`."""

    quotient: str = "//"
    floor_div: str | None = None  # for operands that may be negative, where the operator truncates
    floor_mod: str | None = None
    minimum: str = "min({0}, {1})"
    maximum: str = "max({0}, {1})"
    both: str = " and "
    as_integer: str = "int({0})"
    bracket_comparisons: bool = False  # for a `both` that binds tighter than they do
    has_words: bool = False  # a condition may use "or" and "not"


C_SYNTAX = Syntax(
    quotient="/",
    floor_div="nox_floor_div({0}, {1})",
    floor_mod="nox_floor_mod({0}, {1})",
    minimum="nox_min({0}, {1})",
    maximum="nox_max({0}, {1})",
    both=" & ",
    as_integer="(int64_t)({0})",
    bracket_comparisons=True,
)


@dataclass(frozen=True)
class Printer:
    """Prints in one syntax, with the given names for symbols."""

    name: Callable[[Sym], str]
    syntax: Syntax = Syntax()
    guard_divisors: bool = True

    def __call__(self, dim: Dim, binding: int = LOGIC) -> str:
        """The integer value of `dim`, bracketed if it binds less tightly than `binding`."""
        text, strength = self._value(dim)
        return text if strength >= binding else f"({text})"

    def condition(self, dim: Dim, binding: int = LOGIC) -> str:
        """The truth of a condition, bracketed if it binds less tightly than `binding`."""
        (monomial, coefficient), *others = terms(dim)
        if self.syntax.has_words and (text := self._in_words(dim)):
            return text if binding == LOGIC else f"({text})"
        if monomial and not others and coefficient == 1:
            parts = [self._test(atom) for atom in monomial]
        elif isinstance(opposite := 1 - dim, CallAtom) and opposite.kind == "eq":
            parts = [self._compare(opposite.args[0], "!=", "!=")]
        else:
            parts = [f"{self(dim, SUM)} != 0"]
        if len(parts) == 1:
            return parts[0] if binding <= COMPARISON else f"({parts[0]})"
        text = self.syntax.both.join(f"({part})" if self.syntax.bracket_comparisons else part for part in parts)
        return text if binding == LOGIC else f"({text})"

    def _in_words(self, dim: Dim) -> str | None:
        if _is_either(dim):
            return " or ".join(self.condition(each, LOGIC if _is_either(each) else COMPARISON) for each in dim.args)
        (monomial, coefficient), *others = terms(1 - dim)
        if not others and coefficient == 1 and (len(monomial) > 1 or _is_either(1 - dim)):
            return f"not ({self.condition(1 - dim)})" if bounds(dim) == (0, 1) else None
        return None

    def _test(self, atom: Atom) -> str:
        if self.syntax.has_words and _is_either(atom):
            return self.condition(atom, COMPARISON)
        if isinstance(atom, CallAtom) and is_boolean(atom):
            return self._compare(atom.args[0], *((">=", "<=") if atom.kind == "ge" else ("==", "==")))
        return f"{self(atom, SUM)} != 0"

    def _compare(self, difference: Dim, forward: str, backward: str) -> str:
        left, operator, right = sides(difference, forward, backward)
        return f"{self(left, SUM)} {operator} {self(right, SUM)}"

    def _value(self, dim: Dim) -> tuple[str, int]:
        if isinstance(dim, int):
            return str(dim), PRIMARY if dim >= 0 else SUM
        if isinstance(dim, Sym):
            return self.name(dim), PRIMARY
        if isinstance(dim, CallAtom):
            return self._call(dim)
        summands = self._summands(dim)
        summands.sort(key=lambda summand: summand[0])
        text = "".join(f" {'-' if negative else '+'} {body}" for negative, body in summands)
        negative = summands[0][0]
        return ("-" if negative else "") + text[3:], SUM if negative or len(summands) > 1 else PRODUCT

    def _summands(self, dim: Dim) -> list[tuple[bool, str]]:
        """Signed products whose sum is `dim`. An atom that several terms share is factored out."""
        counts = Counter(atom for monomial, _ in terms(dim) for atom in dict.fromkeys(monomial))
        if counts and max(counts.values()) > 1:
            atom = max(counts, key=counts.__getitem__)
            factor, rest = split(dim, atom)
            scale = static_factor(factor)
            factor = polynomial((m, c // scale) for m, c in terms(factor))
            parts = [self(factor, PRODUCT), self(atom, PRIMARY)]
            if scale != 1:
                parts.append(str(scale))
            return [(False, " * ".join(parts)), *(self._summands(rest) if rest != 0 else [])]
        summands = []
        for monomial, coefficient in terms(dim):
            # Only a leading quotient can go without brackets, and a minus sign in front would bind to its dividend.
            parts = [self(a, PRIMARY if i or coefficient < 0 else PRODUCT) for i, a in enumerate(monomial)]
            if coefficient == -(2**63):  # the least int64 has no positive twin to put behind a minus sign
                summands.append((True, " * ".join(parts) or "1"))
                coefficient += 1
            if abs(coefficient) != 1 or not parts:
                parts.append(str(abs(coefficient)))
            summands.append((coefficient < 0, " * ".join(parts)))
        return summands

    def _call(self, atom: CallAtom) -> tuple[str, int]:
        if is_boolean(atom):
            return self.syntax.as_integer.format(self._test(atom)), PRIMARY
        a, b = atom.args
        if atom.kind in ("min", "max"):
            spelling = self.syntax.minimum if atom.kind == "min" else self.syntax.maximum
            return spelling.format(self(a), self(b)), PRIMARY
        if self.guard_divisors and bounds(b)[0] < 1:
            b = call("max", b, 1)
        if self.syntax.floor_div and isinstance(b, int):  # machine code would cut it short, perhaps to 0
            limits.require(b, 2**63 - 1, "a dim is divided by {}", "use a divisor that fits 64 bits")
        corrected = self.syntax.floor_div if atom.kind == "div" else self.syntax.floor_mod
        if corrected and not prove.nonnegative(a):
            return corrected.format(self(a), self(b)), PRIMARY
        return f"{self(a, PRODUCT)} {self.syntax.quotient if atom.kind == 'div' else '%'} {self(b, PRIMARY)}", PRODUCT


def sides(difference: Dim, forward: str, backward: str) -> tuple[Dim, str, Dim]:
    """A comparison of `difference` with 0 as it is printed. `backward` is the operator for its sides swapped."""
    if terms(difference)[0][1] < 0:
        difference, forward = -difference, backward
    left = polynomial((m, c) for m, c in terms(difference) if m and c > 0)
    right = left - difference
    if forward == "<=" and isinstance(right, Expr) and right.terms[-1] == ((), -1):
        forward, right = "<", right + 1
    return left, forward, right


def _is_either(dim: Dim) -> TypeGuard[CallAtom]:
    return isinstance(dim, CallAtom) and dim.kind == "max" and all(bounds(each) == (0, 1) for each in dim.args)
