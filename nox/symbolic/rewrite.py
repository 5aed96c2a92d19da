"""Substitution, and the moves between flat and many-dimensional indices."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from nox.symbolic import logic
from nox.symbolic.division import floordiv, mod, recombine
from nox.symbolic.expr import Atom, CallAtom, Dim, Expr, Shape, Sym, product, symbol, total

_BUILD: dict[str, Callable[..., Dim]] = {
    "div": floordiv,
    "mod": mod,
    "min": logic.minimum,
    "max": logic.maximum,
    "ge": lambda x: logic.ge(x, 0),
    "eq": lambda x: logic.eq(x, 0),
}


def substitute(dim: Dim, mapping: Mapping[Atom, Dim] | Mapping[Sym, Dim]) -> Dim:
    """Replaces atoms, all at once, and simplifies. A symbol whose limit changes becomes one with the new limit."""
    if isinstance(dim, int) or not mapping:
        return dim
    replacements: Mapping[Expr, Dim] = mapping  # type: ignore[assignment]
    if dim in replacements:
        return replacements[dim]
    if not any(sym in replacements for sym in dim.context) and all(isinstance(key, Sym) for key in replacements):
        return dim
    if isinstance(dim, Sym):
        return symbol(dim.name, dim.lo, substitute(dim.limit, mapping), dim.kind)
    if isinstance(dim, CallAtom):
        return _BUILD[dim.kind](*(substitute(arg, mapping) for arg in dim.args))
    changed = total(c * product(substitute(atom, mapping) for atom in m) for m, c in dim.terms)
    return dim if changed == dim else recombine(changed)  # a limit that is only respelt would make another symbol


def dense_strides(shape: Sequence[Dim], order: Sequence[int] | None = None) -> Shape:
    """The strides, in elements, of a tensor that lies in memory with its axes in `order`, outermost first."""
    strides: list[Dim] = [1] * len(shape)
    stride: Dim = 1
    for position in reversed(range(len(shape)) if order is None else order):
        strides[position], stride = stride, stride * shape[position]
    return tuple(strides)


def dot(index: Sequence[Dim], strides: Sequence[Dim]) -> Dim:
    """The offset of an element."""
    return recombine(total(i * stride for i, stride in zip(index, strides, strict=True)))


def flatten(index: Sequence[Dim], shape: Sequence[Dim]) -> Dim:
    """The row-major position of an element."""
    return dot(index, dense_strides(shape))


def unflatten(position: Dim, shape: Sequence[Dim]) -> Shape:
    """The index of the element at a row-major position, which is in range."""
    index: list[Dim] = []
    outermost = True
    for extent, stride in zip(shape, dense_strides(shape), strict=True):
        if extent == 1:
            index.append(0)
        else:
            digit = floordiv(position, stride)
            index.append(digit if outermost else mod(digit, extent))
            outermost = False
    return tuple(index)
