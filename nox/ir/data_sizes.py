"""Says which nodes make a size that only data decides, and from what. `max_data_dim` bounds these sizes."""

from __future__ import annotations

from collections.abc import Iterable

from nox import symbolic as S
from nox.ir.control import Loop, ReadDim
from nox.ir.graph import Region, Value
from nox.symbolic import Dim, Sym

_NO_NATURAL_BOUND = 2**28  # reached by an int32 from data even after a division by a step


def has_natural_bound(dim: Dim) -> bool:
    """Whether something other than the range of an integer type limits what data can make of `dim`."""
    return S.bounds(S.ceiling(dim))[0] < _NO_NATURAL_BOUND


def unbounded_sizes(body: Region) -> list[str]:
    """A sentence for each node at which such a size starts."""
    readings: dict[Sym, Value | None] = {}  # the value that each symbol is read from, or None for a loop's
    reported: set[Sym] = set()
    sentences = []
    for node in body.walk():
        if isinstance(node.op, ReadDim):
            readings[node.op.symbol] = node.inputs[0]
        elif isinstance(node.op, Loop):
            readings |= dict.fromkeys(node.op.binds)
        for dim in (n for value in node.outputs for n in value.shape if isinstance(n, S.Expr)):
            new = [sym for sym in S.ordered(dim.context & readings.keys() - reported) if not has_natural_bound(sym)]
            if new and not has_natural_bound(dim):
                causes = [_cause(readings[sym], body, reported) for sym in new if not sym.context & reported]
                reported.update(new)
                if any(causes):
                    sentences.append(f"{node.name!r} makes a size from {_listed(filter(None, causes))}")
    return list(dict.fromkeys(sentences))


def _cause(value: Value | None, body: Region, reported: set[Sym]) -> str | None:
    """None if the value is only computed from sizes that are reported already."""
    if value is None:
        return "its number of iterations"
    behind, pending = {value}, [value]
    while pending:
        fresh = [operand for operand in pending.pop().operands if operand not in behind]
        behind.update(fresh)
        pending += fresh
    if all(x.producer or x.is_literal for x in behind) and any(x.symbols & reported for x in behind):
        return None
    names = [repr(param.name) for param in body.params if param in behind]
    inputs = f"the values in {_listed(names)}" if names else "values that the model computes"
    while value.producer and value.producer.op.label in ("reshape", "slice"):  # these only pick the element
        value = value.operands[0]
    return f"{inputs}, by way of {value.producer.name!r}" if value.producer else inputs


def _listed(items: Iterable[str]) -> str:
    *others, last = dict.fromkeys(items)
    return f"{', '.join(others)} and {last}" if others else last
