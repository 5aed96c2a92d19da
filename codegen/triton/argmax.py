"""Makes one reduction of a long argmax or argmin, which otherwise finds the extreme and then its position.

A long reduction takes two launches. Here each element becomes one int64, with its order above its position.
"""

from __future__ import annotations

from nox.dtypes import DataType
from nox.ir.graph import Value
from nox.ops.builder import Builder
from nox.ops.elementwise import Bitcast, Map, apply, cast, full, iota, unbroadcast
from nox.ops.reduction import Reduce, position_of_extreme, reduce
from nox.passes.split_reductions import has_few_rows, is_long

_PLACES = 2**31


def packed_argmax(b: Builder, op: Reduce, candidates: Value) -> Value | None:
    """None unless `op` is the last step of `position_of_extreme`, along a long axis of at most 32-bit elements."""
    domain, is_last = b.context.domain, op.op == "max"
    if not is_long(op, candidates, domain, has_few_rows(op, candidates, domain)):
        return None
    if (found := _searched(b, op, candidates)) is None:
        return None
    (x, extreme), (axis,) = found, op.axes
    if x.dtype.itemsize > 4 or domain.maximum(x.shape[axis]) > _PLACES:
        return None

    def number(value: int) -> Value:
        return full(b, (), value, DataType.INT64, x.device)

    def ranked(places: Value) -> Value:
        """Of equal elements, the one that is wanted gets the greatest. It is its own inverse."""
        return places if is_last else apply(b, "sub", number(_PLACES - 1), places)

    order = cast(b, x, DataType.INT64)
    if x.dtype.is_float:
        signed = DataType.of(f"int{8 * x.dtype.itemsize}")
        bits = cast(b, b.emit(Bitcast(signed), x), DataType.INT64)
        magnitude = apply(b, "and", bits, number(signed.limits[1]))
        order = apply(b, "where", apply(b, "lt", bits, number(0)), apply(b, "neg", magnitude), magnitude)
    if extreme == "min":
        order = apply(b, "neg", order)
    if x.dtype.is_float:
        order = apply(b, "where", apply(b, "ne", x, x), number(_PLACES), order)
    packed = apply(b, "add", apply(b, "mul", order, number(_PLACES)), ranked(iota(b, x.shape, axis, x.device)))
    return ranked(apply(b, "and", reduce(b, "max", packed, [axis]), number(_PLACES - 1)))


def _searched(b: Builder, op: Reduce, candidates: Value) -> tuple[Value, str] | None:
    """What is searched, and for "min" or "max". The builder merges equal nodes, so building it again proves a guess."""
    if op.op not in ("min", "max") or len(op.axes) != 1 or candidates.made_by(Map) != Map("where"):
        return None
    hit = candidates.operands[0]
    equal = hit.operands[0] if hit.made_by(Map) == Map("or") else hit
    if equal.made_by(Map) != Map("eq"):
        return None
    x, peak = equal.operands[0], unbroadcast(equal.operands[1]).made_by(Reduce)
    if peak is None or peak.op not in ("min", "max"):
        return None
    rebuilt = position_of_extreme(b, peak.op, x, op.axes[0], last=op.op == "max")
    return (x, peak.op) if rebuilt is b.emit(op, candidates) else None
