"""Recovers attention from matmul, elementwise steps on the scores, softmax and matmul, however they were exported.

The scores then never reach memory. It applies where the head dims are fixed and small enough for registers.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Literal

from nox import symbolic as S
from nox.dtypes import DataType
from nox.ir.graph import Node, TensorType, Value
from nox.ops import views
from nox.ops.attention import Attention, Step
from nox.ops.builder import Builder
from nox.ops.dropout import DropoutFactors
from nox.ops.elementwise import Cast, Map, apply, cast, full, term, unbroadcast, uniform
from nox.ops.linear import Matmul
from nox.ops.primitive import ViewPrimitive
from nox.ops.reduction import Reduce
from nox.ops.segments import SegmentAttention
from nox.passes.rewrite import Match
from nox.symbolic import Dim

MAX_HEAD_DIM = 256
_MAX_STEPS = 8

Traced = tuple[Step, list[Value]]
"""A step on the scores, and its other operands."""


def recover_attention(b: Builder, match: Match) -> Value | None:
    return _recovered(b, match.inputs, Builder.emit, lambda _: False) if isinstance(match.op, Matmul) else None


def for_gradient(b: Builder, node: Node, varies: Callable[[Value], bool]) -> Value | None:
    """The node's result from a form that keeps what its backward pass needs, if it has such a form."""
    if isinstance(node.op, SegmentAttention) and not node.op.keeps_statistics:
        q, k, v, *offsets, scale = node.inputs
        if varies(scale):
            q, scale = cast(b, (term(b, q) * scale).value, q.dtype), b.scalar(1, scale.dtype, scale.device)
        return _with_statistics(b, node.op, q, k, v, *offsets, scale)
    if isinstance(node.op, Matmul) and not any(0 in x.shape for x in node.inputs):
        return _recovered(b, node.inputs, _with_statistics, varies)
    return None


def _recovered(
    b: Builder, operands: Sequence[Value], emit: Callable[..., Value], varies: Callable[[Value], bool]
) -> Value | None:
    """`weights @ v` by way of `emit(b, attention, *operands)`, if it is attention."""
    weights, v = operands
    if weights.dtype.compute is not DataType.FLOAT32:
        return None
    undropped, factors = _without_dropout(_bare(weights))
    plain, zeroed = _without_zeroing(undropped)
    scores = _softmax_operand(plain)
    found = scores and _trace(scores, _MAX_STEPS)
    if not found:
        return None
    matmul, steps = found
    (q, of_q), (k, of_k) = (_unscaled(b, x) for x in matmul.operands)
    if of_q * of_k != 1:
        steps = [(("mul", 0, None), [full(b, weights.shape, of_q * of_k, DataType.FLOAT32, q.device)]), *steps]
    batch = weights.shape[:-2]
    fits = all(isinstance(n, int) and 1 <= n <= MAX_HEAD_DIM for n in (q.shape[-1], v.shape[-1]))
    if not fits or matmul.shape[-2:] != weights.shape[-2:] or S.product(batch) != S.product(matmul.shape[:-2]):
        return None
    if q.dtype is not v.dtype or v.shape[-2] == 0:
        return None
    k, v = (x if varies(x) else _unwidened(b, x) for x in (k, v))  # a gradient is summed before it is narrowed
    q, k = (views.reshape(b, x, batch + x.shape[-2:]) for x in (q, views.move_axis(b, k, -1, -2)))
    others = [*(x for _, own in steps for x in own), *factors]
    extras = [views.reshape(b, x, weights.shape) for x in others]
    replaced = _origins(weights, {*matmul.operands, *others})
    with b.on_behalf_of(tuple(dict.fromkeys([*replaced, *b.context.origin]))):
        result = emit(b, Attention(tuple(step for step, _ in steps), zeroed, bool(factors)), q, k, v, *extras)
        if zeroed != "none" or S.at_most(1, v.shape[-2]):
            return result
        has_keys = b.dims((S.ge(v.shape[-2], 1),), TensorType((), DataType.BOOL, q.device))
        return apply(b, "where", has_keys, result, full(b, result.shape, 0, result.dtype, q.device))  # not 0 / 0


def _with_statistics(b: Builder, op: Attention, q: Value, k: Value, v: Value, *extras: Value) -> Value:
    """The result of `op`, from its form that has a gradient. Heads that share keys and values become members."""
    shape = (*q.shape[:-1], v.shape[-1])
    stack = q.shape[:-2]
    members: Dim = 1
    keys, values = _unrepeated(b, k), _unrepeated(b, v)
    if keys and values and keys[1] == values[1]:
        (k, members), v = keys, values[0]
        stack = k.shape[:-3]

    def stacked(x: Value, count: Dim) -> Value:
        return b.emit(views.Reshape((*(stack or (1,)), count, *x.shape[-2:])), x)

    if not isinstance(op, SegmentAttention):
        extras = tuple(stacked(x, members) for x in extras)
    operands = [stacked(q, members), stacked(k, 1), stacked(v, 1), *extras]
    return b.emit(views.Reshape(shape), b.emit_all(replace(op, keeps_statistics=True), operands)[0])


