"""Python's integers never overflow, but the host code's have 64 bits. Where that could matter, it checks.

Sums and products wrap round, which is harmless as long as their final value fits. So only those values are checked
that are compared, divided or used.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from nox import symbolic as S
from nox.codegen.export.spelling import block, failure, plain
from nox.symbolic import CallAtom, Dim
from nox.symbolic.expr import is_boolean, terms
from nox.symbolic.printer import PRIMARY, Printer, sides
from nox.utils.named import one_line

_LEAST, _MOST = -(2**63), 2**63 - 1


def at_risk(dims: Iterable[Dim]) -> list[Dim]:
    """The parts of these formulas that may not fit, each after its own parts."""
    return [each for each in dict.fromkeys(_values(dims, set())) if not _always_fits(each)]


def checks(values: Iterable[Dim], dim: Printer, status: str) -> list[str]:
    lines = []
    for value in values:
        summands = [" * ".join([f"{n}.0", *(dim(x, PRIMARY) for x in atoms)]) for atoms, n in terms(value)]
        test = f"wrapped_round({dim(value)}, {len(summands)}, (const double[]){{{', '.join(summands)}}})"
        lines += block(f"if ({test})", failure(status, f"{plain(one_line(str(value)))} does not fit in 64 bits"))
    return lines


def _values(dims: Iterable[Dim], seen: set[CallAtom]) -> Iterator[Dim]:
    for dim in dims:
        for atom in (atom for atoms, _ in terms(dim) for atom in atoms):
            if isinstance(atom, CallAtom) and atom not in seen:
                seen.add(atom)
                yield from _values(_operands(atom), seen)
        yield dim


def _operands(atom: CallAtom) -> tuple[Dim, ...]:
    if not is_boolean(atom):
        return atom.args
    left, _, right = sides(atom.args[0], *((">=", "<=") if atom.kind == "ge" else ("==", "==")))
    return left, right


def _always_fits(dim: Dim) -> bool:
    low, high = S.bounds(dim)
    return isinstance(dim, S.Atom) or (low >= _LEAST and high <= _MOST)
