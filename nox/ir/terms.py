"""Formulas of scalar ops in Python's own notation, over whatever the caller computes with."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


def _binary(op: str, is_swapped: bool = False) -> Callable[[Term, Any], Term]:
    return lambda self, other: self.of(op, other, self) if is_swapped else self.of(op, self, other)


@dataclass(frozen=True, eq=False)
class Term:
    """`do(op, *operands)` applies a scalar op to values like this one, and to plain numbers."""

    value: Any
    do: Callable[..., Any]

    def of(self, op: str, *operands: Any) -> Term:
        return Term(self.do(op, *(x.value if isinstance(x, Term) else x for x in operands)), self.do)

    def apply(self, op: str, *others: Any) -> Term:
        return self.of(op, self, *others)

    def where(self, then: Any, otherwise: Any) -> Term:
        return self.apply("where", then, otherwise)

    def equals(self, other: Any) -> Term:
        return self.apply("eq", other)

    def __neg__(self) -> Term:
        return self.apply("neg")

    __add__, __radd__ = _binary("add"), _binary("add", is_swapped=True)
    __sub__, __rsub__ = _binary("sub"), _binary("sub", is_swapped=True)
    __mul__, __rmul__ = _binary("mul"), _binary("mul", is_swapped=True)
    __truediv__, __rtruediv__ = _binary("div"), _binary("div", is_swapped=True)
    __pow__, __rpow__ = _binary("pow"), _binary("pow", is_swapped=True)
    __lt__, __gt__ = _binary("lt"), _binary("lt", is_swapped=True)
    __le__, __ge__ = _binary("le"), _binary("le", is_swapped=True)
    __and__, __or__ = _binary("and"), _binary("or")