def _unrepeated(b: Builder, x: Value) -> tuple[Value, Dim] | None:
    """If a stack repeats each matrix in a row: each of them once, as `[..., 1, rows, columns]`, and how often."""
    view = x.made_by(ViewPrimitive)
    if view is None or min(x.rank, x.operands[0].rank) < 3:
        return None
    source = x.operands[0]
    if isinstance(view, views.Broadcast) and source.shape[-3] == 1 != x.shape[-3]:
        return b.emit(views.Broadcast(views.replaced(x.shape, -3, 1)), source), x.shape[-3]
    if isinstance(view, views.Reshape) and source.shape[-2:] == x.shape[-2:]:
        return _unrepeated(b, source)
    if view == views.Transpose((*range(x.rank - 2), x.rank - 1, x.rank - 2)) and (found := _unrepeated(b, source)):
        return views.move_axis(b, found[0], -1, -2), found[1]
    return None


def _origins(value: Value, seen: set[Value]) -> Iterator[str]:
    """The model's nodes that lead to `value`, in order, back to the values in `seen`."""
    if value.producer and value not in seen:
        seen.add(value)
        for operand in value.operands:
            yield from _origins(operand, seen)
        if not value.made_by(views.Broadcast):  # a merged constant serves every layer, but has the first layer's name
            yield from value.producer.origin


def _unscaled(b: Builder, value: Value, budget: int = _MAX_STEPS) -> tuple[Value, float]:
    """The value without its constant factor, and that factor, which costs no launch once it is a step on the scores."""
    if budget and (view := value.made_by(ViewPrimitive)):
        source, factor = _unscaled(b, value.operands[0], budget - 1)
        return (value if factor == 1 else b.emit(view, source)), factor
    for x, scale in itertools.permutations(_operands(value, "mul"), 2):
        if (number := uniform(scale)) is not None and 2**-20 < abs(number) < 2**20:
            return x, number
    return value, 1


def _unwidened(b: Builder, value: Value) -> Value:
    """The same view of the 16-bit tensor, such as a cache, that the value was cast from. The kernel widens it."""
    if view := value.made_by(ViewPrimitive):
        source = _unwidened(b, value.operands[0])
        return value if source is value.operands[0] else b.emit(view, source)
    is_widened = value.made_by(Cast) and value.operands[0].dtype.compute is value.dtype
    return value.operands[0] if is_widened else value


def _bare(value: Value) -> Value:
    """Looks through changes of precision, and through reshapes that keep the rows."""
    while value.made_by(Cast) or value.made_by(views.Reshape):
        (source,) = value.operands
        if source.dtype.compute is not value.dtype.compute or source.shape[-1:] != value.shape[-1:]:
            break
        value = source
    return value


def _operands(value: Value, op: str) -> tuple[Value, ...]:
    return value.operands if value.made_by(Map) == Map(op) else ()


def _row_reduction_of(value: Value, op: str) -> Value | None:
    source = unbroadcast(value)
    found = source.made_by(Reduce)
    return source.operands[0] if found and (found.op, found.axes) == (op, (value.rank - 1,)) else None


def _without_dropout(weights: Value) -> tuple[Value, list[Value]]:
    for undropped, factors in itertools.permutations(_operands(weights, "mul"), 2):
        if factors.behind(ViewPrimitive).made_by(DropoutFactors):  # a view, as when only one query is used
            return _bare(undropped), [factors]
    return weights, []


def _without_zeroing(weights: Value) -> tuple[Value, Literal["none", "masked", "nan"]]:
    match _operands(weights, "where"):
        case (condition, zero, plain) if uniform(zero) == 0:
            if _operands(condition, "ne") == (plain, plain):
                return _bare(plain), "nan"
            match _operands(unbroadcast(condition), "eq"):
                case (peak, lowest) if uniform(lowest) == -math.inf:
                    scores = _softmax_operand(_bare(plain))
                    if scores and _row_reduction_of(peak, "max") is scores:
                        return _bare(plain), "masked"
    return weights, "none"


def _softmax_operand(weights: Value) -> Value | None:
    match _operands(weights, "div"):
        case (powers, total) if _row_reduction_of(total, "add") is powers and _operands(powers, "exp"):
            match _operands(powers.operands[0], "sub"):
                case (scores, peak) if _row_reduction_of(peak, "max") is scores:
                    return scores
    return None


def _trace(scores: Value, budget: int) -> tuple[Value, list[Traced]] | None:
    """The matmul behind the scores, and the steps from it to them."""
    scores = _bare(scores)
    if scores.made_by(Matmul):
        return scores, []
    op = scores.made_by(Map)
    if op is None or budget == 0 or scores.dtype.compute is not DataType.FLOAT32:
        return None
    for place, operand in enumerate(scores.operands):
        if operand.dtype is scores.dtype and (found := _trace(operand, budget - 1)):
            others = [*scores.operands[:place], *scores.operands[place + 1 :]]
            return None if operand in others else (found[0], [*found[1], ((op.op, place, op.tie_winner), others)])
    return None
