"""`Domain`: the set of shapes that one compilation serves."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from nox.errors import DomainError
from nox.symbolic import search
from nox.symbolic.bridge import condition_from_sympy, from_sympy, to_sympy
from nox.symbolic.division import static_factor
from nox.symbolic.expr import UNBOUNDED, Dim, Expr, Sym, ordered, polynomial, symbol, symbols
from nox.symbolic.lazy_sympy import is_sympy, sympy


class Point(dict[Any, int]):
    """Values keyed by the user's own symbols. A symbol's name, or another symbol of that name, finds it too."""

    def __missing__(self, key: Any) -> int:
        for own, value in self.items():
            if str(own) == str(key):
                return value
        raise KeyError(key)

    def __contains__(self, key: object) -> bool:
        return any(str(own) == str(key) for own in self)

    def get(self, key: Any, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401


class Domain:
    """The values that each symbolic dim may take, and the constraints that tie dims together.

    Keys of `ranges` are sympy symbols or names. A value is an int (fixed), a tuple `(low, high)` with both ends
    included, or a list of the only values allowed. Constraints are sympy relations, such as `batch * seq <= 4096`.
    """

    def __init__(self, ranges: Mapping[Any, Any] | None = None, constraints: Iterable[Any] = ()) -> None:
        if not isinstance(ranges, Mapping | None):
            raise DomainError(f"a domain is a dict such as {{'batch': (1, 8)}}, not {ranges!r}")
        self.ranges = dict(ranges or {})
        self.constraints = (constraints,) if is_sympy(constraints) else tuple(constraints)
        self._keys: dict[str, Any] = {}
        self._symbols: dict[str, Sym] = {}
        self.values: dict[Sym, Sequence[int]] = {}
        for key, allowed in self.ranges.items():
            if not isinstance(key, str) and not isinstance(key, sympy.Symbol):
                raise DomainError(f"the domain key {key!r} is neither a symbol nor a name; bound it with a constraint")
            name = key if isinstance(key, str) else key.name
            if name in self._keys:
                raise DomainError(f"the domain gives the dim {name!r} twice")
            values = _allowed_values(name, allowed)
            self._keys[name], self._symbols[name] = key, symbol(name, values[0], values[-1])
            self.values[self._symbols[name]] = values
        self.conditions = tuple(condition_from_sympy(each, self._bounded) for each in self.constraints)
        self._maxima: dict[Dim, int] = {}
        if self.conditions and search.maximise(0, self.values, self.conditions) is None:
            raise DomainError(f"no point of {self.ranges} satisfies {list(self.constraints)}")

    @classmethod
    def of(cls, domain: Domain | Mapping[Any, Any] | None) -> Domain:
        """The domain itself, or the one that a plain dict describes."""
        return domain if isinstance(domain, Domain) else cls(domain)

    def __repr__(self) -> str:
        return f"Domain({self.ranges}{f', constraints={list(self.constraints)}' if self.constraints else ''})"

    def __reduce__(self) -> tuple[Any, ...]:
        return Domain, (self.ranges, self.constraints)

    def __contains__(self, key: object) -> bool:
        return str(key) in self._symbols

    def enumerate_points(self) -> Iterator[Point]:
        """Lazily yields each valid point."""
        return map(self.point, search.points(self.values, self.conditions))

    def volume(self) -> int:
        """The number of valid points."""
        return search.count(self.values, self.conditions)

    def max_point(self) -> Point:
        """Each symbol's largest value over the valid points. Under constraints this need not be a valid point."""
        return self.point({sym: self.maximum(sym) for sym in self.values})

    def point(self, values: Mapping[Sym, int]) -> Point:
        """Keys `values` as the user keyed the domain."""
        return Point((self._keys.get(sym.name, sym.name), value) for sym, value in values.items())

    def symbol(self, key: Any) -> Sym:
        """The symbol of this name: with its bounds, or unbounded if the domain does not mention it."""
        name = key if isinstance(key, str) else key.name
        return self._symbols[name] if name in self._symbols else symbol(name)

    def spell(self, dim: Dim) -> Any:
        """`dim` as an int or a sympy expression over the user's own symbols."""

        def own(sym: Sym) -> Any:
            key = self._keys.get(sym.name, sym.name) if sym.kind == "dim" else sym.name
            return sympy.Symbol(key) if isinstance(key, str) else key

        return to_sympy(dim, own)

    def maximum(self, dim: Dim) -> int:
        """The largest value of `dim`: exact on a small domain, never too small on any."""
        if isinstance(dim, int):
            return dim
        scale = static_factor(dim)
        unit = polynomial((monomial, coefficient // scale) for monomial, coefficient in dim.terms)
        assert isinstance(unit, Expr)
        if unit not in self._maxima:
            self._maxima[unit] = self._search(unit)
        return self._maxima[unit] * scale

    def min_max(self, dim: Dim) -> tuple[int, int]:
        """The smallest and the largest value of `dim`."""
        return -self.maximum(-dim), self.maximum(dim)

    def _search(self, dim: Expr) -> int:
        involved, conditions = set(dim.context), []
        for _ in self.conditions:  # only constraints that are linked to the expression, directly or not, matter
            conditions = [c for c in self.conditions if symbols(c) & involved]
            involved |= symbols(*conditions)
        box = {sym: self.values[sym] for sym in ordered(involved) if sym in self.values}
        best = search.maximise(dim, box, conditions)
        return dim.hi if best is None else best

    def _bounded(self, key: Any) -> Sym:
        if key not in self:
            raise DomainError(f"{key} has no range in the domain, whose dims are {list(self._symbols)}; add one")
        return self.symbol(key)


def expr_min_max(expr: Any, domain: Domain | Mapping[Any, Any]) -> tuple[int, int]:
    """`(min, max)` of a sympy expression over the domain: exact on small domains, sound on all."""
    domain = Domain.of(domain)
    return domain.min_max(domain._bounded(expr) if isinstance(expr, str) else from_sympy(expr, domain._bounded))


def _allowed_values(name: str, allowed: Any) -> Sequence[int]:
    values: Sequence[int]
    try:
        if isinstance(allowed, tuple):
            low, high = map(operator.index, allowed)
            values = range(low, high + 1)
        elif isinstance(allowed, Iterable):
            values = sorted(set(map(operator.index, allowed)))
        else:
            values = [operator.index(allowed)]
    except (TypeError, ValueError):
        raise DomainError(
            f"the domain gives {name!r} as {allowed!r}; use an int, a tuple (low, high) or a list of ints"
        ) from None
    if not values:
        raise DomainError(f"the domain gives {name!r} as {allowed!r}, which holds no value")
    if values[0] < 0 or values[-1] >= UNBOUNDED:
        raise DomainError(f"the domain gives {name!r} as {allowed!r}; a dim lies between 0 and {UNBOUNDED - 1}")
    return values
