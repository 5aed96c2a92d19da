"""Proofs about expressions. `True` is a proof; `False` only says that none was found."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import lru_cache

from nox.symbolic.expr import Atom, CallAtom, Dim, Expr, Sym, atoms, bounds, interval, split

_MAX_STEPS = 16
_LONGEST_FORMULA = 4000  # a proof multiplies formulas out, and must not take one past its limit


def nonnegative(dim: Dim) -> bool:
    """Whether `dim >= 0` wherever its symbols are in range."""
    return _nonnegative(dim, _MAX_STEPS)


def at_most(a: Dim, b: Dim) -> bool:
    """Whether `a <= b` everywhere."""
    return nonnegative(b - a)


def within(index: Dim, extent: Dim) -> bool:
    """Whether `0 <= index < extent` everywhere."""
    return nonnegative(index) and nonnegative(extent - 1 - index)


def same(a: Dim, b: Dim) -> bool:
    """Whether `a` and `b` are equal everywhere."""
    return a == b or (at_most(a, b) and at_most(b, a))


def ceiling(dim: Dim, unwanted: Callable[[Sym], bool] = lambda sym: sym.kind == "bound") -> Dim:
    """An expression that is never less than `dim` and mentions no unwanted symbol: by default, no bound one."""
    while isinstance(dim, Expr):
        left = [atom for atom in atoms(dim) if any(map(unwanted, atom.symbols))]
        if not left:
            break
        atom = max(left, key=_elimination_order)
        factor, rest = split(dim, atom)
        if nonnegative(factor):
            dim = factor * _atom_ceiling(atom, unwanted) + rest
        elif nonnegative(-factor):
            dim = factor * atom.lo + rest
        else:
            return dim.hi
    return dim


def _atom_ceiling(atom: Atom, unwanted: Callable[[Sym], bool]) -> Dim:
    if isinstance(atom, Sym):
        return atom.limit
    assert isinstance(atom, CallAtom)
    if atom.kind == "div" and isinstance(atom.args[1], int):
        return ceiling(atom.args[0], unwanted) // atom.args[1]
    if atom.kind in ("min", "max"):
        a, b = sorted((ceiling(arg, unwanted) for arg in atom.args), key=lambda top: bounds(top)[1])
        if atom.kind == "min":
            return a
        if at_most(a, b):
            return b
    return atom.hi


@lru_cache(maxsize=1 << 16)
def _nonnegative(dim: Dim, steps: int) -> bool:
    """Replaces one atom at a time by a bound on its unfavourable side, until intervals settle the question."""
    if bounds(dim)[0] >= 0:
        return True
    if isinstance(dim, int) or steps == 0 or dim.size > _LONGEST_FORMULA or _has_counterexample(dim):
        return False

    def holds(other: Dim) -> bool:
        return _nonnegative(other, steps - 1)

    atom = max(atoms(dim), key=_elimination_order)
    factor, rest = split(dim, atom)
    if isinstance(atom, CallAtom) and atom.kind in ("min", "max") and all(holds(factor * a + rest) for a in atom.args):
        return True

    def holds_at(candidates: Iterator[tuple[int, Dim]]) -> bool:
        # An integer is not negative as soon as it exceeds -1, which gains `scale - 1`.
        return any(holds(factor * bound + rest * scale + scale - 1) for scale, bound in candidates)

    if holds(factor):
        return holds_at(_lower_bounds(atom))
    if holds(-factor):
        return holds_at(_upper_bounds(atom))
    return atom not in atoms(factor) and holds(factor * atom.lo + rest) and holds(factor * atom.hi + rest)


def _has_counterexample(dim: Expr) -> bool:
    """Tries two points, which ends most hopeless searches at once."""
    for axes_at_top in (True, False):
        box: dict[Sym, tuple[int, int]] = {}
        for sym in sorted(dim.context, key=_elimination_order):
            top = interval(sym.limit, box)[1]
            if top < sym.lo:  # an axis over nothing has no value, so this is no point
                break
            box[sym] = (top, top) if axes_at_top or sym.kind == "dim" else (sym.lo, sym.lo)
        else:
            if interval(dim, box)[1] < 0:
                return True
    return False


def _lower_bounds(atom: Atom) -> Iterator[tuple[int, Dim]]:
    """Pairs with `scale * atom >= bound`."""
    if isinstance(atom, CallAtom) and atom.kind == "div" and isinstance(atom.args[1], int):
        yield atom.args[1], atom.args[0] - atom.args[1] + 1
    if isinstance(atom, CallAtom) and atom.kind == "max":
        yield from ((1, arg) for arg in atom.args)
    yield 1, atom.lo


def _upper_bounds(atom: Atom) -> Iterator[tuple[int, Dim]]:
    """Pairs with `scale * atom <= bound`."""
    if isinstance(atom, Sym):
        yield 1, atom.limit
        return
    assert isinstance(atom, CallAtom)
    if atom.kind == "min":
        yield from ((1, arg) for arg in atom.args)
    elif atom.kind == "mod":
        yield 1, atom.args[1] - 1
    elif atom.kind == "div":
        dividend, divisor = atom.args
        if isinstance(divisor, int):
            yield divisor, dividend
        elif (top := ceiling(dividend, lambda sym: sym.kind == "axis")) != dividend:
            yield 1, (top + 1) // divisor - (1 if (top + 1) % divisor == 0 else 0)
    yield 1, atom.hi


def _elimination_order(atom: Atom) -> tuple[int, str]:
    return atom.depth, atom.key
