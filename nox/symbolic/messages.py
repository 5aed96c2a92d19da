"""Prints dims for messages: conditions with `and`, `or` and `not`, choices with `if`, and long formulas in short."""

from __future__ import annotations

from nox.symbolic.expr import CallAtom, Dim, Sym, atoms, is_boolean, ordered, polynomial, product, size, symbols, terms
from nox.symbolic.printer import COMPARISON, LOGIC, PRIMARY, SUM, Printer

# These bind more loosely than anything in generated code.
_CHOICE, _EITHER = LOGIC - 2, LOGIC - 1
_LONGEST_TEXT = 100
_MOST_NAMES = 4


def in_full(dim: Dim) -> str:
    """A Python expression with the value of `dim`, in the user's own names, whatever characters they hold."""
    return _PRINTER(dim, _CHOICE)


def in_short(dim: Dim) -> str:
    """`in_full` if that fits a line. Otherwise the start of a row of conditions, or only what `dim` depends on."""
    if isinstance(dim, Sym):
        return dim.name  # whole, because a domain finds a symbol by its text
    if size(dim) <= _LONGEST_TEXT and len(text := in_full(dim)) <= _LONGEST_TEXT:
        return text
    if _is_condition(dim) and (row := _row(dim)):
        word, strength, parts = row
        shown: list[str] = []
        for part in parts:
            if size(part) > _LONGEST_TEXT or len(word.join([*shown, text := _PRINTER(part, strength)])) > _LONGEST_TEXT:
                break
            shown.append(text)
        if shown:
            return word.join(shown if len(shown) == len(parts) else [*shown, "..."])
    names = [sym.name for sym in ordered(symbols(dim))]
    listed = ", ".join(names if len(names) <= _MOST_NAMES else [*names[:_MOST_NAMES], "..."])
    return f"<a {'condition on' if _is_condition(dim) else 'formula of'} {listed}>"


class _MessagePrinter(Printer):
    def _value(self, dim: Dim) -> tuple[str, int]:
        if isinstance(dim, CallAtom) and is_boolean(dim):
            return self._test(dim), COMPARISON
        if _is_condition(dim):
            if row := _row(dim):
                word, strength, parts = row
                return word.join(self(part, strength) for part in parts), strength
            if isinstance(opposite := 1 - dim, CallAtom) and opposite.kind == "eq":
                return self._compare(opposite.args[0], "!=", "!="), COMPARISON
            return f"not {self(opposite, PRIMARY)}", LOGIC
        return self._choice(dim) or super()._value(dim)

    def _choice(self, dim: Dim) -> tuple[str, int] | None:
        """`otherwise + condition * gain` as the choice that it stands for."""
        flags = [atom for atom in atoms(dim) if _is_condition(atom)]
        if not flags:
            return None
        gated = [(monomial, c) for monomial, c in terms(dim) if flags[0] in monomial]
        shared = [flag for flag in flags if all(flag in monomial for monomial, _ in gated)]
        gain = polynomial((tuple(atom for atom in monomial if atom not in shared), c) for monomial, c in gated)
        condition, otherwise = self(product(shared), _EITHER), dim - polynomial(gated)
        if size(otherwise + gain) <= size(gain) + 2 and not any(map(_is_condition, atoms(otherwise))):
            return f"{self(otherwise + gain, SUM)} if {condition} else {self(otherwise, SUM)}", _CHOICE
        choice = f"{self(gain, SUM)} if {condition} else 0"
        return (choice, _CHOICE) if otherwise == 0 else (f"{self(otherwise, SUM)} + ({choice})", SUM)


_PRINTER = _MessagePrinter(lambda sym: sym.name, guard_divisors=False)


def _is_condition(dim: Dim) -> bool:
    """Whether it is made of comparisons with "and", "or" and "not" alone."""
    if isinstance(dim, CallAtom):
        return is_boolean(dim) or (dim.kind in ("min", "max") and all(map(_is_condition, dim.args)))
    (monomial, coefficient), *others = terms(dim)
    is_plain_or_negated = (coefficient, others) in ((1, []), (-1, [((), 1)]))
    return (
        is_plain_or_negated and bool(monomial) and all(isinstance(a, CallAtom) and _is_condition(a) for a in monomial)
    )


def _row(condition: Dim) -> tuple[str, int, list[Dim]] | None:
    """The word that joins the parts of a condition, how tightly it binds, and the parts."""
    if isinstance(condition, CallAtom) and not is_boolean(condition):
        word, strength = (" or ", _EITHER) if condition.kind == "max" else (" and ", LOGIC)
        rows = [(part, _row(part)) for part in condition.args]
        parts = [each for part, row in rows for each in (row[2] if row and row[0] == word else [part])]
        return word, strength, parts
    (monomial, _), *others = terms(condition)
    return (" and ", LOGIC, list(monomial)) if len(monomial) > 1 and not others else None
