"""Computes `1 + erf` and `1 + tanh`, the middles of the two kinds of GELU, by one cheaper function each.

It happens in the graph and not in each kernel, so that a value which a backward pass computes again rounds alike.
"""

from __future__ import annotations

from dataclasses import dataclass

from nox.dtypes import DataType
from nox.ir import scalar as K
from nox.ir.graph import Value
from nox.ir.scalar import Scalar
from nox.ops.builder import Builder
from nox.ops.elementwise import Map, apply, uniform
from nox.ops.marks import Recalled
from nox.ops.primitive import Array, Lowering
from nox.passes.rewrite import Match
from nox.symbolic import Shape

_FUNCTIONS, _GELUS = ("erf", "tanh"), ("gelu", "gelu_tanh")
_PLAIN_DIVISORS = 2.0**-20, 2.0**20


@dataclass(frozen=True)
class Shortcut(Map):
    """A GELU, or 1 plus the erf or the tanh."""

    def evaluate(self, *inputs: Array) -> Array:
        return super().evaluate(*inputs) + (self.op in _FUNCTIONS)

    def lower(self, at: Lowering, index: Shape) -> Scalar:
        plain = super().lower(at, index)
        if self.op in _FUNCTIONS:
            return _one_plus(plain)
        half, middle = plain.operands
        return K.apply("mul", half, _one_plus(middle.operands[1]))


def _one_plus(term: Scalar) -> Scalar:
    assert isinstance(term, K.Apply) and term.op in _FUNCTIONS
    return K.Apply(term.dtype, f"one_plus_{term.op}", term.args)


def shortcut(b: Builder, match: Match) -> Value | None:
    op, inputs = match.op, match.inputs
    if type(op) is not Map or inputs[0].dtype is not DataType.FLOAT32:
        return None
    if op.op in _GELUS:
        return b.emit(Shortcut(op.op), *inputs)
    if op.op != "add" or 1 not in (numbers := [uniform(x) for x in inputs]):
        return None
    old, term = (each[1 - numbers.index(1)] for each in (match.node.inputs, inputs))
    function = term.made_by(Map)
    if type(function) is not Map or function.op not in _FUNCTIONS or not old.operands or _is_kept(match, old):
        return None
    (x,) = term.operands
    if x.made_by(Map) == Map("div") and not _is_kept(match, old.operands[0]):
        divisor = uniform(x.operands[1])
        if divisor is not None and _PLAIN_DIVISORS[0] < abs(divisor) < _PLAIN_DIVISORS[1]:
            x = apply(b, "mul", x.operands[0], b.scalar(1 / divisor, x.dtype, x.device))
    return b.emit(Shortcut(function.op), x)


def _is_kept(match: Match, value: Value) -> bool:
    """A backward pass starts from such a value, and sees nothing of how it was made."""
    return any(user and isinstance(user.op, Recalled) for user in match.users.of(value))
