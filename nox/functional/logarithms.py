"""Logarithms."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from nox.dtypes import DataType
from nox.functional.arithmetic import cast, pow, round, scalar_op, where
from nox.functional.gradients import differentiated_as
from nox.functional.promotion import as_float
from nox.functional.support import factory, named, value
from nox.graph.tensor import Tensor
from nox.ir.graph import Value
from nox.ops.elementwise import Cast, Map, unbroadcast
from nox.ops.reduction import Reduce

__all__ = ["log", "log2", "log10"]


@factory
def log(input: Any) -> Tensor:
    """The natural logarithm. A log-softmax that is spelled `log(sum(exp(x - max(x))))` is as precise as a whole one."""
    x = as_float(input)
    total = _reduced(value(x), "add")
    if total and total[0].made_by(Map) == Map("exp") and (shifted := total[0].operands[0]).made_by(Map) == Map("sub"):
        scores, peak = shifted.operands
        if _reduced(unbroadcast(peak), "max") == (scores, total[1]):
            return log_of_shifted_sum(Tensor.of(shifted).cast(x.dtype.compute), total[1]).cast(x.dtype)
    return scalar_op("log", x)


def _reduced(result: Value, op: str) -> tuple[Value, tuple[int, ...]] | None:
    """The operand and the axes of the reduction that made `result`. One of 16-bit floats lies between two casts."""
    wide = result.operands[0] if result.made_by(Cast) else result
    reduction = wide.made_by(Reduce)
    if reduction is None or reduction.op != op or wide.dtype is not result.dtype.compute:
        return None
    operand = wide.operands[0]
    operand = operand.operands[0] if wide is not result and operand.made_by(Cast) is not None else operand
    return (operand, reduction.axes) if operand.dtype is result.dtype else None


def log_of_shifted_sum(shifted: Tensor, dim: Any) -> Tensor:
    """`log(sum(exp(x)))` with the axes kept, for an `x` whose maximum along them is 0.

    The maximum's own term, 1, is left out of the sum, where it would drown the small ones.
    """
    small_terms = scalar_op("exp_off_peak", shifted).sum(dim, True)
    other_peaks = (shifted == 0).sum(dim, True, shifted.dtype) - 1
    return (small_terms + other_peaks).log1p()


def _logarithm(base: int) -> Callable[..., Tensor]:
    def function(input: Any) -> Tensor:
        """A power of the base gives a whole number: by rounding from float64, or in that type by a test."""
        x = as_float(input)
        y = log(cast(x, DataType.FLOAT64)) / math.log(base)
        if x.dtype is not y.dtype:
            return cast(y, x.dtype)
        return differentiated_as(where(pow(base, round(y)) == x, round(y), y), y)

    return named(f"log{base}", f"The logarithm to base {base}.", function)


log2, log10 = _logarithm(2), _logarithm(10)
