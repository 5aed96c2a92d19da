"""Changes of loop axes that keep a kernel's meaning and remove its index arithmetic."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import pairwise

from nox import symbolic as S
from nox.ir.graph import map_dims
from nox.ir.kernel import Kernel, extent, strides_of
from nox.symbolic import Dim, Sym

Change = tuple[tuple[Sym, ...], dict[Sym, Dim]]
"""New axes, and the old ones that went, in terms of them."""


def invert(flat: Dim, axes: Sequence[Sym], numel: Dim, position: Dim) -> dict[Sym, Dim] | None:
    """The value of each axis at which `flat` equals `position`, if `flat` takes each of `range(numel)` once."""
    solution: dict[Sym, Dim] = {axis: axis for axis in axes}
    while change := _split(tuple(axes), [flat]):
        axes, old = change
        flat, solution = S.substitute(flat, old), {axis: S.substitute(dim, old) for axis, dim in solution.items()}
    strides = dict(zip(axes, strides_of(flat, axes)))
    nest: list[Sym] = []
    size: Dim = 1
    while (inner := next((axis for axis in axes if strides[axis] == size and axis not in nest), None)) is not None:
        nest.insert(0, inner)
        size *= extent(inner)
    extents = [extent(axis) for axis in nest]
    if len(nest) < len(axes) or size != numel or flat != S.flatten(nest, extents):
        return None
    digits = dict(zip(nest, S.unflatten(position, extents)))
    return {axis: S.substitute(dim, digits) for axis, dim in solution.items()}


@lru_cache(maxsize=1024)
def normalise(kernel: Kernel) -> Kernel:
    """Merges the axes that are only used together, splits those that are only divided, and numbers the rest."""
    for step in () if kernel.template else (_merge, _split, _merge):
        for role in ("rows", "columns"):
            while change := step(getattr(kernel, role), kernel.index_expressions()):
                kernel = replace(_substitute(kernel, change[1]), **{role: change[0]})  # type: ignore[arg-type]
    stems = {"i": kernel.rows, "j": kernel.columns}
    names = {axis: S.axis(f"{stem}{i}", extent(axis)) for stem, axes in stems.items() for i, axis in enumerate(axes)}
    return _everywhere(kernel, names)


@lru_cache(maxsize=1024)
def parameterise(kernel: Kernel) -> tuple[Kernel, tuple[Dim, ...]]:
    """Declares the kernel's integer parameters, and returns their values. The host computes what needs no axis."""
    found = _host_atoms(_all_dims(kernel))
    calls = [atom for atom in found if isinstance(atom, S.CallAtom)]
    names: dict[S.Atom, Dim] = {call: S.symbol(f"d{i}", call.lo, call.hi, "bound") for i, call in enumerate(calls)}
    if names:  # a symbol that the host binds must stay itself, even if its limit holds one of the calls
        kernel = _everywhere(kernel, {**{atom: atom for atom in found}, **names})
    values: dict[Dim, Dim] = {name: call for call, name in names.items()}
    dims = tuple(S.ordered(sym for sym in S.symbols(*_all_dims(kernel)) if sym.kind != "axis"))
    return replace(kernel, dims=dims), tuple(values.get(sym, sym) for sym in dims)


def _all_dims(kernel: Kernel) -> list[Dim]:
    axes = [*kernel.rows, *kernel.columns]
    dims = kernel.index_expressions()
    if template := kernel.template:
        axes += [axis for part in (*template.operands, template.modifier) if part for axis in part.axes]
        dims += [dim for operand in template.operands for dim in (operand.offset, operand.mask)]
        map_dims(template.op, lambda dim: dims.append(dim) or dim)  # type: ignore[func-returns-value]
    return [*map(extent, axes), *dims]


def _host_atoms(dims: Sequence[Dim]) -> dict[S.Atom, None]:
    """The largest parts of the expressions that depend on no axis."""
    found: dict[S.Atom, None] = {}
    for atom in (atom for dim in dims for atom in S.atoms(dim)):
        if not any(sym.kind == "axis" for sym in atom.symbols):
            found[atom] = None
        elif isinstance(atom, S.CallAtom):
            found.update(_host_atoms(atom.args))
    return found


def _substitute(kernel: Kernel, mapping: dict[Sym, Dim]) -> Kernel:
    return kernel.map_dims(lambda dim: S.substitute(dim, mapping))


def _everywhere(kernel: Kernel, mapping: Mapping[S.Atom, Dim] | Mapping[Sym, Dim]) -> Kernel:
    """Substitutes in the lists of axes too."""

    def change(dim: Dim) -> Dim:
        return S.substitute(dim, mapping)

    return replace(
        kernel.map_dims(change), rows=map_dims(kernel.rows, change), columns=map_dims(kernel.columns, change)
    )


def _split(axes: tuple[Sym, ...], dims: Sequence[Dim]) -> Change | None:
    for call in S.ordered(S.calls(*dims)):
        if call.kind in ("div", "mod") and isinstance(axis := call.args[0], Sym) and axis in axes:
            divisor = call.args[1]
            count = S.exact_quotient(extent(axis), divisor)
            if count is not None and count != 1 and not any(sym.kind == "axis" for sym in S.symbols(divisor)):
                outer, inner, at = S.axis(f"{axis.name}a", count), S.axis(f"{axis.name}b", divisor), axes.index(axis)
                return (*axes[:at], outer, inner, *axes[at + 1 :]), {axis: outer * divisor + inner}
    return None


def _merge(axes: tuple[Sym, ...], dims: Sequence[Dim]) -> Change | None:
    for at, (outer, inner) in enumerate(pairwise(axes)):
        if all(_only_together(dim, outer, inner) for dim in dims):
            both = S.axis(f"{outer.name}{inner.name}", extent(outer) * extent(inner))
            return (*axes[:at], both, *axes[at + 2 :]), {outer: 0, inner: both}
    return None


def _only_together(dim: Dim, outer: Sym, inner: Sym) -> bool:
    """Whether `dim` depends on the two axes only through `outer * extent(inner) + inner`."""
    factor, _ = S.split(dim, inner)
    rest = dim - factor * (outer * extent(inner) + inner)
    if any(atom is outer or atom is inner for part in (factor, rest) for atom in S.atoms(part)):
        return False
    return all(
        _only_together(arg, outer, inner) for atom in S.atoms(dim) if isinstance(atom, S.CallAtom) for arg in atom.args
    )
