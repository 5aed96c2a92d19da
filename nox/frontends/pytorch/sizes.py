"""Reads torch's symbolic sizes, and the conditions that a trace put on them, as nox's dims."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import sympy
import torch

from nox import symbolic as S
from nox.errors import DomainError
from nox.symbolic import Dim
from nox.symbolic.bridge import condition_from_sympy, from_sympy

_PLAIN_FORMS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("FloorDiv", "CleanDiv"), lambda a, b: sympy.floor(a / b)),
    **dict.fromkeys(("Mod", "PythonMod"), lambda a, b: a - b * sympy.floor(a / b)),
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), lambda a, b: a / b),
    **dict.fromkeys(("ToFloat", "Identity"), lambda a: a),
    "FloorToInt": sympy.floor,
    "CeilToInt": sympy.ceiling,
    "TruncToInt": lambda a: sympy.Piecewise((sympy.floor(a), a >= 0), (sympy.ceiling(a), True)),
    "PowByNatural": sympy.Pow,
    "Max": lambda *args: sympy.Max(*args, evaluate=False),
    "Min": lambda *args: sympy.Min(*args, evaluate=False),
}
"""torch has its own sympy functions. These are their meanings in sympy's."""

_LARGEST_EXACT_DENOMINATOR = 1024  # a size times such a float is not rounded, so fractions give what floats give


def formula(size: Any) -> Any:
    """A size of a traced tensor, as a sympy expression. Unlike `int(size)` or a comparison, this adds no guard."""
    return size.node.expr if isinstance(size, torch.SymInt) else sympy.Integer(size)


def limits(allowed: Any) -> tuple[int | None, int | None]:
    """The ends of one of torch's ranges. None is no end."""
    low, high = (
        int(end) if end.is_Integer and abs(end) < S.UNBOUNDED else None for end in (allowed.lower, allowed.upper)
    )
    return low, high


class TracedSizes:
    """The dim that each of torch's symbols stands for."""

    def __init__(self, known: dict[Any, Dim] | None = None) -> None:
        self.known = dict(known or {})
        self._read: dict[Any, Dim] = {}

    def learn(self, expr: Any, dim: Dim) -> None:
        """Takes `expr` to be `dim`, if that decides a new symbol: one that stands alone, or as in `2 * s + 1`."""
        if len(new := expr.free_symbols - self.known.keys()) == 1:
            offset, term = expr.as_coeff_Add()
            scale, symbol = term.as_coeff_Mul()
            if symbol in new and scale.is_Integer and scale > 0:
                self.known[symbol] = (dim - int(offset)) // int(scale)

    def read(self, expr: Any) -> Dim | None:
        """An integer or a condition. None if it has an unknown symbol, or a function that dims lack."""
        if expr not in self._read:
            if not expr.free_symbols <= self.known.keys():
                return None
            reader = from_sympy if isinstance(expr, sympy.Expr) else condition_from_sympy
            try:
                self._read[expr] = reader(_plain(expr), self.known.__getitem__)
            except DomainError:
                return None
        return self._read[expr]


def _plain(expr: Any) -> Any:
    if expr.is_Float:
        exact = sympy.Rational(float(expr))
        return exact if exact.q <= _LARGEST_EXACT_DENOMINATOR else expr
    if not expr.args:
        return expr
    return _PLAIN_FORMS.get(type(expr).__name__, expr.func)(*map(_plain, expr.args))
