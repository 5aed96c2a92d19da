"""Finds the query heads that share their keys and values, from the addresses that they read."""

from __future__ import annotations

from nox import symbolic as S
from nox.ir.kernel import Kernel, extent
from nox.symbolic import Sym


def heads_axis(kernel: Kernel) -> Sym | None:
    """The innermost axis of the stack that has more than one point."""
    return next((axis for axis in reversed(kernel.rows[:-2]) if axis.limit != 0), None)


def group_size(kernel: Kernel, most: int) -> int:
    """How many neighbours along that axis have their keys and values at the same addresses."""
    assert kernel.template
    heads = heads_axis(kernel)
    if heads is None or not isinstance(count := extent(heads), int):
        return 1
    for size in range(min(count, most), 1, -1):
        if count % size == 0:
            member = S.axis("member", size)
            head = S.axis("group", count // size) * size + member
            index = [head if axis is heads else 0 if axis.limit == 0 else axis for axis in kernel.rows[:-2]]
            if member not in S.symbols(*(x.at(*index, 0, 0) for x in kernel.template.operands[1:3])):
                return size
    return 1
