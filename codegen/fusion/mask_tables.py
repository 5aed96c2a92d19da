"""Reads a constant triangular or banded table, in which many models keep their causal mask, as a formula."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from nox import symbolic as S
from nox.dtypes import DataType
from nox.ir import scalar as K
from nox.ir.graph import Value
from nox.ir.scalar import Scalar
from nox.symbolic import Shape

_MOST_BANDS = 3  # the keys before a window, in it and after it
_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclass(frozen=True)
class Bands:
    """A matrix, or a stack of equal ones, in which each number fills some neighbouring diagonals."""

    dtype: DataType
    axes: tuple[int, int]  # of the rows and of the columns
    numbers: tuple[float, ...]
    ends: tuple[int, ...]  # for each number but the last, the first `column - row` that is past it

    def element(self, index: Shape) -> Scalar:
        row, column = (index[axis] for axis in self.axes)
        result = K.const(self.numbers[-1], self.dtype)
        for number, end in reversed(list(zip(self.numbers, self.ends))):
            is_before = K.index(S.lt(column - row, end), DataType.BOOL)
            result = K.apply("where", is_before, K.const(number, self.dtype), result)
        return result


def bands_of(value: Value) -> Bands | None:
    data, axes = value.constant, [axis for axis, n in enumerate(value.shape) if n != 1][-2:]
    if data is None or len(axes) < 2 or data.numel() == 0:
        return None
    stack = data.squeeze()
    matrix = stack[(0,) * (stack.ndim - 2)]
    bits, first = (each.view(_BITS[data.itemsize]) for each in (stack, matrix))
    diagonals = torch.cat([first[:, 0].flip(0), first[0, 1:]])
    starts = [0, *((diagonals[1:] != diagonals[:-1]).nonzero()[:_MOST_BANDS, 0] + 1).tolist()]
    if len(starts) > _MOST_BANDS or not torch.equal(first[1:, 1:], first[:-1, :-1]):
        return None
    numbers = tuple(diagonals[starts].view(data.dtype).tolist())
    ends = tuple(start - len(matrix) + 1 for start in starts[1:])
    return Bands(value.dtype, (axes[0], axes[1]), numbers, ends) if torch.equal(bits, first.expand_as(bits)) else None
