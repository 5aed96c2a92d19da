"""Dims, indices and their bounds. `Domain` is in `nox.symbolic.domain`, because it alone needs sympy."""

from nox.symbolic.expr import (  # isort: skip  (the other modules build on this one)
    UNBOUNDED,
    Atom,
    CallAtom,
    Dim,
    Expr,
    Shape,
    Sym,
    atoms,
    axis,
    bounds,
    calls,
    evaluate,
    nesting,
    ordered,
    product,
    size,
    split,
    symbol,
    symbols,
    total,
)
from nox.symbolic.division import ceildiv, exact_quotient, static_factor
from nox.symbolic.logic import clamp, either, eq, ge, le, lt, maximum, minimum, negate, select
from nox.symbolic.prove import at_most, ceiling, nonnegative, same, within
from nox.symbolic.rewrite import dense_strides, dot, flatten, substitute, unflatten

__all__ = [
    "UNBOUNDED", "Atom", "CallAtom", "Dim", "Expr", "Shape", "Sym", "at_most", "atoms", "axis", "bounds", "calls",
    "ceildiv", "ceiling", "clamp", "dense_strides", "dot", "either", "eq", "evaluate", "exact_quotient", "flatten",
    "ge", "le", "lt", "maximum", "minimum", "negate", "nesting", "nonnegative", "ordered", "product", "same", "select",
    "size", "split", "static_factor", "substitute", "symbol", "symbols", "total", "unflatten", "within",
]  # fmt: skip
