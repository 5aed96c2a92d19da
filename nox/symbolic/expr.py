"""Interned integer expressions: the language of dims, indices and masks.

An expression is a polynomial with integer coefficients over atoms. An atom is a symbol or a call (floor division,
modulo, min, max, or a comparison whose value is 0 or 1). A constant is always a plain `int`.

Equal polynomials are the same object, so `==` asks "is this the same formula?". Whether two formulas have the same
value is a question for `nox.symbolic.prove`, which may answer "unknown".
"""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, Literal, TypeAlias, TypeVar

from nox import limits

Dim: TypeAlias = "int | Expr"
Shape: TypeAlias = "tuple[Dim, ...]"
Monomial: TypeAlias = "tuple[Atom, ...]"
Interval: TypeAlias = tuple[int, int]
CallKind = Literal["div", "mod", "min", "max", "ge", "eq"]
SymKind = Literal["dim", "bound", "axis"]

UNBOUNDED = 2**48
"""The upper limit of a symbol that was given none. No tensor has that many elements."""

_REMEMBERED = 1 << 14  # the table below forgets an expression as soon as nothing uses it, so recent ones are cached
_interned: weakref.WeakValueDictionary[Any, Any] = weakref.WeakValueDictionary()
_interning = threading.RLock()
os.register_at_fork(before=_interning.acquire, after_in_parent=_interning.release, after_in_child=_interning.release)
E = TypeVar("E", bound="Expr")


