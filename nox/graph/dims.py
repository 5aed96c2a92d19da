"""Translates between the dims that a user writes and those of one graph."""

from __future__ import annotations

from typing import Any

from nox import symbolic as S
from nox.graph.dim_name import DimName
from nox.symbolic import Dim, Sym
from nox.symbolic.bridge import from_sympy, to_sympy
from nox.symbolic.domain import Domain
from nox.symbolic.lazy_sympy import is_sympy, sympy


def is_dim(x: Any) -> bool:
    """Whether `x` is a symbolic integer, nox's own or sympy's."""
    return isinstance(x, S.Expr | DimName) or is_sympy(x)


class Dims:
    """Remembers the user's own symbols, and the run-time symbols that were shown to the user."""

    def __init__(self, domain: Domain) -> None:
        self.domain = domain
        self._own: dict[str, Any] = {}
        self._shown: dict[Any, Sym] = {}

    def declared(self, dim: Any) -> Dim:
        """`dim` as written: a symbol that the domain fixes stays a symbol."""
        return self._symbol(str(dim)) if isinstance(dim, str) else from_sympy(dim, self._symbol)

    def read(self, dim: Any) -> Dim:
        """`dim`, with the values of fixed symbols put in."""
        if type(dim) is int:
            return dim
        written = self.declared(dim)
        return S.substitute(written, {s: s.lo for s in S.symbols(written) if s.kind == "dim" and s.lo == s.hi})

    def spell(self, dim: Dim) -> Any:
        """`dim` as an int or a sympy expression."""
        return to_sympy(dim, self._spell)

    def key(self, sym: Sym) -> Any:
        """A dim of the domain as the user wrote it: a sympy symbol, or a name."""
        return self._own.get(sym.name, next(iter(self.domain.point({sym: 0}))))

    def _symbol(self, key: Any) -> Sym:
        if key in self._shown:
            return self._shown[key]
        if not isinstance(key, str):
            self._own.setdefault(key.name, key)
        return self.domain.symbol(key)

    def _spell(self, sym: Sym) -> Any:
        if sym.kind == "dim":
            return self._own[sym.name] if sym.name in self._own else self.domain.spell(sym)
        shown = sympy.Symbol(sym.name, integer=True, extended_real=True)
        self._shown[shown] = sym
        return shown
