"""`DimName`: how a shape gives back a dim that was declared by its name."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")


class DimName(str):
    """Equal both to the name and to its sympy symbol. In arithmetic and in `<` it is the symbol."""

    symbol: Any

    def __new__(cls, symbol: Any) -> DimName:
        name = super().__new__(cls, symbol.name)
        name.symbol = symbol
        return name

    def __eq__(self, other: object) -> bool:
        return super().__eq__(other) if isinstance(other, str) else bool(self.symbol == other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__

    def __neg__(self) -> Any:
        return -self.symbol

    def __reduce__(self) -> tuple[Any, ...]:
        return DimName, (self.symbol,)

    def _sympy_(self) -> Any:
        return self.symbol


def _through_symbol(function: Callable[[Any, Any], Any], reflected: bool = False) -> Callable[[DimName, Any], Any]:
    def method(self: DimName, other: Any) -> Any:
        own = str(self) if type(other) is str else self.symbol  # beside text it stays text
        return function(other, own) if reflected else function(own, other)

    return method


for _name in (*_ARITHMETIC, "lt", "le", "gt", "ge"):
    setattr(DimName, f"__{_name}__", _through_symbol(getattr(operator, _name)))
for _name in _ARITHMETIC:
    setattr(DimName, f"__r{_name}__", _through_symbol(getattr(operator, _name), reflected=True))