class Expr:
    """A polynomial that is not a constant. Build one with the arithmetic operators."""

    __slots__ = ("__weakref__", "context", "hi", "key", "lo", "size", "symbols", "terms")
    terms: tuple[tuple[Monomial, int], ...]  # the leading term first, the constant last
    symbols: frozenset[Sym]
    context: frozenset[Sym]  # `symbols`, and those that their limits mention
    lo: int
    hi: int
    size: int  # of the formula written out, which is what it costs to evaluate or print
    key: str  # orders expressions alike in every process, so that generated code is reproducible

    def __add__(self, other: Dim) -> Dim:
        return _add(self, other) if isinstance(other, int | Expr) else NotImplemented

    def __mul__(self, other: Dim) -> Dim:
        return _multiply(self, other) if isinstance(other, int | Expr) else NotImplemented

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other if isinstance(other, int | Expr) else NotImplemented

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return _division.floordiv(self, other) if isinstance(other, int | Expr) else NotImplemented

    def __rfloordiv__(self, other: Dim) -> Dim:
        return _division.floordiv(other, self)

    def __mod__(self, other: Dim) -> Dim:
        return _division.mod(self, other) if isinstance(other, int | Expr) else NotImplemented

    def __rmod__(self, other: Dim) -> Dim:
        return _division.mod(other, self)

    def __bool__(self) -> bool:
        raise TypeError(f"{self} is symbolic, so it is neither true nor false before the call")

    def __repr__(self) -> str:
        return _messages.in_short(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return polynomial, (self.terms,)


class Atom(Expr):
    """A factor that a polynomial does not look into."""

    __slots__ = ("depth",)
    depth: int  # greater than that of every atom that this one is made of or bounded by


class Sym(Atom):
    """An unknown in `lo..limit`, both ends included. The limit may itself be symbolic.

    A "dim" is bound from the inputs' shapes, a "bound" symbol by a step of the program (a loop counter, a length that
    data decides), and an "axis" by a loop inside a kernel.
    """

    __slots__ = ("kind", "limit", "name")
    name: str
    limit: Dim
    kind: SymKind

    def __reduce__(self) -> tuple[Any, ...]:
        return symbol, (self.name, self.lo, self.limit, self.kind)


class CallAtom(Atom):
    """`div` and `mod` round down and have a positive divisor. `ge` and `eq` compare their one argument with 0."""

    __slots__ = ("args", "kind", "nesting")
    kind: CallKind
    nesting: int  # of calls, this one included
    args: tuple[Dim, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        return call, (self.kind, *self.args)


@lru_cache(maxsize=_REMEMBERED)
def symbol(name: str, lo: int = 0, limit: Dim = UNBOUNDED, kind: SymKind = "dim") -> Sym:
    """The symbol with this name, range and kind."""
    sym = Sym()
    sym.name, sym.limit, sym.kind, sym.size = name, limit, kind, 1
    sym.lo, sym.hi = lo, max(lo, bounds(limit)[1])
    sym.symbols = frozenset((sym,))
    sym.context = sym.symbols | (limit.context if isinstance(limit, Expr) else frozenset())
    sym.key = f"{'0' if kind == 'axis' else '1'}{name}[{kind} {lo} {_key(limit)}]"
    return _intern_atom(sym, (name, lo, limit, kind), (limit,))


def axis(name: str, extent: Dim) -> Sym:
    """An index that runs over `range(extent)`."""
    return symbol(name, 0, extent - 1, "axis")


@lru_cache(maxsize=_REMEMBERED)
def call(kind: CallKind, *args: Dim) -> CallAtom:
    """A call exactly as given. The functions in `division` and `logic` simplify first."""
    atom = CallAtom()
    atom.kind, atom.args, atom.size = kind, args, 1 + sum(map(size, args))
    atom.nesting = 1 + max(map(nesting, args))
    limits.require_formula(atom.nesting, atom.size, spare=16)
    atom.lo, atom.hi = call_interval(kind, [bounds(arg) for arg in args])
    _inherit_symbols(atom, [arg for arg in args if isinstance(arg, Expr)])
    atom.key = f"2{kind}({','.join(map(_key, args))})"
    return _intern_atom(atom, (kind, args), args)


def polynomial(summands: Iterable[tuple[Monomial, int]]) -> Dim:
    """The sum of `coefficient * monomial` over the summands, whose monomials are sorted."""
    merged: dict[Monomial, int] = {}
    for monomial, coefficient in summands:
        merged[monomial] = merged.get(monomial, 0) + coefficient
    kept = [term for term in merged.items() if term[1]]
    if len(kept) < 2:
        monomial, coefficient = kept[0] if kept else ((), 0)
        if not monomial:
            return coefficient
        if len(monomial) == 1 and coefficient == 1:
            return monomial[0]
    identity = frozenset(kept)
    known: Expr | None = _interned.get(identity)
    if known is not None:
        return known
    expr = Expr()
    expr.size = sum(1 + sum(atom.size for atom in monomial) for monomial, _ in kept)
    limits.require_formula(0, expr.size)
    expr.terms = tuple(sorted(kept, key=lambda term: (-len(term[0]), [atom.key for atom in term[0]])))
    expr.lo, expr.hi = sum_interval(expr.terms, {a: (a.lo, a.hi) for a in atoms(expr)})
    _inherit_symbols(expr, list(atoms(expr)))
    expr.key = "+".join(f"{c}*{'*'.join(a.key for a in m)}" for m, c in expr.terms)
    return _intern(expr, identity)


def total(dims: Iterable[Dim]) -> Dim:
    """The sum, built in one step."""
    return polynomial(term for dim in dims for term in terms(dim))


def product(dims: Iterable[Dim]) -> Dim:
    """The product; 1 for no factors."""
    result: Dim = 1
    for dim in dims:
        result = result * dim
    return result


def terms(dim: Dim) -> tuple[tuple[Monomial, int], ...]:
    """The terms of an expression or a constant."""
    return dim.terms if isinstance(dim, Expr) else (((), int(dim)),)


def atoms(dim: Dim) -> Iterator[Atom]:
    """The distinct atoms that the polynomial multiplies and adds."""
    return iter(dict.fromkeys(atom for monomial, _ in terms(dim) for atom in monomial))


def calls(*dims: Dim) -> set[CallAtom]:
    """Every call in the expressions, at any depth."""
    found = {atom for dim in dims for atom in atoms(dim) if isinstance(atom, CallAtom)}
    return found.union(*(calls(*atom.args) for atom in found))


def size(dim: Dim) -> int:
    """The number of symbols, numbers and operations in the formula written out."""
    return dim.size if isinstance(dim, Expr) else 1


def nesting(dim: Dim) -> int:
    """How many calls lie inside one another."""
    return max((atom.nesting for atom in atoms(dim) if isinstance(atom, CallAtom)), default=0)


def symbols(*dims: Dim) -> frozenset[Sym]:
    """The symbols that the values of the expressions depend on."""
    return frozenset().union(*(dim.symbols for dim in dims if isinstance(dim, Expr)))


def ordered(items: Iterable[E]) -> list[E]:
    """The expressions in an order that is the same in every process."""
    return sorted(items, key=_key)


def split(dim: Dim, atom: Atom) -> tuple[Dim, Dim]:
    """`(factor, rest)` with `dim == factor * atom + rest`, where no term of `rest` has the atom as a factor."""
    factor = polynomial((m[: m.index(atom)] + m[m.index(atom) + 1 :], c) for m, c in terms(dim) if atom in m)
    return factor, polynomial(term for term in terms(dim) if atom not in term[0])


def bounds(dim: Dim) -> Interval:
    """A quick range that holds every value. `Domain.min_max` is tighter."""
    return (dim.lo, dim.hi) if isinstance(dim, Expr) else (dim, dim)


def interval(dim: Dim, box: Mapping[Sym, Interval]) -> Interval:
    """A range that holds every value while the symbols stay in `box`; symbols outside it keep their own range."""
    return _Ranges(box.items()).of(dim)


class _Ranges(dict["Atom", Interval]):
    """The range of each atom, which is worked out once however often a formula repeats it."""

    def of(self, dim: Dim) -> Interval:
        if isinstance(dim, int):
            return dim, dim
        return self[dim] if isinstance(dim, Atom) else sum_interval(dim.terms, self)

    def __missing__(self, atom: Atom) -> Interval:
        if isinstance(atom, Sym):
            self[atom] = atom.lo, max(atom.lo, self.of(atom.limit)[1])
        else:
            assert isinstance(atom, CallAtom)
            self[atom] = call_interval(atom.kind, [self.of(arg) for arg in atom.args])
        return self[atom]


def evaluate(dim: Dim, values: Mapping[Sym, int]) -> int:
    """The value of an expression whose symbols are all in `values`."""
    return interval(dim, {sym: (values[sym], values[sym]) for sym in symbols(dim)})[0]


def sum_interval(summands: Sequence[tuple[Monomial, int]], ranges: Mapping[Atom, Interval]) -> Interval:
    """Interval arithmetic on a polynomial."""
    low = high = 0
    for monomial, coefficient in summands:
        lo = hi = coefficient
        for atom in monomial:
            a, b = ranges[atom]
            corners = (lo * a, lo * b, hi * a, hi * b)
            lo, hi = min(corners), max(corners)
        low, high = low + lo, high + hi
    return low, high


def call_interval(kind: CallKind, args: Sequence[Interval]) -> Interval:
    """Interval arithmetic on a call; exact on points.

    A divisor of 0 counts as 1, here and in generated code: it only arises in an index into an empty tensor.
    """
    lo, hi = args[0]
    if kind == "ge":
        return int(lo >= 0), int(hi >= 0)
    if kind == "eq":
        return int(lo == hi == 0), int(lo <= 0 <= hi)
    low, high = args[1]
    if kind == "min":
        return min(lo, low), min(hi, high)
    if kind == "max":
        return max(lo, low), max(hi, high)
    low, high = max(low, 1), max(high, 1)
    if kind == "div":
        return min(lo // low, lo // high), max(hi // low, hi // high)
    if low == high and lo // low == hi // low:
        return lo % low, hi % low
    return 0, min(high - 1, hi) if lo >= 0 else high - 1


def is_boolean(dim: Dim) -> bool:
    """Whether the expression is a comparison."""
    return isinstance(dim, CallAtom) and dim.kind in ("ge", "eq")


@lru_cache(maxsize=_REMEMBERED)
def _add(a: Expr, b: Dim) -> Dim:
    return total((a, b))


@lru_cache(maxsize=_REMEMBERED)
def _multiply(a: Expr, b: Dim) -> Dim:
    limits.require_formula(0, len(a.terms) * len(terms(b)))
    return polynomial((_times(m, n), c * d) for m, c in a.terms for n, d in terms(b))


def _times(left: Monomial, right: Monomial) -> Monomial:
    if not left or not right:
        return left or right
    fresh = tuple(atom for atom in right if not (is_boolean(atom) and atom in left))
    return tuple(sorted(left + fresh, key=_key))


def _key(dim: Dim) -> str:
    return dim.key if isinstance(dim, Expr) else str(dim)


def _inherit_symbols(expr: Expr, parts: Sequence[Expr]) -> None:
    expr.symbols = symbols(*parts)
    expr.context = frozenset().union(*(part.context for part in parts))


def _intern_atom(atom: A, identity: Any, parts: Iterable[Dim]) -> A:
    atom.terms = (((atom,), 1),)
    atom.depth = 1 + max((inner.depth for part in parts for inner in atoms(part)), default=0)
    return _intern(atom, identity)


def _intern(expr: E, identity: Any) -> E:
    with _interning:
        known: E = _interned.setdefault(identity, expr)
    return known


A = TypeVar("A", bound=Atom)

# The operators above are defined by modules that build on this one.
from nox.symbolic import division as _division  # noqa: E402
from nox.symbolic import messages as _messages  # noqa: E402
